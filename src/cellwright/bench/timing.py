"""Times contenders in turns, so that a machine whose speed drifts treats them alike."""

import contextlib
import gc
import statistics
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

_TURNS = 3
_LONG_CALL = 0.05  # seconds; beside this, waking threads and refilling caches cost nothing
_OUTCLASSED = 2.5  # times the fastest peer's time
_CROWDED = 0.6  # threads waiting for a core, on average; one turn like that can be 50 times slower


@dataclass(frozen=True)
class Timing:
    """In seconds."""

    median: float
    lower_quartile: float
    upper_quartile: float
    samples: int
    crowded: bool = False  # in every turn, its threads had to wait for cores

    @classmethod
    def of(cls, seconds: Sequence[float], crowded: bool = False) -> "Timing":
        lower, median, upper = (
            statistics.quantiles(seconds, method="inclusive") if len(seconds) > 1 else [seconds[0]] * 3
        )
        return cls(median, lower, upper, len(seconds), crowded)

    def per(self, count: int) -> "Timing":
        quartiles = self.median, self.lower_quartile, self.upper_quartile
        median, lower, upper = (seconds / count for seconds in quartiles)
        return Timing(median, lower, upper, self.samples, self.crowded)


def interleave(
    calls: dict[str, Callable[[], object]], peers: Collection[str], seconds: float
) -> dict[str, Timing]:
    """Times single calls, for about `seconds` in all. Each contender must have been called once before."""
    quiet: dict[str, list[float]] = {name: [] for name in calls}
    crowded: dict[str, list[float]] = {name: [] for name in calls}
    block = seconds / _TURNS / len(calls)
    for turn in range(_TURNS):
        known = {name: quiet[name] + (crowded[name] if turn > 1 else []) for name in peers}
        best = {name: min(times) for name, times in known.items() if times}
        for name, call in calls.items():
            # A slow peer that cannot be the fastest would take most of the run, so it stops early.
            if name in best and best[name] > max(_LONG_CALL, _OUTCLASSED * min(best.values())):
                continue
            _wait_for_idle_threads()
            start, waited = time.perf_counter(), _seconds_waited_for_cores()
            times = _turn(call, block)
            waiting = (_seconds_waited_for_cores() - waited) / (time.perf_counter() - start)
            (crowded if waiting > _CROWDED else quiet)[name] += times
    return {name: Timing.of(quiet[name] or crowded[name], not quiet[name]) for name in calls}


def _turn(call: Callable[[], object], seconds: float) -> list[float]:
    warm_up = _block(call, seconds / 3)
    if min(warm_up) < _LONG_CALL:
        return _block(call, seconds * 2 / 3)
    return warm_up + (_block(call, seconds - sum(warm_up)) if sum(warm_up) < seconds else [])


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


def _seconds_waited_for_cores() -> float:
    """By all our threads. Only Linux tells; elsewhere this stays zero."""
    nanoseconds = 0
    for file in Path("/proc/self/task").glob("*/schedstat"):
        with contextlib.suppress(OSError):
            nanoseconds += int(file.read_text().split()[1])
    return nanoseconds / 1e9
