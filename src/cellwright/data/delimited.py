"""Delimited text as people and spreadsheets save it: its separator, its header and its rows."""

import csv
import re
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice, zip_longest
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from cellwright.data.blocks import in_blocks
from cellwright.data.numbers import is_missing, is_number
from cellwright.data.text import split_lines
from cellwright.errors import InputError

SAMPLE = 1000  # rows that a guess looks at
TEXT = pd.StringDtype("pyarrow")

_SEPARATORS = "\t;|, "  # the rarer one in text wins a tie
ONE_COLUMN = "\x1f"  # stands for no separator
_UNQUOTED = "\t|"  # programs often write these without any quoting
_NOTES = 20  # rows as wide as the table that may stand above its header, and notes below the table
_LONGEST_NOTES = 1 << 13  # characters
_NOTE = re.compile(r"(?i)(data )?(sources?|notes?|quelle)\s*:|\*+ ?\w")
_LONGEST_CELL, _PIECE, _PIECE_A_COLUMN = 1 << 24, 1 << 21, 1 << 12  # characters
_PROSE = re.compile(r"[^\W\d]\S* +\S+ +\S|[^\x00-\u0dff]{5}")  # three words, or as much without spaces
_VALUE = re.compile(r"\W*\d[^a-zA-Z]*(?:[eET][^a-zA-Z]*Z?)?|\W*\d.*\b\d\d+")  # a number, a date or a time

Rows = list[list[str]]


class Hints(NamedTuple):
    """What is known of the file. Names and values are `folded`."""

    asked: Collection[str] = ()  # names that the user gave
    usual: Collection[str] = ()  # names that such columns often have
    values: Collection[str] = ()  # that only data holds, such as a model's classes
    header: bool | None = None
    otherwise: bool | None = True  # where nothing tells; None asks
    quoted: bool = True  # false if a quote is a character like any other


class Delimited:
    """`blocks` reads the text anew. `header` is the row of names as written, if there is one."""

    def __init__(self, source: str, blocks: Callable[[], Iterator[str]], hints: Hints, separator: str = ""):
        self.source, self._quoted = source, hints.quoted
        csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
        numbered = enumerate(split_lines(blocks(), source), 1)
        lines = list(islice((pair for pair in numbered if pair[1].strip(f'{_SEPARATORS}"')), SAMPLE))
        if lines and (declared := re.fullmatch(r'"?sep=(.)"?[\t;|, ]*', lines[0][1], re.IGNORECASE)):
            separator, lines = declared[1], lines[1:]
        self.separator = separator or _separator(lines[:200], hints)
        if not (sample := [row for row in _rows(deque(lines), self.separator) if any(row[1])]):
            raise InputError(f"{source}: is empty; give a file with rows")
        rows = [cells for _, cells in sample]
        place = _first_row(rows, hints)
        self._blocks = lambda: _without_notes(blocks(), self.separator)
        self.above = sample[place][0]  # the last line that holds no data
        has_header = self._is_header(rows[place], rows[place + 1 :], hints)
        self.width = max(_filled(cells) for cells in rows[place:] if len(cells) == len(rows[place]))
        self.header = rows[place][: self.width] if has_header else None
        if has_header:
            self.above += "".join(rows[place]).count("\n")
        else:  # a title is far narrower than the table, and shares nothing with it
            firsts = Counter(cells[0] for cells in rows)
            narrow = (2 * _filled(c) < self.width and not is_number(c[0]) and firsts[c[0]] < 2 for c in rows)
            self.above = sample[[*narrow, False].index(False) % len(rows)][0] - 1

    def records(self) -> Iterator[tuple[int, list[str]]]:
        """The line and cells of each row below the header, however many; an empty line has none."""
        numbered = islice(enumerate(split_lines(self._blocks(), self.source), 1), self.above, None)
        pieces = in_blocks(numbered, SAMPLE)
        return chain.from_iterable(self._split(deque(p), pieces) for p in pieces)

    def sample(self) -> pd.DataFrame:
        """The first rows, cut or padded to the table's width."""
        rows = islice((row for row in self.records() if any(row[1])), SAMPLE)
        return self._frame(*self._columns(next(in_blocks(rows, 500 * SAMPLE, lambda row: len(row[1])), [])))

    def chunks(self) -> Iterator[pd.DataFrame]:
        """Indexed by line. Empty rows are left out, unless they stand between the cells of one column."""
        texts, waiting = self._pieces(), None
        more = (list(enumerate(text[:-1].split("\n"), line)) for line, text in texts)
        for line, text in texts:
            if parsed := self._parse(text):
                frame = self._frame(pd.RangeIndex(line, line + len(parsed[0])), parsed)
            else:
                rows = self._split(deque(enumerate(text[:-1].split("\n"), line)), more)
                frame = self._frame(*self._columns(list(map(self._checked, rows))))
            if self.width == 1:
                frame = pd.concat([waiting, frame])
                end = np.flatnonzero(frame[0] != "").max(initial=-1) + 1
                frame, waiting = frame[:end], frame[end:]
            yield frame

    def _pieces(self) -> Iterator[tuple[int, str]]:
        """Whole lines below the header, many at a time, with the number of the first."""
        line, rest = 1, ""
        for blocks in chain(
            in_blocks(self._blocks(), max(_PIECE, _PIECE_A_COLUMN * self.width), len), [None]
        ):
            text, end, rest = "".join([rest, *(blocks or "\n")]).rpartition("\n")
            *above, text = (text + end).split("\n", max(self.above + 1 - line, 0))
            if text and (blocks or text != "\n"):
                yield line + len(above), text
            line += len(above) + text.count("\n")

    def _parse(self, text: str) -> list[pa.ChunkedArray] | None:
        """The quick way, for lines that are each one row of the table's width.

        This is pandas' own engine, but pandas lets it guess types first, which turns the code 007 into 7.
        """
        mark, names = re.escape(self.separator), list(map(str, range(self.width)))
        plainly_quoted = rf'(?:(?:"(?:[^"\n]++|"")*+"|(?! *")[^{mark}\n]*+)[{mark}\n])*+'
        if self.separator != " " and (
            '"' not in text or (self._quoted and re.fullmatch(plainly_quoted, text))
        ):
            with suppress(pa.ArrowInvalid):
                table = pyarrow.csv.read_csv(
                    pa.BufferReader(text.encode()),
                    pyarrow.csv.ReadOptions(column_names=names, block_size=len(text) // 2 + (1 << 16)),
                    pyarrow.csv.ParseOptions(delimiter=self.separator, ignore_empty_lines=False),
                    pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
                )
                return list(map(pc.utf8_trim_whitespace, table.columns))
        return None

    def _split(self, lines: deque[tuple[int, str]], more: Iterable[list]) -> Iterator[tuple[int, list[str]]]:
        return _rows(lines, self.separator, more, self.source, self._quoted)

    def _checked(self, row: tuple[int, list[str]]) -> tuple[int, list[str]]:
        line, cells = row
        if any(cells[self.width :]) or (len(cells) < self.width and any(cells)):
            raise InputError(
                f"{self.source}, line {line}: has {len(cells)} cells, but the table has {self.width}; "
                f"mend the row, and put quotes around a cell that holds {self.separator!r}"
            )
        return row

    def _columns(self, rows: list[tuple[int, list[str]]]) -> tuple[pd.Index, list[pa.Array]]:
        cells = zip_longest([""] * self.width, *(cells for _, cells in rows), fillvalue="")
        columns = [pa.array(column[1:], pa.large_string()) for column in islice(cells, self.width)]
        return pd.Index([line for line, _ in rows], int), columns

    def _frame(self, lines: pd.Index, columns: list) -> pd.DataFrame:
        """Without empty rows, and the header that joined files repeat, perhaps after a byte-order mark."""
        unwanted = [cells for cells in ([""] * self.width, self.header) if cells and self.width > 1]
        for cells in unwanted:
            rows = pc.indices_nonzero(pc.equal(columns[-1], cells[-1]))
            for column, cell in zip(columns, cells, strict=True):
                if len(rows):
                    rows = rows.filter(pc.equal(pc.utf8_ltrim(column.take(rows), "\ufeff"), cell))
            if len(rows):
                kept = np.delete(np.arange(len(lines)), rows.to_numpy())
                lines, columns = lines[kept], [column.take(kept) for column in columns]
        return pd.DataFrame(dict(enumerate(map(TEXT.__from_arrow__, columns))), lines, copy=False)

    def _is_header(self, first: list[str], below: Rows, hints: Hints) -> bool:
        """The one judgement of a header. The first sign that applies settles it."""
        names = list(map(folded, first))

        def recurring(rows: Iterable[list[str]]) -> Iterator[str]:
            # Files that were joined repeat the header, perhaps after a byte-order mark.
            others = (
                c for c in rows if len(first) == 1 or c[1:] != first[1:] or c[0].strip('\ufeff"') != first[0]
            )
            return (a for cells in others for a, b in zip(names, cells, strict=False) if a == folded(b) != "")

        def heads_values(place: int) -> bool:
            cells = [
                row[place] for row in below[:200] if row[1:2] != first[1:2] or not first[1:] if row[place:]
            ]
            values = [bool(_VALUE.fullmatch(cell)) for cell in cells if not is_missing(cell)]
            return 10 * sum(values) > 9 * len(values) and not _is_value(first[place])

        if hints.header is not None:
            return hints.header
        if (
            set(hints.asked) & set(names)
            or is_numbering(first, below)
            or any(map(heads_values, range(len(first))))
        ):
            return True
        if set(hints.usual) & set(names) - set(recurring(below)):
            return True
        # Chinese needs few characters for prose, and no more than for a name.
        is_text = any(is_prose(name) and not re.fullmatch(r"\w{1,12}", name) for name in names)
        if is_text or below[:1] == [first] or any(n and (_is_value(n) or n in hints.values) for n in names):
            return False
        if any(recurring(cells for _, cells in self.records())):
            return False
        if hints.otherwise is None and len(names) == 1 and not first[0].isidentifier():
            return False  # the first of a column of short texts
        if hints.otherwise is None:
            cure = "begin the file with the names that the training file had"
            raise InputError(f"{self.source}, line {self.above}: may be a header or a row of data; {cure}")
        return hints.otherwise


def folded(name: str) -> str:
    return " ".join(name.split()).casefold()


def is_prose(text: str) -> bool:
    return _PROSE.search(text[:200]) is not None


def is_numbering(cells: list[str], below: Rows) -> bool:
    """As pandas heads columns without names, perhaps after its index. Whole numbers may be data."""
    numbers = cells if cells[0] else cells[1:]
    is_count = len(numbers) > 1 and numbers == list(map(str, range(len(numbers))))
    return is_count and not any(all(map(str.isdecimal, row)) for row in below)


def _rows(
    lines: deque[tuple[int, str]],
    separator: str,
    more: Iterable[list] = (),
    source: str = "",
    may_quote: bool = True,
) -> Iterator[tuple[int, list[str]]]:
    """A quoted cell may run on into `more` lines. With a `source` to name, bad quoting is refused."""

    def continued(line: str, taken: list[tuple[int, str]]) -> Iterator[str]:
        yield line + "\n"
        for piece in chain([[]], more):
            lines.extend(piece)
            while lines:
                taken.append(lines.popleft())
                yield taken[-1][1] + "\n"

    while lines:
        number, line = lines.popleft()
        line = " ".join(line.split()) if separator == " " else line
        cells, taken = line.split(separator) if line.strip(" ") else [], list[tuple[int, str]]()
        if may_quote and '"' in line:
            try:
                text = continued(line, taken)
                quoted = next(csv.reader(text, delimiter=separator, skipinitialspace=True, strict=True))
                # Two stray quotes, rows apart, would swallow the rows between them.
                counts = {other.count(separator) for _, other in taken if other.strip()}
                if separator in _UNQUOTED and counts == {len(cells) - 1} != {0}:
                    raise csv.Error
                cells = quoted
            except csv.Error:
                if source and separator not in _UNQUOTED + ONE_COLUMN:
                    raise InputError(
                        f"{source}, line {number}: a quoted cell does not end with its quote, or not within "
                        f'{_LONGEST_CELL:,} characters; close it, and write a quote inside it as ""'
                    ) from None
                lines.extendleft(reversed(taken))
        yield number, list(map(str.strip, cells))


def _separator(lines: list[tuple[int, str]], hints: Hints) -> str:
    """The one that cuts most rows into the same number of cells. Spaces part only a table of numbers."""

    def agreement(separator: str) -> float:
        rows = [cells for _, cells in _rows(deque(lines), separator)]
        width, count = Counter(map(len, rows)).most_common(1)[0]
        is_text = separator == " " and 2 * sum(map(_is_value, rows[-1])) < len(rows[-1])
        return 0 if width < 2 or is_text else count / len(rows)

    first, *others = [line for _, line in lines] or [""]
    names = {*hints.asked, *hints.usual}
    below = {folded(cell.strip('"')) for line in others[:_NOTES] for cell in re.split("[\t;|,]", line)}
    is_lone_name = folded(first) in names - below
    are_numbers = not re.search("[\t;|, ]", first) and all(is_number(t) or is_missing(t) for t in others)
    if is_lone_name or are_numbers:  # the commas below it are prose, or decimal marks
        return ONE_COLUMN
    scores = {separator: agreement(separator) for separator in _SEPARATORS}
    return max(scores, key=scores.__getitem__) if any(scores.values()) else ONE_COLUMN


def _first_row(rows: Rows, hints: Hints) -> int:
    """The place of the first row with an expected name, or else of the first as wide as the table."""
    expected, half = {*hints.asked, *hints.usual}, rows[len(rows) // 2 :]
    filled, width = (Counter(map(size, half)).most_common(1)[0][0] for size in (_filled, len))
    wide = [place for place, cells in enumerate(rows) if filled <= _filled(cells)]
    first = next((place for place in wide if _filled(rows[place]) <= width), wide[0])
    above, row_names = rows[first - 1], {cells[0] for cells in rows[first:]}
    is_short = first and len(above) + 1 == filled == width and (width > 2 or folded(above[0]) in expected)
    if is_short and len(row_names) == len(rows) - first and any(map(is_number, rows[first])):
        above.insert(0, "")  # R writes no name above its row names
        return first - 1

    def is_data(place: int) -> bool:  # further down, an expected name may be a value like any other
        pairs = chain.from_iterable(zip(rows[place], cells, strict=False) for cells in rows[place + 1 :])
        return place > first and (any(map(is_number, rows[place])) or any(a == b != "" for a, b in pairs))

    named = [n for n, cells in enumerate(rows[: first + _NOTES]) if expected & set(map(folded, cells))]
    named = [place for place in named if _filled(rows[place]) >= min(2, filled) and not is_data(place)]
    return next((place for place in named if filled <= _filled(rows[place]) <= width), [*named, first][0])


def _without_notes(blocks: Iterator[str], separator: str) -> Iterator[str]:
    """Notes end the file below an empty row, and fill only the first cell, unlike the table's last row."""
    tail = ""
    for block in blocks:
        if len(tail := tail + block) > _LONGEST_NOTES:
            yield tail[:-_LONGEST_NOTES]
            tail = tail[-_LONGEST_NOTES:]
    lines = tail.split("\n")
    rows = [row for row in _rows(deque(enumerate(lines)), separator) if any(row[1])]
    last = max((place for place, (_, cells) in enumerate(rows) if _filled(cells) > 1), default=len(rows))
    if 0 < len(rows) - last - 1 <= _NOTES:
        (end, _), (start, note) = rows[last : last + 2]
        begin_with_text = any(is_prose(cells[0]) for _, cells in rows if _filled(cells) > 1)
        is_note = _NOTE.match(note[0]) or (is_prose(note[0]) and not begin_with_text)
        # An odd quote would show that these lines are the end of a quoted cell.
        is_apart = start - 1 > end and not lines[start - 1].strip(_SEPARATORS)
        if is_note and is_apart and "".join(lines[start:]).count('"') % 2 == 0:
            tail = "\n".join(lines[:start])
    yield tail


def _is_value(cell: str) -> bool:
    return bool(_VALUE.fullmatch(cell)) or is_missing(cell)


def _filled(cells: list[str]) -> int:
    """The width without empty cells at the end."""
    return next((width for width in range(len(cells), 1, -1) if cells[width - 1]), 1)
