"""Locks that a forked child never inherits in a held state, and caches that threads can share."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

COMPILING = threading.RLock()  # tracing, loading a back end, and building machine code
INTERNING = threading.RLock()

# In the order in which they are taken. A back end adds its libraries' locks as it loads, which may be while a
# fork waits for the first.
TAKEN_BY_FORKS: list[AbstractContextManager[Any]] = [COMPILING, INTERNING]
_taken = ExitStack()


def _take_all() -> None:
    for lock in TAKEN_BY_FORKS:
        _taken.enter_context(lock)


def _release_all() -> None:
    _taken.pop_all().close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_take_all, after_in_parent=_release_all, after_in_child=_release_all)


class cached_property(functools.cached_property[Result]):
    """Without the lock that Python 3.11 shares among all instances, and that a fork would copy."""

    lock = property(lambda _: nullcontext(), lambda *_: None)


def once(build: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """With `functools.cache` alone, a racing thread's result would replace the first, and free its code."""
    single = functools.cache(build)

    @functools.cache
    @functools.wraps(build)
    def locked(*arguments: object) -> Result:
        with COMPILING:
            return single(*arguments)

    return locked  # type: ignore[return-value]
