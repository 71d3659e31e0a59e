"""The meaning of a scan: a plain loop under autograd, which shares nothing with the compiler."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Tensors = Sequence[Tensor]
StepFunction = Callable[[Tensors, Tensors], Tensors]


def loop(
    step: StepFunction,
    inputs: Tensors,
    states: Tensors,
    lengths: Tensor | None,
    resets: Tensor | None,
    reverse: bool,
    shown: int,
    readable: bool = True,
) -> list[Tensor]:
    """The first `shown` states at every step, then the final states.

    `resets[t]` zeroes the states before step t, in either direction. Unless the values of `lengths`
    are `readable`, as they are not in a traced program or under vmap, every row takes every step.
    """
    if inputs[0].shape[0] == 0:
        return [state.new_zeros(0, *state.shape) for state in states[:shown]] + [s.clone() for s in states]
    if lengths is not None and not readable:
        lengths = lengths.to(states[0].device)
        inputs = [_without_padding(x, lengths) for x in inputs]
    by_step = list(enumerate(zip(*(x.unbind() for x in inputs), strict=True)))
    history = []
    for t, x in reversed(by_step) if reverse else by_step:
        previous = states if resets is None else [s.masked_fill(resets[t, :, None], 0) for s in states]
        if lengths is None:
            states = outputs = step(x, previous)
        else:
            running = lengths > t
            # Step 0 is never skipped: even an empty batch's results must be part of the graph.
            skip = readable and t > 0 and not running.any()
            new = (
                states if skip else _step_rows(step, x, previous, running) if readable else step(x, previous)
            )
            running = running[:, None].to(states[0].device)
            outputs = [rows.masked_fill(~running, 0) for rows in new[:shown]]
            states = [torch.where(running, rows, old) for rows, old in zip(new, states, strict=True)]
        history.append(outputs[:shown])
    return [
        *(torch.stack(steps[::-1] if reverse else steps) for steps in zip(*history, strict=True)),
        *states,
    ]


def _step_rows(step: StepFunction, inputs: Tensors, states: Tensors, running: Tensor) -> Tensors:
    """The cell sees only the running rows: even zeros for padding could put NaN in a gradient."""
    if running.all():
        return step(inputs, states)
    chosen = running.nonzero()[:, 0].to(states[0].device)
    new = step([x[chosen] for x in inputs], [state[chosen] for state in states])
    return [rows.new_zeros(len(running), rows.shape[1]).index_copy(0, chosen, rows) for rows in new]


def _without_padding(x: Tensor, lengths: Tensor) -> Tensor:
    """Each sequence's first step stands in for its padding, as a value that the cell can surely take."""
    real = torch.arange(x.shape[0], device=x.device)[:, None] < lengths
    real = real.reshape(*real.shape, *[1] * (x.dim() - 2))
    return torch.where(real, x, x[0].detach().masked_fill(~real[0], 0))
