"""A trained classifier."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from cellwright import plots
from cellwright.data.labelled import Example, open_source
from cellwright.data.labelled.sequences import checked
from cellwright.data.table import csv_line
from cellwright.errors import InputError
from cellwright.interface import ExportOptions, Interface
from cellwright.tasks.classify import preparation, texts
from cellwright.tasks.classify.interface import class_interface
from cellwright.tasks.classify.network import Network
from cellwright.tasks.classify.schema import Schema
from cellwright.tasks.classify.sequences import SequenceCoding
from cellwright.tasks.confusion import Confusion
from cellwright.tasks.model import Earlier, Files, Model, PathLike, Prepared
from cellwright.tasks.settings.classify import Settings
from cellwright.training.display import note

_EXAMPLES_AT_ONCE, _VALUES_AT_ONCE = 4096, 1 << 21


class Classifier(Model):
    """Gives a text or a numeric sequence one of its `classes`."""

    task, settings_type = "classify", Settings
    network: Network

    def __init__(self, settings: Settings, schema: Any) -> None:
        self.settings, self.schema = settings, Schema.from_json(schema, settings)
        self.classes = self.schema.classes.names
        self.network = Network(settings, self.schema.coding, len(self.classes))

    @classmethod
    def prepare(
        cls, files: Files, settings: Settings, given: set[str], earlier: Earlier | None = None
    ) -> Prepared:
        return preparation.prepare(files, settings, given)

    def interface(self, options: ExportOptions) -> Interface:
        return class_interface(self, options)

    def predict(self, examples: Any) -> Any:
        """The label of a text or of an array (time, channels), or a list of labels for several."""
        rows, single = self._probabilities(examples)
        labels = [self.classes[number] for number in rows.argmax(1)]
        return labels[0] if single else labels

    def probabilities(self, examples: Any) -> Any:
        """{label: probability} for what `predict` takes, or a list of those for several."""
        rows, single = self._probabilities(examples)
        tables = [dict(zip(self.classes, row, strict=True)) for row in rows.tolist()]
        return tables[0] if single else tables

    def tokenize(self, text: str) -> list[str]:
        """The tokens that the network reads, one at each step."""
        return texts.tokenize(text)

    def evaluate(
        self, file: PathLike, *, encoding: str = "utf-8", plot: PathLike | None = None
    ) -> dict[str, Any]:
        """Returns `accuracy`, macro `f1`, the numbers of `examples` and of those with `unseen_labels`, which
        count as wrong, and a table by `class`. `plot` names a picture of the confusions to write."""
        if plot:
            plots.check_path(plot)
        request = self.schema.request(Path(file), encoding, self.settings)
        source, confusion = open_source(request), Confusion(self.classes)
        name = self.schema.classes.namer()
        for labels, rows in self._blocks(preparation.labelled(source, request), f"{file}, {source.unit}"):
            confusion.add(map(name, labels), (self.classes[number] for number in rows.argmax(1)))
        unseen = {true for true, _ in confusion.pairs}.difference(self.classes)
        if len(unseen) == len({true for true, _ in confusion.pairs}):
            note(f"{file}: has none of the model's classes; check its labels ({source.layout})", False)
        if plot:
            plots.save(confusion.draw(), plot)
        table = confusion.by_class()
        return {
            "accuracy": confusion.accuracy(),
            "f1": confusion.macro_f1(),
            "examples": confusion.pairs.total(),
            "unseen_labels": sum(table[label]["support"] for label in unseen),
            "class": table,
        }

    def predict_file(
        self, file: PathLike, *, encoding: str = "utf-8", plain: bool | None = None
    ) -> Iterator[str]:
        """CSV. `plain` says that lines have no label; by default they have if most begin with a class."""
        request = self.schema.request(Path(file), encoding, self.settings)
        source = open_source(
            request._replace(needs_labels=False, label_first=None if plain is None else not plain)
        )
        if source.bare_labels and plain is None:
            note(f"{file}: each line's first word is taken for a label; --plain reads it as text", False)
        starts = [csv_line([label]) for label in self.classes]
        numbers = ",%.6g" * len(self.classes)
        lines = (
            starts[best] + numbers % tuple(row)
            for _, rows in self._blocks(source.examples, f"{file}, {source.unit}")
            for best, row in zip(rows.argmax(1), map(np.ndarray.tolist, rows), strict=True)
        )
        return itertools.chain([csv_line(["label", *(f"p({label})" for label in self.classes)])], lines)

    def _probabilities(self, given: Any) -> tuple[np.ndarray, bool]:
        coding = self.schema.coding
        contents, single = (
            _arrays(given, coding.channels) if isinstance(coding, SequenceCoding) else _texts(given)
        )
        blocks = self._blocks((Example(n, "", content) for n, content in enumerate(contents, 1)), "example")
        return np.concatenate([np.empty((0, len(self.classes))), *(rows for _, rows in blocks)]), single

    def _blocks(self, examples: Iterable[Example], prefix: str) -> Iterator[tuple[list[str], np.ndarray]]:
        """The labels and the probabilities of a bounded number of examples at a time."""
        coding: Any = self.schema.coding
        remaining = iter(examples)
        while True:
            store, labels, size = coding.store(), [], 0
            for number, label, content in remaining:
                size += store.put(content, f"{prefix} {number}")
                labels.append(label)
                if len(labels) == _EXAMPLES_AT_ONCE or size >= _VALUES_AT_ONCE:
                    break
            if not labels:
                return
            yield (
                labels,
                self.network.log_probabilities(coding.inputs(store), np.arange(len(labels))).exp().numpy(),
            )


def _texts(given: Any) -> tuple[list[str], bool]:
    single = isinstance(given, str) or not isinstance(given, Iterable)
    contents = [given] if single else list(given)
    if hasattr(given, "keys") and not hasattr(given, "to_list"):  # whose keys would pass for texts
        raise InputError(f"give a text or a list of texts, not a {type(given).__name__}")
    for number, content in enumerate(contents, 1):
        if not isinstance(content, str):
            raise InputError(f"example {number}: is of type {type(content).__name__}; give this model texts")
    return contents, single


def _arrays(given: Any, channels: int) -> tuple[list[np.ndarray], bool]:
    """One sequence is a run of steps, each a number or `channels` of them."""
    expected = f"give numbers shaped (time, {channels}), or a list of such arrays"
    try:
        given = np.asarray(given) if hasattr(given, "__array__") else list(given)
        single = len(given) > 0 and np.shape(given[0]) in ((), (channels,))
        arrays = [np.asarray(each, np.float64) for each in ([given] if single else given)]
    except (TypeError, ValueError) as error:
        raise InputError(f"{error}; {expected}") from None
    for number, array in enumerate(arrays, 1):
        if array.shape[1:] != (channels,) and not (array.ndim == channels == 1):
            raise InputError(f"example {number}: has the shape {array.shape}; {expected}")
    return [checked(array.reshape(-1, channels), f"example {n}") for n, array in enumerate(arrays, 1)], single
