"""Runs a job on the back end that is chosen for it."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from cellwright.backends import reference
from cellwright.compiler.tracing import Trace
from cellwright.scanning.checks import has_values
from cellwright.scanning.choice import COMPILED_DTYPES, Choice, choose, is_transformed, report
from cellwright.scanning.eager import run_step
from cellwright.scanning.job import Job, as_rows, with_weights
from cellwright.scanning.restarts import restarts_as_inputs
from cellwright.scanning.segments import Runner, run_in_segments
from cellwright.scanning.shortcuts import Lookup, look_up
from cellwright.scanning.watching import watched


def run(job: Job, segment: int | None = None) -> list[Tensor]:
    """The outputs, then the final states. With `segment`, only that many steps' activations are kept."""
    job = prepared(job)
    lookup = None if segment else look_up(job)
    if lookup and (results := lookup.run(job.lengths)):
        return results
    choice = choose(job)
    if choice.trace is not None:
        return _run_compiled(job, choice, choice.trace, segment, lookup)
    results = watched(job, lambda job: _run_reference(job, segment))
    report(job, choice)  # after the loop, so that a mistake in the call is reported as that
    return results


def prepared(job: Job) -> Job:
    """The job with its resets in the order of running, and under autocast with float32 tensors."""
    if job.reverse and job.resets is not None:
        # Seen from the other side, an episode starts at the step before the next one's first.
        resets = job.resets.roll(-1, 0)
        following = torch.arange(1, resets.shape[0] + 1, device=resets.device)[:, None]
        ends = resets.shape[0] if job.lengths is None else job.lengths.to(resets.device)
        job = job._replace(resets=resets & (following < ends))
    job = restarts_as_inputs(job)
    if torch._C._is_any_autocast_enabled() and autocast_dtype(job.states[0].device) is not None:
        job = job._replace(inputs=list(map(widened, job.inputs)), states=list(map(widened, job.states)))
    return job


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    kind = device.type
    return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else None


def precision_of(job: Job) -> str:
    return str(autocast_dtype(job.states[0].device) or job.states[0].dtype).removeprefix("torch.")


def widened(tensor: Tensor) -> Tensor:
    """A narrow float tensor as float32; any other as it is."""
    return tensor.float() if tensor.dtype is not torch.float32 and tensor.dtype in COMPILED_DTYPES else tensor


def kernel_inputs(job: Job, trace: Trace) -> list[Tensor]:
    """The step's inputs, as float32 shaped (time, batch, width)."""
    steps, batch = job.inputs[0].shape[:2]
    given = job.inputs if job.resets is None else [*job.inputs, job.resets]
    inputs = list(map(as_rows, given))
    for normal, width in trace.noise:
        draw = torch.randn if normal else torch.rand
        inputs.append(draw(steps, batch, width, dtype=torch.float32, device=inputs[0].device))
    return inputs


def kernel_operands(trace: Trace, tensors: dict[int, Tensor], device: torch.device) -> list[Tensor]:
    tensors = {i: widened(tensor if tensor.dim() else tensor.to(device)) for i, tensor in tensors.items()}
    if autocast_dtype(device) is None:
        operands = trace.prelude.run(tensors, device)
    else:
        with torch.autocast(device.type, enabled=False):
            operands = trace.prelude.run(tensors, device)
    shapes = trace.step.operand_shapes
    return [o if o.dim() == len(shape) else o.reshape(-1) for o, shape in zip(operands, shapes, strict=True)]


def _run_compiled(
    job: Job, choice: Choice, trace: Trace, segment: int | None, lookup: Lookup | None
) -> list[Tensor]:
    dtype, precision = job.states[0].dtype, precision_of(job)
    step, reverse, backend = trace.step, job.reverse, choice.backend
    operands = kernel_operands(trace, choice.tensors, job.states[0].device)

    def runner(inputs: Sequence[Tensor], states: Sequence[Tensor], lengths: Tensor | None) -> list[Tensor]:
        tensors, remember = [*inputs, *states, *operands], lookup.remember if lookup else None
        return run_step(step, tensors, lengths, reverse, backend, precision, remember)

    states = list(map(widened, job.states))
    results = _apply(runner, kernel_inputs(job, trace), states, operands, job, segment)
    return results if dtype is torch.float32 else [result.to(dtype) for result in results]


def _run_reference(job: Job, segment: int | None) -> list[Tensor]:
    cell, count = with_weights(job.cell, job.weights), len(job.inputs)
    autocasting = autocast_dtype(job.states[0].device) is not None
    readable = job.lengths is None or has_values(job.lengths)

    def step(inputs: Sequence[Tensor], previous: Sequence[Tensor]) -> Sequence[Tensor]:
        try:
            new = job.call(cell, inputs, previous, *job.options)
        except RuntimeError as error:
            given = f"x of {_describe(inputs)} and state of {_describe(previous)}"
            error.args = (f"the cell failed on a step with {given}: {error}",)
            raise
        return list(map(widened, new)) if autocasting else new

    def runner(inputs: Sequence[Tensor], states: Sequence[Tensor], lengths: Tensor | None) -> list[Tensor]:
        resets = inputs[count] if len(inputs) > count else None
        return reference.loop(step, inputs[:count], states, lengths, resets, job.reverse, job.shown, readable)

    inputs = job.inputs if job.resets is None else [*job.inputs, job.resets]
    weights = list(cell.parameters()) if segment else []  # not buffers, which a step may itself update
    return _apply(runner, inputs, job.states, weights, job, segment)


def _describe(tensors: Sequence[Tensor]) -> str:
    return ", ".join(f"{tuple(tensor.shape)} {tensor.dtype}" for tensor in tensors)


def _apply(
    runner: Runner,
    inputs: Sequence[Tensor],
    states: Sequence[Tensor],
    weights: Sequence[Tensor],
    job: Job,
    segment: int | None,
) -> list[Tensor]:
    # Checkpoints do not work under torch.func, and would fix the number of steps of an exported program.
    if (
        segment is None
        or not torch.is_grad_enabled()
        or is_transformed()
        or torch.compiler.is_exporting()
        or inputs[0].shape[0] <= segment
    ):
        return runner(inputs, states, job.lengths)
    return run_in_segments(runner, inputs, states, weights, job.lengths, job.reverse, segment)
