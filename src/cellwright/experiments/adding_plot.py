"""Learning curves on the adding problem, with a panel for each length."""

import math
from typing import TYPE_CHECKING, Any

from cellwright import plots

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CONSTANT_ERROR = 1 / 6
_MOST_COLUMNS = 3


def draw(results: dict[str, Any]) -> "Figure":
    """Each cell's curve is that of its best rate."""
    rows, trials = results["summary"], {trial["trial"]: trial for trial in results["trials"]}
    lengths, cells = (sorted({row[key] for row in rows}) for key in ("length", "cell"))
    down = math.ceil(len(lengths) / _MOST_COLUMNS)
    across = math.ceil(len(lengths) / down)
    picture = plots.figure(max(7, 1 + 3.3 * across), 1 + 2.9 * down)
    panels = {length: picture.add_subplot(down, across, place) for place, length in enumerate(lengths, 1)}
    lines = {}
    for row in rows:
        axes, history = panels[row["length"]], trials[row["trial"]]["history"]
        steps, errors = ([entry[key] for entry in history] for key in ("step", "valid_loss"))
        colour = f"C{cells.index(row['cell'])}"
        lines[row["cell"]] = axes.plot(steps, errors, color=colour)[0]
        if ending := {"solved": "o", "diverged": "x"}.get(row["status"]):
            axes.plot(steps[-1:], errors[-1:], ending, color=colour, clip_on=row["status"] != "solved")
    targets = {trial["target"] for trial in trials.values()}
    lowest = min([*targets, *(trial["best"]["valid_loss"] for trial in trials.values() if trial["best"])])
    for place, (length, axes) in enumerate(panels.items()):
        lines["always answering 1"] = axes.axhline(_CONSTANT_ERROR, color="grey", linestyle=":", zorder=0)
        for target in targets:
            lines["solved"] = axes.axhline(target, color="grey", linestyle="--", linewidth=1, zorder=0)
        axes.set(title=f"T = {length:,}", xlabel="updates", xlim=(0, None), yscale="log")
        axes.set(ylim=(min(lowest, 0.1) / 1.5, 0.5), ylabel="" if place % across else "validation MSE")
        axes.locator_params("x", nbins=5)
    names = [plots.label(name) for name in lines]
    picture.legend(lines.values(), names, loc="outside lower center", ncols=2 * across + 1, frameon=False)
    picture.suptitle("The adding problem, at each cell's best learning rate")
    return picture
