"""A trained model of a table of series."""

import itertools
import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cellwright import plots
from cellwright.data.panel import Panel
from cellwright.data.table import Source, Table, csv_header, csv_rows
from cellwright.errors import InputError
from cellwright.interface import ExportOptions, Interface
from cellwright.tasks.model import Model
from cellwright.tasks.pooled.coding import MOST_STEPS
from cellwright.tasks.pooled.network import Network as PooledNetwork
from cellwright.tasks.pooled.sequences import Recordings
from cellwright.tasks.settings.supervised import Settings
from cellwright.tasks.stepwise.features import Channels, Features, Preprocessing
from cellwright.tasks.stepwise.interface import SeriesInterface
from cellwright.tasks.stepwise.network import Network, blended
from cellwright.tasks.stepwise.reading import Stored, read_panel, series_targets
from cellwright.tasks.targets import Number
from cellwright.training.display import note

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LINES_AT_ONCE = 1 << 16
_MOST_DRAWN, _FEWEST_DRAWN_STEPS = 4, 20


class _Answers(NamedTuple):
    """For each row of a file, or for each of its series."""

    table: Table
    panel: Panel  # with the history
    steps: np.ndarray  # of the panel, in the order of the file; for a series, its first row there
    outputs: Tensor
    linear: Tensor | None = None  # the outputs of a linear model on each row


class SeriesModel(Model):
    """Answers at each step, or once a series. Rows in a `history` are read first, and are not answered."""

    network: Any

    def __init__(self, settings: Settings, schema: Any) -> None:
        self.settings, self.stored = settings, Stored.from_json(schema)
        self.schema, target, features, coding, scaling = self.stored
        if coding:
            self.network = PooledNetwork(settings, coding, target)
        else:
            assert scaling
            self._preprocessing = Preprocessing(features, scaling)
            self.network = Network(settings, self._preprocessing.width, features.measured, target)

    def interface(self, options: ExportOptions) -> Interface:
        return SeriesInterface(self.network, self.stored, options)

    def inherit(self, earlier: Self) -> None:
        self.network.inherit(earlier.network)

    def predict(self, table: Source, *, history: Source | None = None) -> pd.DataFrame:
        """One column, with the table's index; or with a row for each series, indexed by their names."""
        (outputs, index), target = self._indexed_outputs(table, history), self.network.target
        return pd.DataFrame({target.columns()[0]: target.answers(outputs)}, index)

    def predict_file(
        self,
        file: Source,
        *,
        encoding: str = "utf-8",
        keep: Sequence[str] = (),
        history: Source | None = None,
    ) -> Iterator[str]:
        """CSV, which begins with the series and time columns and those to `keep`."""
        table, panel, steps, outputs, _ = self._answers(file, history, encoding)
        kept = table.chosen("keep", np.atleast_1d(keep).tolist())
        own = self.schema.named("series", *["time"] * (self.settings.per == "step"))
        cells = table.read([name for name in own if name in table.names] + kept)
        if self.settings.per == "series":  # a kept column may be filled in on one row only
            owners = np.empty(len(cells), np.int64)
            owners[panel.rows[panel.rows >= 0]] = panel.series[panel.rows >= 0]
            cells = cells.mask(cells.isin([""])).groupby(owners).last().loc[panel.series[steps]].fillna("")
        target = self.network.target

        def lines(start: int) -> Iterator[str]:
            answers = target.lines(outputs[start : start + _LINES_AT_ONCE])
            if cells.columns.empty:
                return answers
            return map(
                ",".join, zip(csv_rows(cells.iloc[start : start + _LINES_AT_ONCE]), answers, strict=True)
            )

        header = csv_header(list(cells.columns), target.columns())
        return itertools.chain(
            [header], itertools.chain.from_iterable(map(lines, range(0, len(steps), _LINES_AT_ONCE)))
        )

    def evaluate(
        self, file: Source, *, encoding: str = "utf-8", plot: Any = None, history: Source | None = None
    ) -> dict[str, Any]:
        """The target's scores. At each step, those of a linear model on each row stand beside them."""
        if plot:
            plots.check_path(plot)
        answers, target = self._answers(file, history, encoding, needs_target=True), self.network.target
        table, panel, steps, outputs, linear = answers
        values = panel.values[self.schema.target]
        if linear is not None:
            values = values[steps]
        elif (values := series_targets(panel, values, target)) is not None:
            values = values[panel.series[steps]]
        else:
            cure = "give one for each series, or train with --per step"
            raise InputError(f"{table.source}: the target changes within a series; {cure}")
        picture = (
            plot and linear is not None and isinstance(target, Number) and _draw(answers, values, target)
        )
        if not (scores := target.evaluate([(outputs, values)], None if picture else plot)):
            raise InputError(f"{table.source}: has no rows with a target; give a file with some")
        if picture:
            plots.save(picture, plot)
        if linear is not None:
            beside = target.evaluate([(linear, values)])
            scores |= {
                f"linear_{name}": beside[name] for name in ("mae", "rmse", "accuracy", "f1") if name in beside
            }
        return scores

    def _answers(
        self, source: Source, history: Source | None, encoding: str = "utf-8", needs_target: bool = False
    ) -> _Answers:
        schema, _, features, coding, _ = self.stored
        if not isinstance(source, str | os.PathLike | pd.DataFrame):
            raise InputError(
                f"this model reads a table; give a DataFrame or a file, not a {type(source).__name__}"
            )
        table = schema.open(source, encoding, needs_target)
        panel = read_panel(table, schema, self.settings.target_kind if needs_target else None)
        if history is not None:
            earlier = read_panel(schema.open(history, encoding, needs_target=False), schema, None)
            if needs_target:
                absent = np.full(len(earlier.rows), -1)
                earlier.values[schema.target] = pd.api.extensions.take(
                    panel.values[schema.target], absent, allow_fill=True
                )
            apart = len(earlier.keys) + len(panel.keys)
            panel, is_later = Panel.joined(earlier, panel)
            if len(panel.keys) == apart:
                note(f"--history: has none of the series of {table.source}, so it changes nothing", False)
            panel = panel._replace(rows=np.where(is_later, panel.rows, -1))
        steps = np.flatnonzero(panel.rows >= 0)
        steps = steps[np.argsort(panel.rows[steps], kind="stable")]
        series = pd.Series(panel.series[steps]).drop_duplicates()
        if coding:
            inputs = coding.inputs(recordings(panel, features))
            return _Answers(
                table, panel, steps[series.index], self.network.outputs(inputs, series.to_numpy())
            )
        x = self._preprocessing(**features.inputs(panel))[:, 0]
        outputs, linear = torch.empty(2, len(x), self.network.target.width)
        shares = self.network.shares.cpu()
        spans = panel.starts[series], np.diff(panel.starts)[series]
        for rows, members in self.network.read(x, *spans, self.network.in_use()):
            outputs[rows], linear[rows] = blended(members, shares), members[:, 0]
        return _Answers(table, panel, steps, outputs[steps], linear[steps])

    def _indexed_outputs(self, source: Source, history: Source | None) -> tuple[Tensor, pd.Index]:
        table, panel, steps, outputs, _ = self._answers(source, history)
        if not isinstance(source, pd.DataFrame):
            keys = panel.keys.iloc[panel.series[steps]]
            return outputs, pd.RangeIndex(len(steps)) if self.settings.per == "step" else _as_index(keys)
        rows = source.iloc[panel.rows[steps]]
        if self.settings.per == "step":
            return outputs, rows.index
        # The table's columns are the frame's, after any that its index gave.
        columns = rows.reset_index(allow_duplicates=True).iloc[:, -len(table.names) :]
        return outputs, _as_index(columns.set_axis(table.names, axis=1)[self.schema.named("series")])


def _as_index(keys: pd.DataFrame) -> pd.Index:
    return keys.set_index(list(keys.columns)).index


def recordings(panel: Panel, features: Features) -> Recordings:
    """The series as the sequences that a network pools over."""
    if (lengths := np.diff(panel.starts)).max() > MOST_STEPS:
        cure = "cut it into parts, or train with --per step"
        raise InputError(
            f"{panel.source}: a series has over {MOST_STEPS:,} rows, the most for one answer; {cure}"
        )
    return Recordings.of(Channels(features).joined(**features.inputs(panel))[:, 0].numpy(), lengths)


def _draw(answers: _Answers, values: np.ndarray, target: Number) -> "Figure | None":
    """A few series over time, if any has enough values to show a course."""
    _, panel, steps, outputs, _ = answers
    series, predicted = panel.series[steps], target.predictions(outputs)["prediction"]
    drawn = np.flatnonzero(np.bincount(series, ~np.isnan(values)) >= _FEWEST_DRAWN_STEPS)[:_MOST_DRAWN]
    if not len(drawn):
        return None
    figure = plots.figure(9, 1 + 2 * len(drawn))
    for axes, number in zip(figure.subplots(len(drawn), squeeze=False)[:, 0], drawn, strict=True):
        rows = np.flatnonzero(series == number)
        rows = rows[np.argsort(steps[rows])]
        times = panel.times.local[steps[rows]]
        axes.plot(times, values[rows], ".-", color="black", linewidth=0.8, markersize=1.5, label="true")
        axes.plot(times, predicted[rows], linewidth=1, label="predicted")
        axes.set(title=plots.label(", ".join(panel.keys.iloc[number])), ylabel=plots.label(target.name))
    figure.axes[0].legend(frameon=False)
    return figure
