"""One kernel for a whole layer: the previous norm and dropout, the connections, the recurrence, the moments.

Alone, each of these is a pass over a tensor that outgrows the caches, and the norm's are several.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from cellwright.layers.deep_indrnn.norm import Affine, Moments
from cellwright.scanning import scan


class Pending(NamedTuple):
    """`x`, shaped (time, rows, channels), and what is still to be done to it, in this order."""

    x: Tensor
    affine: Affine | None = None
    mask: Tensor | None = None  # shaped like one step
    connections: tuple[Tensor, Tensor | None] | None = None  # weight and bias

    def value(self, lengths: Tensor | None) -> Tensor:
        if self.affine is None and self.mask is None and self.connections is None:
            return self.x
        return self.run(lengths)[0]

    def run(
        self,
        lengths: Tensor | None,
        cell: nn.Module | None = None,
        state: Tensor | None = None,
        resets: Tensor | None = None,
        measure: bool = False,
    ) -> tuple[Tensor, Tensor, Moments | None]:
        """Does what is pending, then any recurrence. Returns the outputs, the final state and, if asked
        to `measure`, the outputs' moments, which `resets` would erase.
        """
        steps, rows, width = self.x.shape
        zeros = self.x.new_zeros(rows, width if self.connections is None else len(self.connections[0]))
        inputs, states = [self.x], [zeros if state is None else state]
        if self.mask is not None:
            inputs.append(self.mask.expand(steps, -1, -1))
        if measure:
            shares = 1 / torch.arange(1, steps + 1).to(self.x)
            inputs.append(shares[:, None, None].expand(-1, rows, -1))
            states += [zeros, zeros]
        step: Any = _Step(self.affine, self.mask is not None, self.connections, cell)
        y, (final, *sums) = scan(step, tuple(inputs), tuple(states), lengths=lengths, resets=resets)
        if not measure:
            return y, final, None
        counts = zeros.new_full((rows, 1), steps) if lengths is None else lengths[:, None].to(zeros)
        return y, final, Moments(counts, sums[0], sums[1] / counts.clamp(min=1))


class _Step(NamedTuple):
    affine: Affine | None
    masked: bool
    connections: tuple[Tensor, Tensor | None] | None
    cell: nn.Module | None

    def __call__(self, inputs: tuple[Tensor, ...], states: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        x = inputs[0] if self.affine is None else self.affine.apply(inputs[0])
        if self.masked:
            x = x * inputs[1]
        if self.connections is not None:
            x = linear(x, *self.connections)
        h = x if self.cell is None else self.cell(x, states[0])
        if len(states) == 1:
            return (h,)
        # Welford's update: a plain sum of squares would lose a small variance beside a large mean.
        (_, mean, squares), share = states, inputs[-1]
        change = h - mean
        return h, mean + share * change, squares + (1 - share) * change * change
