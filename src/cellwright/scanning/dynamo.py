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
from cellwright.compiler.tracing import Blocker, Form, Request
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
    state = job.states[0]
    kept = _kept_trace(owner, method, job.call, _specialised(job.options), job.inputs, job.states, job.weights, request.autocast, state.device)
    tensors: Any = {i: job.weights.get(name, attribute(owner, name)) for i, name in kept.names.items()}
    return kept.outcome, Reach(None, tensors)


@torch.compiler.assume_constant_result
def forced() -> str | None:
    _recompile_on_change("the forced back end", reports.forced, reports.forced())
    return reports.forced()


@torch.compiler.assume_constant_result
def report(cell_name: str, reason: str, warns: bool) -> None:
    reports.report(cell_name, reason, warns)
