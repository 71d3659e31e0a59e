"""Lets a tool see and alter every scan that a model makes, whatever the model is built of."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from cellwright.scanning.forcing import backend
from cellwright.scanning.job import Job

Run = Callable[[Job], list[Tensor]]
Watcher = Callable[[Job, Run], list[Tensor]]

_watcher: contextvars.ContextVar[Watcher | None] = contextvars.ContextVar("watcher", default=None)


@contextlib.contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    """Within the block, each job goes to `watcher`, with a function that runs one as a plain loop."""
    token = _watcher.set(watcher)
    try:
        with backend("reference"):
            yield
    finally:
        _watcher.reset(token)


def watched(job: Job, run: Run) -> list[Tensor]:
    watcher = None if torch.compiler.is_dynamo_compiling() else _watcher.get()
    return watcher(job, run) if watcher else run(job)
