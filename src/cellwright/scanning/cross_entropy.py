"""The fused output loss under autograd, and PyTorch's own wherever the kernel does not apply."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from cellwright.backends.failures import BuildError, building
from cellwright.scanning.binding import gradients_by_running, load_backend, needs_a_graph
from cellwright.scanning.choice import is_plain_call
from cellwright.scanning.reports import report_build_failure

IGNORED = -100  # as in F.cross_entropy


def cross_entropy(hidden: Tensor, weight: Tensor, bias: Tensor, targets: Tensor) -> Tensor:
    """The loss of each row. Shapes have been checked."""
    tensors = hidden, weight, bias, targets
    if not (
        is_plain_call()
        and all(map(_is_plain, tensors))
        and hidden.dtype == weight.dtype == bias.dtype == torch.float32
    ):
        return _unfused(*tensors)
    outside = ((targets < 0) & (targets != IGNORED)) | (targets >= len(weight))
    if outside.any():
        raise IndexError(f"targets must lie between 0 and {len(weight) - 1}; got {targets[outside][0]}")
    narrow = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == torch.bfloat16
    try:
        kernels = _kernels(load_backend("cpu").variant("bfloat16" if narrow else "float32", hidden.device))
    except BuildError as error:
        report_build_failure(error)
        return _unfused(*tensors)
    keep = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    return _Fused.apply(kernels, keep, *(tensor.resolve_neg().contiguous() for tensor in tensors))


def _is_plain(tensor: Tensor) -> bool:
    kind = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return kind and tensor.is_cpu and tensor.data_ptr() != 0 and tensor.numel() > 0


def _unfused(hidden: Tensor, weight: Tensor, bias: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(functional.linear(hidden, weight, bias), targets, reduction="none")


@functools.cache
def _kernels(variant: Any) -> Any:
    with building(key=("cross-entropy", variant)):
        backend: Any = load_backend("cpu")
        return backend.CrossEntropy(variant)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: Any, keep: bool, *tensors: Tensor) -> Tensor:
        chosen, log_total, logits = kernels.forward(tensors, keep)
        ctx.kernels, ctx.kinds = kernels, _kinds((log_total, logits, *tensors))
        ctx.save_for_backward(log_total, logits, *tensors)
        return (log_total - chosen).masked_fill_(tensors[3] == IGNORED, 0)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        log_total, logits, *tensors = saved = ctx.saved_tensors
        if needs_a_graph([gradient]) or not is_plain_call() or _kinds(saved) != ctx.kinds:
            return None, None, *gradients_by_running(lambda *own: [_unfused(*own)], tensors, [gradient])
        gradient = gradient.masked_fill(tensors[3] == IGNORED, 0)
        return None, None, *ctx.kernels.backward(tensors, log_total, logits, gradient), None


def _kinds(tensors: tuple[Tensor | None, ...]) -> list[tuple]:
    """Hooks on saved tensors, or an assignment to `.data`, can change what the backward kernel is given."""
    return [(t.shape, t.stride(), t.dtype, t.device) for t in tensors if t is not None]
