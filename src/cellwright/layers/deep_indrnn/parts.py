"""The parts of a deep IndRNN. Each maps x, shaped (time, batch, ..., channels), given the `Context`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from cellwright.cells import IndRNNCell
from cellwright.internals import has_hooks
from cellwright.layers.bounds import keep_within_bound
from cellwright.layers.deep_indrnn.fusion import Pending
from cellwright.layers.deep_indrnn.norm import Moments, SequenceNorm
from cellwright.scanning import scan
from cellwright.scanning.choice import is_plain_call


class Context(NamedTuple):
    """What the parts share during one call. In an image, each pixel is a sequence of its own."""

    padding: Tensor | None  # broadcasts to x
    lengths: Tensor | None  # of each pixel's sequence
    resets: Tensor | None  # likewise
    initial_states: Iterator[Tensor]  # each recurrence takes the next, shaped like a step of its x
    final_states: list[Tensor]


class Full(nn.Linear):
    """Full input connections."""

    def forward(self, x: Tensor, call: Context) -> Tensor:  # type: ignore[override]
        return super().forward(x)

    def defer(self, pending: Pending, call: Context) -> Pending:
        if pending.connections is not None:
            pending = Pending(pending.value(call.lengths))
        return pending._replace(connections=(self.weight, self.bias))


class Convolution(nn.Conv2d):
    """Input connections within each frame, which keeps its size."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int, **options: Any) -> None:
        super().__init__(in_channels, out_channels, kernel_size, padding="same", **options)

    def forward(self, x: Tensor, call: Context) -> Tensor:  # type: ignore[override]
        frames = super().forward(x.flatten(0, 1).movedim(-1, 1))
        return frames.movedim(1, -1).unflatten(0, x.shape[:2])


class Recurrence(nn.Module):
    """h = relu(x + u * h), with batch norm on one side of it, then dropout that all steps share."""

    def __init__(self, cell: IndRNNCell, norm: SequenceNorm | None, norm_first: bool, dropout: float) -> None:
        super().__init__()
        self.cell, self.norm, self.norm_first, self.dropout = cell, norm, norm_first, dropout

    def forward(self, x: Tensor, call: Context) -> Tensor:
        if self.training:
            keep_within_bound(self.cell, "weight_hh", self.cell)
        if self.norm is not None and self.norm_first:
            x = self.norm(x, call.padding)
        rows = x.reshape(x.shape[0], math.prod(x.shape[1:-1]), x.shape[-1])
        state = next(call.initial_states).flatten(0, -2)
        y, state = scan(self.cell, rows, state, lengths=call.lengths, resets=call.resets)
        call.final_states.append(state.reshape(x.shape[1:]))
        y = y.reshape(x.shape)
        if self.norm is not None and not self.norm_first:
            y = self.norm(y, call.padding)
        return y if (mask := self._mask(y)) is None else y * mask

    def defer(self, pending: Pending, call: Context) -> Pending:
        """`forward` in as few kernels as may be. A last norm and the dropout are left to the next kernel."""
        if self.training:
            keep_within_bound(self.cell, "weight_hh", self.cell)
        norm, lengths = self.norm, call.lengths
        # Only the moments of whole sequences can be states, and a reset would zero those too.
        measure = norm is not None and norm.training and not norm.per_step
        if norm is not None and self.norm_first:
            x, _, moments = pending.run(lengths, measure=measure)
            pending = _normalised(norm, x, moments, call)
        measure = measure and not self.norm_first and call.resets is None
        y, state, moments = pending.run(lengths, self.cell, next(call.initial_states), call.resets, measure)
        call.final_states.append(state)
        pending = Pending(y) if norm is None or self.norm_first else _normalised(norm, y, moments, call)
        return pending._replace(mask=self._mask(y))

    def _mask(self, y: Tensor) -> Tensor | None:
        dropping = self.training and self.dropout
        return functional.dropout(y.new_ones(y.shape[1:]), self.dropout) if dropping else None


def _normalised(norm: SequenceNorm, x: Tensor, moments: Moments | None, call: Context) -> Pending:
    if moments is None and norm.training:
        return Pending(norm(x, call.padding))
    return Pending(x, norm.affine(moments and moments.pooled()))


class Chain(nn.Sequential):
    def forward(self, x: Tensor, call: Context) -> Tensor:  # type: ignore[override]
        pending = Pending(x)
        for part in self:
            if _can_defer(part, pending.x):
                pending = part.defer(pending, call)  # type: ignore[operator]
            else:
                pending = Pending(part(pending.value(call.lengths), call))
        return pending.value(call.lengths)


def _can_defer(part: nn.Module, x: Tensor) -> bool:
    """Tracers cannot follow a cell that is put together during the call; a watched part must be called."""
    if not is_plain_call() or not x.is_cpu or x.dim() != 3 or x.dtype is not torch.float32:
        return False
    stock = Full, Recurrence, IndRNNCell, SequenceNorm
    return all(type(m) in stock and "forward" not in vars(m) and not has_hooks(m) for m in part.modules())


class Residual(Chain):
    def forward(self, x: Tensor, call: Context) -> Tensor:  # type: ignore[override]
        return x + super().forward(x, call)


class Concatenating(Chain):
    def forward(self, x: Tensor, call: Context) -> Tensor:  # type: ignore[override]
        return torch.cat([x, super().forward(x, call)], -1)
