"""How long a user waits for the first training step, once the package is imported and the layer is built."""

import tempfile
import time
from dataclasses import replace

from cellwright.bench import contenders
from cellwright.bench.problem import Problem
from cellwright.bench.processes import in_fresh_process
from cellwright.bench.suites import OURS, Case


def seconds(case: Case) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as cache:
        return {
            name: in_fresh_process(_time_one_call, case, CELLWRIGHT_CACHE=cache, TRITON_CACHE_DIR=cache)
            for name in ("empty cache", "warm cache")
        }


def _time_one_call(case: Case) -> float:
    call = contenders.build(OURS, Problem(replace(case, work="training"))).call
    start = time.perf_counter()
    call()
    return time.perf_counter() - start
