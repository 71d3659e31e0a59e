"""A trained forecaster."""

import os
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import compute

from cellwright import plots
from cellwright.data import date_parts
from cellwright.data.panel import Panel
from cellwright.data.schema import Schema
from cellwright.data.table import Table, csv_line, csv_rows, listed
from cellwright.errors import InputError
from cellwright.interface import ExportOptions, Interface
from cellwright.tasks.forecast import format1, picture, preparation, seasons, trained_times
from cellwright.tasks.forecast.features import Features, Preprocessing
from cellwright.tasks.forecast.interface import ForecastInterface
from cellwright.tasks.forecast.network import Network
from cellwright.tasks.forecast.scoring import Errors, forecasts
from cellwright.tasks.forecast.windows import Windows, ranges, target_ends
from cellwright.tasks.model import Earlier, Files, Model, PathLike, Prepared
from cellwright.tasks.settings.forecast import Settings
from cellwright.training.display import note

# A file, a DataFrame, or the target's values alone.
Data: TypeAlias = PathLike | pd.DataFrame | pd.Series | np.ndarray | Sequence[float]

_DIGITS = 4  # of the usual error: a fixed number of digits would round a large level's changes away


class Forecaster(Model):
    """Forecasts `horizon` steps of each series from its last `window` steps."""

    task, settings_type = "forecast", Settings
    architecture = (*Model.architecture, "window", "horizon", "season", "known")
    network: Network | format1.Network

    def __init__(self, settings: Settings, schema: Any) -> None:
        self.settings, self.table = settings, Schema.from_json(schema["table"])
        self.features = features = Features.from_json(schema["features"])
        self.window, self.horizon = features.window, features.horizon
        self._context, self._trained, self._is_old = (
            schema["context"],
            schema["trained"],
            "format_1" in schema,
        )
        if self._is_old:
            self.preprocessing: Preprocessing = format1.Preprocessing(features)
            self.network = format1.Network(settings, features, **schema["format_1"])
            self.least_steps, self.season = self.window, [*seasons.of_calendar(features.step), 1][0]
        else:
            self.preprocessing, self.network = Preprocessing(features), Network(settings, features)
            self.least_steps, self.season = 1, features.season

    @classmethod
    def prepare(
        cls, files: Files, settings: Settings, given: set[str], earlier: Earlier | None = None
    ) -> Prepared:
        return preparation.prepare(files, settings, given, earlier)

    @classmethod
    def migrated(cls, version: int, settings: dict[str, Any], schema: Any) -> tuple[dict[str, Any], Any]:
        return format1.migrated(settings, schema)

    def interface(self, options: ExportOptions) -> Interface:
        return ForecastInterface(self, options)

    def evaluate(
        self,
        file: Data,
        *,
        history: Data | None = None,
        encoding: str = "utf-8",
        plot: PathLike | None = None,
    ) -> dict[str, Any]:
        """Score a forecast from every step of a file or DataFrame, beside repeat-last and seasonal naive.

        `history` holds the rows that the file continues; without it, the first steps are only read. `plot`
        names a picture of the forecasts beside the truth.
        """
        if plot is not None:
            plots.check_path(plot)
        panel = self._read(file, encoding)[1]
        is_scored = np.ones(len(panel.rows), bool)
        if history is not None:
            panel, is_scored = Panel.joined(self._read(history, encoding)[1], panel)
        windows = Windows.of(panel, self.table.target, self.preprocessing)
        starts, steps = windows.starts, np.arange(len(is_scored))
        firsts = np.minimum.reduceat(np.where(is_scored, steps, len(steps)), starts).clip(max=windows.ends)
        ends = np.maximum.reduceat(np.where(is_scored, steps + 1, 0), starts).clip(min=firsts)
        is_continued = (starts < firsts) & (firsts < ends)
        scales = windows.until(np.where(is_continued, firsts, ends)).scales_over(self.season)
        windows = windows.until(ends)
        unread = np.minimum(self._context, ends - starts - self.horizon)
        firsts = np.where(
            is_continued, firsts, np.where(unread > 0, np.maximum(firsts, starts + unread), ends)
        )
        firsts = np.maximum(firsts, starts + self.least_steps)
        origins = windows.origins(firsts, (ends - firsts).clip(1, self.horizon))
        if not len(origins):
            raise InputError(
                f"{panel.source}: has no series with values of {self.table.target!r} both to start from and "
                f"for {self.horizon:,} steps to forecast; give the earlier rows with --history, or more rows"
            )

        trained = trained_times.is_trained(panel, self.table, self._trained)
        errors = Errors(self.network, windows, origins, self.season, trained)
        if plot is not None:
            names = self._time_name, self.table.target
            plots.save(picture.draw(self.network, windows, origins, panel, errors, self.season, names), plot)
        if errors.marked:
            share = f"{errors.marked:,} of the {errors.count:,} scored values"
            _remark(panel, f"{share} are at times that the model was trained on, so the scores flatter it")
        is_cramped = ~is_continued & (starts < ends) & (unread < self._context) & (firsts < ends)
        _remark_on(panel, is_cramped, "few steps to start from; give the earlier rows with --history")
        is_given = np.add.reduceat(is_scored, starts) > 0
        _remark_on(
            panel, is_given & (errors.series_counts == 0), "too few values to be scored; see --history"
        )
        counts = {"season": self.season, "series": int(np.count_nonzero(errors.series_counts))}
        counts |= {"windows": len(origins), "values": errors.count}
        if self._trained:
            counts["trained_on_values"] = errors.marked
        return errors.scores(scales, len(self.settings.levels) > 1) | counts

    def predict(
        self, data: Data, *, encoding: str = "utf-8", keep: Sequence[str] = ()
    ) -> pd.Series | pd.DataFrame:
        """The steps that follow each series' last value of the target, as a row each.

        The result for one series, without quantiles or columns to `keep`, is a Series indexed by the times.
        """
        labels, numbers, _ = self._predict(data, encoding, keep)
        if labels.shape[1] == numbers.shape[1] == 1:
            return numbers.iloc[:, 0].set_axis(pd.Index(labels.iloc[:, 0]))
        return pd.concat([labels, numbers], axis=1)

    def predict_file(
        self, file: PathLike, *, encoding: str = "utf-8", keep: Sequence[str] = ()
    ) -> Iterator[str]:
        labels, numbers, units = self._predict(file, encoding, keep)
        values, digits = numbers.to_numpy(copy=True), _DIGITS - np.log10(units).astype(int)
        for count in np.unique(digits):
            values[digits == count] = values[digits == count].round(min(count, 300)) + 0.0
        columns = (pa.array(column).cast(pa.string()) for column in values.T)
        texts = compute.binary_join_element_wise(*columns, ",").to_numpy(zero_copy_only=False)
        rows = map(",".join, zip(csv_rows(labels.astype(str).mask(labels.isna(), "")), texts, strict=True))
        return iter([csv_line([*labels, *numbers]), *rows])

    def _predict(
        self, data: Any, encoding: str, keep: Sequence[str]
    ) -> tuple[pd.DataFrame, pd.DataFrame, np.ndarray]:
        """What says which row is which; the forecasts; and the size of each row's usual error."""
        table, panel = self._read(data, encoding)
        kept = [table.column(name, "name one of them with --keep") for name in np.atleast_1d(keep).tolist()]
        given, counts = self._steps_to_forecast(panel)
        panel = panel.extended((given + counts - np.diff(panel.starts)).clip(0))
        origins = panel.starts[:-1] + given
        series, steps = ranges(origins, origins + counts)
        is_wanted = self._have_known_values(table, panel, steps)
        windows = Windows.of(panel, self.table.target, self.preprocessing)
        _, values, units = map(
            np.concatenate, zip(*forecasts(self.network, windows, origins[counts > 0]), strict=True)
        )
        series, steps = series[is_wanted], steps[is_wanted]
        places = (np.cumsum(counts > 0) - 1)[series]
        names = [self.table.target, *(f"q{level:g}" for level in self.settings.levels)]
        numbers = pd.DataFrame(values[places, steps - origins[series]], columns=names)

        def cells(name: str) -> pd.Series:
            """A DataFrame's values keep their type."""
            if isinstance(data, pd.DataFrame) and data.columns.is_unique and name in data:
                return data[name].reset_index(drop=True)
            return table.read([name])[name].reset_index(drop=True)

        first_rows = panel.rows[panel.starts[:-1]].clip(0)
        labels = {
            name: cells(name).take(first_rows[series]).array
            if name in self.table.named("series")
            else keys.array[series]
            for name, keys in panel.keys.items()
        } | {self._time_name: panel.labels(steps)}
        kept = [name for name in kept if name not in (*labels, *names)]
        copies = {name: _copied(cells(name), panel, series, steps) for name in kept}
        return pd.DataFrame(copies | labels), numbers, units[places, 0] * self.network.usual_error

    def _steps_to_forecast(self, panel: Panel) -> tuple[np.ndarray, np.ndarray]:
        """For each series: how many steps come before them, and how many there are."""
        target, lengths = self.table.target, np.diff(panel.starts)
        given = target_ends(panel, target) - panel.starts[:-1]
        if not given.any():
            raise InputError(f"{panel.source}: column {target!r} is empty; give the earlier values too")
        if self._is_old:  # which forecasts after the last row, from a whole window
            if lengths[0] < self.window or given[0] <= lengths[0] - self.window:
                raise InputError(
                    f"{panel.source}: its last {self.window:,} steps are needed, with some {target!r} "
                    "among them; begin it earlier, or end it at a row that has one"
                )
            given = lengths
        waiting = lengths - given
        counts = np.where(
            given > 0, waiting.clip(max=self.horizon) if self.features.known else self.horizon, 0
        )
        if not counts.any():
            raise InputError(
                f"{panel.source}: the model needs {listed(self.features.known)} for the steps to forecast; "
                f"end the file with a row for each of them, with {target!r} left empty"
            )
        _remark_on(panel, given == 0, f"no value of {target!r} to start from, and so no forecast")
        _remark_on(panel, (given > 0) & (counts == 0), "no rows with known columns to forecast")
        beyond = f"more rows to forecast than the horizon of {self.horizon:,}; the later ones are left out"
        _remark_on(panel, (given > 0) & (waiting > self.horizon), beyond)
        return given, counts

    def _have_known_values(self, table: Table, panel: Panel, steps: np.ndarray) -> np.ndarray:
        """A step without a row has none. An empty cell is a fault, unless training had such gaps too."""
        has_row = panel.rows[steps] >= 0
        for name in self.features.known:
            if name in self.features.numeric and not self.features.numeric[name].has_gaps:
                for step in steps[has_row & np.isnan(panel.values[name][steps])][:1]:
                    line = table.read([name]).index[panel.rows[step]]
                    raise table.fault(
                        line, f"is to be forecast, but its known column {name!r} is empty; fill it in"
                    )
        return has_row | (not self.features.known)

    def _read(self, data: Data, encoding: str) -> tuple[Table, Panel]:
        if not isinstance(data, str | os.PathLike | pd.DataFrame):
            data = pd.Series(data).to_frame(self.table.target)
        table = self.table.open(data, encoding)
        return table, Panel.read(table, self.table)

    @property
    def _time_name(self) -> str:
        """A table calls a column without a name by its number."""
        if not (names := self.table.named("time")):
            return "step"
        return "time" if names[0].isdigit() or date_parts.begin_with_year(names) else names[0]


def _copied(cells: pd.Series, panel: Panel, series: np.ndarray, steps: np.ndarray) -> Any:
    """A step without a row takes its series' value if that has only one, and is otherwise left empty."""
    has_row = panel.rows >= 0
    by_series = pd.Series(pd.factorize(cells.mask(cells == ""))[0][panel.rows[has_row]]).replace(-1, np.nan)
    by_series = by_series.groupby(panel.series[has_row])
    is_fixed = (by_series.nunique() == 1).reindex(range(len(panel.keys)), fill_value=False).to_numpy()
    filled = np.where(has_row & (cells.notna() & (cells != "")).to_numpy(bool)[panel.rows], panel.rows, -1)
    usual = np.where(is_fixed, np.maximum.reduceat(filled, panel.starts[:-1]), -1)
    return cells.array.take(np.where(has_row[steps], panel.rows[steps], usual[series]), allow_fill=True)


def _remark(panel: Panel, text: str) -> None:
    note(f"{panel.source}: {text}", quiet=False)


def _remark_on(panel: Panel, series: np.ndarray, what: str) -> None:
    if series.any():
        names = [", ".join(row) for row in panel.keys[series].to_numpy(object).tolist()]
        which = f"series {listed(names)} {'have' if names[1:] else 'has'}" if panel.keys.shape[1] else "has"
        _remark(panel, f"{which} {what}")
