"""A series as the network reads it. All that is fitted here sees the training part only."""

from itertools import chain
from typing import NamedTuple

import numpy as np

from cellwright.data.steps import DAY, WEEK, YEAR
from cellwright.tasks.forecast.series import Series

_MOST_CATEGORIES = 64
_HARMONICS = 3
_LEAST_CYCLES = {DAY: 4, WEEK: 4, YEAR: 2}  # that the training part must span


class Scale(NamedTuple):
    mean: float
    deviation: float
    has_gaps: bool
    drifts: bool  # its level moves more than it varies within a window, so each window is centred

    @classmethod
    def fit(cls, values: np.ndarray, window: int) -> "Scale":
        known = values[~np.isnan(values)]
        mean, deviation = float(known.mean()), float(known.std()) if np.ptp(known) else 0.0
        span = max(window, len(known) // 10)
        levels = known[: len(known) // span * span].reshape(-1, span).mean(1) if len(known) > span else known
        drifts = bool(levels.var() > deviation**2 / 2)
        return cls(mean, deviation or abs(mean) or 1.0, len(known) < len(values), drifts)

    def standard(self, values: np.ndarray) -> np.ndarray:
        return (values - self.mean) / self.deviation


class Features(NamedTuple):
    """The channels are: the target, the numeric columns, categories, marks of gaps, and the calendar."""

    target: Scale
    numeric: dict[str, Scale]
    categories: dict[str, list[str]]
    cycles: list[list[float]]  # of the calendar, each as the periods of its harmonics in seconds

    @classmethod
    def fit(cls, series: Series, end: int, window: int) -> "Features":
        """Columns that tell nothing before step `end` are left out: constants, counters and free text."""
        numeric = {
            name: Scale.fit(values[:end], window)
            for name, values in series.numeric.items()
            if _varies(values[:end])
        }
        categories = {}
        for name, values in series.categorical.items():
            counts = values[:end].value_counts().sort_values(ascending=False, kind="stable")
            recurring = counts[counts > 1]
            if 2 * recurring.sum() > counts.sum() and counts.max() < np.sum(series.timeline.places < end):
                categories[name] = list(recurring.index[:_MOST_CATEGORIES])
        step = series.timeline.step.seconds or np.inf
        cycles = [
            [cycle / harmonic for harmonic in range(1, _HARMONICS + 1) if cycle / harmonic >= 2 * step]
            for cycle, least in _LEAST_CYCLES.items()
            if 2 * step <= cycle <= end * step / least
        ]
        return cls(Scale.fit(series.target[:end], window), numeric, categories, cycles)

    @classmethod
    def from_json(cls, stored: list) -> "Features":
        target, numeric, categories, cycles = stored
        return cls(
            Scale(*target), {name: Scale(*scale) for name, scale in numeric.items()}, categories, cycles
        )

    @property
    def covariates(self) -> int:
        return len(self.numeric) + sum(map(len, self.categories.values()))

    @property
    def calendar(self) -> int:
        return 2 * sum(map(len, self.cycles))

    @property
    def width(self) -> int:
        gaps = sum(scale.has_gaps for scale in (self.target, *self.numeric.values()))
        return 1 + self.covariates + gaps + self.calendar

    @property
    def core(self) -> np.ndarray:
        """Which channels hold the target, its gaps and the shortest cycle.

        The others tell one stretch of the series from another, so a network can learn it by heart.
        """
        core, calendar = np.zeros(self.width, bool), self.width - self.calendar
        core[[0, (1 + self.covariates) * self.target.has_gaps]] = True
        core[calendar : calendar + 2 * sum(map(len, self.cycles[:1]))] = True
        return core

    def encode(self, series: Series, first: int = 0) -> np.ndarray:
        """(steps from `first` on, width). A gap holds the last value before it, or else the mean."""
        scaled = [(series.target, self.target), *((series.numeric[n], s) for n, s in self.numeric.items())]
        encoded = np.empty((self.width, len(series.target) - first), np.float32)
        channels = iter(encoded)
        for values, scale in scaled:
            next(channels)[:] = scale.standard(_carried_on(values, scale.mean)[first:])
        for name, known in self.categories.items():
            codes = series.categorical[name][first:].set_categories(known).codes
            for code in range(len(known)):
                next(channels)[:] = codes == code
        for values, scale in scaled:
            if scale.has_gaps:
                next(channels)[:] = np.isnan(values[first:])
        for period in chain(*self.cycles):
            turns = series.timeline.times.local[first:].astype(np.int64) / (1e6 * period)
            angles = (2 * np.pi * (turns - np.floor(turns))).astype(np.float32)
            next(channels)[:], next(channels)[:] = np.sin(angles), np.cos(angles)
        return encoded.T.copy()


def _carried_on(values: np.ndarray, start: float) -> np.ndarray:
    gaps = np.isnan(values)
    return np.concatenate([[start], values[~gaps]])[np.cumsum(~gaps)] if gaps.any() else values


def _varies(values: np.ndarray) -> bool:
    """Neither a constant nor a row number."""
    return len(np.unique(np.diff(values[~np.isnan(values)]))) > 1
