"""Tensors that touch a protected page, so that a kernel that strays past one kills the process."""

import contextlib
import ctypes
import math
import mmap
import sys
from unittest import mock

import torch

from cellwright.backends.cpu import memory

_GUARD = 16 * mmap.PAGESIZE


def _forbid(address, size):
    if sys.platform == "win32":
        no_access, previous = 1, ctypes.c_ulong()
        if not ctypes.windll.kernel32.VirtualProtect(address, size, no_access, ctypes.byref(previous)):
            raise ctypes.WinError()
    elif ctypes.CDLL(None, use_errno=True).mprotect(address, size, 0):
        raise OSError(ctypes.get_errno(), "mprotect failed")


def guarded(shape, at_end, dtype=torch.float32):
    """NaNs (or ones) that end at, or else start after, a page that may not be read or written."""
    count = math.prod(shape)
    if not count:
        return torch.empty(shape, dtype=dtype)
    size = count * dtype.itemsize
    room = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    region = mmap.mmap(-1, _GUARD + room + _GUARD)
    start = ctypes.addressof(ctypes.c_char.from_buffer(region))
    for address in start, start + _GUARD + room:
        _forbid(ctypes.c_void_p(address), ctypes.c_size_t(_GUARD))
    offset = _GUARD + (room - size if at_end else 0)
    return (
        torch.frombuffer(region, dtype=dtype, count=count, offset=offset)
        .fill_(math.nan if dtype.is_floating_point else 1)
        .view(shape)
        .detach()
    )


@contextlib.contextmanager
def guard_pages(at_end):
    """Guards what the CPU back end allocates. Yields a function that copies a tensor to guarded memory."""

    def allocator(shape, strides=None):
        if strides is None:
            return lambda: guarded(shape, at_end)
        return lambda: guarded(shape, at_end).as_strided(shape, strides)

    with (
        mock.patch.object(memory, "allocate", lambda *shape: guarded(shape, at_end)),
        mock.patch.object(memory, "borrow", lambda floats: guarded([floats], at_end)),
        mock.patch.object(memory, "allocator", allocator),
        mock.patch.object(memory, "scratch", lambda floats: guarded([floats], at_end)),
    ):
        yield lambda tensor: guarded(tensor.shape, at_end, tensor.dtype).copy_(tensor)
