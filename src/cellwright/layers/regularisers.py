"""Recurrent dropout and zoneout, written around a cell so that they compile with it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cellwright.cells import Cell
from cellwright.scanning.job import checked_states, pack


def regularised_step(
    cell: Any,
    inputs: Sequence[Tensor],
    states: Sequence[Tensor],
    container: type | None,
    zoneout: tuple[float, ...],
    training: bool,
) -> list[Tensor]:
    """`inputs` is x, followed by the recurrent dropout's mask if there is one."""
    x, *mask = inputs
    if not mask:
        result = cell(x, pack(container, states))
    elif isinstance(cell, Cell):
        result = cell(x, pack(container, states), mask[0])
    else:
        result = cell(x, pack(container, [states[0] * mask[0], *states[1:]]))
    new = checked_states(result, states)
    for index, rate in enumerate(zoneout):
        old = states[index]
        if rate and training:
            new[index] = torch.where(torch.rand_like(old) < rate, old, new[index])
        elif rate:
            new[index] = rate * old + (1 - rate) * new[index]
    return new
