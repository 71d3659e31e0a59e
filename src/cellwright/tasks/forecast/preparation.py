"""From a user's files to a forecasting task."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from cellwright.data.panel import Panel
from cellwright.data.roles import infer
from cellwright.data.schema import Schema
from cellwright.data.steps import DAY, HOUR, WEEK, YEAR, Step
from cellwright.data.table import Table
from cellwright.errors import InputError
from cellwright.tasks.forecast import format1, seasons, trained_times
from cellwright.tasks.forecast.features import Features, Preprocessing
from cellwright.tasks.forecast.task import ForecastTask, Part
from cellwright.tasks.forecast.windows import Windows, ranges, target_ends
from cellwright.tasks.model import Earlier, Files, Prepared
from cellwright.tasks.settings.forecast import Settings

# Up to a step of so many seconds: the horizon, and the context that a fair forecast needs.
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
_LONGEST_CONTEXT, _MOST_STEPS = 720, 10_000
_SEASONS_READ = 18, 3  # of the shorter season, and of the longer


def prepare(files: Files, settings: Settings, given: set[str], earlier: Earlier | None) -> Prepared:
    stored = dict(earlier.schema) if earlier else {}
    table, schema = _open(files, settings, earlier)
    own, target = Panel.read(table, schema), schema.target
    longest = int((target_ends(own, target) - own.starts[:-1]).max())
    if longest < 3:
        raise InputError(f"{files.train}: has no series with three steps of {target!r}; give longer series")
    horizon = settings.horizon or _usual_horizon(own, target, longest)
    if horizon >= longest and not earlier:  # whose network has learnt the later steps
        raise InputError(f"{files.train}: has {longest:,} steps, too few for --horizon {horizon}; lower it")

    if files.valid:
        later = Panel.read(schema.open(files.valid, files.encoding), schema)
        panel, cuts = _with_validation(own, later, target)
    else:
        panel, cuts = own, _cuts(own, target, horizon, settings.valid_share, "format_1" in stored)
    starts, ends = panel.starts[:-1], panel.starts[1:] if "format_1" in stored else target_ends(panel, target)
    if np.isnan(panel.values[target][ranges(starts, cuts)[1]]).all():
        raise InputError(f"{files.train}: has no {target!r} in its training part; remove its empty start")
    if earlier:
        features = Features.from_json(stored["features"])
    else:
        features, stored["context"] = _features(panel, schema, cuts, horizon, settings, "window" in given)
        schema = _annotated(schema, features)
    settings = replace(settings, window=features.window, horizon=horizon)

    train, valid = _parts(panel, target, features, cuts, ends, stored)
    for part, file, purpose in (train, files.train, "train"), (valid, files.valid or files.train, "validate"):
        if not len(part.origins):
            raise InputError(
                f"{file}: has no window to {purpose} on, which needs a value of {target!r} after an earlier "
                "one; give more rows with values"
            )
    if not (earlier and earlier.resuming):
        stored |= {"table": schema.as_json(), "features": features._asdict()}
        stored["trained"] = trained_times.spans(panel, schema, ends, stored.get("trained", []))
    task: Any = (
        format1.Task(settings, train, valid, stored["format_1"])
        if "format_1" in stored
        else ForecastTask(settings, train, valid)
    )
    unused = {"valid_share": "--valid is given"} if files.valid else {}
    if features.step.seconds is None and not earlier:
        unused |= dict.fromkeys(["date_order", "time_zone"], f"no column of {files.train} is read as dates")
    return Prepared(task, settings, stored, _summary(schema, own, features, train, valid), unused=unused)


def _open(files: Files, settings: Settings, earlier: Earlier | None) -> tuple[Table, Schema]:
    if earlier and earlier.resuming:
        schema = Schema.from_json(earlier.schema["table"])
        return schema.open(files.train, files.encoding), schema
    table, schema = infer(files.train, files.encoding, "forecast", settings)
    if not earlier:
        return table, schema

    # The target and the series may have other names now, but the network reads the columns that it learnt on.
    before, features = (
        Schema.from_json(earlier.schema["table"]),
        Features.from_json(earlier.schema["features"]),
    )
    if features.step.seconds and schema.step != features.step:
        raise InputError(
            f"{files.train}: has not the step of {features.step} that --from's run has; resample it"
        )
    if "format_1" in earlier.schema and (
        settings.quantiles or schema.named("series") or schema.named("target")[1:]
    ):
        raise InputError("--from: a run of format 1 takes one series and no --quantiles; start a new run")
    needed = {
        table.column(name, "give the columns that --from's run reads"): name
        for name in before.named("known", "input")
    }
    table.rename(needed)
    columns = [
        before.column(needed[each.name])
        if each.name in needed
        else each._replace(role="unused", note="not in the earlier run")
        if each.role in ("known", "input")
        else each
        for each in schema.columns
    ]
    return table, schema._replace(columns=columns, decimal=schema.decimal or before.decimal)


def _usual(step: Step | None) -> tuple[int, ...]:
    if step is None or step.seconds is None:
        return _WITHOUT_DATES
    return next(tuple(sizes) for longest, *sizes in _USUAL if step.seconds <= longest)


def _usual_horizon(panel: Panel, target: str, longest: int) -> int:
    """It covers the rows that most series end with to be forecast."""
    waiting = int(np.median(panel.starts[1:] - target_ends(panel, target)))
    return max(1, min(_usual(panel.step)[0], longest // 10), min(waiting, longest // 2, _MOST_STEPS))


def _cuts(panel: Panel, target: str, horizon: int, share: float, counts_rows: bool) -> np.ndarray:
    """The end of each series' training part: the same time for all, if they are on one clock."""
    starts, times = panel.starts[:-1], panel.times.instants
    ends = panel.starts[1:] if counts_rows else target_ends(panel, target)
    lengths = ends - starts
    held = np.maximum(
        np.minimum(horizon, lengths if counts_rows else lengths // 2), np.round(share * lengths)
    )
    cuts = ends - held.astype(int)
    if len(starts) == 1 or (times.dtype.kind != "M" and not np.ptp(times[starts])):
        return cuts  # steps that are counted from each series' own start say nothing of when they were
    series, steps = ranges(starts, ends)
    # The time that leaves as many steps before it as these cuts do.
    cut = np.partition(times[steps], place := min(int((cuts - starts).sum()), len(steps) - 1))[place]
    return starts + np.bincount(series[times[steps] < cut], minlength=len(starts))


def _with_validation(train: Panel, valid: Panel, target: str) -> tuple[Panel, np.ndarray]:
    """Both in one panel, with each series' cut. Where `valid` is no sequel, it holds series of its own."""
    ends, count = target_ends(train, target), len(train.keys)
    lengths = ends - train.starts[:-1]
    if train.is_timed:
        both = Panel.joined(train, valid)[0]
        starts = both.starts[:count]
        here = ranges(train.starts[:-1], ends)[1]
        there = ranges(starts, np.minimum(starts + lengths, both.starts[1 : count + 1]))[1]
        if np.array_equal(both.times.instants[there], train.times.instants[here]):
            before, after = train.values[target][here], both.values[target][there]
            if not (np.abs(after - before) > 1e-6 * np.abs(before)).any():
                return both, np.append(starts + lengths, both.starts[count:-1])
    marked = (
        each._replace(keys=each.keys.assign(**{"": part})) for each, part in ((train, "0"), (valid, "1"))
    )
    both = Panel.joined(*marked)[0]
    return both, np.append(both.starts[:count] + lengths, both.starts[count:-1])


def _features(
    panel: Panel, schema: Schema, cuts: np.ndarray, horizon: int, settings: Settings, has_window: bool
) -> tuple[Features, int]:
    """Also returns the context: the steps that a forecast should have before it to be scored."""
    assert panel.step
    starts, target = panel.starts[:-1], panel.values[schema.target]
    found = seasons.find(target, starts, cuts, panel.step)
    if settings.season and found[:1] != [settings.season]:
        found = [settings.season] * (settings.season > 1)
    longest = int((cuts - starts).max())
    usual = max(_usual(panel.step)[1], min(3 * horizon, _LONGEST_CONTEXT))
    for_seasons = [
        min(count * m, 2 * seasons.LONGEST) for count, m in zip(_SEASONS_READ, found, strict=False)
    ]
    preferred = min(max([3 * usual, *for_seasons]), int(np.diff(panel.starts).max()))
    window = settings.window or min(max(preferred, 2 * found[0] if found else 1), _MOST_STEPS)
    context = window if has_window else max(1, min(usual, (longest - horizon) // 3))

    series, steps = ranges(starts, cuts)
    inputs, known, every = schema.named("known", "input"), schema.named("known"), panel.series
    columns = {
        name: (panel.values[name], every) if name in known else (panel.values[name][steps], series)
        for name in inputs
    }
    may_be_empty = [name for name in known if pd.isna(panel.values[name])[~np.isnan(target)].any()]
    # A known column that holds one value or nothing marks some steps, such as holidays.
    fixed = [name for name in inputs if panel.is_fixed(name) and name not in may_be_empty]
    features = Features.fit(
        target[steps],
        series,
        columns,
        longest,
        window=window,
        horizon=horizon,
        step=panel.step,
        seasons=found,
        known=[name for name in known if name not in fixed],
        fixed=fixed if len(starts) > 1 else [],
        may_be_empty=may_be_empty,
    )
    return features, context


def _annotated(schema: Schema, features: Features) -> Schema:
    for name in schema.named("known", "input"):
        if name in features.fixed:
            schema = schema.with_note(name, "fixed for a series", role="input")
        elif name not in (*features.numeric, *features.categories):
            schema = schema.leave_out(name, "tells nothing in the training part")
    return schema


def _parts(
    panel: Panel, target: str, features: Features, cuts: np.ndarray, ends: np.ndarray, stored: dict[str, Any]
) -> tuple[Part, Part]:
    is_old = "format_1" in stored
    windows = Windows.of(panel, target, (format1.Preprocessing if is_old else Preprocessing)(features))
    train, valid, starts = windows.until(cuts), windows.until(ends), windows.starts

    def firsts(ends: np.ndarray) -> np.ndarray:
        """A short series must keep most of its steps for targets."""
        return starts + (features.window if is_old else np.minimum(stored["context"], (ends - starts) // 4))

    ahead = features.horizon if is_old else 1
    return (
        Part(train, train.origins(firsts(cuts), ahead)),
        Part(valid, valid.origins(np.maximum(cuts, firsts(ends)), ahead)),
    )


def _summary(schema: Schema, panel: Panel, features: Features, train: Part, valid: Part) -> str:
    gaps, found = np.isnan(panel.values[schema.target]).sum(), " and ".join(map(str, features.seasons))
    return (
        f"{schema.describe()}\n"
        f"{len(panel.keys):,} series, {len(panel.rows):,} steps, {gaps:,} with no {schema.target!r}; "
        f"season {found or 'none'}, window {features.window}, horizon {features.horizon}; "
        f"{len(train.origins):,} windows to train on and {len(valid.origins):,} to validate"
    )
