"""Turns source into kernels and launches them, once or step after step."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from triton.compiler.errors import CompilationError
from triton.runtime.errors import OutOfResources

from cellwright.backends.failures import BuildError, building
from cellwright.backends.triton import compiling, functions
from cellwright.backends.triton.products import multiply
from cellwright.backends.triton.source import Source, matrix_name
from cellwright.backends.triton.stepwise import Steps
from cellwright.backends.triton.target import Target
from cellwright.compiler.plan import Product

_MAX_STEPS_PER_GRAPH = 16


@functools.cache  # without a bound: a dropped kernel is unloaded, though a CUDA graph may still launch it
def kernel_of(text: str) -> Any:
    return compiling.define(text, functions)


def launch(source: Source, rows: int, arguments: Mapping[str, Any]) -> None:
    """On the current device and stream."""
    grid, given = (-(-rows // source.rows), source.programs), [arguments[name] for name in source.parameters]
    with building(torch.OutOfMemoryError):
        try:
            kernel_of(source.text)[grid](*given, *source.sizes, **source.options)
        except OutOfResources as error:  # without its figures, so that both passes share one warning
            raise BuildError(f"this GPU has too little {error.name} for them") from error
        except CompilationError as error:  # its own text is a listing, with the cause at the end
            raise BuildError(f"Triton's compiler failed: {error.error_message or error.__cause__}") from error


class Recorder:
    """Records the CUDA graphs that one stream replays.

    They share a side stream and a memory pool, as cuBLAS keeps one workspace for each stream, and allocates
    it in the pool of the first graph that needs it.
    """

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device)
        self.first: torch.cuda.CUDAGraph | None = None  # keeps the pool alive
        self.lock = threading.Lock()

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        """Returns the replay. Not `torch.cuda.graph`, which waits for the device."""
        graph = torch.cuda.CUDAGraph()
        # A capture makes tensors for the random generator, which later captures write outside inference mode.
        with self.lock, building(torch.OutOfMemoryError), torch.inference_mode(False):
            with torch.cuda.stream(self.stream):
                graph.capture_begin(
                    self.first.pool() if self.first else None, capture_error_mode="thread_local"
                )
                try:
                    work()
                finally:
                    graph.capture_end()
            self.first = self.first or graph
        return graph.replay


class Stepper:
    """Runs a loop's steps for one batch size on one stream.

    With a `recorder`, it replays CUDA graphs of 16, 8, 4, 2 and 1 steps. Even the shortest call does, so the
    check of a first run covers the graphs too.
    """

    def __init__(
        self, steps: Steps, target: Target, batch: int, device: torch.device, recorder: Recorder | None
    ) -> None:
        self.steps, self.target, self.batch, self.recorder = steps, target, batch, recorder
        self.products = [each for each in steps.launches if isinstance(each, Product)]
        self.own: dict[str, Tensor] = {}  # what the graph knows by its address
        with torch.inference_mode(False):
            self.own["table"] = torch.empty(len(steps.fill.parameters), dtype=torch.int64, device=device)
            for product in self.products:
                source, result = product.source.buffer, product.target.buffer
                for buffer in source, result:
                    self.own[str(buffer)] = torch.empty(
                        batch, buffer.width, dtype=torch.float32, device=device
                    )
                shape = source.width // product.height, result.width // product.height
                self.own[matrix_name(product)] = torch.empty(shape, dtype=target.dtype, device=device)
        self.replays: dict[int, Callable[[], None]] = {}
        self.lock = threading.Lock()

    def run(self, arguments: Mapping[str, Any]) -> None:
        with self.lock:
            for name in set(map(matrix_name, self.products)):
                self.own[name].copy_(arguments[name])
            launch(self.steps.fill, 1, {**arguments, **self.own})
            left = arguments["steps"]
            while left:
                count = min(1 << left.bit_length() - 1, _MAX_STEPS_PER_GRAPH)
                if self.recorder and count not in self.replays:
                    # Kernels and cuBLAS must load before a capture. A step past the last changes nothing.
                    self._launch_step(arguments["steps"])
                    self._advance(0)
                    self.replays[count] = self.recorder.record(functools.partial(self._launch, count))
                self.replays.get(count, functools.partial(self._launch, count))()
                left -= count

    def _launch(self, count: int) -> None:
        for offset in range(count):
            self._launch_step(offset)
        self._advance(count)

    def _launch_step(self, offset: int) -> None:
        for each in self.steps.launches:
            if isinstance(each, Source):
                launch(each, self.batch, {"table": self.own["table"], "offset": offset})
            else:
                rows = self.batch * each.height
                source, result = (self.own[str(p.buffer)].view(rows, -1) for p in (each.source, each.target))
                multiply(source, self.own[matrix_name(each)], self.target, result)

    def _advance(self, count: int) -> None:
        launch(self.steps.advance, 1, {"table": self.own["table"], "offset": count})
