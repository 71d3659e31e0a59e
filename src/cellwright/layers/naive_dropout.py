"""Dropout where Zaremba et al. (2014) advise against it."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from cellwright.layers.recurrent import initial_states
from cellwright.scanning.job import pack, unpack


class NaiveDropout(nn.Module):
    """Runs a cell on a state that has passed through dropout, with a fresh mask at each step."""

    def __init__(self, cell: nn.Module, hidden_size: int, rate: float) -> None:
        super().__init__()
        self.cell, self.hidden_size, self.rate = cell, hidden_size, rate

    def initial_state(self, batch: int) -> Any:
        return pack(*initial_states(self.cell, batch, self.hidden_size, next(self.parameters())))

    def forward(self, x: Tensor, state: Any) -> Any:
        container, parts = unpack(state, "the state")
        return self.cell(x, pack(container, [functional.dropout(p, self.rate, self.training) for p in parts]))
