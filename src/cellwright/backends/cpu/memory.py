"""Memory for kernels. Large blocks are used again: faulting in fresh pages can take longer than a kernel."""

from __future__ import annotations

import ctypes
import functools
import math
import mmap
import threading
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from cellwright import internals
from cellwright.compiler.views import View

_MIN_POOLED_FLOATS = 1 << 17
_MIN_HUGE_FLOATS = 1 << 23  # 32 MB: from here on, glibc takes fresh pages for every allocation
_MAX_IDLE_FLOATS = 1 << 27  # 512 MB
_MAX_SCRATCH_FLOATS = 1 << 22  # kept by each thread, and resident only as far as it is used

_like = torch.empty(0, dtype=torch.float32, device="cpu")
_kept = threading.local()
_madvise = hasattr(mmap, "MADV_HUGEPAGE") and ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
)(("madvise", ctypes.CDLL(None)))


class _Pool:
    """Blocks come back from any thread, even during a collection, so there is no lock.

    Whoever succeeds in removing a block from `idle` owns it.
    """

    def __init__(self) -> None:
        self.idle: dict[int, np.ndarray] = {}  # by id, oldest first

    def take(self, floats: int) -> np.ndarray:
        step = 1 << (floats.bit_length() - 4)  # sizes that differ a little share a block
        size = -(-floats // step) * step
        best = None
        for block in list(self.idle.values()):
            if size <= block.size <= 2 * size and (best is None or block.size <= best.size):
                best = block
        if best is not None and self.idle.pop(id(best), None) is not None:
            return best
        outgrown = [block for block in list(self.idle.values()) if block.size < size <= 2 * block.size]
        if outgrown:
            self.idle.pop(id(outgrown[0]), None)
        return allocate(size).numpy()

    def give_back(self, block: np.ndarray) -> None:
        self.idle[id(block)] = block
        blocks = list(self.idle.values())
        excess = sum(map(len, blocks)) - _MAX_IDLE_FLOATS
        while excess > 0:
            excess -= blocks[0].size
            self.idle.pop(id(blocks.pop(0)), None)


class _Lease(np.ndarray):
    """A tensor's storage holds this for as long as it lives."""

    __slots__ = ("block",)
    block: np.ndarray
    pool = _Pool()

    def __del__(self) -> None:
        self.pool.give_back(self.block)


def allocator(shape: Sequence[int], strides: Sequence[int] | None = None) -> Callable[[], Tensor]:
    """Makes uninitialised float32 results. They are PyTorch's own, so callers may resize them."""
    strides = View.dense(tuple(shape)).strides if strides is None else strides
    make = functools.partial(internals.empty_on_cpu, tuple(shape), tuple(strides), torch.float32)
    return make if math.prod(shape) < _MIN_HUGE_FLOATS else lambda: _with_huge_pages(make())


def allocate(*shape: int) -> Tensor:
    return _with_huge_pages(_like.new_empty(*shape))


def _with_huge_pages(tensor: Tensor) -> Tensor:
    """Asks Linux for them, as NumPy does for large arrays: one fault then brings in 2 MB, and not 4 kB."""
    if _madvise and tensor.numel() >= _MIN_HUGE_FLOATS:
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        _madvise(tensor.data_ptr() + skipped, tensor.nbytes - skipped - mmap.PAGESIZE, mmap.MADV_HUGEPAGE)
    return tensor


def borrow(floats: int) -> Tensor:
    """Uninitialised memory that callers never see, and that goes back to the pool with its last user."""
    if not _MIN_POOLED_FLOATS <= floats <= _MAX_IDLE_FLOATS:
        return allocate(floats)
    block = _Lease.pool.take(floats)
    lease = _Lease([floats], np.float32, block)
    lease.block = block
    return torch.from_numpy(lease)


def scratch(floats: int) -> Tensor:
    """At least `floats` of memory, for one call."""
    if floats > _MAX_SCRATCH_FLOATS:
        return borrow(floats)
    try:
        return _kept.scratch
    except AttributeError:
        _kept.scratch = _like.new_empty(_MAX_SCRATCH_FLOATS)
        return _kept.scratch


def release() -> None:
    """Frees the idle blocks, and this thread's scratch."""
    _Lease.pool.idle.clear()
    vars(_kept).clear()
