"""`cw.backend`, and what a user is told when a call takes the slow path."""

from __future__ import annotations

import contextlib
import contextvars
import warnings
from collections.abc import Iterator

BACKENDS = ("cpu", "triton", "cudnn", "reference")

_forced: contextvars.ContextVar[str | None] = contextvars.ContextVar("backend", default=None)
_warned: set[tuple[str, str]] = set()


class SlowCellWarning(UserWarning):
    """A cell cannot be compiled, and runs as a Python loop."""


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


def forced() -> str | None:
    return _forced.get()


def report(cell_name: str, chosen: str, reason: str, fixable: bool) -> None:
    """Raises if another back end was forced; else warns, once, of a slow path that could be avoided."""
    if (wanted := forced()) not in (None, chosen):
        raise RuntimeError(f"the {wanted} back end cannot run {cell_name}: {reason}")
    if fixable and (cell_name, reason) not in _warned:
        _warned.add((cell_name, reason))
        warnings.warn(f"{cell_name} runs as a slow Python loop: {reason}", SlowCellWarning, stacklevel=2)
