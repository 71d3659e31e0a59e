"""Times contenders in turns, so that a machine whose speed drifts treats them alike."""

import gc
import statistics
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

_TURNS = 4
_LONG_CALL = 0.05  # seconds; beside this, waking threads and refilling caches cost nothing
_OUTCLASSED = 2.5  # times the fastest peer's time


@dataclass(frozen=True)
class Timing:
    """In seconds."""

    median: float
    lower_quartile: float
    upper_quartile: float
    samples: int

    @classmethod
    def of(cls, seconds: Sequence[float]) -> "Timing":
        lower, median, upper = (
            statistics.quantiles(seconds, method="inclusive") if len(seconds) > 1 else [seconds[0]] * 3
        )
        return cls(median, lower, upper, len(seconds))


def interleave(
    calls: dict[str, Callable[[], object]], peers: Collection[str], seconds: float
) -> dict[str, list[float]]:
    """The times of single calls, about `seconds` in all. Each contender must have been called once before."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    block = seconds / _TURNS / len(calls)
    for _ in range(_TURNS):
        fastest = min((min(times[name]) for name in peers if times[name]), default=0)
        for name, call in calls.items():
            # A slow peer that cannot be the fastest gets one turn, or it would take most of the run.
            if name in peers and min(times[name], default=0) > max(_LONG_CALL, _OUTCLASSED * fastest):
                continue
            _wait_for_idle_threads()
            warm_up = _block(call, block / 3)
            times[name] += (
                warm_up if min(warm_up) > _LONG_CALL and times[name] else _block(call, block * 2 / 3)
            )
    return times


def _block(call: Callable[[], object], seconds: float) -> list[float]:
    times, end = [], time.perf_counter() + seconds
    gc.disable()  # a collection walks every library's objects, whoever happens to set it off
    try:
        while True:
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
            if start + times[-1] >= end:
                return times
    finally:
        gc.enable()


def _wait_for_idle_threads(interval: float = 0.005, attempts: int = 60) -> None:
    """Thread pools spin for a while after their work, on the cores that the next contender needs."""
    for _ in range(attempts):
        used = time.process_time()
        time.sleep(interval)
        if time.process_time() - used < interval / 5:
            return
