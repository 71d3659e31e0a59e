"""Add a Penn Treebank run to the plot of perplexity against time, and draw it anew.

python benchmarks/perplexity.py "--preset fast" runs/ptb-fast
"""

import json
import sys
from pathlib import Path

from cellwright import plots

CURVES = Path(__file__).with_suffix(".json")
PICTURE = Path(__file__).parents[1] / "docs/images/perplexity.png"
PAPERS = {"Zaremba et al., medium": 86.2, "Zaremba et al., large": 82.2}  # on validation


def curve(run):
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [[round(row["cpu_seconds"] / 60, 2), round(row["valid_perplexity"], 1)] for row in rows]


def draw(curves):
    figure = plots.figure(7.5, 4.4)
    axes = figure.subplots()
    for name, points in curves.items():
        style = "o" if len(points) == 1 else ".-"
        axes.plot(*zip(*points, strict=True), style, label=plots.label(name))
    for name, perplexity in PAPERS.items():
        axes.axhline(perplexity, color="grey", linestyle=":")
        axes.text(0.01, perplexity, name, transform=axes.get_yaxis_transform(), va="bottom")
    axes.set(xlabel="minutes of updates, summed over cores", ylabel="validation perplexity")
    axes.set(xscale="log", xlim=(1, 400), ylim=(65, 140))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    plots.save(figure, PICTURE)


if __name__ == "__main__":
    name, run = sys.argv[1:]
    curves = json.loads(CURVES.read_text()) | {name: curve(Path(run))}
    lines = (f"{json.dumps(name)}: {json.dumps(points)}" for name, points in curves.items())
    CURVES.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    draw(curves)
