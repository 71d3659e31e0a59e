"""A table's columns, from a file or a pandas DataFrame, read as numbers or as text."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import filterfalse
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from cellwright.data.numbers import MISSING, is_missing, is_number, number
from cellwright.data.old_table import Cells, Table, find_column, require_column
from cellwright.errors import InputError

_HUGE = 1e30  # such values stand for gaps in some formats, and would overflow
_JOIN = "\0"  # which no text holds
_GAPS = {spell(word): "nan" for word in MISSING for spell in (str.lower, str.upper, str.title)}
_GROUPED_BY_POINTS = re.compile(rf"(?:[-+]?[1-9]\d{{0,2}}\.\d{{3}}{_JOIN}|[^.{_JOIN}]*{_JOIN})*+")


class Columns(NamedTuple):
    source: str
    names: list[str]
    cells: Sequence[Cells | np.ndarray]  # of each column: texts, or a DataFrame's floats
    rows: np.ndarray  # the number by which a message calls each row
    row_word: str
    separator: str = ","

    @classmethod
    def read(cls, path: Path, encoding: str, expect: Iterable[str]) -> Self:
        table = Table(path, encoding, expect=expect)
        lines, cells = table.columns()
        if not len(lines):
            raise InputError(f"{path}: has no rows below its header; give a file with rows")
        return cls(str(path), table.names, cells, lines, "line", table.separator)

    @classmethod
    def of_frame(cls, frame: pd.DataFrame) -> Self:
        if frame.empty:
            raise InputError("the DataFrame: is empty; give one with rows")
        cells = []
        for _, column in frame.items():
            if column.dtype.kind in "iuf":
                cells.append(column.to_numpy(float, na_value=np.nan))
            else:
                texts = column.astype(str).where(column.notna(), "").tolist()
                cells.append(np.array([text.replace(_JOIN, "").strip() for text in texts], object))
        return cls("the DataFrame", list(map(str, frame.columns)), cells, np.arange(len(frame)), "row")

    def take(self, rows: np.ndarray) -> Self:
        return self._replace(cells=[cells[rows] for cells in self.cells], rows=self.rows[rows])

    def find(self, name: str) -> int | None:
        return find_column(self.names, [name], self.source)

    def place(self, name: str, cure: str) -> int:
        return require_column(self.names, name, self.source, cure)

    def fault(self, row: int, message: str) -> InputError:
        return InputError(f"{self.source}, {self.row_word} {self.rows[row]}: {message}")

    def texts(self, place: int, stride: int = 1) -> list[str]:
        cells = self.cells[place][::stride].tolist()
        return cells if isinstance(cells[0], str) else [repr(value).removesuffix(".0") for value in cells]

    def sample(self, place: int, most: int = 200) -> list[str]:
        """Texts from all over the column, none of them missing."""
        texts = self.texts(place, len(self.rows) // most + 1)
        if not any(map(is_missing, texts)):
            return texts
        filled = list(filterfalse(_GAPS.__contains__, self.texts(place)))
        return [text for text in filled[:: len(filled) // most + 1] if not is_missing(text)]

    def is_numeric(self, place: int) -> bool:
        """By the majority, so that a stray word is reported and does not turn numbers into categories."""
        sample = self.sample(place)
        return 2 * sum(map(is_number, sample)) >= len(sample)

    def numbers(self, places: list[int], decimal: str | None, usual: str | None) -> tuple[list, str | None]:
        """These columns with NaN in their gaps, and the decimal mark that they show, if they agree on one.

        A column such as 1,234 reads two ways. It takes `decimal`, else the others' mark, else `usual`.
        """
        readings = [self._readings(place, decimal) for place in places]
        unambiguous = {mark for reading in readings if len(reading) == 1 for mark in reading if mark}
        mark = unambiguous.pop() if len(unambiguous) == 1 else None
        values: list[np.ndarray] = []
        for place, reading in zip(places, readings, strict=True):
            if len(reading) == 1:
                values.extend(reading.values())
            elif known := mark or usual:
                values.append(reading[known])
            else:
                mark = self._evident_mark(place, reading)
                values.append(reading[mark])
            for row in np.flatnonzero(np.abs(values[-1]) >= _HUGE)[:1]:
                raise self._no_number(place, row)
        return values, mark

    def _readings(self, place: int, decimal: str | None) -> dict[str, np.ndarray]:
        """The column under each decimal mark that reads all of it; under "" if the mark plays no part."""
        cells = self.cells[place]
        if isinstance(cells, np.ndarray) and cells.dtype == float:
            return {"": cells}
        every = cells.tolist()
        joined = _JOIN.join(every) + _JOIN
        if decimal != "," and "_" not in joined and (plain := _plain_numbers(every)) is not None:
            if "." not in joined:
                return {"": plain}
            if decimal or not _GROUPED_BY_POINTS.fullmatch(joined):
                return {".": plain}
        codes, texts = pd.factorize(np.array(every, object))
        filled = np.array([not is_missing(text) for text in texts])[codes]
        readings = {
            mark: np.array([number(t, mark) for t in texts], float)[codes] for mark in decimal or ".,"
        }
        unread = {mark: np.flatnonzero(np.isnan(values) & filled) for mark, values in readings.items()}
        whole = {mark: values for mark, values in readings.items() if not len(unread[mark])}
        if not whole:
            raise self._no_number(place, min(unread.values(), key=len)[0])
        if len(whole) == 2 and np.array_equal(whole["."], whole[","], equal_nan=True):
            return {"": whole["."]}
        return whole

    def _evident_mark(self, place: int, reading: dict[str, np.ndarray]) -> str:
        """Three decimals after a point in every row are too common to ask about, except among semicolons."""
        if self.separator != ";" and all("." in text for text in self.sample(place)):
            return "."
        row = int(np.flatnonzero(np.abs(reading["."] - reading[","]) > 0)[0])
        raise self.fault(
            row,
            f"{self.texts(place)[row]!r} in column {self.names[place]!r} may be {reading['.'][row]:g} or "
            f"{reading[','][row]:g}; train with --decimal point or --decimal comma",
        )

    def _no_number(self, place: int, row: int) -> InputError:
        return self.fault(
            row,
            f"{self.texts(place)[row][:40]!r} in column {self.names[place]!r} is not a number like the "
            "others; mend or empty the cell, or see --decimal, --categorical and --ignore",
        )


def _plain_numbers(texts: list[str]) -> np.ndarray | None:
    """The quick way, for a column that Python's `float` reads."""
    for spelled in texts, map(_GAPS.get, texts, texts):
        with suppress(ValueError):
            return np.fromiter(map(float, spelled), float, len(texts))
    return None
