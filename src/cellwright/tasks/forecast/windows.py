"""Windows of many series, cut when they are needed. A window's origin is the first step that it forecasts."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from cellwright.data.panel import Panel
from cellwright.tasks.forecast.features import Encoded, Preprocessing, Window

_NUMBERS_AT_ONCE = 1 << 18


@dataclass(frozen=True)
class Windows:
    """Series `s` has the steps `starts[s]:ends[s]`. Later ones are neither read nor scored."""

    preprocessing: Preprocessing
    encoded: Encoded
    starts: np.ndarray
    ends: np.ndarray

    @classmethod
    def of(cls, panel: Panel, target: str, preprocessing: Preprocessing) -> "Windows":
        features, steps = preprocessing.features, len(panel.rows)
        values = np.stack([panel.values[name] for name in (target, *features.numeric)], 1)
        numbers, categories = features.category_numbers, np.empty((steps, len(features.categories)), np.int32)
        for place, name in enumerate(features.categories):
            column = panel.values[name]
            categories[:, place] = np.array([*(numbers.get(v, -1) for v in column.categories), -1])[
                column.codes
            ]
        times = panel.times.local.astype(np.int64) if features.cycles else np.zeros(0, np.int64)
        arrays = values, categories, times, panel.starts[panel.series]
        encoded = preprocessing.encode(*map(torch.from_numpy, arrays))
        return cls(preprocessing, encoded, panel.starts[:-1], panel.starts[1:])

    def until(self, ends: np.ndarray) -> "Windows":
        return replace(self, ends=ends)

    def series(self, steps: np.ndarray) -> np.ndarray:
        return self.starts.searchsorted(steps, "right") - 1

    def origins(self, firsts: np.ndarray, ahead: int | np.ndarray = 1) -> np.ndarray:
        """Those from each series' `firsts` on that have `ahead` steps left, and a target on either side."""
        features, latest = self.preprocessing.features, self.encoded.latest.numpy()
        series, origins = ranges(np.maximum(firsts, self.starts + 1), self.ends - ahead + 1)
        behind = latest[origins - 1] >= np.maximum(origins - features.window, self.starts[series])
        last = np.minimum(origins + features.horizon, self.ends[series]) - 1
        return origins[behind & (latest[last] >= origins)]

    def in_blocks(self, origins: np.ndarray) -> Iterator[np.ndarray]:
        size = max(1, _NUMBERS_AT_ONCE // self.cost)
        return (origins[start : start + size] for start in range(0, len(origins), size))

    @property
    def cost(self) -> int:
        """Roughly in proportion to the work and memory that one window takes."""
        features = self.preprocessing.features
        channels = len(features.channels(features.varying))
        return 100 + features.window * (8 + channels) // 8 + 8 * features.horizon

    def cut(self, origins: np.ndarray, lengths: np.ndarray | None = None) -> Window:
        """`lengths` makes the series seem to have begun so many steps before their last value."""
        series = self.series(origins - 1)
        starts = self.starts[series]
        if lengths is not None:
            starts = np.maximum(starts, self.encoded.latest.numpy()[origins - 1] + 1 - lengths)
        return self.preprocessing(self.encoded, *map(torch.from_numpy, (origins, starts, self.ends[series])))

    @cached_property
    def target(self) -> np.ndarray:
        """With NaN in gaps."""
        return np.where(self.encoded.observed.numpy(), self.encoded.target.numpy(), np.nan)

    def truth(self, origins: np.ndarray) -> np.ndarray:
        """(origins, horizon), in the file's units, with NaN in gaps and past the end."""
        steps = origins[:, None] + np.arange(self.preprocessing.features.horizon)
        inside = steps < self.ends[self.series(origins - 1), None]
        return np.where(inside, self.target.take(steps, mode="clip"), np.nan)

    def with_truth(self, origins: np.ndarray, lengths: np.ndarray | None = None) -> tuple[Window, Tensor]:
        """The truth is in each window's units."""
        window = self.cut(origins, lengths)
        return window, ((torch.from_numpy(self.truth(origins)) - window.zero) / window.unit).float()

    def naive(self, origins: np.ndarray, season: int) -> np.ndarray:
        """(origins, horizon): the last season over again, or the last value if the series is shorter."""
        latest = self.encoded.latest.numpy()[origins - 1, None]
        steps = origins[:, None] - season + np.arange(self.preprocessing.features.horizon) % season
        is_whole = origins - season >= self.encoded.earliest.numpy()[origins - 1]
        return self.encoded.target.numpy()[np.where(is_whole[:, None], np.minimum(steps, latest), latest)]

    @cached_property
    def scales(self) -> np.ndarray:
        return self.scales_over(self.preprocessing.features.season)

    def scales_over(self, season: int) -> np.ndarray:
        """MASE's divisor: each series' mean absolute change over a season, or over a step if it is shorter.

        It is NaN for a series that never changes.
        """

        def change(lag: int) -> np.ndarray:
            series, steps = ranges(self.starts + lag, self.ends)
            changes = np.abs(self.target[steps] - self.target[steps - lag])
            known = ~np.isnan(changes)
            totals, counts = (np.bincount(series[known], w, len(self.starts)) for w in (changes[known], None))
            return np.where(totals > 0, totals / counts.clip(1), np.nan)

        seasonal = change(season)
        return np.where(np.isnan(seasonal), change(1), seasonal) if np.isnan(seasonal).any() else seasonal

    def weights(self, origins: np.ndarray, window: Window) -> np.ndarray:
        """(origins, 1). They turn errors in each window's unit into errors in its series' scale."""
        return np.nan_to_num(window.unit.numpy() / self.scales[self.series(origins - 1), None], nan=1.0)

    def stretches(self, origins: np.ndarray) -> np.ndarray:
        """Numbers the stretches of one horizon. Their errors are nearly independent, unlike neighbours'."""
        series = self.series(origins - 1)
        places = (self.ends[series] - 1 - origins) // self.preprocessing.features.horizon
        return np.unique(self.starts[series] + places, return_inverse=True)[1]


def target_ends(panel: Panel, target: str) -> np.ndarray:
    """The step after each series' last value of the target, or its start if it has none."""
    steps = np.where(np.isnan(panel.values[target]), 0, np.arange(1, len(panel.rows) + 1))
    return np.maximum(np.maximum.reduceat(steps, panel.starts[:-1]), panel.starts[:-1])


def ranges(firsts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """All the ranges `firsts[s]:ends[s]` end to end, after the `s` of each element."""
    counts = np.maximum(ends - firsts, 0)
    series = np.repeat(np.arange(len(counts)), counts)
    return series, np.arange(len(series)) + (firsts - counts.cumsum() + counts)[series]


def thinned(origins: np.ndarray, most: int) -> np.ndarray:
    """At random, since a fixed stride could fall in step with a season."""
    if len(origins) <= most:
        return origins
    return np.sort(np.random.default_rng(0).choice(origins, most, replace=False))
