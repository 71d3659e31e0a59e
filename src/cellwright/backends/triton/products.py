"""The products that PyTorch computes, and the matrices of those that the kernels do."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

import torch
from torch import Tensor

from cellwright.backends.triton.target import Target

_switching = threading.RLock()


def packed(matrix: Tensor, target: Target) -> Tensor:
    """A dense, aligned copy in the products' precision, rounded as `functions.round_to_tf32` rounds."""
    copy = matrix.to(target.dtype, memory_format=torch.contiguous_format, copy=True)
    if target.precision != "tf32":
        return copy
    return ((copy.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32).where(copy == copy, copy)


def multiply(left: Tensor, right: Tensor, target: Target, out: Tensor | None = None) -> Tensor:
    """Narrow factors, but a float32 sum and result."""
    left, right = left.to(target.dtype), right.to(target.dtype)
    if not left.is_cuda:
        return torch.mm(left.float(), right.float(), out=out)
    if left.dtype != torch.float32:
        return torch.mm(left, right, out_dtype=torch.float32, out=out)
    with cublas_precision("tf32" if target.precision == "tf32" else "ieee"):
        return torch.mm(left, right, out=out)


@contextlib.contextmanager
def cublas_precision(precision: str) -> Iterator[None]:
    """PyTorch has only a switch for the whole process, so it is held for no longer than one launch."""
    with _switching:
        switch = torch.backends.cuda.matmul
        if (before := switch.fp32_precision) == precision or (before, precision) == ("none", "ieee"):
            yield
            return
        switch.fp32_precision = precision
        try:
            yield
        finally:
            switch.fp32_precision = before
