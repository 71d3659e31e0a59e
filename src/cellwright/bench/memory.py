"""The peak memory of a call, beyond its weights and inputs, with whatever a library keeps between calls."""

import ctypes
import gc
import multiprocessing
import platform
import re
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch

from cellwright.backends.cpu import memory as kernel_memory
from cellwright.bench import contenders
from cellwright.bench.processes import in_fresh_process
from cellwright.bench.suites import LOOP, MAPPED, OURS, TORCH_NN, Case, Shape

Entry = tuple[Case, str]


def measured(case: Case) -> tuple[str, ...]:
    """The contenders whose memory is measured."""
    return OURS, LOOP if case.work in ("loop", *MAPPED) else TORCH_NN


def can_measure(device: str) -> bool:
    return device == "cuda" or platform.libc_ver()[0] == "glibc"


def peak_bytes(entries: Sequence[Entry]) -> list[int]:
    """For each case and contender's name."""
    if all(case.device == "cuda" for case, _ in entries):
        return [_on_cuda(*entry) for entry in entries]
    # With a fixed threshold, large blocks go back to the system when freed, so the peak is of live memory.
    return in_fresh_process(_each_in_a_fork, entries, MALLOC_MMAP_THRESHOLD_="65536")


def _on_cuda(case: Case, name: str) -> int:
    call = contenders.build(name, contenders.problem_of(case)).call
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def _each_in_a_fork(entries: Sequence[Entry]) -> list[int]:
    """A fork is as clean as a fresh process, and need not import torch again."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # each thread's buffers must count, so none may exist yet
    # What a library loads or sets up once for all layers is no part of any one call.
    for case, name in {(_smallest(case), name) for case, name in entries}:
        contenders.build(name, contenders.problem_of(case)).call()
    gc.collect()
    kernel_memory.release()  # a fork would use these blocks without growing
    gc.freeze()
    peaks = []
    for entry in entries:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fork:
            peaks.append(fork.submit(_resident_growth, *entry, threads).result())
    return peaks


def _smallest(case: Case) -> Case:
    if case.work == "loop":
        return replace(case, shape=case.shape._replace(steps=2))
    return replace(case, cell="lstm", shape=Shape(2, 2, 3, 3))


def _resident_growth(case: Case, name: str, threads: int) -> int:
    """From before the first call to the peak of the second: what compiling frees again does not count."""
    torch.set_num_threads(threads)
    call = contenders.build(name, contenders.problem_of(case)).call
    _release_free_memory()
    before = _status("RssAnon") + _status("RssShmem")
    call()
    _release_free_memory()
    Path("/proc/self/clear_refs").write_text("5")  # restarts the high-water mark
    call()
    return max(_status("VmHWM") - _status("RssFile") - before, 0)  # files are the libraries' code


def _release_free_memory() -> None:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


def _status(name: str) -> int:
    return 1024 * int(re.findall(rf"{name}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])
