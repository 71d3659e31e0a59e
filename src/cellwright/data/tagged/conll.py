"""Files that are read line by line: CoNLL-U, CoNLL's columns, and word/TAG lines."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cellwright.data.table import csv_line, is_formula
from cellwright.data.tagged.columns import Columns, Request
from cellwright.data.tagged.layout import COLUMNS_LINE, Layout, split
from cellwright.data.tagged.source import DOCUMENT_START, Row, Source, is_spreadsheet

_NOT_A_WORD = re.compile(r"\d+[-.]\d+")  # the id of a multiword token or an empty node
_FORMULA_SIGN = re.compile(r"[=+@-]")
_JOINED_TAG = re.compile(r"[^,;]+|[,;]\S*")  # or else the line is a row of a table


class ColumnFile(Source):
    """A token a line, and an empty line after each sentence. `lines` begins with `sample`."""

    def __init__(self, path: Path, request: Request, sample: list[str], lines: Iterator[str]) -> None:
        super().__init__(path, request)
        self.sample, self.lines = sample, lines
        self.layout = layout = Layout(sample, request)
        self.heading = layout.titles + (layout.header is not None)
        runs = itertools.groupby(any(layout.cells(line)) for line in sample[self.heading :])
        has_breaks = layout.conllu or sum(is_row for is_row, _ in runs) > 1
        self.columns = Columns(path, layout.names, layout.rows, has_breaks, request)
        if layout.agreement < 0.5:
            self.columns.tags = None
        # Other CoNLL files go to scoring scripts, which need their tokens unchanged.
        self._is_sheet = layout.separator in ",;" or layout.header is not None or is_spreadsheet(path)

    def _rows(self) -> Iterator[Row]:
        layout, has_begun = self.layout, False
        ids = layout.names.index("ID") if layout.conllu and "ID" in layout.names else None
        for number, line in enumerate(self.lines, 1):
            cells, is_break = split(line, layout.separator), False
            is_heading = number <= self.heading or line == layout.header
            if is_heading or len(cells) != layout.width or not line[:1].isalnum() or line.startswith("sep="):
                texts, may_be_comment = [*map(layout.content, cells)], layout.conllu or not has_begun
                is_break = is_heading or not any(texts) or DOCUMENT_START in texts[:2]
                if is_break or (may_be_comment and layout.is_comment(line)):
                    cells = []
                elif len(cells) <= self.columns.filled[-1] or any(texts[layout.width :]):
                    count = f"{len(cells)} column{'s' * (len(cells) > 1)}"
                    raise self._fault(
                        number, f"has {count} where other rows have {layout.width}; correct that row"
                    )
                else:
                    cells = (cells + [""] * layout.width)[: layout.width]
            if cells and ids is not None and not cells[ids].isdecimal() and _NOT_A_WORD.search(cells[ids]):
                cells = []
            is_break = is_break and not (layout.double_spaced and number % 2 == 0)
            has_begun = bool(cells) or (has_begun and not is_break)
            yield Row(number, cells, line, is_break)

    def _text(self, cell: str) -> str:
        # Between tabs, a space is a token.
        return super()._text(self.layout.content(cell) or cell * (self.layout.separator == "\t"))

    def _line(self, line: str, column: int | None, added: list[str], values: list[Any]) -> str:
        layout = self.layout
        if values or (added and line == layout.header):
            line = self._with_cell(line, column, str((values or added)[-1]))
        elif added and COLUMNS_LINE.match(line):
            line += f" {added[0].upper()}"
        elif added and layout.conllu and line.strip() and not layout.is_comment(line):
            line = self._with_cell(line, None, "_")
        if not (self._is_sheet and _FORMULA_SIGN.search(line)) or DOCUMENT_START in line:
            return line
        mark = layout.separator.replace(" ", "\t")
        cells = split(line, mark)
        return mark.join(
            _FORMULA_SIGN.sub(r"'\g<0>", c, count=1) if is_formula(c.strip(' "')) else c for c in cells
        )

    def _with_cell(self, line: str, column: int | None, text: str) -> str:
        """In a column, or else in a new last one. All else stays as it is."""
        separator, width = self.layout.separator, self.layout.width
        if separator != " ":
            cells, place = (
                (split(line, separator) + [""] * width)[:width],
                width if column is None else column,
            )
            cells[place : place + 1] = [csv_line([text], separator) if separator in ",;" else text]
            return separator.join(cells)
        if column is None:
            return line.rstrip(" \t") + (" " if width > 1 and "\t" not in line else "\t") + text
        if column == width - 1 and "\t" not in line and line[-1] != " ":
            return line[: line.rfind(" ") + 1] + text  # the usual case, and much quicker
        start, end = [*re.finditer(r"[^ \t]+", line)][column].span()
        return line[:start] + text + line[end:]


class SlashFile(Source):
    """Lines such as `Ada/NNP left/VBD`. If each holds one token, then empty lines end the sentences."""

    def __init__(
        self, path: Path, request: Request, sample: list[str], lines: Iterator[str], mark: str
    ) -> None:
        super().__init__(path, request)
        self._lines, self._mark = lines, mark
        self._has_sentences = any(len(line.split()) > 1 for line in sample)
        rows = [self._cells(line) for line in sample if line.strip()]
        self.columns = Columns(path, (), rows, True, Request(word_column="1", tag_column="2"))

    @staticmethod
    def mark_in(sample: list[str]) -> str | None:
        """The mark between each word and its tag, if the lines are of this kind."""
        tokens = " ".join(sample).split()
        for mark in "/|_" if len(tokens) > 1.5 * sum(map(bool, sample)) else "/":
            parts = (token.rpartition(mark) for token in tokens)
            if sum(bool(word and _JOINED_TAG.fullmatch(tag)) for word, _, tag in parts) > 0.8 * len(tokens):
                return mark
        return None

    def _cells(self, line: str) -> list[Any]:
        parts = (token.rpartition(self._mark) for token in line.split())
        pairs = [(word, tag) if word else (mark + tag, "") for word, mark, tag in parts]
        return (
            [*map(list, zip(*pairs, strict=True))] if self._has_sentences or len(pairs) != 1 else [*pairs[0]]
        )

    def _rows(self) -> Iterator[Row]:
        return (Row(n, self._cells(line), line, not line.strip()) for n, line in enumerate(self._lines, 1))

    def _line(self, line: str, column: int | None, added: list[str], values: list[Any]) -> str:
        cells = self._cells(line)
        words, tags = (cells[0], values[0]) if values and self._has_sentences else (cells[:1], values)
        tokens = (f"{word}{self._mark}{tag}" for word, tag in zip(words, tags, strict=True))
        return re.sub(r"\S+", lambda _: next(tokens), line)
