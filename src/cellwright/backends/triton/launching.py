"""Turns source into kernels and launches them, once or step after step."""

from __future__ import annotations

import functools
import hashlib
import linecache
import threading
from collections.abc import Mapping
from typing import Any

import torch
from triton.runtime.errors import OutOfResources

from cellwright.backends.failures import building
from cellwright.backends.triton import functions
from cellwright.backends.triton.source import Source
from cellwright.backends.triton.stepwise import Steps

_STEPS_PER_GRAPH = 16


@functools.lru_cache(maxsize=512)
def kernel_of(text: str) -> Any:
    name = f"<cellwright kernel {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name  # Triton reads the source
    scope = dict(vars(functions))
    exec(compile(text, name, "exec"), scope)
    return scope["kernel"]


def launch(source: Source, rows: int, arguments: Mapping[str, Any]) -> None:
    """On the current device and stream."""
    grid = -(-rows // source.rows), source.programs
    with building(OutOfResources, torch.OutOfMemoryError):
        kernel_of(source.text)[grid](*(arguments[name] for name in source.parameters), **source.options)


class Stepper:
    """Runs a loop's steps for one batch size on one stream, by replaying a CUDA graph of several."""

    def __init__(self, steps: Steps, batch: int, device: torch.device) -> None:
        self.steps, self.batch = steps, batch
        with torch.inference_mode(False):
            self.table = torch.empty(len(steps.fill.parameters), dtype=torch.int64, device=device)
        self.graph: torch.cuda.CUDAGraph | None = None
        self.lock = threading.Lock()

    def run(self, arguments: Mapping[str, Any], replay: bool) -> None:
        with self.lock:
            launch(self.steps.fill, 1, {**arguments, "table": self.table})
            for done in range(0, arguments["steps"], _STEPS_PER_GRAPH):
                left = min(arguments["steps"] - done, _STEPS_PER_GRAPH)
                if replay and self.graph:
                    self.graph.replay()
                    continue
                self._launch(left)  # this also compiles, which a capture must not do
                if replay and left == _STEPS_PER_GRAPH:
                    self.graph = self._capture()

    def _launch(self, count: int) -> None:
        for offset in range(count):
            for source in self.steps.launches:
                launch(source, self.batch, {"table": self.table, "offset": offset})
        launch(self.steps.advance, 1, {"table": self.table, "offset": count})

    def _capture(self) -> torch.cuda.CUDAGraph:
        # Not torch.cuda.graph, which waits for the whole device. The launches allocate nothing.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                self._launch(_STEPS_PER_GRAPH)
            finally:
                graph.capture_end()
        return graph
