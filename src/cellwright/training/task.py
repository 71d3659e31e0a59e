"""What the training loop needs from a task."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

State = tuple[torch.Tensor, ...]


class Outcome(NamedTuple):
    """A model's result on one batch."""

    objective: torch.Tensor  # what is differentiated
    loss: float  # summed over the batch's items, for the log
    items: int
    state: State = ()  # passed to the next batch of the same epoch, without its gradient


class Task(Protocol):
    item_name: str  # plural, as in "tokens/s"
    steps_per_epoch: int

    def build_model(self) -> nn.Module: ...

    def batches(self, epoch: int, first: int) -> Iterator[Any]:
        """The epoch's batches from number `first` on. Resuming relies on their being the same every time."""

    def outcome(self, model: nn.Module, batch: Any, state: State) -> Outcome: ...

    def validate(self, model: Any) -> dict[str, float]:
        """Scores by name. The one called "loss" picks the best checkpoint."""
