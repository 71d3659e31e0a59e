"""How the parts of a deep IndRNN are connected."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import nn

from cellwright.cells import IndRNNCell
from cellwright.layers.deep_indrnn.norm import SequenceNorm
from cellwright.layers.deep_indrnn.parts import Chain, Concatenating, Convolution, Full, Recurrence, Residual


class Design(NamedTuple):
    """What all the layers of one stack have in common."""

    norm: str | None
    norm_first: bool
    dropout: float
    kernel_size: int | None
    max_steps: int | None
    max_gain: float
    factory: dict[str, Any]

    def connections(self, inputs: int, outputs: int) -> nn.Module:
        bias = self.norm is None or not self.norm_first  # batch norm would subtract it again
        if self.kernel_size is None:
            return Full(inputs, outputs, bias=bias, **self.factory)
        return Convolution(inputs, outputs, self.kernel_size, bias=bias, **self.factory)

    def recurrence(self, width: int, last: bool = False) -> nn.Module:
        cell = IndRNNCell(
            None, width, max_steps=self.max_steps, max_gain=self.max_gain, last=last, **self.factory
        )
        norm = None if self.norm is None else SequenceNorm(width, self.norm == "step", **self.factory)
        return Recurrence(cell, norm, self.norm_first, 0 if last else self.dropout)

    def layer(self, inputs: int, outputs: int, last: bool = False) -> list[nn.Module]:
        return [self.connections(inputs, outputs), self.recurrence(outputs, last)]


def plain(design: Design, input_size: int, width: int, layers: int) -> Chain:
    parts = []
    for layer in range(layers):
        parts += design.layer(width if layer else input_size, width, last=layer == layers - 1)
    return Chain(*parts)


def residual(design: Design, input_size: int, width: int, layers: int) -> Chain:
    """Blocks of two layers, x + F(F(x)) with F = recurrence then connections, and one last recurrence."""
    if layers % 2 == 0:
        raise ValueError(f"num_layers of a residual stack must be odd: two a block, and one; got {layers}")

    def half_block() -> list[nn.Module]:
        return [design.recurrence(width), design.connections(width, width)]

    stem = design.connections(input_size, width)
    blocks = [Residual(*half_block(), *half_block()) for _ in range(layers // 2)]
    return Chain(stem, *blocks, design.recurrence(width, last=True))


def dense(design: Design, input_size: int, growth: int, blocks: Sequence[int]) -> Chain:
    """Each dense layer adds `growth` channels to its input; a transition after each block halves them."""
    width = 6 * growth
    parts = design.layer(input_size, width)
    for number, layers in enumerate(blocks, 1):
        for _ in range(layers):
            parts.append(Concatenating(*design.layer(width, 4 * growth), *design.layer(4 * growth, growth)))
            width += growth
        parts += design.layer(width, width // 2, last=number == len(blocks))
        width //= 2
    return Chain(*parts)
