"""What the readers of all tagged files have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from cellwright.data.tagged.columns import Columns, Request
from cellwright.errors import InputError

LONGEST_SENTENCE = 1_000_000
TOO_LONG = f"is in a sentence of over {LONGEST_SENTENCE:,} tokens; put empty lines between sentences"

_KEPT_AS_TEXT = "'=", "'+", "'-", "'@"  # as `csv_line` writes what a spreadsheet would run

Tagged = tuple[list[str], list[str]]  # a sentence's words and their tags
Tokenizer = Callable[[str], list[str]]


class Sentence(NamedTuple):
    """Its words, if any, and how to write its part of the file again with other tags."""

    words: list[str]
    with_tags: Callable[[list[str]], Iterable[str]]


class Source(ABC):
    columns: Columns
    heading = 0  # lines above the first row

    def __init__(self, path: Path, request: Request) -> None:
        self.path, self.request = path, request
        self.tag_names: Sequence[str] = request.tag_names  # what the tags 0, 1, 2 and so on stand for

    @abstractmethod
    def _tagged(self, cut_at: int | None) -> Iterator[Tagged]:
        """Sentences with a tag for each word. `cut_at` bounds the memory that an endless one takes."""

    @abstractmethod
    def untagged(self, column: int | None, name: str, tokenize: Tokenizer) -> Iterator[Sentence]:
        """The whole file. New tags go in `column`, or else in a new last one called `name`."""

    def tagged(self, cut_at: int | None = None) -> Iterator[Tagged]:
        """Every sentence with its tags. A longer one than `cut_at` comes in pieces."""
        if not self.columns.rows:
            raise InputError(f"{self.path}: holds no tokens; give a file with words and their tags")
        self.columns.require_tags()
        names = {str(number): name for number, name in enumerate(self.tag_names)}
        for words, tags in self._tagged(cut_at):
            if names:
                if unnamed := [tag for tag in tags if tag.isdecimal() and tag not in names]:
                    fault = f"has the tag {unnamed[0]}, but the names are for 0 to {len(names) - 1}"
                    raise InputError(f"{self.path}: {fault}; check --tag-names")
                tags = [names.get(tag, tag) for tag in tags]
            step = cut_at or LONGEST_SENTENCE
            for start in range(0, len(words), step):
                yield words[start : start + step], tags[start : start + step]

    def describe_heading(self) -> str:
        """So that no row is lost unnoticed."""
        lines = f"lines 1 to {self.heading} are" if self.heading > 1 else "line 1 is"
        return f"{self.path}: {lines} read as a heading" if self.heading else ""


def is_spreadsheet(path: Path) -> bool:
    return path.name.lower().removesuffix(".gz").endswith((".csv", ".tsv"))


def as_typed(cell: str) -> str:
    """Without the apostrophe that kept it from being run as a formula."""
    return cell[1:] if cell.startswith(_KEPT_AS_TEXT) else cell
