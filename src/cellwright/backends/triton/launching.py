"""Turns source into kernels and launches them, once or step after step."""

from __future__ import annotations

import functools
import hashlib
import itertools
import linecache
import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from triton.compiler.errors import CompilationError

from cellwright.backends import is_capturing
from cellwright.backends.failures import BuildError, building
from cellwright.backends.triton import functions
from cellwright.backends.triton.products import multiply
from cellwright.backends.triton.source import Source, matrix_name
from cellwright.backends.triton.stepwise import Steps
from cellwright.backends.triton.target import Target
from cellwright.compiler.plan import Product

_STEPS_PER_GRAPH = 16


@functools.cache  # without a bound: a dropped kernel is unloaded, though a CUDA graph may still launch it
def kernel_of(text: str) -> Any:
    name = f"<cellwright kernel {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name  # Triton reads the source
    scope = dict(vars(functions))
    exec(compile(text, name, "exec"), scope)
    return scope["kernel"]


def launch(source: Source, rows: int, arguments: Mapping[str, Any]) -> None:
    """On the current device and stream."""
    grid, given = (-(-rows // source.rows), source.programs), [arguments[name] for name in source.parameters]
    with building(torch.OutOfMemoryError):
        try:
            kernel_of(source.text)[grid](*given, *source.sizes, **source.options)
        except CompilationError as error:  # its own text is a listing, with the cause at the end
            raise BuildError(f"Triton's compiler failed: {error.error_message or error.__cause__}") from error


def upload(lengths: Tensor, device: torch.device) -> Tensor:
    """Without waiting for the device."""
    if lengths.device == device:
        return lengths
    if not is_capturing(device):
        return lengths.pin_memory().to(device, non_blocking=True)
    # A graph would read the host's memory again at each replay, so the values go in as kernel arguments.
    uploaded, start = torch.empty_like(lengths, device=device), 0
    for length, run in itertools.groupby(lengths.tolist()):
        start += len(uploaded[start : start + len(list(run))].fill_(length))
    return uploaded


def capture(work: Callable[[], None]) -> Callable[[], None]:
    """Records a CUDA graph, and returns its replay. Not `torch.cuda.graph`, which waits for the device."""
    graph = torch.cuda.CUDAGraph()
    with building(torch.OutOfMemoryError), torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            work()
        finally:
            graph.capture_end()
    return graph.replay


class Stepper:
    """Runs a loop's steps for one batch size on one stream, by replaying a CUDA graph of several."""

    def __init__(self, steps: Steps, target: Target, batch: int, device: torch.device) -> None:
        self.steps, self.target, self.batch = steps, target, batch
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
        self.replay: Callable[[], None] | None = None
        self.lock = threading.Lock()

    def run(self, arguments: Mapping[str, Any], replays: bool) -> None:
        with self.lock:
            for name in set(map(matrix_name, self.products)):
                self.own[name].copy_(arguments[name])
            names = self.steps.fill.parameters
            launch(
                self.steps.fill,
                1,
                {name: (self.own if name in self.own else arguments)[name] for name in names},
            )
            for done in range(0, arguments["steps"], _STEPS_PER_GRAPH):
                left = min(arguments["steps"] - done, _STEPS_PER_GRAPH)
                # A kernel does nothing past the last step, but PyTorch's products would still run.
                if self.replay and (left == _STEPS_PER_GRAPH or not self.products):
                    self.replay()
                    continue
                self._launch(left)  # this also compiles, which a capture must not do
                if replays and left == _STEPS_PER_GRAPH:
                    self.replay = capture(functools.partial(self._launch, left))

    def _launch(self, count: int) -> None:
        for offset, each in itertools.product(range(count), self.steps.launches):
            if isinstance(each, Source):
                launch(each, self.batch, {"table": self.own["table"], "offset": offset})
            else:
                rows = self.batch * each.height
                source, result = (self.own[str(p.buffer)].view(rows, -1) for p in (each.source, each.target))
                multiply(source, self.own[matrix_name(each)], self.target, result)
        launch(self.steps.advance, 1, {"table": self.own["table"], "offset": count})
