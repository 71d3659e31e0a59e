"""The figures of the adding, MNIST and dropout experiments."""

import math
from typing import TYPE_CHECKING, Any

from cellwright import plots
from cellwright.experiments.settings.dropout import SCHEMES

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CONSTANT_ERROR = 1 / 6  # on the adding problem
_MOST_COLUMNS = 3


def draw_adding(results: dict[str, Any]) -> "Figure":
    """Learning curves on the adding problem, with a panel for each length, at each cell's best rate."""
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


def draw_mnist(results: dict[str, Any]) -> "Figure":
    """Accuracy on the held-out images, by epoch and by time."""
    picture = plots.figure(11, 4.2)
    by_epoch, by_wall, by_cpu = picture.subplots(1, 3, sharey=True)
    for trial in results["trials"]:
        history, share = trial["history"], trial["batch_size"] / trial["training_images"]
        name = (
            f"{plots.label(trial['cell'])}, {trial['layers']} \N{MULTIPLICATION SIGN} {trial['hidden_size']}"
        )
        name += f": {trial['test']['accuracy']:.1%} on test" if trial["test"] else ""
        name += " (diverged)" * (trial["status"] == "diverged")
        accuracy = [100 * row["valid_accuracy"] for row in history]
        by_epoch.plot([row["step"] * share for row in history], accuracy, ".-", label=name)
        by_wall.plot([row["seconds"] / 60 for row in history], accuracy, ".-")
        by_cpu.plot([row["cpu_seconds"] / 60 for row in history], accuracy, ".-")
    for axes, unit in (
        (by_epoch, "epochs"),
        (by_wall, "minutes of wall time"),
        (by_cpu, "minutes of CPU time"),
    ):
        axes.set(xlabel=unit, xlim=(0, None), ylim=(None, 100))
        axes.grid(alpha=0.3)
    by_epoch.set_ylabel("accuracy on held-out images (%)")
    picture.legend(loc="outside lower center", ncols=3, frameon=False)
    picture.suptitle(f"Images read pixel by pixel, {'permuted' if results['permuted'] else 'in order'}")
    return picture


def draw_dropout(runs: list[dict[str, Any]]) -> "Figure":
    """Perplexity by epoch under each scheme of dropout, with a row for each cell."""
    cells = list(dict.fromkeys(each["cell"] for each in runs))
    figure = plots.figure(9, 3.8 * len(cells))
    grid = figure.subplots(len(cells), 2, sharex=True, sharey=True, squeeze=False)
    for each in runs:
        colour = f"C{list(SCHEMES).index(each['scheme'])}"
        label = SCHEMES[each["scheme"]] + " (diverged)" * each["diverged"]
        for axes, key, title in zip(
            grid[cells.index(each["cell"])],
            ("train_perplexity", "valid_perplexity"),
            ("training, with dropout on", "validation"),
            strict=True,
        ):
            epochs = each["epochs"]
            axes.plot([e["epoch"] for e in epochs], [e[key] for e in epochs], ".-", color=colour, label=label)
            axes.set(title=f"{plots.label(each['cell'])}: {title}", xlabel="epoch", yscale="log")
        if best := each["best"]:
            axes.plot(best["epoch"], best[key], "o", color=colour, fillstyle="none", markersize=9)
    for axes in grid.flat:
        axes.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("{x:g}")
        axes.grid(alpha=0.3, which="both")
    for axes in grid[:, 0]:
        axes.set_ylabel("perplexity")
    grid[0, 1].legend(frameon=False)
    return figure
