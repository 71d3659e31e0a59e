"""Runs a kernel on several threads: PyTorch's own OpenMP pool where it can be reached.

A second pool would compete with PyTorch's threads, which spin for a while after each operation.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from llvmlite import ir

from cellwright.backends import forks
from cellwright.backends.cpu import jit
from cellwright.backends.cpu.builder import I32, I64, Function, Int
from cellwright.backends.cpu.target import Target
from cellwright.compiler.locks import once

Entry = ctypes.CFUNCTYPE(
    None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64
)  # (arguments, thread, threads)
BARRIER_WORDS = 16  # each barrier's counter has cache lines of its own
_SPINS_BEFORE_YIELDING = 200


def available() -> int:
    return 1 if forks.pool_is_lost else torch.get_num_threads()


@functools.cache
def _openmp() -> Any:
    """On Windows, PyTorch brings Intel's runtime, which has Microsoft's interface in place of GNU's."""
    if sys.platform != "win32":
        return forks.openmp()
    try:
        library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libiomp5md.dll"))
        library._vcomp_fork.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p]
    except (OSError, AttributeError):
        return None
    return library


def emit_runtime(target: Target) -> ir.Module:
    module = ir.Module("threads")
    with Function(module, "enter", "p") as code:
        (arguments,) = code.args
        thread, threads = (
            Int(code, code.ir.sext(code.call(name, returns=I32), I64))
            for name in ("omp_get_thread_num", "omp_get_num_threads")
        )
        code.call_address(arguments.pointer_at(0), arguments, thread, threads)

    with Function(module, "barrier", "pi") as code:
        counter, members = code.args
        with code.when(members > 1):
            arrived = Int(code, code.ir.atomic_rmw("add", counter.value, I64(1), "acq_rel"))
            goal, spins = (arrived // members + 1) * members, code.variable(code.index(0))
            with code.repeat_while(
                lambda: Int(code, code.ir.load_atomic(counter.value, "acquire", 8, typ=I64)) < goal
            ):
                spins.set(spins.get() + 1)
                if target.is_x86:
                    code.call("llvm.x86.sse2.pause")
                # On a busy machine the thread that we wait for may be waiting for this very core.
                with code.when(spins.get() > _SPINS_BEFORE_YIELDING):
                    code.call("yield_core", returns=I32)
    return module


@once
def runtime(target: Target) -> Any:
    if sys.platform == "win32":
        yield_core = ctypes.windll.kernel32.SwitchToThread
    else:
        yield_core = ctypes.CDLL(None).sched_yield
    imports = {"yield_core": jit.address_of(yield_core)}
    for name in "omp_get_thread_num", "omp_get_num_threads":
        imports[name] = jit.address_of(getattr(_openmp(), name, yield_core))  # unused without OpenMP
    return jit.load("threads", lambda: emit_runtime(target), target, ["enter", "barrier"], imports)


def launch(entry: Any, arguments: int, threads: int, target: Target) -> None:
    """Calls `entry` on `threads` threads at once. The first word of `arguments` is the entry's address."""
    if threads == 1:
        entry(arguments, 0, 1)
    elif openmp := _openmp():
        if sys.platform == "win32":
            openmp._vcomp_set_num_threads(threads)  # for the next region only
            openmp._vcomp_fork(True, 1, runtime(target)["enter"], arguments)
        else:
            openmp.GOMP_parallel(runtime(target)["enter"], arguments, threads, 0)
    else:
        others = [threading.Thread(target=entry, args=(arguments, i, threads)) for i in range(1, threads)]
        for other in others:
            other.start()
        try:
            entry(arguments, 0, threads)
        finally:
            for other in others:
                other.join()


@contextlib.contextmanager
def flushing_denormals(code: Function, target: Target) -> Iterator[None]:
    """Vanishing gradients would otherwise slow the processor many times over."""
    if target.is_x86:
        before, during = code.stack(I32), code.stack(I32)
        code.call("llvm.x86.sse.stmxcsr", before)
        code.ir.store(
            code.ir.or_(code.ir.load(before, typ=I32), I32(0x8040)), during
        )  # flush results and inputs
        code.call("llvm.x86.sse.ldmxcsr", during)
        yield
        code.call("llvm.x86.sse.ldmxcsr", before)
    else:
        mode = Int(code, code.call("llvm.aarch64.get.fpcr", returns=I64))
        code.call("llvm.aarch64.set.fpcr", mode | 1 << 24)
        yield
        code.call("llvm.aarch64.set.fpcr", mode)
