"""From the rows of any tagged file to its sentences, and back."""

import functools
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from cellwright.data.tagged.columns import Columns, Request, items
from cellwright.errors import InputError

LONGEST_SENTENCE = 1_000_000
DOCUMENT_START = "-DOCSTART-"

_KEPT_AS_TEXT = "'=", "'+", "'-", "'@"  # as `csv_line` writes what a spreadsheet would run


class Row(NamedTuple):
    number: int
    cells: list[Any]  # none if it holds no words
    written: Any  # as the file has it
    is_break: bool = False


class Source(ABC):
    columns: Columns
    _is_sheet = False  # whether a spreadsheet may open it, so that formulas are written after an apostrophe
    heading, unit = 0, "line"  # how many lines stand above the first row, and what a message calls one

    def __init__(self, path: Path, request: Request) -> None:
        self.path, self.request, self.tag_names = path, request, request.tag_names

    @abstractmethod
    def _rows(self) -> Iterator[Row]: ...

    @abstractmethod
    def _line(self, written: Any, column: int | None, added: list[str], values: list[Any]) -> str:
        """The row with `values` in a column, or else in the `added` ones. A row without words gets none."""

    def _text(self, cell: Any) -> Any:
        """Without the apostrophe that kept it from being run as a formula."""
        is_guarded = self._is_sheet and isinstance(cell, str) and cell.startswith(_KEPT_AS_TEXT)
        return cell[1:] if is_guarded else cell

    def _joiner(self, like: int) -> Callable[[list[Any]], Any]:
        """Puts a sentence's items in one cell, as that column holds them."""
        return list

    def tagged(self, cut_at: int | None = None) -> Iterator[tuple[list[str], list[str]]]:
        """The words and tags of every sentence. A longer one than `cut_at` comes in pieces."""
        column, step = self.columns.require_tags(), cut_at or LONGEST_SENTENCE
        names = {str(number): name for number, name in enumerate(self.tag_names)}
        for rows in self._sentences(cut_at):
            words = self._values(rows, self.columns.words, "word")
            tags = self._values(rows, column, "tag", len(words))
            if len(tags) != len(words):
                cure = "give a tag for each, with spaces between words"
                raise self._fault(rows[-1].number, f"has {len(words):,} words and {len(tags):,} tags; {cure}")
            if names and (unnamed := [tag for tag in tags if tag.isdecimal() and tag not in names]):
                fault = f"has the tag {unnamed[0]}, but the names are for 0 to {len(names) - 1}"
                raise InputError(f"{self.path}: {fault}; check --tag-names")
            tags = [names.get(tag, tag) for tag in tags] if names else tags
            for start in range(0, len(words), step):
                yield words[start : start + step], tags[start : start + step]

    def untagged(
        self, column: int | None, name: str, tokenize: Callable[[str], list[str]]
    ) -> Iterator[tuple[list[str], Callable[[list[str]], list[str]]]]:
        """The whole file in parts: the words of each, and a function from their tags to its lines.

        Tags go in `column`, or else in a new one called `name`. Text that needs cutting gains its tokens too.
        """
        columns, like = self.columns, self.columns.words if column is None else column
        is_text = columns.sentence_a_row and columns.words not in columns.lists and column is None
        cuts = is_text and any(tokenize(cell) != cell.split() for cell in columns.cells(like))
        added = [columns.new_name("tokens")] * cuts + [columns.new_name(name)] * (column is None)
        join = self._joiner(like)

        def lines(rows: list[Any], have_words: list[bool], words: list[str], tags: list[str]) -> list[str]:
            values = ([_typed(tag)] for tag in tags)
            if columns.sentence_a_row:
                parts: list[list[Any]] = [words] * cuts + [[*map(_typed, tags)]]
                values = ([*map(join, parts)] for _ in rows)
            return [
                self._line(row, column, added, next(values) if has else [])
                for row, has in zip(rows, have_words, strict=True)
            ]

        for rows in self._sentences():
            words = self._values(rows, columns.words, "word")
            words = tokenize(" ".join(words)) if cuts else words
            if len(words) > LONGEST_SENTENCE:
                raise self._fault(rows[-1].number, f"has over {LONGEST_SENTENCE:,} tokens; break it")
            # Keeping the cells of many sentences would slow the garbage collector several times over.
            written, have_words = [row.written for row in rows], [bool(row.cells) for row in rows]
            yield words, functools.partial(lines, written, have_words, words)

    def describe_heading(self) -> str:
        """So that no row is lost unnoticed."""
        lines = f"lines 1 to {self.heading} are" if self.heading > 1 else "line 1 is"
        return f"{self.path}: {lines} read as a heading" if self.heading else ""

    def _sentences(self, cut_at: int | None = None) -> Iterator[list[Row]]:
        """Each with the rows before it that hold no words."""
        ids, rows, count, current = self.columns.sentences, list[Row](), 0, ""
        for row in self._rows():
            ends = row.is_break or self.columns.sentence_a_row
            if row.cells and ids is not None and row.cells[ids] not in ("", current):
                ends, current = True, row.cells[ids]
            is_full = row.cells and not ends and count == (cut_at or LONGEST_SENTENCE)
            if is_full and not cut_at:
                cure = "put empty lines between sentences"
                raise self._fault(row.number, f"is in a sentence of over {count:,} tokens; {cure}")
            if (ends and count) or is_full or len(rows) > 2 * LONGEST_SENTENCE:
                yield rows
                rows, count = [], 0
            rows.append(row)
            count += bool(row.cells)
        yield rows

    def _values(self, rows: list[Row], column: int, what: str, expected: int | None = None) -> list[str]:
        values = [self._text(row.cells[column]) for row in rows if row.cells]
        if self.columns.sentence_a_row:
            found = [item for cell in values for item in items(cell, column in self.columns.lists, expected)]
            return [unicodedata.normalize("NFC", item) for item in found if item or what == "word"]
        are_given = [isinstance(v, str) and bool(v if what == "word" else v.strip()) for v in values]
        if not all(are_given):
            number = [row.number for row in rows if row.cells][are_given.index(False)]
            raise self._fault(number, f"has no {what} in column {column + 1}; fill it in, or remove the row")
        return values

    def _fault(self, number: int, message: str) -> InputError:
        return InputError(f"{self.path}, {self.unit} {number}: {message}")


@functools.lru_cache(maxsize=4096)
def _typed(tag: str) -> str | int:
    """In lists and in JSON, a tag such as 3 is a number."""
    return int(tag) if tag.isdecimal() and tag == str(int(tag[:18])) else tag


def is_spreadsheet(path: Path) -> bool:
    return path.name.lower().removesuffix(".gz").endswith((".csv", ".tsv"))
