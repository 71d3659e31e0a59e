"""The simple recurrent unit of Lei et al. (2018)."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from cellwright.cells.base import Cell, Mask


class SRUCell(Cell):
    """The state is (h, c), and only c is read.

    `weight_ih` holds f, r, the candidate and, if the widths differ, x's projection.
    """

    state_names, gate_names = ("h", "c"), ("forget", "reset")
    outputs_only = 1

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        highway_bias: float = 0.0,
        forget_bias: float | None = None,
        chrono: int | None = None,
        **factory: Any,
    ) -> None:
        if highway_bias and not bias:
            raise ValueError("highway_bias needs bias=True")
        super().__init__(input_size, hidden_size, (hidden_size, hidden_size))
        self.highway_bias, self.forget_bias, self.chrono = highway_bias, forget_bias, chrono
        rows, gates = (3 if input_size == hidden_size else 4) * hidden_size, 2 * hidden_size
        self.add_parameters(
            factory, weight_ih=(rows, input_size), weight_hh=(gates,), bias_ih=bias and (gates,)
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        # Each product keeps its input's variance; a gate's two terms share it.
        bound = math.sqrt(3 / self.weight_ih.shape[1])
        nn.init.uniform_(self.weight_ih, -bound, bound).detach()[: 2 * self.hidden_size].mul_(math.sqrt(0.5))
        nn.init.uniform_(self.weight_hh, -math.sqrt(1.5), math.sqrt(1.5))
        if self.bias_ih is not None:
            nn.init.zeros_(self.bias_ih)
            self.set_gate_bias(1, self.highway_bias)
        self.set_memory(keep=0)

    def forward(self, x: Tensor, state: tuple[Tensor, Tensor], mask: Mask = 1) -> tuple[Tensor, Tensor]:
        _, c = state
        a_f, a_r, candidate, *projected = linear(x, self.weight_ih).split(self.hidden_size, -1)
        gates = torch.cat([a_f, a_r], -1) + self.weight_hh * (c * mask).repeat(1, 2)
        f, r = torch.sigmoid(gates if self.bias_ih is None else gates + self.bias_ih).chunk(2, -1)
        c = f * c + (1 - f) * candidate
        skip = (projected[0] if projected else x) * math.sqrt(1 + 2 * math.exp(self.highway_bias))
        return r * c + (1 - r) * skip, c
