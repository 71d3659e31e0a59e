"""Keeps OpenMP usable in a forked child.

GNU's runtime does not notice a fork, so the child would wait for ever for the threads of its parent's pool.
"""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from pathlib import Path
from typing import Any

import torch

from cellwright import internals

_SOFT_PAUSE = 1  # omp_pause_soft, from omp.h
_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC, among the flags in /proc/self/stat


@functools.cache
def openmp() -> Any:
    """PyTorch's runtime, if it has GNU's interface."""
    try:
        library = ctypes.CDLL(internals.EXTENSION_FILE)  # symbols are looked up in what it links to as well
        library.GOMP_parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    except (OSError, AttributeError):
        return None
    library.GOMP_parallel.restype = None
    return library


def _may_have_inherited_a_pool(process: Path) -> bool:
    """Whether that process of /proc is a fork of one that has PyTorch and several threads."""
    try:
        fields = (process / "stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return False
    if not int(fields[6]) & _FORKED_WITHOUT_EXEC:
        return False
    parent = process.with_name(fields[1].decode())
    try:
        if (parent / "auxv").read_bytes() != (process / "auxv").read_bytes():
            return True  # it runs another program, so the real parent has ended
        if b"libtorch" not in (parent / "maps").read_bytes():
            return False
        return len(os.listdir(parent / "task")) > 1 or _may_have_inherited_a_pool(parent)
    except OSError:
        return True


# It is too late to mend a fork that came before this import. As in a DataLoader's worker, one thread is safe.
if pool_is_lost := sys.platform == "linux" and _may_have_inherited_a_pool(Path("/proc/self")):
    torch.set_num_threads(1)
_child_loses_pool = True


def _end_pool() -> None:
    """Parent and child each start a new one when they next need it, for PyTorch's own operations too."""
    global _child_loses_pool
    pause = getattr(openmp(), "omp_pause_resource_all", None)
    _child_loses_pool = pool_is_lost or pause is None or pause(_SOFT_PAUSE) != 0


def _note_fork() -> None:
    global pool_is_lost
    pool_is_lost = _child_loses_pool


if sys.platform == "linux":
    os.register_at_fork(before=_end_pool, after_in_child=_note_fork)
elif sys.platform != "win32":
    os.register_at_fork(after_in_child=_note_fork)
