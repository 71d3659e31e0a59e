"""Runs one cell for inference with weights that are packed once."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from torch import Tensor

from cellwright.backends.failures import BuildError, building
from cellwright.compiler.tracing.fingerprint import layouts
from cellwright.scanning.binding import checked_runner, load_backend, program, tensor_shapes
from cellwright.scanning.choice import choose, is_plain_call
from cellwright.scanning.first_run import mismatch
from cellwright.scanning.job import Job, Results
from cellwright.scanning.kernel_calls import (
    draw_noise,
    from_kernels,
    kernel_sizes,
    kernel_tensors,
    prelude_results,
    step_of,
)
from cellwright.scanning.memos import Memo
from cellwright.scanning.running import prepared, run
from cellwright.scanning.traces import Found, Reach

_MAX_PACKINGS = 16  # each is a copy of the weights


class Packed(NamedTuple):
    found: Found
    kernel: Any  # the back end's `Frozen`


class _Packing(NamedTuple):
    origin: tuple  # what gave the operands
    batch: int | None  # if they depend on it
    kernel: Any


class FrozenCell:
    """Every job that it is given must be for the same cell and weights, which never change."""

    def __init__(self, precision: str) -> None:
        self.precision = precision
        self._packings: list[_Packing] = []  # the latest first
        self._runners = Memo()

    def packed(self, job: Job) -> Packed | None:
        """None where the job must run as any other: off the CPU, or with tensors that may change."""
        choice, reach = choose(job)
        if (found := choice.found) is None or choice.backend != "cpu":
            return None
        trace, step = found.trace, step_of(job, found.trace)
        if trace.step.fixed_inputs or trace.scratch:
            return None
        # One step serves many traces: a number that differs between them is among the prelude's results.
        origin, batch = (step, trace.prelude, found.sources), kernel_sizes(job, trace)[1]
        for packing in self._packings:
            if packing.origin == origin and packing.batch in (None, batch):
                return packing.kernel and Packed(found, packing.kernel)
        weights = {*map(id, (*job.cell.parameters(), *job.cell.buffers(), *job.weights.values()))}
        if any(id(reach.tensors[found.sources[index]]) not in weights for index in trace.prelude.sources):
            return None  # such as an encoder's output, set as an attribute for each request
        backend: Any = load_backend("cpu")
        device = job.states[0].device
        operands = [operand.resolve_neg() for operand in prelude_results(found, reach, device, batch)]
        if tuple(operand.shape for operand in operands) != step.operand_shapes:
            raise ValueError(f"the cell needs weights of the shapes {step.operand_shapes}")
        try:
            kernels = program(step, "cpu", backend.variant(self.precision, device), None)
            with building():
                kernel = None if mismatch(job, choice, reach) else backend.Frozen(kernels, operands)
        except BuildError:  # the ordinary path reports it
            kernel = None
        packing = _Packing(origin, batch if trace.prelude.uses_batch() else None, kernel)
        self._packings = [packing, *self._packings[: _MAX_PACKINGS - 1]]
        self._runners.clear()  # they would keep older packings alive
        return kernel and Packed(found, kernel)

    def run(self, job: Job) -> Results:
        plain = is_plain_call() and all(type(t) is Tensor and t.numel() for t in (*job.inputs, *job.states))
        if not (plain and (packed := self.packed(ready := prepared(job)))):
            return run(job)
        found, kernel = packed
        tensors = kernel_tensors(ready, found.trace, kernel.stand_ins, draw_noise(ready, found.trace))
        packed_steps = job.steps if job.is_packed else None
        if (
            runner := self._runners.get(key := (kernel, job.reverse, packed_steps, layouts(tensors)))
        ) is None:
            step = step_of(ready, found.trace)
            shapes = tensor_shapes(step, *kernel_sizes(ready, found.trace))
            prepare = functools.partial(kernel.forward, reverse=job.reverse, packed_steps=packed_steps)
            runner = self._runners.keep(key, checked_runner(prepare, tensors, shapes, step.fixed_inputs))
        results = from_kernels(ready, found, Reach(None, ()), runner(tensors, job.lengths, None)[0])
        return results if isinstance(results, Results) else run(job)
