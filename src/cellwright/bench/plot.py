"""A report as a picture: a row for each suite and cell, and a dot for each shape."""

import itertools
from pathlib import Path

from matplotlib import colormaps
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from cellwright import plots
from cellwright.bench.running import Report
from cellwright.bench.suites import FASTEST_PEER
from cellwright.bench.table import hardware


def save(report: Report, file: Path) -> None:
    compared = {
        suite.name: results
        for suite in report.suites
        if (results := [result for result in suite.results if FASTEST_PEER in result.speedups])
    }
    rows = list(dict.fromkeys((name, result.case.cell) for name in compared for result in compared[name]))
    shapes = list(dict.fromkeys(result.case.shape for name in compared for result in compared[name]))
    looks = itertools.cycle(itertools.product("osD^v", map(colormaps["tab10"], range(10))))
    look_of = dict(zip(shapes, looks, strict=False))
    figure = plots.figure(9, max(2 + 0.27 * len(rows), 2 + 0.2 * len(shapes)))
    axes = figure.subplots()
    for number, suite in enumerate(suite for suite in report.suites if suite.name in compared):
        places = [rows.index((suite.name, result.case.cell)) for result in compared[suite.name]]
        top, bottom = min(places) - 0.5, max(places) + 0.5
        axes.axhspan(top, bottom, color="0.94" if number % 2 else "white", zorder=0)
        for place, result in zip(places, compared[suite.name], strict=True):
            marker, colour = look_of[result.case.shape]
            speedup = result.speedups[FASTEST_PEER]
            axes.plot(speedup, place, marker, color=colour, alpha=0.85, label=str(result.case.shape))
        for summary in suite.summaries:
            if summary.rival == FASTEST_PEER:
                axes.vlines(summary.geometric_mean, top, bottom, "black", label="geometric mean")
                axes.vlines(summary.target, top, bottom, "black", "dotted", label="target")
    axes.axvline(1, color="firebrick", linewidth=1)
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 1.5, 2, 3, 5, 7)))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}x"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_yticks(range(len(rows)), [f"{name}: {cell}" for name, cell in rows])
    axes.set_ylim(max(len(rows), 1) - 0.5, -0.5)
    axes.set_xlabel("cellwright's speed over the fastest peer's (left of the red line, it is slower)")
    figure.suptitle(hardware(report), fontsize="medium")
    handles = {label: handle for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    labels = sorted(handles, key=lambda label: label[0].isalpha())
    if labels:
        title = "T,B,input,hidden"
        axes.legend(
            [handles[label] for label in labels], labels, title=title, loc="upper left", bbox_to_anchor=(1, 1)
        )
    plots.save(figure, file)
