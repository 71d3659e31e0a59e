"""Files with a token a line and an empty line after each sentence: CoNLL-U, and CoNLL's columns."""

import functools
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from cellwright.data.table import csv_line, is_formula
from cellwright.data.tagged.columns import Columns, Request
from cellwright.data.tagged.layout import COLUMNS_LINE, DOCUMENT_START, Layout, split
from cellwright.data.tagged.source import (
    LONGEST_SENTENCE,
    TOO_LONG,
    Sentence,
    Source,
    Tagged,
    Tokenizer,
    as_typed,
    is_spreadsheet,
)
from cellwright.errors import InputError

_NOT_A_WORD = re.compile(r"\d+[-.]\d+")  # the id of a multiword token or an empty node
_RUN = re.compile(r"[^ \t]+")
_FORMULA_SIGN = re.compile(r"[=+@-]")


class _Lines(NamedTuple):
    words: list[str]
    tags: list[str]
    lines: list[str]  # all of the file since the sentence before
    rows: list[int]  # which of those hold the words


class ColumnFile(Source):
    """`lines` is the whole file, which begins with `sample`."""

    def __init__(self, path: Path, request: Request, sample: list[str], lines: Iterator[str]) -> None:
        super().__init__(path, request)
        self.sample, self.lines = sample, lines
        self.layout = layout = Layout.of(sample, request)
        self.heading = layout.titles + (layout.header is not None)
        is_row = [any(layout.cells(line)) for line in sample[self.heading :]]
        has_breaks = layout.conllu or sum(key for key, _ in itertools.groupby(is_row)) > 1
        self.columns = Columns(path, layout.names, list(layout.rows), has_breaks, request)
        if layout.agreement < 0.5:
            self.columns.tags = None
        self._last = self.columns.filled[-1]
        # Other CoNLL files go to scoring scripts, which need their tokens unchanged.
        is_sheet = layout.separator in ",;" or layout.header is not None or is_spreadsheet(path)
        self._is_sheet = is_sheet and not (layout.conllu and path.name.lower().count(".conllu"))

    def _tagged(self, cut_at: int | None) -> Iterator[Tagged]:
        return ((each.words, each.tags) for each in self._sentences(self.columns.tags, cut_at))

    def untagged(self, column: int | None, name: str, tokenize: Tokenizer) -> Iterator[Sentence]:
        for each in self._sentences(None):
            yield Sentence(each.words, functools.partial(self._retagged, each, column, name))

    def _retagged(self, sentence: _Lines, column: int | None, name: str, tags: list[str]) -> list[str]:
        layout, lines, new = self.layout, sentence.lines, dict(zip(sentence.rows, tags, strict=True))
        for row, line in enumerate(lines):
            if row in new:
                lines[row] = self._with_tag(line, column, new[row])
            elif column is None and line == layout.header:
                lines[row] = self._with_tag(line, None, name)
            elif column is None and layout.conllu and line.strip():
                is_comment, gained = (
                    layout.is_comment(line),
                    f" {name.upper()}" * bool(COLUMNS_LINE.match(line)),
                )
                lines[row] = line + gained if is_comment else self._with_tag(line, None, "_")
        return list(map(self._inert, lines)) if self._is_sheet else lines

    def _sentences(self, tag_index: int | None, cut_at: int | None = None) -> Iterator[_Lines]:
        """Their `lines` make up the whole file, so some may have no words."""
        layout, word_index, longest = self.layout, self.columns.words, cut_at or LONGEST_SENTENCE
        ids = layout.names.index("ID") if layout.conllu and "ID" in layout.names else None
        sentence = _Lines([], [], [*itertools.islice(self.lines, layout.titles)], [])
        for number, line in enumerate(self.lines, layout.titles + 1):
            cells = split(line, layout.separator)
            word = layout.content(cells[word_index]) if len(cells) == layout.width else ""
            ends = False
            if not word or line == layout.header or line[0] in '#-"' or line.startswith("sep="):
                is_break = self._is_break(line, cells)
                ends = is_break and not (layout.double_spaced and number % 2 == 0)
                if is_break or ((layout.conllu or not sentence.words) and layout.is_comment(line)):
                    word = ""
                elif not word:
                    cells = self._mended(line, cells, number)
                    word = self._word(cells[word_index], number)
            if ids is not None and word and not cells[ids].isdecimal() and _NOT_A_WORD.search(cells[ids]):
                word = ""
            if word and not ends and len(sentence.words) == longest:
                if not cut_at:
                    raise self._fault(number, TOO_LONG)
                ends = True
            if (ends and sentence.words) or len(sentence.lines) > 2 * LONGEST_SENTENCE:
                yield sentence
                sentence = _Lines([], [], [], [])
            if word:
                sentence.words.append(as_typed(word) if self._is_sheet else word)
                sentence.rows.append(len(sentence.lines))
                if tag_index is not None:
                    sentence.tags.append(self._tag(cells, tag_index, number))
            sentence.lines.append(line)
        yield sentence

    def _with_tag(self, line: str, index: int | None, tag: str) -> str:
        """A row with `tag` in a column, or else in a new last one. All else stays as it is."""
        separator, width = self.layout.separator, self.layout.width
        if separator == " " and index == width - 1 and "\t" not in line and line[-1] != " ":
            return line[: line.rfind(" ") + 1] + tag  # the usual case, and much quicker
        cells = split(line, separator)
        if separator == " " or (len(cells) != width and self._is_spaced(line)):
            if index is None or index > self._last:
                return line.rstrip(" \t") + (" " if width > 1 and "\t" not in line else "\t") + tag
            start, end = next(itertools.islice(_RUN.finditer(line), index, None)).span()
            return line[:start] + tag + line[end:]
        if len(cells) != width:
            cells = (cells + [""] * width)[:width]
        index = width if index is None else index
        cells[index : index + 1] = [_as_cell(tag, separator) if separator in ",;" else tag]
        return separator.join(cells)

    def _inert(self, line: str) -> str:
        """The line with no cell that a spreadsheet would run as a formula."""
        if not _FORMULA_SIGN.search(line):
            return line
        separator = "\t" if self.layout.separator == " " else self.layout.separator
        cells = split(line, separator)
        for place, cell in enumerate(cells):
            text = cell.strip(' "')
            if is_formula(text) and text != DOCUMENT_START:
                cells[place] = _FORMULA_SIGN.sub(r"'\g<0>", cell, count=1)
        return separator.join(cells)

    def _is_break(self, line: str, cells: list[str]) -> bool:
        layout = self.layout
        if not line.strip() or line == layout.header or DOCUMENT_START in map(layout.content, cells[:2]):
            return True
        return layout.separator != " " and len(cells) <= layout.width and not any(map(layout.content, cells))

    def _is_spaced(self, line: str) -> bool:
        """Whether spaces were typed in place of tabs, or several tabs in place of one."""
        return self.layout.separator == "\t" and len(split(line, " ")) == self._last + 1

    def _mended(self, line: str, cells: list[str], number: int) -> list[str]:
        """Also allows for more or fewer empty cells at the end of a row."""
        width = self.layout.width
        if len(cells) != width and self._is_spaced(line):
            cells = split(line, " ")
        if len(cells) > self._last and not any(map(self.layout.content, cells[width:])):
            return (cells + [""] * width)[:width]
        columns = "1 column" if len(cells) == 1 else f"{len(cells)} columns"
        raise self._fault(number, f"has {columns} where other rows have {width}; correct that row")

    def _word(self, cell: str, number: int) -> str:
        # Between tabs, a space can be a token.
        if word := self.layout.content(cell) or (cell.strip('"') if self.layout.separator in ",;" else cell):
            return word
        raise self._fault(number, "has no word; fill it in, or remove the row")

    def _tag(self, cells: list[str], index: int, number: int) -> str:
        if not (tag := self.layout.content(cells[index])):
            raise self._fault(number, f"has no tag in column {index + 1}; fill it in")
        return as_typed(tag)

    def _fault(self, number: int, message: str) -> InputError:
        return InputError(f"{self.path}, line {number}: {message}")


@functools.lru_cache(maxsize=4096)
def _as_cell(text: str, separator: str) -> str:
    return csv_line([text], separator)
