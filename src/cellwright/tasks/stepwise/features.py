"""What a model reads of a table, and the modules that prepare it for training, prediction and ONNX."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from cellwright.data.panel import Panel, categories_of
from cellwright.data.steps import DAY, WEEK, YEAR
from cellwright.errors import InputError
from cellwright.tasks import calendar
from cellwright.tasks.gaps import held

_MOST_CATEGORIES = 64
_FEWEST_CYCLES = {DAY: 7, WEEK: 6, YEAR: 3}  # with fewer, a network learns the dates by heart
_HARMONICS = 3
_JITTER, _UNEVEN_SHARE = 0.2, 0.01  # times are uneven if this share of the intervals is off by more than that
_MOST_DEVIATIONS = 100.0
_TAIL = 0.001  # of a column's values at either end, which do not set its scale
_MOST_FITTED = 100_000


class Features(NamedTuple):
    numbers: list[str]
    categories: dict[str, list[str]]
    is_dated: bool
    interval: float | None  # the usual time between rows, if times are uneven
    ages: Sequence[float] | None = None  # the least and greatest time, if it counts each series' own age
    periods: Sequence[float] = ()  # of the calendar's waves, in seconds

    @classmethod
    def fit(cls, panel: Panel, names: list[str], read: np.ndarray) -> Self:
        """For these columns, from the steps that training will `read`."""
        numbers, categories = [], {}
        for name in names:
            if isinstance(values := _column(panel, name), np.ndarray):
                numbers.append(name)
                continue
            counts = values[read].value_counts().sort_values(ascending=False, kind="stable")
            if counts.max() < read.sum() and (recurring := counts.index[counts > 1].tolist()):
                categories[name] = recurring[:_MOST_CATEGORIES]
        intervals = _intervals(panel, read)
        usual = float(np.median(intervals[intervals > 0])) if intervals.any() else 0.0
        is_uneven = usual and np.mean(np.abs(intervals / usual - 1) > _JITTER) > _UNEVEN_SHARE
        return cls(numbers, categories, is_dated(panel), usual if is_uneven else None)

    def with_clock(self, panel: Panel, read: np.ndarray, has_ages: bool) -> Self:
        """Adds the calendar of dates. A time that is a plain number is read if the series `has_ages`."""
        times, intervals = _times(panel)[read], _intervals(panel, read)
        if not (panel.is_timed and intervals.any()):
            return self
        if not self.is_dated:
            return self._replace(ages=[float(times.min()), float(times.max())] if has_ages else None)
        step, span = np.array([np.median(intervals[intervals > 0]), np.ptp(times)]) / calendar.MICROSECONDS
        cycles = calendar.cycles(step, span + step, _FEWEST_CYCLES, _HARMONICS)
        # A year's finer waves would single out the few dates on which something happened.
        return self._replace(periods=[p for cycle in cycles for p in cycle if not WEEK < p < YEAR])

    @property
    def measured(self) -> int:
        return len(self.numbers) + bool(self.interval) + bool(self.ages)

    @property
    def coded(self) -> int:
        return sum(map(len, self.categories.values())) + 2 * len(self.periods)

    @property
    def reads_times(self) -> bool:
        return bool(self.interval or self.ages or self.periods)

    @property
    def category_names(self) -> list[str]:
        """Of all columns together, as an ONNX file has one input for them."""
        return list(dict.fromkeys(name for names in self.categories.values() for name in names))

    def inputs(self, panel: Panel) -> dict[str, Tensor]:
        """The arguments of `Channels`, with all series end to end in a batch of one."""
        arrays = {"firsts": np.zeros(len(panel.rows), bool)}
        arrays["firsts"][panel.starts[:-1]] = True
        if self.numbers:
            arrays["values"] = np.stack([panel.values[name] for name in self.numbers], 1)
        if self.categories:
            columns = (_column(panel, name).set_categories(self.category_names) for name in self.categories)
            arrays["categories"] = np.stack([column.codes for column in columns], 1).astype(np.int64)
        if self.reads_times:
            if is_dated(panel) != self.is_dated:
                kind = "dates" if self.is_dated else "plain numbers"
                raise InputError(f"{panel.source}: the model was trained on times that are {kind}; give such")
            arrays["times"] = _times(panel)
        return {name: torch.from_numpy(array)[:, None] for name, array in arrays.items()}

    def describe(self) -> list[str]:
        """What is read besides the columns."""
        extras = {"the calendar": self.periods, "the time": self.ages, "the time between rows": self.interval}
        return [name for name, is_read in extras.items() if is_read]


def is_dated(panel: Panel) -> bool:
    return panel.times.local.dtype.kind == "M"


def _times(panel: Panel) -> np.ndarray:
    """Dates become microseconds on the local clock."""
    local = panel.times.local
    return local.astype("datetime64[us]").astype(np.int64) if is_dated(panel) else local.astype(np.float64)


def _intervals(panel: Panel, read: np.ndarray) -> np.ndarray:
    return np.diff(_times(panel))[read[1:] & (np.diff(panel.series) == 0)]


def _column(panel: Panel, name: str) -> Any:
    return panel.values[name] if name in panel.values else categories_of(panel.keys[name])[panel.series]


class Channels(nn.Module):
    """Turns columns, shaped (time, batch, ...), into numbers. `firsts` marks each series' first step."""

    def __init__(self, features: Features) -> None:
        super().__init__()
        self.features, numbers = features, {name: n for n, name in enumerate(features.category_names)}
        columns = list(enumerate(features.categories.values()))
        # Not buffers: these stay on the CPU, and export would narrow them to float32.
        self.columns = torch.tensor([column for column, names in columns for _ in names], dtype=torch.int64)
        self.codes = torch.tensor([numbers[name] for _, names in columns for name in names])
        self.periods = calendar.MICROSECONDS * torch.tensor(features.periods, dtype=torch.float64)
        self.interval = torch.tensor(features.interval or 1.0, dtype=torch.float64)
        self.ages = torch.tensor(features.ages or (), dtype=torch.float64)

    def forward(self, firsts: Tensor, values: Any = None, categories: Any = None, times: Any = None) -> Any:
        """Two lists: measurements, as float64 with NaN in gaps, and codes, which need no scaling."""
        features = self.features
        measured, coded = [values] if features.numbers else [], []
        if features.interval:
            before = times[(torch.arange(times.shape[0]) - 1).clamp(min=0)]
            intervals = ((times - before).double() / self.interval).clamp(min=0).where(~firsts, 1)
            measured.append((intervals + 1).log()[..., None])
        if features.ages:
            measured.append(times.maximum(self.ages[0]).minimum(self.ages[1])[..., None])
        if features.categories:
            coded.append((categories.index_select(2, self.columns) == self.codes).float())
        if features.periods:
            coded.append(calendar.waves(times, self.periods))
        return measured, coded

    def joined(self, **inputs: Tensor) -> Tensor:
        """All channels as float64, which is how a network that pools over time takes them."""
        measured, coded = self(**inputs)
        return torch.cat([part.double() for part in (*measured, *coded)], 2)


class Scaling(NamedTuple):
    """Of the measurements."""

    means: list[float]
    gains: list[float]  # one over the deviation, or 0 for a channel that training never saw change
    with_gaps: list[int]  # the channels whose gaps are flagged

    @classmethod
    def fit(cls, features: Features, inputs: dict[str, Tensor], read: np.ndarray) -> Self:
        means, gains, with_gaps = [], [], []
        channels = (channel for part in Channels(features)(**inputs)[0] for channel in part[:, 0].T)
        for number, channel in enumerate(channels):
            values = channel.numpy()[read]
            known = values[~np.isnan(values)]
            with_gaps += [number] * (0 < len(known) < len(values))
            if len(known) > _MOST_FITTED:
                known = np.r_[np.random.default_rng(0).choice(known, _MOST_FITTED), known.min(), known.max()]
            known = known if len(known) else np.zeros(1)
            # One wild reading would otherwise shrink all the others to nothing.
            tamed = known.clip(*np.quantile(known, [_TAIL, 1 - _TAIL], method="nearest"))
            known = tamed if np.ptp(tamed) else known
            means.append(float(known.mean()))
            gains.append(1 / float(known.std()) if np.ptp(known) else 0.0)
        return cls(means, gains, with_gaps)


class Preprocessing(nn.Module):
    """Gives the scaled measurements, flags for their gaps, and the codes. No step depends on a later one."""

    def __init__(self, features: Features, scaling: Scaling) -> None:
        super().__init__()
        self.channels, self.width = (
            Channels(features),
            features.measured + len(scaling.with_gaps) + features.coded,
        )
        self.scaling = torch.tensor([scaling.means, scaling.gains], dtype=torch.float64)
        self.with_gaps = torch.tensor(scaling.with_gaps, dtype=torch.int64)

    def forward(self, firsts: Tensor, **columns: Tensor) -> Tensor:
        """A gap holds the last value before it in its series, or else the mean."""
        measured, coded = self.channels(firsts, **columns)
        if not measured:
            return torch.cat(coded, 2)
        scaled = ((torch.cat(measured, 2) - self.scaling[0]) * self.scaling[1]).float()
        missing = scaled.isnan()
        scaled = held(scaled.masked_fill(missing & firsts[..., None], 0))
        flags = [missing.index_select(2, self.with_gaps).float()] if len(self.with_gaps) else []
        return torch.cat([scaled.clamp(-_MOST_DEVIATIONS, _MOST_DEVIATIONS), *flags, *coded], 2)
