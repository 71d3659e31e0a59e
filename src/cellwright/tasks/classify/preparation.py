"""From labelled files to a task."""

import math
from array import array
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from cellwright.data.batching import hold_out
from cellwright.data.labelled import Example, LabelledData, Request, open_source
from cellwright.data.numbers import is_number
from cellwright.data.spool import Numbering
from cellwright.errors import InputError
from cellwright.tasks.classify.coding import Coding, Store
from cellwright.tasks.classify.labels import Classes, coarsest_levels
from cellwright.tasks.classify.network import Network
from cellwright.tasks.classify.schema import Schema
from cellwright.tasks.classify.sequences import Recordings, SequenceCoding
from cellwright.tasks.classify.task import UNSEEN, ClassifyTask, Part
from cellwright.tasks.classify.texts import TextCoding, Texts
from cellwright.tasks.model import Files, Prepared
from cellwright.tasks.settings.classify import SEQUENCES, Settings

_MOST_CLASSES = 10_000
_FEWEST_STEPS_PER_EPOCH, _SMALLEST_BATCH = 15, 16
_FEWEST_PLANNED_STEPS = 1000
_OTHER_KINDS_OPTIONS = {
    "texts": ["stride"],
    "sequences": ["vectors", "min_count", "max_vocabulary", "word_dropout"],
}


class _Labels(NamedTuple):
    distinct: list[str]  # as written
    numbers: np.ndarray  # for each example, into `distinct`

    def targets(self, classes: Classes) -> np.ndarray:
        numbers = map(classes.number, self.distinct)
        return np.array([UNSEEN if number is None else number for number in numbers])[self.numbers]


def labelled(source: LabelledData, request: Request) -> Iterator[Example]:
    """The source's examples, of which there must be some, and each with a label."""
    example = None
    for example in source.examples:
        if not example.label.strip():
            place = f"{request.path}, {source.unit} {example.number}"
            raise InputError(f"{place}: has no label; give it one, or remove it")
        yield example
    if example is None:
        raise InputError(f"{request.path}: has no examples; give a file with some")


def prepare(files: Files, settings: Settings, given: set[str]) -> Prepared:
    request = Request(files.train, files.encoding, settings.text, settings.label, settings.channels_first)
    source = open_source(request)
    store: Any = Texts() if source.kind == "texts" else Recordings()
    labels = _read(source, request, store)
    classes = _classes(labels, source, request, settings)
    targets = labels.targets(classes)
    if source.unsure_start:
        _refuse_heading(labels, targets, source, request)
    train, held = (np.arange(len(store)), np.arange(0)) if files.valid else hold_out(targets, settings.seed)
    if not files.valid and not len(held):
        raise InputError(f"{files.train}: no class has two examples, so none can be held out; give more")

    if source.kind == "texts" and not len(store.steps):
        raise InputError(f"{files.train}: every text is empty; check the texts ({source.layout})")

    settings = _fitted(settings, given, source, len(train))
    coding, vectors = (
        TextCoding.fit(store, held, settings)
        if source.kind == "texts"
        else (SequenceCoding.fit(store, train, settings), None)
    )
    if vectors:
        settings = replace(settings, embedding_size=vectors.size)
    schema, inputs = Schema(classes, source.columns, coding), coding.inputs(store)
    valid = _validation(files, schema, settings) if files.valid else Part(inputs, targets, held)

    def build() -> Network:
        network = Network(settings, coding, len(classes))
        if vectors:
            network.encoder.words.start_from(vectors)
        return network

    task = ClassifyTask(settings, build, Part(inputs, targets, train), valid)
    facts = [
        f"{len(train):,} training and {len(valid.indices):,} validation {source.kind} ({source.layout})",
        *_describe_classes(classes, labels, valid),
        _describe_coding(coding),
        *([vectors.describe()] if vectors else []),
    ]
    return Prepared(task, settings, schema.as_json(), "; ".join(facts), unused=_unused(source, request))


def _unused(source: LabelledData, request: Request) -> dict[str, str]:
    names = [name for name, column in zip(("text", "label"), source.columns, strict=True) if column is None]
    names += _OTHER_KINDS_OPTIONS[source.kind] + ["channels_first"] * (source.unit == "line")
    return dict.fromkeys(names, f"{request.path} holds {source.kind} ({source.layout})")


def _read(source: LabelledData, request: Request, store: Store) -> _Labels:
    numbering, numbers, prefix = Numbering(), array("i"), f"{request.path}, {source.unit}"
    for number, label, content in labelled(source, request):
        store.put(content, f"{prefix} {number}")
        numbers.extend(numbering([label]))
    return _Labels(numbering.types(), np.array(numbers))


def _classes(labels: _Labels, source: LabelledData, request: Request, settings: Settings) -> Classes:
    levels = settings.label_levels or (coarsest_levels(labels.distinct) if source.bare_labels else None)
    counts = dict(zip(labels.distinct, np.bincount(labels.numbers).tolist(), strict=True))
    classes = Classes.build(counts, levels, settings.exact_labels)
    quoted, cure = (
        ", ".join(repr(name[:40]) for name in classes.names[:3]),
        f"check the labels ({source.layout})",
    )
    if len(classes) < 2:
        raise InputError(f"{request.path}: has one class only, {quoted}; give two or more, or {cure}")
    if len(classes) > min(_MOST_CLASSES, max(10, len(labels.numbers) // 2)):
        raise InputError(
            f"{request.path}: has {len(classes):,} classes, such as {quoted}, in {len(labels.numbers):,} "
            f"examples; give at most {_MOST_CLASSES:,} with two examples each on average, or {cure}"
        )
    return classes


def _refuse_heading(labels: _Labels, targets: np.ndarray, source: LabelledData, request: Request) -> None:
    """A first example with a class to itself, where most labels recur, may be a title or a header."""
    alone = np.bincount(targets)[targets] == 1
    if alone[0] and alone.mean() < 0.5 and not all(map(is_number, labels.distinct)):
        line = next(open_source(request).examples).number
        cure = "remove it" if source.bare_labels else "remove it or name its column of labels with --label"
        raise InputError(
            f"{request.path}, line {line}: no other example is labelled {labels.distinct[0][:40]!r}, "
            f"so this may be a heading; {cure}, or move it down if it is an example"
        )


def _fitted(settings: Settings, given: set[str], source: LabelledData, examples: int) -> Settings:
    """A small set needs smaller batches and more epochs, or it makes too few updates to learn from."""
    fitted = dict(SEQUENCES) if source.kind == "sequences" else {}
    fitted["batch_size"] = min(settings.batch_size, max(examples // _FEWEST_STEPS_PER_EPOCH, _SMALLEST_BATCH))
    steps = math.ceil(
        examples / (settings if "batch_size" in given else replace(settings, **fitted)).batch_size
    )
    fitted["epochs"] = max(settings.epochs, math.ceil(_FEWEST_PLANNED_STEPS / steps))
    return replace(settings, **{name: value for name, value in fitted.items() if name not in given})


def _validation(files: Files, schema: Schema, settings: Settings) -> Part:
    assert files.valid
    coding: Coding = schema.coding
    request, store = schema.request(files.valid, files.encoding, settings), coding.store()
    targets = _read(open_source(request), request, store).targets(schema.classes)
    if (targets == UNSEEN).all():
        raise InputError(
            f"{files.valid}: has none of the training file's labels; give examples of its classes"
        )
    return Part(coding.inputs(store), targets, np.arange(len(store)))


def _describe_classes(classes: Classes, labels: _Labels, valid: Part) -> Iterator[str]:
    yield f"{len(classes):,} classes"
    name = classes.namer()
    if classes.levels and (cut := [label for label in labels.distinct if label.count(":") >= classes.levels]):
        yield f"{cut[0]!r} is read as {name(cut[0])!r} (see --label-levels)"
    if merged := [label for label in labels.distinct if classes.spelling(label) != name(label)]:
        yield f"{merged[0]!r} is read as {name(merged[0])!r} (see --exact-labels)"
    if unseen := np.count_nonzero(valid.targets == UNSEEN):
        yield f"{unseen:,} validation labels are not in training, and count as wrong"


def _describe_coding(coding: TextCoding | SequenceCoding) -> str:
    if isinstance(coding, TextCoding):
        return f"vocabulary of {len(coding.counts):,}"
    return f"{coding.channels} channel{'s' * (coding.channels > 1)}, stride {coding.stride}"
