"""Ways to run a recurrence. None names a cell, and none imports another.

A compiled back end is a package that meets `Backend`. A kernel that cannot be built or loaded is a
`failures.BuildError`, and the runtime then takes a loop.

Tensors are a recurrence's inputs, shaped (time, batch, width), its initial states, shaped (batch, width), and
its operands. Callers have checked that they are float32, on one device, rightly shaped, not empty and dense
along their last axis, and checked `lengths`.

A *packed* batch has its sequences sorted longest first, and only their real rows, step after step. Its inputs
and outputs are shaped (rows, 1, width); inputs that are fixed in time are (rows, batch, width).
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from cellwright.backends import forks  # noqa: F401 (it must see every fork, even before the first kernel)

# (tensors, lengths, saved) -> (results, saved). Results are the outputs, the final states, and the gradients
# of operands in ascending order. A forward pass that is given no `saved` allocates it.
Runner = Callable[[Sequence[Tensor], Tensor | None, Any], tuple[list[Tensor], Any]]
LARGE_BATCH = 8  # a back end may have other kernels for so many sequences or more


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being recorded, so that nothing may wait for the device."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def upload(lengths: Tensor, device: torch.device) -> Tensor:
    """Copies lengths from the CPU without waiting for the device."""
    if device.type != "cuda" or not lengths.is_cpu or torch.compiler.is_compiling():
        return lengths.to(device)
    if not is_capturing(device):
        return lengths.pin_memory().to(device, non_blocking=True)
    # A graph would read the host's memory again at each replay, so the values go in as kernel arguments.
    uploaded, start = torch.empty_like(lengths, device=device), 0
    for length, run in itertools.groupby(lengths.tolist()):
        start += len(uploaded[start : start + len(list(run))].fill_(length))
    return uploaded


class Inference(Protocol):
    def fall_back(self, backward: bool = False) -> bool:
        """Gives up a pass's kernels for slower ones, if there are any. Runners already made follow."""

    def forward(self, example: Sequence[Tensor], reverse: bool, packed_steps: int | None) -> Runner:
        """For tensors with the example's shapes and strides. A packed batch gives its number of steps."""


class Training(Inference, Protocol):
    def build(self, batch: int) -> None:
        """Builds what can be built without the tensors, so that a failure shows now."""

    def backward(self, example: Sequence[Tensor], reverse: bool, packed_steps: int | None) -> Runner:
        """`reverse` is the direction of the forward pass."""


class Backend(Protocol):
    """Its arguments named `recurrence`, `forward` and `backward` are the compiler's `Recurrence`."""

    @property
    def READS_PACKED(self) -> bool: ...

    def variant(self, precision: str, device: torch.device) -> Any:
        """A hashable value that says what kernels are built for."""

    def obstacle(self, device: torch.device) -> str | None:
        """Why it cannot run on the device, if it cannot."""

    @property
    def Inference(self) -> Callable[[Any, Any], Inference]:
        """Takes a recurrence and a variant."""

    @property
    def Training(self) -> Callable[[Any, Any, Any], Training]:
        """Takes the forward and the backward recurrence, and a variant."""

    def saved_floats(self, forward: Any, steps: int, batch: int) -> int:
        """The most that a forward pass saves."""

    def listing(self, recurrence: Any, variant: Any) -> str:
        """The generated code."""
