"""What a reader of labelled examples is asked, and what it answers."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, Literal, NamedTuple

from cellwright.data.text import read_lines
from cellwright.errors import InputError

Kind = Literal["texts", "sequences"]

SAMPLE = 1000  # rows that a guess looks at
TEXT_NAMES = "text", "sentence", "review", "content", "body", "message", "tweet", "comment", "question"
LABEL_NAMES = "label", "class", "category", "target", "sentiment", "intent", "topic", "labels", "y"


class Example(NamedTuple):
    number: int  # of its line, or in an array of its row; from 1
    label: Any  # as written, and empty if there is none; for regression a number, or NaN
    content: Any  # a text, or an array (time, channels) with NaN where a value is missing
    kept: tuple[str, ...] = ()  # the cells of the columns to keep


class Request(NamedTuple):
    path: Path
    encoding: str = "utf-8"
    text: str | None = None  # names of columns
    label: str | None = None
    channels_first: bool = False
    numeric: bool = False  # whether the labels are numbers to regress
    # The rest is for files that a trained model reads.
    kind: Kind | None = None
    needs_labels: bool = True
    keep: Sequence[str] = ()
    label_first: bool | None = True  # whether lines begin with a label; None to tell by `is_class`
    is_class: Callable[[str], bool] = lambda _: False
    length: int | None = None  # that all training sequences had

    def lines(self) -> Iterator[tuple[int, str]]:
        return enumerate(read_lines(self.path, self.encoding), 1)

    def first_lines(self, count: int) -> list[str]:
        return list(islice((line.strip() for _, line in self.lines() if not is_blank(line)), count))

    def begins_with_labels(self, first_fields: Sequence[str]) -> bool:
        if self.label_first is None:
            return 2 * sum(map(self.is_class, first_fields)) > len(first_fields)
        return self.label_first


class LabelledData(NamedTuple):
    kind: Kind
    examples: Iterator[Example]
    layout: str  # in words, for the user to check
    columns: tuple[str | None, str | None] = None, None  # the names of the text's and the label's
    bare_labels: bool = False  # each line's first word, with no mark
    unit: str = "line"
    unsure_start: bool = False  # whether a title or a header could pass for the first example


class Source(NamedTuple):
    """A file of examples, opened."""

    kind: Kind
    examples: Iterator[Example]
    name: str
    layout: str  # in words, for the user to check
    fault: Callable[[int, str], InputError]  # names the place of the example with this number
    reading: Any = None  # how later files are to be read
    description: Sequence[str] = ()  # lines that training prints
    target_name: str | None = None
    unused: Sequence[str] = ()  # the options that this format leaves without effect
    bare_labels: bool = False  # each line's first word, with no mark
    unsure_start: bool = False  # whether a title or a header could pass for the first example


def is_blank(line: str) -> bool:
    """Spreadsheets save an empty row as its separators."""
    return not line.strip().strip(",;\t ")
