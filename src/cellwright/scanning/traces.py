"""Finds the trace for a job, tracing only when something that it bakes in has changed."""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cellwright.compiler.locks import COMPILING
from cellwright.compiler.tracing import Trace, Untraceable, fingerprint, trace

_MAX_TRACES = 512


class Signature(NamedTuple):
    """All that a trace depends on besides the cell."""

    call: Any
    options: tuple
    inputs: tuple[tuple[tuple[int, ...], torch.dtype], ...]
    state_widths: tuple[int, ...]
    resets: bool
    shown: int


class Found(NamedTuple):
    trace: Trace
    names: dict[int, str]  # of the cell's tensors that have a dotted name


class _Seal:
    def __init__(self) -> None:
        self.known: dict[Signature, tuple[Found, list[Tensor]]] = {}


_found: dict[Hashable, Found | str] = {}
_sealed: dict[int, _Seal] = {}  # by the cell's id


def seal(cell: nn.Module) -> None:
    """Promises that `cell` will never change, which spares each call a walk through its attributes."""
    if id(cell) not in _sealed:
        _sealed[id(cell)] = _Seal()
        weakref.finalize(cell, _sealed.pop, id(cell))


def seal_of(cell: Any) -> Hashable | None:
    """What stands for a sealed cell in a key. Unlike its id, it is never another's."""
    return _sealed.get(id(cell))


def find(cell: Any, signature: Signature) -> tuple[Found, list[Tensor]]:
    """The trace, and the cell's tensors in the order that it numbers them. Raises `Untraceable`."""
    if id(cell) not in _sealed:
        return _find_by_fingerprint(cell, signature)
    known = _sealed[id(cell)].known
    if (result := known.get(signature)) is None:
        if len(known) > _MAX_TRACES:
            known.clear()
        result = known[signature] = _find_by_fingerprint(cell, signature)
    return result


def _find_by_fingerprint(cell: Any, signature: Signature) -> tuple[Found, list[Tensor]]:
    if not (torch.compiler.is_compiling() or torch._C._is_tracing()):
        return _look_up(cell, signature)
    # PyTorch's own tracers record what this thread does, and must not record our trial steps.
    with ThreadPoolExecutor(1) as other_thread:
        return other_thread.submit(_look_up, cell, signature).result()


def _look_up(cell: Any, signature: Signature) -> tuple[Found, list[Tensor]]:
    key, tensors = fingerprint(cell)
    found = _found.get((key, signature))
    if found is None:
        with COMPILING:
            found = _found[key, signature] = _trace(cell, signature, tensors)
            if len(_found) > _MAX_TRACES:
                del _found[next(iter(_found))]
    if isinstance(found, str):
        raise Untraceable(found)
    return found, tensors


def _trace(cell: Any, signature: Signature, tensors: list[Tensor]) -> Found | str:
    call, options, inputs, state_widths, resets, shown = signature
    try:
        traced = trace(
            cell, lambda *args: call(*args, *options), inputs, state_widths, resets=resets, shown=shown
        )
    except Untraceable as error:
        return str(error)
    owner = cell.__self__ if isinstance(cell, MethodType) else cell
    names: dict[int, str] = {}
    for prefix, module in owner.named_modules() if isinstance(owner, nn.Module) else ():
        for name, value in (module._parameters | module._buffers | vars(module)).items():
            names.setdefault(id(value), f"{prefix}.{name}" if prefix else name)
    return Found(traced, {i: names[id(tensor)] for i, tensor in enumerate(tensors) if id(tensor) in names})
