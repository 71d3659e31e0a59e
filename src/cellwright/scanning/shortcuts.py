"""Remembers the kernels that a plain eager call ended in, so that the next like it goes straight there."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from cellwright.scanning import traces
from cellwright.scanning.binding import Bound, Memo, layouts
from cellwright.scanning.choice import is_plain_call
from cellwright.scanning.eager import run_bound
from cellwright.scanning.job import Job, as_rows

_PLAIN = frozenset({Tensor, nn.Parameter})
_shortcuts = Memo()


class Lookup(NamedTuple):
    key: Hashable
    tensors: list[Tensor]
    resets: int | None  # their position, here as among a kernel's tensors

    def run(self, lengths: Tensor | None) -> list[Tensor] | None:
        bound, positions = _shortcuts.get(self.key, (None, ()))
        if bound is None or bound.variant_now() != bound.variant:
            return None
        return run_bound(bound, [self.tensors[position] for position in positions], lengths)

    def remember(self, bound: Bound, tensors: Sequence[Tensor]) -> None:
        """Only if the kernel took the call's own tensors, each of which has just one position."""
        if self.resets is not None:
            tensors = [*tensors[: self.resets], self.tensors[self.resets], *tensors[self.resets + 1 :]]
        positions = {id(tensor): position for position, tensor in enumerate(self.tensors)}
        if len(positions) == len(self.tensors) and all(id(tensor) in positions for tensor in tensors):
            _shortcuts.keep(self.key, (bound, [positions[id(tensor)] for tensor in tensors]))


def look_up(job: Job) -> Lookup | None:
    """For the sealed cells of built-in layers, whose every weight is in the prepared job."""
    if not is_plain_call() or (seal := traces.seal_of(job.cell)) is None:
        return None
    resets = [] if job.resets is None else [as_rows(job.resets)]
    tensors = [*job.inputs, *resets, *job.states, *job.weights.values()]
    for tensor in tensors:
        if type(tensor) not in _PLAIN or tensor.layout is not torch.strided or not tensor.is_cpu:
            return None
    wanted = torch.is_grad_enabled() and tuple([tensor.requires_grad for tensor in tensors])
    narrowed = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
    key = seal, job.call, job.options, job.reverse, job.shown, len(resets), wanted, narrowed, layouts(tensors)
    return Lookup(key, tensors, len(job.inputs) if resets else None)
