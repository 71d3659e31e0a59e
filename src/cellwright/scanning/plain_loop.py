"""Runs a job on the reference back end, and lets a tool see and alter every scan that a model makes."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from cellwright.backends import reference
from cellwright.compiler.tracing import Trace
from cellwright.scanning.arguments import has_values
from cellwright.scanning.job import Job, Results, first_dim, with_weights
from cellwright.scanning.kernel_calls import widened
from cellwright.scanning.reports import backend
from cellwright.scanning.segments import run_in_segments
from cellwright.scanning.traces import autocast_dtype

Run = Callable[[Job], Results]
Watcher = Callable[[Job, Run], Results]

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


def watched(job: Job, run: Run) -> Results:
    watcher = None if torch.compiler.is_dynamo_compiling() else _watcher.get()
    return watcher(job, run) if watcher else run(job)


def run_loop(job: Job, segment: int | None = None, trace: Trace | None = None) -> Results:
    """A `trace` of the job tells where its batch axes are."""
    cell, (steps, batch), count = with_weights(job.cell, job.weights), job.size(), len(job.inputs)
    autocasting = autocast_dtype(job.states[0].device) is not None
    last: list[Results] = []

    def step(
        inputs: Sequence[Tensor], previous: Sequence[Tensor]
    ) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        try:
            last[:] = [job.call(cell, inputs[:count], previous, *job.options)]
        except RuntimeError as error:
            given = f"x of {_describe(inputs[:count])} and state of {_describe(previous)}"
            error.args = (f"the cell failed on a step with {given}: {error}",)
            raise
        outputs, new = last[0][:2]
        return (list(map(widened, outputs)), list(map(widened, new))) if autocasting else (outputs, new)

    rows = reference.Rows(None, None, job.restarts)
    if job.lengths is not None or job.resets is not None:
        rows = _rows_of(job, step, trace)

    def runner(tensors: Sequence[Tensor], lengths: Tensor | None) -> list[Tensor]:
        inputs, states = tensors[: len(stacked)], tensors[len(stacked) :][: len(job.states)]
        own = rows._replace(lengths=lengths, resets=None if job.resets is None else inputs[count])
        outputs, finals = reference.loop(step, inputs[:count], states, inputs[0].shape[0], job.reverse, own)
        return [*outputs, *finals]

    stacked = [*job.inputs, *([] if job.resets is None else [job.resets])] or [torch.empty(steps)]
    # Not its buffers, which a step may update.
    weights = list(cell.parameters()) if segment and isinstance(cell, nn.Module) else []
    places = range(len(stacked)), range(len(stacked), len(stacked) + len(job.states))
    results = run_in_segments(
        runner, [*stacked, *job.states, *weights], *places, job.lengths, job.reverse, segment, False
    )
    outputs = results[: -len(job.states)]
    dims = rows.output_dims or [first_dim(y.shape[1:], batch) for y in outputs]
    return Results(outputs, results[-len(job.states) :], last[0].structure, dims)


def _describe(tensors: Sequence[Tensor]) -> str:
    return ", ".join([f"{tuple(tensor.shape)} {tensor.dtype}" for tensor in tensors]) or "None"


def _rows_of(job: Job, step: reference.StepFunction, trace: Trace | None) -> reference.Rows:
    batch, has_own_output = job.size()[1], "own" in job.options
    if trace is not None:
        dims = [
            [port.axis.dim if port.axis else 0 for port in ports] for ports in (trace.states, trace.outputs)
        ]
        return reference.Rows(None, None, job.restarts, dims[0][: len(job.states)], dims[1], True)
    if any([batch not in state.shape for state in job.states]) and batch != 1:
        raise ValueError(
            "with lengths or resets, every tensor of the state and the output needs a batch axis"
        )
    state_dims, output_dims = [first_dim(state.shape, batch) for state in job.states], None
    if has_own_output or any([state.dim() > 2 or state.shape[:1] != (batch,) for state in job.states]):
        output_dims, state_dims = _probe(job, step)
    # A layer's cell holds nothing for each sequence. What a plain step closes over cannot be told.
    is_a_layers = isinstance(job.cell, nn.Module) and all([batch not in t.shape for t in _held(job.cell)])
    partial = is_a_layers and not any([*state_dims, *(output_dims or ())])
    whole_batch = not partial or (job.lengths is not None and not has_values(job.lengths))
    return reference.Rows(None, None, job.restarts, state_dims, output_dims, whole_batch)


def _held(cell: nn.Module) -> list[Tensor]:
    values = [value for module in cell.modules() for value in vars(module).values()]
    return [*cell.buffers(), *[value for value in values if isinstance(value, Tensor)]]


def _probe(job: Job, step: reference.StepFunction) -> list[list[int]]:
    """The batch's dimension in each output and state. Where several have its size, it is the one along which
    only the first entry changes when the first sequence's input does.
    """
    batch = job.size()[1]
    first = [x[0] if x.shape[0] else x.new_zeros(x.shape[1:]) for x in job.inputs]
    first = [torch.ones_like(x) if x.is_floating_point() else torch.zeros_like(x) for x in first]

    def trial(inputs: list[Tensor]) -> Sequence[Sequence[Tensor]]:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            return step(inputs, [state.clone() for state in job.states])

    def dim_of(old: Tensor, new: Tensor) -> int:
        dims = [dim for dim, size in enumerate(old.shape) if size == batch]
        changed = (old != new) & ~old.isnan()
        return next(
            (dim for dim in dims if not changed.narrow(dim, 1, old.shape[dim] - 1).any()), (*dims, 0)[0]
        )

    if torch.compiler.is_compiling() or not has_values(job.states[0]):
        return [[first_dim(each.shape, batch) for each in group] for group in step(first, job.states)]
    before = trial(first)
    if all(each.shape.count(batch) < 2 for group in before for each in group):
        return [[first_dim(each.shape, batch) for each in group] for group in before]
    after = trial(
        [torch.cat([x[:1] / 2 if x.is_floating_point() else torch.ones_like(x[:1]), x[1:]]) for x in first]
    )
    return [list(map(dim_of, old, new)) for old, new in zip(before, after, strict=True)]
