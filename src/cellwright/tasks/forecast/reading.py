"""The files that a trained forecaster is given, and remarks on their series."""

import os
from collections.abc import Sequence
from fnmatch import fnmatch
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
import pandas as pd

from cellwright.data import numbers
from cellwright.data.panel import Panel
from cellwright.data.schema import Column
from cellwright.data.table import Table, listed
from cellwright.errors import InputError
from cellwright.tasks.model import PathLike
from cellwright.training.display import note

if TYPE_CHECKING:
    from cellwright.tasks.forecast.model import Forecaster

# A file, a DataFrame, or the target's values alone.
Data: TypeAlias = PathLike | pd.DataFrame | pd.Series | np.ndarray | Sequence[float]


def read(
    model: "Forecaster", data: Data, history: Data | None, encoding: str, needs_target: bool = True
) -> tuple[Table, Panel]:
    """The steps of `history` come into the panel too, but only those of `data` have rows."""
    if not isinstance(data, str | os.PathLike | pd.DataFrame):
        data = pd.Series(data).to_frame(model.table.target)
    schema, targets = model.table, model.table.named("target")
    if len(targets) > 1 and not needs_target:
        raise InputError("--history: the series have a column each; put the earlier rows in the same file")
    table = schema.open(data, encoding, needs_target=False)
    new = _new_series(model, table) if len(targets) > 1 else []
    if needs_target and not new and set(targets).isdisjoint(table.names):
        table.column(targets[0], "give the training file's columns, or predict with --history")
    others = [column for column in schema.columns if column.name not in new]
    schema = schema._replace(columns=others + [Column(name, "number", "target") for name in new])
    panel = Panel.read(table, schema)  # where a target's column is absent, it has no values
    if history is not None:
        panel, is_own = Panel.joined(read(model, history, None, encoding)[1], panel)
        panel = panel._replace(rows=np.where(is_own, panel.rows, -1))
    return table, panel


def _new_series(model: "Forecaster", table: Table) -> list[str]:
    """The columns of numbers that fit a pattern of --target, and had no values or other role in training."""
    patterns = [name.lower() for name in model.settings.target or [] if "*" in name]
    taken = [column.name for column in model.table.columns if column.type != "empty"]
    free = set(table.names) - set(map(table.find, [*taken, *(model.settings.ignore or [])]))
    names = [n for n in table.names if n in free and any(fnmatch(n.lower(), each) for each in patterns)]

    def is_series(cells: pd.Series) -> bool:
        readings, unread = numbers.readings(cells)
        values = next(iter(readings.values()), np.empty(0))
        is_row_number = len(values) > 2 and (np.diff(values) == 1).all()
        return not (unread or np.isnan(values).all() or is_row_number)

    return [name for name in names if is_series(table.read([name])[name])]


def has_rows(panel: Panel) -> np.ndarray:
    """For each series: False if it is in the history alone."""
    return np.maximum.reduceat(panel.rows, panel.starts[:-1]) >= 0


def remark(panel: Panel, text: str) -> None:
    note(f"{panel.source}: {text}", quiet=False)


def remark_on(panel: Panel, series: np.ndarray, what: str) -> None:
    if series.any():
        names = [", ".join(row) for row in panel.keys[series].to_numpy(object).tolist()]
        which = f"series {listed(names)} {'have' if names[1:] else 'has'}" if panel.keys.shape[1] else "has"
        remark(panel, f"{which} {what}")
