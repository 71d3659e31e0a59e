"""Layers for the ONNX nodes that need more than ours do: a reverse pass alone, or stored arguments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from cellwright.layers import GRU, LSTM, RNN, Stack
from cellwright.layers.arguments import ShapeError
from cellwright.layers.forms import Batch
from cellwright.scanning.job import Job


class Imported(Stack):
    """The stored states, each (directions, batch or 1, width), and lengths serve a call that gives none.

    Resets go to the stored states.
    """

    reverse, _starts_differ = False, True
    initial_h: Tensor | None
    initial_c: Tensor | None
    sequence_lens: Tensor | None

    def forward(self, input: Any, hx: Any = None, lengths: Any = None, resets: Any = None) -> tuple[Any, Any]:
        if lengths is None and not isinstance(input, PackedSequence):
            lengths = self.sequence_lens
        return super().forward(input, hx, lengths=lengths, resets=resets)

    def job(self, index: int, x: Tensor, batch: Batch, given: Sequence[Sequence[Tensor]]) -> Job:
        job = super().job(index, x, batch, given)
        if job.resets is not None and (self.initial_h is not None or self.initial_c is not None):
            job = job._replace(restarts=self._starts(index, x, batch))
        return job._replace(reverse=True) if self.reverse else job

    def _initial_states(self, index: int, x: Tensor, batch: int) -> list[Tensor]:
        states = super()._initial_states(index, x, batch)
        for position, stored in enumerate([self.initial_h, self.initial_c]):
            if stored is not None:
                if stored.shape[1] not in (1, batch):
                    problem = f"the file's initial state is for {stored.shape[1]} sequences"
                    raise ShapeError(f"{problem}; give hx and no resets, or a batch of that size")
                states[position] = stored[index].to(x).expand_as(states[position])
        return states

    def has_stock_equations(self) -> bool:
        return False


class ImportedRNN(Imported, RNN):
    pass


class ImportedGRU(Imported, GRU):
    pass


class ImportedLSTM(Imported, LSTM):
    pass
