"""The learning curve as a picture."""

from cellwright import plots
from cellwright.training.progress import Row

_SCORES = "f1", "accuracy", "mae", "perplexity", "loss"


def headline(row: Row) -> str:
    """The validation score that people ask about first."""
    return next(name for name in _SCORES if f"valid_{name}" in row)


def draw(history: list[Row], best: Row) -> bytes:
    panels = {"loss": {"training": "train_loss", "validation": "valid_loss"}}
    if (score := headline(best)) != "loss":
        panels[score] = {"validation": f"valid_{score}"}
    figure = plots.figure(4.5 * len(panels), 3.4)
    steps = [row["step"] for row in history]
    for axes, (title, lines) in zip(
        figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True
    ):
        for label, key in lines.items():
            colour = "C0" if label == "training" else "C1"
            axes.plot(steps, [row[key] for row in history], ".-", color=colour, label=label)
        axes.plot(
            best["step"], best[key], "o", color="black", fillstyle="none", label=f"kept: {best[key]:.4g}"
        )
        axes.set(xlabel="updates", ylabel=title)
        axes.grid(alpha=0.3)
        axes.legend(frameon=False)
    return plots.render(figure)
