"""Brings every form of a layer's input to (time, batch, features), and its output back."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from cellwright.scanning.checks import checked_lengths, checked_resets


class Batch(NamedTuple):
    x: Tensor
    lengths: Tensor | None
    resets: Tensor | None
    batched: bool = True
    batch_first: bool = False
    packed: PackedSequence | None = None
    places: Tensor | None = None  # of the packed rows among the padded ones

    def restore(self, y: Tensor) -> Any:
        """An output in the form of the input."""
        if self.packed is not None and self.places is not None:
            return PackedSequence(y.flatten(0, 1).index_select(0, self.places), *self.packed[1:])
        if not self.batched:
            return y.squeeze(1)
        return y.transpose(0, 1) if self.batch_first else y


def time_major(x: Any, lengths: Any, resets: Any, input_size: int, batch_first: bool) -> Batch:
    if isinstance(x, PackedSequence):
        return _unpacked(x, lengths, resets, input_size, batch_first)
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a tensor or a PackedSequence, not {type(x).__name__}")
    if x.dim() not in (2, 3):
        raise ValueError(f"x must have 3 dimensions, or 2 without a batch; got shape {tuple(x.shape)}")
    _check_width(x, input_size)
    resets, batched = checked_resets(resets, x.shape[:-1], x.device), x.dim() == 3
    if not batched:
        x, resets = x.unsqueeze(1), None if resets is None else resets.unsqueeze(1)
        lengths = None if lengths is None else torch.atleast_1d(torch.as_tensor(lengths))
    elif batch_first:
        x, resets = x.transpose(0, 1), None if resets is None else resets.t()
    return Batch(x, checked_lengths(lengths, x.shape[0], x.shape[1]), resets, batched, batch_first)


def _check_width(x: Tensor, input_size: int) -> None:
    if x.shape[-1] != input_size:
        raise ShapeError(f"x must have input_size = {input_size} features; got shape {tuple(x.shape)}")


class ShapeError(ValueError, RuntimeError):
    """torch.nn's layers raise RuntimeError for these mistakes, and code written for them may catch that."""


def _unpacked(x: PackedSequence, lengths: Any, resets: Any, input_size: int, batch_first: bool) -> Batch:
    """Gathers the rows into a padded tensor. Kernels skip padding, so it costs memory but no arithmetic."""
    if lengths is not None:
        raise ValueError("lengths cannot be given with a PackedSequence, which has its own")
    data, counts, order, _ = x
    if data.dim() != 2 or counts.sum() != len(data) or (counts[1:] > counts[:-1]).any():
        raise ShapeError(f"x is not a valid PackedSequence: its data has shape {tuple(data.shape)}")
    _check_width(data, input_size)
    steps, batch = len(counts), int(counts[0])
    step, rank = (torch.arange(batch, device="cpu") < counts[:, None]).nonzero().unbind(1)
    sequence = rank if order is None else order.cpu()[rank]
    places = (step * batch + sequence).to(data.device)

    def padded(rows: Tensor) -> Tensor:
        return (
            rows.new_zeros(steps * batch, *rows.shape[1:])
            .index_copy_(0, places, rows)
            .unflatten(0, (steps, batch))
        )

    if isinstance(resets, PackedSequence):
        resets = padded(checked_resets(resets.data, data.shape[:1], data.device))  # type: ignore[arg-type]
    elif resets is not None:
        resets = checked_resets(resets, (batch, steps) if batch_first else (steps, batch), data.device)
        resets = resets.t() if batch_first else resets
    return Batch(padded(data), torch.bincount(sequence, minlength=batch), resets, packed=x, places=places)
