"""An `Activity` as a picture: a column for each recurrence, and a row for each state and gate."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional

from cellwright import plots

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from cellwright.inspection.activity import Activity, Layer

_MOST_COLUMNS, _MOST_PIXELS = 3, 400
_MOST_LABELS, _MOST_INPUT_LINES = 60, 4


def draw(activity: "Activity") -> "Figure":
    layers = activity.layers
    count = max(
        len(layer.states) + len(layer.gates) + (layer.memory_times is not None) for layer in layers.values()
    )
    columns = min(len(layers), _MOST_COLUMNS)
    bands, above = -(-len(layers) // columns), int(activity.steps is None) + int(activity.readout is not None)
    figure = plots.figure(max(9, 5.5 * columns), 0.6 + 1.7 * (above + bands * count))
    grid = figure.add_gridspec(above + bands * count, columns)
    if activity.steps is None:
        _draw_input(figure.add_subplot(grid[0, :]), activity.x)
    if activity.readout:
        _draw_readout(figure.add_subplot(grid[above - 1, :]), activity)
    for number, (name, layer) in enumerate(layers.items()):
        band, column = divmod(number, columns)
        places = (figure.add_subplot(grid[row, column]) for row in range(above + band * count, grid.nrows))
        for (kind, values), axes in zip((layer.states | layer.gates).items(), places, strict=False):
            _draw_map(axes, values, kind in layer.gates)
            axes.set_title(f"{name}: {plots.label(kind)}", loc="left", fontsize="medium")
        if activity.steps is not None and len(activity.steps) <= _MOST_LABELS:
            axes.set_xticks(range(len(activity.steps)), map(plots.label, activity.steps), rotation=90)
        else:
            axes.set_xlabel("step")
        if layer.memory_times is not None:
            _draw_memory_times(next(places), layer, len(activity.x))
    return figure


def _draw_map(axes: Any, values: Tensor, is_gate: bool) -> None:
    """A pixel shows the strongest of its steps, so that a brief response stays visible."""
    from matplotlib.colors import Normalize, PowerNorm

    (steps, units), rows = values.shape, values.T.nan_to_num(0, 0, 0)
    _, strongest = functional.adaptive_max_pool1d(rows.abs(), min(steps, _MOST_PIXELS), return_indices=True)
    top = 1.0 if is_gate and rows.max() <= 1 else rows.abs().max().item() or 1.0
    if rows.min() < 0:
        colours = {"cmap": "RdBu_r", "norm": Normalize(-top, top)}
    else:  # one ReLU that sums its input would leave all the others black
        colours = {"cmap": "viridis", "norm": PowerNorm(1 if is_gate else 0.5, 0, top)}
    extent = -0.5, steps - 0.5, units - 0.5, -0.5
    pixels = rows.gather(1, strongest).numpy()
    image = axes.imshow(pixels, aspect="auto", interpolation="nearest", extent=extent, **colours)
    ticks = None if is_gate or rows.min() < 0 else [0, top / 4, top]
    axes.figure.colorbar(image, ax=axes, pad=0.01, aspect=10, ticks=ticks, format="{x:.3g}")
    axes.set_ylabel("unit")


def _draw_input(axes: Any, x: Tensor) -> None:
    if x.shape[1] > _MOST_INPUT_LINES:
        _draw_map(axes, x, is_gate=False)
        axes.set_ylabel("feature")
    else:
        for values in x.T:
            # A busy feature is drawn faintly, or it would hide a marker.
            axes.plot(values, linewidth=1, alpha=0.35 if x.shape[1] > 1 and values.bool().all() else 1)
        axes.margins(x=0)
    axes.set_title("input", loc="left", fontsize="medium")


def _draw_readout(axes: Any, activity: "Activity") -> None:
    assert activity.readout
    name, layer = [*activity.layers.items()][-1]
    axes.plot(next(iter(layer.states.values()))[:, activity.readout.neuron], color="C3")
    axes.margins(x=0)
    axes.set_title(f"{name}: {activity.readout.describe()}", loc="left", fontsize="medium")


def _draw_memory_times(axes: Any, layer: "Layer", steps: int) -> None:
    assert layer.memory_times is not None
    lasting, ceiling = layer.memory_times.isinf(), 10.0 * max(steps, 100)
    units, times = torch.arange(len(lasting)), layer.memory_times.clamp(0.1, ceiling)
    axes.scatter(units[~lasting], times[~lasting], s=9)
    axes.scatter(units[lasting], times[lasting], s=14, marker="^", color="C3")
    axes.axhline(steps, color="0.5", linestyle=":")
    axes.set(yscale="log", ylim=(0.05, 2 * ceiling), xlabel="unit", ylabel="steps")
    axes.set_title("memory time (▲ never fades; ⋯ the input's length)", loc="left", fontsize="medium")
