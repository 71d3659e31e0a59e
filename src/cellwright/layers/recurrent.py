"""A full layer from any cell."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Unpack

import torch
from torch import Tensor, nn
from torch.nn import functional

from cellwright.layers.stack import Options, Stack
from cellwright.scanning.job import unpack
from cellwright.scanning.recurrent_weights import recurrent_entries


class Recurrent(Stack):
    """Stacks cells from `make_cell(input_size, hidden_size)`, one for each layer and direction.

    The state starts as zeros of `hidden_size`, unless the cell has a method `initial_state(batch)`.
    The other arguments are those of `Stack`.

    Example:
        >>> layer = Recurrent(torch.nn.GRUCell, 8, 16, num_layers=2, bidirectional=True)
        >>> outputs, h = layer(torch.randn(100, 4, 8))
    """

    def __init__(
        self,
        make_cell: Callable[[int, int], nn.Module],
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        *,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        **options: Unpack[Options],
    ) -> None:
        if isinstance(make_cell, nn.Module):
            raise TypeError("make_cell must be a cell's class, or a function that builds one; got a cell")
        super().__init__(input_size, hidden_size, num_layers, batch_first, dropout, bidirectional, **options)
        self.cells = nn.ModuleList()
        for index in range(self.num_layers * self.directions):
            width = self.input_size if index < self.directions else self.output_size
            self.cells.append(cell := make_cell(width, self.hidden_size))
            self._container, states = self._start(cell, 1, next(cell.parameters(), torch.zeros(())))
            self.state_widths = tuple(state.shape[-1] for state in states)
            if self.weight_dropout:
                for number, (name, entries) in enumerate(
                    recurrent_entries(cell, width, self._container, states).items()
                ):
                    self.register_buffer(f"_recurrent_{index}_{number}", entries, persistent=False)
                    self.__dict__.setdefault("_masked", []).append(
                        (index, name, f"_recurrent_{index}_{number}")
                    )
        self._main_states = len(self.state_widths)
        self._zoneout_rates()

    def _start(self, cell: Any, batch: int, like: Tensor) -> tuple[type | None, list[Tensor]]:
        if hasattr(cell, "initial_state"):
            container, states = unpack(cell.initial_state(batch), "initial_state's result")
            if any(state.dim() != 2 or state.shape[0] != batch for state in states):
                raise ValueError(f"initial_state({batch}) must return tensors shaped ({batch}, width)")
            return container, [state.to(like) for state in states]
        zeros = like.new_zeros(batch, self.hidden_size)
        return (tuple, [zeros, zeros]) if isinstance(cell, nn.LSTMCell) else (None, [zeros])

    def _initial_states(self, index: int, x: Tensor) -> list[Tensor]:
        return self._start(self.cells[index], x.shape[1], x)[1]

    def _cell(self, index: int) -> tuple[Any, dict[str, Tensor]]:
        cell, weights = self.cells[index], {}
        if self.training and self.weight_dropout:
            for owner, name, entries in self._masked:  # type: ignore[union-attr]
                if owner == index:
                    weight = cell.get_parameter(name)
                    weights[name] = torch.where(
                        getattr(self, entries), functional.dropout(weight, self.weight_dropout), weight
                    )
        return cell, weights
