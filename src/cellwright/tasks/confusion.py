"""Which labels were taken for which: scores by class, and a picture."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from cellwright import plots

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_DRAWN = 30


class Confusion:
    """Counts pairs of a true and a predicted label. `order` is that of the tables; other labels follow it."""

    def __init__(self, order: Sequence[str] = ()) -> None:
        self._order = order
        self.pairs: Counter[tuple[str, str]] = Counter()

    def add(self, true: Iterable[str], predicted: Iterable[str]) -> None:
        self.pairs.update(zip(true, predicted, strict=True))

    def accuracy(self) -> float:
        return _share(sum(n for (true, said), n in self.pairs.items() if true == said), self.pairs.total())

    def macro_f1(self) -> float:
        return float(np.mean([scores["f1"] for scores in self.by_class().values()]))

    def by_class(self) -> dict[str, dict[str, float]]:
        true: Counter[str] = Counter()
        predicted: Counter[str] = Counter()
        for (label, said), count in self.pairs.items():
            true[label] += count
            predicted[said] += count
        right = Counter({label: self.pairs[label, label] for label in true})
        return scores_by_class(self._order, right, true, predicted)

    def draw(self) -> "Figure":
        """A row for each true label, shaded by its shares. Of many labels, the rarest are drawn as one."""
        labels, counts = self._matrix()
        names, families = _legible(labels)
        shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
        grid = max(3.0, 0.4 * len(names))
        margin = 1 + 0.07 * max(map(len, names))
        figure = plots.figure(grid + margin + 1, grid + margin)
        figure.set_layout_engine("compressed")
        axes = figure.subplots()
        image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
        for row, column in np.argwhere(counts):
            text, colour = str(counts[row, column]), "white" if shares[row, column] > 0.55 else "black"
            size = min(10, 100 * grid / len(names) / len(text))
            axes.text(column, row, text, ha="center", va="center", color=colour, size=size)
        slanted: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
        axes.set_xticks(
            range(len(names)), names, family=families, **slanted if max(map(len, names)) > 3 else {}
        )
        axes.set_yticks(range(len(names)), names, family=families)
        axes.set(xlabel="predicted", ylabel="true", title=f"accuracy {self.accuracy():.1%}")
        figure.colorbar(image, ax=axes, aspect=30, label="share of the true label")
        return figure

    def _matrix(self) -> tuple[list[str], np.ndarray]:
        table = self.by_class()
        kept = set(table)
        if len(table) > _MOST_DRAWN:
            kept = set(sorted(table, key=lambda label: -table[label]["support"])[: _MOST_DRAWN - 1])
        places = {label: place for place, label in enumerate(filter(kept.__contains__, table))}
        names = [plots.label(label) for label in places]
        names += [f"({len(table) - len(kept):,} others)"] * (len(kept) < len(table))
        counts = np.zeros((len(names), len(names)), np.int64)
        for (true, said), count in self.pairs.items():
            counts[places.get(true, -1), places.get(said, -1)] += count
        return names, counts


def scores_by_class(
    order: Sequence[str], right: Counter[str], true: Counter[str], predicted: Counter[str]
) -> dict[str, dict[str, float]]:
    """For each label that is true or predicted somewhere. A share of nothing is 0."""
    present = true.keys() | predicted.keys()
    return {
        label: {
            "precision": _share(right[label], predicted[label]),
            "recall": _share(right[label], true[label]),
            "f1": _share(2 * right[label], true[label] + predicted[label]),
            "support": true[label],
        }
        for label in dict.fromkeys([*order, *sorted(present)])
        if label in present
    }


def draw_scores(table: dict[str, dict[str, float]]) -> "Figure":
    """The precision, recall and F1 of the most frequent labels in a result of `scores_by_class`."""
    labels = sorted(table, key=lambda label: -table[label]["support"])[:_MOST_DRAWN]
    names, families = _legible([f"{plots.label(label)} ({table[label]['support']:,})" for label in labels])
    figure = plots.figure(7, 1.4 + 0.25 * len(labels))
    axes, rows = figure.subplots(), range(len(labels))
    axes.barh(rows, [table[label]["f1"] for label in labels], color="#c6dbef", label="F1")
    for score, marker in ("precision", "o"), ("recall", "x"):
        axes.plot([table[label][score] for label in labels], rows, marker, label=score, clip_on=False)
    axes.set_yticks(rows, names, family=families)
    axes.set(xlim=(0, 1), ylim=(len(labels) - 0.4, -0.6), ylabel="label (true examples)")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure


def _legible(names: list[str]) -> tuple[list[str], list[str]]:
    """The names, and font families that have their characters. If none has, the names are numbered."""
    from matplotlib import font_manager, rcParams

    families, missing = list(rcParams["font.family"]), set(map(ord, "".join(names)))
    missing -= (
        font_manager.get_font(font_manager.findfont(font_manager.FontProperties())).get_charmap().keys()
    )
    for font in font_manager.fontManager.ttflist:
        # Matplotlib's Last Resort font has a box for every character.
        if missing and font.style == "normal" and not font.name.startswith("Last Resort"):
            with suppress(OSError, RuntimeError):  # a font that has gone since the list was cached
                if found := missing & font_manager.get_font(font.fname).get_charmap().keys():
                    families, missing = [*families, font.name], missing - found
    return [f"{number}: {name}" for number, name in enumerate(names, 1)] if missing else names, families


def _share(part: int, whole: int) -> float:
    return part / whole if whole else 0.0
