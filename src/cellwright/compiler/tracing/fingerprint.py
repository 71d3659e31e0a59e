"""Everything about a cell that a trace may have baked in, so that changing any of it traces again."""

from __future__ import annotations

import contextlib
import contextvars
import enum
import functools
import io
import logging
import os
import random
import sys
import types
import weakref
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from torch.nn.modules import module as module_hooks

from cellwright.compiler.tracing.names import names_in
from cellwright.compiler.tracing.untraceable import Untraceable

MAX_ITEMS = 10_000

_PLAIN = frozenset({int, complex, str, bytes, type(None), torch.dtype, torch.device, range})
_BOOKKEEPING = frozenset(vars(torch.nn.Module())) - {"training", "_parameters", "_buffers", "_modules"}
_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "einops", "_pytest"}
_OWN_CODE = ("cellwright.cells", "cellwright.layers", "cellwright.scanning", "cellwright.compiler")
# Objects whose insides say nothing about a step's arithmetic.
_OPAQUE = (
    *(type, types.FunctionType, types.ModuleType, enum.Enum, logging.Logger, io.IOBase),
    *(torch._ops.OperatorBase, torch._ops.OpOverloadPacket),
)
# A trace always runs with gradients and without autocast, so it would see only one answer.
_MODE_QUERIES = frozenset({"is_grad_enabled", "is_inference_mode_enabled", "is_autocast_enabled"})


_Result = TypeVar("_Result")


def _by_class(function: Callable[[type], _Result]) -> Callable[[type], _Result]:
    return functools.lru_cache(maxsize=1024)(function)


def fingerprint(cell: object) -> tuple[Hashable, list[torch.Tensor]]:
    """A key, and the tensors within the cell's reach. Cells with equal keys have the same trace.

    The key covers attributes at any depth, class attributes, and the globals and closures of the
    user's own functions. It holds a tensor's shape, strides and dtype, never its values.
    """
    walk = _Walk()
    walk.visit(cell)
    return tuple(walk.key), walk.tensors


def reachable(cell: object) -> list[Any]:
    """The objects that `fingerprint` looks into."""
    walk = _Walk()
    walk.visit(cell)
    return [value for _, value in walk.seen.values() if id(value) not in walk.opaque]


def opaque(cell: object) -> dict[int, Any]:
    """By id, the objects that `fingerprint` knows only by identity. A copy of the cell may share them."""
    walk = _Walk()
    walk.visit(cell)
    return walk.opaque


def is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.nn.Parameter or type(tensor) is torch.Tensor


@functools.lru_cache(maxsize=1024)
def is_library(module: str | None) -> bool:
    """Library code does not change while a program runs, so its identity is enough."""
    return module is not None and (module.partition(".")[0] in _LIBRARIES or module.startswith(_OWN_CODE))


@_by_class
def _users_classes(kind: type) -> tuple[type, ...]:
    return tuple(base for base in kind.__mro__ if not is_library(base.__module__))


@_by_class
def _slots(kind: type) -> tuple[str, ...]:
    owners = [base for base in kind.__mro__ if "__slots__" in vars(base)]
    return tuple(n for o in owners for n, v in vars(o).items() if isinstance(v, types.MemberDescriptorType))


def has_hooks(module: torch.nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or module_hooks._global_forward_hooks
        or module_hooks._global_forward_pre_hooks
        or module_hooks._global_backward_hooks
        or module_hooks._global_backward_pre_hooks
    )


class _Walk:
    def __init__(self) -> None:
        self.key: list[Any] = []
        self.tensors: list[torch.Tensor] = []
        self.seen: dict[int, tuple[int, object]] = {}  # holds each object, so that its id stays its own
        self.opaque: dict[int, Any] = {}

    def visit(self, value: Any) -> None:
        kind, key = type(value), self.key
        if kind in _PLAIN:
            key.append(value)
        elif kind is bool or kind is float:
            key.append((repr(value),))  # to Python, True equals 1 and -0.0 equals 0
        elif id(value) in self.seen:
            key.append(("again", self.seen[id(value)][0]))
        else:
            self.seen[id(value)] = len(key), value
            if isinstance(value, torch.Tensor):
                self._tensor(value)
            elif isinstance(value, torch.nn.Module):
                self._module(value)
            elif kind is dict:
                self._mapping(value)
            elif kind is tuple:
                self._items(value)
            else:
                self._other(value)

    def _tensor(self, tensor: torch.Tensor) -> None:
        self.tensors.append(tensor)
        if is_plain(tensor):
            strides = tensor.stride() if tensor.layout is torch.strided else None
            self.key.append((type(tensor), tensor.shape, strides, tensor.dtype))
            if vars(tensor) and (public := {k: v for k, v in vars(tensor).items() if k[0] != "_"}):
                self._mapping(public)
        elif any("__torch_function__" in vars(base) for base in _users_classes(type(tensor))):
            raise Untraceable(f"it holds a {type(tensor).__name__}, which redefines PyTorch's functions")
        else:
            self.key.append((type(tensor), tuple(map(int, tensor.shape)), tensor.dtype))

    def _items(self, items: Collection[Any]) -> None:
        if len(items) + len(self.key) > MAX_ITEMS:
            raise Untraceable(f"it refers to more than {MAX_ITEMS:,} Python values, too many to watch")
        self.key.append(len(items))
        for item in items:
            self.visit(item)

    def _mapping(self, mapping: Mapping[Any, Any]) -> None:
        self.key.append(tuple(mapping))
        if mapping:
            self._items(mapping.values())

    def _module(self, module: torch.nn.Module) -> None:
        if isinstance(module, torch.jit.ScriptModule):
            raise Untraceable("it holds a TorchScript module, whose attributes cannot be watched")
        if has_hooks(module):
            raise Untraceable(f"{type(module).__name__} has hooks, which must run at every step")
        self._instance(type(module), {k: v for k, v in vars(module).items() if k not in _BOOKKEEPING})

    def _instance(self, kind: type, attributes: Mapping[str, Any]) -> None:
        self.key.append(kind)
        self._mapping(attributes)
        for base in _users_classes(kind):
            self.visit(base)

    def _other(self, value: Any) -> None:
        if isinstance(value, torch.jit.ScriptFunction):
            raise Untraceable(f"`{value.name}`: TorchScript may run operations out of the trace's sight")
        if (parts := _parts_of_wrapper(value)) is not None:
            self._items(parts)
        elif isinstance(value, types.FunctionType) and not is_library(value.__globals__.get("__name__")):
            self._function(value)
        elif isinstance(value, type) and not is_library(value.__module__):
            self._class(value)
        elif isinstance(value, types.ModuleType) and not is_library(value.__name__):
            self.opaque[id(value)] = value
            self._mapping({name: item for name, item in vars(value).items() if name[:2] != "__"})
        elif isinstance(value, (np.ndarray, np.generic)):
            self.key.append((value.shape, value.dtype.str, value.tobytes()))
        elif isinstance(value, (random.Random, np.random.RandomState, np.random.Generator)):
            self.key.append(type(value))  # a step that draws from one is refused for its side effect
        elif isinstance(value, _OPAQUE):
            self._by_identity(value)
        elif isinstance(value, Iterator) and is_library(type(value).__module__):
            raise Untraceable(f"it holds an iterator ({type(value).__name__}), whose place cannot be watched")
        else:
            self._object(value)

    def _object(self, value: Any) -> None:
        kind, is_container = type(value), isinstance(value, (Mapping, list, tuple, set, frozenset, deque))
        if isinstance(value, Mapping):
            self._mapping(value)
        elif is_container:
            self._items(value)
        elif isinstance(value, (int, float, str)):
            self.key.append(value)
        elif not (_is_open(value) or isinstance(value, Hashable)):
            self.key.append(repr(value))  # a slice or a bytearray
        if is_container or _is_open(value) or not isinstance(value, Hashable):
            slots = {name: getattr(value, name, None) for name in _slots(kind)}
            self._instance(kind, getattr(value, "__dict__", {}) | slots)
        else:
            self._by_identity(value)

    def _by_identity(self, value: Hashable) -> None:
        self.key.append(value)
        self.opaque[id(value)] = value

    def _class(self, kind: type) -> None:
        self.key.append(kind)
        # Special methods count, except those that only build or print an object.
        members = [
            member
            for name, member in vars(kind).items()
            if name[:2] != "__"
            or (isinstance(member, types.FunctionType) and name not in ("__init__", "__repr__"))
        ]
        self._items([*members, *_users_classes(kind)[1:]])

    def _function(self, function: types.FunctionType) -> None:
        code, scope = function.__code__, function.__globals__
        names = names_in(code)
        if asked := _MODE_QUERIES.intersection(names.attributes + names.globals):
            raise Untraceable(f"`{min(asked)}`: {function.__qualname__} may branch on PyTorch's mode")
        self.key.append(code)
        values = [scope.get(name) for name in names.globals]
        for imported in names.imports:
            values += sys.modules.get(imported), sys.modules.get(imported.partition(".")[0])
        for variable in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # not yet assigned
                values.append(variable.cell_contents)
        reached = _through_modules(values, names.attributes)
        self._items([*reached, function.__defaults__, function.__kwdefaults__, vars(function) or None])


def _is_open(value: Any) -> bool:
    """Whether an object keeps its state in attributes."""
    return hasattr(value, "__dict__") or bool(_slots(type(value)))


def _parts_of_wrapper(value: Any) -> tuple[Any, ...] | None:
    """What a built-in object holds out of sight of `vars`."""
    if isinstance(value, types.FunctionType):
        wraps = is_library(value.__globals__.get("__name__")) and hasattr(value, "__wrapped__")
        return (value.__code__, vars(value)["__wrapped__"]) if wraps else None
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, types.BuiltinMethodType) and not isinstance(value.__self__, types.ModuleType | None):
        return value.__name__, value.__self__
    if isinstance(value, (staticmethod, classmethod)):
        return (value.__func__,)
    if isinstance(value, property):
        return (value.fget,)
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, weakref.ref):
        return (value(),)
    if isinstance(value, contextvars.ContextVar):
        return (value.get(None),)
    return None


def _through_modules(values: list[Any], attributes: tuple[str, ...]) -> list[Any]:
    """The values, with each module replaced by what code that knows these attributes can get from it."""
    reached, modules = [], set()
    for value in values:  # grows as modules lead to more
        if not isinstance(value, types.ModuleType):
            reached.append(value)
        elif value not in modules:
            modules.add(value)
            reached.append(value.__name__)
            if not is_library(value.__name__):
                values += [vars(value)[name] for name in attributes if name in vars(value)]
            elif value is random:
                reached.append(vars(random)["_inst"])
            elif value is np.random or (value is np and "random" in attributes):
                reached.append(vars(np.random.mtrand)["_rand"])
            elif value is os:
                reached += [os.environ.get(name) for name in attributes if name.isidentifier()]
    return reached
