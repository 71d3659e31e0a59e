"""Runs one cell for inference with weights that are packed once."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from cellwright.compiler.tracing import Trace
from cellwright.scanning.choice import choose, forced
from cellwright.scanning.job import Job
from cellwright.scanning.programs import load_backend, program, verify
from cellwright.scanning.running import kernel_inputs, kernel_operands, prepared, run


def is_plain_call() -> bool:
    """Whether nothing traces, transforms or redirects this call, so that it may go straight to a kernel."""
    return not (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._is_tracing()
        or forced() not in (None, "cpu")
    )


class FrozenCell:
    """Every job that it is given must be for the same cell and weights, which never change."""

    def __init__(self, precision: str) -> None:
        self.precision = precision
        self._packed: dict[bool, tuple[Trace, Any]] = {}  # by whether there are resets

    def packed(self, job: Job) -> tuple[Trace, Any] | None:
        """The trace and the back end's `Frozen`; None where the back end keeps no packed weights."""
        key = job.resets is not None
        if key not in self._packed:
            choice = choose(job)
            if choice.trace is None or choice.backend != "cpu":
                return None
            trace, device = choice.trace, job.states[0].device
            operands = kernel_operands(trace, choice.tensors, device)
            verify(trace.step, kernel_inputs(job, trace), [state.float() for state in job.states], operands)
            kernels = program(trace.step, choice.backend, self.precision, device, None)
            self._packed[key] = trace, load_backend(choice.backend).Frozen(kernels, operands)
        return self._packed[key]

    def run(self, job: Job) -> list[Tensor]:
        plain = all(type(tensor) is Tensor and tensor.numel() for tensor in (*job.inputs, *job.states))
        if not (plain and is_plain_call() and (packed := self.packed(prepared(job)))):
            return run(job)
        job, (trace, frozen) = prepared(job), packed
        inputs, states = kernel_inputs(job, trace), [state.float() for state in job.states]
        verify(trace.step, inputs, states, frozen.stand_ins)
        results = frozen.run(inputs, states, job.lengths, job.reverse)
        return [result.to(job.states[0].dtype) for result in results]
