"""Finds a cell's trace while torch.compile reads the program. Loaded only then, as Dynamo is slow to import.

Dynamo never sees the cell's own code, so it cannot know what the trace bakes in. A guard on the cell's
fingerprint makes a compiled program notice the same changes as an eager call.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from types import MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.guards import _get_closure_vars, install_guard
from torch._dynamo.source import GlobalStateSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import Source
from torch.fx.experimental.symbolic_shapes import guard_scalar

from cellwright.compiler.tracing import Untraceable, fingerprint
from cellwright.scanning import forcing, traces
from cellwright.scanning.job import Job, attribute

# Dynamo can call no method of a constant function's result, but it can of a module's attribute.
_kept = ModuleType("kept_traces")


def find(job: Job, signature: tuple) -> tuple[traces.Found | str, dict[int, Tensor]]:
    """The trace and the tensors that it reads, or the reason that there is none."""
    owner, method = job.cell, None
    if isinstance(owner, MethodType):
        owner, method = job.cell.__self__, job.cell.__func__.__name__
    if not isinstance(owner, nn.Module):
        return "under torch.compile, a cell must be a module or a module's method", {}
    found = _kept_trace(owner, method, _specialised(signature))
    if isinstance(found, str):
        return found, {}
    names = {index: found.names[index] for index in found.trace.prelude.sources}
    return found, {index: job.weights.get(name, attribute(owner, name)) for index, name in names.items()}


@torch.compiler.assume_constant_result
def forced() -> str | None:
    _recompile_on_change("the forced back end", forcing.forced, forcing.forced())
    return forcing.forced()


@torch.compiler.assume_constant_result
def report(cell_name: str, chosen: str, reason: str, fixable: bool) -> None:
    forcing.report(cell_name, chosen, reason, fixable)


def _specialised(value: Any) -> Any:
    """With dynamic shapes, Dynamo makes symbols even of widths and rates."""
    if isinstance(value, tuple):
        return tuple([_specialised(item) for item in value])
    return guard_scalar(value) if isinstance(value, (int, float)) else value


def _kept_trace(owner: nn.Module, method: str | None, signature: tuple) -> traces.Found | str:
    # `_keep_trace` reads `owner` from this frame. As an argument it would be guarded by identity,
    # and every instance of a model compiled anew.
    return getattr(_kept, _keep_trace(method, signature))


@torch.compiler.assume_constant_result
def _keep_trace(method: str | None, signature: tuple) -> str:
    output = InstructionTranslator.current_tx().output
    owner: Any = output.current_tx.symbolic_locals["owner"].realize()
    effects = output.side_effects
    found: traces.Found | str
    if owner.source is None or any(
        module in effects and effects.is_modified(effects[module]) for module in owner.value.modules()
    ):
        # Dynamo puts off assignments until the end of the program, so the real cell is out of date.
        found = "the compiled program itself builds it or assigns to its attributes"
    else:
        key = functools.partial(_key, method)
        _recompile_on_change("the cell's attributes", key, key(owner.value), owner.source)
        found = _trace(_cell(owner.value, method), signature)
    name = f"trace_{id(found)}"
    setattr(_kept, name, found)
    return name


def _trace(cell: Any, signature: tuple) -> traces.Found | str:
    try:
        found = traces.find(cell, traces.Signature(*signature))[0]
    except Untraceable as error:
        return str(error)
    if any(index not in found.names for index in found.trace.prelude.sources):
        return "under torch.compile, every tensor that it uses must be an attribute of a module"
    found.trace.step.text, found.trace.step.state_widths  # noqa: B018 (cached now, as Dynamo would trace them)
    return found


def _cell(owner: Any, method: str | None) -> Any:
    return getattr(owner, method, None) if method else owner


def _key(method: str | None, owner: Any) -> Hashable:
    try:
        return fingerprint(_cell(owner, method))[0]
    except Untraceable as error:
        return str(error)


def _recompile_on_change(
    what: str, read: Callable[..., Hashable], expected: Hashable, source: Source | None = None
) -> None:
    """Guards `read() == expected`; with a `source`, `read` is given the value that the call has there."""

    def add_guard(builder: Any, guard: Any) -> None:
        condition = f"read({'' if source is None else builder.arg_ref(guard)}) == expected"
        closure = {**_get_closure_vars(), "read": read, "expected": expected}
        builder.add_python_lambda_leaf_guard_to_root([condition], [f"{what} changed"], closure)

    install_guard((source or GlobalStateSource()).make_guard(add_guard))
