"""An output layer and its cross-entropy as one operation."""

from __future__ import annotations

import torch
from torch import Tensor

from cellwright.scanning.cross_entropy import cross_entropy


def linear_cross_entropy(hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor) -> Tensor:
    """`F.cross_entropy(F.linear(hidden, weight, bias), targets, reduction="none")`, fused on the CPU.

    `hidden` is (rows, width), `weight` (classes, width) and `targets` (rows,); a target of -100 gives
    zero. At most 256 MB of logits are kept: beyond that, the backward pass computes them again.
    """
    _check(hidden, weight, bias, targets)
    return cross_entropy(hidden, weight, weight.new_zeros(weight.shape[0]) if bias is None else bias, targets)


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
