"""What each column of a table is and does. Training infers and stores it, and later files are read by it."""

import re
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from rich.cells import cell_len, set_cell_size

from cellwright.data import numbers
from cellwright.data.steps import Step
from cellwright.data.table import Source, Table

_HUGE = 1e30  # such values stand for gaps in some formats, and would overflow
_USUAL_CODE = re.compile(r"-?99+(\.9+|\.25)?|-?3276[78]|65535")
_MOST_LINES = 30
_OPTIONS = "decimal", "date_order", "time_zone", "missing", "sheet"


class Column(NamedTuple):
    name: str
    type: str  # "number", "category", "text", "time", "list" or "empty"
    role: str  # "target", "text", "series", "time", "known", "input" or "unused"
    note: str = ""


class Schema(NamedTuple):
    columns: list[Column]
    kind: str = "series"  # a row is a step of a series; "texts": an example; "rows": a whole sequence
    has_header: bool = True
    step: Step | None = None
    decimal: str | None = None  # "." or ","
    date_order: str | None = None
    time_zone: str | None = None
    missing: Sequence[str] = ()  # codes, and the words "none" and "blank"
    sheet: str | None = None
    given: Sequence[str] = ()  # which of `decimal` and `date_order` the user set: no file overrules those

    @classmethod
    def from_json(cls, stored: Any) -> Self:
        columns, step = [Column(*column) for column in stored["columns"]], stored["step"]
        return cls(**stored | {"columns": columns, "step": step and Step(*step)})

    def as_json(self) -> dict[str, Any]:
        return self._asdict()

    def named(self, *roles: str) -> list[str]:
        return [column.name for column in self.columns if column.role in roles]

    def column(self, name: str) -> Column:
        return next(column for column in self.columns if column.name == name)

    @property
    def target(self) -> str:
        """Its name in a panel and in predictions, also where each series has a column of its own."""
        first, *others = self.named("target")
        return "value" if others else first

    def with_note(self, name: str, note: str, **changes: str) -> Self:
        columns = [
            each._replace(note=note, **changes) if each.name == name else each for each in self.columns
        ]
        return self._replace(columns=columns)

    def with_options(self, settings: Any) -> Self:
        """With the reading options that `settings` gives."""
        options = {name: getattr(settings, name, None) for name in _OPTIONS}
        options["decimal"] = {"point": ".", "comma": ","}.get(options["decimal"] or "")
        asked = {name: value for name, value in options.items() if value}
        given = [name for name in ("decimal", "date_order") if name in asked or name in self.given]
        return self._replace(given=given, **asked)

    def leave_out(self, name: str, why: str) -> Self:
        return self.with_note(name, why, role="unused")

    def describe(self) -> str:
        """A line for each column; in a wide table, for each run of like columns."""
        rows = [("column", "type", "role", "")]
        is_wide = len(self.columns) > _MOST_LINES
        for _, run in groupby(self.columns, lambda column: column[1:] if is_wide else column):
            first, *others = run
            name = (
                f"{first.name[:20]} to {others[-1].name[:20]} ({len(others) + 1:,})"
                if others
                else first.name[:40]
            )
            rows.append((repr(name)[1:-1], *first[1:]))
        if len(rows) > 2 * _MOST_LINES:
            rows[2 * _MOST_LINES :] = [("and more", "", "", "")]
        widths = [max(map(cell_len, cells)) for cells in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(set_cell_size, row, widths)).rstrip() for row in rows)

    def open(
        self, source: Source, encoding: str = "utf-8", needs_target: bool = True, values: Iterable[str] = ()
    ) -> Table:
        """A later file, with its columns called as they are here. `values`, such as classes, are no names."""
        from cellwright.data import roles

        expected = self.named("target", "text", "series", "time", "known", "input")
        table = Table.open(
            source,
            encoding,
            expect=expected,
            usual=roles.USUAL_NAMES * (self.kind != "series"),
            values=values,
            otherwise=False if not self.has_header else None if self.kind == "texts" else True,
            sheet=self.sheet,
        )
        table.rename(roles.matched(self, table, needs_target, values))
        return table

    def numbers(self, table: Table, cells: pd.Series) -> np.ndarray:
        """A column with NaN in its gaps. One such as 1,234 takes the decimal mark that the others show."""

        def fault(place: int, message: str) -> Exception:
            return table.fault(
                cells.index[place], f"{cells.iloc[place][:40]!r} in column {cells.name!r} {message}"
            )

        codes = [code for code in self.missing if code.lower() not in ("none", "blank")]
        readings, unread = numbers.readings(cells.mask(cells.isin(codes), "") if codes else cells)
        values = next(iter(readings.values()), np.empty(0))
        if len(readings) > 1:
            if not (mark := self._decimal_mark(table, cells)):
                place = int(np.argmax(np.abs(readings["."] - readings[","]) > 0))
                either = f"{readings['.'][place]:g} or {readings[','][place]:g}"
                raise fault(place, f"may be {either}; train with --decimal point or --decimal comma")
            values = readings[mark]
        if meant := [numbers.number(code) or numbers.number(code, ",") or np.nan for code in codes]:
            values = np.where(np.isin(values, meant), np.nan, values)
        for place in [*unread, *np.flatnonzero(np.abs(values) >= _HUGE)[:1]]:
            cure = "mend or empty the cell, or see --missing, --categorical and --ignore"
            raise fault(place, f"is not a number like the others; {cure}")
        if "none" not in map(str.lower, self.missing) and (code := _stray_code(values)) is not None:
            cure = f"train with --missing {code:g}, or with --missing none if it is a true value"
            raise fault(int(np.argmax(values == code)), f"looks like a code for a missing value; {cure}")
        return values

    def _decimal_mark(self, table: Table, cells: pd.Series) -> str | None:
        has_points = cells.str.contains(".", regex=False).any()
        if has_points and table.is_typed:
            return "."
        if "decimal" in self.given:
            return self.decimal
        columns = [c.name for c in self.columns if c.type == "number" and c.name in table.sample]
        # Where commas or spaces part the cells, a point does not group thousands.
        usual = "." if has_points and table.text and table.text.separator in ", " else None
        return numbers.shown_mark(table.sample[name] for name in columns) or self.decimal or usual


def _stray_code(values: np.ndarray) -> float | None:
    """The least or greatest value, if loggers write such for gaps and it lies far from the rest."""
    for code in np.fmin.reduce(values, initial=np.inf), np.fmax.reduce(values, initial=-np.inf):
        is_usual = _USUAL_CODE.fullmatch(f"{code:g}")
        if is_usual or (code <= -9 and np.count_nonzero(values == code) > 2):
            rest = values[(values != code) & ~np.isnan(values)]
            if len(pd.unique(rest)) >= (3 if code < 0 else 10):
                is_far = np.abs(rest - code).min() > (1 if code < 0 else 3) * np.ptp(rest)
                if code < 0 <= rest.min() or (is_usual and is_far):
                    return float(code)
    return None
