"""`cw.DeepIndRNN`: its arguments, call forms and states."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from cellwright.layers.arguments import (
    ShapeError,
    check_state,
    check_weight,
    checked_choice,
    checked_flag,
    checked_rate,
    checked_size,
)
from cellwright.layers.deep_indrnn import layouts
from cellwright.layers.deep_indrnn.parts import Context, Recurrence
from cellwright.layers.forms import Batch, time_major
from cellwright.scanning.job import unpack


class DeepIndRNN(nn.Module):
    """A deep stack of IndRNN layers, called as `network(x, hx=None, *, lengths=None, resets=None)`.

    Args:
        hidden_size: the width of every layer; in a dense stack, the channels that each layer adds.
        num_layers: the number of recurrences; in a dense stack, of dense layers in each block.
        connection: plain, residual or dense.
        norm: batch norm with statistics for each "step", over the whole "sequence", or None.
            Only "sequence" lets a step see later ones.
        norm_position: "after" or "before" each recurrence.
        dropout: after every recurrence but the last, with one mask for all steps.
        kernel_size: makes the input connections convolutions, and each step an image.
        max_steps, max_gain: bound and initialise the recurrent weights, as in `IndRNN`.

    Example:
        >>> network = DeepIndRNN(1, 128, 21, connection="residual", norm="sequence", max_steps=784)
        >>> outputs, states = network(torch.rand(784, 32, 1))
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int | Sequence[int],
        *,
        connection: str = "plain",
        norm: str | None = "step",
        norm_position: str = "after",
        dropout: float = 0.0,
        kernel_size: int | None = None,
        max_steps: int | None = None,
        max_gain: float = 2.0,
        batch_first: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.input_size = checked_size("input_size", input_size)
        self.hidden_size = checked_size("hidden_size", hidden_size)
        self.batch_first = checked_flag("batch_first", batch_first)
        self.kernel_size = None if kernel_size is None else checked_size("kernel_size", kernel_size)
        design = layouts.Design(
            checked_choice("norm", norm, ("step", "sequence", None)),
            checked_choice("norm_position", norm_position, ("before", "after")) == "before",
            checked_rate("dropout", dropout),
            self.kernel_size,
            max_steps,
            max_gain,
            {"device": device, "dtype": dtype},
        )
        sizes = self.input_size, self.hidden_size
        if checked_choice("connection", connection, ("plain", "residual", "dense")) == "dense":
            blocks = num_layers if isinstance(num_layers, (tuple, list)) and num_layers else [num_layers]
            self.parts = layouts.dense(design, *sizes, [checked_size("num_layers", n) for n in blocks])
        else:
            layout = layouts.plain if connection == "plain" else layouts.residual
            self.parts = layout(design, *sizes, checked_size("num_layers", num_layers))
        recurrences = [part for part in self.modules() if isinstance(part, Recurrence)]
        self.state_widths = tuple(recurrence.cell.hidden_size for recurrence in recurrences)
        self.output_size = self.state_widths[-1]

    def forward(
        self, input: Any, hx: Any = None, *, lengths: Any = None, resets: Any = None
    ) -> tuple[Any, tuple[Tensor, ...]]:
        """Returns the output at every step, and each recurrence's final state, shaped like one step."""
        pixel_axes = 0 if self.kernel_size is None else 2
        batch = time_major(input, lengths, resets, self.input_size, self.batch_first, pixel_axes)
        check_weight(self.parts[0].weight, batch.x)  # type: ignore[arg-type]
        x = batch.x.movedim(2, -1)
        call = self._call(batch, [state.movedim(1, -1) for state in self._initial_states(hx, batch)])
        y = self.parts(x if call.padding is None else x.masked_fill(call.padding, 0), call)
        finals = [state.movedim(-1, 1) for state in call.final_states]
        return batch.restore(y.movedim(-1, 2)), tuple(finals if batch.batched else [s[0] for s in finals])

    def _initial_states(self, hx: Any, batch: Batch) -> list[Tensor]:
        x = batch.x
        shapes = [(x.shape[1], width, *x.shape[3:]) for width in self.state_widths]
        if hx is None:
            return [x.new_zeros(shape) for shape in shapes]
        container, states = unpack(hx, "hx")
        if container is None or len(states) != len(shapes):
            raise ShapeError(f"hx must be a tuple of {len(shapes)} tensors, one for each recurrence")
        for position, (state, shape) in enumerate(zip(states, shapes, strict=True)):
            check_state(f"hx[{position}]", state, shape if batch.batched else shape[1:], x)
        return states if batch.batched else [state[None] for state in states]

    @staticmethod
    def _call(batch: Batch, states: list[Tensor]) -> Context:
        x, lengths, resets, padding = batch.x, batch.lengths, batch.resets, None
        pixels = math.prod(x.shape[3:])
        if lengths is not None:
            padding = torch.arange(x.shape[0], device=x.device)[:, None] >= lengths.to(x.device)
            padding = padding.reshape(*padding.shape, *[1] * (x.dim() - 2))
            lengths = lengths[:, None].expand(-1, pixels).flatten()  # torch.onnx mistakes repeat_interleave
        if resets is not None:
            resets = resets[..., None].expand(-1, -1, pixels).flatten(1)
        return Context(padding, lengths, resets, iter(states), [])
