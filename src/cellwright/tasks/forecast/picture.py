"""Forecasts beside the truth."""

from typing import TYPE_CHECKING, Any

import numpy as np

from cellwright import plots
from cellwright.data.panel import Panel
from cellwright.tasks.forecast.scoring import Errors, forecasts
from cellwright.tasks.forecast.windows import Windows

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FORECASTS, _LEAST_STEPS, _MOST_SERIES = 12, 100, 4
_COLOURS = {"forecast": "C1", "repeat last": "C0", "seasonal naive": "C2"}


def draw(
    network: Any,
    windows: Windows,
    origins: np.ndarray,
    panel: Panel,
    errors: Errors,
    season: int,
    names: tuple[str, str],
) -> "Figure":
    """The last forecasts of a few series, end to end, and the error at each step ahead over all windows.

    `names` are those of the time and the target.
    """
    from matplotlib.dates import ConciseDateFormatter

    horizon, times, owners = len(errors.step_counts), panel.times.local, windows.series(origins - 1)
    scored = np.unique(owners)
    shown = scored[np.linspace(0, len(scored) - 1, min(len(scored), _MOST_SERIES)).round().astype(int)]
    figure = plots.figure(12, 1.8 + 2 * len(shown))
    grid = figure.add_gridspec(len(shown), 2, width_ratios=[3, 1])
    for row, series in enumerate(shown):
        own = origins[owners == series]
        own = own[(own[-1] - own) % horizon == 0][-max(_FORECASTS, _LEAST_STEPS // horizon) :]
        ahead = min(horizon, windows.ends[series] - own[-1])
        visible = slice(max(windows.starts[series], own[0] - 2 * horizon), own[-1] + ahead)
        values = np.concatenate([each for _, each, _ in forecasts(network, windows, own)])[:, :ahead]
        when, axes = times[own[:, None] + np.arange(ahead)], figure.add_subplot(grid[row, 0])
        axes.plot(times[visible], windows.target[visible], color="0.35", linewidth=1, label="truth")
        for name, lag in ("repeat last", 1), ("seasonal naive", season):
            lines = axes.plot(
                when.T, windows.naive(own, lag)[:, :ahead].T, ":", color=_COLOURS[name], linewidth=1
            )
            lines[0].set_label(name)
        axes.plot(when.T, values[..., 0].T, color="C1")[0].set_label("forecast")
        axes.plot(when[:, 0], values[:, 0, 0], ".", color="C1", label="its first step")
        if values.shape[2] > 2:
            for span, each in zip(when, values, strict=True):
                axes.fill_between(span, each[:, 1], each[:, -1], color="C1", alpha=0.2, linewidth=0)
        axes.set(ylabel=plots.label(", ".join(panel.keys.iloc[series]) or names[1]))
        if times.dtype.kind == "M":
            axes.xaxis.set_major_formatter(ConciseDateFormatter(axes.xaxis.get_major_locator()))
    axes.set(xlabel=plots.label(names[0]))

    by_step = figure.add_subplot(grid[:, 1])
    mae = errors.by_step / np.where(errors.step_counts, errors.step_counts, np.nan)
    for each, (label, colour) in zip(mae, _COLOURS.items(), strict=True):
        by_step.plot(np.arange(1, horizon + 1), each, ".-", color=colour, label=label)
    by_step.set(xlabel="steps ahead", ylabel="mean absolute error", ylim=(0, None))
    by_step.locator_params("x", integer=True, min_n_ticks=1)
    for axes in figure.axes:
        axes.grid(alpha=0.3)
    figure.axes[0].legend(frameon=False, ncols=5, loc="lower left", bbox_to_anchor=(0, 1))
    by_step.legend(frameon=False)
    return figure
