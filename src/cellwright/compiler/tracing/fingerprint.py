"""Everything that a step may have read, so that changing any of it traces again.

A `Scope` learns which code runs in a step. A `Fingerprint` follows only the names that this code mentions, so
a method that never runs, or an attribute that it never reads, costs nothing.
"""

from __future__ import annotations

import contextvars
import dis
import enum
import functools
import logging
import os
import random
import re
import sys
import threading
import types
import weakref
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from cellwright import internals
from cellwright.compiler.tracing.blockers import Blocker, is_library

MAX_VALUES = 10_000  # beyond this, tracing at every call is quicker than looking

_PLAIN = frozenset({int, complex, str, bytes, type(None), torch.dtype, torch.device, range, torch.Size})
# Objects whose insides say nothing about a step's arithmetic.
_OPAQUE = (
    *(type, types.FunctionType, types.BuiltinFunctionType, types.MethodDescriptorType, types.EllipsisType),
    *(
        types.WrapperDescriptorType,
        types.MemberDescriptorType,
        types.GetSetDescriptorType,
        np.ufunc,
        np.dtype,
    ),
    *(enum.Enum, logging.Logger, re.Pattern, type(threading.Lock()), type(threading.RLock())),
    *(torch.memory_format, torch.layout, torch.finfo, torch.iinfo, *internals.OPERATOR_TYPES),
)
# Code that mentions one of these can reach attributes that it does not name.
_REFLECTION = re.compile(
    r"(get|has)attr|vars|globals|eval|dir|__dict__|__getattribute__|as(dict|tuple)|attrgetter|state_dict|apply_"
    r"|(named_|_)?(parameters|buffers|modules|children)|get_(parameter|buffer|submodule)|functional_call|format"
)
_NOT_SETTINGS = internals.MODULE_BOOKKEEPING | {"__cellwright__"}  # the latter is a converted layer's engine
_IS_PYTHON_CLASS, _IS_IMMUTABLE = 1 << 9, 1 << 8  # among a type's flags


class Scope(NamedTuple):
    """The code that has been seen to run in a step, and the names that it mentions."""

    codes: frozenset[types.CodeType] = frozenset()
    names: frozenset[str] = frozenset({"training", "forward", "__call__"})
    variables: tuple[tuple[dict[str, Any], tuple[str, ...]], ...] = ()  # globals, and the modules it imports
    functions: tuple[tuple[Mapping[str, Any], str], ...] = ()  # those of libraries, which a user may patch
    reflects: bool = False

    def with_code(self, code: types.CodeType, scope: dict[str, Any]) -> Scope:
        global_names, imports, attributes = _names_in(code)
        owners = [vars(Tensor), *(vars(v) for v in map(scope.get, global_names) if _is_library_module(v))]
        owners += [vars(v) for own in owners[1:] for v in map(own.get, attributes) if _is_library_module(v)]
        functions = [
            (own, n) for own in owners for n in attributes if callable(own.get(n)) or own is owners[0]
        ]
        known = {(id(own), name) for own, name in self.functions}
        functions = [
            (own, n) for own, n in functions if (id(own), n) not in known and hasattr(Tensor, n) | (n in own)
        ]
        grown = self._replace(codes=self.codes | {code}, functions=(*self.functions, *functions))
        if is_library(scope.get("__name__")):
            return grown
        modules = tuple(name for full in imports for name in (full, full.partition(".")[0]))
        return grown._replace(
            names=self.names | {code.co_name, *attributes},
            variables=(*self.variables, (scope, global_names), *[(sys.modules, modules)] * bool(modules)),
            reflects=self.reflects or any(map(_REFLECTION.fullmatch, (*global_names, *code.co_names))),
        )


def _is_library_module(value: Any) -> bool:
    return isinstance(value, types.ModuleType) and is_library(value.__name__)


@functools.lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> tuple[tuple[str, ...], ...]:
    """Its globals, its imports, and the attributes and strings that it mentions."""
    steps = [step for step in dis.get_instructions(code) if isinstance(step.argval, str)]

    def arguments(*kinds: str) -> tuple[str, ...]:
        return tuple(dict.fromkeys(step.argval for step in steps if step.opname.endswith(kinds)))

    return arguments("_GLOBAL"), arguments("IMPORT_NAME"), arguments("ATTR", "METHOD", "IMPORT_FROM", "CONST")


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) is nn.Parameter or type(tensor) is Tensor


def layouts(tensors: Collection[Tensor]) -> tuple:
    """All that a kernel relies on in plain, strided tensors."""
    is_zero = internals.is_zero_tensor
    return tuple([(t.shape, t.stride(), t.dtype, t.device, t.is_neg() or is_zero(t)) for t in tensors])


class _Kind(NamedTuple):
    users_classes: tuple[type, ...]
    slots: tuple[str, ...]
    has_library_code: bool  # which may read any attribute
    is_transparent: bool  # all its state is in attributes


@functools.lru_cache(maxsize=1024)
def _kind(kind: Any) -> _Kind:
    bases = [base for base in kind.__mro__ if base not in (object, nn.Module)]
    users = tuple(base for base in bases if not is_library(base.__module__))
    members = (vars(base).items() for base in bases if "__slots__" in vars(base))
    slots = tuple(name for items in members for name, v in items if isinstance(v, types.MemberDescriptorType))
    in_python = [base.__flags__ & (_IS_PYTHON_CLASS | _IS_IMMUTABLE) == _IS_PYTHON_CLASS for base in bases]
    transparent = kind is types.SimpleNamespace or (all(in_python) and "pybind" not in type(kind).__name__)
    return _Kind(
        users,
        slots,
        any(b not in users and b.__module__ not in ("abc", "typing") for b in bases),
        transparent,
    )


class Fingerprint:
    """Steps with equal keys have the same trace, if the fingerprint `vouches` for that.

    The key holds a tensor's shape, strides and dtype, never its values.
    """

    def __init__(self, step: object, scope: Scope) -> None:
        self.scope, self.vouches = scope, True
        self.blockers: list[Blocker] = []
        self.tensors: list[Tensor] = []
        self.objects: list[Any] = []  # those that it looked into
        self._seen: dict[int, int] = {}
        self._key: list[Any] = [scope.codes, *[own.get(name) for own, name in scope.functions]]
        self._visit(step)
        for variables, names in scope.variables:
            for name in names:
                self._visit(variables.get(name))
        self.key: Hashable = tuple(self._key)

    def _visit(self, value: Any) -> None:
        kind, key = type(value), self._key
        if kind in _PLAIN:
            key.append(value)
        elif kind is bool or kind is float:
            key.append((repr(value),))  # to Python, True equals 1 and -0.0 equals 0
        elif id(value) in self._seen:
            key.append(("again", self._seen[id(value)]))
        else:
            self._seen[id(value)] = len(self.objects)
            self.objects.append(value)
            _visitor(kind)(self, value)  # type: ignore[arg-type]

    def _tensor(self, tensor: Tensor) -> None:
        self.tensors.append(tensor)
        if is_plain(tensor) and tensor.layout is torch.strided and not tensor.is_nested:
            self._key.append((type(tensor), tensor.requires_grad, layouts((tensor,))))
            # torch.compile leaves notes of its own on the tensors that it has seen.
            if vars(tensor) and (own := {n: v for n, v in vars(tensor).items() if "dynamo" not in n}):
                self._attributes(own, everything=False)
        elif any("__torch_function__" in vars(base) for base in _kind(type(tensor)).users_classes):
            reason = f"it holds a {type(tensor).__name__}, which redefines PyTorch's functions"
            self.blockers.append(Blocker(reason, "Use a plain tensor."))
        else:
            self._key.append(
                (type(tensor), tensor.requires_grad, tensor.dtype, tensor.is_nested or str(tensor.shape))
            )

    def _items(self, items: Collection[Any]) -> None:
        self._key.append(len(items))
        if len(items) + len(self._key) > MAX_VALUES:
            self.vouches = False
            return
        for item in items:
            if type(item) in _PLAIN:  # as most are, so they are spared a call
                self._key.append(item)
            else:
                self._visit(item)

    def _mapping(self, mapping: Mapping[Any, Any]) -> None:
        self._key.append(tuple(mapping) if len(mapping) < MAX_VALUES else None)
        if mapping:
            self._items(mapping.values())

    def _attributes(self, attributes: Mapping[str, Any], everything: bool) -> None:
        if attributes and not (everything or self.scope.reflects):
            names = self.scope.names
            attributes = {name: value for name, value in attributes.items() if name in names}
        self._mapping(attributes)

    def _module(self, module: nn.Module) -> None:
        own, kind = vars(module), _kind(type(module))  # type: ignore[arg-type]
        self.vouches = self.vouches and not isinstance(module, torch.jit.ScriptModule)
        self._key.append((type(module), vars(type(module)).get("forward"), internals.has_hooks(module)))
        attributes = {name: value for name, value in own.items() if name not in _NOT_SETTINGS}
        for table in internals.MODULE_TABLES:
            if isinstance(own[table], dict):
                attributes.update(own[table])
        self._attributes(attributes, kind.has_library_code)
        for base in kind.users_classes:
            self._visit(base)

    def _function(self, function: types.FunctionType) -> None:
        code = function.__code__
        if not is_library(function.__globals__.get("__name__")):
            self._key.append((code, id(function.__globals__)))
            self._attributes(vars(function), everything=False)
            if code in self.scope.codes:
                for variable in function.__closure__ or ():
                    self._visit(_contents(variable))
                self._visit(function.__defaults__)
                self._visit(function.__kwdefaults__)
        elif "__wrapped__" in vars(function):
            self._key.append(code)
            self._visit(vars(function)["__wrapped__"])
        else:
            self._key.append(function)

    def _method(self, method: types.MethodType) -> None:
        self._items((method.__func__, method.__self__))

    def _class(self, kind: type) -> None:
        self._key.append(kind if isinstance(kind, Hashable) else repr(kind))
        if not is_library(kind.__module__):
            own = vars(kind)
            names = own if self.scope.reflects else filter(self.scope.names.__contains__, own)
            self._mapping({name: own[name] for name in names if name[:2] != "__" or callable(own[name])})
            self._items(_kind(kind).users_classes[1:])

    def _other(self, value: Any) -> None:
        if (parts := _parts_of_wrapper(value)) is not None:
            self._items(parts)
        elif isinstance(value, (np.ndarray, np.generic)):
            self._key.append((value.shape, value.dtype.str, value.tobytes()))
        elif isinstance(value, (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)):
            self._key.append(type(value))  # a step that draws from one is refused for its side effect
        elif isinstance(value, _OPAQUE):
            self._key.append(value if isinstance(value, Hashable) else repr(value))
        elif isinstance(value, Iterator) and is_library(type(value).__module__):
            reason = f"it holds an iterator ({type(value).__name__}), whose place cannot be watched"
            self.blockers.append(Blocker(reason, "Pass its values as an input."))
        else:
            self._object(value)

    def _python_module(self, module: types.ModuleType) -> None:
        self._key.append(module)
        names = self.scope.names
        if not is_library(module.__name__):
            self._mapping({name: value for name, value in vars(module).items() if name in names})
        elif module is random:
            self._visit(random.random.__self__)  # type: ignore[attr-defined]
        elif module is np.random or (module is np and "random" in names):
            self._visit(np.random.rand.__self__)  # type: ignore[attr-defined]
        elif module is os or module is sys:
            self.vouches = self.vouches and names.isdisjoint(("environ", "getenv", "argv", "modules"))

    def _object(self, value: Any) -> None:
        kind = _kind(type(value))  # type: ignore[arg-type]
        if isinstance(value, Mapping):
            self._mapping(value)
        elif isinstance(value, (list, tuple, set, frozenset, deque)):
            self._items(value)
        elif isinstance(value, (int, float, str, slice, bytearray)):
            self._key.append(repr(value))
        elif isinstance(value, torch.SymInt):
            self.vouches = False
            return
        elif type(value) is object:
            self._key.append(value)
        elif not kind.is_transparent:  # such as a number in shared memory
            self.vouches = False
            return
        self._key.append(type(value))
        slots = {name: getattr(value, name, None) for name in kind.slots}
        self._attributes(getattr(value, "__dict__", {}) | slots, kind.has_library_code)
        for base in kind.users_classes:
            self._visit(base)


@functools.lru_cache(maxsize=1024)
def _visitor(kind: type) -> Callable[[Fingerprint, Any], None]:
    by_base: dict[type, Callable[[Fingerprint, Any], None]] = {
        Tensor: Fingerprint._tensor,
        nn.Module: Fingerprint._module,
        types.FunctionType: Fingerprint._function,
        types.MethodType: Fingerprint._method,
        types.ModuleType: Fingerprint._python_module,
        type: Fingerprint._class,
    }
    if kind is dict or kind is tuple:  # a subclass may have attributes too
        return Fingerprint._mapping if kind is dict else Fingerprint._items
    return next((visit for base, visit in by_base.items() if issubclass(kind, base)), Fingerprint._other)


def _contents(variable: types.CellType) -> Any:
    try:
        return variable.cell_contents
    except ValueError:  # not yet assigned
        return ...


def _parts_of_wrapper(value: Any) -> tuple[Any, ...] | None:
    """What a built-in object holds out of sight of `vars`."""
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
    if type(value).__name__ == "_tuplegetter":  # a named tuple's field
        return ()
    return None
