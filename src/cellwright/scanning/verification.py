"""Checks the first run of a new kernel against the plain loop, on a few steps.

That is the net under a new release of PyTorch, an untried processor, and any mistake of ours.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from cellwright import internals
from cellwright.compiler.tracing import Blocker, Trace
from cellwright.compiler.tracing.calls import Call
from cellwright.compiler.tracing.decompositions import decomposition_of, draw
from cellwright.compiler.tracing.functions import Substitution
from cellwright.compiler.tracing.trace import within_a_step
from cellwright.scanning.choice import Choice
from cellwright.scanning.compiled import draw_noise, precision_of, run_compiled, step_of
from cellwright.scanning.job import Job, Results
from cellwright.scanning.looping import run_loop
from cellwright.scanning.programs import Memo
from cellwright.scanning.traces import Reach

_STEPS, _ATTEMPTS = 2, 3
# Of each tensor's norm. They catch a wrong formula, and pass a rounding that flips a spike or an arg-max.
_TOLERANCE, _NARROW_TOLERANCE = 0.02, 0.5
_verdicts = Memo()


def mismatch(job: Job, choice: Choice, reach: Reach) -> Blocker | None:
    """Why the job must not run on its kernels, if it must not. Each kernel is checked once."""
    assert choice.found is not None
    trace = choice.found.trace
    sources = [reach.tensors[choice.found.sources[index]] for index in trace.prelude.sources]
    flags = torch.is_grad_enabled() and tuple([t.requires_grad for t in (*job.inputs, *job.states, *sources)])
    step = step_of(job, trace)
    kernel: Hashable = tuple([node.op for node in step.nodes]) if step.resizable else step
    key = kernel, choice.backend, precision_of(trace), flags
    if key in _verdicts:
        return _verdicts[key]
    verdict = None
    for attempt in range(_ATTEMPTS):
        try:
            difference = _compare(job, choice, reach, attempt)
        except _Undecided:
            return None
        if difference is None:
            break
    else:
        verdict = Blocker(f"its kernel's {difference} differs from the plain loop's", "Please report this.")
    return _verdicts.keep(key, verdict)


class _Undecided(Exception):
    """These inputs cannot tell; the call itself will raise whatever is wrong with them."""


def _compare(job: Job, choice: Choice, reach: Reach, attempt: int) -> str | None:
    """Later attempts move the inputs a little, away from infinity and from any threshold that they lie on."""
    assert choice.found is not None
    trace, training = choice.found.trace, torch.is_grad_enabled()
    generator = torch.Generator(job.states[0].device).manual_seed(attempt)

    def leaf(tensor: Tensor, moves: bool = False) -> Tensor:
        own = tensor.detach()
        if moves and attempt and own.is_floating_point():
            own = own.nan_to_num(0, 1e4, -1e4) * (1 + torch.rand(own.shape, generator=generator, device=own.device) / 64).to(own.dtype)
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
        # A custom function is handed the user's own tensors, so its gradients of them go elsewhere.
        sources = [*short.inputs, *short.states, *([] if trace.has_custom_function else copies.values())]
        noise = draw_noise(short, trace, generator)
        own_reach = Reach(None, [copies.get(id(tensor), tensor) for tensor in reach.tensors], reach.objects)
        ours = run_compiled(
            short, Choice(choice.backend, choice.reason, (), choice.found), own_reach, None, noise
        )
        if isinstance(ours, Blocker):
            raise _Undecided
        replay = _Replay(trace, noise, short.reverse) if noise else contextlib.nullcontext()
        try:
            with (
                torch.autocast(job.states[0].device.type, **_uncached_autocast(job)),
                Substitution(lambda tensor: copies.get(id(tensor), tensor)),
                replay,
            ):
                theirs = run_loop(short, None, trace)
            expected = _with_gradients(theirs, sources, attempt)
        except Exception as error:
            raise _Undecided from error
        actual = _with_gradients(ours, sources, attempt)
    return _difference(actual, expected, _NARROW_TOLERANCE if trace.narrows else _TOLERANCE)


def _uncached_autocast(job: Job) -> dict[str, Any]:
    return {"enabled": torch.is_autocast_enabled(job.states[0].device.type), "cache_enabled": False}


def _shortened(job: Job) -> Job:
    steps, batch = job.size()
    steps = min(steps, _STEPS)
    lengths = None if job.lengths is None else job.lengths.clamp(max=steps)
    if job.is_packed:
        assert lengths is not None
        packed, rows = job._replace(steps=steps, lengths=lengths), int(lengths.sum())
        resets = None if job.resets is None else packed.pad(job.resets[:rows])
        return job._replace(
            inputs=[packed.pad(x[:rows]) for x in job.inputs], lengths=lengths, resets=resets, steps=None
        )
    resets = None if job.resets is None else job.resets[:steps]
    return job._replace(
        inputs=[x[:steps] for x in job.inputs], lengths=lengths, resets=resets, steps=job.steps and steps
    )


def _with_gradients(results: Results, sources: Sequence[Tensor], seed: int) -> dict[str, list[Tensor]]:
    values = [*results.outputs, *results.states]
    roots, sources = [each for each in values if each.requires_grad], [s for s in sources if s.requires_grad]
    gradients = [torch.zeros_like(source) for source in sources]
    if roots and sources:
        # Each result has a generator of its own, as the loop's may need no gradient where the kernel's do.
        seeds = [_pattern(each, seed + index) for index, each in enumerate(values) if each.requires_grad]
        found = torch.autograd.grad(roots, sources, seeds, retain_graph=True, allow_unused=True)
        gradients = [
            zero if each is None else each.to_dense() for each, zero in zip(found, gradients, strict=True)
        ]
    return {"result": [each.detach() for each in values], "gradient": gradients}


def _pattern(like: Tensor, seed: int) -> Tensor:
    generator = torch.Generator(like.device).manual_seed(seed)
    return torch.rand(like.shape, generator=generator, dtype=like.dtype, device=like.device) - 0.25


def _difference(
    actual: dict[str, list[Tensor]], expected: dict[str, list[Tensor]], tolerance: float
) -> str | None:
    for name in expected:
        if name == "gradient" and any(each.isnan().any() for each in expected["result"]):
            break
        pairs = list(zip(actual[name], expected[name], strict=True))
        if any(ours.shape != theirs.shape for ours, theirs in pairs):
            return name
        errors, sizes = [], []
        for ours, theirs in pairs:
            # Where PyTorch's own value overflows or is NaN, that may be an accident of its formula.
            ours, theirs = (each.double().where(theirs.isfinite(), 0) for each in (ours, theirs))
            errors.append(float((ours - theirs).norm()))
            sizes.append(float(theirs.norm()))
        # What cancels exactly, like the gradient of a bias before a softmax, has no size of its own.
        floor = 1e-2 * max(sizes, default=0) * (name == "gradient") + 1e-4
        if not all(error <= tolerance * max(size, floor) for error, size in zip(errors, sizes, strict=True)):
            return name
    return None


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
