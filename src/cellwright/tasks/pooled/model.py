"""A trained model that gives each text or numeric sequence one answer."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cellwright import plots
from cellwright.data.labelled import Example, Source, open_source
from cellwright.data.labelled.formats import sequence
from cellwright.data.table import csv_header, csv_line
from cellwright.errors import InputError
from cellwright.interface import ExportOptions, Interface
from cellwright.tasks.model import Model, PathLike
from cellwright.tasks.pooled import preparation, texts
from cellwright.tasks.pooled.interface import SequenceInterface, TextInterface
from cellwright.tasks.pooled.network import Network
from cellwright.tasks.pooled.schema import Schema
from cellwright.tasks.pooled.sequences import SequenceCoding
from cellwright.tasks.settings.supervised import Settings
from cellwright.tasks.targets import Number
from cellwright.training.display import note

_EXAMPLES_AT_ONCE, _VALUES_AT_ONCE = 4096, 1 << 21


class PooledModel(Model):
    network: Network

    def __init__(self, settings: Settings, schema: Any) -> None:
        self.settings, self.schema = settings, Schema.from_json(schema)
        self.network = Network(settings, self.schema.coding, self.schema.target)

    def interface(self, options: ExportOptions) -> Interface:
        kind = TextInterface if self.schema.kind == "texts" else SequenceInterface
        return kind(self.network, self.schema, options)

    def inherit(self, earlier: Self) -> None:
        self.network.inherit(earlier.network)

    def predict(self, examples: Any) -> Any:
        """The answer for a text or for an array (time, channels), or a list of answers for several.

        An answer is a label, a list of labels, or a number. Texts may also be the rows of a DataFrame, or
        each a dict by column, as a model of several text columns needs them.
        """
        outputs, single = self._outputs(examples)
        answers = self.network.target.answers(outputs)
        return answers[0] if single else answers

    def tokenize(self, text: str) -> list[str]:
        """The tokens that the network reads, one at each step."""
        return texts.tokenize(text)

    def evaluate(
        self, file: PathLike | pd.DataFrame, *, encoding: str = "utf-8", plot: PathLike | None = None
    ) -> dict[str, Any]:
        """Scores by name: `accuracy` and `f1` for labels, `mae`, `rmse` and `r2` for numbers, and more.

        `plot` names a picture to write.
        """
        if plot:
            plots.check_path(plot)
        source, target = self._open(file, encoding), self.network.target
        name = source.table.source if source.table else file
        as_values: Any = np.array if isinstance(target, Number) else pd.Categorical
        source = source._replace(examples=preparation.with_targets(source, self.settings))
        blocks = (
            (outputs, as_values([each.label for each in block])) for block, outputs in self._blocks(source)
        )
        if not (scores := target.evaluate(blocks, plot)):
            raise InputError(f"{name}: has no examples with a target; give a file with some")
        if scores.get("unseen_labels") == scores["examples"]:
            note(f"{name}: has none of the model's classes; check its labels ({source.layout})", False)
        return scores

    def predict_file(
        self, file: PathLike, *, encoding: str = "utf-8", plain: bool | None = None, keep: Sequence[str] = ()
    ) -> Iterator[str]:
        """CSV, which begins with the columns to `keep`.

        `plain` says that lines have no label; by default they have if most begin with one.
        """
        keep, target = [keep] if isinstance(keep, str) else list(keep), self.network.target
        label_first = None if plain is None else not plain
        source = self._open(file, encoding, needs_labels=False, label_first=label_first, keep=keep)
        if source.bare_labels and plain is None:
            note(f"{file}: each line is taken to begin with a label; --plain says that it does not", False)
        if source.table:  # a column that was given by number is headed by its name
            keep = [
                own if n.isdecimal() else n
                for n, own in zip(keep, source.table.chosen("keep", keep), strict=True)
            ]
        lines = (
            f"{csv_line(example.kept)},{line}" if keep else line
            for block, outputs in self._blocks(source)
            for example, line in zip(block, target.lines(outputs), strict=True)
        )
        return itertools.chain([csv_header(keep, target.columns())], lines)

    def _open(self, file: PathLike | pd.DataFrame, encoding: str, **asked: Any) -> Source:
        """`asked` are fields of a Request."""
        path = file if isinstance(file, pd.DataFrame) else Path(file)
        return open_source(self.schema.request(path, encoding, self.settings)._replace(**asked))

    def _outputs(self, given: Any) -> tuple[Tensor, bool]:
        """The network's outputs for what `predict` takes, and whether that is a single example."""
        coding = self.schema.coding
        contents, single = (
            _arrays(given, coding.channels) if isinstance(coding, SequenceCoding) else self._texts(given)
        )
        examples = (Example(number, "", content) for number, content in enumerate(contents, 1))
        blocks = self._blocks(Source(self.schema.kind, examples, "", _example_fault))
        return torch.cat([torch.empty(0, self.network.target.width), *(rows for _, rows in blocks)]), single

    def _texts(self, given: Any) -> tuple[list[str], bool]:
        columns = self.schema.table.named("text") if self.schema.table else []
        if isinstance(given, pd.Series) and columns and set(columns) <= set(given.index):
            given = given.to_dict()  # a row of a DataFrame, and not a column of texts
        single = isinstance(given, str | Mapping) or not isinstance(given, Iterable)
        contents = given if isinstance(given, pd.DataFrame) else [given] if single else list(given)
        if isinstance(contents, list) and contents and all(isinstance(each, Mapping) for each in contents):
            contents = pd.DataFrame(contents)
        if isinstance(contents, pd.DataFrame):
            request = self.schema.request(contents, "utf-8", self.settings)._replace(needs_labels=False)
            return [each.content for each in open_source(request).examples] if len(contents) else [], single
        for number, content in enumerate(contents, 1):
            if not isinstance(content, str):
                raise _example_fault(number, f"is of type {type(content).__name__}; give this model texts")
        return contents, single

    def _blocks(self, source: Source) -> Iterator[tuple[list[Example], Tensor]]:
        """A bounded number of examples at a time, with their outputs."""
        coding: Any = self.schema.coding
        while True:
            store, block, size = coding.store(), [], 0
            for example in source.examples:
                size += preparation.put(store, example, source)
                block.append(example)
                if len(block) == _EXAMPLES_AT_ONCE or size >= _VALUES_AT_ONCE:
                    break
            if not block:
                return
            yield block, self.network.outputs(coding.inputs(store), np.arange(len(block)))


def _example_fault(number: int, message: str) -> InputError:
    return InputError(f"example {number}: {message}")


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
    return [
        sequence(array.reshape(-1, channels), n, _example_fault) for n, array in enumerate(arrays, 1)
    ], single
