"""Finds a step's trace while torch.compile reads the program. Loaded only then, as Dynamo is slow to import.

Dynamo never sees the step's own code, so it cannot know what the trace bakes in. A guard on the step's
fingerprint makes a compiled program notice the same changes as an eager call.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from types import MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch._dynamo.guards import _get_closure_vars, install_guard
from torch._dynamo.source import GlobalStateSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import Source
from torch.fx.experimental.symbolic_shapes import guard_scalar

from cellwright.compiler.step import with_resets
from cellwright.compiler.tracing import Blocker, Request
from cellwright.scanning import reports, traces
from cellwright.scanning.job import Job, attribute
from cellwright.scanning.traces import Found, Outcome, Reach

# Dynamo can call no method of a constant function's result, but it can of a module's attribute.
_kept = ModuleType("kept_traces")


class _Kept(NamedTuple):
    outcome: Outcome
    names: dict[int, str]  # of the reach's tensors that the trace reads


def find(job: Job, request: Request) -> tuple[Outcome, Reach]:
    owner, method = job.cell, None
    if isinstance(owner, MethodType):
        owner, method = job.cell.__self__, job.cell.__func__.__name__
    if not isinstance(owner, nn.Module):
        reason = "under torch.compile, a cell must be a module or a module's method"
        return (Blocker(reason, "Make it one."),), Reach(None, ())
    tensors = [*job.inputs, *job.states, *job.weights.values()]
    counts = len(job.inputs), len(job.states), tuple(job.weights)
    constants = method, job.call, _specialised(job.options), counts, request.autocast, job.restarts is None
    kept = _kept_trace(owner, tensors, constants)
    held: Any = {i: job.weights.get(name, attribute(owner, name)) for i, name in kept.names.items()}
    return kept.outcome, Reach(None, held)


@torch.compiler.assume_constant_result
def forced() -> str | None:
    _recompile_on_change("the forced back end", reports.forced, reports.forced())
    return reports.forced()


@torch.compiler.assume_constant_result
def report(cell_name: str, reason: str, warns: bool) -> None:
    reports.report(cell_name, reason, warns)


def _specialised(value: Any) -> Any:
    """With dynamic shapes, Dynamo makes symbols even of widths and rates."""
    if isinstance(value, tuple):
        return tuple([_specialised(item) for item in value])
    return guard_scalar(value) if isinstance(value, (int, float)) else value


def _kept_trace(owner: nn.Module, tensors: list, constants: tuple) -> _Kept:
    # `_keep_trace` reads `owner` and `tensors` from this frame. As an argument the former would be guarded
    # by identity, and every instance of a model compiled anew.
    return getattr(_kept, _keep_trace(*constants))


@torch.compiler.assume_constant_result
def _keep_trace(
    method: str | None, call: Any, options: tuple, counts: tuple, autocast: Any, to_zero: bool
) -> str:
    output = InstructionTranslator.current_tx().output
    variables: Any = output.current_tx.symbolic_locals
    owner, effects = variables["owner"].realize(), output.side_effects
    if owner.source is None or any(
        module in effects and effects.is_modified(effects[module]) for module in owner.value.modules()
    ):
        # Dynamo puts off assignments until the end of the program, so the real cell is out of date.
        reason = "the compiled program itself builds it or assigns to its attributes"
        kept = _Kept((Blocker(reason, "Set it up outside."),), {})
    else:
        tensors = [
            each.realize().as_proxy().node.meta["example_value"] for each in variables["tensors"].items
        ]
        inputs, states, names = counts
        cell, weights = _cell(owner.value, method), dict(zip(names, tensors[inputs + states :], strict=True))
        job = Job(cell, call, options, tensors[:inputs], tensors[inputs : inputs + states], weights=weights)
        kept = _trace(owner.value, job, autocast)
        key = functools.partial(_key, method)
        _recompile_on_change("the cell's attributes", key, key(owner.value), owner.source)
    name = f"trace_{id(kept)}"
    setattr(_kept, name, kept)
    return name


def _trace(owner: nn.Module, job: Job, autocast: torch.dtype | None) -> _Kept:
    found, reach = traces.find(job, traces.reach_of(job), traces.request_of(job)._replace(autocast=autocast))
    if not isinstance(found, Found):
        return _Kept(found, {})
    names = {id(weight): name for name, weight in job.weights.items()}
    for prefix, module in owner.named_modules():
        for name, value in (module._parameters | module._buffers | vars(module)).items():
            names.setdefault(id(value), f"{prefix}.{name}" if prefix else name)
    used = {position: names.get(id(reach.tensors[position])) for position in found.sources.values()}
    trace = found.trace
    if None in used.values() or trace.scratch or trace.values_read[1] or trace.asks_settings:
        reason = (
            "under torch.compile, it may use only tensors that are a module's attributes, and change none"
        )
        return _Kept((Blocker(reason, "Register them."),), {})
    # Computed now, as Dynamo would trace them.
    vars(trace)["steps_with_resets"] = [
        with_resets(trace.step, len(job.states), flag) for flag in (False, True)
    ]
    for step in trace.step, *vars(trace)["steps_with_resets"]:
        step.text, step.input_widths, step.state_widths  # noqa: B018
    return _Kept(found, used)  # type: ignore[arg-type]


def _cell(owner: Any, method: str | None) -> Any:
    return getattr(owner, method, None) if method else owner


def _key(method: str | None, owner: Any) -> Hashable:
    return traces.settings_of(_cell(owner, method))


def _recompile_on_change(
    what: str, read: Callable[..., Hashable], expected: Hashable, source: Source | None = None
) -> None:
    """Guards `read() == expected`; with a `source`, `read` is given the value that the call has there."""

    def add_guard(builder: Any, guard: Any) -> None:
        condition = f"read({'' if source is None else builder.arg_ref(guard)}) == expected"
        closure = {**_get_closure_vars(), "read": read, "expected": expected}
        builder.add_python_lambda_leaf_guard_to_root([condition], [f"{what} changed"], closure)

    install_guard((source or GlobalStateSource()).make_guard(add_guard))
