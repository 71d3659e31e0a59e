"""`cw.backend`, and what a user is told when a call takes the slow path."""

from __future__ import annotations

import contextlib
import contextvars
import itertools
import sys
import warnings
from collections.abc import Iterator, Sequence

from cellwright.compiler.tracing import Blocker
from cellwright.compiler.tracing.blockers import is_users

BACKENDS = ("cpu", "triton", "cudnn", "reference")

_forced: contextvars.ContextVar[str | None] = contextvars.ContextVar("backend", default=None)
_warned: set[tuple[str, str]] = set()
_build_failures = itertools.count()


class SlowCellWarning(UserWarning):
    """A step cannot be compiled, and runs as a Python loop."""


@contextlib.contextmanager
def backend(name: str) -> Iterator[None]:
    """Forces a back end within the block, on this thread. A call that it cannot run raises RuntimeError."""
    if name not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}; got {name!r}")
    token = _forced.set(name)
    try:
        yield
    finally:
        _forced.reset(token)


forced = _forced.get


def describe(blockers: Sequence[Blocker]) -> str:
    return str(blockers[0]) if len(blockers) == 1 else "".join([f"\n- {blocker}" for blocker in blockers])


def report(cell_name: str, reason: str, warns: bool) -> None:
    """Of a call that ran as a loop. Raises if another back end was forced; else it may warn, once."""
    if (wanted := forced()) not in (None, "reference"):
        raise RuntimeError(f"the {wanted} back end cannot run {cell_name}: {reason}")
    if warns and (cell_name, reason) not in _warned:
        _warned.add((cell_name, reason))
        _warn(f"{cell_name} runs as a slow Python loop: {reason}")


def report_build_failure(reason: object) -> None:
    """Warns, once in a process. Raises instead if a compiled back end was forced."""
    if (wanted := forced()) not in (None, "reference"):
        raise RuntimeError(f"the {wanted} back end cannot build its kernels: {reason}")
    if next(_build_failures) == 0:
        _warn(f"cellwright cannot build its kernels here, and runs a slow Python loop: {reason}")


def report_fall_back(reason: object) -> None:
    """Warns, once for each reason."""
    if ("", str(reason)) not in _warned:
        _warned.add(("", str(reason)))
        _warn(f"cellwright cannot build its fastest kernels for this step, and runs slower ones: {reason}")


def _warn(message: str) -> None:
    """At the user's own call."""
    frame, level = sys._getframe(), 1
    while frame.f_back and not is_users(frame):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, SlowCellWarning, stacklevel=level)
