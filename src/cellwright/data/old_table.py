"""Streamed rows of a delimited file, as people and spreadsheets save it."""

import csv
import io
import re
from array import array
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cellwright.data.numbers import is_missing, is_number
from cellwright.data.text import read_blocks, read_lines, refuse_pipe
from cellwright.errors import InputError

_SEPARATORS = "\t;|,"  # the rarer one in text wins a tie
_NO_SEPARATOR = "\0"  # which no text holds
_UNQUOTED = "\t|"  # programs often write these without any quoting
_SAMPLE_LINES = 200
_NOTES = 20  # rows as wide as the table that may stand above its header
_LONGEST_CELL = 1 << 24
_LISTED_COLUMNS = 20
_LINE_END = ord("\n")

# The rows' lines, a text, the places in it that part cells, and which of those comes before each row.
_Marks = tuple[np.ndarray, str, np.ndarray, np.ndarray]


class Row(NamedTuple):
    line: int  # where it begins, from 1
    cells: list[str]  # without surrounding space


class Cells:
    """Places in a text, from which the cells are cut only when asked for. Indexed like an array."""

    def __init__(self, text: str, marks: np.ndarray, places: np.ndarray) -> None:
        self._text, self._marks, self._places = text, marks, places  # a cell lies between two marks

    def __getitem__(self, rows: np.ndarray | slice) -> "Cells":
        return Cells(self._text, self._marks, self._places[rows])

    def tolist(self) -> list[str]:
        text, starts, ends = self._text, self._marks[self._places] + 1, self._marks[self._places + 1]
        return [text[start:end].strip() for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]


class Table:
    """Iterating reads the file again, and yields the rows below the header, each as wide as `names`.

    The header is the first row that holds one of the names in `expect`, or else the first that is as wide as
    the table. The rows above it are `titles`. With `header=None`, that row counts as data if it holds a
    number or a value that recurs below it. Columns without a name are called by their number, from "1".
    """

    def __init__(
        self, path: Path, encoding: str = "utf-8", *, header: bool | None = True, expect: Iterable[str] = ()
    ) -> None:
        refuse_pipe(path)
        self.path, self._encoding = path, encoding
        csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
        filled = (pair for pair in self._lines() if pair[1].strip(f'{_SEPARATORS} "'))
        lines = list(islice(filled, _SAMPLE_LINES))
        if lines and (declared := re.fullmatch(r'"?sep=(.)"?[\t;|, ]*', lines[0][1], re.IGNORECASE)):
            self.separator, self._above = declared[1], lines.pop(0)[0]
            sample = list(_rows(lines, self.separator))
        else:
            (self.separator, sample), self._above = _best_cut(lines), 0
        if not sample:
            raise InputError(f"{path}: is empty; give a file with rows")

        expected_names = {_folded(name) for name in expect}
        place = _header_place(sample, expected_names)
        if header is None:
            header = _names_any(sample[place], expected_names) or not _looks_like_data(sample[place:])
        self.has_header = header
        self.titles = sample[:place] if header else []
        first = sample[place].cells
        width = max(_filled(row) for row in sample[place:] if len(row.cells) == len(first))
        self.names = [name if header and name else str(n) for n, name in enumerate(first[:width], 1)]
        self.header = first[:width] if header else None  # as written
        if header:
            self._above = sample[place].line

    def __iter__(self) -> Iterator[Row]:
        width = len(self.names)
        for row in _rows(self._lines(), self.separator, self._above, self.path):
            if len(row.cells) != width:
                if len(row.cells) < width or any(row.cells[width:]):
                    raise InputError(
                        f"{self.path}, line {row.line}: has {len(row.cells)} cells, but the table has "
                        f"{width}; mend the row, and put quotes around a cell that holds {self.separator!r}"
                    )
                del row.cells[width:]
            yield row

    def columns(self) -> tuple[np.ndarray, list[Cells]]:
        """The same rows all in memory, as their lines and their columns."""
        lines, text, marks, firsts = self._unquoted_marks() or self._marks_of_rows()
        return lines, [Cells(text, marks, firsts + place) for place in range(len(self.names))]

    def find(self, *names: str) -> int | None:
        """The place of the first of these columns that the table has."""
        return find_column(self.names, names, self.path)

    def column(self, name: str, cure: str = "name one of them") -> int:
        """The place of a column that must be there."""
        return require_column(self.names, name, self.path, cure)

    def _unquoted_marks(self) -> _Marks | None:
        """Where no cell is quoted and no row is ragged, NumPy finds all cells at once."""
        first = next(iter(self), None)
        if first is None or self.separator not in _SEPARATORS + _NO_SEPARATOR:
            return None
        blocks = ["\n", *read_blocks(self.path, self._encoding), "\n"]
        text, found = "".join(blocks), []
        for start, block in zip(accumulate(map(len, blocks), initial=0), blocks, strict=False):
            codes = np.frombuffer(block.encode("latin-1", "replace"), np.uint8)  # one for each character
            places = np.flatnonzero((codes == ord(self.separator)) | (codes == _LINE_END))
            found.append((start + places, codes[places] == _LINE_END))
        marks, ends_line = map(np.concatenate, zip(*found, strict=True))
        edges = np.flatnonzero(ends_line)[first.line - 1 :]
        if text.find('"', marks[edges[0]]) >= 0:
            return None
        empty = re.compile(rf"\n(?=(?:[^\S\n]|{re.escape(self.separator)})*+\n)").finditer(
            text, marks[edges[0]]
        )
        rows = np.delete(np.arange(len(edges) - 1), marks[edges].searchsorted([m.start() for m in empty]))
        is_even = (np.diff(edges)[rows] == len(self.names)).all()
        return (first.line + rows, text, marks, edges[rows]) if is_even else None

    def _marks_of_rows(self) -> _Marks:
        lines, texts, lengths = array("q"), [], array("q", [0])
        for row in self:
            lines.append(row.line)
            texts.append(" " + " ".join(row.cells))
            lengths.extend(map(len, row.cells))
        marks = np.cumsum(lengths) + np.arange(len(lengths))
        return np.array(lines), "".join(texts), marks, len(self.names) * np.arange(len(lines))

    def _lines(self) -> Iterator[tuple[int, str]]:
        return enumerate(read_lines(self.path, self._encoding), 1)


def find_column(columns: Sequence[str], names: Iterable[str], source: object) -> int | None:
    """Letter case and surrounding space count only where they tell two columns apart."""
    for name in names:
        places = [place for place, column in enumerate(columns) if column == name]
        places = places or [place for place, column in enumerate(columns) if _folded(column) == _folded(name)]
        if len(places) > 1:
            raise InputError(f"{source}: has {len(places)} columns called {name!r}; give each its own name")
        if places:
            return places[0]
    return None


def require_column(columns: Sequence[str], name: str, source: object, cure: str) -> int:
    place = find_column(columns, [name], source)
    if place is None:
        listed = ", ".join(repr(column[:40]) for column in columns[:_LISTED_COLUMNS])
        more = f" and {len(columns) - _LISTED_COLUMNS} more" if len(columns) > _LISTED_COLUMNS else ""
        raise InputError(f"{source}: has no column {name!r}, only {listed}{more}; {cure}")
    return place


def csv_line(cells: Iterable[object], separator: str = ",") -> str:
    """One row, without its line end. Text that a spreadsheet would run as a formula gets an apostrophe."""
    line = io.StringIO()
    csv.writer(line, delimiter=separator, lineterminator="\r\n").writerow(map(_inert, cells))
    return line.getvalue().removesuffix("\r\n")


def _inert(cell: object) -> object:
    runs = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) and not is_number(cell)
    return f"'{cell}" if runs else cell


def _rows(
    numbered: Iterable[tuple[int, str]], separator: str, above: int = 0, path: Path | None = None
) -> Iterator[Row]:
    """The rows that hold anything and begin after line `above`. With a `path`, bad quoting is refused."""
    lines = iter(numbered)
    waiting: deque[tuple[int, str]] = deque()  # read ahead in search of a closing quote, and handed back
    taken: list[tuple[int, str]] = []

    def further() -> tuple[int, str] | None:
        return waiting.popleft() if waiting else next(lines, None)

    def continued(line: str) -> Iterator[str]:
        yield line + "\n"
        while pair := further():
            taken.append(pair)
            yield pair[1] + "\n"

    while pair := further():
        number, line = pair
        cells = line.split(separator)
        if '"' in line:
            taken.clear()
            try:
                quoted = next(
                    csv.reader(continued(line), delimiter=separator, skipinitialspace=True, strict=True)
                )
            except csv.Error:
                quoted = None
            if separator in _UNQUOTED and taken and _are_rows(line, taken, separator):
                quoted = None  # two stray quotes, rows apart
            if quoted is None and path and number > above and separator not in _UNQUOTED:
                raise InputError(
                    f"{path}, line {number}: a quoted cell does not end with its quote, or not within "
                    f'{_LONGEST_CELL:,} characters; close it, and write a quote inside it as ""'
                )
            if quoted is None:
                waiting.extendleft(reversed(taken))
            cells = quoted or cells
        cells = list(map(str.strip, cells))
        # In a table of one column, "" is how programs tell an empty cell from an empty line.
        if number > above and (any(cells) or (separator == _NO_SEPARATOR and line == '""')):
            yield Row(number, cells)


def _are_rows(first: str, others: list[tuple[int, str]], separator: str) -> bool:
    count = first.count(separator)
    return count > 0 and all(line.count(separator) == count for _, line in others if line.strip())


def _best_cut(lines: list[tuple[int, str]]) -> tuple[str, list[Row]]:
    """The separator that cuts most rows into the same number of cells, and those rows."""

    def agreement(rows: list[Row]) -> float:
        width, count = Counter(len(row.cells) for row in rows).most_common(1)[0] if rows else (0, 0)
        return count / len(rows) if width > 1 else 0.0

    texts = [line for _, line in lines]
    text = "" if _is_one_column_of_numbers(texts) else "".join(texts)
    cuts = [(separator, list(_rows(lines, separator))) for separator in _SEPARATORS if separator in text]
    best = max(cuts, key=lambda cut: agreement(cut[1]), default=None)
    return best if best and agreement(best[1]) else (_NO_SEPARATOR, list(_rows(lines, _NO_SEPARATOR)))


def _is_one_column_of_numbers(lines: list[str]) -> bool:
    """Its decimal commas would pass for separators, but for the header that has none."""
    return (
        len(lines) > 1
        and not re.search(f"[{_SEPARATORS}]", lines[0])
        and all(is_number(line) or is_missing(line) for line in lines[1:])
    )


def _header_place(sample: list[Row], expected_names: set[str]) -> int:
    widths, half = list(map(_filled, sample)), len(sample) // 2
    filled = Counter(widths[half:]).most_common(1)[0][0]
    width = Counter(len(row.cells) for row in sample[half:]).most_common(1)[0][0]
    wide = [place for place, own in enumerate(widths) if own >= filled]
    fitting = [place for place in wide if widths[place] <= width] or wide
    # Further down, or where the rest of its row recurs, an expected name is a value like any other.
    named = [
        place
        for place, row in enumerate(sample[: fitting[0] + _NOTES])
        if _names_any(row, expected_names)
        and widths[place] >= min(2, filled)
        and (place <= fitting[0] or not _looks_like_data(sample[place:]))
    ]
    return ([place for place in named if place in fitting] or named or fitting)[0]


def _looks_like_data(rows: list[Row]) -> bool:
    first, *below = rows
    recurs = any(
        cell and cell == other for row in below for cell, other in zip(first.cells, row.cells, strict=False)
    )
    return recurs or any(map(is_number, first.cells))


def _names_any(row: Row, expected_names: set[str]) -> bool:
    return not expected_names.isdisjoint(map(_folded, row.cells))


def _filled(row: Row) -> int:
    """The width without empty cells at the end."""
    width = len(row.cells)
    while width > 1 and not row.cells[width - 1]:
        width -= 1
    return width


def _folded(name: str) -> str:
    return " ".join(name.split()).casefold()
