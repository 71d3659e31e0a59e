"""One class for each item."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional

from cellwright import plots
from cellwright.data.numbers import is_missing, is_number, number
from cellwright.data.table import csv_line
from cellwright.errors import InputError
from cellwright.tasks.confusion import Confusion
from cellwright.tasks.targets.base import Sums
from cellwright.tasks.targets.classes import joined_example
from cellwright.tasks.targets.labels import ABSENT, UNSEEN, Labels, choose_classes, count_labels, f1_of

_FEW_CLASSES = 10

# How much of the classes' log frequencies a prediction includes. 1 gives the likeliest class, and 0 the one
# that would be likeliest if all were equally common.
_USUAL_PRIOR_WEIGHT = 0.5
_PRIOR_WEIGHTS = np.linspace(1, -0.25, 11)


class OneLabel(Labels):
    """The loss is the cross-entropy. Predictions include only part of the prior, which favours rare classes
    (Menon et al., 2021); validation chooses how much, for the best macro F1.

    The Brier score picks the checkpoint. It moves more smoothly than accuracy, and unlike the loss it is
    bounded, so that a few confident mistakes do not stop a model that is still improving.
    """

    kind = "one label"
    prior_weight: Tensor

    def __init__(
        self,
        classes: list[str],
        levels: int | None = None,
        exact: bool = False,
        counts: list[int] | None = None,
        items: int = 0,
    ) -> None:
        super().__init__(classes, levels, exact, counts, items)
        # A run of format 1 has no counts, and so nothing to choose or to store.
        self.register_buffer("prior_weight", torch.tensor(_USUAL_PRIOR_WEIGHT), persistent=counts is not None)

    @classmethod
    def choose(cls, values: pd.Categorical, settings: Any, place: str, earlier: Labels | None) -> Self:
        counts = count_labels(values)
        if not settings.exact_labels and (joined := joined_example(counts)):
            raise InputError(
                f"{place}: the label {joined[:40]!r} looks like several; give --multi-label if it is, "
                "or --exact-labels to take each label as it is written"
            )
        gaps = [label for label in counts if is_missing(label)]
        if not settings.exact_labels and gaps and sum(map(is_number, counts)) == len(counts) - len(gaps) > 1:
            raise InputError(
                f"{place}: {gaps[0]!r} among numbers looks like a missing label; remove those examples, "
                "or give --exact-labels if it is a class"
            )
        classes = choose_classes(counts, settings, place, earlier)
        scores = _numbers(classes.names)
        if not settings.exact_labels and any(score % 1 for score in scores):
            raise InputError(
                f"{place}: the labels are {len(scores):,} numbers from {min(scores):g} to {max(scores):g}; "
                "predict a number with `train regress`, or give --exact-labels if they are classes"
            )
        if len(classes) > max(_FEW_CLASSES, counts.total() // 2) and not earlier:
            raise InputError(
                f"{place}: has {len(classes):,} classes, such as {classes.quoted()}, in {counts.total():,} "
                "examples; give two examples of each on average, or "
                + ("predict a number with `train regress`" if scores else "check the labels")
            )
        return cls(classes.names, classes.levels, classes.exact, [0] * len(classes))

    def _logits(self, shares: np.ndarray) -> np.ndarray:
        return np.log(shares / shares.max())

    def recognises(self, cell: str) -> bool:
        return cell in self.classes

    def strings(self) -> dict[str, list[str]]:
        return {"label": self.classes.names}

    def encode(self, values: Any) -> np.ndarray:
        numbers = (self.classes.number(label) if label.strip() else ABSENT for label in values.categories)
        return np.array([*(UNSEEN if n is None else n for n in numbers), ABSENT])[values.codes]

    def is_given(self, truth: np.ndarray) -> np.ndarray:
        return truth != ABSENT

    def strata(self, truth: np.ndarray) -> np.ndarray:
        return truth

    def describe(self, values: Any) -> Iterator[str]:
        hint = " (if they are amounts, see `train regress`)" if _numbers(self.classes.names) else ""
        yield f"{self.width:,} classes{hint}"
        yield from self._describe_spellings(list(count_labels(values)))

    def forward(self, outputs: Tensor) -> dict[str, Tensor]:
        logits = outputs + self.prior_weight * self.prior
        return {"label": logits.argmax(-1), "probabilities": logits.softmax(-1)}

    def losses(self, outputs: Tensor, truth: Tensor) -> Tensor:
        return functional.cross_entropy(outputs + self.prior, truth, reduction="none")

    def skill(self, outputs: Tensor, truth: Tensor) -> Tensor:
        chance = 1 / self.width
        return (outputs.softmax(1).gather(1, truth[:, None])[:, 0] - chance).clamp(min=0) / (1 - chance)

    def _sums(self, outputs: np.ndarray, truth: np.ndarray) -> Sums:
        """An unseen label is wrong, and has no loss."""

        def logarithms(prior_weight: float) -> np.ndarray:
            return torch.from_numpy(outputs + prior_weight * self._prior).log_softmax(1).numpy()

        def counted(labels: np.ndarray) -> np.ndarray:
            return np.bincount(labels, minlength=self.width)

        rows, seen = np.arange(len(truth)), truth != UNSEEN
        probabilities = np.exp(logarithms(_USUAL_PRIOR_WEIGHT))
        brier = np.square(probabilities).sum(1) - 2 * probabilities[rows, truth] * seen + 1
        # Rare classes weigh as much more as these probabilities favour them, which keeps the score proper.
        weights = np.exp((_USUAL_PRIOR_WEIGHT - 1) * self._prior[truth] * seen)
        said = [(outputs + weight * self._prior).argmax(1) for weight in _PRIOR_WEIGHTS]
        return {
            "loss": -logarithms(1)[rows, truth][seen].sum(),
            "error": brier @ weights,
            "weight": weights.sum(),
            "items": len(truth),
            "true": counted(truth[seen]),
            "predicted": np.array([counted(labels) for labels in said]),
            "right": np.array([counted(labels[labels == truth]) for labels in said]),
        }

    def _tuned_scores(self, sums: Sums) -> dict[str, float]:
        true, right, predicted = sums["true"], sums["right"], sums["predicted"]
        f1 = f1_of(right, true, predicted).sum(1) / (true + predicted > 0).sum(1)
        # The usual weight is left only for a gain that is unlikely to be chance.
        noise = np.sqrt((0.25 / true[true > 0]).sum()) / np.count_nonzero(true)
        best = np.argmax(f1 - noise * np.abs(_PRIOR_WEIGHTS - _USUAL_PRIOR_WEIGHT))
        self.prior_weight.fill_(_PRIOR_WEIGHTS[best])
        accuracy = right[best].sum() / sums["items"]
        return {"loss": sums["loss"] / true.sum(), "accuracy": accuracy, "macro_f1": f1[best]}

    def evaluate(self, blocks: Iterable[tuple[Tensor, Any]], plot: Any = None) -> dict[str, Any]:
        confusion, name = Confusion(self.classes.names), self.classes.namer()
        for outputs, values in blocks:
            given = self.is_given(self.encode(values))
            confusion.add(map(name, values[given]), itertools.compress(self.answers(outputs), given))
        if not confusion.pairs:
            return {}
        if plot:
            plots.save(confusion.draw(), plot)
        table = confusion.by_class()
        return {
            "accuracy": confusion.accuracy(),
            "f1": confusion.macro_f1(),
            "examples": confusion.pairs.total(),
            "unseen_labels": sum(table[label]["support"] for label in table.keys() - self.classes.names),
            "class": table,
        }

    def answers(self, outputs: Tensor) -> list[str]:
        return [self.classes.names[best] for best in self.predictions(outputs)["label"].tolist()]

    def lines(self, outputs: Tensor) -> Iterator[str]:
        predicted, starts = self.predictions(outputs), [csv_line([name]) for name in self.classes.names]
        chosen = (starts[best] for best in predicted["label"].tolist())
        return self._with_probabilities(chosen, predicted["probabilities"])


def _numbers(names: list[str]) -> list[float]:
    """The classes as numbers, if they all are and if they are many."""
    found = [value for name in names if (value := number(name.replace(",", "."))) is not None]
    return found if len(found) == len(names) > _FEW_CLASSES else []
