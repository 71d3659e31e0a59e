"""A table of many series, each in the order of its times. One series is a panel of one."""

import re
from collections.abc import Callable
from datetime import timezone
from typing import Any, NamedTuple, Self
from unicodedata import normalize

import numpy as np
import pandas as pd

from cellwright.data.dates import Times, in_zone
from cellwright.data.numbers import number
from cellwright.data.schema import Schema
from cellwright.data.steps import DAY, Step
from cellwright.data.table import Table
from cellwright.data.timeline import WITHOUT_TIME, groups, read_times
from cellwright.errors import InputError

_MOST_STEPS_A_ROW = 20
_TOTAL = re.compile(r"(?i)(grand )?totals?:?|sum|average|mean")


class Panel(NamedTuple):
    source: str
    keys: pd.DataFrame  # a row for each series, as the table wrote its series columns
    starts: np.ndarray  # series s has the steps starts[s]:starts[s + 1]
    times: Times  # of each step; without a time column, 1, 2, ... in each series
    rows: np.ndarray  # each step's place in `table.read()`; -1 for a step that has no row
    values: dict[str, Any]  # by column: floats with NaN in their gaps, or a pd.Categorical
    step: Step | None = None  # if there is a step for each of its ticks
    zone: object = None
    is_timed: bool = True

    @classmethod
    def read(cls, table: Table, schema: Schema, regular: bool = True) -> Self:
        """`regular` adds the steps that have no row, and refuses times that repeat or lie off the step."""
        frame, targets = table.read(), schema.named("target")
        series, firsts = groups(frame[schema.named("series")])
        keys = frame[schema.named("series")].iloc[firsts]
        for name in keys.columns[(keys == "").any()]:
            raise table.fault((keys[name] == "").idxmax(), f"has no series in column {name!r}; fill it in")
        for name, cell in frame.iloc[-1, :3].items():
            if _TOTAL.fullmatch(str(cell)) and (frame[name] == cell).sum() == 1:
                raise table.fault(frame.index[-1], f"looks like a row of totals ({cell!r}); remove it")
        is_timed, rows = bool(schema.named("time")), np.arange(len(frame))
        if is_timed:
            times = read_times(table, schema, series)[0]
        else:
            rows, times = _counted_rows(table, schema, series, regular)
        values: dict[str, Any] = {}
        for name, kind, role, _ in schema.columns:
            if role in ("target", "known", "input"):
                cells = frame[name] if name in frame else pd.Series("", frame.index, "string")
                read = (
                    schema.numbers(table, cells)
                    if kind == "number"
                    else categories_of(cells, role == "target")
                )
                values[name] = read[rows]
        zone, keys = schema.time_zone or table.zone, keys.reset_index(drop=True)
        panel = cls(table.source, keys, rows[:0], times, rows, values, None, zone, is_timed)
        panel = panel._sorted(series[rows])
        if regular:
            step, lines = schema.step if is_timed else Step("number", 1), frame.index[panel.rows]
            panel = panel._regular(step, lambda at, message: table.fault(lines[at], message))
        return panel._stacked(targets, schema.target) if len(targets) > 1 else panel

    @classmethod
    def joined(cls, earlier: Self, later: Self) -> tuple[Self, np.ndarray]:
        """Series are matched by their keys, and a time that both have is `later`'s. Also marks its rows."""
        keys = pd.concat([earlier.keys, later.keys], ignore_index=True)
        owners, firsts = groups(keys.map(lambda key: key.removesuffix(".0")))  # as pandas saves whole numbers
        series = np.concatenate([owners[earlier.series], owners[len(earlier.keys) + later.series]])
        times, old = later.times, len(earlier.rows)
        if not later.is_timed:
            times = Times(times.local + np.bincount(series[:old], minlength=len(firsts))[series[old:]])
        if len({(each.local.dtype.kind, each.offsets is None) for each in (earlier.times, times)}) > 1:
            raise InputError(f"{later.source}: has another kind of time than {earlier.source}; use one kind")
        zoned = [each.offsets for each in (earlier.times, times) if each.offsets is not None]
        offsets = np.concatenate(zoned) if zoned else None
        times = Times(np.append(earlier.times.local, times.local), offsets)
        values = {name: _concatenated([earlier.values[name], own]) for name, own in later.values.items()}
        rows, is_later = np.concatenate([earlier.rows, later.rows]), np.arange(len(series)) >= old
        stamps = pd.MultiIndex.from_arrays([series, times.instants])
        kept = np.flatnonzero((rows >= 0) & (is_later | ~stamps.isin(stamps[is_later & (rows >= 0)])))
        both = later._replace(keys=keys.iloc[firsts].reset_index(drop=True), times=times, values=values)
        both = both._replace(rows=np.arange(len(rows)))._take(kept)._sorted(series[kept])
        if later.step:
            source = f"{later.source}, after {earlier.source}"
            both = both._regular(later.step, lambda _, message: InputError(f"{source}: {message}"))
        return both._replace(rows=np.where(both.rows < 0, -1, rows[both.rows])), both.rows >= old

    @property
    def series(self) -> np.ndarray:
        """The number of each step's series."""
        return np.repeat(np.arange(len(self.keys)), np.diff(self.starts))

    def is_fixed(self, name: str) -> bool:
        """Whether the column has at most one value in each series."""
        return bool((pd.Series(self.values[name]).groupby(self.series).agg("nunique") <= 1).all())

    def extended(self, counts: np.ndarray | int) -> Self:
        """With so many empty steps after each series."""
        spans = np.ones(len(self.rows), int)
        spans[self.starts[1:] - 1] += counts
        return self._spread(spans)

    def labels(self, steps: np.ndarray) -> pd.Index:
        """The times of these steps, to be shown."""
        local, offsets = times = self.times.take(steps)
        if local.dtype.kind != "M":
            return pd.Index(local.astype(int) if (local % 1 == 0).all() else local.round(9))
        if offsets is None or not len(local):
            return pd.DatetimeIndex(local)
        if self.zone and self.step and (self.step.seconds or 0) >= DAY:  # days keep their time on the clock
            return pd.DatetimeIndex(local).tz_localize(self.zone, np.ones(len(local), bool), "shift_forward")
        return pd.DatetimeIndex(times.instants, tz="UTC").tz_convert(
            self.zone or timezone(pd.Timedelta(offsets[-1]))
        )

    def _take(self, steps: np.ndarray) -> Self:
        values = {name: column[steps] for name, column in self.values.items()}
        return self._replace(times=self.times.take(steps), rows=self.rows[steps], values=values)

    def _sorted(self, series: np.ndarray) -> Self:
        instants, starts = (
            self.times.instants,
            np.append(0, np.bincount(series, minlength=len(self.keys)).cumsum()),
        )
        in_order = (
            (series[1:] > series[:-1]) | ((series[1:] == series[:-1]) & (instants[1:] >= instants[:-1]))
        ).all()
        return (self if in_order else self._take(np.lexsort([instants, series])))._replace(starts=starts)

    def _regular(self, step: Step | None, fault: Callable[[int, str], InputError]) -> Self:
        def misfit(at: int, what: str) -> InputError:
            before, after = self.labels(np.array([at, at + 1])).astype(str)
            return fault(at + 1, f"{after} follows {before}, {what}")

        inner = np.ones(len(self.rows) - 1, bool)  # the pairs of neighbours within a series
        inner[self.starts[1:-1] - 1] = False
        for at in np.flatnonzero(inner & (self.times.instants[1:] == self.times.instants[:-1]))[:1]:
            cure = f"give --series, or --time-zone if the clocks went back, {WITHOUT_TIME}"
            raise misfit(at, f"so a time repeats; {cure}")
        if step is None:
            raise InputError(f"{self.source}: no series has two rows; give longer series, or see --series")
        if (step.unit == "number") != (self.times.local.dtype.kind != "M"):
            raise fault(0, "has another kind of time than the training file had; use that kind")
        counts = np.where(inner, step.counts(self.times), 1)
        if not counts.all():
            raise misfit(int(counts.argmin()), f"off the step of {step}; resample the series, {WITHOUT_TIME}")
        if inner.sum() > 1 and counts[inner].min() > 1:
            raise misfit(
                int(inner.argmax()),
                f"but the model was trained on a step of {step}; give rows with that step",
            )
        if counts.sum() > _MOST_STEPS_A_ROW * len(self.rows):
            share = f"fewer than one step of {step} in {_MOST_STEPS_A_ROW}"
            raise misfit(int(counts.argmax()), f"so that {share} has a row; mend the time, {WITHOUT_TIME}")
        return self._replace(step=step)._spread(np.append(counts, 1))

    def _spread(self, spans: np.ndarray) -> Self:
        """Each step becomes so many: itself, and empty ones after it."""
        if (spans == 1).all():
            return self
        assert self.step
        places, before = np.append(0, spans.cumsum()), np.repeat(np.arange(len(spans)), spans)
        ahead = np.arange(len(before)) - places[before]
        spread, added = self._take(before), np.flatnonzero(ahead)
        local, offsets = spread.times
        local[added], spread.rows[added] = self.step.after(local[added], ahead[added]), -1
        if self.zone and offsets is not None and (self.step.seconds or 0) < DAY:
            local[added], offsets[added] = in_zone(spread.times.take(added), self.zone)
        for column in spread.values.values():
            column[added] = np.nan
        return spread._replace(starts=places[self.starts])

    def _stacked(self, targets: list[str], name: str) -> Self:
        """A series for each of these columns, from its first value on. They share the other columns."""
        target = np.concatenate([self.values[each] for each in targets])
        steps, count = np.tile(np.arange(len(self.rows)), len(targets)), len(self.keys)
        series = self.series[steps] + count * (np.arange(len(steps)) // len(self.rows))
        has_begun = np.maximum.accumulate(np.where(np.isnan(target), -1, series)) == series
        has_begun |= np.diff(series, append=-1) != 0  # an empty column keeps its last step
        keys = pd.concat([self.keys] * len(targets), ignore_index=True)
        keys.insert(0, "column" if "series" in keys else "series", np.repeat(targets, count))
        shared = self._replace(values={key: self.values[key] for key in self.values.keys() - set(targets)})
        shared = shared._take(steps[has_begun])
        values = {
            name: target[has_begun],
            **{key: shared.values[key] for key in self.values if key in shared.values},
        }
        return shared._replace(keys=keys, values=values)._sorted(series[has_begun])


def _counted_rows(
    table: Table, schema: Schema, series: np.ndarray, regular: bool
) -> tuple[np.ndarray, Times]:
    """Without times, an empty row may be a gap or nothing, and the wrong reading shifts every later step."""
    frame, words = table.read(), {code.lower() for code in schema.missing}
    rows, lines = np.arange(len(frame)), frame.index.to_numpy()
    is_empty = (frame.iloc[:, 0] == "").to_numpy(bool) & (frame.shape[1] == 1)
    if regular and table.text and not series.any() and (is_empty.any() or (np.diff(lines) > 1).any()):
        if "blank" in words:
            return rows, Times(lines - lines[0] + 1.0)
        # In one column, programs write a gap as "". Among several, a line without separators is no row.
        doubtful = [
            n for n, cells in table.text.records() if not any(cells) and bool(cells) == (frame.shape[1] > 1)
        ]
        doubtful = [line for line in doubtful if lines[~is_empty][0] < line < lines[-1]]
        if doubtful and "none" not in words:
            cure = "write NA there or remove it, or train with --missing blank or --missing none"
            raise table.fault(doubtful[0], f"is empty, and may be a missing value or nothing; {cure}")
        rows = rows[~np.isin(lines, doubtful) & (is_empty.cumprod() == 0)]
    return rows, Times(pd.Series(series[rows]).groupby(series[rows]).cumcount().to_numpy() + 1.0)


def categories_of(cells: pd.Series, as_written: bool = False) -> pd.Categorical:
    """Unless `as_written`, TRUE and True are one, as are 1 and 1.0. NA is a category, as it may be a name."""
    codes, distinct = pd.factorize(cells.astype("string"))
    names = [
        text
        if as_written
        else normalize("NFKC", text).casefold()
        if (value := number(text)) is None
        else f"{value:.15g}"
        for text in distinct.tolist()
    ]
    return pd.Categorical(np.array([name or None for name in names], object)).take(codes)


def _concatenated(parts: list[Any]) -> Any:
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts)
    return pd.api.types.union_categoricals(
        [part.set_categories(part.categories.astype(object)) for part in parts]
    )
