"""Dropout as modules: one whose mask is cheap to draw, and one on a cell's state."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from cellwright.layers.recurrent import initial_states
from cellwright.scanning.job import pack, unpack

_LEVELS = 1 << 16


class Dropout(nn.Dropout):
    """On the CPU, cuts each 64-bit draw into four. The rate is therefore a multiple of 1 / 65536."""

    def forward(self, x: Tensor) -> Tensor:
        dropped = round(self.p * _LEVELS)
        if not (self.training and x.is_cpu and 0 < dropped < _LEVELS):
            return functional.dropout(x, self.p, self.training)
        bits = torch.empty(-(-x.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
        draws = bits.view(torch.int16)[: x.numel()].view(x.shape)
        # Arithmetic on floats, because PyTorch's comparisons and boolean masks are not vectorised.
        kept = draws.float().sub_(dropped - _LEVELS // 2 - 1).clamp_(0, 1)
        return x * kept.mul_(_LEVELS / (_LEVELS - dropped)).to(x.dtype)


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
