"""From a table of series to a task."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from cellwright.data.batching import hold_out
from cellwright.data.delimited import folded
from cellwright.data.panel import Panel
from cellwright.data.schema import Schema
from cellwright.data.table import Table
from cellwright.errors import InputError
from cellwright.tasks.model import Earlier, Files, Prepared
from cellwright.tasks.pooled.network import Network as PooledNetwork
from cellwright.tasks.pooled.preparation import fitted_settings
from cellwright.tasks.pooled.sequences import SequenceCoding
from cellwright.tasks.pooled.task import Part as PooledPart
from cellwright.tasks.pooled.task import PooledTask
from cellwright.tasks.settings.supervised import STEPS, Settings
from cellwright.tasks.stepwise import splitting
from cellwright.tasks.stepwise.features import Features, Preprocessing, Scaling, is_dated
from cellwright.tasks.stepwise.model import recordings
from cellwright.tasks.stepwise.reading import Stored, read_panel, series_targets
from cellwright.tasks.stepwise.task import Part, StepTask
from cellwright.tasks.targets import Number, Target, choose_target

# Of series, for some to be held out. A few that are recorded by date, such as rivers, are the very ones that
# the model is for, so training should see them all.
_FEWEST_SERIES, _FEWEST_DATED_SERIES = 3, 10
_TEXT_OPTIONS = "vectors", "min_count", "max_vocabulary", "word_dropout", "channels_first"
_COLUMN_OPTIONS = "target", "label", "multi_label", "series", "time", "ignore", "categorical", "text"


class _Data(NamedTuple):
    panel: Panel
    other: Panel | None  # from --valid
    schema: Schema
    target: Target
    before: Stored | None
    resuming: bool

    @property
    def inputs(self) -> list[str]:
        return self.schema.named("input")

    def truth(self, panel: Panel) -> np.ndarray:
        return self.target.encode(panel.values[self.schema.target])


def prepare(
    table: Any, schema: Any, files: Files, settings: Any, given: set[str], earlier: Earlier | None
) -> Prepared:
    """`table` and `schema` are those of the training file. With an `earlier` run, its schema reads that."""
    before, resuming = (
        Stored.from_json(earlier.schema) if earlier else None,
        bool(earlier and earlier.resuming),
    )
    if before:
        schema = before.table if resuming else before.table.with_options(settings)
        table = schema.open(files.train, files.encoding)
    panel = read_panel(table, schema, settings.target_kind)
    other = (
        read_panel(schema.open(files.valid, files.encoding), schema, settings.target_kind)
        if files.valid
        else None
    )
    values = panel.values[schema.target]
    target = before.target if before and resuming else _target(table, schema, values, settings, before)
    data = _Data(panel, other, schema, target, before, resuming)

    can_pool = len(panel.keys) > 1 and series_targets(panel, values, target) is not None
    per = earlier.settings.per if earlier else settings.per or ("series" if can_pool else "step")
    if per == "series" and not can_pool:
        cure = "start a new run" if earlier else "give --per step, or see --series"
        raise InputError(f"{table.source}: does not have several series with one target each; {cure}")
    facts: list[str] = []
    prepare_kind = _per_series if per == "series" else _per_step
    task, settings, stored = prepare_kind(data, replace(settings, per=per), given, facts)
    facts += target.describe(values)
    if extras := stored.features.describe():
        facts.append(f"also reads {' and '.join(extras)}")
    summary = f"{stored.table.describe()}\n{'; '.join(facts)}"
    schema = earlier.schema if earlier and resuming else stored.as_json()
    return Prepared(task, settings, schema, summary, unused=_unused(table, stored.table, settings, earlier))


def _target(table: Table, schema: Schema, values: Any, settings: Any, before: Stored | None) -> Target:
    if settings.target_kind == Number.kind:
        settings = replace(settings, target=schema.target)
    place = f"{table.source}, column {', '.join(map(repr, schema.named('target')))}"
    return choose_target(values, settings, place, before.target if before else None)


def _unused(table: Table, schema: Schema, settings: Settings, earlier: Earlier | None) -> dict[str, str]:
    others = ["window"] if settings.per == "series" else ["stride", "adversarial", "embedding_size"]
    reasons = dict.fromkeys(_TEXT_OPTIONS, f"{table.source} holds series")
    reasons |= dict.fromkeys(others, f"the model gives an answer for each {settings.per} (see --per)")
    for name in _COLUMN_OPTIONS:
        asked, has = getattr(settings, name, None), schema.named("target" if name == "label" else name)
        agrees = bool(has) and [*map(folded, map(str, np.atleast_1d(asked or [])))] == [*map(folded, has)]
        if earlier and asked != getattr(earlier.settings, name, None) and not agrees:
            reasons[name] = "the run that --from names has settled it"
    return reasons


def _per_series(
    data: _Data, settings: Settings, given: set[str], facts: list[str]
) -> tuple[Any, Any, Stored]:
    panel, other, schema, target, before, resuming = data

    def labelled(panel: Panel) -> tuple[np.ndarray, np.ndarray]:
        if (values := series_targets(panel, panel.values[schema.target], target)) is None:
            raise InputError(f"{panel.source}: the target changes within a series; give --per step")
        truth = target.encode(values)
        return truth, np.flatnonzero(target.is_given(truth))

    (truth, train), copies = labelled(panel), splitting.fingerprints(panel, data.inputs)
    if other:
        other_truth, held = labelled(other)
        held = _without_copies(
            other, held, np.isin(splitting.fingerprints(other, data.inputs), copies), facts
        )
    if not other or not len(held):
        other = None
        train, held = (
            train[part] for part in hold_out(target.strata(truth[train]), settings.seed, copies[train])
        )
    if not len(held):
        cure = "give more, or --per step for an answer at each step"
        raise InputError(f"{panel.source}: has too few different series to hold one out; {cure}")

    features = before.features if before else Features.fit(panel, data.inputs, np.isin(panel.series, train))
    store = recordings(panel, _checked(features, panel))
    if not resuming:
        target.fit(truth[train])
        settings = fitted_settings(settings, given, "sequences", len(train), bool(before))
    coding = before.coding if before and before.coding else SequenceCoding.fit(store, train, settings)
    inputs = coding.inputs(store)
    valid = (coding.inputs(recordings(other, features)), other_truth) if other else (inputs, truth)
    parts = PooledPart(inputs, truth, train), PooledPart(*valid, held)
    facts[:0] = [f"an answer for each series; {len(train):,} training and {len(held):,} validation series"]
    task = PooledTask(settings, lambda: PooledNetwork(settings, coding, target), target.criterion, *parts)
    return task, settings, Stored(schema, target, features, coding)


def _per_step(data: _Data, settings: Settings, given: set[str], facts: list[str]) -> tuple[Any, Any, Stored]:
    panel, other, schema, target, before, resuming = data
    fitted = {name: STEPS[name] for name in ("epochs", "patience", "batch_size")} if before else STEPS
    settings = replace(settings, **{name: value for name, value in fitted.items() if name not in given})
    truth = data.truth(panel)
    train = np.flatnonzero(target.is_given(truth))
    copies = splitting.fingerprints(panel, data.inputs)
    named = [
        name for name in schema.named("series") if folded(name) in map(folded, settings.categorical or ())
    ]
    enough = _FEWEST_DATED_SERIES if is_dated(panel) else _FEWEST_SERIES
    by_series = not named and len(np.unique(copies[panel.series[train]])) >= enough
    if other:
        other, held = _later_rows(data, other, copies, facts)
    if not other or not len(held):
        other, is_held = None, _held_rows(data, truth, train, copies, by_series, settings.seed)
        train, held = train[~is_held], train[is_held]

    own = Part(torch.empty(0), panel.starts, truth, train)
    is_read = own.is_read()
    if before:
        features = before.features
    else:
        # Where validation asks about the same series later on, the model may tell them by their names.
        asked = set() if other else set(np.unique(panel.series[held]))
        same = bool(data.inputs) and len(asked) > 1 and asked <= set(np.unique(panel.series[train]))
        features = Features.fit(panel, [*data.inputs, *(schema.named("series") if same else named)], is_read)
        features = _checked(features.with_clock(panel, is_read, has_ages=by_series), panel)
    inputs = features.inputs(panel)
    scaling = before.scaling if before and before.scaling else Scaling.fit(features, inputs, is_read)
    preprocessing = Preprocessing(features, scaling)
    own = own._replace(x=preprocessing(**inputs)[:, 0])
    valid = own._replace(scored=held)
    if other:
        valid = Part(preprocessing(**features.inputs(other))[:, 0], other.starts, data.truth(other), held)

    if not resuming:
        target.fit(truth[train])
    origin = other.source if other else _describe_held(panel, train, held)
    facts[:0] = [
        f"an answer at each step; {len(train):,} training and {len(held):,} validation rows ({origin})"
    ]
    if unscored := np.count_nonzero(~target.is_given(truth)):
        facts.append(f"{unscored:,} rows without a target are read but not scored")
    task = StepTask(settings, features, target, own, valid, by_series)
    return task, settings, Stored(schema, target, features, None, scaling)


def _checked(features: Features, panel: Panel) -> Features:
    if not features.measured + features.coded:
        cure = "add columns of measurements, or predict it from its own past with `train forecast`"
        raise InputError(f"{panel.source}: has no column to read besides the target; {cure}")
    return features


def _without_copies(other: Panel, items: np.ndarray, is_copy: np.ndarray, facts: list[str]) -> np.ndarray:
    """The items of the validation file that training does not have too."""
    if not len(items):
        raise InputError(f"{other.source}: has no rows with a target; give a file with some")
    if count := np.count_nonzero(is_copy[items]):
        facts.append(
            f"{count:,} of the {len(items):,} targets in --valid are in training too, and are left out"
        )
    return items[~is_copy[items]]


def _later_rows(data: _Data, other: Panel, copies: np.ndarray, facts: list[str]) -> tuple[Panel, np.ndarray]:
    """The validation file's rows to score. If it begins after the training file ends, that is its history."""
    panel, truth = data.panel, data.truth(other)
    is_scored = data.target.is_given(truth)
    if is_scored.any() and not isinstance(data.target, Number) and (truth < 0).all():
        raise InputError(f"{other.source}: has none of the training file's labels; give rows of its classes")
    is_copy = np.isin(splitting.fingerprints(other, data.inputs), copies)[other.series]
    if panel.is_timed and is_dated(panel) == is_dated(other):
        if other.times.instants.min() > panel.times.instants.max():
            other, is_later = Panel.joined(panel, other)
            is_scored, is_copy = is_later & data.target.is_given(data.truth(other)), ~is_later
        else:
            names = [*data.inputs, data.schema.target]
            is_copy |= np.isin(splitting.row_prints(other, names), splitting.row_prints(panel, names))
    return other, _without_copies(other, np.flatnonzero(is_scored), is_copy, facts)


def _held_rows(
    data: _Data, truth: np.ndarray, scored: np.ndarray, copies: np.ndarray, by_series: bool, seed: int
) -> np.ndarray:
    """Marks those of the `scored` rows that are held out."""
    panel, series = data.panel, data.panel.series[scored]
    classes = np.zeros_like(scored)
    if not isinstance(data.target, Number):
        classes = np.unique(data.target.strata(truth[scored]), return_inverse=True)[1]
    if by_series and (is_held := splitting.held_series(copies[series], classes, seed)).any():
        return is_held
    # A copy of a series counts as having the original's times, so that it is cut at the same step.
    _, firsts, originals = np.unique(copies, return_index=True, return_inverse=True)
    steps = scored - panel.starts[series] + panel.starts[firsts[originals]][series]
    if not (is_held := splitting.held_times(panel.times.instants[steps], classes)).any():
        raise InputError(f"{panel.source}: has too few rows with a target to hold some out; give more")
    return is_held


def _describe_held(panel: Panel, train: np.ndarray, held: np.ndarray) -> str:
    series = np.unique(panel.series[held])
    is_whole = len(panel.keys) > 1 and not np.isin(series, panel.series[train]).any()
    return f"{len(series):,} of {len(panel.keys):,} series" if is_whole else "the latest"
