"""From files of examples to a task."""

import math
from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from cellwright.data.batching import hold_out
from cellwright.data.labelled import Example, Source
from cellwright.data.numbers import is_number
from cellwright.data.spool import Numbering
from cellwright.errors import InputError
from cellwright.tasks.model import Earlier, Files, Prepared
from cellwright.tasks.pooled.coding import Store
from cellwright.tasks.pooled.network import Network
from cellwright.tasks.pooled.schema import Schema
from cellwright.tasks.pooled.sequences import Recordings, SequenceCoding
from cellwright.tasks.pooled.task import Part, PooledTask
from cellwright.tasks.pooled.texts import TextCoding, Texts
from cellwright.tasks.settings.supervised import BY_TARGET, MANY_TEXTS, SEQUENCES, WIDE, Settings
from cellwright.tasks.targets import Number, OneLabel, Target, Values, choose_target
from cellwright.tasks.targets.classes import coarsest_levels
from cellwright.tasks.targets.labels import UNSEEN

_FEWEST_STEPS_PER_EPOCH, _SMALLEST_BATCH = 15, 16
_USUAL_STEPS_PER_EPOCH, _LARGEST_BATCH = 300, 128
_FEWEST_PLANNED_STEPS = 1000
_OTHER_KINDS_OPTIONS = {
    "texts": ["stride"],
    "sequences": ["vectors", "min_count", "max_vocabulary", "word_dropout"],
}


class _Examples(NamedTuple):
    """Those of one file that have a target."""

    store: Any
    values: Values
    first: int  # the number of the first
    skipped: int


def put(store: Store, example: Example, source: Source) -> int:
    try:
        return store.put(example.content)
    except InputError as error:
        raise source.fault(example.number, str(error)) from None


def with_targets(source: Source, settings: Settings) -> Iterator[Example]:
    """A missing number only goes unscored, and no label may be an answer. But a class must be given."""
    for example in source.examples:
        if settings.target_kind == OneLabel.kind and not example.label.strip():
            raise source.fault(example.number, "has no label; give it one or remove it, or see --multi-label")
        yield example


def prepare(
    source: Source,
    open_valid: Callable[[Schema], Source],
    files: Files,
    settings: Any,
    given: set[str],
    earlier: Earlier | None,
) -> Prepared:
    """`source` is the training file. `open_valid` opens the validation file, if there is one."""
    before = Schema.from_json(earlier.schema) if earlier else None
    resuming = bool(earlier and earlier.resuming)
    empty = before.coding.store() if before else Texts() if source.kind == "texts" else Recordings()
    own, place = _read(files.train, source, empty, settings), f"{files.train} ({source.layout})"
    if source.kind == "texts" and not len(own.store.steps):
        raise InputError(f"{place}: every text is empty; check the texts")
    target = before.target if before and resuming else _target(own, source, settings, place, before)
    truth, facts = target.encode(own.values), list[str]()
    groups = np.array(own.store.fingerprints) if not (before and resuming) or before.groups_copies else None

    # The validation file is read before the coding is fitted, since it may turn out to hold only copies.
    provisional = before.coding if before else _coding(own.store, np.arange(0), settings, target, None)
    other, judged = None, np.arange(0)
    if files.valid:
        valid_source = open_valid(Schema(target, source.schema, provisional))
        other = _read(files.valid, valid_source, provisional.store(), settings)
        judged = _new_examples(other.store, groups, facts)
    train, held = np.arange(len(truth)), np.arange(0)
    if not len(judged):
        train, held = hold_out(target.strata(truth), settings.seed, groups)
        if not len(held) and not len(hold_out(target.strata(truth), settings.seed)[1]):
            few = "no class has two examples" if isinstance(target, OneLabel) else "has too few examples"
            raise InputError(f"{files.train}: {few}, so none can be held out; give more")

    coding, vectors = provisional, None
    if not resuming:
        target.fit(truth[train])
        settings = fitted_settings(settings, given, source.kind, len(train), bool(earlier), target.width)
        if before or len(held):
            coding = _coding(own.store, held, settings, target, before)
    if isinstance(coding, TextCoding):
        coding, vectors = coding.with_vectors(settings)
    if vectors:
        settings = replace(settings, embedding_size=vectors.size)
    inputs = coding.inputs(own.store)
    if other and len(judged):
        valid = Part(coding.inputs(other.store), target.encode(other.values), judged)
        facts += _check_labels(valid, target, files)
    else:
        valid = Part(inputs, truth, held if len(held) else train)
        facts += ["too few examples differ, so validation is on the training examples"] * (not len(held))

    def build() -> Network:
        network = Network(settings, coding, target)
        if vectors:
            network.encoder.words.start_from(vectors)
        return network

    facts = [
        f"{len(train):,} training and {len(valid.indices):,} validation {source.kind} ({source.layout})",
        *[f"{own.skipped:,} without a target are left out"] * bool(own.skipped),
        *target.describe(own.values),
        *facts,
        coding.describe(),
        *([vectors.describe()] if vectors else []),
    ]
    return Prepared(
        PooledTask(settings, build, target.criterion, Part(inputs, truth, train), valid),
        settings,
        earlier.schema if earlier and resuming else Schema(target, source.schema, coding).as_json(),
        (f"{source.schema.describe()}\n" if source.schema else "") + "; ".join(facts),
        unused=_unused(source, files, settings),
    )


def _read(path: Path, source: Source, store: Store, settings: Settings) -> _Examples:
    numeric, first, count = settings.target_kind == Number.kind, 0, 0
    numbering, values = Numbering(), array("d" if numeric else "i")
    for count, example in enumerate(with_targets(source, settings), 1):  # noqa: B007
        if not (numeric and math.isnan(example.label)):
            put(store, example, source)
            values.extend([example.label] if numeric else numbering([example.label]))
            first = first or example.number
    if not len(store):
        missing = "value of the target" if count else "examples"
        raise InputError(f"{path}: has no {missing}; give a file with some")
    read = np.array(values) if numeric else pd.Categorical.from_codes(np.array(values), numbering.types())
    return _Examples(store, read, first, count - len(store))


def _target(own: _Examples, source: Source, settings: Any, place: str, before: Schema | None) -> Target:
    if settings.target_kind == OneLabel.kind and source.bare_labels and not settings.label_levels:
        settings = replace(settings, label_levels=coarsest_levels(pd.Categorical(own.values).categories))
    if settings.target_kind == Number.kind and source.schema and source.schema.has_header:
        settings = replace(settings, target=source.schema.target)
    target = choose_target(own.values, settings, place, before.target if before else None)
    if isinstance(target, OneLabel) and source.unsure_start:
        _refuse_heading(own, target.encode(own.values), source)
    return target


def _refuse_heading(own: _Examples, classes: np.ndarray, source: Source) -> None:
    """A first example with a class to itself, where most labels recur, may be a title or a header."""
    alone, labels = np.bincount(classes)[classes] == 1, pd.Categorical(own.values).categories
    if alone[0] and alone.mean() < 0.5 and not all(map(is_number, labels)):
        cure = "remove it" if source.bare_labels else "remove it or name its column of labels with --label"
        raise source.fault(
            own.first,
            f"no other example is labelled {labels[0][:40]!r}, so this may be a heading; {cure}, "
            "or move it down if it is an example",
        )


def _coding(
    store: Any, held: np.ndarray, settings: Settings, target: Target, before: Schema | None
) -> TextCoding | SequenceCoding:
    earlier: Any = before.coding if before else None
    if isinstance(store, Texts):
        return TextCoding.fit(store, held, settings, target.width, earlier)
    return earlier or SequenceCoding.fit(store, np.setdiff1d(np.arange(len(store)), held), settings)


def _new_examples(store: Store, trained: np.ndarray | None, facts: list[str]) -> np.ndarray:
    """The validation file's examples that are no copies of training ones."""
    is_copy = np.isin(store.fingerprints, [] if trained is None else trained)
    if is_copy.all():
        facts.append("--valid has only copies of training examples, so it is not used")
    elif is_copy.any():
        facts.append(f"{is_copy.sum():,} validation examples are copies of training ones, and are left out")
    return np.flatnonzero(~is_copy)


def _check_labels(valid: Part, target: Target, files: Files) -> Iterable[str]:
    truth = valid.truth[valid.indices]
    if isinstance(target, Number):
        return
    if (truth < 0).all():
        raise InputError(
            f"{files.valid}: has none of the training file's labels; give examples of its classes"
        )
    if unseen := np.count_nonzero(truth == UNSEEN):
        yield f"{unseen:,} validation labels are not in training, and count as wrong"


def fitted_settings(
    settings: Settings, given: set[str], kind: str, examples: int, inherits: bool, outputs: int = 1
) -> Settings:
    """A small set needs smaller batches and more epochs, or it makes too few updates to learn from.

    A large one learns as well from larger batches, and sooner.
    """
    fitted = dict(SEQUENCES) if kind == "sequences" else {}
    if kind == "texts" and outputs > 2 and examples >= MANY_TEXTS:
        fitted |= WIDE
    fitted = {} if inherits else fitted | BY_TARGET.get((settings.target_kind, kind), {})
    if settings.vectors:  # they set the width
        fitted.pop("embedding_size", None)
    largest = min(max(examples // _USUAL_STEPS_PER_EPOCH, Settings.batch_size), _LARGEST_BATCH)
    fitted["batch_size"] = min(max(examples // _FEWEST_STEPS_PER_EPOCH, _SMALLEST_BATCH), largest)
    steps = math.ceil(examples / (settings.batch_size if "batch_size" in given else fitted["batch_size"]))
    fitted["epochs"] = max(Settings.epochs, math.ceil(_FEWEST_PLANNED_STEPS / steps))
    return replace(settings, **{name: value for name, value in fitted.items() if name not in given})


def _unused(source: Source, files: Files, settings: Settings) -> dict[str, str]:
    names = ["series", "time", "categorical", "date_order", "time_zone", "per", "window"]
    names += _OTHER_KINDS_OPTIONS[source.kind]
    names += ["channels_first"] * (".npz" not in files.train.name.lower())
    if not source.table:
        names += ["text", "label", "ignore", "missing", "decimal", "header", "sheet"]
    elif source.kind == "texts" and settings.target_kind != Number.kind:
        names += ["missing", "decimal"]
    return dict.fromkeys(names, f"{files.train} holds {source.kind} ({source.layout})")
