"""Forecasts beside the truth."""

from typing import TYPE_CHECKING

import numpy as np

from cellwright import plots
from cellwright.tasks.forecast.network import Network
from cellwright.tasks.forecast.scoring import Errors
from cellwright.tasks.forecast.series import ColumnRoles
from cellwright.tasks.forecast.timeline import Timeline
from cellwright.tasks.forecast.windows import Windows

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FORECASTS, _LEAST_STEPS = 12, 100


def draw(
    network: Network, windows: Windows, timeline: Timeline, layout: ColumnRoles, errors: Errors
) -> "Figure":
    """The file's last forecasts, end to end, and the error at each step of the horizon over all windows."""
    from matplotlib.dates import ConciseDateFormatter

    horizon, times, origins = windows.horizon, timeline.times.local, windows.origins()
    origins = origins[(origins[-1] - origins) % horizon == 0][-max(_FORECASTS, _LEAST_STEPS // horizon) :]
    visible = slice(max(0, origins[0] - 2 * horizon), origins[-1] + horizon)
    figure = plots.figure(12, 3.8)
    series, by_step = figure.subplots(1, 2, width_ratios=[3, 1])

    series.plot(times[visible], windows.target[visible], color="0.35", linewidth=1, label="truth")
    steps, forecasts = origins[:, None] + np.arange(horizon), network.forecast(windows, origins)
    series.plot(times[steps].T, forecasts.T, color="C1")[0].set_label("forecast")
    series.plot(times[origins], forecasts[:, 0], ".", color="C1", label="its first step")
    series.set(xlabel=plots.label(layout.time_name), ylabel=plots.label(layout.target))
    if timeline.step.seconds:
        series.xaxis.set_major_formatter(ConciseDateFormatter(series.xaxis.get_major_locator()))

    mae = errors.absolute / np.where(errors.counts, errors.counts, np.nan)
    for row, label, colour in zip(mae, ("forecast", "repeat last"), ("C1", "C0"), strict=True):
        by_step.plot(np.arange(1, horizon + 1), row, ".-", color=colour, label=label)
    by_step.set(xlabel="steps ahead", ylabel="mean absolute error", ylim=(0, None))
    by_step.locator_params("x", integer=True, min_n_ticks=1)
    for axes in series, by_step:
        axes.grid(alpha=0.3)
        axes.legend(frameon=False)
    return figure
