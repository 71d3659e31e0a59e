"""Which steps of a table are forecast, and the rows that report them."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import compute

from cellwright.data.panel import Panel
from cellwright.data.table import Table, csv_line, csv_rows, listed
from cellwright.errors import InputError
from cellwright.tasks.forecast.features import Features
from cellwright.tasks.forecast.reading import Data, has_rows, read, remark, remark_on
from cellwright.tasks.forecast.scoring import forecasts
from cellwright.tasks.forecast.windows import Windows, ranges, target_ends

if TYPE_CHECKING:
    from cellwright.tasks.forecast.model import Forecaster

_DIGITS = 4  # of the usual error: a fixed number of digits would round a large level's changes away


class Prediction(NamedTuple):
    labels: pd.DataFrame  # what says which row is which
    numbers: pd.DataFrame  # the forecast and its quantiles
    units: np.ndarray  # the size of each row's usual error

    def lines(self) -> Iterator[str]:
        """As CSV."""
        labels, numbers, units = self
        values, digits = numbers.to_numpy(copy=True), _DIGITS - np.log10(units).astype(int)
        for count in np.unique(digits):
            values[digits == count] = values[digits == count].round(min(count, 300)) + 0.0
        columns = (pa.array(column).cast(pa.string()) for column in values.T)
        texts = compute.binary_join_element_wise(*columns, ",").to_numpy(zero_copy_only=False)
        rows = map(",".join, zip(csv_rows(labels.astype(str).mask(labels.isna(), "")), texts, strict=True))
        return iter([csv_line([*labels, *numbers]), *rows])


def predict(
    model: "Forecaster", data: Data, history: Data | None, encoding: str, keep: Sequence[str]
) -> Prediction:
    table, panel = read(model, data, history, encoding, needs_target=history is None)
    kept = [table.column(name, "name one of them with --keep") for name in np.atleast_1d(keep).tolist()]
    given, counts = _steps_to_forecast(model, panel)
    panel = panel.extended((given + counts - np.diff(panel.starts)).clip(0))
    origins = panel.starts[:-1] + given
    series, steps = ranges(origins, origins + counts)
    if model.features.known:  # a step without a row has no known values
        series, steps = (each[panel.rows[steps] >= 0] for each in (series, steps))
        if not len(steps):
            raise InputError(
                f"{panel.source}: has no row within {model.horizon:,} steps of a series' last "
                f"{model.table.target!r}; give the values up to its rows"
            )
        _check_known(model.features, table, panel, steps)
    windows = Windows.of(panel, model.table.target, model.preprocessing)
    _, values, units = map(
        np.concatenate, zip(*forecasts(model.network, windows, origins[counts > 0]), strict=True)
    )
    places = (np.cumsum(counts > 0) - 1)[series]
    names = [model.table.target, *(f"q{level:g}" for level in model.settings.levels)]
    numbers = pd.DataFrame(values[places, steps - origins[series]], columns=names)

    def cells(name: str) -> pd.Series:
        """A DataFrame's values keep their type."""
        if isinstance(data, pd.DataFrame) and data.columns.is_unique and name in data:
            return data[name].reset_index(drop=True)
        return table.read([name])[name].reset_index(drop=True)

    last_rows = np.maximum.reduceat(panel.rows, panel.starts[:-1])
    labels = {
        name: cells(name).take(last_rows[series]).array
        if name in model.table.named("series")
        else keys.array[series]
        for name, keys in panel.keys.items()
    } | {model.time_name: panel.labels(steps)}
    kept = [name for name in kept if name not in (*labels, *names)]
    copies = {name: _copied(cells(name), panel, series, steps) for name in kept}
    return Prediction(pd.DataFrame(copies | labels), numbers, units[places, 0] * model.network.usual_error)


def _steps_to_forecast(model: "Forecaster", panel: Panel) -> tuple[np.ndarray, np.ndarray]:
    """For each series: how many steps come before them, and how many there are."""
    target, lengths = model.table.target, np.diff(panel.starts)
    given = target_ends(panel, target) - panel.starts[:-1]
    is_asked = has_rows(panel)
    is_ready = is_asked & (given > 0)
    if not is_ready.any():
        raise InputError(
            f"{panel.source}: column {target!r} is empty; give its series' earlier rows too, or --history"
        )
    if model.is_format_1:  # which forecasts after the last row, from a whole window
        if lengths[0] < model.window or given[0] <= lengths[0] - model.window:
            raise InputError(
                f"{panel.source}: its last {model.window:,} steps are needed, with some {target!r} "
                "among them; begin it earlier, or end it at a row that has one"
            )
        given = lengths
    waiting = lengths - given
    counts = np.where(is_ready, waiting.clip(max=model.horizon) if model.features.known else model.horizon, 0)
    if not counts.any():
        raise InputError(
            f"{panel.source}: the model needs {listed(model.features.known)} for the steps to forecast; "
            f"end the file with a row for each of them, with {target!r} left empty"
        )
    remark_on(panel, is_asked & ~is_ready, f"no value of {target!r} to start from, and so no forecast")
    remark_on(panel, is_ready & (counts == 0), "no rows with known columns to forecast")
    beyond = f"more rows to forecast than the horizon of {model.horizon:,}; the later ones are left out"
    remark_on(panel, is_ready & (waiting > model.horizon), beyond)
    return given, counts


def _check_known(features: Features, table: Table, panel: Panel, steps: np.ndarray) -> None:
    """An empty cell at one of these steps is a fault, unless training had such cells too."""
    for name in features.known:
        values = panel.values[name][steps]
        if name not in features.may_be_empty:
            for step in steps[pd.isna(values)][:1]:
                line = table.read([name]).index[panel.rows[step]]
                raise table.fault(
                    line, f"is to be forecast, but its known column {name!r} is empty; fill it in"
                )
        learnt = features.categories.get(name)
        if learnt and (new := [value for value in values.dropna().unique() if value not in learnt]):
            remark(panel, f"the model has not learnt the effect of {listed(new)} in column {name!r}")


def _copied(cells: pd.Series, panel: Panel, series: np.ndarray, steps: np.ndarray) -> Any:
    """A step without a row takes its series' value if that has only one, and is otherwise left empty."""
    has_row = panel.rows >= 0
    by_series = pd.Series(pd.factorize(cells.mask(cells == ""))[0][panel.rows[has_row]]).replace(-1, np.nan)
    by_series = by_series.groupby(panel.series[has_row])
    is_fixed = (by_series.nunique() == 1).reindex(range(len(panel.keys)), fill_value=False).to_numpy()
    filled = np.where(has_row & (cells.notna() & (cells != "")).to_numpy(bool)[panel.rows], panel.rows, -1)
    usual = np.where(is_fixed, np.maximum.reduceat(filled, panel.starts[:-1]), -1)
    return cells.array.take(np.where(has_row[steps], panel.rows[steps], usual[series]), allow_fill=True)
