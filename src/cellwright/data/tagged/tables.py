"""Tables with a sentence or a token a row. A workbook is written again as CSV, and Parquet as JSON Lines."""

import functools
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow.parquet

from cellwright.data.delimited import ONE_COLUMN
from cellwright.data.table import Table, csv_line, format_of, json_records
from cellwright.data.tagged.columns import USUAL_NAMES, Columns, Request, header_signs
from cellwright.data.tagged.source import DOCUMENT_START, Row, Source


class TableFile(Source):
    def __init__(self, source: Path | pd.DataFrame, request: Request, **found: Any) -> None:
        """`found` are arguments of `Table.open` that the first lines of a text have settled already."""
        super().__init__(path := source if isinstance(source, Path) else Path("the DataFrame"), request)
        self._format = format_of(path, request.encoding) if path is source else "frame"
        opened = functools.partial(
            Table.open, source, request.encoding, expect=request.names(), sheet=request.sheet
        )
        found.setdefault("header", request.header)
        self._table = table = opened(usual=USUAL_NAMES, otherwise=False, **found)
        if self._format == "workbook":
            rows = [table.names] * table.has_header + table.sample.to_numpy().tolist()
            self._table = table = opened(**header_signs(rows, request))
        sample, names = table.sample, table.names if table.has_header else ()
        has_breaks = sample.index[-1] - sample.index[0] >= len(sample)
        self.columns = Columns(path, names, sample.to_numpy(object).tolist(), has_breaks, request)
        self._is_sheet = table.text is not None
        self.unit = "line" if self._format in ("text", "json") else "row"
        if self._format == "parquet" and not request.tag_names and request.names_from_file:
            self.tag_names = _class_names(path, self.columns.name(self.columns.tags))

    def _rows(self) -> Iterator[Row]:
        table, columns, last = self._table, self.columns, 0
        if table.text and table.has_header:
            yield Row(0, [], table.text.header)
        for chunk in table.chunks():
            for number, cells in zip(chunk.index.tolist(), chunk.to_numpy(object).tolist(), strict=True):
                if (
                    table.text
                    and 0 < last < number - 1
                    and columns.sentences is None
                    and not columns.sentence_a_row
                ):
                    yield Row(number - 1, [], [], True)
                is_break, last = cells[columns.words] == DOCUMENT_START, number
                yield Row(number, [] if is_break else cells, cells, is_break)

    @functools.cached_property
    def _records(self) -> Iterator[dict[str, Any]]:
        """The rows of JSON Lines or Parquet once more, with their types."""
        if self._format == "json":
            return (record for _, record in json_records(self.path, self.request.encoding))
        batches = pyarrow.parquet.ParquetFile(self.path).iter_batches(1024)
        return (record for batch in batches for record in batch.to_pylist())

    def _line(self, written: list[Any], column: int | None, added: list[str], values: list[Any]) -> str:
        if (text := self._table.text) is None:
            keys = added or [self.columns.name(column)]
            return _as_json(next(self._records) | dict(zip(keys, values, strict=False)))
        cells = list(written)
        if column is None:
            cells += values or (added if written is text.header else [""] * bool(cells))
        elif values:
            cells[column] = values[0]
        alone = "\t" if ".tsv" in self.path.name.lower() else ","
        return csv_line(cells, alone if text.separator == ONE_COLUMN else text.separator)

    def _joiner(self, like: int) -> Callable[[list[Any]], Any]:
        cells = [cell for cell in self.columns.cells(like) if cell]
        if like in self.columns.lists or (not cells and self.columns.words in self.columns.lists):
            is_json = {cell[1] for cell in cells if isinstance(cell, str) and cell[1:]} == {'"'}
            return list if self._table.text is None else _as_json if is_json else repr
        has_commas = like != self.columns.words and any("," in cell for cell in cells)
        mark = "," if has_commas and not any(" " in cell for cell in cells) else " "
        return lambda values: mark.join(map(str, values))


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str).encode(errors="replace").decode()


def _class_names(path: Path, column: str) -> list[str]:
    """Hugging Face keeps the names of numbered tags in a Parquet file's metadata."""
    with suppress(LookupError, TypeError, ValueError):
        feature = json.loads(pyarrow.parquet.read_schema(path).metadata[b"huggingface"])["info"]["features"][
            column
        ]
        return list(map(str, (feature[0] if isinstance(feature, list) else feature["feature"])["names"]))
    return []
