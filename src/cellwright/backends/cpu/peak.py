"""Measures the most arithmetic that this processor can do, for benchmarks to be held against."""

from __future__ import annotations

import statistics
import time
from array import array

from llvmlite import ir

from cellwright.backends.cpu import jit, threads
from cellwright.backends.cpu.builder import Function
from cellwright.backends.cpu.precisions import Precision, available_precision
from cellwright.backends.cpu.target import Target, host

_CHAINS = 12  # independent sums: enough to hide the instruction's latency, few enough for any register file
_ROUNDS = 1_000_000


def peak_gflops(precision: str = "float32") -> float:
    """The rate of bare multiply-adds in registers, on PyTorch's number of threads.

    It is a median, as timings are: on a shared machine it changes from moment to moment.
    """
    target, count = host(), threads.available()
    chosen = available_precision(precision, target)
    library = jit.load(f"peak {chosen.name}", lambda: _emit(target, chosen), target, ["kernel"], {})
    arguments, entry = array("q", [library["kernel"], *[0] * 64]), threads.Entry(library["kernel"])
    seconds = []
    for _ in range(40):
        start = time.perf_counter()
        threads.launch(entry, arguments.buffer_info()[0], count, target)
        seconds.append(time.perf_counter() - start)
    return 2 * _CHAINS * _ROUNDS * target.lanes * chosen.per_word * count / statistics.median(seconds) / 1e9


def _emit(target: Target, precision: Precision) -> ir.Module:
    module = ir.Module("peak")
    with Function(module, "kernel", "pii") as code:
        zeros = code.args[0] + 2  # read from memory, so that the compiler can assume nothing of them
        factor = zeros.load(target.lanes)
        sums = [code.variable((zeros + 1 + chain).load(target.lanes)) for chain in range(_CHAINS)]
        with code.loop(0, _ROUNDS):
            for total in sums:
                total.set(precision.accumulate(total.get(), total.get(), factor))
        for chain, total in enumerate(sums):
            (zeros + chain).store(total.get())
    return module
