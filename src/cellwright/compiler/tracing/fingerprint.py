"""Everything about a cell that a trace may have baked in, so that changing any of it traces again."""

from __future__ import annotations

import argparse
import contextlib
import dis
import enum
import functools
import sys
import types
from collections import deque
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch

from cellwright.compiler.tracing.untraceable import Untraceable

MAX_ITEMS = 10_000

_PLAIN = frozenset({bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device, range})
_BOOKKEEPING = frozenset(vars(torch.nn.Module())) - {"training", "_parameters", "_buffers", "_modules"}
_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy"}
_OWN_CODE = ("cellwright.cells", "cellwright.layers")


def fingerprint(cell: object) -> tuple[Hashable, list[torch.Tensor]]:
    """A key, and the tensors within the cell's reach. Cells with equal keys have the same trace.

    The key covers attributes at any depth, class attributes, and the globals and closures of the
    user's own functions. It holds a tensor's shape and dtype, never its values.
    """
    walk = _Walk()
    walk.visit(cell)
    return tuple(walk.key), walk.tensors


@functools.lru_cache(maxsize=1024)
def _is_library(module: str | None) -> bool:
    """Library code does not change while a program runs, so its identity is enough."""
    return module is not None and (module.partition(".")[0] in _LIBRARIES or module.startswith(_OWN_CODE))


@functools.lru_cache(maxsize=1024)
def _users_classes(kind: type) -> tuple[type, ...]:
    return tuple(base for base in kind.__mro__ if not _is_library(base.__module__))


@functools.lru_cache(maxsize=1024)
def _globals_read(code: types.CodeType) -> tuple[str, ...]:
    names = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    inner = [name for c in code.co_consts if isinstance(c, types.CodeType) for name in _globals_read(c)]
    return tuple(dict.fromkeys(names + inner))


class _Walk:
    def __init__(self) -> None:
        self.key: list[Hashable] = []
        self.tensors: list[torch.Tensor] = []
        self.seen: dict[int, tuple[int, object]] = {}  # holds each object, so that its id stays its own

    def visit(self, value: Any) -> None:
        kind, key = type(value), self.key
        if kind in _PLAIN:
            key.append(value)
        elif id(value) in self.seen:
            key.append(("again", self.seen[id(value)][0]))
        else:
            self.seen[id(value)] = len(key), value
            if isinstance(value, torch.Tensor):
                key.append((tuple(map(int, value.shape)), value.dtype))
                self.tensors.append(value)
            elif isinstance(value, torch.nn.Module):
                if (
                    value._forward_hooks
                    or value._forward_pre_hooks
                    or value._backward_hooks
                    or value._backward_pre_hooks
                ):
                    raise Untraceable(f"{kind.__name__} has hooks, which must run at every step")
                self._instance(kind, {k: v for k, v in vars(value).items() if k not in _BOOKKEEPING})
            else:
                self._other(value)

    def _items(self, items: Any) -> None:
        if len(items) + len(self.key) > MAX_ITEMS:
            raise Untraceable(
                f"it refers to more than {MAX_ITEMS:,} Python values, too many to watch for changes"
            )
        self.key.append(len(items))
        for item in items:
            self.visit(item)

    def _mapping(self, mapping: dict) -> None:
        self.key.append(tuple(mapping))
        if mapping:
            self._items(mapping.values())

    def _instance(self, kind: type, attributes: dict) -> None:
        self.key.append(kind)
        self._mapping(attributes)
        for base in _users_classes(kind):
            self.visit(base)

    def _other(self, value: Any) -> None:
        kind = type(value)
        if isinstance(value, dict):
            self._mapping(value)
        elif isinstance(value, (list, tuple, set, frozenset, deque)):
            self._items(value)
        elif isinstance(value, (np.ndarray, np.generic)):
            self.key.append((value.shape, value.dtype.str, value.tobytes()))
        elif isinstance(value, types.FunctionType) and not _is_library(value.__globals__.get("__name__")):
            self._function(value)
        elif isinstance(value, types.FunctionType) and hasattr(value, "__wrapped__"):
            self._items((value.__code__, value.__wrapped__))
        elif isinstance(value, types.MethodType):
            self._items((value.__func__, value.__self__))
        elif isinstance(value, (staticmethod, classmethod)):
            self.visit(value.__func__)
        elif isinstance(value, property):
            self.visit(value.fget)
        elif isinstance(value, functools.partial):
            self._items((value.func, value.args, value.keywords))
        elif isinstance(value, type) and not _is_library(value.__module__):
            self.key.append(value)
            self._items([v for name, v in vars(value).items() if name[:2] != "__" or name == "__call__"])
        elif isinstance(value, (types.SimpleNamespace, argparse.Namespace)) or (
            not isinstance(value, (type, enum.Enum, types.FunctionType))
            and (_users_classes(kind) or hasattr(kind, "__dataclass_fields__"))
        ):
            slots = {name: getattr(value, name, None) for name in getattr(kind, "__slots__", ())}
            self._instance(kind, getattr(value, "__dict__", {}) | slots)
        else:
            self.key.append(value if isinstance(value, Hashable) else id(value))

    def _function(self, function: types.FunctionType) -> None:
        code, scope = function.__code__, function.__globals__
        self.key.append(code)
        values = [scope.get(name) for name in _globals_read(code)]
        for variable in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # not yet assigned
                values.append(variable.cell_contents)
        for module in [v for v in values if isinstance(v, types.ModuleType) and not _is_library(v.__name__)]:
            values += [vars(module).get(name) for name in code.co_names]
        self._items([*values, function.__defaults__, function.__kwdefaults__])
