"""Finds a step's trace while torch.compile reads the program. Loaded only then, as Dynamo is slow to import.

Dynamo never sees the step's own code, so it cannot know what the trace bakes in. A guard on the step's
fingerprint makes a compiled program notice the same changes as an eager call.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable
from types import ModuleType
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from cellwright import internals
from cellwright.compiler.step import Step, parse, with_resets
from cellwright.compiler.tracing import Blocker, Fingerprint, Request, Scope, Trace, Untraceable
from cellwright.compiler.tracing.blockers import refusal
from cellwright.compiler.tracing.recorder import reads_value
from cellwright.scanning import reports, traces
from cellwright.scanning.job import Job
from cellwright.scanning.torch_compile import symbolic
from cellwright.scanning.torch_compile.rebuilding import Rebuilder
from cellwright.scanning.traces import Found, Outcome, Reach

# Dynamo can call no method of a constant function's result, but it can of a module's attribute.
_kept = ModuleType("kept_traces")
# The kinds of step whose sizes have changed. A graph holds for one size; an eager call serves them all.
_resized: set[Hashable] = set()
_RESIZED = (Blocker("its sizes change from call to call"),)


def _keep(value: Any) -> str:
    name = f"kept_{id(value)}"
    setattr(_kept, name, value)
    return name


def find(job: Job, request: Request) -> tuple[Outcome, Reach]:
    tensors = [*job.inputs, *job.states, *job.weights.values()]
    counts = len(job.inputs), len(job.states), tuple(job.weights)
    constants = job.call, _specialised(job.options), counts, request.autocast
    outcome, held = _kept_trace(job.cell, tensors, request.batch, constants)
    return outcome, Reach(None, held)


def _specialised(value: Any) -> Any:
    """With dynamic shapes, Dynamo makes symbols even of widths and rates."""
    if isinstance(value, tuple):
        return tuple([_specialised(item) for item in value])
    return guard_scalar(value) if isinstance(value, (int, float)) else value


def _kept_trace(cell: Any, tensors: list, batch: int | None, constants: tuple) -> tuple[Outcome, list]:
    # `_keep_trace` reads this frame's variables, and fills `held` with the tensors that the trace reads.
    # As an argument the cell would be guarded by identity, and every instance of a model compiled anew.
    held: list = []
    return getattr(_kept, _keep_trace(*constants)), held


@torch.compiler.assume_constant_result
def _keep_trace(call: Any, options: tuple, counts: tuple, autocast: torch.dtype | None) -> str:
    try:
        with internals.dynamo_admitting_rnns():
            return _keep(_trace(call, options, counts, autocast))
    except Untraceable as error:
        return _keep(error.blockers)
    except (LookupError, AttributeError, TypeError) as error:  # Dynamo's variables are no public interface
        reason = f"it cannot be read from this release of torch.compile ({error})"
        return _keep((Blocker(reason, "Upgrade cellwright."),))


def _trace(call: Any, options: tuple, counts: tuple, autocast: torch.dtype | None) -> Outcome:
    frame = internals.dynamo_frame()
    rebuilder, (inputs, states, names) = Rebuilder(frame.output.side_effects), counts
    cell, tensors, batch = [
        rebuilder.value_of(frame.symbolic_locals[n]) for n in ("cell", "tensors", "batch")
    ]
    if traces.kind_of(cell) in _resized and may_break_graph():
        return _RESIZED
    weights = dict(zip(names, tensors[inputs + states :], strict=True))
    job = Job(cell, call, options, tensors[:inputs], tensors[inputs:][:states], weights=weights)
    request = traces.request_of(job if inputs else job._replace(steps=1))
    found, reach = symbolic.find(job, traces.reach_of(job), request._replace(batch=batch, autocast=autocast))

    outside, scope = rebuilder.outside(), traces.scope_of(cell)
    fingerprint = Fingerprint(tuple([value for value, _ in outside]), scope)
    rebuilder.check_unchanged(fingerprint)
    if not isinstance(found, Found):
        return found
    _check_is_one_operator(found.trace, fingerprint)
    if found.trace.step.resizable and may_break_graph():
        _resized.add(traces.kind_of(cell))
        return _RESIZED

    used = [reach.tensors[found.sources[index]] for index in found.trace.prelude.sources]
    held = rebuilder.variables_of(used, fingerprint)
    read = functools.partial(_key, scope)
    internals.add_dynamo_guard(
        "the step's settings", read, fingerprint.key, [source for _, source in outside]
    )
    frame.symbolic_locals["held"].items.extend(held)
    _fill_caches(found.trace.step)
    trace = dataclasses.replace(found.trace, prelude=found.trace.prelude.with_spelled_floats())
    return found._replace(trace=trace, sources={index: n for n, index in enumerate(trace.prelude.sources)})


def _key(scope: Scope, *values: Any) -> Hashable:
    fingerprint = Fingerprint(values, scope)
    return fingerprint.key if fingerprint.vouches else None


def _check_is_one_operator(trace: Trace, fingerprint: Fingerprint) -> None:
    """An eager call can check, trace again or fall back every time; a compiled program cannot."""
    if trace.scratch:
        reason = f"under torch.compile, it may not assign to `{trace.scratch[0].name}`"
        raise refusal(reason, "Use a local variable.")
    if trace.values_read[0].sources:
        raise reads_value()
    for failure in trace.failures:
        if failure.reason == reads_value().blockers[0].reason:
            raise Untraceable(failure)
    if trace.asks_settings or not fingerprint.vouches:
        raise refusal(
            "torch.compile cannot watch all the settings that it reads", "Read them before the scan."
        )


def _fill_caches(step: Step) -> Step:
    """Dynamo would otherwise trace how these are computed."""
    step.text, step.input_widths, step.state_widths, step.output_widths  # noqa: B018
    return step


def step_with_resets(step: Step, count: int, to_zero: bool) -> Step:
    return getattr(_kept, _keep_with_resets(step.text, count, to_zero))


@torch.compiler.assume_constant_result
def _keep_with_resets(text: str, count: int, to_zero: bool) -> str:
    return _keep(_fill_caches(with_resets(parse(text), count, to_zero)))


@torch.compiler.assume_constant_result
def may_break_graph() -> bool:
    """False under `fullgraph=True` and strict export."""
    try:
        frame = internals.dynamo_frame()
        return not (frame.output.root_tx.one_graph or frame.output.export)
    except (LookupError, AttributeError):
        return False


@torch.compiler.disable
def outside_the_graph(function: Callable, *arguments: Any) -> Any:
    return function(*arguments)


@torch.compiler.assume_constant_result
def forced() -> str | None:
    with contextlib.suppress(LookupError):  # every back end gives the same results
        internals.add_dynamo_guard("the forced back end", reports.forced, reports.forced(), [])
    return reports.forced()


@torch.compiler.assume_constant_result
def report(cell_name: str, reason: str, warns: bool) -> None:
    reports.report(cell_name, reason, warns)
