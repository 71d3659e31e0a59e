"""Any number of labels for each item."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional

from cellwright import plots
from cellwright.data.table import csv_line
from cellwright.tasks.confusion import draw_scores, scores_by_class
from cellwright.tasks.targets.base import Sums
from cellwright.tasks.targets.classes import separator_of, split_labels
from cellwright.tasks.targets.labels import ABSENT, Labels, choose_classes, count_labels, f1_of

_THRESHOLDS = np.linspace(-8, 4, 121)  # as logits
_SMOOTHING = 0.3  # the deviation, in logits, of the kernel that evens out a label's F1 over the thresholds
_BORROWED_ITEMS = 50  # a label with this many validation items is steered as much by all labels as by its own


class SeveralLabels(Labels):
    """Each label is a yes or no of its own, with a threshold that validation chooses for the best F1.

    An item's truth is the numbers of its labels, padded with ABSENT. If no training item was without a
    label, `never_empty` gives each item the one that comes nearest to its threshold.
    """

    kind = "several labels"
    thresholds: Tensor  # as logits

    def __init__(
        self,
        classes: list[str],
        levels: int | None = None,
        exact: bool = False,
        counts: list[int] | None = None,
        items: int = 0,
        separator: str = ",",
        never_empty: bool = False,
    ) -> None:
        super().__init__(classes, levels, exact, counts, items)
        self.separator, self.never_empty = separator, never_empty
        self.register_buffer("thresholds", torch.zeros(self.width))

    @classmethod
    def choose(cls, values: pd.Categorical, settings: Any, place: str, earlier: Labels | None) -> Self:
        cells = count_labels(values)
        separator = separator_of(cells, earlier.classes.names if earlier else ())
        counts: Counter[str] = Counter()
        for cell, count in cells.items():
            counts.update(dict.fromkeys(split_labels(cell, separator), count))
        classes = choose_classes(counts, settings, place, earlier)
        return cls(classes.names, classes.levels, classes.exact, separator=separator)

    def _logits(self, shares: np.ndarray) -> np.ndarray:
        return np.log(shares / (1 - shares))

    def as_json(self) -> dict[str, Any]:
        return super().as_json() | {"separator": self.separator, "never_empty": self.never_empty}

    def metadata(self) -> dict[str, Any]:
        return super().metadata() | {"thresholds": self.thresholds.sigmoid().tolist()}

    def recognises(self, cell: str) -> bool:
        return any(label in self.classes for label in split_labels(cell, self.separator))

    def encode(self, values: Any) -> np.ndarray:
        """A label that training never showed is left out."""
        cells = (split_labels(cell, self.separator) for cell in values.categories)
        sets = [{n for n in map(self.classes.number, labels) if n is not None} for labels in cells]
        table = np.full((len(sets) + 1, max([1, *map(len, sets)])), ABSENT, np.int16)
        for row, numbers in zip(table, sets, strict=False):
            row[: len(numbers)] = list(numbers)
        return table[values.codes]

    def is_given(self, truth: np.ndarray) -> np.ndarray:
        """An empty cell says that no label applies."""
        return np.ones(len(truth), bool)

    def strata(self, truth: np.ndarray) -> np.ndarray:
        """Each item's rarest label."""
        counts = np.bincount(truth[truth >= 0], minlength=self.width)
        rarest = np.where(truth >= 0, counts[truth], np.inf).argmin(1)
        return truth[np.arange(len(truth)), rarest]

    def fit(self, truth: np.ndarray) -> None:
        super().fit(truth)
        self.never_empty = bool((truth[:, 0] >= 0).all())

    def describe(self, values: Any) -> Iterator[str]:
        yield f"{self.width:,} labels, {self.counts.sum() / self.items:.3g} at a time on average"
        labels = (label for cell in count_labels(values) for label in split_labels(cell, self.separator))
        yield from self._describe_spellings(list(dict.fromkeys(labels)))

    def forward(self, outputs: Tensor) -> dict[str, Tensor]:
        logits = outputs + self.prior
        margins = logits - self.thresholds
        least = margins.amax(-1, keepdim=True).clamp(max=0) if self.never_empty else 0.0
        # Written out, as onnxruntime's own sigmoid gets only the first digits of a small probability right.
        return {"labels": margins >= least, "probabilities": 1 / (1 + (-logits).exp())}

    def _flags(self, truth: Tensor) -> Tensor:
        """(items, width), with a one for each label."""
        places = truth.long().where(truth >= 0, self.width)
        return torch.zeros(len(truth), self.width + 1, device=truth.device).scatter_(1, places, 1.0)[:, :-1]

    def losses(self, outputs: Tensor, truth: Tensor) -> Tensor:
        logits, flags = outputs + self.prior, self._flags(truth)
        return functional.binary_cross_entropy_with_logits(logits, flags, reduction="none").sum(1)

    def skill(self, outputs: Tensor, truth: Tensor) -> Tensor:
        return (1 - self.losses(outputs, truth) / self.losses(torch.zeros_like(outputs), truth)).clamp(min=0)

    def _sums(self, outputs: np.ndarray, truth: np.ndarray) -> Sums:
        logits, flags = outputs + self._prior, self._flags(torch.from_numpy(truth)).numpy() > 0
        cells = np.searchsorted(_THRESHOLDS, logits, "right") * self.width + np.arange(self.width)

        def reaching(cells: np.ndarray) -> np.ndarray:
            """(thresholds, width): how many logits are at or above each threshold."""
            counts = np.bincount(cells, minlength=(len(_THRESHOLDS) + 1) * self.width).reshape(-1, self.width)
            return counts[::-1].cumsum(0)[::-1][1:]

        # Each label's squared error counts against that of always giving its frequency.
        shares, probabilities = (np.exp(-np.logaddexp(0, -each)) for each in (self._prior, logits))
        weights = (shares * (1 - shares)) ** -0.5
        return {
            "loss": (np.logaddexp(0, logits) - logits * flags).sum(),
            "error": np.square(probabilities - flags).sum(0) @ weights,
            "weight": len(truth) * (1 / weights).sum(),
            "items": len(truth),
            "true": flags.sum(0),
            "predicted": reaching(cells.ravel()),
            "right": reaching(cells[flags]),
        }

    def _tuned_scores(self, sums: Sums) -> dict[str, float]:
        """A rare label's best threshold is mostly chance, so its F1 curve is pulled towards the mean."""
        true = sums["true"]
        curves = f1_of(sums["right"], true, sums["predicted"])
        kernel = np.exp(-0.5 * np.square((_THRESHOLDS[:, None] - _THRESHOLDS) / _SMOOTHING))
        smooth = kernel @ curves / kernel.sum(1, keepdims=True)
        # Where nothing else decides, the threshold is a probability of one half.
        merit = true * smooth + _BORROWED_ITEMS * smooth.mean(1, keepdims=True)
        best = (merit - 1e-6 * np.abs(_THRESHOLDS)[:, None]).argmax(0)
        self.thresholds.copy_(torch.from_numpy(_THRESHOLDS[best]).float())
        right, predicted = (sums[name][best, np.arange(self.width)] for name in ("right", "predicted"))
        return {
            "loss": sums["loss"] / sums["items"],
            "f1": f1_of(right, true, predicted).sum() / max(np.count_nonzero(true + predicted), 1),
            "micro_f1": f1_of(right.sum(), true.sum(), predicted.sum()),
        }

    def evaluate(self, blocks: Iterable[tuple[Tensor, Any]], plot: Any = None) -> dict[str, Any]:
        name, known = self.classes.namer(), set(self.classes.names)
        right, true, predicted, totals = (Counter[str]() for _ in range(4))
        for outputs, values in blocks:
            sets = [{*map(name, split_labels(cell, self.separator))} for cell in [*values.categories, ""]]
            pairs = Counter(zip(values.codes.tolist(), map(frozenset, self.answers(outputs)), strict=True))
            for (code, said), count in pairs.items():
                for counter, labels in (right, sets[code] & said), (true, sets[code]), (predicted, said):
                    counter.update(dict.fromkeys(labels, count))
                totals.update(
                    all=count, exact=count * (sets[code] == said), unseen=count * bool(sets[code] - known)
                )
        if not totals:
            return {}
        table = scores_by_class(self.classes.names, right, true, predicted)
        if plot:
            plots.save(draw_scores(table), plot)
        return {
            "f1": sum(row["f1"] for row in table.values()) / max(len(table), 1),
            "micro_f1": float(f1_of(right.total(), true.total(), predicted.total())),
            "accuracy": totals["exact"] / totals["all"],
            "examples": totals["all"],
            "unseen_labels": totals["unseen"],
            "class": table,
        }

    def answers(self, outputs: Tensor) -> list[list[str]]:
        rows = self.predictions(outputs)["labels"].tolist()
        return [list(itertools.compress(self.classes.names, row)) for row in rows]

    def lines(self, outputs: Tensor) -> Iterator[str]:
        predicted = self.predictions(outputs)
        packed = np.packbits(predicted["labels"], 1)
        keys = packed.view(f"V{packed.shape[1]}")[:, 0]
        _, firsts, places = np.unique(keys, return_index=True, return_inverse=True)
        starts = [csv_line([self.separator.join(labels)]) for labels in self.answers(outputs[firsts])]
        return self._with_probabilities((starts[n] for n in places.tolist()), predicted["probabilities"])
