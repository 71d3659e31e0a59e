"""Checks the first run of a new kernel against the plain loop, on a few steps.

That is the net under a new release of PyTorch, an untried processor, and any mistake of ours.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from cellwright import internals
from cellwright.backends import LARGE_BATCH
from cellwright.compiler.tracing import Blocker, Trace
from cellwright.compiler.tracing.calls import Call
from cellwright.compiler.tracing.decompositions import decomposition_of, draw
from cellwright.compiler.tracing.functions import Substitution, WithoutLibraries
from cellwright.compiler.tracing.trace import within_a_step
from cellwright.scanning import comparison
from cellwright.scanning.binding import Bound, built_for, verdicts
from cellwright.scanning.choice import Choice
from cellwright.scanning.job import Job
from cellwright.scanning.kernel_calls import draw_noise, precision_of, run_compiled, step_of
from cellwright.scanning.plain_loop import run_loop
from cellwright.scanning.torch_func import transforms
from cellwright.scanning.traces import Reach


def mismatch(job: Job, choice: Choice, reach: Reach) -> Blocker | None:
    """Why the job must not run on its kernels, if it must not. Each kernel is checked once."""
    assert choice.found is not None
    trace = choice.found.trace
    sources = [reach.tensors[choice.found.sources[index]] for index in trace.prelude.sources]
    tensors = *job.inputs, *job.states, *sources
    flags = torch.is_grad_enabled() and tuple([internals.gradient_levels(t) > 0 for t in tensors])
    step = step_of(job, trace)
    target = built_for(choice.backend, precision_of(trace), job.states[0].device)
    # On the CPU, one kernel serves all the sizes of a resizable step.
    kernel: Hashable = tuple([node.op for node in step.nodes]) if step.resizable and not target else step
    is_large = (job.size()[1] or trace.batch) >= LARGE_BATCH
    is_short = job.size()[0] < comparison.STEPS
    key = kernel, choice.backend, precision_of(trace), flags, target, is_large, is_short
    if key in verdicts:
        return verdicts[key]
    if internals.is_transformed():
        with transforms.first_member(job, reach) as (job, reach):
            return mismatch(job, choice, reach)
    used: list[Bound] = []
    try:
        difference = comparison.lasting_difference(
            functools.partial(_compare, job, choice, reach, used),
            lambda backward: bool(used) and used[-1].fall_back(backward),
        )
    except _Undecided:  # a step may not bear being repeated, and must not be tried at every call
        return verdicts.keep(key, None) if is_short else None
    reason = f"its kernel's {difference} differs from the plain loop's"
    return verdicts.keep(key, Blocker(reason, "Please report this.") if difference else None)


class _Undecided(Exception):
    """These inputs cannot tell; the call itself will raise whatever is wrong with them."""


def _compare(job: Job, choice: Choice, reach: Reach, used: list[Bound], attempt: int) -> str | None:
    """Later attempts move the inputs a little, away from infinity and from any threshold that they lie on."""
    assert choice.found is not None
    trace, training = choice.found.trace, torch.is_grad_enabled()
    generator = torch.Generator(job.states[0].device).manual_seed(attempt)

    def leaf(tensor: Tensor, moves: bool = False) -> Tensor:
        own = tensor.detach()
        if moves and attempt:
            own = comparison.moved(own, generator)
        return own.clone().requires_grad_() if training and tensor.requires_grad else own

    with within_a_step(), torch.set_grad_enabled(training):
        held = [choice.found.sources[index] for index in trace.prelude.sources]
        copies = {id(reach.tensors[position]): leaf(reach.tensors[position]) for position in held}
        short = _shortened(job)
        short = short._replace(
            inputs=[leaf(x, True) for x in short.inputs],
            states=[leaf(state, True) for state in short.states],
            restarts=short.restarts and [leaf(start) for start in short.restarts],
        )
        # Such a function is handed the user's own tensors, so its gradients of them go elsewhere.
        sources = [*short.inputs, *short.states, *([] if trace.has_opaque_function else copies.values())]
        noise = draw_noise(short, trace, generator)
        own_reach = Reach(None, [copies.get(id(tensor), tensor) for tensor in reach.tensors], reach.objects)
        own_choice = Choice(choice.backend, choice.reason, (), choice.found)
        ours = run_compiled(short, own_choice, own_reach, None, noise)
        if isinstance(ours, Blocker):
            raise _Undecided
        used += [own_choice.latest.bound] if own_choice.latest else []
        replay = _Replay(trace, noise, short.reverse) if noise else contextlib.nullcontext()
        substitution = Substitution if job.states[0].is_cpu else WithoutLibraries
        try:
            with (
                torch.autocast(job.states[0].device.type, **_uncached_autocast(job)),
                substitution(lambda tensor: copies.get(id(tensor), tensor)),
                replay,
            ):
                theirs = run_loop(short, None, trace)
            expected = comparison.with_gradients([*theirs.outputs, *theirs.states], sources, attempt)
        except Exception as error:
            raise _Undecided from error
        actual = comparison.with_gradients([*ours.outputs, *ours.states], sources, attempt)
    tolerance = comparison.tolerance_of(trace.step, trace.narrows, used[-1].variant if used else None)
    return comparison.difference(actual, expected, tolerance)


def _uncached_autocast(job: Job) -> dict[str, Any]:
    return {"enabled": torch.is_autocast_enabled(job.states[0].device.type), "cache_enabled": False}


def _shortened(job: Job) -> Job:
    first = job._replace(steps=min(job.size()[0], comparison.STEPS))
    chosen, lengths = comparison.trial_steps(job.size()[0], job.lengths)
    if job.is_packed and job.lengths is not None:
        first = first._replace(lengths=job.lengths.clamp(max=first.steps))

    def picked(x: Tensor) -> Tensor:
        return (first.pad(x[: len(first.places())]) if job.is_packed else x)[chosen]

    return job._replace(
        inputs=list(map(picked, job.inputs)),
        lengths=lengths,
        resets=None if job.resets is None else picked(job.resets),
        steps=None if job.inputs else len(chosen),
    )


class _Replay(internals.TorchDispatchMode):
    """Gives the plain loop's random operations the noise that the kernel was given."""

    def __init__(self, trace: Trace, noise: Sequence[Tensor], reverse: bool) -> None:
        super().__init__()
        steps = range(len(noise[0]))
        order = itertools.product(reversed(steps) if reverse else steps, zip(trace.noise, noise, strict=True))
        self.draws = iter([port.from_rows(rows[t]) for t, ((_, port), rows) in order])

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise the first call imports torch._dynamo, which takes over a second

    def __torch_dispatch__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = Call(func, args, kwargs or {})
        if torch.Tag.nondeterministic_seeded not in call.func.tags:
            return call.run()
        if decomposition := decomposition_of(call):
            with self:
                result = decomposition(*call.args, **call.kwargs)
        else:
            result = draw(call.name, call.named, lambda _, like: next(self.draws).reshape(like.shape))
        return call.args[0].copy_(result) if call.written and call.written[0] is call.args[0] else result
