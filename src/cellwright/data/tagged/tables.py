"""Tables with a sentence a row, or with a token a row: delimited text, workbooks, JSON Lines and Parquet."""

import functools
import itertools
import json
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow.parquet

from cellwright.data.delimited import ONE_COLUMN
from cellwright.data.table import Table, csv_line, format_of, json_records
from cellwright.data.tagged.columns import Columns, Request, items
from cellwright.data.tagged.layout import DOCUMENT_START, USUAL_NAMES, header_signs
from cellwright.data.tagged.source import (
    LONGEST_SENTENCE,
    TOO_LONG,
    Sentence,
    Source,
    Tagged,
    Tokenizer,
    as_typed,
)


class _Row(NamedTuple):
    number: int  # of its line
    cells: list[Any]
    record: Any = None  # as stored, with its types, in JSON Lines and Parquet


class TableFile(Source):
    """Predictions are delimited text for a workbook, and JSON Lines for Parquet."""

    def __init__(self, path: Path, request: Request, **found: Any) -> None:
        """`found` are arguments of `Table.open` that the first lines of a text have settled already."""
        super().__init__(path, request)
        self._format = format_of(path, request.encoding)
        opened = functools.partial(
            Table.open, path, request.encoding, expect=request.names(), sheet=request.sheet
        )
        found.setdefault("header", request.header)
        self._table = table = opened(usual=USUAL_NAMES, otherwise=False, **found)
        if self._format == "workbook":
            rows = [[cell for cell in row if cell] for row in table.sample.to_numpy().tolist()]
            self._table = table = opened(**header_signs([table.names] * table.has_header + rows, request))
        sample, names = table.sample, table.names if table.has_header else ()
        has_breaks = sample.index[-1] - sample.index[0] >= len(sample)
        self.columns = Columns(path, names, sample.to_numpy(object).tolist(), has_breaks, request)
        if self._format == "parquet" and not request.tag_names and request.names_from_file:
            self.tag_names = _class_names(path, self.columns.name(self.columns.tags))

    def _tagged(self, cut_at: int | None) -> Iterator[Tagged]:
        columns, tag_index = self.columns, self.columns.require_tags()
        if not columns.sentence_a_row:
            for rows in self._sentences(self._rows(), cut_at):
                tokens = [row for row in rows if self._is_token(row)]
                yield self._cells(tokens, columns.words, "word"), self._cells(tokens, tag_index, "tag")
            return
        for row in self._rows():
            words = self._words(row)
            tags = self._items(row, tag_index, len(words))
            if len(tags) != len(words) or not all(tags):
                fault = f"has {len(words):,} words and {sum(map(bool, tags)):,} tags"
                raise self._table.fault(
                    row.number, f"{fault}; give a tag for each, with spaces between words"
                )
            yield words, tags

    def untagged(self, column: int | None, name: str, tokenize: Tokenizer) -> Iterator[Sentence]:
        columns, table = self.columns, self._table
        # Text that is not cut into tokens yet gains a column of them, to which the tags belong.
        is_text = columns.sentence_a_row and columns.words not in columns.lists and column is None
        cuts = is_text and any(tokenize(cell) != cell.split() for cell in columns.cells(columns.words))
        added = [self._new_name("tokens")] * cuts + [self._new_name(name)] * (column is None)
        write = functools.partial(self._line, column, added)
        if table.text and table.has_header:
            header = self._delimited([*(table.text.header or ()), *added])
            yield Sentence([], lambda _: [header])
        rows = self._rows(with_records=table.text is None)
        if not columns.sentence_a_row:
            for group in self._sentences(rows):
                words = self._cells([row for row in group if self._is_token(row)], columns.words, "word")
                yield Sentence(words, functools.partial(self._token_lines, write, group))
            return
        style = self._style(columns.words if column is None else column)
        for row in rows:
            words = tokenize(as_typed(row.cells[columns.words])) if cuts else self._words(row)
            tokens = [style(words)] * cuts
            yield Sentence(words, functools.partial(self._sentence_line, write, style, row, tokens))

    def _rows(self, with_records: bool = False) -> Iterator[_Row]:
        records: Iterator[Any] = itertools.repeat(None)
        if with_records and self._format == "json":
            records = (record for _, record in json_records(self.path, self.request.encoding))
        elif with_records:
            batches = pyarrow.parquet.ParquetFile(self.path).iter_batches(1024)
            records = (record for batch in batches for record in batch.to_pylist())
        for chunk in self._table.chunks():
            yield from map(_Row, chunk.index.tolist(), chunk.to_numpy(object).tolist(), records)

    def _sentences(self, rows: Iterator[_Row], cut_at: int | None = None) -> Iterator[list[_Row]]:
        """Each new value in the column of sentences begins one; without that column, each empty row."""
        column, sentence, current = self.columns.sentences, list[_Row](), ""
        for row in rows:
            if column is None:
                begins = bool(sentence) and row.number > sentence[-1].number + 1
            else:
                begins, current = row.cells[column] not in ("", current), row.cells[column] or current
            if not begins and len(sentence) == LONGEST_SENTENCE:
                raise self._table.fault(row.number, f"{TOO_LONG}, or check --sentence-column")
            if sentence and (begins or len(sentence) == cut_at or not self._is_token(row)):
                yield sentence
                sentence = []
            sentence.append(row)
        yield sentence

    def _is_token(self, row: _Row) -> bool:
        return row.cells[self.columns.words] != DOCUMENT_START and any(row.cells)

    def _cells(self, rows: list[_Row], column: int, what: str) -> list[str]:
        for row in rows:
            if not row.cells[column] or isinstance(row.cells[column], list):
                raise self._table.fault(row.number, f"has no {what}; fill it in, or remove the row")
        return [as_typed(row.cells[column]) for row in rows]

    def _words(self, row: _Row) -> list[str]:
        words = self._items(row, self.columns.words)
        if len(words) > LONGEST_SENTENCE:
            raise self._table.fault(row.number, f"has over {LONGEST_SENTENCE:,} tokens; break the row")
        return words if "".join(words).isascii() else [unicodedata.normalize("NFC", word) for word in words]

    def _items(self, row: _Row, column: int, expected: int | None = None) -> list[str]:
        cell = row.cells[column]
        return items(
            as_typed(cell) if isinstance(cell, str) else cell, column in self.columns.lists, expected
        )

    def _style(self, column: int) -> Callable[[list[Any]], Any]:
        """How a cell like those of that column holds several items."""
        cells = [cell for cell in self.columns.cells(column) if cell]
        if column in self.columns.lists or (not cells and self.columns.words in self.columns.lists):
            has_json = any(cell[:2] == '["' for cell in cells) and not any(cell[:2] == "['" for cell in cells)
            return list if self._table.text is None else _as_json if has_json else repr
        commas = column != self.columns.words and any("," in cell for cell in cells)
        mark = "," if commas and all(len(cell.split()) == 1 for cell in cells) else " "
        return lambda tags: mark.join(map(str, tags))

    def _new_name(self, name: str) -> str:
        while name.casefold() in map(str.casefold, self._table.names):
            name = f"predicted_{name}"
        return name

    def _sentence_line(self, write: Any, style: Any, row: _Row, tokens: list, tags: list[str]) -> list[str]:
        return [write(row, [*tokens, style(list(map(_typed, tags)))])]

    def _token_lines(self, write: Any, rows: list[_Row], tags: list[str]) -> list[str]:
        each = map(_typed, tags)
        lines = [write(row, [next(each) if self._is_token(row) else ""]) for row in rows]
        return lines + [""] * (self.columns.sentences is None)

    def _line(self, column: int | None, added: list[str], row: _Row, values: list[Any]) -> str:
        if self._table.text is None:
            keys = added if column is None else [self._table.names[column]]
            return _as_json(row.record | dict(zip(keys, values, strict=True)))
        if column is None:
            return self._delimited([*row.cells, *values])
        return self._delimited([*row.cells[:column], *values, *row.cells[column + 1 :]])

    def _delimited(self, cells: list[Any]) -> str:
        mark = self._table.text.separator if self._table.text else ONE_COLUMN
        return csv_line(
            cells, mark if mark != ONE_COLUMN else "\t" if ".tsv" in self.path.name.lower() else ","
        )


def _typed(tag: str) -> str | int:
    """In lists and in JSON, a tag such as 3 is a number."""
    return int(tag) if tag.isascii() and tag.isdecimal() and (tag == "0" or tag[0] != "0") else tag


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str).encode(errors="replace").decode()


def _class_names(path: Path, column: str) -> list[str]:
    """Hugging Face keeps the names of numbered tags in a Parquet file's metadata."""
    with suppress(LookupError, TypeError, ValueError):
        features = json.loads(pyarrow.parquet.read_schema(path).metadata[b"huggingface"])["info"]["features"]
        feature = features[column]
        return list(map(str, (feature[0] if isinstance(feature, list) else feature["feature"])["names"]))
    return []
