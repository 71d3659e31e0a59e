"""Decides which back end runs a job, and why."""

from __future__ import annotations

import importlib.util
import operator
import os
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cellwright.backends.failures import BuildError
from cellwright.compiler.tracing import Trace, Untraceable
from cellwright.scanning import fallback, forcing, traces
from cellwright.scanning.checks import check_device
from cellwright.scanning.job import Job
from cellwright.scanning.programs import load_backend

COMPILED_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_HAS_TRITON = importlib.util.find_spec("triton") is not None


class Choice(NamedTuple):
    backend: str
    reason: str
    trace: Trace | None = None
    tensors: dict[int, Tensor] = {}  # noqa: RUF012 (those of the cell that the trace reads)
    fixable: bool = False  # the cell's author could make it compile


def choose(job: Job) -> Choice:
    if (wanted := forced()) == "reference":
        return Choice("reference", "it was forced")
    backend = wanted or ("cpu" if job.states[0].is_cpu else "triton")
    if reason := _unavailable(backend, job.states[0].device):
        return Choice("reference", reason)
    if refusal := _refusal(job):
        return refusal
    inputs = [
        (tuple(map(operator.index, x.shape[2:])), torch.bool if x.dtype is torch.bool else torch.float32)
        for x in job.inputs
    ]
    widths = [operator.index(state.shape[1]) for state in job.states]
    signature = job.call, job.options, tuple(inputs), tuple(widths), job.resets is not None, job.shown
    found, tensors = (_dynamo().find if torch.compiler.is_dynamo_compiling() else _find)(job, signature)
    if isinstance(found, str):
        return Choice("reference", found, fixable=True)

    device, dtype = job.states[0].device, job.states[0].dtype
    for index, tensor in tensors.items():
        if tensor.device != device and tensor.dim():
            check_device(f"the cell's {found.names.get(index, 'tensor')}", tensor, device)
        if tensor.dtype is not dtype and (tensor.is_floating_point() or tensor.is_complex()):
            if tensor.dtype in COMPILED_DTYPES and torch.is_autocast_enabled(device.type):
                continue
            return Choice("reference", f"it holds {tensor.dtype} beside a {dtype} state", fixable=True)
    return _refusal_of_memory(tensors.values()) or Choice(
        backend, "the cell compiles to fused kernels", found.trace, tensors
    )


def forced() -> str | None:
    return (_dynamo() if torch.compiler.is_dynamo_compiling() else forcing).forced()


def report(job: Job, choice: Choice) -> None:
    """Raises if `choice` is not the forced back end, and warns of a slow path that could be avoided."""
    name = getattr(job.cell, "__name__", type(job.cell).__name__)
    reporter = _dynamo() if torch.compiler.is_dynamo_compiling() else forcing
    reporter.report(name, choice.backend, choice.reason, choice.fixable)


def is_transformed() -> bool:
    """Whether this call is inside a torch.func transform or a forward-mode derivative."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def is_plain_call() -> bool:
    """Whether nothing traces, transforms or redirects this call, so it may go straight to a CPU kernel."""
    watched = torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() or torch._C._is_tracing()
    return not (watched or is_transformed() or forcing.forced() not in (None, "cpu"))


def _dynamo() -> Any:
    from cellwright.scanning import dynamo

    return dynamo


def _unavailable(backend: str, device: torch.device) -> str | None:
    if backend == "cpu":
        return _obstacle("cpu") if device.type == "cpu" else f"its tensors are on {device}"
    if backend == "cudnn":
        return "it runs only stock RNN, LSTM and GRU layers"
    if device.type not in ("cpu", "cuda"):
        return f"there are no kernels for {device.type} devices"
    if not _HAS_TRITON:
        return "Triton is not installed"
    if device.type == "cpu":
        return None if os.environ.get("TRITON_INTERPRET") == "1" else "CPU tensors need TRITON_INTERPRET=1"
    return _obstacle("triton", device.index)


def _obstacle(backend: str, gpu: int = 0) -> str | None:
    try:
        loaded = load_backend(backend)
        return None if backend == "cpu" else loaded.obstacle(torch.device("cuda", gpu))
    except BuildError as error:
        if not forcing.forced():  # which `report` answers with an error
            fallback.report_failure(error)
        return f"its kernels cannot be built: {error}"


# `torch.compiler.assume_constant_result`, without its slow import.
_obstacle._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _refusal(job: Job) -> Choice | None:
    """The reference back end, if the call rules out kernels whatever the cell does."""
    state, tensors = job.states[0], (*job.inputs, *job.states)
    if is_transformed():
        return Choice("reference", "torch.func and forward-mode derivatives need PyTorch's own operations")
    if state.dtype not in COMPILED_DTYPES:
        return Choice("reference", f"{state.dtype} is not compiled")
    for index, tensor in enumerate(tensors):
        if tensor.dtype is not state.dtype and (tensor.dtype != torch.bool or index >= len(job.inputs)):
            return Choice("reference", f"x and state mix {tensor.dtype} and {state.dtype}", fixable=True)
        if tensor.numel() == 0:
            return Choice("reference", "there is nothing to compute")
    return _refusal_of_memory(tensors)


def _refusal_of_memory(tensors: Iterable[Tensor]) -> Choice | None:
    if torch.compiler.is_compiling():
        return None
    for tensor in tensors:
        if tensor.layout is not torch.strided:
            return Choice("reference", f"{tensor.layout} tensors are not compiled")
        kind = type(tensor)
        if kind is Tensor or kind is nn.Parameter or kind.__module__.startswith("torch._subclasses"):
            continue
        if kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:
            return Choice("reference", f"a {kind.__name__} is not plain memory")
    return None


def _find(job: Job, signature: tuple) -> tuple[traces.Found | str, dict[int, Tensor]]:
    try:
        found, tensors = traces.find(job.cell, traces.Signature(*signature))
    except Untraceable as error:
        return str(error), {}
    weights, names = job.weights, found.names
    return found, {i: weights.get(names.get(i, ""), tensors[i]) for i in found.trace.prelude.sources}
