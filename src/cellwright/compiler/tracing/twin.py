"""A copy of a cell to trace on, whose tensors are float32 stand-ins on the CPU."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from cellwright.compiler.tracing.fingerprint import fingerprint, is_plain, opaque, reachable
from cellwright.compiler.tracing.prelude import Slot, Tape


def make_twin(cell: object, tensors: Sequence[Tensor], tape: Tape) -> Any:
    """Also binds each stand-in on the tape. What holds no tensor is shared, and so keeps its identity."""
    copies, modules = opaque(cell), []
    for index, tensor in enumerate(tensors):
        copies[id(tensor)] = _stand_in(tensor)
        tape.bind(copies[id(tensor)], Slot(index))
        if is_plain(tensor):
            tape.bind(tensor, Slot(index))  # a closure or a global still leads to the original
    for value in reachable(cell):
        if not fingerprint(value)[1]:
            copies[id(value)] = value
        elif isinstance(value, nn.Module):
            # Filled in by hand: a module's own way of copying or pickling itself may drop attributes.
            copies[id(value)] = object.__new__(type(value))
            modules.append(value)
    for module in modules:
        vars(copies[id(module)]).update(copy.deepcopy(dict(vars(module)), copies))
    return copy.deepcopy(cell, copies)


def _stand_in(tensor: Tensor) -> Tensor:
    dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
    if is_plain(tensor) and not tensor.is_meta:
        data = tensor.detach().to("cpu", dtype)
    else:
        data = torch.zeros(tuple(map(int, tensor.shape)), dtype=dtype)
        data = data.normal_(generator=torch.Generator()) if data.is_floating_point() else data
    stand_in = nn.Parameter(data, requires_grad=False) if isinstance(tensor, nn.Parameter) else data
    if is_plain(tensor):
        vars(stand_in).update(vars(tensor))
    return stand_in
