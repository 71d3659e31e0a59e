"""An output layer and its cross-entropy, compiled as a single step with one row for each example."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from cellwright.scanning.job import Job
from cellwright.scanning.running import run

IGNORED = -100  # as in F.cross_entropy
_MAX_CLASSES = 1 << 24  # targets enter the kernel as float32, which is exact up to here
_MAX_KEPT_LOGITS = 1 << 26


def linear_cross_entropy(hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor) -> Tensor:
    """`F.cross_entropy(F.linear(hidden, weight, bias), targets, reduction="none")`, fused.

    `hidden` is (rows, width), `weight` (classes, width) and `targets` (rows,); a target of -100 gives
    zero. Beyond 256 MB of logits, the backward pass computes them again, a chunk of rows at a time.
    """
    _check(hidden, weight, bias, targets)
    rows = max(_MAX_KEPT_LOGITS // weight.shape[0], 1)
    if hidden.shape[0] <= rows:
        return _losses(hidden, weight, bias, targets)
    chunks = zip(hidden.split(rows), targets.split(rows), strict=True)
    return torch.cat([checkpoint(_losses, h, weight, bias, t, use_reentrant=False) for h, t in chunks])


def _check(hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor) -> None:
    shapes = [None if tensor is None else tuple(tensor.shape) for tensor in (hidden, weight, bias, targets)]
    if (
        (hidden.dim(), weight.dim()) != (2, 2)
        or hidden.shape[1] != weight.shape[1]
        or (bias is not None and bias.shape != weight.shape[:1])
        or targets.shape != hidden.shape[:1]
    ):
        expected = "(rows, width), (classes, width), (classes,) and (rows,)"
        raise ValueError(f"hidden, weight, bias and targets must be shaped {expected}; got {shapes}")
    if targets.dtype != torch.int64:
        raise TypeError(f"targets must be int64, not {targets.dtype}")


def _losses(hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor) -> Tensor:
    classes = weight.shape[0]
    if (
        not hidden.is_cpu
        or hidden.dtype != torch.float32
        or classes > _MAX_CLASSES
        or torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
    ):
        return functional.cross_entropy(functional.linear(hidden, weight, bias), targets, reduction="none")
    outside = ((targets < 0) & (targets != IGNORED)) | (targets >= classes)
    if outside.any():
        raise IndexError(f"targets must lie between 0 and {classes - 1}; got {targets[outside][0]}")
    inputs = [hidden[None], targets[None, :, None].float()]
    return run(Job((weight, bias), _step, (), inputs, [hidden.new_zeros(len(hidden), 1)]))[1][:, 0]


def _step(layer: tuple[Tensor, Tensor | None], inputs: Sequence[Tensor], _: Sequence[Tensor]) -> list[Tensor]:
    hidden, target = inputs
    logits = functional.linear(hidden, *layer)
    shift = logits.detach().amax(-1, keepdim=True)
    chosen = torch.where(torch.arange(logits.shape[-1]) == target, logits, 0).sum(-1, keepdim=True)
    loss = (logits - shift).exp().sum(-1, keepdim=True).log() + (shift - chosen)
    return [torch.where(target < 0, 0, loss)]
