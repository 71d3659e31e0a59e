"""Memory for kernels. Large blocks are used again, as faulting in fresh pages can take longer than a kernel."""

from __future__ import annotations

import contextlib
import math
import threading
import weakref

import numpy as np
import torch
from torch import Tensor

_MIN_POOLED_FLOATS = 1 << 16
_MAX_IDLE_FLOATS = 1 << 27  # 512 MB
_MAX_IDLE_BLOCKS = 128
_MAX_SCRATCH_FLOATS = 1 << 20  # kept by each thread; more comes from the pool

_like = torch.empty(0, dtype=torch.float32, device="cpu")
_kept = threading.local()


class _Block:
    def __init__(self, floats: int) -> None:
        step = 1 << (floats.bit_length() - 4)  # sizes that differ a little share a block
        self.floats = -(-floats // step) * step
        self.values = _like.new_empty(self.floats).numpy()


# Oldest first. Blocks come back from any thread, even during a collection, so there is no lock:
# whoever succeeds in removing a block owns it.
_idle: list[_Block] = []


def allocate(*shape: int) -> Tensor:
    """An uninitialised float32 tensor whose storage is exactly its size."""
    floats = math.prod(shape)
    if not _MIN_POOLED_FLOATS <= floats <= _MAX_IDLE_FLOATS:
        return _like.new_empty(*shape)
    block = _take(floats)
    lease: np.ndarray = block.values[:floats].reshape(shape)
    weakref.finalize(lease, _give_back, block).atexit = False
    return torch.from_numpy(lease)


def _take(floats: int) -> _Block:
    near = [block for block in _idle[::-1] if floats <= 2 * block.floats <= 4 * floats]
    for block in sorted(near, key=lambda block: (block.floats < floats, block.floats)):
        with contextlib.suppress(ValueError):
            _idle.remove(block)
            if block.floats >= floats:
                return block
            break  # outgrown: the new block takes its place
    return _Block(floats)


def _give_back(block: _Block) -> None:
    _idle.append(block)
    while len(_idle) > _MAX_IDLE_BLOCKS or sum(idle.floats for idle in _idle[:]) > _MAX_IDLE_FLOATS:
        del _idle[:1]


def scratch(floats: int) -> Tensor:
    """At least `floats` of memory, for one call."""
    if floats > _MAX_SCRATCH_FLOATS:
        return allocate(floats)
    try:
        return _kept.scratch
    except AttributeError:
        _kept.scratch = _like.new_empty(_MAX_SCRATCH_FLOATS)
        return _kept.scratch
