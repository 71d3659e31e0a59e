"""The one reader of tables: delimited text, workbooks, Parquet, JSON Lines and DataFrames, all as text."""

import csv
import io
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypeAlias
from unicodedata import normalize

import numpy as np
import pandas as pd
import pyarrow as pa

from cellwright.data.blocks import in_blocks
from cellwright.data.delimited import SAMPLE, TEXT, Delimited, Hints, folded, is_numbering
from cellwright.data.numbers import is_number
from cellwright.data.text import read_blocks, read_lines, refuse_pipe
from cellwright.errors import InputError

Source: TypeAlias = str | os.PathLike[str] | pd.DataFrame

_LISTED = 20
_ENDINGS = {"workbook": "xlsx xlsm xlsb xls ods", "parquet": "parquet pq", "json": "jsonl ndjson json"}


class Table:
    """Cells are stripped text, or lists. A frame's index holds the numbers that `fault` takes.

    Columns without a name are called by their number, from "1".
    """

    text: Delimited | None = None  # if it is delimited text or a workbook
    is_typed = True  # its numbers were stored as numbers, so they have decimal points
    zone: object = None  # of a column that was stored with one
    index_name: str | None = None  # the column that a DataFrame's index became

    def __init__(self, source: str, header: Sequence[str], chunks: Callable[[], Iterator], unit: str) -> None:
        self.source, self._chunks, self._unit, self.has_header = source, chunks, unit, any(header)
        self._places: dict[str, list[int]] = {}
        self._written = [name or str(number) for number, name in enumerate(header, 1)]
        for place, name in enumerate(self._written):
            self._places.setdefault(folded(name), []).append(place)
        again = pd.Index(self._written).duplicated()
        self.names = [f"{name} ({n + 1})" if again[n] else name for n, name in enumerate(self._written)]

    @classmethod
    def open(
        cls,
        source: Source,
        encoding: str = "utf-8",
        *,
        expect: Iterable[str] = (),
        usual: Iterable[str] = (),
        values: Iterable[str] = (),
        header: bool | None = None,
        otherwise: bool | None = True,
        sheet: str | None = None,
        separator: str = "",
        quoted: bool = True,
    ) -> Self:
        """`expect` are names that the user gave. The other signs of a header are those of `Hints`."""
        if isinstance(source, pd.DataFrame):
            return cls._of_frame(source, "the DataFrame")
        path, name, kind = Path(source), str(source), format_of(Path(source), encoding)
        if kind == "json":
            first = pd.DataFrame(
                [record for _, record in next(in_blocks(json_records(path, encoding), SAMPLE), [])]
            )
            if len(first) == 1 and all(isinstance(cell, dict) for cell in first.iloc[0]):
                raise InputError(f"{path}: holds an object for each column; save it with orient='records'")
            return cls(name, list(first), lambda: _json_chunks(path, encoding, list(first)), "line")
        asked = {folded(each) for each in expect if not re.fullmatch(r"\d\d?", each)}  # labels look so too
        hints = Hints(asked, set(map(folded, usual)), set(map(folded, values)), header, otherwise, quoted)
        try:
            if kind == "parquet":
                return cls._of_frame(pd.read_parquet(path, dtype_backend="pyarrow"), name)
            saved = _sheet(path, sheet, asked or set(hints.usual)) if kind == "workbook" else None
        except InputError:
            raise
        except Exception as error:  # each library has errors of its own
            raise InputError(f"{path}: is no readable {kind} file ({error}); save it again") from None
        if saved is None:
            text = Delimited(name, lambda: read_blocks(path, encoding), hints, separator)
        else:
            text = Delimited(name, lambda: iter([saved]), hints, ",")
        names = text.header if text.header and not is_numbering(text.header, []) else [""] * text.width
        table = cls(name, names, text.chunks, "line" if saved is None else "row")
        table.text, table.is_typed = text, saved is not None
        return table

    @classmethod
    def _of_frame(cls, frame: pd.DataFrame, source: str) -> Self:
        index = frame.index.to_timestamp() if isinstance(frame.index, pd.PeriodIndex) else frame.index
        has_index = any(index.names) or index.dtype.kind not in "iu"
        frame = frame.set_axis(index).reset_index(drop=not has_index, allow_duplicates=True)
        cells = pd.DataFrame({place: _as_texts(column) for place, (_, column) in enumerate(frame.items())})
        cells.index += 1
        table = cls(source, [str(name).strip() for name in frame], lambda: iter([cells]), "row")
        zones = (getattr(getattr(kind, "pyarrow_dtype", kind), "tz", None) for kind in frame.dtypes)
        table.zone = next(filter(None, zones), None)
        table.index_name = table.names[index.nlevels - 1] if has_index else None
        return table

    @cached_property
    def sample(self) -> pd.DataFrame:
        first = self.text.sample() if self.text else next(self._chunks(), pd.DataFrame())[:SAMPLE]
        if first.empty:
            raise InputError(f"{self.source}: has no rows below its header; give a file with rows")
        return first.set_axis(self.names, axis=1)

    def chunks(self, names: Sequence[str] | None = None) -> Iterator[pd.DataFrame]:
        return (self._named(chunk, names) for chunk in self._chunks() if len(chunk))

    def read(self, names: Sequence[str] | None = None) -> pd.DataFrame:
        """All rows at once. The table keeps them, so that the file is parsed only once."""
        return self._named(self._whole, names)

    def keep_empty_rows(self) -> None:
        """`read` then has the rows of separators alone too, unless they end the file."""
        lines = self._whole.index
        if self.text and lines[-1] - self.text.above > len(lines):
            empty = [n for n, cells in self.text.records() if cells[1:] and not any(cells) and n < lines[-1]]
            self._whole = self._whole.reindex(lines.union(pd.Index(empty, lines.dtype)), fill_value="")

    def find(self, name: str) -> str | None:
        """The column of that name. Letter case and spacing count only where they tell two columns apart."""
        places = self._places.get(folded(name), [])
        places = [place for place in places if self._written[place] == name] or places
        if len(places) > 1:
            raise InputError(f"{self.source}: has {len(places)} columns called {name!r}; rename one")
        return self.names[places[0]] if places else None

    def column(self, name: str, cure: str = "name one of them") -> str:
        if (found := self.find(name)) is None:
            cure += ", or add a header" * (not self.has_header)
            raise InputError(f"{self.source}: has no column {name!r}, only {listed(self.names)}; {cure}")
        return found

    def chosen(self, option: str, names: Iterable[str]) -> list[str]:
        """The columns that an option gives by name, or else by number from 1."""
        numbered = {str(number): name for number, name in enumerate(self.names, 1)}
        cure = f"name one of them with --{option}"
        return [self.find(name) or numbered.get(name) or self.column(name, cure) for name in names]

    def rename(self, names: dict[str, str]) -> None:
        """`find` then takes a column's old name or its new one."""
        for place, old in enumerate(self.names):
            if old in names:
                self._places[folded(names[old])] = [place]
        self.names = [names.get(old, f"({old})" if old in names.values() else old) for old in self.names]
        vars(self).pop("sample", None)

    def fault(self, index: int, message: str) -> InputError:
        return InputError(f"{self.source}, {self._unit} {index}: {message}")

    @cached_property
    def _whole(self) -> pd.DataFrame:
        chunks = [chunk for chunk in self._chunks() if len(chunk)] or [self.sample]
        return pd.concat(chunks) if len(chunks) > 1 else chunks[0]

    def _named(self, frame: pd.DataFrame, names: Sequence[str] | None) -> pd.DataFrame:
        frame.columns = self.names
        return frame if names is None else frame[list(dict.fromkeys(names))]


def format_of(path: Path, encoding: str = "utf-8") -> str:
    """One of "workbook", "parquet", "json" and "text"."""
    refuse_pipe(path)
    ending = path.name.lower().removesuffix(".gz").rpartition(".")[2]
    for kind, endings in _ENDINGS.items():
        if ending in endings.split():
            return kind
    return "json" if re.match(r'\s*\{\s*"', next(read_blocks(path, encoding), "")) else "text"


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _LISTED:,} more" * (len(names) > _LISTED)
    return ", ".join(repr(name[:40]) for name in names[:_LISTED]) + more


def csv_line(cells: Iterable[object], separator: str = ",") -> str:
    """One row, without its line end. Text that a spreadsheet would run as a formula gets an apostrophe."""
    line = io.StringIO()
    csv.writer(line, delimiter=separator, lineterminator="\r\n").writerow(map(_inert, cells))
    return line.getvalue().removesuffix("\r\n")


def csv_header(kept: Sequence[str], predicted: Sequence[str]) -> str:
    """A copied column that is called like a predicted one is marked, so that it cannot pass for that."""
    return csv_line([*(f"{name} (given)" if name in predicted else name for name in kept), *predicted])


def csv_rows(cells: pd.DataFrame) -> list[str]:
    """`csv_line` for each row of a frame. Only the few cells that may need quoting are visited in Python."""
    columns = []
    for _, column in cells.items():
        texts = column.astype("string")
        special = texts.str.contains(r'[",\r\n]|^[^\w]*[-=+@]')
        columns.append(texts.mask(special, texts[special].map(lambda cell: csv_line([cell]))).tolist())
    return list(map(",".join, zip(*columns, strict=True)))


def is_formula(text: str) -> bool:
    """Whether a spreadsheet would run it. A sign alone is shown as it is."""
    return len(text := text.strip()) > 1 and text.startswith(("=", "+", "-", "@")) and not is_number(text)


def _inert(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and is_formula(cell) else cell


def _sheet(path: Path, name: str | None, expected: set[str]) -> str:
    """As CSV, so that its header is found as a text's is. Unless named, it is the one with the table."""
    sheets = pd.read_excel(path, None, header=None, dtype=object, na_filter=False, engine="calamine")
    filled = [key for key, frame in sheets.items() if len(frame) > 1] or list(sheets)[:1]
    headed = [
        key for key in filled if expected & {folded(str(cell)) for cell in sheets[key][:30].values.flat}
    ]
    chosen = [key for key in sheets if folded(key) == folded(name)] if name else headed or filled
    if len(chosen := filled if len(filled) == 1 else chosen) != 1:
        cure = f"none is called {name!r}, as --sheet asks" if name else "train with --sheet"
        raise InputError(f"{path}: has the sheets {listed(filled)}; {cure}, or save one alone")
    frame = sheets[chosen[0]]
    return normalize(
        "NFC", frame.loc[:, (frame != "").any()].to_csv(None, header=False, index=False, lineterminator="\n")
    )


def json_records(path: Path, encoding: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """An object a line, or one list of them, whose objects count as lines."""
    is_list = next(read_blocks(path, encoding), "").lstrip().startswith("[")
    lines = ["".join(read_blocks(path, encoding))] if is_list else read_lines(path, encoding)
    for number, line in enumerate(lines, 1):
        try:
            found = json.loads(line.strip() or "[]")
        except (ValueError, RecursionError):
            found = None
        for place, record in enumerate(found if isinstance(found, list) else [found]):
            if not isinstance(record, dict):
                example = '{"text": "Well made", "label": "good"}'
                raise InputError(f"{path}, line {number}: is no JSON object; give one a line, as {example}")
            yield number + place, record


def _json_chunks(path: Path, encoding: str, keys: list[str]) -> Iterator[pd.DataFrame]:
    for block in in_blocks(json_records(path, encoding), 8 * SAMPLE):
        frame = pd.DataFrame([record for _, record in block], [n for n, _ in block], keys, object)
        yield frame.apply(_as_texts).set_axis(range(len(keys)), axis=1)


def _as_texts(column: pd.Series) -> pd.Series:
    if column.dtype.kind in "iufM":
        texts = pd.Series(TEXT.__from_arrow__(pa.array(column).cast(pa.large_string())), column.index)
        for zeros in (r"\.0+$", " 00:00:00$") * (column.dtype.kind == "M"):  # as `predict` prints them
            texts = texts.str.replace(zeros, "", regex=True) if texts.str.contains(zeros).all() else texts
        return texts.fillna("")
    cells = pd.Series(list(map(_as_text, column.tolist())), column.index, object)
    return cells if any(isinstance(cell, list) for cell in cells) else cells.astype(TEXT)


def _as_text(value: Any) -> str | list:
    if isinstance(value, list | tuple | np.ndarray):
        return list(value)
    if isinstance(value, str):  # JSON can escape half a character
        return (
            value.strip()
            if value.isascii()
            else normalize("NFC", value.encode(errors="replace").decode()).strip()
        )
    return "" if pd.isna(value) else json.dumps(value) if isinstance(value, bool) else str(value)
