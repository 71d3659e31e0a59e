"""Locks that a forked child never inherits in a held state, and a cache that threads fill only once."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

COMPILING = threading.RLock()  # tracing, loading a back end, and building machine code
INTERNING = threading.RLock()  # taken last

if hasattr(os, "register_at_fork"):
    for _lock in INTERNING, COMPILING:  # a fork acquires them in the reverse order
        os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def once(build: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """With `functools.cache` alone, a racing thread's result would replace the first, and free its code."""
    single = functools.cache(build)

    @functools.cache
    @functools.wraps(build)
    def locked(*arguments: object) -> Result:
        with COMPILING:
            return single(*arguments)

    return locked  # type: ignore[return-value]
