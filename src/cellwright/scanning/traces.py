"""Finds the trace for a job, tracing only when something that it depends on has changed."""

from __future__ import annotations

import contextvars
import dataclasses
import functools
import types
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cellwright import internals
from cellwright.compiler.generalisation import Family
from cellwright.compiler.locks import COMPILING
from cellwright.compiler.tracing import Blocker, Fingerprint, Form, Request, Scope, Trace, trace
from cellwright.compiler.tracing.prelude import Slot
from cellwright.scanning.batches import extended
from cellwright.scanning.job import Job, with_weights
from cellwright.scanning.memos import Memo

TRIAL_BATCHES = 11, 13  # for a trace that must hold at any batch size


class Reach(NamedTuple):
    """What a step can read. Steps with one key have one trace; None if that cannot be vouched for."""

    key: Hashable
    tensors: Sequence[Tensor]
    objects: Sequence[Any] = ()


class Found(NamedTuple):
    """A trace that keeps nothing alive: its sources and scratch are known by their places in a `Reach`."""

    trace: Trace
    sources: dict[int, int]
    scratch_owners: tuple[int, ...] = ()
    any_batch: bool = False

    @property
    def is_flat(self) -> bool:
        """Whether the kernels take just the step's inputs and states and give its results, as they are."""
        trace = self.trace
        ports = *trace.inputs, *trace.states, *trace.outputs
        rows = all(port.is_flat for port in ports)
        extras = trace.scratch or trace.failures or trace.mixing
        return rows and len(trace.inputs) == len(trace.step.input_widths) and not extras

    def plain_operands(self, reach: Reach) -> list[int] | None:
        """Their places in the reach, if the kernels of a flat step take its tensors as they are too."""
        prelude = self.trace.prelude
        slots = [result for result in prelude.results if isinstance(result, Slot)]
        if prelude.instructions or len(slots) < len(prelude.results) or not self.is_flat:
            return None
        places = [self.sources[slot.index] for slot in slots]
        return places if all(reach.tensors[place].dtype is torch.float32 for place in places) else None


Outcome = Found | tuple[Blocker, ...]

_scopes, _outcomes, _spans, _families = Memo(), Memo(), Memo(), Memo()
_seals: dict[int, object] = {}  # by the cell's id, a key that unlike the id is never another's
_EMPTY = Scope()


def seal(cell: nn.Module) -> None:
    """Promises that `cell` never changes, holds no tensor but the weights that each job supplies, and treats
    every batch size alike. That spares each call a walk through its attributes.
    """
    if id(cell) not in _seals:
        _seals[id(cell)] = object()
        weakref.finalize(cell, _seals.pop, id(cell))


def seal_of(cell: Any) -> Hashable:
    """What stands for a sealed cell in a key, without keeping it alive."""
    return _seals[id(cell)]


def kind_of(cell: Any) -> Any:
    """What the steps have in common that are likely to run the same code."""
    if isinstance(cell, functools.partial):
        return kind_of(cell.func)
    return (
        cell.__code__
        if isinstance(cell, (types.FunctionType, types.MethodType)) and hasattr(cell, "__code__")
        else type(cell)
    )


def reach_of(job: Job) -> Reach:
    if (sealed := _seals.get(id(job.cell))) is not None:
        return Reach(sealed, list(job.weights.values()))
    found = Fingerprint(with_weights(job.cell, job.weights), _scopes.get(kind_of(job.cell), _EMPTY))
    return Reach(found.key if found.vouches and not found.blockers else None, found.tensors, found.objects)


def scope_of(cell: Any) -> Scope:
    return _scopes.get(kind_of(cell), _EMPTY)


def is_sealed(cell: Any) -> bool:
    return id(cell) in _seals


def request_of(job: Job) -> Request:
    """Sizes may be symbolic."""
    batch, device = job.size()[1], job.states[0].device
    inputs = tuple([Form((batch, *x.shape[2:]), x.dtype) for x in job.inputs])  # type: ignore[arg-type]
    states = tuple([Form(tuple(state.shape), state.dtype) for state in job.states])
    return Request(inputs, states, batch, device, autocast_dtype(device))


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    kind = device.type
    return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else None


def find(job: Job, reach: Reach, request: Request) -> tuple[Outcome, Reach]:
    """Also gives the reach anew, as tracing may show that more code runs. The job's tensors are unused."""
    if id(job.cell) in _seals:
        request = _resized(request, TRIAL_BATCHES[0], [0] * len(request.states))
        weights = tuple([(tuple(map(int, w.shape)), w.dtype) for w in job.weights.values()])
        key: Any = reach.key, job.call, job.options, request._replace(device=None), weights  # type: ignore[arg-type]
        return _outcomes.get(key) or _outcomes.keep(key, apart(_trace_sealed, job, request, weights)), reach
    outcome = _outcomes.get((reach.key, job.call, job.options, request)) if reach.key is not None else None
    if outcome and (not isinstance(outcome, Found) or still_holds(outcome, reach)):
        return outcome, reach
    context = job.call, job.options, request.device, request.autocast
    span, sample = _spans.get((reach.key, context), (None, None))
    if span and span.smallest is not span.largest and span.covers(request):
        return sample._replace(trace=span.between), reach
    outcome, reach, family = apart(trace_open, job, request)
    if isinstance(outcome, Found):
        outcome = outcome._replace(trace=family.generalised(outcome.trace))
    if reach.key is not None:
        _outcomes.keep((reach.key, job.call, job.options, request), outcome)
        if isinstance(outcome, Found) and outcome.trace.batch > 1:
            is_alike = sample and sample[1:] == outcome[1:]
            _spans.keep((reach.key, context), (extended(span if is_alike else None, outcome.trace), outcome))
    return outcome, reach


def still_holds(found: Found, reach: Reach) -> bool:
    """Whether the tensors whose values the step read in Python have them still."""
    prelude, expected = found.trace.values_read
    if not expected:
        return True
    with torch.no_grad():
        values = prelude.run(
            {i: reach.tensors[found.sources[i]] for i in prelude.sources}, expected[0].device
        )
        return all(torch.equal(new.to(old), old) for new, old in zip(values, expected, strict=True))


def apart(function: Any, *arguments: Any) -> Any:
    """PyTorch's own tracers record what this thread does, and must not record our trial steps."""
    if not (torch.compiler.is_compiling() or internals.is_jit_tracing()):
        return function(*arguments)
    with ThreadPoolExecutor(1) as other_thread:
        return other_thread.submit(contextvars.copy_context().run, function, *arguments).result()


def _resized(request: Request, batch: int, dims: Sequence[int | None]) -> Request:
    """With plain numbers, and this batch size in dimension `dims[i]` of each state."""

    def resized(form: Form, dim: int | None) -> Form:
        return Form(
            tuple([batch if i == dim else int(size) for i, size in enumerate(form.shape)]), form.dtype
        )

    inputs = tuple([resized(form, 0) for form in request.inputs])
    return request._replace(inputs=inputs, states=tuple(map(resized, request.states, dims)), batch=batch)


def _step_function(job: Job, cell: Any) -> Any:
    return lambda inputs, states: job.call(cell, inputs, states, *job.options)[:3]


def _trace_sealed(job: Job, request: Request, forms: tuple) -> Outcome:
    with COMPILING, internals.without_dispatch_modes(), torch.inference_mode(False):
        weights = [torch.ones(shape, dtype=dtype, device="cpu", requires_grad=True) for shape, dtype in forms]
        cell = with_weights(job.cell, dict(zip(job.weights, weights, strict=True)))
        request = request._replace(device=torch.device("cpu"))
        traced, scope = trace(_step_function(job, cell), cell, _scopes.get(kind_of(cell), _EMPTY), request)
        _scopes.keep(kind_of(cell), scope)
    return (
        _found(traced, Reach(None, weights))[0]._replace(any_batch=True)
        if isinstance(traced, Trace)
        else traced
    )


def trace_open(
    job: Job,
    request: Request,
    substitute: Callable[[Tensor], Tensor] | None = None,
    originals: Mapping[int, Tensor] = {},
    marks_batch: bool = False,
) -> tuple[Outcome, Reach, Family]:
    """Traces a cell that is not sealed. `originals` undoes `substitute`, by the id of what that gave."""
    cell, kind = with_weights(job.cell, job.weights), kind_of(job.cell)
    if substitute is None:
        substitute, originals = _without_inference_tensors()
    with COMPILING:
        scope = _scopes.get(kind, _EMPTY)
        traced, scope = trace(_step_function(job, cell), cell, scope, request, substitute, marks_batch)
        _scopes.keep(kind, scope)
    reach = reach_of(job._replace(cell=cell, weights={}))
    # Weights of other shapes make another model, which deserves kernels of its own.
    key = kind, job.call, job.options, tuple([t.shape for t in reach.tensors if type(t) is nn.Parameter])
    family = _families.get(key) or _families.keep(key, Family())
    if not isinstance(traced, Trace):
        return traced, reach, family
    traced = dataclasses.replace(traced, sources=[originals.get(id(each), each) for each in traced.sources])
    return *_found(traced, reach), family


def _without_inference_tensors() -> tuple[Callable[[Tensor], Tensor], dict[int, Tensor]]:
    """A trace runs under autograd, which refuses them; so it gets ordinary tensors on the same memory."""
    aliases: dict[int, Tensor] = {}
    originals: dict[int, Tensor] = {}

    def substitute(tensor: Tensor) -> Tensor:
        with internals.without_function_modes(), internals.without_dispatch_modes():
            if id(tensor) not in aliases and tensor.layout is torch.strided and tensor.is_inference():
                layout = tensor.storage_offset(), tensor.shape, tensor.stride()
                aliases[id(tensor)] = alias = tensor.new_empty(0).set_(tensor.untyped_storage(), *layout)
                originals[id(alias)] = tensor
        return aliases.get(id(tensor), tensor)

    return substitute, originals


def _found(traced: Trace, reach: Reach) -> tuple[Found, Reach]:
    """What the trace uses and the reach lacks is added to it, for this call alone."""
    used = {
        index: traced.sources[index] for index in (*traced.prelude.sources, *traced.values_read[0].sources)
    }
    tensors = {id(tensor): tensor for tensor in (*reach.tensors, *used.values())}
    objects = {id(each): each for each in (*reach.objects, *(scratch.owner for scratch in traced.scratch))}
    if traced.asks_settings or len(tensors) + len(objects) > len(reach.tensors) + len(reach.objects):
        reach = Reach(None, list(tensors.values()), list(objects.values()))
    sources = {index: list(tensors).index(id(tensor)) for index, tensor in used.items()}
    owners = tuple([list(objects).index(id(scratch.owner)) for scratch in traced.scratch])
    scratch = tuple([scratch._replace(owner=None) for scratch in traced.scratch])
    return Found(dataclasses.replace(traced, sources=[], scratch=scratch), sources, owners), reach
