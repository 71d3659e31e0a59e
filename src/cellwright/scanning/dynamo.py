"""Finds a cell's trace while torch.compile reads the program. Loaded only then, as Dynamo is slow to import.

Dynamo never sees the cell's own code, so it cannot know what the trace bakes in. A guard on the cell's
fingerprint makes a compiled program notice the same changes as an eager call.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable
from types import MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.guards import install_guard
from torch._dynamo.source import GlobalStateSource
from torch._dynamo.symbolic_convert import InstructionTranslator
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
        owner, method = owner.__self__, owner.__name__
    if not isinstance(owner, nn.Module):
        return "under torch.compile, a cell must be a module or a module's method", {}
    found = getattr(_kept, _keep_trace(owner, method, _specialised(signature)))
    if isinstance(found, str):
        return found, {}
    names = {index: found.names[index] for index in found.trace.prelude.sources}
    return found, {index: job.weights.get(name, attribute(owner, name)) for index, name in names.items()}


@torch.compiler.assume_constant_result
def forced() -> str | None:
    _recompile_on_change("the forced back end", forcing.forced)
    return forcing.forced()


@torch.compiler.assume_constant_result
def report(cell_name: str, chosen: str, reason: str, fixable: bool) -> None:
    forcing.report(cell_name, chosen, reason, fixable)


def _specialised(value: Any) -> Any:
    """With dynamic shapes, Dynamo makes symbols even of widths and rates."""
    if isinstance(value, tuple):
        return tuple([_specialised(item) for item in value])
    return guard_scalar(value) if isinstance(value, (int, float)) else value


@torch.compiler.assume_constant_result
def _keep_trace(owner: nn.Module, method: str | None, signature: tuple) -> str:
    found = _trace(owner, method, signature)
    name = f"trace_{id(found)}"
    setattr(_kept, name, found)
    return name


def _trace(owner: nn.Module, method: str | None, signature: tuple) -> traces.Found | str:
    # Dynamo puts off assignments until the end of the program, so the real cell would be out of date.
    effects = InstructionTranslator.current_tx().output.side_effects
    if any(module in effects and effects.is_modified(effects[module]) for module in owner.modules()):
        return "the compiled program itself builds it or assigns to its attributes"
    _recompile_on_change("the cell's attributes", functools.partial(_key, weakref.ref(owner), method))
    try:
        found = traces.find(_cell(owner, method), traces.Signature(*signature))[0]
    except Untraceable as error:
        return str(error)
    if any(index not in found.names for index in found.trace.prelude.sources):
        return "under torch.compile, every tensor that it uses must be an attribute of a module"
    found.trace.step.text, found.trace.step.state_widths  # noqa: B018 (cached now, as Dynamo would trace them)
    return found


def _cell(owner: Any, method: str | None) -> Any:
    return getattr(owner, method, None) if method else owner


def _key(owner: weakref.ref, method: str | None) -> Hashable:
    try:
        return fingerprint(_cell(owner(), method))[0]
    except Untraceable as error:
        return str(error)


def _recompile_on_change(what: str, read: Callable[[], Hashable]) -> None:
    closure = {"read": read, "expected": read()}

    def add_guard(builder: Any, guard: Any) -> None:
        builder.add_python_lambda_leaf_guard_to_root(["read() == expected"], [f"{what} changed"], closure)

    install_guard(GlobalStateSource().make_guard(add_guard))
