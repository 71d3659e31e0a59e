"""Perplexity by epoch under each scheme of dropout, with a row for each cell."""

from typing import TYPE_CHECKING, Any

from cellwright import plots
from cellwright.experiments.settings.dropout import SCHEMES

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def draw(runs: list[dict[str, Any]]) -> "Figure":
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
