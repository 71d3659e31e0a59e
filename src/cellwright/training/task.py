"""What the training loop needs from a task."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from torch import nn

from cellwright import internals

State = tuple[torch.Tensor, ...]


class Outcome(NamedTuple):
    """A model's result on one batch."""

    objective: torch.Tensor  # what is differentiated
    averaged_over: int  # how many things the objective is the mean of, so that processes can join theirs
    loss: float  # summed over the batch's items, for the log
    items: int
    state: State = ()  # passed to the next batch of the same epoch, without its gradient


class Task(Protocol):
    item_name: str  # plural, as in "tokens/s"
    criterion: str  # the validation score that picks the best checkpoint: positive, and lower is better
    steps_per_epoch: int

    def build_model(self) -> nn.Module: ...

    def batches(self, epoch: int, first: int, share: slice) -> Iterator[Any]:
        """The epoch's batches from number `first` on. Resuming relies on their being the same every time.

        A batch is tensors in tuples. It holds only this process's `share` of the examples, or is None if
        that is empty.
        """

    def outcome(self, model: nn.Module, batch: Any, state: State) -> Outcome: ...

    def validate(self, model: Any) -> dict[str, float]:
        """Scores by name, among them "loss" and the criterion."""


@runtime_checkable
class Refits(Protocol):
    """A task that also learns from its validation part, once that has chosen the weights."""

    def refit(self, weights: dict[str, torch.Tensor], steps: int) -> Task | None:
        """A task of one epoch on all the data, whose model begins with `weights`, the result of `steps`."""


@runtime_checkable
class Adapts(Protocol):
    """A task that fits part of its model without gradients."""

    def adapt(self, model: Any) -> None:
        """Fit that part of an earlier run's model to the new data."""


def to_device(batch: Any, device: torch.device) -> Any:
    if device.type == "cpu":
        return batch
    return internals.tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), batch)
