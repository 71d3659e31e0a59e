"""Stops a trace where the cell does something that a graph of one step cannot stand for."""

from __future__ import annotations

import dis
import operator
import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from cellwright.compiler.tracing.calls import Call, tensors_in
from cellwright.compiler.tracing.fingerprint import is_library
from cellwright.compiler.tracing.untraceable import Untraceable

_READS_VALUE = "it reads a tensor's value in Python, as `if`, `.item()`, `float()` and `print()` do"
# Methods and attributes that the dispatcher does not see, or not always.
_ESCAPES = {
    **dict.fromkeys(["item", "tolist", "numpy", "data_ptr", "untyped_storage", "storage"], _READS_VALUE),
    **dict.fromkeys(["__bool__", "__float__", "__int__", "__index__", "__complex__"], _READS_VALUE),
    **dict.fromkeys(["__array__", "__dlpack__", "__repr__", "__format__"], _READS_VALUE),
    **dict.fromkeys(
        ["backward", "detach_", "grad", "grad_fn", "register_hook", "requires_grad", "requires_grad_"],
        "it works with autograd itself",
    ),
    "retain_grad": "it works with autograd itself",
}
# These read the values of tensors in a list with the dispatcher switched off.
_BUILD_FROM_LISTS = frozenset({"tensor", "as_tensor", "asarray", "new_tensor", "new", "__getitem__"})


def check_operation(call: Call) -> None:
    if _inside_custom_function():
        raise Untraceable("it is part of a custom autograd.Function")
    if not any("Tensor" in str(result.type) for result in call.func._schema.returns):
        raise Untraceable(_READS_VALUE)
    if "batch_norm" in call.name and call.named.get("training"):
        raise Untraceable("it mixes the rows of the batch")
    by_position = call.name == "index" and all(index.dtype != torch.bool for index in call.tensors[1:])
    if torch.Tag.dynamic_output_shape in call.func.tags and not by_position:
        raise Untraceable("the shape of its result depends on a tensor's values")


def _inside_custom_function() -> bool:
    """Autograd runs its forward with forward-mode derivatives off, which `no_grad` leaves on."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


class EscapeGuard(TorchFunctionMode):
    """Watches what passes from tensors to Python."""

    def __init__(self, batch: int) -> None:
        super().__init__()
        self.batch = batch
        self.running = ""  # the name of the function or attribute that the cell last asked for
        self.refusals: list[Untraceable] = []

    def refusal(self, reason: str) -> Untraceable:
        """An error to raise inside the cell. It is kept, since the cell may catch it and carry on."""
        self.refusals.append(Untraceable(reason))
        return self.refusals[-1]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "__set__":
            raise self.refusal(f"`{func.__self__.__name__}`: it assigns to an attribute of a tensor")
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
        if name in _ESCAPES:
            raise self.refusal(f"`{name.strip('_') if name[:2] == '__' else name}`: {_ESCAPES[name]}")
        if name in _BUILD_FROM_LISTS and _lists_tensors(name, [*args, *kwargs.values()]):
            raise self.refusal(f"`{name.strip('_')}`: it copies the values of a list of tensors; use `stack`")
        self.running = name
        result = func(*args, **kwargs)
        if name in ("shape", "size", "numel"):
            return (
                torch.Size(map(self._marked, result)) if isinstance(result, tuple) else self._marked(result)
            )
        # Python strips the mark from a length, so any comparison beside it may be one of the batch size.
        if name == "__len__" and isinstance(self._marked(result), _BatchSize) and _caller_compares():
            raise self.refusal("`len`: it may branch on the batch size; use `.shape[0]`")
        return result

    def _marked(self, size: int) -> int:
        return _BatchSize(size, self) if size and size % self.batch == 0 else size


def _lists_tensors(name: str, arguments: list[Any]) -> bool:
    if name == "__getitem__" and isinstance(arguments[1], tuple):
        arguments = list(arguments[1])
    return any(tensors_in(argument) for argument in arguments if not isinstance(argument, Tensor))


def _is_users(frame: FrameType) -> bool:
    return not is_library(frame.f_globals.get("__name__"))


def _caller_compares() -> bool:
    callers = [frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()) if _is_users(frame)]
    steps = dis.get_instructions(callers[0]) if callers else ()
    return any(step.opname in ("COMPARE_OP", "CONTAINS_OP") for step in steps)


def _guarded(
    apply: Callable[[int, Any], Any], harmless: Callable[[int, Any], bool], marks: bool = False
) -> Any:
    def method(self: _BatchSize, other: Any) -> Any:
        if not isinstance(other, (int, float)):
            return NotImplemented
        both = isinstance(other, _BatchSize)
        plain = int(self), int(other) if both else other
        if not both and not harmless(*plain) and _is_users(sys._getframe(1)):
            raise self.guard.refusal("it branches on the batch size, or computes with it")
        result = apply(*plain)
        return _BatchSize(result, self.guard) if marks and not both and isinstance(result, int) else result

    return method


class _BatchSize(int):
    """A multiple of the batch size. Two traces cannot reveal `if batch == 1`, so the number itself does."""

    guard: EscapeGuard

    def __new__(cls, size: int, guard: EscapeGuard) -> _BatchSize:
        marked = super().__new__(cls, size)
        marked.guard = guard
        return marked

    __hash__ = int.__hash__
    __eq__ = _guarded(operator.eq, lambda size, other: other <= 0 or size == other)
    __ne__ = _guarded(operator.ne, lambda size, other: other <= 0 or size == other)
    __lt__ = _guarded(operator.lt, lambda size, other: other <= 1)
    __ge__ = _guarded(operator.ge, lambda size, other: other <= 1)
    __gt__ = _guarded(operator.gt, lambda size, other: other <= 0)
    __le__ = _guarded(operator.le, lambda size, other: other <= 0)
    __mul__ = __rmul__ = _guarded(operator.mul, lambda size, other: True, marks=True)
    __floordiv__ = _guarded(operator.floordiv, lambda size, other: size % other == 0, marks=True)
    __mod__ = _guarded(operator.mod, lambda size, other: size % other == 0)
    __add__ = __radd__ = _guarded(operator.add, lambda size, other: other == 0, marks=True)
    __sub__ = _guarded(operator.sub, lambda size, other: other == 0, marks=True)
