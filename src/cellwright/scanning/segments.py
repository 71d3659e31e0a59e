"""Trades time for memory: the backward pass runs each segment again, from the states at its start."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

# From (inputs, states, lengths) to the outputs, then the final states.
Runner = Callable[[Sequence[Tensor], Sequence[Tensor], Tensor | None], list[Tensor]]


def run_in_segments(
    runner: Runner,
    inputs: Sequence[Tensor],
    states: Sequence[Tensor],
    weights: Sequence[Tensor],
    lengths: Tensor | None,
    reverse: bool,
    segment: int,
) -> list[Tensor]:
    """Equals `runner(inputs, states, lengths)`, which reads `weights`."""
    pieces = list(enumerate(zip(*(x.split(segment) for x in inputs), strict=True)))
    outputs = []
    for number, piece in reversed(pieces) if reverse else pieces:
        remaining = None if lengths is None else (lengths - number * segment).clamp(0, piece[0].shape[0])
        # Only tensors that are arguments themselves are checked for changes in place.
        tensors, counts = (*piece, *states, *weights), (len(piece), len(states))
        results = checkpoint(_run_flat, runner, counts, remaining, *tensors, use_reentrant=False)
        outputs.append(results[: -len(states)])
        states = results[-len(states) :]
    return [*(torch.cat(parts[::-1] if reverse else parts) for parts in zip(*outputs, strict=True)), *states]


def _run_flat(
    runner: Runner, counts: tuple[int, int], lengths: Tensor | None, *tensors: Tensor
) -> list[Tensor]:
    inputs, states = counts
    return runner(tensors[:inputs], tensors[inputs : inputs + states], lengths)
