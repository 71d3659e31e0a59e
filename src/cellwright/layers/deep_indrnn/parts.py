"""The parts of a deep IndRNN. Each maps x, shaped (time, batch, ..., channels), given the `Call`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from cellwright.cells import IndRNNCell
from cellwright.layers.bounds import keep_within_bound
from cellwright.layers.deep_indrnn.norm import SequenceNorm
from cellwright.scanning import scan


class Call(NamedTuple):
    """What the parts share during one call. In an image, each pixel is a sequence of its own."""

    padding: Tensor | None  # broadcasts to x
    lengths: Tensor | None  # of each pixel's sequence
    resets: Tensor | None  # likewise
    initial_states: Iterator[Tensor]  # each recurrence takes the next, shaped like a step of its x
    final_states: list[Tensor]


class Full(nn.Linear):
    """Full input connections."""

    def forward(self, x: Tensor, call: Call) -> Tensor:  # type: ignore[override]
        return super().forward(x)


class Convolution(nn.Conv2d):
    """Input connections within each frame, which keeps its size."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int, **options: Any) -> None:
        super().__init__(in_channels, out_channels, kernel_size, padding="same", **options)

    def forward(self, x: Tensor, call: Call) -> Tensor:  # type: ignore[override]
        frames = super().forward(x.flatten(0, 1).movedim(-1, 1))
        return frames.movedim(1, -1).unflatten(0, x.shape[:2])


class Recurrence(nn.Module):
    """h = relu(x + u * h), with batch norm on one side of it, then dropout that all steps share."""

    def __init__(self, cell: IndRNNCell, norm: SequenceNorm | None, norm_first: bool, dropout: float) -> None:
        super().__init__()
        self.cell, self.norm, self.norm_first, self.dropout = cell, norm, norm_first, dropout

    def forward(self, x: Tensor, call: Call) -> Tensor:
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
        if self.training and self.dropout:
            y = y * functional.dropout(y.new_ones(y.shape[1:]), self.dropout)
        return y


class Chain(nn.Sequential):
    def forward(self, x: Tensor, call: Call) -> Tensor:  # type: ignore[override]
        for part in self:
            x = part(x, call)
        return x


class Residual(Chain):
    def forward(self, x: Tensor, call: Call) -> Tensor:  # type: ignore[override]
        return x + super().forward(x, call)


class Concatenating(Chain):
    def forward(self, x: Tensor, call: Call) -> Tensor:  # type: ignore[override]
        return torch.cat([x, super().forward(x, call)], -1)
