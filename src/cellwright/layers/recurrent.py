"""A full layer from any cell."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Unpack

import torch
from torch import Tensor, nn

from cellwright.layers.arguments import checked_flag
from cellwright.layers.forms import Batch
from cellwright.layers.snapshots import snapshot_of
from cellwright.layers.stack import Options, Stack, quick_dropout
from cellwright.scanning.job import Job, attribute, call_step, unpack, with_restarts
from cellwright.scanning.recurrent_weights import recurrent_entries


class Recurrent(Stack):
    """Stacks cells from `make_cell(input_size, hidden_size)`, one for each layer and direction.

    The state starts, and restarts at `resets`, as zeros of `hidden_size`, unless the cell has a method
    `initial_state(batch)`.
    With `has_output`, a cell returns `(output, state)`, whose output is one tensor shaped (batch, width).
    The other arguments are those of `Stack`.

    Example:
        >>> layer = Recurrent(torch.nn.GRUCell, 8, 16, num_layers=2, bidirectional=True)
        >>> outputs, h = layer(torch.randn(100, 4, 8))
    """

    _starts_differ = True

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
        has_output: bool = False,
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
            shapes = tuple(tuple(state.shape[1:]) for state in states)
            if index and shapes != self.state_shapes:
                raise ValueError(f"make_cell gave states of the shapes {self.state_shapes}, then {shapes}")
            self.state_shapes = shapes
            if checked_flag("has_output", has_output) and not index:
                self._output_width = self._find_output_width()
        if not has_output and len(self.state_shapes[0]) != 1:
            raise ValueError(
                "a layer outputs its first state, which must be shaped (batch, width); see has_output"
            )
        self._main_states = len(self.state_shapes)
        self._zoneout_rates()
        self._recurrent: list[dict[str, Tensor | None]] = []
        if self.weight_dropout:
            self._recurrent = self.recurrent_entries()

    def _example(self, index: int) -> Job:
        """One step of two sequences, for cell number `index` alone."""
        cell = self.cells[index]
        like = next(cell.parameters(), torch.zeros(()))
        x, states = like.new_zeros(1, 2, self._input_width(index)), self._initial_states(index, like, 2)
        return Job(
            cell, call_step, (None, self._container, "own" if self._output_width else "first"), [x], states
        )

    def _find_output_width(self) -> int:
        job = self._example(0)
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            trial = snapshot_of(job.cell)  # as a step may update buffers
            outputs, _, structure, _ = call_step(
                trial, [job.inputs[0][0]], job.states, None, self._container, "own"
            )
        if structure is not None or outputs[0].dim() != 2:
            raise ValueError("with has_output, a layer's cell must output one tensor shaped (batch, width)")
        return outputs[0].shape[1]

    def recurrent_entries(self) -> list[dict[str, Tensor | None]]:
        """For each cell and parameter, the entries that multiply the state; None if all do."""
        return [recurrent_entries(self._example(index)) for index in range(len(self.cells))]

    def job(self, index: int, x: Tensor, batch: Batch, given: Sequence[Sequence[Tensor]]) -> Job:
        return with_restarts(super().job(index, x, batch, given))

    def _initial_states(self, index: int, x: Tensor, batch: int) -> list[Tensor]:
        return initial_states(self.cells[index], batch, self.hidden_size, x)[1]

    def _cell(self, index: int) -> tuple[Any, dict[str, Tensor]]:
        cell, weights = self.cells[index], {}
        if self.training and self.weight_dropout:
            if not self._recurrent:  # a schedule has raised the rate from zero
                self._recurrent = self.recurrent_entries()
            for name, entries in self._recurrent[index].items():
                weight = attribute(cell, name)
                weights[name] = quick_dropout(weight, self.weight_dropout)
                if entries is not None:
                    weights[name] = torch.where(entries.to(weight.device), weights[name], weight)
        return cell, weights


def initial_states(cell: Any, batch: int, hidden_size: int, like: Tensor) -> tuple[type | None, list[Tensor]]:
    """The container of a cell's state and its first tensors, with the device and float dtype of `like`."""
    if not hasattr(cell, "initial_state"):
        zeros = like.new_zeros(batch, hidden_size)
        return (tuple, [zeros, zeros]) if isinstance(cell, nn.LSTMCell) else (None, [zeros])
    container, states = unpack(cell.initial_state(batch), "initial_state's result")
    if any(state.shape[:1] != (batch,) for state in states):
        raise ValueError(f"initial_state({batch}) must return tensors shaped ({batch}, ...)")
    return container, [state.to(like if state.is_floating_point() else like.device) for state in states]
