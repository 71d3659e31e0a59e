"""Runs one cell for inference with weights that are packed once."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from cellwright.backends.failures import BuildError, building
from cellwright.compiler.tracing import Trace
from cellwright.scanning.binding import Memo, checked_runner, layouts, tensor_shapes
from cellwright.scanning.choice import choose, is_plain_call
from cellwright.scanning.job import Job
from cellwright.scanning.programs import load_backend, program
from cellwright.scanning.running import kernel_inputs, kernel_operands, prepared, run, widened


class FrozenCell:
    """Every job that it is given must be for the same cell and weights, which never change."""

    def __init__(self, precision: str) -> None:
        self.precision = precision
        self._packed: dict[tuple, tuple[Trace, Any] | None] = {}
        self._runners = Memo()

    def packed(self, job: Job) -> tuple[Trace, Any] | None:
        """The trace and the back end's `Frozen`; None where the back end keeps no packed weights."""
        forms = [(tensor.shape[2:], tensor.dtype) for tensor in job.inputs]
        forms += [(tensor.shape[1:], tensor.dtype) for tensor in job.states]
        key = job.call, job.options, job.shown, job.resets is not None, job.states[0].device, *forms
        if key not in self._packed:
            choice = choose(job)
            if choice.trace is None or choice.backend != "cpu":
                return None
            step, device, backend = choice.trace.step, job.states[0].device, load_backend("cpu")
            operands = [o.resolve_neg() for o in kernel_operands(choice.trace, choice.tensors, device)]
            if tuple(operand.shape for operand in operands) != step.operand_shapes:
                raise ValueError(f"the cell needs weights of the shapes {step.operand_shapes}")
            try:
                kernels = program(step, "cpu", backend.variant(self.precision, device), None)
                with building():
                    self._packed[key] = choice.trace, backend.Frozen(kernels, operands)
            except BuildError:  # the ordinary path reports it
                self._packed[key] = None
        return self._packed[key]

    def run(self, job: Job) -> list[Tensor]:
        plain = is_plain_call() and all(type(t) is Tensor and t.numel() for t in (*job.inputs, *job.states))
        if not (plain and (packed := self.packed(ready := prepared(job)))):
            return run(job)
        trace, frozen = packed
        tensors = [*kernel_inputs(ready, trace), *map(widened, ready.states)]
        key = frozen, job.reverse, layouts(tensors)
        tensors += frozen.stand_ins
        if (runner := self._runners.get(key)) is None:
            shapes = tensor_shapes(trace.step, tensors[0])
            runner = checked_runner(lambda example: frozen.forward(example, job.reverse), tensors, shapes)
            self._runners.keep(key, runner)
        return [result.to(ready.states[0].dtype) for result in runner(tensors, job.lengths, None)[0]]
