"""Moves IndRNN's recurrent weights back inside their bound, after whatever an optimiser did to them.

The cell clamps too, so no result changes. Writing to `.data` leaves valid the graphs that hold a parameter.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from cellwright import internals
from cellwright.cells import IndRNNCell
from cellwright.internals import is_transformed


def keep_within_bound(owner: nn.Module, name: str, cell: IndRNNCell) -> None:
    """`name` is that of the cell's recurrent weights in `owner`."""
    if torch.compiler.is_exporting() or is_transformed():
        return
    if torch.compiler.is_dynamo_compiling():
        _clamp_after_each_backward(owner, name, cell)
    elif isinstance(u := owner._parameters.get(name), nn.Parameter):
        _Clamp(cell.bound)(u)


@dataclass
class _Clamp:
    bound: float

    def __call__(self, u: Tensor) -> None:
        u.data.clamp_(-self.bound, self.bound)


@internals.assume_constant_result  # it runs once, while compiling
def _clamp_after_each_backward(owner: nn.Module, name: str, cell: IndRNNCell) -> None:
    """A compiled program cannot write to a parameter without autograd noticing, so a hook does."""
    u, clamp = owner._parameters.get(name), _Clamp(cell.bound)
    if u is not None and u.requires_grad and clamp not in internals.accumulation_hooks(u):
        u.register_post_accumulate_grad_hook(clamp)
