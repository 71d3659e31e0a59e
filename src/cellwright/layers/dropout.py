"""Dropout whose mask is cheap to draw."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional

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
