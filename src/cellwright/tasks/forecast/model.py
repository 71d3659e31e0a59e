"""A trained forecaster."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from cellwright import plots
from cellwright.data import date_parts
from cellwright.data.schema import Schema
from cellwright.errors import InputError
from cellwright.interface import ExportOptions, Interface
from cellwright.tasks.forecast import (
    format1,
    picture,
    prediction,
    preparation,
    reading,
    seasons,
    trained_times,
)
from cellwright.tasks.forecast.features import Features, Preprocessing
from cellwright.tasks.forecast.interface import ForecastInterface
from cellwright.tasks.forecast.network import Network
from cellwright.tasks.forecast.reading import Data, remark, remark_on
from cellwright.tasks.forecast.scoring import Errors
from cellwright.tasks.forecast.windows import Windows, target_ends
from cellwright.tasks.model import Earlier, Files, Model, PathLike, Prepared
from cellwright.tasks.settings.forecast import Settings


class Forecaster(Model):
    """Forecasts `horizon` steps of each series from its last `window` steps."""

    task, settings_type = "forecast", Settings
    architecture = (*Model.architecture, "window", "horizon", "season", "known")
    network: Network | format1.Network

    def __init__(self, settings: Settings, schema: Any) -> None:
        self.settings, self.table = settings, Schema.from_json(schema["table"])
        self.features = features = Features.from_json(schema["features"])
        self.window, self.horizon = features.window, features.horizon
        self._context, self._trained = schema["context"], schema["trained"]
        self.is_format_1 = "format_1" in schema
        if self.is_format_1:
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
        panel = reading.read(self, file, history, encoding)[1]
        windows = Windows.of(panel, self.table.target, self.preprocessing)
        starts, is_own = windows.starts, panel.rows >= 0
        steps = np.arange(len(is_own))
        firsts = np.minimum.reduceat(np.where(is_own, steps, len(steps)), starts).clip(max=windows.ends)
        ends = np.maximum.reduceat(np.where(is_own, steps + 1, 0), starts)
        if not self.is_format_1:  # rows that wait to be forecast have nothing to score
            ends = np.minimum(ends, target_ends(panel, self.table.target))
        ends = ends.clip(min=firsts)
        is_continued = (starts < firsts) & (firsts < ends)
        scales = windows.until(np.where(is_continued, firsts, ends)).scales_over(self.season)
        windows = windows.until(ends)
        context = np.minimum(self._context, ends - starts - self.horizon)
        firsts = np.where(
            is_continued, firsts, np.where(context > 0, np.maximum(firsts, starts + context), ends)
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
            names = self.time_name, self.table.target
            plots.save(picture.draw(self.network, windows, origins, panel, errors, self.season, names), plot)
        if errors.marked:
            share = f"{errors.marked:,} of the {errors.count:,} scored values"
            remark(panel, f"{share} are at times that the model was trained on, so the scores flatter it")
        is_scored = errors.series_counts > 0
        is_cramped = is_scored & ~is_continued & (context < self._context)
        remark_on(panel, is_cramped, "few steps to start from; give the earlier rows with --history")
        remark_on(panel, reading.has_rows(panel) & ~is_scored, "too few values to be scored; see --history")
        counts = {"season": self.season, "series": int(is_scored.sum())}
        counts |= {"windows": len(origins), "values": errors.count}
        if self._trained:
            counts["trained_on_values"] = errors.marked
        return errors.scores(scales, len(self.settings.levels) > 1) | counts

    def predict(
        self, data: Data, *, history: Data | None = None, encoding: str = "utf-8", keep: Sequence[str] = ()
    ) -> pd.Series | pd.DataFrame:
        """The steps that follow each series' last value of the target, as a row each.

        `history` holds the rows that the data continues. The result for one series, without quantiles or
        columns to `keep`, is a Series indexed by the times.
        """
        labels, numbers, _ = prediction.predict(self, data, history, encoding, keep)
        if labels.shape[1] == numbers.shape[1] == 1:
            return numbers.iloc[:, 0].set_axis(pd.Index(labels.iloc[:, 0]))
        return pd.concat([labels, numbers], axis=1)

    def predict_file(
        self,
        file: PathLike,
        *,
        history: PathLike | None = None,
        encoding: str = "utf-8",
        keep: Sequence[str] = (),
    ) -> Iterator[str]:
        return prediction.predict(self, file, history, encoding, keep).lines()

    @property
    def time_name(self) -> str:
        """A table calls a column without a name by its number."""
        if not (names := self.table.named("time")):
            return "step"
        return "time" if names[0].isdigit() or date_parts.begin_with_year(names) else names[0]
