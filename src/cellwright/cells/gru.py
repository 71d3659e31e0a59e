"""Gated recurrent units."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from cellwright.cells.base import Cell, Mask


class GRUCell(Cell):
    """The reset gate acts after the recurrent product, as in PyTorch, or before it (Cho et al., 2014)."""

    gate_names = "reset", "keep"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        reset_after: bool = True,
        forget_bias: float | None = None,
        chrono: int | None = None,
        **factory: Any,
    ) -> None:
        super().__init__(input_size, hidden_size)
        self.reset_after, self.forget_bias, self.chrono = reset_after, forget_bias, chrono
        self.add_gates(factory, 3, bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.set_memory(keep=1)

    def forward(self, x: Tensor, h: Tensor, mask: Mask = 1) -> Tensor:
        sizes = [2 * self.hidden_size, self.hidden_size]
        x_gates, x_new = linear(x, self.weight_ih, self.bias_ih).split(sizes, -1)
        if self.reset_after:
            h_gates, h_new = linear(h * mask, self.weight_hh, self.bias_hh).split(sizes, -1)
            reset, keep = torch.sigmoid(x_gates + h_gates).chunk(2, -1)
            new = torch.tanh(x_new + reset * h_new)
        else:
            w_gates, w_new = self.weight_hh.split(sizes)
            b_gates, b_new = (None, None) if self.bias_hh is None else self.bias_hh.split(sizes)
            reset, keep = torch.sigmoid(x_gates + linear(h * mask, w_gates, b_gates)).chunk(2, -1)
            new = torch.tanh(x_new + linear(reset * h * mask, w_new, b_new))
        return (1 - keep) * new + keep * h


class MinGRUCell(Cell):
    """Feng et al. (2024): neither the gate nor the candidate sees the state."""

    recurrent_weights, gate_names = (), ("write",)

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        forget_bias: float | None = None,
        chrono: int | None = None,
        **factory: Any,
    ) -> None:
        super().__init__(input_size, hidden_size)
        self.forget_bias, self.chrono = forget_bias, chrono
        self.add_parameters(
            factory, weight_ih=(2 * hidden_size, input_size), bias_ih=bias and (2 * hidden_size,)
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.set_memory(keep=None, write=0)

    def forward(self, x: Tensor, h: Tensor, mask: Mask = 1) -> Tensor:
        gate, candidate = linear(x, self.weight_ih, self.bias_ih).chunk(2, -1)
        z = torch.sigmoid(gate)
        return (1 - z) * h + z * candidate
