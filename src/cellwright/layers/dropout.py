"""Dropout as modules: one whose mask is cheap to draw, and one on a cell's state."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from cellwright.layers.recurrent import initial_states
from cellwright.layers.stack import quick_dropout
from cellwright.scanning.job import pack, unpack


class Dropout(nn.Dropout):
    """On the CPU, the rate is rounded to a multiple of 1 / 65536."""

    def forward(self, x: Tensor) -> Tensor:
        return quick_dropout(x, self.p) if self.training else x


class NaiveDropout(nn.Module):
    """Runs a cell on a state with a fresh mask at each step, which Zaremba et al. (2014) advise against."""

    def __init__(self, cell: nn.Module, hidden_size: int, rate: float) -> None:
        super().__init__()
        self.cell, self.hidden_size, self.rate = cell, hidden_size, rate

    def initial_state(self, batch: int) -> Any:
        return pack(*initial_states(self.cell, batch, self.hidden_size, next(self.parameters())))

    def forward(self, x: Tensor, state: Any) -> Any:
        container, parts = unpack(state, "the state")
        return self.cell(x, pack(container, [functional.dropout(p, self.rate, self.training) for p in parts]))
