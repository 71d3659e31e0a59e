"""Runs a job on the back end that is chosen for it."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from cellwright.backends import reference
from cellwright.compiler.tracing import Trace
from cellwright.scanning.choice import COMPILED_DTYPES, Choice, choose, report
from cellwright.scanning.job import Job, with_weights
from cellwright.scanning.operation import run_step


def run(job: Job, segment: int | None = None) -> list[Tensor]:
    """The outputs, then the final states. With `segment`, activations are kept for that many steps at a time."""
    job = prepared(job)
    if segment is not None and torch.is_grad_enabled() and job.inputs[0].shape[0] > segment:
        return _run_in_segments(job, segment)
    return _run(job)


def prepared(job: Job) -> Job:
    """The job with its resets in the order of running, and under autocast with float32 tensors."""
    if job.reverse and job.resets is not None:
        # An episode's first step is, from the other side, the one before its successor's.
        resets = torch.cat([job.resets[1:], torch.zeros_like(job.resets[:1])])
        if job.lengths is not None:
            following = torch.arange(1, resets.shape[0] + 1, device=resets.device)
            resets = resets & (following[:, None] < job.lengths.to(resets.device))
        job = job._replace(resets=resets)
    if autocast_dtype(job.states[0].device) is not None:
        job = job._replace(inputs=list(map(_widened, job.inputs)), states=list(map(_widened, job.states)))
    return job


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    if device.type != "meta" and torch.is_autocast_enabled(device.type):
        return torch.get_autocast_dtype(device.type)
    return None


def precision_of(job: Job) -> str:
    return str(autocast_dtype(job.states[0].device) or job.states[0].dtype).removeprefix("torch.")


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in COMPILED_DTYPES else tensor


def _run(job: Job) -> list[Tensor]:
    choice = choose(job)
    results = _run_reference(job) if choice.trace is None else _run_compiled(job, choice, choice.trace)
    if choice.trace is None:  # after the loop, so that a mistake in the call is reported as that
        report(
            getattr(job.cell, "__name__", type(job.cell).__name__),
            choice.backend,
            choice.reason,
            choice.fixable,
        )
    return results


def _run_reference(job: Job) -> list[Tensor]:
    cell, states = with_weights(job.cell, job.weights), job.states
    autocasting = autocast_dtype(states[0].device) is not None

    def step(inputs: Sequence[Tensor], previous: Sequence[Tensor]) -> Sequence[Tensor]:
        try:
            new = job.call(cell, inputs, previous, *job.options)
        except RuntimeError as error:
            x, state = (
                ", ".join(f"{tuple(t.shape)} {t.dtype}" for t in group) for group in (inputs, previous)
            )
            error.args = (f"the cell failed on a step with x of {x} and state of {state}: {error}",)
            raise
        return list(map(_widened, new)) if autocasting else new

    return reference.loop(step, job.inputs, states, job.lengths, job.resets, job.reverse, job.shown)


def kernel_inputs(job: Job, trace: Trace) -> list[Tensor]:
    """The step's inputs, as float32 shaped (time, batch, width)."""
    steps, batch = job.inputs[0].shape[:2]
    given = job.inputs if job.resets is None else [*job.inputs, job.resets]
    inputs = [(x if x.dim() == 3 else x.reshape(steps, batch, -1)).float() for x in given]
    for normal, width in trace.noise:
        inputs.append(
            (torch.randn if normal else torch.rand)(
                steps, batch, width, dtype=torch.float32, device=inputs[0].device
            )
        )
    return inputs


def kernel_operands(trace: Trace, tensors: dict[int, Tensor], device: torch.device) -> list[Tensor]:
    tensors = {
        index: _widened(tensor if tensor.dim() else tensor.to(device)) for index, tensor in tensors.items()
    }
    if autocast_dtype(device) is None:
        operands = trace.prelude.run(tensors, device)
    else:
        with torch.autocast(device.type, enabled=False):
            operands = trace.prelude.run(tensors, device)
    shapes = trace.step.operand_shapes
    return [o if o.dim() == len(shape) else o.reshape(-1) for o, shape in zip(operands, shapes, strict=True)]


def _run_compiled(job: Job, choice: Choice, trace: Trace) -> list[Tensor]:
    dtype, device = job.states[0].dtype, job.states[0].device
    tensors = [
        *kernel_inputs(job, trace),
        *map(_widened, job.states),
        *kernel_operands(trace, choice.tensors, device),
    ]
    results = run_step(trace.step, tensors, job.lengths, job.reverse, choice.backend, precision_of(job))
    return results if dtype == torch.float32 else [result.to(dtype) for result in results]


def _run_in_segments(job: Job, segment: int) -> list[Tensor]:
    """The backward pass runs each segment's forward pass again, from the states at its start."""
    pieces = list(zip(*(x.split(segment) for x in job.inputs), strict=True))
    states, outputs = job.states, {}
    for number in reversed(range(len(pieces))) if job.reverse else range(len(pieces)):
        start, steps = number * segment, pieces[number][0].shape[0]
        part = job._replace(
            inputs=pieces[number],
            states=states,
            lengths=None if job.lengths is None else (job.lengths - start).clamp(0, steps),
            resets=None if job.resets is None else job.resets[start : start + steps],
        )
        results = checkpoint(_run, part, use_reentrant=False)
        outputs[number], states = results[: job.shown], results[job.shown :]
    return [
        torch.cat([outputs[number][i] for number in range(len(pieces))]) for i in range(job.shown)
    ] + list(states)
