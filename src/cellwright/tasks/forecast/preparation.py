"""From a user's files to a forecasting task."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np

from cellwright.data.steps import DAY, HOUR, WEEK, YEAR, Step
from cellwright.data.table_columns import Columns
from cellwright.errors import InputError
from cellwright.tasks.forecast import linear
from cellwright.tasks.forecast.features import Features
from cellwright.tasks.forecast.series import ColumnRoles, Series
from cellwright.tasks.forecast.task import ForecastTask
from cellwright.tasks.forecast.windows import Windows
from cellwright.tasks.model import Files, Prepared
from cellwright.tasks.settings.forecast import Settings

# Up to a step of so many seconds: the horizon and the window.
_USUAL: list[tuple[float, int, int]] = [
    (HOUR - 1, 24, 96),
    (HOUR, 24, 168),
    (DAY - 1, 12, 56),
    (DAY, 14, 56),
    (WEEK, 13, 104),
    (YEAR / 12, 12, 36),
    (YEAR / 2, 4, 12),
    (math.inf, 4, 8),
]
_WITHOUT_DATES = 12, 96
_LONGEST_USUAL_WINDOW = 720
_LISTED = 8


def prepare(files: Files, settings: Settings) -> Prepared:
    if settings.target is None:
        raise InputError("--target: is missing; name the column to forecast")

    def read(path: Path) -> Columns:
        return Columns.read(path, files.encoding, [str(settings.target)])

    layout, series = _first_reading(read(files.train), settings)
    steps = len(series.target)
    horizon = settings.horizon or max(1, min(_usual(series.timeline.step)[0], steps // 10))
    end = steps if files.valid else steps - max(horizon, round(settings.valid_share * steps))
    window = settings.window or _usual_window(series.timeline.step, horizon, end)
    settings = replace(settings, window=window, horizon=horizon)
    if end < window + horizon:
        held_out = "" if files.valid else f", and {steps - end:,} more to validate on"
        raise InputError(
            f"{files.train}: has {steps:,} steps, but --window {window} and --horizon {horizon} need "
            f"{window + horizon:,}{held_out}; lower them, or give a longer series"
        )
    if np.isnan(series.target[:end]).all():
        raise InputError(
            f"{files.train}: has no {layout.target!r} in its training part; remove its empty start"
        )

    features = Features.fit(series, end, window)
    layout = layout._replace(numeric=list(features.numeric), categorical=list(features.categories))
    encoded = features.encode(series)
    train = Windows(encoded[:end], series.target[:end], features, window, horizon)
    held: tuple[np.ndarray, ...] = encoded[end - window :], series.target[end - window :]
    if files.valid:
        later = Series.read(read(files.valid), layout, settings)
        first = _first_new_step(series, later) if layout.time else None
        own = features.encode(later), later.target
        held = (
            own
            if first is None
            else tuple(np.concatenate([a, b[first:]]) for a, b in zip(held, own, strict=True))
        )
    valid = Windows(held[0], held[1], features, window, horizon)
    for windows, file, part in (train, files.train, "train"), (valid, files.valid or files.train, "validate"):
        if not len(windows.origins()):
            raise InputError(
                f"{file}: has no window to {part} on, of {window} steps and {horizon} new ones with some "
                f"{layout.target!r} in each; lower --window or --horizon, or give more rows with values"
            )

    weights, fit = linear.fit(train, linear.Terms.of(features, window, horizon))
    task = ForecastTask(settings, features, fit, weights, train, valid)
    schema = {"layout": layout._asdict(), "features": features, "fit": fit._asdict()}
    unused = {"valid_share": "--valid is given"} if files.valid else {}
    if series.timeline.step.seconds is None:
        unused |= dict.fromkeys(["date_order", "time_zone"], f"no column of {files.train} is read as dates")
    return Prepared(task, settings, schema, _summary(series, layout, train, valid), unused=unused)


def _first_reading(columns: Columns, settings: Settings) -> tuple[ColumnRoles, Series]:
    layout = ColumnRoles.find(columns, settings)
    series = Series.read(columns, layout, settings)
    timeline = series.timeline
    return layout._replace(step=timeline.step, date_order=timeline.date_order, decimal=series.decimal), series


def _usual(step: Step) -> tuple[int, ...]:
    if step.seconds is None:
        return _WITHOUT_DATES
    return next(tuple(sizes) for longest, *sizes in _USUAL if step.seconds <= longest)


def _usual_window(step: Step, horizon: int, steps: int) -> int:
    """A short series must keep most of its steps for targets."""
    preferred = max(_usual(step)[1], min(3 * horizon, _LONGEST_USUAL_WINDOW))
    return max(1, min(preferred, (steps - horizon) // 3))


def _first_new_step(train: Series, valid: Series) -> int | None:
    """Where the validation file goes on from the training file; None if it is a series apart."""
    before, after = train.timeline.times, valid.timeline.times
    _, seen, again = np.intersect1d(before.instants, after.instants, return_indices=True)
    if len(seen) and np.array_equal(train.target[seen], valid.target[again], equal_nan=True):
        return int(again.max()) + 1
    following = train.timeline.step.after(before.local[-1:], np.ones(1, int))
    return 0 if after.local[0] == following[0] else None


def _summary(series: Series, layout: ColumnRoles, train: Windows, valid: Windows) -> str:
    def listed(names: list[str]) -> str:
        return ", ".join(repr(name) for name in names[:_LISTED]) + ", ..." * (len(names) > _LISTED)

    gaps = np.isnan(series.target).sum()
    used = [*layout.numeric, *layout.categorical]
    unused = [name for name in (*series.numeric, *series.categorical) if name not in used]
    step = f"of {series.timeline.step} by {listed(layout.time)}" if layout.time else "without a time column"
    groups = {
        "numeric": layout.numeric,
        "categorical": layout.categorical,
        "unused": unused,
    }
    return "; ".join(
        [
            f"{len(series.target):,} steps {step}, {gaps:,} with no {layout.target!r}",
            *(f"{kind}: {listed(names)}" for kind, names in groups.items() if names),
            f"window {train.window}, horizon {train.horizon}",
            f"{len(train.origins()):,} windows to train on and {len(valid.origins()):,} to validate",
        ]
    )
