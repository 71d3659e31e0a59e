"""A full layer from any cell."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Unpack

import torch
from torch import Tensor, nn
from torch.nn import functional

from cellwright.layers.forms import Batch
from cellwright.layers.stack import Options, Stack
from cellwright.scanning.job import Job, attribute, unpack
from cellwright.scanning.recurrent_weights import recurrent_entries
from cellwright.scanning.restarts import with_restarts


class Recurrent(Stack):
    """Stacks cells from `make_cell(input_size, hidden_size)`, one for each layer and direction.

    The state starts, and restarts at `resets`, as zeros of `hidden_size`, unless the cell has a method
    `initial_state(batch)`.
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
        if isinstance(make_cell, nn.Module) or not callable(make_cell):
            kind = type(make_cell).__name__
            raise TypeError(f"make_cell must be a cell's class or a function that builds one; got a {kind}")
        super().__init__(input_size, hidden_size, num_layers, batch_first, dropout, bidirectional, **options)
        self.cells = nn.ModuleList()
        for index in range(self.num_layers * self.directions):
            cell = make_cell(self._input_width(index), self.hidden_size)
            if not isinstance(cell, nn.Module):
                raise TypeError(f"make_cell must return a module, not {type(cell).__name__}")
            self.cells.append(cell)
            self._container, states = initial_states(
                cell, 1, self.hidden_size, torch.empty((), device="meta")
            )
            widths = tuple(state.shape[1] for state in states)
            if index and widths != self.state_widths:
                raise ValueError(f"make_cell gave states of the widths {self.state_widths}, then {widths}")
            self.state_widths = widths
        self._main_states = len(self.state_widths)
        self._zoneout_rates()
        self._recurrent: list[dict[str, Tensor | None]] = []
        if self.weight_dropout:
            self._recurrent = self.recurrent_entries()

    def recurrent_entries(self) -> list[dict[str, Tensor | None]]:
        """For each cell and parameter, the entries that multiply the state; None if all do."""
        return [
            recurrent_entries(cell, self._input_width(index), self._container, self.state_widths)
            for index, cell in enumerate(self.cells)
        ]

    def job(self, index: int, x: Tensor, batch: Batch, given: Sequence[Sequence[Tensor]]) -> Job:
        return with_restarts(super().job(index, x, batch, given))

    def _initial_states(self, index: int, x: Tensor) -> list[Tensor]:
        return initial_states(self.cells[index], x.shape[1], self.hidden_size, x)[1]

    def _cell(self, index: int) -> tuple[Any, dict[str, Tensor]]:
        cell, weights = self.cells[index], {}
        if self.training and self.weight_dropout:
            if not self._recurrent:  # a schedule has raised the rate from zero
                self._recurrent = self.recurrent_entries()
            for name, entries in self._recurrent[index].items():
                weight = attribute(cell, name)
                weights[name] = functional.dropout(weight, self.weight_dropout)
                if entries is not None:
                    weights[name] = torch.where(entries.to(weight.device), weights[name], weight)
        return cell, weights


def initial_states(cell: Any, batch: int, hidden_size: int, like: Tensor) -> tuple[type | None, list[Tensor]]:
    """The container of a cell's state and its first tensors, with the device and float dtype of `like`."""
    if not hasattr(cell, "initial_state"):
        zeros = like.new_zeros(batch, hidden_size)
        return (tuple, [zeros, zeros]) if isinstance(cell, nn.LSTMCell) else (None, [zeros])
    container, states = unpack(cell.initial_state(batch), "initial_state's result")
    if any(state.dim() != 2 or state.shape[0] != batch for state in states):
        raise ValueError(f"initial_state({batch}) must return tensors shaped ({batch}, width)")
    return container, [state.to(like if state.is_floating_point() else like.device) for state in states]
