"""What the targets of one label and of several share: their classes, and how common each is."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cellwright.errors import InputError
from cellwright.tasks.targets.base import Target
from cellwright.tasks.targets.classes import Classes

UNSEEN, ABSENT = -1, -2  # in place of a class's number: a label that training never showed, and no label

_MOST_CLASSES = 10_000


class Labels(Target):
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


def count_labels(values: pd.Categorical) -> Counter[str]:
    """How often each label is written, blank ones aside."""
    counts = np.bincount(values.codes[values.codes >= 0], minlength=len(values.categories)).tolist()
    return Counter({cell: n for cell, n in zip(values.categories, counts, strict=True) if n and cell.strip()})


def choose_classes(counts: Mapping[str, int], settings: Any, place: str, earlier: Labels | None) -> Classes:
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


def f1_of(right: Any, true: Any, predicted: Any) -> Any:
    return 2 * right / np.maximum(true + predicted, 1)
