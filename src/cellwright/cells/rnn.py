"""The plain recurrent cell, and its ReLU form that starts as the identity."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from cellwright.cells.base import Cell, Mask


class RNNCell(Cell):
    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True, nonlinearity: str = "tanh", **factory: Any
    ) -> None:
        if nonlinearity not in ("tanh", "relu"):
            raise ValueError(f"nonlinearity must be 'tanh' or 'relu'; got {nonlinearity!r}")
        super().__init__(input_size, hidden_size)
        self.nonlinearity = nonlinearity
        self.add_gates(factory, 1, bias)
        RNNCell.reset_parameters(self)

    def forward(self, x: Tensor, h: Tensor, mask: Mask = 1) -> Tensor:
        total = linear(x, self.weight_ih, self.bias_ih) + linear(h * mask, self.weight_hh, self.bias_hh)
        return torch.tanh(total) if self.nonlinearity == "tanh" else torch.relu(total)


class IRNNCell(RNNCell):
    """Le, Jaitly and Hinton (2015). A `scale` below one shortens the memory."""

    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True, scale: float = 1.0, **factory: Any
    ) -> None:
        super().__init__(input_size, hidden_size, bias, "relu", **factory)
        self.scale = scale
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            nn.init.zeros_(parameter)
        nn.init.normal_(self.weight_ih, std=0.001)
        self.weight_hh.detach().fill_diagonal_(self.scale)
