"""What every kind of target provides."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, TypeAlias

import numpy as np
import pandas as pd
from torch import Tensor, nn

# As read, one for each item: a Categorical of labels as they are written, or float64 with NaN for none.
Values: TypeAlias = pd.Categorical | np.ndarray
Sums = dict[str, Any]


class Target(nn.Module, ABC):
    """An item is an example or a step. A network has `width` outputs for each, which only this interprets.

    A network holds its target as a submodule, so that checkpoints keep the thresholds that validation chose.
    Calling it on outputs (..., width) gives the predictions by name, as an ONNX file returns them.
    """

    kind: ClassVar[str]
    criterion: ClassVar[str]  # the validation score that picks the checkpoint
    width: int

    @abstractmethod
    def as_json(self) -> dict[str, Any]: ...

    @abstractmethod
    def metadata(self) -> dict[str, Any]:
        """What the user of an ONNX file needs to read the predictions."""

    def strings(self) -> dict[str, list[str]]:
        """For each prediction whose numbers stand for strings, those strings."""
        return {}

    @abstractmethod
    def recognises(self, cell: str) -> bool:
        """Whether this text could be an item's target."""

    @abstractmethod
    def encode(self, values: Values) -> np.ndarray:
        """The `truth` that other methods take: a row for each item."""

    @abstractmethod
    def is_given(self, truth: np.ndarray) -> np.ndarray:
        """Which items have a target. Only those may be passed on."""

    @abstractmethod
    def strata(self, truth: np.ndarray) -> np.ndarray:
        """A number for each item, over which a held-out part should be spread evenly."""

    @abstractmethod
    def fit(self, truth: np.ndarray) -> None:
        """Take the frequencies or the scale from the training part."""

    @abstractmethod
    def describe(self, values: Values) -> Iterator[str]:
        """Facts on how the training file's values were read."""

    @abstractmethod
    def losses(self, outputs: Tensor, truth: Tensor) -> Tensor:
        """From (items, width), the loss of each item."""

    @abstractmethod
    def skill(self, outputs: Tensor, truth: Tensor) -> Tensor:
        """For each item, from 0 if it is answered no better than by guessing to 1 if perfectly."""

    def validate(
        self, blocks: Iterable[tuple[Tensor, np.ndarray]], extra: Iterable[tuple[Tensor, np.ndarray]] = ()
    ) -> dict[str, float]:
        """Choose any thresholds on blocks of outputs and truth, and score. `extra` joins the criterion."""
        sums, more = self._added(blocks), self._added(extra)
        error, weight = (sums[name] + more.get(name, 0) for name in ("error", "weight"))
        scores = self._tuned_scores(sums) | {self.criterion: error / weight}
        return {name: float(score) for name, score in scores.items()}

    @abstractmethod
    def evaluate(self, blocks: Iterable[tuple[Tensor, Values]], plot: Any = None) -> dict[str, Any]:
        """The scores of `cellwright evaluate`, with the count of scored `examples`. `plot` names a picture.

        Items without a target are skipped. If none has one, the result is empty.
        """

    @abstractmethod
    def answers(self, outputs: Tensor) -> list[Any]:
        """For each item a label, a list of labels, or a number."""

    @abstractmethod
    def columns(self) -> list[str]:
        """The header of `lines`."""

    @abstractmethod
    def lines(self, outputs: Tensor) -> Iterator[str]:
        """A row of CSV for each item."""

    def predictions(self, outputs: Tensor) -> dict[str, np.ndarray]:
        device = next(self.buffers(), outputs).device
        return {name: each.cpu().numpy() for name, each in self(outputs.to(device)).items()}

    @abstractmethod
    def _sums(self, outputs: np.ndarray, truth: np.ndarray) -> Sums:
        """All that validation needs of a block. The criterion is its `error` over its `weight`."""

    @abstractmethod
    def _tuned_scores(self, sums: Sums) -> dict[str, float]: ...

    def _added(self, blocks: Iterable[tuple[Tensor, np.ndarray]]) -> Sums:
        total: Sums = {}
        for outputs, truth in blocks:
            for name, value in self._sums(outputs.cpu().double().numpy(), truth).items():
                total[name] = total.get(name, 0) + value
        return total
