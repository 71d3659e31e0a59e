"""The meaning of a scan: a plain loop under autograd, which shares nothing with the compiler."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def loop(
    step: Callable[[Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]],
    inputs: Sequence[Tensor],
    states: Sequence[Tensor],
    lengths: Tensor | None,
    resets: Tensor | None,
    reverse: bool,
    shown: int,
) -> list[Tensor]:
    """The first `shown` states at every step, then the final states.

    `resets[t]` zeroes the states before step t, in either direction.
    """
    batch = states[0].shape[0]
    by_step = list(zip(*(x.unbind() for x in inputs), strict=True))
    if not by_step:
        return [state.new_zeros(0, *state.shape) for state in states[:shown]] + [s.clone() for s in states]
    history = []
    for t in reversed(range(len(by_step))) if reverse else range(len(by_step)):
        previous = (
            states if resets is None else [state.masked_fill(resets[t, :, None], 0) for state in states]
        )
        running = None if lengths is None else (lengths > t).nonzero()[:, 0].to(states[0].device)
        if running is None or len(running) == batch:
            states = outputs = step(by_step[t], previous)
        else:
            # The cell sees only the running rows: even zeros for padding could put NaN in a gradient.
            new = step([x[running] for x in by_step[t]], [state[running] for state in previous])
            outputs = [
                torch.zeros_like(old).index_copy(0, running, rows)
                for old, rows in zip(states, new, strict=True)
            ]
            states = [old.index_copy(0, running, rows) for old, rows in zip(states, new, strict=True)]
        history.append(outputs[:shown])
    return [
        torch.stack(outputs[::-1] if reverse else outputs) for outputs in zip(*history, strict=True)
    ] + list(states)
