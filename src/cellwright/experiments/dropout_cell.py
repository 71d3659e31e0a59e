"""Dropout where Zaremba et al. (2014) advise against it."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from cellwright.layers.recurrent import initial_states
from cellwright.scanning.job import pack, unpack
from cellwright.tasks.recurrent import named_layers
from cellwright.tasks.settings.cells import UserCell


class NaiveDropout(nn.Module):
    """Runs a named cell on a state that has passed through dropout, with a fresh mask at each step."""

    def __init__(self, input_size: int, hidden_size: int, cell: str, rate: float) -> None:
        super().__init__()
        layer: Any = named_layers(cell, input_size, hidden_size)
        self.cell = layer.cells[0] if isinstance(cell, UserCell) else layer.cell(0)
        self.hidden_size, self.rate = hidden_size, rate
        # A language model gives a built-in cell one bias, but cannot see into this one.
        if not isinstance(cell, UserCell) and cell != "gru":
            self.cell.bias_hh = None

    def initial_state(self, batch: int) -> Any:
        return pack(*initial_states(self.cell, batch, self.hidden_size, next(self.parameters())))

    def forward(self, x: Tensor, state: Any) -> Any:
        container, parts = unpack(state, "the state")
        return self.cell(x, pack(container, [functional.dropout(p, self.rate, self.training) for p in parts]))
