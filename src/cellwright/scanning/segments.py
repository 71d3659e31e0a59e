"""Trades time for memory: the backward pass runs each segment again, from the states at its start."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from cellwright import internals
from cellwright.scanning.binding import gradients_by_running

# From (tensors, lengths) to the outputs, then the final states.
Runner = Callable[[Sequence[Tensor], Tensor | None], list[Tensor]]


def run_in_segments(
    runner: Runner,
    tensors: Sequence[Tensor],
    stacked: Sequence[int],
    states: Sequence[int],
    lengths: Tensor | None,
    reverse: bool,
    segment: int | None,
    is_pure: bool,
) -> list[Tensor]:
    """Equals `runner(tensors, lengths)`. Those at `stacked` have a time axis; those at `states` are carried.

    A runner that `is_pure` depends on nothing but its arguments: not on a generator, nor on other tensors.
    """
    # Checkpoints do not work under torch.func, and would fix the number of steps of an exported program.
    if (
        not segment
        or not torch.is_grad_enabled()
        or internals.is_transformed()
        or torch.compiler.is_exporting()
    ):
        return runner(tensors, lengths)
    if tensors[stacked[0]].shape[0] <= segment:
        return runner(tensors, lengths)
    tensors, outputs = list(tensors), []
    pieces = list(enumerate(zip(*(tensors[index].split(segment) for index in stacked), strict=True)))
    for number, piece in reversed(pieces) if reverse else pieces:
        remaining = None if lengths is None else (lengths - number * segment).clamp(0, piece[0].shape[0])
        for index, part in zip(stacked, piece, strict=True):
            tensors[index] = part
        if is_pure:
            results = _Recomputed.apply(runner, remaining, *tensors)
        else:  # only tensors that are arguments themselves are checked for changes in place
            results = checkpoint(_run_flat, runner, remaining, *tensors, use_reentrant=False)
        outputs.append(results[: -len(states)])
        for index, state in zip(states, results[-len(states) :], strict=True):
            tensors[index] = state
    joined = [torch.cat(parts[::-1] if reverse else parts) for parts in zip(*outputs, strict=True)]
    return [*joined, *(tensors[index] for index in states)]


def _run_flat(runner: Runner, lengths: Tensor | None, *tensors: Tensor) -> list[Tensor]:
    return runner(tensors, lengths)


class _Recomputed(torch.autograd.Function):
    """Unlike a checkpoint, its forward pass saves nothing even briefly, and it does not import Dynamo."""

    @staticmethod
    def forward(ctx: Any, runner: Runner, lengths: Tensor | None, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.runner, ctx.lengths = runner, lengths
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        return tuple(runner(tensors, lengths))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        found = gradients_by_running(
            lambda *tensors: ctx.runner(tensors, ctx.lengths), ctx.saved_tensors, gradients
        )
        return None, None, *found
