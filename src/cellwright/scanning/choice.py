"""Decides which back end runs a job, and why."""

from __future__ import annotations

import contextlib
import contextvars
import operator
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cellwright.compiler.tracing import Trace, Untraceable
from cellwright.scanning import traces
from cellwright.scanning.checks import check_device
from cellwright.scanning.job import Job, with_weights

BACKENDS = ("cpu", "reference")
COMPILED_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

_forced: contextvars.ContextVar[str | None] = contextvars.ContextVar("backend", default=None)
_warned: set[tuple[str, str]] = set()


class SlowCellWarning(UserWarning):
    """A cell cannot be compiled, and runs as a Python loop."""


class Choice(NamedTuple):
    backend: str
    reason: str
    trace: Trace | None = None
    tensors: dict[int, Tensor] = {}  # those of the cell that the trace reads
    fixable: bool = False  # the cell's author could make it compile


@contextlib.contextmanager
def backend(name: str) -> Iterator[None]:
    """Forces a back end within the block, on this thread. A call that it cannot run raises RuntimeError."""
    if name not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}; got {name!r}")
    token = _forced.set(name)
    try:
        yield
    finally:
        _forced.reset(token)


def _constant_to_compile(function: Any) -> Any:
    """`torch.compiler.assume_constant_result`, without its second of importing torch._dynamo."""
    function._dynamo_marked_constant = True
    return function


@_constant_to_compile
def forced() -> str | None:
    return _forced.get()


def choose(job: Job) -> Choice:
    wanted = forced()
    if wanted == "reference":
        return Choice("reference", "it was forced")
    if reason := _reason_not_to_compile(job):
        return Choice("reference", reason)
    inputs = tuple(
        (tuple(map(operator.index, x.shape[2:])), x.dtype if x.dtype == torch.bool else torch.float32)
        for x in job.inputs
    )
    widths = tuple(operator.index(state.shape[1]) for state in job.states)
    signature = job.call, job.options, inputs, widths, job.resets is not None, job.shown
    found, tensors = (_find_while_compiling if torch.compiler.is_dynamo_compiling() else _find)(
        job, signature
    )
    if isinstance(found, str):
        return Choice("reference", found, fixable=True)

    device, dtype = job.states[0].device, job.states[0].dtype
    for index, tensor in tensors.items():
        if tensor.dim():
            check_device(f"the cell's {found.names.get(index, 'tensor')}", tensor, device)
        if tensor.dtype != dtype and (tensor.is_floating_point() or tensor.is_complex()):
            if tensor.dtype not in COMPILED_DTYPES or not torch.is_autocast_enabled(device.type):
                return Choice(
                    "reference", f"it holds a {tensor.dtype} tensor beside a {dtype} state", fixable=True
                )
    if reason := _unusual(list(tensors.values())):
        return Choice("reference", reason)
    return Choice("cpu", "the cell compiles to fused kernels", found.trace, tensors)


def _reason_not_to_compile(job: Job) -> str | None:
    state = job.states[0]
    if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        return "torch.func transforms and forward-mode derivatives need a loop of PyTorch operations"
    if state.device.type != "cpu":
        return f"there are no kernels for {state.device.type} devices"
    if state.dtype not in COMPILED_DTYPES:
        return f"{state.dtype} is not compiled"
    for tensor in (*job.inputs, *job.states):
        if tensor.dtype != state.dtype and tensor.dtype != torch.bool:
            return f"it mixes {tensor.dtype} and {state.dtype}"
        if tensor.numel() == 0:
            return "there is nothing to compute"
    return _unusual([*job.inputs, *job.states])


def _unusual(tensors: Sequence[Tensor]) -> str | None:
    if not torch.compiler.is_compiling():
        for tensor in tensors:
            if tensor.layout != torch.strided:
                return f"{tensor.layout} tensors are not compiled"
            kind = type(tensor)
            if (
                kind.__torch_dispatch__ is not Tensor.__torch_dispatch__
                and "torch._subclasses" not in kind.__module__
            ):
                return f"a {kind.__name__} is not plain memory"
    return None


def _find(job: Job, signature: tuple) -> tuple[traces.Found | str, dict[int, Tensor]]:
    try:
        found, tensors = traces.find(job.cell, traces.Signature(*signature))
    except Untraceable as error:
        return str(error), {}
    return found, {
        i: job.weights.get(found.names.get(i, ""), tensors[i]) for i in found.trace.prelude.sources
    }


@_constant_to_compile
def _find_by_name(cell: Any, signature: tuple) -> traces.Found | str:
    try:
        found = traces.find(cell, traces.Signature(*signature))[0]
    except Untraceable as error:
        return str(error)
    if all(index in found.names for index in found.trace.prelude.sources):
        return found
    return "under torch.compile, every tensor that it uses must be an attribute of a module"


def _find_while_compiling(job: Job, signature: tuple) -> tuple[traces.Found | str, dict[int, Tensor]]:
    found = _find_by_name(job.cell, signature)
    if isinstance(found, str):
        return found, {}
    # torch.compile guards what it sees a step read. The step itself is dead code, and is dropped.
    job.call(with_weights(job.cell, job.weights), [x[0] for x in job.inputs], job.states, *job.options)
    tensors = {}
    for index in found.trace.prelude.sources:
        name, value = found.names[index], job.cell
        for part in name.split("."):
            value = getattr(value, part)
        tensors[index] = job.weights.get(name, value)
    return found, tensors


@_constant_to_compile
def report(cell_name: str, chosen: str, reason: str, fixable: bool) -> None:
    """Raises if another back end was forced; else warns, once, of a slow path that could be avoided."""
    if (wanted := _forced.get()) not in (None, chosen):
        raise RuntimeError(f"the {wanted} back end cannot run {cell_name}: {reason}")
    if fixable and (cell_name, reason) not in _warned:
        _warned.add((cell_name, reason))
        warnings.warn(f"{cell_name} runs as a slow Python loop: {reason}", SlowCellWarning, stacklevel=2)
