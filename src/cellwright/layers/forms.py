"""Brings every form of a layer's input to (time, batch, features), and its output back."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence

from cellwright.layers.arguments import ShapeError
from cellwright.scanning.arguments import as_tensor, checked_lengths, checked_resets
from cellwright.scanning.choice import is_plain_call


class Batch(NamedTuple):
    x: Tensor
    lengths: Tensor | None
    resets: Tensor | None
    batched: bool = True
    batch_first: bool = False
    packed: PackedSequence | None = None
    places: Tensor | None = None  # of the packed rows among the padded ones
    steps: int | None = None  # if x still holds packed rows, as a `Job` may

    @property
    def size(self) -> int:
        return self.x.shape[1] if self.steps is None or self.lengths is None else self.lengths.shape[0]

    def at_every_step(self, values: Tensor) -> Tensor:
        """One for each sequence, laid out as x is."""
        if self.steps is None or self.packed is None:
            return values.expand(self.x.shape[0], *values.shape)
        return values.index_select(0, _rows(self.packed.batch_sizes)[1].to(values.device))[:, None]

    def order(self) -> tuple[Tensor | None, Tensor | None]:
        """What puts the caller's sequences in the order of the rows, and what puts them back."""
        return (None, None) if self.steps is None or self.packed is None else self.packed[2:]

    def dropout(self, x: Tensor, rate: float) -> Tensor:
        """Draws for the rows that torch.nn draws for, so that a seed gives the same mask."""
        if self.places is None:
            return functional.dropout(x, rate)
        rows = x.flatten(0, 1)
        dropped = functional.dropout(rows.index_select(0, self.places), rate)
        return rows.index_copy(0, self.places, dropped).view_as(x)

    def restore(self, y: Tensor) -> Any:
        """An output in the form of the input."""
        if self.packed is not None and self.places is not None:
            return PackedSequence(y.flatten(0, 1).index_select(0, self.places), *self.packed[1:])
        if self.packed is not None:
            return PackedSequence(y.squeeze(1), *self.packed[1:])
        if not self.batched:
            return y.squeeze(1)
        return y.transpose(0, 1) if self.batch_first else y


def time_major(
    x: Any, lengths: Any, resets: Any, input_size: int, batch_first: bool, pixel_axes: int = 0
) -> Batch:
    """`pixel_axes` is the number of axes after the features: two in a sequence of images."""
    if type(x) is Tensor and lengths is None and resets is None and not (pixel_axes or x.is_nested):
        shape = x.shape
        if len(shape) == 3 and shape[2] == input_size:  # the usual call, which needs none of what follows
            return Batch(x.transpose(0, 1) if batch_first else x, None, None, True, batch_first)
    if isinstance(x, PackedSequence):
        _check_packed_call(x, lengths, input_size, pixel_axes)
        return _unpacked(x, resets, batch_first)
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a tensor or a PackedSequence, not {type(x).__name__}")
    if x.is_nested:
        raise TypeError("x cannot be a nested tensor; pad it and give lengths")
    leading = x.dim() - pixel_axes - 1
    if leading not in (1, 2):
        expected = f"{3 + pixel_axes} dimensions, or {2 + pixel_axes} without a batch"
        raise ValueError(f"x must have {expected}; got shape {tuple(x.shape)}")
    _check_width(x, input_size, pixel_axes)
    resets, batched = checked_resets(resets, x.shape[:leading], x.device), leading == 2
    if not batched:
        x, resets = x.unsqueeze(1), None if resets is None else resets.unsqueeze(1)
        lengths = None if lengths is None else torch.atleast_1d(as_tensor(lengths, "lengths"))
    elif batch_first:
        x, resets = x.transpose(0, 1), None if resets is None else resets.t()
    return Batch(x, checked_lengths(lengths, x.shape[0], x.shape[1]), resets, batched, batch_first)


def as_rows(x: Any, lengths: Any, resets: Any, input_size: int, batch_first: bool) -> Batch:
    """As `time_major`, but a packed sequence stays packed wherever kernels can read it so."""
    if not isinstance(x, PackedSequence) or not (x.data.is_cpu and is_plain_call()):
        return time_major(x, lengths, resets, input_size, batch_first)
    _check_packed_call(x, lengths, input_size, 0)
    data, counts, order, _ = x
    if resets is not None:
        resets = _resets_of_packed(x, resets, batch_first)
        if resets.dim() == 2:
            step, rank = _rows(counts)
            resets = resets[step, rank if order is None else order[rank]]
        resets = resets[:, None]
    ended = torch.bincount(counts, minlength=int(counts[0]) + 1)[1:]  # steps with so many sequences
    return Batch(data[:, None], ended.flip(0).cumsum(0).flip(0), resets, packed=x, steps=len(counts))


def _rows(counts: Tensor) -> tuple[Tensor, Tensor]:
    """Each packed row's step, and its sequence's rank by length."""
    step = torch.repeat_interleave(counts)
    return step, torch.arange(len(step), device="cpu") - (counts.cumsum(0) - counts)[step]


def _check_packed_call(x: PackedSequence, lengths: Any, input_size: int, pixel_axes: int) -> None:
    _check_packing(x, 2 + pixel_axes)
    _check_width(x.data, input_size, pixel_axes)
    if lengths is not None:
        raise ValueError("lengths cannot be given with a PackedSequence, which has its own")


def _resets_of_packed(x: PackedSequence, resets: Any, batch_first: bool) -> Tensor:
    """One for each packed row, or else shaped (time, batch)."""
    if isinstance(resets, PackedSequence):
        if not all(map(_same, resets[1:3], x[1:3])):
            raise ValueError("resets must be packed with the same lengths and order as x")
        return checked_resets(resets.data, x.data.shape[:1], x.data.device)  # type: ignore[return-value]
    shape = x.batch_sizes.shape[0], int(x.batch_sizes[0])
    resets = checked_resets(resets, shape[::-1] if batch_first else shape, x.data.device)
    return resets.t() if batch_first else resets


def outline(x: Any, input_size: int, batch_first: bool) -> Batch:
    """Checks an input as `time_major` does, and gives its shape, without unpacking it."""
    if not isinstance(x, PackedSequence):
        return time_major(x, None, None, input_size, batch_first)
    _check_packed_call(x, None, input_size, 0)
    return Batch(x.data[0].expand(len(x.batch_sizes), int(x.batch_sizes[0]), -1), None, None)


def _check_width(x: Tensor, input_size: int, pixel_axes: int) -> None:
    if x.shape[-1 - pixel_axes] != input_size:
        raise ShapeError(f"x must have input_size = {input_size} features; got shape {tuple(x.shape)}")


def _unpacked(x: PackedSequence, resets: Any, batch_first: bool) -> Batch:
    """Gathers the rows into a padded tensor, for a tracer or a GPU."""
    data, counts, order, _ = x
    # To torch.jit.trace, an int would be a constant.
    batch: Any = counts[0] if torch.jit.is_tracing() else int(counts[0])
    steps = counts.shape[0]
    step, rank = (torch.arange(batch, device="cpu") < counts[:, None]).nonzero().unbind(1)
    sequence = rank if order is None else order.cpu()[rank]
    places = (step * batch + sequence).to(data.device)

    def padded(rows: Tensor) -> Tensor:
        zeros = rows.new_zeros(steps * batch, *rows.shape[1:])
        return zeros.index_copy(0, places, rows).unflatten(0, (steps, batch))

    if resets is not None:
        resets = _resets_of_packed(x, resets, batch_first)
        resets = padded(resets) if resets.dim() == 1 else resets
    return Batch(padded(data), torch.bincount(sequence), resets, packed=x, places=places)


def _check_packing(x: PackedSequence, dimensions: int) -> None:
    data, counts, order, _ = x
    sizes = counts.tolist() if counts.dim() == 1 else []
    if not sizes or sizes[-1] < 1 or sizes != sorted(sizes, reverse=True):
        raise ShapeError("x is not a valid PackedSequence: its batch_sizes must be positive and never rise")
    if data.dim() != dimensions or len(data) != sum(sizes):
        raise ShapeError(f"x must hold {sum(sizes)} rows in {dimensions} dimensions; got {tuple(data.shape)}")
    if order is not None and sorted(order.tolist()) != list(range(sizes[0])):
        raise ShapeError("x is not a valid PackedSequence: its sorted_indices must name each sequence once")


def _same(first: Tensor | None, second: Tensor | None) -> bool:
    return first is second or (first is not None and second is not None and first.tolist() == second.tolist())
