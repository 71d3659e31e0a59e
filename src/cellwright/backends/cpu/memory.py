"""Working memory for kernels."""

from __future__ import annotations

import threading

import torch

# A fresh large allocation faults in page by page, which can take as long as the kernel itself.
_MAX_KEPT_FLOATS = 1 << 24

_kept = threading.local()


def allocate(*shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.float32, device="cpu")


def scratch(floats: int) -> torch.Tensor:
    """At least `floats` of memory that is this thread's until its next call."""
    kept = getattr(_kept, "scratch", None)
    if kept is not None and kept.numel() >= floats:
        return kept
    fresh = allocate(floats)
    if floats <= _MAX_KEPT_FLOATS:
        _kept.scratch = fresh
    return fresh
