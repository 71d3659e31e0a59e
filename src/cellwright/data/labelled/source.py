"""What a reader of labelled examples is asked, and what it answers."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from cellwright.data.numbers import is_missing, number
from cellwright.data.schema import Schema
from cellwright.data.table import Table
from cellwright.data.text import read_lines
from cellwright.errors import InputError


class Example(NamedTuple):
    number: int  # of its line, or in an array of its row; from 1
    label: Any  # as written, and empty if there is none; for regression a number, or NaN
    content: Any  # a text, or an array (time, channels) with NaN where a value is missing
    kept: Sequence[str] = ()  # its cells in the columns to keep


class Source(NamedTuple):
    """An opened file. A table of "series" has no examples, as its rows are steps."""

    kind: str  # "texts", "sequences" or "series"
    examples: Iterator[Example]
    layout: str  # in words, for the user to check
    fault: Callable[[int, str], InputError]  # names the place of the example with this number
    table: Table | None = None
    schema: Schema | None = None
    bare_labels: bool = False  # each line's first word, with no mark
    unsure_start: bool = False  # whether a title or a header could pass for the first example


class Request(NamedTuple):
    path: Any  # or, for a trained model, a DataFrame
    encoding: str
    settings: Any  # of `classify` or `regress`
    # The rest is for files that a trained model reads.
    kind: str | None = None
    schema: Schema | None = None  # if the training file was a table
    classes: Sequence[str] = ()
    is_label: Callable[[str], bool] = lambda _: False
    length: int | None = None  # that all training sequences had
    needs_labels: bool = True
    label_first: bool | None = True  # whether lines begin with a label; None to tell by `is_label`
    keep: Sequence[str] = ()

    @property
    def is_numeric(self) -> bool:
        return self.settings.target_kind == "number"

    @property
    def has_several(self) -> bool:
        return self.settings.target_kind == "several labels"

    def lines(self) -> Iterator[tuple[int, str]]:
        """Those that hold anything. Spreadsheets save an empty row as its separators."""
        lines = enumerate(map(str.strip, read_lines(self.path, self.encoding)), 1)
        return (pair for pair in lines if pair[1].strip(",;\t "))

    def begins_with_labels(self, first_fields: Sequence[str]) -> bool:
        if self.label_first is None:
            return 2 * sum(map(self.is_label, first_fields)) > len(first_fields)
        return self.label_first

    def fault(self, line: int, message: str) -> InputError:
        return InputError(f"{self.path}, line {line}: {message}")

    def label(self, line: int, cell: str) -> Any:
        """An example's label, from its text."""
        return self.number(line, cell) if self.is_numeric and self.needs_labels else cell

    def number(self, line: int, cell: str) -> float:
        value = math.nan if is_missing(cell.strip()) else number(cell)
        if value is None and (value := number(cell, ",")) is None:
            raise self.fault(line, f"{cell[:40]!r} is no number; mend it, or write NaN if it is missing")
        return value
