"""Recurrent dropout and zoneout, written around a cell so that they compile with it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cellwright.cells import Cell
from cellwright.scanning.job import Results, pack, results_of


def regularised_step(
    cell: Any,
    inputs: Sequence[Tensor],
    states: Sequence[Tensor],
    structure: Any,
    outputs: str,
    zoneout: tuple[float, ...],
    training: bool,
) -> Results:
    """`inputs` is x, followed by the recurrent dropout's mask if there is one."""
    x, *mask = inputs
    if isinstance(cell, Cell):  # as in torch.nn's layers, global hooks see the layer and not its cells
        call = cell if cell._forward_hooks or cell._forward_pre_hooks else cell.forward
        result = call(x, pack(structure, states), *mask)
    else:
        result = cell(x, pack(structure, [states[0] * mask[0], *states[1:]] if mask else states))
    results = results_of(result, states, outputs, structure)
    if not any(zoneout):
        return results
    new = list(results.states)
    for index, rate in enumerate(zoneout):
        old = states[index]
        if rate and training:
            new[index] = torch.where(torch.rand_like(old) < rate, old, new[index])
        elif rate:
            new[index] = rate * old + (1 - rate) * new[index]
    return (
        results._replace(states=new)
        if outputs == "own"
        else results_of(pack(structure, new), states, outputs, structure)
    )
