"""The meaning of a scan: a plain loop under autograd, which shares nothing with the compiler."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

Tensors = Sequence[Tensor]
StepFunction = Callable[[Tensors, Tensors], tuple[Tensors, Tensors]]  # (inputs, states) -> (outputs, states)


class Rows(NamedTuple):
    """How a loop treats each sequence apart from the others."""

    lengths: Tensor | None = None
    resets: Tensor | None = None  # true before the steps at which states restart, in either direction
    restarts: Tensor | Tensors | None = None  # None for zeros
    state_dims: Sequence[int] | None = None  # the batch's, in each state; by default the first
    output_dims: Sequence[int] | None = None
    # Whether the step must be given every sequence, even after its end: as when it holds a tensor with a
    # batch axis, or when the values of `lengths` cannot be read.
    whole_batch: bool = False


def loop(
    step: StepFunction, inputs: Tensors, states: Tensors, steps: int, reverse: bool, rows: Rows
) -> tuple[list[Tensor], list[Tensor]]:
    """The outputs at every step, and the final states."""
    if steps == 0:
        outputs = step([x.new_zeros(x.shape[1:]) for x in inputs], [state.clone() for state in states])[0]
        return [y.new_zeros(0, *y.shape) for y in outputs], [state.clone() for state in states]
    lengths, initial, history = rows.lengths, [state.detach() for state in states], []
    dims = rows.state_dims or [0] * len(states)
    if lengths is not None and rows.whole_batch:
        lengths = lengths.to(states[0].device)
        inputs = [_without_padding(x, lengths) if x.shape[1] else x for x in inputs]
    by_step = list(enumerate(zip(*(x.unbind() for x in inputs), strict=True) if inputs else [()] * steps))
    for t, x in reversed(by_step) if reverse else by_step:
        if rows.resets is None:
            previous = [state.clone() for state in states]  # the step may overwrite them
        else:
            previous = _select(rows.resets[t], rows.restarts, states, dims)
        if lengths is None:
            outputs, states = step(x, previous)
        else:
            running = lengths > t
            if rows.whole_batch:
                outputs, new = step(x, _select(running, previous, initial, dims))
            else:
                outputs, new = _step_rows(step, x, previous, running)
            running = running.to(states[0].device)
            outputs = _select(~running, None, outputs, rows.output_dims or [0] * len(outputs))
            states = _select(running, new, states, dims)
        history.append(outputs)
    return [torch.stack(each[::-1] if reverse else each) for each in zip(*history, strict=True)], list(states)


def _select(
    flags: Tensor, chosen: Tensor | Tensors | None, others: Tensors, dims: Sequence[int]
) -> list[Tensor]:
    """For each sequence, the chosen tensors or else the others. None stands for zeros."""
    results = []
    for index, (other, dim) in enumerate(zip(others, dims, strict=True)):
        mask = flags.reshape([-1, *[1] * (other.dim() - dim - 1)] if other.dim() else [])
        results.append(
            other.masked_fill(mask, 0) if chosen is None else torch.where(mask, chosen[index], other)
        )
    return results


def _step_rows(
    step: StepFunction, inputs: Tensors, states: Tensors, running: Tensor
) -> tuple[Tensors, Tensors]:
    """The step sees only the running rows: even zeros for padding could put NaN in a gradient."""
    if running.all():
        return step(inputs, states)
    chosen = running.nonzero()[:, 0].to(states[0].device)
    outputs, new = step([x[chosen] for x in inputs], [state[chosen] for state in states])

    def in_place(part: Tensor) -> Tensor:
        return part.new_zeros(len(running), *part.shape[1:]).index_copy(0, chosen, part)

    return list(map(in_place, outputs)), list(map(in_place, new))


def _without_padding(x: Tensor, lengths: Tensor) -> Tensor:
    """A first step stands in for the padding, as a value that the step can surely take."""
    real = torch.arange(x.shape[0], device=x.device)[:, None] < lengths
    real = real.reshape(*real.shape, *[1] * (x.dim() - 2))
    first = x[0].detach().masked_fill(~real[0], 0)
    return torch.where(real, x, torch.where(real[0], first, first.index_select(0, lengths.argmax()[None])))
