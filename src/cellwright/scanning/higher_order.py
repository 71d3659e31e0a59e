"""Backward passes that must themselves be differentiated or batched, which kernels cannot be."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from cellwright.backends import reference
from cellwright.compiler.interpret import interpret

if TYPE_CHECKING:
    from cellwright.scanning.binding import Call


def needs_a_graph(gradients: Sequence[Tensor | None]) -> bool:
    """Second derivatives and batched gradients."""
    functorch = torch._C._functorch
    return torch.is_grad_enabled() or any(
        functorch.is_functorch_wrapped_tensor(g) or functorch.is_legacy_batchedtensor(g)
        for g in gradients
        if g is not None
    )


def backward_with_graph(
    call: Call, tensors: Sequence[Tensor], lengths: Tensor | None, gradients: Sequence[Tensor | None]
) -> list[Any]:
    """Runs the traced step again as a loop of PyTorch operations, and differentiates that."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(tensors[0].device.type, enabled=False):
        # Aliases keep a tensor that is passed twice, or made from another of them, from being counted twice.
        aliases = [tensor.view_as(tensor) for tensor in tensors]
        return gradients_of(interpreted(call, aliases, lengths), aliases, gradients, create_graph)


def interpreted(call: Call, tensors: Sequence[Tensor], lengths: Tensor | None) -> list[Tensor]:
    """The outputs, then the final states."""
    step, inputs, states, operands = call.split(tensors)
    with torch.autocast(tensors[0].device.type, enabled=False):
        return reference.loop(
            lambda x, previous: interpret(step, x, previous, operands),
            inputs,
            states,
            lengths,
            None,
            call.reverse,
            step.shown,
        )


def gradients_of(
    results: Sequence[Tensor], sources: Sequence[Tensor], seeds: Sequence[Tensor | None], create_graph: bool
) -> list[Any]:
    """`torch.autograd.grad`, with None for whatever has no gradient."""
    pairs = [
        (r, seed) for r, seed in zip(results, seeds, strict=True) if r.requires_grad and seed is not None
    ]
    if not pairs:
        return [None] * len(sources)
    (roots, given), wanted = zip(*pairs, strict=True), [source for source in sources if source.requires_grad]
    found = iter(torch.autograd.grad(roots, wanted, given, create_graph=create_graph, allow_unused=True))
    return [next(found) if source.requires_grad else None for source in sources]
