"""The independently recurrent cell of Li et al. (2018): each unit hears only its own past."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from cellwright.cells.base import Cell, Mask


class IndRNNCell(Cell):
    """h = relu(Wx + b + u * h). With `input_size=None` there is no W or b: x arrives `hidden_size` wide.

    Over `max_steps` steps a gradient grows by at most `max_gain`, which bounds u; without `max_steps`
    the bound is 1. A `last` cell, one that is read only at the end, starts with every u near 1.
    """

    def __init__(
        self,
        input_size: int | None,
        hidden_size: int,
        bias: bool = True,
        max_steps: int | None = None,
        max_gain: float = 2.0,
        last: bool = False,
        nonlinearity: str = "relu",
        **factory: Any,
    ) -> None:
        if (max_steps is not None and max_steps < 1) or max_gain < 1:
            raise ValueError(f"max_steps and max_gain must be at least 1; got {max_steps} and {max_gain}")
        if nonlinearity not in ("relu", "tanh", "identity"):
            raise ValueError(f"nonlinearity must be 'relu', 'tanh' or 'identity'; got {nonlinearity!r}")
        super().__init__(input_size, hidden_size)
        self.max_steps, self.last, self.nonlinearity = max_steps, last, nonlinearity
        self.bound = 1.0 if max_steps is None else max_gain ** (1 / max_steps)
        weight_ih = False if input_size is None else (hidden_size, input_size)
        bias_ih = bias and input_size is not None and (hidden_size,)
        self.add_parameters(factory, weight_ih=weight_ih, weight_hh=(hidden_size,), bias_ih=bias_ih)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        long_memory = self.last and self.max_steps is not None
        u = nn.init.uniform_(self.weight_hh, 1 / self.bound if long_memory else 0, self.bound).detach()
        if self.input_size is not None:
            # A unit sums about 1 / (1 - u^2) inputs; scaling its weights by that keeps it of order one.
            bound = math.sqrt(3 / self.input_size)
            share = (1 - u * u).clamp(min=1 / (self.max_steps or 1000)).sqrt()
            nn.init.uniform_(self.weight_ih, -bound, bound).detach().mul_(share[:, None])
        if self.bias_ih is not None:
            nn.init.zeros_(self.bias_ih)

    def forward(self, x: Tensor, h: Tensor, mask: Mask = 1) -> Tensor:
        # The gradient passes the clamp, or a weight that an optimiser pushed outside could never return.
        u = self.weight_hh.expand_as(h)
        u = u.detach().clamp(-self.bound, self.bound) + (u - u.detach())
        total = (x if self.input_size is None else linear(x, self.weight_ih, self.bias_ih)) + u * (h * mask)
        return total if self.nonlinearity == "identity" else getattr(torch, self.nonlinearity)(total)
