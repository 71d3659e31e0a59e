"""The regular step from one row of a series to the next."""

from typing import NamedTuple, Self

import numpy as np

from cellwright.data.dates import Times

MINUTE, HOUR, DAY, WEEK, YEAR = 60, 3600, 86_400, 604_800, 31_556_952

_SECOND = np.timedelta64(1, "s")
_JITTER = 0.25  # of a step; it also covers daylight saving's hour in steps of four hours or more
_ROUND_SIZES = np.array(
    [
        *np.outer([1, MINUTE], [1, 2, 5, 10, 15, 20, 30]).flat,
        *HOUR * np.array([1, 2, 3, 4, 6, 8, 12, 24, 168]),
    ]
)


class Step(NamedTuple):
    unit: str  # "seconds", "weekdays", "months", "month ends" or "number"
    size: float
    weekdays: str = "1111111"  # those that have rows, from Monday

    @classmethod
    def of(cls, times: Times, pairs: np.ndarray | slice = slice(None)) -> Self:
        """The usual step between distinct times in order, or between those `pairs` of neighbours."""
        if times.local.dtype.kind != "M":
            return cls("number", float(f"{_usual(np.diff(times.local)[pairs]):.9g}"))
        size = _usual(np.diff(times.instants)[pairs] / _SECOND)
        nearest = _ROUND_SIZES[np.abs(_ROUND_SIZES - size).argmin()]
        size = float(nearest) if abs(nearest - size) < 0.01 * size else size
        days = times.local.astype("datetime64[D]")
        if size >= 28 * DAY:
            months, count = days.astype("datetime64[M]"), round(size * 12 / YEAR)
            if ((months + 1 - days).astype(int) <= 4).all() and np.ptp((days - months).astype(int)):
                return cls("month ends", count)
            if np.ptp((days - months).astype(int)) <= 4:
                return cls("months", count)
        if size == DAY and np.ptp(days) >= np.timedelta64(21, "D"):
            present = np.bincount((days.astype(int) + 3) % 7, minlength=7) > 0  # 1970 began on a Thursday
            if not present.all():
                return cls("weekdays", 1, "".join(map(str, present.astype(int))))
        return cls("seconds", size)

    @property
    def seconds(self) -> float | None:
        """The step's usual length."""
        return (
            None
            if self.unit == "number"
            else self.size * {"seconds": 1, "weekdays": DAY}.get(self.unit, YEAR / 12)
        )

    def counts(self, times: Times) -> np.ndarray:
        """How many steps each time lies after the one before it; 0 where that is no whole number."""
        if self.unit == "number":
            steps = np.diff(times.local) / self.size
        elif self.unit == "seconds":
            steps = np.diff(times.local if self.size >= DAY else times.instants) / _SECOND / self.size
        elif self.unit == "weekdays":
            days = times.local.astype("datetime64[D]")
            is_open = np.is_busday(days, self.weekdays)
            steps = np.where(
                is_open[:-1] & is_open[1:], np.busday_count(days[:-1], days[1:], self.weekdays), 0.0
            )
        else:
            steps = np.diff(times.local.astype("datetime64[M]")).astype(int) / self.size
        # After a long gap, a logger may well start again out of step.
        fits = (np.abs(steps - np.round(steps)) <= _JITTER) | (steps > 4)
        return np.where(fits, np.round(np.minimum(steps, 2**31)), 0).astype(int)

    def after(self, local: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Each time, so many steps later."""
        if self.unit == "number":
            return local + counts * self.size
        if self.unit == "seconds":
            return local + counts * np.timedelta64(round(self.size * 1e6), "us")
        days, months = local.astype("datetime64[D]"), local.astype("datetime64[M]")
        if self.unit == "weekdays":
            later = np.busday_offset(days, counts, "forward", self.weekdays)
        else:
            month = months + counts * int(self.size)
            last = (month + 1).astype("datetime64[D]") - 1
            later = last if self.unit == "month ends" else np.minimum(month + (days - months), last)
        return np.where(counts == 0, local, later + (local - days))

    def __str__(self) -> str:
        if self.unit == "number":
            return f"{self.size:g}"
        count, word = self.size, "business day" if self.unit == "weekdays" else "month"
        if self.unit == "seconds":
            words = {WEEK: "week", DAY: "day", HOUR: "hour", MINUTE: "minute", 1: "second"}
            length = next((length for length in words if self.size % length == 0), 1)
            count, word = self.size / length, words[length]
        return f"{count:g} {word}{'s' * (count != 1)}"


def _usual(differences: np.ndarray) -> float:
    """The most frequent; or the median, if they jitter."""
    differences = differences[:: len(differences) // 100_000 + 1]
    sizes, counts = np.unique(differences, return_counts=True)
    return float(sizes[counts.argmax()] if counts.max() >= len(differences) / 4 else np.median(differences))
