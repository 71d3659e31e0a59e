"""A trained forecaster."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from cellwright import plots
from cellwright.data.old_table import csv_line, find_column
from cellwright.data.steps import Step
from cellwright.data.table_columns import Columns
from cellwright.errors import InputError
from cellwright.interface import ExportOptions, Interface
from cellwright.tasks.forecast import picture, preparation
from cellwright.tasks.forecast.features import Features
from cellwright.tasks.forecast.interface import ForecastInterface
from cellwright.tasks.forecast.linear import Fit
from cellwright.tasks.forecast.network import Network
from cellwright.tasks.forecast.scoring import Errors
from cellwright.tasks.forecast.series import ColumnRoles, Series
from cellwright.tasks.forecast.windows import Windows
from cellwright.tasks.model import Earlier, Files, Model, PathLike, Prepared
from cellwright.tasks.settings.forecast import Settings

# A file, a DataFrame, or the target's values alone.
Data: TypeAlias = PathLike | pd.DataFrame | pd.Series | np.ndarray | Sequence[float]


class Forecaster(Model):
    """Forecasts `horizon` steps of one column from the last `window` steps of all columns."""

    task, settings_type = "forecast", Settings
    network: Network

    def __init__(self, settings: Settings, schema: Any) -> None:
        assert settings.window and settings.horizon
        self.settings, self.window, self.horizon = settings, settings.window, settings.horizon
        self.layout = ColumnRoles(**schema["layout"] | {"step": Step(*schema["layout"]["step"])})
        self.features = Features.from_json(schema["features"])
        self.network = Network(settings, self.features, Fit(**schema["fit"]))

    @classmethod
    def prepare(
        cls, files: Files, settings: Settings, given: set[str], earlier: Earlier | None = None
    ) -> Prepared:
        return preparation.prepare(files, settings)

    def interface(self, options: ExportOptions) -> Interface:
        return ForecastInterface(self, options)

    def evaluate(
        self, file: Data, *, encoding: str = "utf-8", plot: PathLike | None = None
    ) -> dict[str, Any]:
        """Score every window of a file or DataFrame, in the target's own units.

        Returns `mae`, `rmse`, the same for repeating the last value, and how many `windows` and `values`
        were scored. `plot` names a picture of the forecasts beside the truth.
        """
        if plot is not None:
            plots.check_path(plot)
        series, _ = self._read(file, encoding, self.window + self.horizon)
        windows = self._windows(series)
        origins = windows.origins()
        if not len(origins):
            raise InputError(
                f"{series.source}: no window has a value of {self.layout.target!r} both to start from and to "
                "forecast; give more rows with values"
            )
        errors = Errors.measure(self.network, windows, origins, [float(self.network.trust)])
        if plot is not None:
            plots.save(picture.draw(self.network, windows, series.timeline, self.layout, errors), plot)
        return errors.scores() | {"windows": len(origins), "values": int(errors.counts.sum())}

    def predict(self, data: Data, *, encoding: str = "utf-8") -> pd.Series:
        """The steps that follow the last row of a file or DataFrame, indexed by their times."""
        series, zone = self._read(data, encoding, self.window, last=self.window)
        if np.isnan(series.target[-self.window :]).all():
            raise InputError(
                f"{series.source}: its last {self.window} steps have no {self.layout.target!r}; "
                "end it at a row that has one"
            )
        windows = self._windows(series, _last_known(series.target[: -self.window]))
        (values,) = self.network.forecast(windows, np.array([len(windows.target)]))
        times = series.timeline.future(self.horizon, zone).rename(self.layout.time_name)
        return pd.Series(values, times, name=self.layout.target)

    def predict_file(self, file: PathLike, *, encoding: str = "utf-8") -> Iterator[str]:
        forecast = self.predict(file, encoding=encoding)
        # Four digits of the usual error: a fixed number of digits would round a large level's changes away.
        error = self.features.target.deviation * self.network.fit.error
        values = forecast.to_numpy().round(4 - int(np.log10(error))).tolist()
        rows = zip(forecast.index.astype(str), values, strict=True)
        return map(csv_line, [(forecast.index.name, forecast.name), *rows])

    def _read(self, data: Data, encoding: str, least: int, last: int = 0) -> tuple[Series, object]:
        """The series, and its time zone if that is known."""
        zone: object = self.settings.time_zone
        layout = self.layout
        if isinstance(data, str | os.PathLike):
            columns = Columns.read(Path(data), encoding, [layout.target])
        else:
            frame, time, own_zone = self._as_frame(data)
            columns, layout, zone = Columns.of_frame(frame), layout._replace(time=time), zone or own_zone
        series = Series.read(columns, layout, self.settings, zone, last)
        if len(series.target) < least:
            raise InputError(
                f"{series.source}: has {len(series.target):,} steps, but this needs {least:,}, as the model "
                f"looks back {self.window:,}; begin it earlier"
            )
        return series, zone

    def _as_frame(self, data: Any) -> tuple[pd.DataFrame, list[str], object]:
        """With its time columns and their zone. An index of times stands in for those that it lacks."""
        frame = data if isinstance(data, pd.DataFrame) else pd.Series(data).to_frame(self.layout.target)
        if not (time := self.layout.time):
            return frame, time, None
        names = list(map(str, frame.columns))
        first, *others = (find_column(names, [name], "the DataFrame") for name in time)
        if first is not None:
            return frame, time, getattr(frame.dtypes.iloc[first], "tz", None)
        if isinstance(frame.index, pd.RangeIndex) and frame.index.name is None:
            return frame, time, None  # for the message about the missing column
        index = frame.index.to_timestamp() if isinstance(frame.index, pd.PeriodIndex) else frame.index
        time = time[:1] if None in others else time
        return frame.assign(**{time[0]: index}), time, getattr(index, "tz", None)

    def _windows(self, series: Series, first: int = 0) -> Windows:
        encoded = self.features.encode(series, first)
        return Windows(encoded, series.target[first:], self.features, self.window, self.horizon)


def _last_known(values: np.ndarray) -> int:
    """Or 0. A gap at a window's start is bridged from there."""
    return int(np.flatnonzero(~np.isnan(values)).max(initial=0))
