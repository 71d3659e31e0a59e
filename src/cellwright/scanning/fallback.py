"""What runs when kernels cannot be built: the traced step, as a loop of PyTorch operations."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from cellwright.scanning import forcing
from cellwright.scanning.higher_order import backward_with_graph, interpreted

if TYPE_CHECKING:
    from cellwright.scanning.binding import Call

_reports = itertools.count()


def report_failure(reason: object) -> None:
    """Warns, once in a process. Raises instead if a compiled back end was forced."""
    if (wanted := forcing.forced()) not in (None, "reference"):
        raise RuntimeError(f"the {wanted} back end cannot build its kernels: {reason}")
    if next(_reports) == 0:
        message = f"cellwright cannot build its kernels here, and runs a slow Python loop: {reason}"
        warnings.warn(message, forcing.SlowCellWarning, stacklevel=2)


@torch.no_grad()
def forward(call: Call, tensors: Sequence[Tensor], lengths: Tensor | None) -> list[Tensor]:
    """As a kernel's, the results are dense and share no memory. Nothing is saved."""
    return [r.clone(memory_format=torch.contiguous_format) for r in interpreted(call, tensors, lengths)]


def backward(
    call: Call, tensors: Sequence[Tensor], lengths: Tensor | None, gradients: Sequence[Tensor]
) -> list[Any]:
    # Within an operator, the dispatcher has switched autograd off.
    keys = torch._C.DispatchKey
    with (
        torch._C._SetExcludeDispatchKeyGuard(keys.AutogradFunctionality, False),
        torch._C._SetExcludeDispatchKeyGuard(keys.ADInplaceOrView, False),
        torch.no_grad(),
    ):
        leaves = [t.detach().requires_grad_(bool(w)) for t, w in zip(tensors, call.wanted, strict=True)]
        found = backward_with_graph(call, leaves, lengths, gradients)
        return [None if gradient is None else gradient.clone() for gradient in found]
