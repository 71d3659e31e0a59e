"""One class for each item, or any number of labels."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional

from cellwright import plots
from cellwright.data.numbers import number
from cellwright.data.table import csv_line
from cellwright.errors import InputError
from cellwright.tasks.confusion import Confusion, draw_scores, scores_by_class
from cellwright.tasks.targets.base import Sums, Target
from cellwright.tasks.targets.classes import Classes, joined_example, separator_of, split_labels

UNSEEN, ABSENT = -1, -2  # in place of a class's number: a label that training never showed, and no label

_MOST_CLASSES = 10_000
_FEW_CLASSES = 10

# How much of the classes' log frequencies a prediction includes. 1 gives the likeliest class, and 0 the one
# that would be likeliest if all were equally common.
_USUAL_PRIOR_WEIGHT = 0.5
_PRIOR_WEIGHTS = np.linspace(1, -0.25, 11)

_THRESHOLDS = np.linspace(-8, 4, 121)  # as logits
_SMOOTHING = 0.3  # the deviation, in logits, of the kernel that evens out a label's F1 over the thresholds
_BORROWED_ITEMS = 50  # a label with this many validation items is steered as much by all labels as by its own


class _Labels(Target):
    """`counts` of each label, among so many `items`, give the prior that is added to the outputs."""

    criterion = "brier"
    prior: Tensor

    def __init__(
        self, classes: list[str], levels: int | None, exact: bool, counts: list[int] | None, items: int
    ) -> None:
        super().__init__()
        self.classes, self.width = Classes(classes, levels, exact), len(classes)
        self._set_counts(np.array(counts or [0] * self.width).reshape(self.width), items)

    def _set_counts(self, counts: np.ndarray, items: int) -> None:
        self.counts, self.items = counts, items
        self._prior = self._logits((counts + 1) / (items + 2))
        self.register_buffer("prior", torch.from_numpy(self._prior).float(), persistent=False)

    def _logits(self, shares: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def fit(self, truth: np.ndarray) -> None:
        self._set_counts(np.bincount(truth[truth >= 0], minlength=self.width), len(truth))

    def as_json(self) -> dict[str, Any]:
        classes = {"classes": self.classes.names, "levels": self.classes.levels, "exact": self.classes.exact}
        return {"kind": self.kind, **classes, "counts": self.counts.tolist(), "items": self.items}

    def metadata(self) -> dict[str, Any]:
        return {"classes": self.classes.names}

    def _describe_spellings(self, labels: Sequence[str]) -> Iterator[str]:
        classes, name = self.classes, self.classes.namer()
        if classes.levels and (cut := [label for label in labels if label.count(":") >= classes.levels]):
            yield f"{cut[0]!r} is read as {name(cut[0])!r} (see --label-levels)"
        if merged := [label for label in labels if classes.spelling(label) != name(label)]:
            yield f"{merged[0]!r} is read as {name(merged[0])!r} (see --exact-labels)"

    def columns(self) -> list[str]:
        return ["label", *(f"p({label})" for label in self.classes.names)]

    def _with_probabilities(self, starts: Iterable[str], probabilities: np.ndarray) -> Iterator[str]:
        numbers = ",%.6g" * self.width
        rows = map(np.ndarray.tolist, probabilities)
        return (start + numbers % tuple(row) for start, row in zip(starts, rows, strict=True))


class OneLabel(_Labels):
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
    def choose(cls, values: pd.Categorical, settings: Any, place: str, earlier: _Labels | None) -> Self:
        counts = _count(values)
        if not settings.exact_labels and (joined := joined_example(counts)):
            raise InputError(
                f"{place}: the label {joined[:40]!r} looks like several; give --multi-label if it is, "
                "or --exact-labels to take each label as it is written"
            )
        classes = _classes(counts, settings, place, earlier)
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
        yield from self._describe_spellings(list(_count(values)))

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
        f1 = _f1(right, true, predicted).sum(1) / (true + predicted > 0).sum(1)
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


class SeveralLabels(_Labels):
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
    def choose(cls, values: pd.Categorical, settings: Any, place: str, earlier: _Labels | None) -> Self:
        cells = _count(values)
        separator = separator_of(cells, earlier.classes.names if earlier else ())
        counts: Counter[str] = Counter()
        for cell, count in cells.items():
            counts.update(dict.fromkeys(split_labels(cell, separator), count))
        classes = _classes(counts, settings, place, earlier)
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
        labels = (label for cell in _count(values) for label in split_labels(cell, self.separator))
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
        curves = _f1(sums["right"], true, sums["predicted"])
        kernel = np.exp(-0.5 * np.square((_THRESHOLDS[:, None] - _THRESHOLDS) / _SMOOTHING))
        smooth = kernel @ curves / kernel.sum(1, keepdims=True)
        # Where nothing else decides, the threshold is a probability of one half.
        merit = true * smooth + _BORROWED_ITEMS * smooth.mean(1, keepdims=True)
        best = (merit - 1e-6 * np.abs(_THRESHOLDS)[:, None]).argmax(0)
        self.thresholds.copy_(torch.from_numpy(_THRESHOLDS[best]).float())
        right, predicted = (sums[name][best, np.arange(self.width)] for name in ("right", "predicted"))
        return {
            "loss": sums["loss"] / sums["items"],
            "f1": _f1(right, true, predicted).sum() / max(np.count_nonzero(true + predicted), 1),
            "micro_f1": _f1(right.sum(), true.sum(), predicted.sum()),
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
            "micro_f1": float(_f1(right.total(), true.total(), predicted.total())),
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


def _count(values: pd.Categorical) -> Counter[str]:
    """How often each label is written, blank ones aside."""
    counts = np.bincount(values.codes[values.codes >= 0], minlength=len(values.categories)).tolist()
    return Counter({cell: n for cell, n in zip(values.categories, counts, strict=True) if n and cell.strip()})


def _classes(counts: Mapping[str, int], settings: Any, place: str, earlier: _Labels | None) -> Classes:
    known = earlier.classes if earlier else Classes([], settings.label_levels, settings.exact_labels)
    classes = known.extended(counts)
    if len(classes) < 2:
        found = f"one class only, {classes.quoted()}" if classes.names else "no labels"
        raise InputError(f"{place}: has {found}; give two or more, or check the labels")
    if len(classes) > _MOST_CLASSES:
        raise InputError(
            f"{place}: has {len(classes):,} classes, such as {classes.quoted()}; give at most "
            f"{_MOST_CLASSES:,}, or predict a number with `train regress`"
        )
    return classes


def _numbers(names: list[str]) -> list[float]:
    """The classes as numbers, if they all are and if they are many."""
    found = [value for name in names if (value := number(name.replace(",", "."))) is not None]
    return found if len(found) == len(names) > _FEW_CLASSES else []


def _f1(right: Any, true: Any, predicted: Any) -> Any:
    return 2 * right / np.maximum(true + predicted, 1)
