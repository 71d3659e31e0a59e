"""A study's results as tables and pictures."""

from typing import TYPE_CHECKING, Any

from cellwright import plots

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_VERDICT_COLOURS = {"better": "C2", "worse": "C3"}


def score_name(results: dict[str, Any]) -> str:
    return f"{results['scored_on']} {(results['best'] or {}).get('metric', 'score')}"


def describe_point(point: dict[str, Any]) -> str:
    return (
        f"width {point['width']}, rate {point['learning_rate']:.3g}, "
        f"momentum {1 - point['one_minus_momentum']:.2f}, noise {point['input_noise']:.2f}"
    )


def comparison_table(results: dict[str, Any]) -> list[dict[str, Any]]:
    rows = []
    for cell in results["cells"]:
        test = cell["welch"] or {"verdict": "baseline" if cell is results["cells"][0] else "no test"}
        rows.append(
            {
                "cell": cell["cell"],
                "trials": cell["trials"],
                "diverged": cell["diverged"],
                "best": (cell["best"] or {}).get("score"),
                "top": len(cell["top_scores"]),
                "mean": cell["top_mean"],
                "deviation": cell["top_deviation"],
                "corrected p": test.get("corrected_p"),
                "verdict": test["verdict"],
                "wins": cell["wins"],
            }
        )
    return rows


def importance_table(results: dict[str, Any]) -> list[dict[str, Any]]:
    return [
        {"cell": cell["cell"]} | {name.replace("_", " "): share for name, share in shares.items()}
        for cell in results["cells"]
        if (shares := cell["importance"])
    ]


def pictures(results: dict[str, Any]) -> dict[str, "Figure"]:
    shares = importance_table(results)
    return {"variants": _draw_scores(results)} | ({"importance": _draw_importance(shares)} if shares else {})


def _draw_scores(results: dict[str, Any]) -> "Figure":
    cells = results["cells"]
    figure = plots.figure(10, 1.6 + 0.4 * len(cells))
    every, top = figure.subplots(1, 2, sharey=True)
    finished = [trial for trial in results["trials"] if not trial["diverged"]]
    _boxes(every, [[t["score"] for t in finished if t["cell"] == cell["cell"]] for cell in cells], cells)
    _boxes(top, [cell["top_scores"] for cell in cells], cells)
    for place, cell in enumerate(cells):
        top.plot(cell["top_scores"], [place] * len(cell["top_scores"]), "k.", markersize=4, zorder=3)
    if cells[0]["top_mean"] is not None:
        top.axvline(cells[0]["top_mean"], color="C0", linestyle="--", linewidth=1)
    names = [plots.label(c["cell"]) + f" ({c['diverged']} diverged)" * bool(c["diverged"]) for c in cells]
    every.set_yticks(range(len(cells)), names)
    every.invert_yaxis()
    every.set(title=f"All {cells[0]['trials']} trials, without outliers", xlabel=score_name(results))
    top.set(title="The best on validation", xlabel=score_name(results))
    figure.supxlabel("Blue: the baseline. Red: significantly worse. Green: significantly better.", size=9)
    return figure


def _boxes(axes: "Axes", samples: list[list[float]], cells: list[dict[str, Any]]) -> None:
    drawn = axes.boxplot(
        samples,
        positions=range(len(cells)),
        orientation="horizontal",
        widths=0.6,
        showfliers=False,
        patch_artist=True,
        manage_ticks=False,
        medianprops={"color": "black"},
    )
    for box, cell in zip(drawn["boxes"], cells, strict=True):
        colour = _VERDICT_COLOURS.get((cell["welch"] or {}).get("verdict", ""), "0.6")
        box.set_facecolor(("C0" if cell is cells[0] else colour, 0.5))
    axes.grid(axis="x", alpha=0.3)


def _draw_importance(rows: list[dict[str, Any]]) -> "Figure":
    figure = plots.figure(8, 1.5 + 0.35 * len(rows))
    axes, ends = figure.subplots(), [0.0] * len(rows)
    for name in list(rows[0])[1:]:
        axes.barh(range(len(rows)), [row[name] for row in rows], left=ends, label=name)
        ends = [end + row[name] for end, row in zip(ends, rows, strict=True)]
    axes.barh(range(len(rows)), [1 - end for end in ends], left=ends, color="0.85", label="interactions")
    axes.set_yticks(range(len(rows)), [plots.label(row["cell"]) for row in rows])
    axes.invert_yaxis()
    axes.set(xlim=(0, 1), xlabel="share of the variance on validation, by fANOVA")
    figure.legend(loc="outside upper center", ncols=5, frameon=False)
    return figure
