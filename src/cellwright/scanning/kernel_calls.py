"""Runs a job on kernels: its tensors as the kernels' rows, the kernels under autograd, and the way back."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cellwright import internals
from cellwright.backends import is_capturing
from cellwright.compiler.step import Step, with_resets
from cellwright.compiler.tracing import Blocker, Trace
from cellwright.compiler.tracing.side_effects import variables_of
from cellwright.scanning.arguments import is_symbolic
from cellwright.scanning.binding import (
    Bound,
    Settings,
    backward_with_graph,
    bind,
    derive,
    load_backend,
    needs_a_graph,
)
from cellwright.scanning.choice import COMPILED_DTYPES, Binding, Choice, dynamo_support
from cellwright.scanning.job import Job, Results, first_dim
from cellwright.scanning.memos import guard_of
from cellwright.scanning.segments import run_in_segments
from cellwright.scanning.torch_compile.operation import backward_by_operator, filled
from cellwright.scanning.torch_func import transforms
from cellwright.scanning.traces import Found, Reach, autocast_dtype

# Saving a matrix state at every step is bound by memory traffic, and soon by memory. Past these limits, the
# backward pass computes each segment of steps again.
_MAX_SAVED_FLOATS, _MAX_SAVED_RATIO, _SEGMENT_FLOATS = 1 << 24, 4, 1 << 21


def widened(tensor: Tensor) -> Tensor:
    """A narrow float tensor as float32; any other as it is."""
    return tensor.float() if tensor.dtype is not torch.float32 and tensor.dtype in COMPILED_DTYPES else tensor


def step_of(job: Job, trace: Trace) -> Step:
    if job.resets is None:
        return trace.step
    if torch.compiler.is_dynamo_compiling():
        return dynamo_support().step_with_resets(trace.step, len(job.states), job.restarts is None)
    return with_resets(trace.step, len(job.states), job.restarts is None)


def precision_of(trace: Trace) -> str:
    return str(trace.narrow_products or torch.float32).removeprefix("torch.")


def kernel_sizes(job: Job, trace: Trace) -> tuple[Sequence[int], int]:
    """The leading axes of the inputs, and the batch size."""
    steps, batch = job.size()
    if trace.mixing:
        return (steps, 1), 1
    if batch is None:  # a state tells it, and the trace may have been made at another
        ports = zip(trace.states, job.states, strict=False)
        sizes = [
            state.shape[port.axis.dim] // port.shape[port.axis.dim] for port, state in ports if port.axis
        ]
        batch = sizes[0] if sizes else trace.batch
    return job.inputs[0].shape[:2] if job.inputs else (steps, batch), batch


def draw_noise(job: Job, trace: Trace, generator: torch.Generator | None = None) -> list[Tensor]:
    rows, noise = kernel_sizes(job, trace)[0], []
    options: dict[str, Any] = {} if generator is None else {"generator": generator}
    for normal, port in trace.noise:
        shape = rows[0], rows[1] if port.axis else 1, math.prod(port.shape)
        draw = torch.randn if normal else torch.rand
        noise.append(
            draw(shape, dtype=torch.float32, device=job.states[0].device, **options).expand(*rows, -1)
        )
    return noise


def _as_flags(resets: Tensor) -> Tensor:
    return resets[..., None].float()


def prelude_results(found: Found, reach: Reach, device: torch.device, batch: int = 0) -> list[Tensor]:
    """The fixed inputs, then the operands."""
    prelude = found.trace.prelude
    sources = {index: reach.tensors[found.sources[index]] for index in prelude.sources}
    sources = {i: widened(tensor if tensor.dim() else tensor.to(device)) for i, tensor in sources.items()}
    if autocast_dtype(device) is None:
        return prelude.run(sources, device, batch)
    with torch.autocast(device.type, enabled=False):
        return prelude.run(sources, device, batch)


def kernel_tensors(job: Job, trace: Trace, given: Sequence[Tensor], noise: Sequence[Tensor]) -> list[Tensor]:
    """The inputs, states and operands of `step_of(job, trace)`. The prelude has `given` some."""
    (rows, batch), fixed = kernel_sizes(job, trace), len(trace.step.fixed_inputs)
    inputs = [port.to_rows(x, rows[1], 1) for port, x in zip(trace.inputs, job.inputs, strict=True)]
    states = [port.to_rows(state, batch) for port, state in zip(trace.states, job.states, strict=False)]
    states += [
        states[0].new_zeros(width).expand(batch, -1) for width in trace.step.state_widths[len(states) :]
    ]
    inputs = [*(inputs or [states[0].new_zeros(1).expand(*rows, 1)]), *noise, *given[:fixed]]
    if job.resets is not None:
        inputs.append(_as_flags(job.resets))
        inputs += [
            port.to_rows(start, batch) for port, start in zip(trace.states, job.restarts or (), strict=False)
        ]
    return [*inputs, *states, *given[fixed:]]


def kernel_arguments(
    job: Job, found: Found, reach: Reach, noise: Sequence[Tensor] | None = None
) -> list[Tensor]:
    """Runs the prelude, and unless it is given, draws the noise."""
    trace = found.trace
    given = prelude_results(found, reach, job.states[0].device, kernel_sizes(job, trace)[1])
    return kernel_tensors(job, trace, given, draw_noise(job, trace) if noise is None else noise)


def from_kernels(job: Job, found: Found, reach: Reach, results: Sequence[Tensor]) -> Results | Blocker:
    """What the kernels' results mean, or the failure that they report."""
    trace, count = found.trace, len(found.trace.outputs)
    if trace.failures:
        failed = results[-1].detach().max()
        if torch.compiler.is_compiling() or is_symbolic(failed) or is_capturing(failed.device):
            reasons = "; or ".join(dict.fromkeys([failure.reason for failure in trace.failures]))
            internals.assert_async(failed == 0, f"in a compiled scan, {reasons}")
        elif failed := internals.unwrapped(failed).max():  # over all members of a vmap
            return trace.failures[int(failed) - 1]
    outputs = [port.from_rows(rows) for port, rows in zip(trace.outputs, results, strict=False)]
    states = [port.from_rows(rows) for port, rows in zip(trace.states, results[count:], strict=False)]
    for scratch, owner in zip(trace.scratch, found.scratch_owners, strict=True):
        value = scratch.value if scratch.state is None else states[scratch.state]
        variables_of(reach.objects[owner])[scratch.group].write(scratch.name, value)
    dims = [port.axis.dim if port.axis else 0 for port in trace.outputs]
    if trace.mixing:
        dims = [first_dim(port.shape, job.size()[1]) for port in trace.outputs]
    return Results(outputs, states[: len(job.states)], trace.structure, dims)


def run_compiled(
    job: Job, choice: Choice, reach: Reach, segment: int | None, noise: Sequence[Tensor] | None = None
) -> Results | Blocker:
    found = choice.found
    assert found is not None
    if choice.operands is None:
        tensors = kernel_arguments(job, found, reach, noise)
    else:
        flags = () if job.resets is None else [_as_flags(job.resets)]
        tensors = [*job.inputs, *flags, *job.states, *map(reach.tensors.__getitem__, choice.operands)]
    step = step_of(job, found.trace)
    is_traced = choice.operands is None and (torch.compiler.is_compiling() or is_symbolic(tensors[0]))
    if not (segment or is_traced or job.is_packed):
        segment = _segment_for_large_states(step, choice.backend, tensors)
    run = _run_operator if is_traced else _run_transformed if internals.is_transformed() else _run_eagerly
    if segment:
        stacked = [index for index in range(len(step.input_widths)) if index not in step.fixed_inputs]
        states = range(len(step.input_widths), len(step.input_widths) + len(step.updates))
        runner, order = functools.partial(run, job, choice), (job.lengths, job.reverse)
        rows = run_in_segments(runner, tensors, stacked, states, *order, segment, not is_traced)
    else:
        rows = run(job, choice, tensors, job.lengths)
    if choice.operands is None:
        return from_kernels(job, found, reach, rows)
    return Results(rows[: len(step.outputs)], rows[len(step.outputs) :], found.trace.structure)


def _settings(job: Job, choice: Choice, tensors: Sequence[Tensor]) -> Settings:
    assert choice.found is not None
    trace = choice.found.trace
    # torch.jit.trace insists on the same graph with and without gradients.
    training = torch.is_grad_enabled() and not torch.jit.is_tracing()
    flags = [tensor.requires_grad for tensor in tensors] if training else []
    text = step_of(job, trace).text
    return Settings(text, job.reverse, choice.backend, precision_of(trace), flags if any(flags) else [])


def _run_operator(
    job: Job, choice: Choice, tensors: Sequence[Tensor], lengths: Tensor | None
) -> list[Tensor]:
    return torch.ops.cellwright.scan(tensors, lengths, *_settings(job, choice, tensors))[:-1]


def _run_transformed(
    job: Job, choice: Choice, tensors: Sequence[Tensor], lengths: Tensor | None
) -> list[Tensor]:
    return transforms.run_kernels(_settings(job, choice, tensors), tensors, lengths)


def _run_eagerly(job: Job, choice: Choice, tensors: Sequence[Tensor], lengths: Tensor | None) -> list[Tensor]:
    """Bypasses the operator, and its tens of microseconds."""
    latest, grad_mode = choice.latest, torch.is_grad_enabled()
    if not (latest and latest.grad_mode == grad_mode and latest.guard(tensors) and latest.bound.is_current()):
        bound = bind(_settings(job, choice, tensors), tensors, job.steps if job.is_packed else None)
        choice.latest = latest = Binding(bound, guard_of(tensors), grad_mode)
    return run_bound(latest.bound, tensors, lengths)


def _segment_for_large_states(step: Step, backend: str, tensors: Sequence[Tensor]) -> int | None:
    steps, batch, _ = tensors[0].shape
    states = sum(step.state_widths)
    inputs = [width for i, width in enumerate(step.input_widths) if i not in step.fixed_inputs]
    if states <= _MAX_SAVED_RATIO * sum([*inputs, *step.output_widths]) or not torch.is_grad_enabled():
        return None
    settings = Settings(step.text, False, "", "", [tensor.requires_grad for tensor in tensors])
    if (
        not any(settings.requires_grad)
        or (saved := _saved_floats(step, settings.derived(), backend, steps, batch)) <= _MAX_SAVED_FLOATS
    ):
        return None
    if 2 * saved < steps * batch * states:  # the kernel replays them by itself
        return None
    return max(math.isqrt(steps), _SEGMENT_FLOATS * steps // saved)


@functools.lru_cache(maxsize=1024)
def _saved_floats(step: Step, requires_grad: tuple[bool, ...], backend: str, steps: int, batch: int) -> int:
    return load_backend(backend).saved_floats(derive(step, requires_grad)[0], steps, batch)


def run_bound(bound: Bound, tensors: Sequence[Tensor], lengths: Tensor | None) -> list[Tensor]:
    if bound.settings.requires_grad:
        return list(_EagerScan.apply(bound, lengths, *tensors))
    return bound.forward(tensors, lengths, None)[0]


class _EagerScan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, bound: Bound, lengths: Tensor | None, *tensors: Tensor) -> tuple[Tensor, ...]:
        results, saved = bound.forward(tensors, lengths, None)
        ctx.bound, ctx.lengths = bound, lengths
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(saved, *tensors)
        ctx.recalled = [results[i].clone() for i in bound.recalled]  # the caller may edit theirs
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        (saved, *tensors), bound = ctx.saved_tensors, ctx.bound
        if needs_a_graph(given):
            return (
                None,
                None,
                *backward_with_graph(bound.settings, tensors, ctx.lengths, given, bound.packed_steps),
            )
        if is_symbolic(tensors[0]) and not bound.packed_steps:  # a mode that began after the forward pass
            gradients = filled(bound.settings, tensors[0], given) + ctx.recalled
            return None, None, *backward_by_operator(bound.settings, tensors, ctx.lengths, saved, gradients)
        gradients = [zero if g is None else g for g, zero in zip(given, bound.zero_gradients, strict=True)]
        found = bound.backward(tensors, gradients + ctx.recalled, ctx.lengths, saved)
        for position in _unreached(bound.step, tuple([g is None for g in given])):
            found[position] = None
        return None, None, *found


@functools.lru_cache(maxsize=1024)
def _unreached(step: Step, is_unused: tuple[bool, ...]) -> list[int]:
    """The inputs and operands that only unused results depend on. To an optimiser, None is not zero."""
    reached = step.reached_from(index for index, unused in enumerate(is_unused) if not unused)
    states = range(len(step.input_shapes), len(step.input_shapes) + len(step.updates))
    return [i for i in range(states.stop + len(step.operand_shapes)) if i not in reached and i not in states]
