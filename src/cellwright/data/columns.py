"""Files with a token a line: CoNLL-U, CoNLL's columns, and tables from a spreadsheet."""

import functools
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from cellwright.data.column_layout import (
    DOCUMENT_START,
    SENTENCE_NAME,
    TAG_NAMES,
    WORD_NAMES,
    ColumnLayout,
    content,
    split,
)
from cellwright.data.old_table import csv_line
from cellwright.data.text import read_lines
from cellwright.errors import InputError, flag

LONGEST_SENTENCE = 1_000_000

_SAMPLE_LINES, _SAMPLE_CHARACTERS = 500, 100_000
_NOT_A_WORD = re.compile(r"\d+[-.]\d+")  # the id of a multiword token or an empty node
_RUN = re.compile(r"[^ \t]+")
_KEPT_AS_TEXT = "'=", "'+", "'-", "'@"  # as `csv_line` writes what a spreadsheet would run


class Sentence(NamedTuple):
    words: list[str]
    tags: list[str]
    lines: list[str]  # all of the file since the sentence before
    rows: list[int]  # which of those hold the words


class ColumnFile:
    """A column is chosen by its name in the header, or by its number from 1. The file is read once."""

    def __init__(
        self,
        path: Path,
        encoding: str = "utf-8",
        word_column: str | None = None,
        tag_column: str | None = None,
    ) -> None:
        self.path, self._word_column, self._tag_column = path, word_column, tag_column
        lines, size = read_lines(path, encoding), 0
        self.sample: list[str] = []
        for line in lines:
            self.sample.append(line)
            size += len(line) + 1
            if size > _SAMPLE_CHARACTERS or (len(self.sample) >= _SAMPLE_LINES and not line.strip()):
                break
        self.lines = itertools.chain(self.sample, lines)
        named = [column for column in (word_column, tag_column) if column and not column.isdecimal()]
        self.layout = ColumnLayout.of(self.sample, named)
        names = self.layout.names
        self._sentence_ids = next((i for i, name in enumerate(names) if SENTENCE_NAME.fullmatch(name)), None)
        self._last = self.layout.filled()[-1]
        self._filled = [index for index in self.layout.filled() if index != self._sentence_ids] or [0]

    def word_index(self, strict: bool = True) -> int:
        """Unless `strict`, a column that the file lacks gives way to the default."""
        layout = self.layout
        if (chosen := self._chosen("word_column", self._word_column, strict)) is not None:
            return chosen
        if named := [layout.names.index(name) for name in WORD_NAMES if name in layout.names]:
            return named[0]
        return next((index for index in self._filled if not layout.counts_up(index)), self._filled[0])

    def tag_index(self, strict: bool = True) -> int:
        names = self.layout.names
        if (chosen := self._chosen("tag_column", self._tag_column, strict)) is not None:
            return chosen
        named = [names.index(name) for name in (*TAG_NAMES, "upos") if name in names]
        return named[0] if named else self._filled[-1]

    def tagged(self, cut_at: int | None = None, strict: bool = True) -> Iterator[Sentence]:
        """Every sentence with its tags. A longer one than `cut_at` comes in pieces."""
        if not self.layout.rows:
            raise InputError(
                f"{self.path}: holds no tokens; give a file with a word and its tag on each line"
            )
        words, tags = self.word_index(strict), self.tag_index(strict)
        if words == tags or self.layout.agreement < 0.5:
            raise InputError(
                f"{self.path}: has no column of tags beside its words; give a word and its tag on each line, "
                "or check --word-column and --tag-column"
            )
        return (sentence for sentence in self.sentences(words, tags, cut_at) if sentence.words)

    def sentences(
        self, word_index: int, tag_index: int | None, cut_at: int | None = None
    ) -> Iterator[Sentence]:
        """Their `lines` make up the whole file, so some may have no words."""
        layout, ids, longest = self.layout, self._sentence_ids, cut_at or LONGEST_SENTENCE
        sentence, last_id = Sentence([], [], [*itertools.islice(self.lines, layout.titles)], []), ""
        for number, line in enumerate(self.lines, layout.titles + 1):
            cells = split(line, layout.separator)
            word = content(cells[word_index]) if len(cells) == layout.width else ""
            ends = False
            if not word or line == layout.header or line[0] in '#-"':
                is_break = self._is_break(line, cells)
                ends = is_break and ids is None and not (layout.double_spaced and number % 2 == 0)
                if is_break or ((layout.conllu or not sentence.words) and layout.is_comment(line)):
                    word = ""
                elif not word:
                    cells = self._mended(line, cells, number)
                    word = self._word(cells[word_index], number)
            if layout.conllu and word and not cells[0].isdecimal() and _NOT_A_WORD.search(cells[0]):
                word = ""
            if word and ids is not None and content(cells[ids]) not in ("", last_id):
                ends, last_id = True, content(cells[ids])
            if word and not ends and len(sentence.words) == longest:
                if not cut_at:
                    cure = "put empty lines between sentences"
                    raise self._fault(number, f"is in a sentence of over {longest:,} tokens; {cure}")
                ends = True
            if (ends and sentence.words) or len(sentence.lines) > 2 * LONGEST_SENTENCE:
                yield sentence
                sentence = Sentence([], [], [], [])
            if word:
                sentence.words.append(word)
                sentence.rows.append(len(sentence.lines))
                if tag_index is not None:
                    sentence.tags.append(self._tag(cells, tag_index, number))
            sentence.lines.append(line)
        yield sentence

    def with_tag(self, line: str, index: int | None, tag: str) -> str:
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
        cells[index : index + 1] = [tag if separator == "\t" else _as_cell(tag, separator)]
        return separator.join(cells)

    def describe_titles(self) -> str:
        """What was taken for a heading, so that no row is lost unnoticed."""
        count = self.layout.titles + (self.layout.header is not None)
        lines = f"lines 1 to {count} are" if count > 1 else "line 1 is"
        return f"{self.path}: {lines} read as a heading" if count else ""

    def _chosen(self, option: str, column: str | None, strict: bool) -> int | None:
        layout = self.layout
        if column is None:
            return None
        if column.lower() in layout.names:
            return layout.names.index(column.lower())
        if column.isdecimal() and 1 <= int(column) <= layout.width:
            return int(column) - 1
        if not strict:
            return None
        names = f", or one of {', '.join(layout.names)}" if layout.names else ", as the file has no header"
        cure = f"give {flag(option)} a number from 1 to {layout.width}{names}"
        raise InputError(f"{self.path}: has no column {column}; {cure}")

    def _is_break(self, line: str, cells: list[str]) -> bool:
        if not line.strip() or line == self.layout.header or DOCUMENT_START in map(content, cells[:2]):
            return True
        return (
            self.layout.separator != " " and len(cells) <= self.layout.width and not any(map(content, cells))
        )

    def _is_spaced(self, line: str) -> bool:
        """Whether spaces were typed in place of tabs, or several tabs in place of one."""
        return self.layout.separator == "\t" and len(split(line, " ")) == self._last + 1

    def _mended(self, line: str, cells: list[str], number: int) -> list[str]:
        """Also allows for more or fewer empty cells at the end of a row."""
        width = self.layout.width
        if len(cells) != width and self._is_spaced(line):
            cells = split(line, " ")
        if len(cells) > self._last and not any(map(content, cells[width:])):
            return (cells + [""] * width)[:width]
        columns = "1 column" if len(cells) == 1 else f"{len(cells)} columns"
        raise self._fault(number, f"has {columns} where other rows have {width}; correct that row")

    def _word(self, cell: str, number: int) -> str:
        # Between tabs, a space or a pair of quotes can be a token.
        if word := content(cell) or (cell.strip('"') if self.layout.separator in ",;" else cell):
            return word
        raise self._fault(number, "has no word; fill it in, or remove the row")

    def _tag(self, cells: list[str], index: int, number: int) -> str:
        if not (tag := content(cells[index])):
            raise self._fault(number, f"has no tag in column {index + 1}; fill it in")
        return tag[1:] if tag.startswith(_KEPT_AS_TEXT) else tag

    def _fault(self, number: int, message: str) -> InputError:
        return InputError(f"{self.path}, line {number}: {message}")


@functools.lru_cache(maxsize=4096)
def _as_cell(tag: str, separator: str) -> str:
    return csv_line([tag], separator)
