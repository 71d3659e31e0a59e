"""Runs a compiled step under autograd. Eager calls bypass the operator, and its tens of microseconds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cellwright.compiler.step import Step
from cellwright.scanning.binding import Bound, Call, bind
from cellwright.scanning.checks import is_symbolic
from cellwright.scanning.higher_order import backward_with_graph, needs_a_graph
from cellwright.scanning.operation import backward_by_operator, filled


def run_step(
    step: Step,
    tensors: list[Tensor],
    lengths: Tensor | None,
    reverse: bool,
    backend: str,
    precision: str,
    remember: Callable[[Bound, Sequence[Tensor]], None] | None = None,
) -> list[Tensor]:
    """The outputs, then the final states."""
    # torch.jit.trace insists on the same graph with and without gradients.
    training = torch.is_grad_enabled() and not torch.jit.is_tracing()
    wanted = [tensor.requires_grad for tensor in tensors] if training else []
    call = Call(step.text, reverse, backend, precision, wanted if any(wanted) else [])
    if torch.compiler.is_compiling() or is_symbolic(tensors[0]):
        return torch.ops.cellwright.scan(tensors, lengths, *call)[:-1]
    bound = bind(call, tensors)
    if remember:
        remember(bound, tensors)
    return run_bound(bound, tensors, lengths)


def run_bound(bound: Bound, tensors: Sequence[Tensor], lengths: Tensor | None) -> list[Tensor]:
    if bound.call.wanted:
        return list(_EagerScan.apply(bound, lengths, *tensors))
    return bound.forward(tensors, lengths, None)[0]


class _EagerScan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, bound: Bound, lengths: Tensor | None, *tensors: Tensor) -> tuple[Tensor, ...]:
        results, saved = bound.forward(tensors, lengths, None)
        ctx.bound, ctx.lengths = bound, lengths
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(saved, *tensors)
        ctx.recalled = [
            results[position].clone() for position in bound.recalled
        ]  # the caller may edit theirs
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        (saved, *tensors), bound = ctx.saved_tensors, ctx.bound
        if needs_a_graph(given):
            return None, None, *backward_with_graph(bound.call, tensors, ctx.lengths, given)
        if is_symbolic(tensors[0]):  # a mode that began after the forward pass must see it
            gradients = filled(bound.call, tensors[0], given) + ctx.recalled
            return None, None, *backward_by_operator(bound.call, tensors, ctx.lengths, saved, gradients)
        gradients = [zero if g is None else g for g, zero in zip(given, bound.zero_gradients, strict=True)]
        return None, None, *bound.backward(tensors, gradients + ctx.recalled, ctx.lengths, saved)
