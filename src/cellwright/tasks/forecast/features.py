"""What a model reads, and the one module that prepares it for training, prediction and ONNX."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from cellwright.data.steps import DAY, WEEK, YEAR, Step
from cellwright.tasks import calendar
from cellwright.tasks.calendar import MICROSECONDS

_MOST_CATEGORIES = 64
_MOST_DEVIATIONS = 10.0  # a wild value in another column must not carry the forecast off
_CYCLES = {DAY: (4, 8), WEEK: (4, 4), YEAR: (2, 4)}  # how many the training part must span; their harmonics
_WIDE_RANGE = 20  # the largest value of a positive column, as a multiple of the smallest


class Scale(NamedTuple):
    mean: float
    deviation: float
    has_gaps: bool
    drifts: bool = False  # its level moves more than it varies within a window, so each window is centred
    logarithmic: bool = False

    @classmethod
    def fit(cls, values: np.ndarray, series: np.ndarray, window: int, is_fixed: bool) -> "Scale":
        """`series` numbers the series of each value."""
        known = ~np.isnan(values)
        values, series = values[known], series[known]
        # Prices or populations of several series may differ by orders of magnitude.
        logarithmic = bool(series[0] != series[-1] and 0 < _WIDE_RANGE * values.min() < values.max())
        values = np.log(values) if logarithmic else values
        stretches = series + np.arange(len(values)) // max(window, len(values) // 10)
        levels = np.bincount(stretches, values) / np.bincount(stretches).clip(1)
        within = (values - levels[stretches]).std()
        drifts = bool(not is_fixed and 0 < 2 * within**2 < values.var())
        deviation = within if drifts else values.std()
        return cls(float(values.mean()), float(deviation) or 1.0, not known.all(), drifts, logarithmic)


class Features(NamedTuple):
    """All that is fitted here sees the training part only, or else columns that are known in advance."""

    window: int
    horizon: int
    target: Scale  # its deviation is the usual change from one step to the next
    numeric: dict[str, Scale]
    categories: dict[str, list[str]]
    cycles: list[list[float]]  # of the calendar, each as the periods of its harmonics in seconds
    step: Step
    seasons: list[int]  # in steps, the shorter first
    known: list[str]
    fixed: list[str]
    relative_change: float = 0.0  # the usual change as a share of the level, for windows that show none
    has_floor: bool = False  # whether a series that has never been negative is taken to stay so
    may_be_empty: Sequence[str] = ()  # known columns that had empty cells beside a target

    @classmethod
    def fit(
        cls,
        target: np.ndarray,
        series: np.ndarray,
        columns: Mapping[str, tuple[Any, np.ndarray]],
        span: int,
        **decided: Any,
    ) -> "Features":
        """From the training part's steps, which cover `span` steps of time. `decided` are other fields.

        `series` numbers the series of each target, and each of `columns` comes with such numbers too.
        Columns that tell nothing are left out: constants, counters and free text.
        """
        numeric, categories = {}, {}
        for name, (values, owners) in columns.items():
            if isinstance(values, pd.Categorical):
                counts = values.value_counts().sort_values(ascending=False, kind="stable")
                recurring = counts[counts > 1]
                if 2 * recurring.sum() > counts.sum() and counts.max() < len(values):
                    categories[name] = list(recurring.index[:_MOST_CATEGORIES])
            elif _varies(values, owners, name in decided["fixed"]) or (
                name in decided["may_be_empty"] and not np.isnan(values).all()  # a mark, such as 1 or nothing
            ):
                numeric[name] = Scale.fit(values, owners, decided["window"], name in decided["fixed"])
        for role in "known", "fixed":
            decided[role] = [name for name in decided[role] if name in numeric or name in categories]
        step = decided["step"].seconds or np.inf
        cycles = [
            periods
            for cycle, (fewest, harmonics) in _CYCLES.items()
            for periods in calendar.cycles(step, span * step, {cycle: fewest}, harmonics)
        ]
        values = pd.Series(target).groupby(series)
        changes, levels = values.diff().abs().groupby(series).mean(), values.mean().abs()
        ratios = (changes / levels)[(changes > 0) & (levels > 0)]
        usual = float(changes[changes > 0].median() if (changes > 0).any() else levels.max() or 1.0)
        return cls(
            target=Scale(0.0, usual, bool(np.isnan(target).any())),
            numeric=numeric,
            categories=categories,
            cycles=cycles,
            relative_change=min(float(ratios.median()), 1.0) if len(ratios) else 0.0,
            has_floor=bool((values.min() >= 0).any()),
            **decided,
        )

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Features":
        numeric = {name: Scale(*scale) for name, scale in stored["numeric"].items()}
        parts: dict[str, Any] = {
            "target": Scale(*stored["target"]),
            "numeric": numeric,
            "step": Step(*stored["step"]),
        }
        return cls(**stored)._replace(**parts)

    @property
    def season(self) -> int:
        return self.seasons[0] if self.seasons else 1

    @property
    def calendar(self) -> int:
        return 2 * sum(map(len, self.cycles))

    @property
    def varying(self) -> list[str]:
        return [name for name in (*self.numeric, *self.categories) if name not in self.fixed]

    def channels(self, names: list[str]) -> list[str]:
        """The column of each channel that these columns give: numbers, categories, then marks of gaps."""
        numeric = [name for name in self.numeric if name in names]
        categories = [name for name, values in self.categories.items() if name in names for _ in values]
        return [*numeric, *categories, *(name for name in numeric if self.numeric[name].has_gaps)]

    @property
    def category_numbers(self) -> dict[str, int]:
        """One numbering for the values of all columns, as an ONNX file has one input for them."""
        return {value: n for n, value in enumerate(v for values in self.categories.values() for v in values)}


def _varies(values: np.ndarray, series: np.ndarray, is_fixed: bool) -> bool:
    """Neither a constant nor a row number."""
    known = ~np.isnan(values)
    changes = np.diff(values[known])[is_fixed | (np.diff(series[known]) == 0)]
    return bool(changes.any()) and (is_fixed or bool(np.ptp(changes)))


class Encoded(NamedTuple):
    """Every step of every series, end to end."""

    target: Tensor  # float64, with gaps bridged
    observed: Tensor
    earliest: Tensor  # the series' first step that has a target
    latest: Tensor  # the last step up to this one that has a target
    negatives: Tensor  # how many targets up to this step are negative
    numbers: Tensor  # standardised; a gap holds the last value before it, or else the mean
    missing: Tensor
    categories: Tensor
    times: Tensor


class Window(NamedTuple):
    """A batch of windows. Each has its own zero and unit, so that series of any scale look alike."""

    target: Tensor  # (batch, window)
    observed: Tensor  # (batch, window): 1, or 0 in a gap and before the series began
    length: Tensor  # (batch, 1): the steps since the series began, up to `window`
    zero: Tensor  # (batch, 1), float64: the last value
    unit: Tensor  # (batch, 1), float64: the usual change
    has_floor: Tensor  # (batch, 1): the forecast must not be negative
    past: Tensor  # (batch, window, channels) of the columns that vary
    future: Tensor  # (batch, horizon, channels) of the known columns
    fixed: Tensor  # (batch, channels)
    calendar: Tensor  # (batch, 1 + horizon, channels), from the last step read

    def restored(self, forecasts: Tensor) -> Tensor:
        """(batch, horizon, any), in the file's units."""
        values = forecasts.double() * self.unit[:, None] + self.zero[:, None]
        return torch.where(self.has_floor[:, None] & (values < 0), 0.0, values)

    def floored(self, forecasts: Tensor) -> Tensor:
        """(batch, horizon), still in the window's units."""
        return torch.where(self.has_floor, forecasts.maximum(-self.level), forecasts)

    @property
    def level(self) -> Tensor:
        return (self.zero / self.unit).float()


class Preprocessing(nn.Module):
    """From a table's values to windows. A window's origin is the first step that it forecasts.

    `encode` works on whole series, once; `forward` cuts any windows from its result.
    """

    def __init__(self, features: Features) -> None:
        super().__init__()
        self.features, scales = features, features.numeric.values()
        # Not buffers: these stay on the CPU, and keep their precision when a model is cast.
        self.means = torch.tensor([scale.mean for scale in scales], dtype=torch.float64)
        self.deviations = torch.tensor([scale.deviation for scale in scales], dtype=torch.float64)
        self.logarithmic = torch.tensor([scale.logarithmic for scale in scales], dtype=torch.bool)
        self.drifts = torch.tensor([scale.drifts for scale in scales], dtype=torch.float32)
        periods = [period for cycle in features.cycles for period in cycle]
        self.periods = MICROSECONDS * torch.tensor(periods, dtype=torch.float64)
        self.leads = torch.from_numpy(_leads(features.step, features.horizon))
        self.varying, self.known, self.fixed = (
            _Channels(features, names) for names in (features.varying, features.known, features.fixed)
        )

    def encode(self, values: Tensor, categories: Tensor, times: Tensor, starts: Tensor) -> Encoded:
        """`values` is (steps, the target and the numeric columns); `starts` has each step's series' first."""
        steps, target, numbers = torch.arange(values.shape[0]), values[:, :1], values[:, 1:]
        observed = ~target.isnan()
        before, after = _neighbours(observed)
        low, high = target.gather(0, before.clamp(min=0)), target.gather(0, after)
        line = low + (high - low) * (steps[:, None] - before) / (after - before).clamp(min=1)
        missing = numbers.isnan()
        if self.features.numeric:
            if any(scale.logarithmic for scale in self.features.numeric.values()):
                numbers = torch.where(self.logarithmic, numbers.clamp(min=1e-30).log(), numbers)
            held = _neighbours(~missing)[0]
            numbers = ((numbers - self.means) / self.deviations).gather(0, held.clamp(min=0))
            numbers = torch.where(held >= starts[:, None], numbers, 0.0)
        return Encoded(
            torch.where(observed, target, line)[:, 0],
            observed[:, 0],
            after[:, 0][starts],
            before[:, 0],
            (target[:, 0] < 0).long().cumsum(0),
            numbers.float(),
            missing,
            categories,
            times,
        )

    def forward(self, encoded: Encoded, origins: Tensor, starts: Tensor, ends: Tensor) -> Window:
        """Each window reads steps from its `starts` on, and known columns up to its `ends`."""
        features, origins, starts = self.features, origins[:, None], starts[:, None]
        steps = origins + torch.arange(-features.window, 0)
        latest = _take(encoded.latest, origins - 1).clamp(min=0)
        earliest = _take(encoded.earliest, starts).maximum(starts).minimum(latest)
        inside = steps >= earliest
        # Before its start, a series repeats its first season if it has a whole one, and else its first value.
        phase = (steps - earliest) % features.season
        read = torch.where(inside, steps, earliest + phase * (origins - earliest >= features.season))
        # A gap is bridged only if it closes before the origin. Otherwise the future would show.
        target = _take(encoded.target, read.minimum(latest))
        zero, unit = self._zero_and_unit(target, inside)
        negatives = _take(encoded.negatives, latest) - _take(encoded.negatives, earliest)
        has_floor = (negatives == 0) & (_take(encoded.target, earliest) >= 0) & features.has_floor

        rows = self._rows(steps, read, starts)
        centre = None
        if any(scale.drifts for scale in features.numeric.values()):
            centre = _take(encoded.numbers, rows).mean(1, keepdim=True) * self.drifts
        ahead = (origins + torch.arange(features.horizon)).minimum(ends[:, None] - 1)
        return Window(
            ((target - zero) / unit).float(),
            (_take(encoded.observed, read) & inside).float(),
            (origins - earliest).clamp(max=features.window).float(),
            zero,
            unit,
            has_floor,
            self.varying(encoded, rows, centre),
            self.known(encoded, ahead, centre),
            self.fixed(encoded, latest, None)[:, 0],
            self._calendar(encoded.times, rows),
        )

    def _rows(self, steps: Tensor, read: Tensor, starts: Tensor) -> Tensor:
        """Where the other columns are read."""
        return read

    def _zero_and_unit(self, target: Tensor, inside: Tensor) -> tuple[Tensor, Tensor]:
        """The unit is the mean absolute change over one step, or over a season if that is less."""
        features, zero = self.features, target[:, -1:]
        # One made-up change of the usual size steadies the unit of a short or constant window.
        usual = features.relative_change * target.abs().mean(1, keepdim=True)
        usual = usual + 1e-4 * features.target.deviation * (usual == 0)

        def change(lag: int) -> tuple[Tensor, Tensor]:
            counted = inside[:, :-lag].double()
            total = ((target[:, lag:] - target[:, :-lag]).abs() * counted).sum(1, keepdim=True)
            count = counted.sum(1, keepdim=True)
            return (total + usual) / (count + 1), count

        unit = change(1)[0] if features.window > 1 else usual
        if 1 < features.season < features.window:
            seasonal, count = change(features.season)
            unit = torch.where(2 * count >= features.season, seasonal.minimum(unit), unit)
        return zero, unit

    def _calendar(self, times: Tensor, rows: Tensor) -> Tensor:
        if not self.features.cycles:
            return torch.zeros(rows.shape[0], 1 + self.features.horizon, 0)
        last = times[rows[:, -1]]
        return calendar.waves(last[:, None] + self.leads[last // (DAY * MICROSECONDS) % 7], self.periods)


class _Channels(nn.Module):
    """Some columns at some steps, in the order of `Features.channels`."""

    def __init__(self, features: Features, names: list[str]) -> None:
        super().__init__()
        numeric = [(place, scale) for place, (n, scale) in enumerate(features.numeric.items()) if n in names]
        self.numeric = torch.tensor([place for place, _ in numeric], dtype=torch.int64)
        self.with_gaps = torch.tensor([place for place, s in numeric if s.has_gaps], dtype=torch.int64)
        numbers, columns = features.category_numbers, enumerate(features.categories.items())
        pairs = [(place, numbers[value]) for place, (n, values) in columns if n in names for value in values]
        self.columns, self.values = torch.tensor(pairs, dtype=torch.int64).view(-1, 2).T.contiguous()

    def forward(self, encoded: Encoded, steps: Tensor, centre: Tensor | None) -> Tensor:
        parts = []
        if self.numeric.numel():
            numbers = _take(encoded.numbers, steps)
            numbers = numbers if centre is None else numbers - centre
            parts.append(_pick(numbers, self.numeric).clamp(-_MOST_DEVIATIONS, _MOST_DEVIATIONS))
        if self.columns.numel():
            parts.append((_pick(_take(encoded.categories, steps), self.columns) == self.values).float())
        if self.with_gaps.numel():
            parts.append(_pick(_take(encoded.missing, steps), self.with_gaps).float())
        return torch.cat(parts, 2) if parts else torch.zeros(*steps.shape, 0)


def _take(values: Tensor, steps: Tensor) -> Tensor:
    """`values[steps]`, several times faster."""
    return values.index_select(0, steps.flatten()).view(*steps.shape, *values.shape[1:])


def _pick(values: Tensor, columns: Tensor) -> Tensor:
    """`values[..., columns]`, several times faster."""
    return values.gather(2, columns.expand(*values.shape[:2], -1))


def _neighbours(known: Tensor) -> tuple[Tensor, Tensor]:
    """For (steps, columns): the nearest known step at or before each, or -1; and at or after, or the last.

    ONNX has no running maximum, so the known steps are listed in order and found by their count.
    """
    count, steps = known.long().cumsum(0), torch.arange(known.shape[0])[:, None]
    listed = torch.zeros(known.shape[0] + 2, known.shape[1], dtype=torch.int64)
    listed = listed.scatter_add(0, count, (steps + 1) * known) - 1
    after = listed.gather(0, count + (~known).long())
    return listed.gather(0, count), torch.where(after < 0, steps[-1:], after)


def _leads(step: Step, horizon: int) -> np.ndarray:
    """(7, 1 + horizon): the microseconds to each later step, by the weekday, as business days skip some."""
    counts = np.arange(horizon + 1)
    if step.unit != "weekdays":
        return np.tile(np.round(counts * (step.seconds or 0) * MICROSECONDS).astype(np.int64), (7, 1))
    days = np.arange(7).astype("datetime64[D]").astype("datetime64[us]")[:, None]
    return (step.after(days, counts) - days).astype(np.int64)
