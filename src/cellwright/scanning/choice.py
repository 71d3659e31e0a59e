"""Decides which back end runs a job, and why."""

from __future__ import annotations

import functools
import importlib.util
import os
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cellwright import internals
from cellwright.backends.failures import BuildError
from cellwright.compiler.tracing import Blocker
from cellwright.compiler.tracing.trace import is_within_a_step
from cellwright.scanning import reports, traces
from cellwright.scanning.binding import Bound, load_backend
from cellwright.scanning.job import Job
from cellwright.scanning.memos import Guard, LayoutMemo
from cellwright.scanning.torch_compile import symbolic
from cellwright.scanning.torch_func import transforms
from cellwright.scanning.traces import Found, Reach, autocast_dtype

COMPILED_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_HAS_TRITON = importlib.util.find_spec("triton") is not None
_NOTHING = Reach(None, ())


class Binding(NamedTuple):
    """Kernels, and the calls that they are for."""

    bound: Bound
    guard: Guard
    grad_mode: bool


class Choice:
    """How calls like one run. The reference back end comes with a `reason`; with `blockers`, that warns."""

    def __init__(
        self, backend: str, reason: str = "", blockers: tuple[Blocker, ...] = (), found: Found | None = None
    ) -> None:
        self.backend, self.blockers, self.found = backend, blockers, found
        self.reason = reason or reports.describe(blockers)
        self.operands: list[int] | None = None  # their places in the reach, if no tensor needs preparing
        self.latest: Binding | None = None  # of an eager call


def blocked(reason: str, remedy: str) -> Choice:
    return Choice("reference", "", (Blocker(reason, remedy),))


_choices = LayoutMemo()


def choose(job: Job) -> tuple[Choice, Reach]:
    """Plain eager calls, which are nearly all, find their choice by one guard."""
    if not is_plain_call():
        return _choose(job, None)
    reach = traces.reach_of(job)
    tensors = [*job.inputs, *job.states, *job.weights.values(), *(job.restarts or ())]
    if job.resets is not None:
        tensors.append(job.resets)
    narrowed = internals.is_any_autocast_enabled() and autocast_dtype(job.states[0].device)
    rows = job.steps, job.lengths is not None and job.lengths.shape, job.resets is None
    form = job.call, job.options, job.reverse, rows, torch.is_grad_enabled(), narrowed
    choice = None if reach.key is None else _choices.get((reach.key, form), tensors)
    if choice is None or (choice.found.trace.values_read[1] and not traces.still_holds(choice.found, reach)):
        choice, reach = _choose(job, reach)
        if reach.key is not None and choice.backend == "cpu" and choice.found:
            choice.operands = None if job.restarts else choice.found.plain_operands(reach)
            _choices.keep((reach.key, form), tensors, choice)
    return choice, reach


def _choose(job: Job, reach: Reach | None) -> tuple[Choice, Reach]:
    in_dynamo, device = torch.compiler.is_dynamo_compiling(), job.states[0].device
    if not in_dynamo and is_within_a_step():
        return Choice("nested", "it is part of another scan's step"), _NOTHING
    if (wanted := forced()) == "reference":
        return Choice("reference", "it was forced"), _NOTHING
    backend = wanted or ("cpu" if device.type == "cpu" else "triton")
    if refusal := _refusal(job, backend):
        return refusal, _NOTHING
    # To torch.jit.trace, sizes are tensors.
    request = traces.apart(traces.request_of, job) if torch.jit.is_tracing() else traces.request_of(job)
    if in_dynamo:
        found, reach = dynamo_support().find(job, request)
    elif internals.is_transformed():
        found, reach = transforms.find(job, request)
    else:
        found, reach = symbolic.find(job, reach or traces.reach_of(job), request)
    if not isinstance(found, Found):
        return Choice("reference", "", found), reach
    trace = found.trace
    if trace.mixing and (job.lengths is not None or job.resets is not None):
        return Choice("reference", "", trace.mixing), reach
    ragged = (job.lengths is not None or job.resets is not None) and trace.batch > 1
    if ragged and any([port.axis is None for port in (*trace.states[: len(job.states)], *trace.outputs)]):
        raise ValueError(
            "with lengths or resets, every tensor of the state and the output needs a batch axis"
        )
    used = [reach.tensors[found.sources[index]] for index in trace.prelude.sources]
    for tensor in used:
        if tensor.device != device and tensor.dim():
            raise ValueError(f"the cell holds a tensor on device {tensor.device}, but x is on {device}")
    return _refusal_of_memory(used) or Choice(backend, "the step compiles to fused kernels", (), found), reach


def forced() -> str | None:
    return (dynamo_support() if torch.compiler.is_dynamo_compiling() else reports).forced()


def report(job: Job, choice: Choice) -> None:
    """Of a job that ran as a loop: raises if another back end was forced, and warns of any blockers."""
    if choice.backend != "nested":
        cell = job.cell.func if isinstance(job.cell, functools.partial) else job.cell
        name = getattr(cell, "__name__", type(cell).__name__)
        reporter = dynamo_support() if torch.compiler.is_dynamo_compiling() else reports
        reporter.report(name, choice.reason, len(choice.blockers) > 0)


def is_plain_call() -> bool:
    """Whether nothing traces, transforms or redirects this call, so it may go straight to a CPU kernel."""
    watched = torch.compiler.is_compiling() or internals.dispatch_modes() or internals.is_jit_tracing()
    return not (
        watched or internals.is_transformed() or reports.forced() not in (None, "cpu") or is_within_a_step()
    )


def dynamo_support() -> Any:
    from cellwright.scanning.torch_compile import dynamo

    return dynamo


def _refusal(job: Job, backend: str) -> Choice | None:
    """The reference back end, if the call rules out kernels whatever the step does."""
    tensors, device = (*job.inputs, *job.states), job.states[0].device
    if device.type == "meta" or job.size()[0] == 0 or any([tensor.numel() == 0 for tensor in tensors]):
        return Choice("reference", "there is nothing to compute")
    if internals.MISSING:
        return blocked(f"this release of PyTorch lacks {', '.join(internals.MISSING)}", "Upgrade cellwright.")
    if refusal := _unavailable(backend, device):
        return refusal
    if internals.is_transformed() and not transforms.are_supported():
        reason = "forward-mode derivatives, and torch.func in a traced program, need PyTorch's own operations"
        return blocked(reason, 'Where that is meant, use `cw.backend("reference")`.')
    for tensor in tensors:
        if (tensor.is_floating_point() or tensor.is_complex()) and tensor.dtype not in COMPILED_DTYPES:
            return blocked(f"{tensor.dtype} is not compiled", 'Use float32, or `cw.backend("reference")`.')
    return _refusal_of_memory(tensors)


def _unavailable(backend: str, device: torch.device) -> Choice | None:
    if backend == "cudnn":
        return Choice("reference", "it runs only stock RNN, LSTM and GRU layers")
    if device.type not in ("cpu", "cuda") or (backend == "cpu" and device.type != "cpu"):
        return blocked(f"there are no kernels for its tensors on {device}", "Use the CPU or CUDA.")
    if backend == "triton" and not _HAS_TRITON:
        return blocked("Triton is not installed", "Install it.")
    if backend == "triton" and device.type == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
        return Choice("reference", "CPU tensors need TRITON_INTERPRET=1")
    reason, is_reported = _obstacle(backend, device)
    return None if reason is None else Choice("reference", reason) if is_reported else blocked(reason, "")


@internals.assume_constant_result
def _obstacle(backend: str, device: torch.device) -> tuple[str | None, bool]:
    try:
        return load_backend(backend).obstacle(device), False
    except BuildError as error:
        if not reports.forced():  # which `report` answers with an error
            reports.report_build_failure(error)
        return f"its kernels cannot be built: {error}", True


def _refusal_of_memory(tensors: Iterable[Tensor]) -> Choice | None:
    if torch.compiler.is_compiling():
        return None
    for tensor in tensors:
        if tensor.layout is not torch.strided:
            return blocked(f"{tensor.layout} tensors are not compiled", "Make them dense.")
        kind = type(tensor)
        if kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ and not internals.is_stand_in(tensor):
            return blocked(f"a {kind.__name__} is not plain memory", "Use a plain tensor.")
    return None
