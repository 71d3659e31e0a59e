"""Notices what a traced step changes outside its result, and undoes it."""

from __future__ import annotations

import argparse
import contextlib
import dis
import functools
import pickle
import random
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from cellwright.compiler.tracing.blockers import Blocker, is_library, refusal
from cellwright.compiler.tracing.fingerprint import Fingerprint
from cellwright.internals import MODULE_TABLES, RNN_CACHES

ABSENT = object()
_HOLDERS = nn.Module, types.SimpleNamespace, types.ModuleType, types.FunctionType, argparse.Namespace


class Variables(NamedTuple):
    """A dictionary, a class or a closure, as something with named entries."""

    read: Callable[[], Mapping[Any, Any]]
    write: Callable[[Any, Any], Any]
    delete: Callable[[Any], Any]


class Change(NamedTuple):
    """An entry of `variables_of(owner)[group]` has a new value. With no `group`, the owner itself changed."""

    owner: Any
    group: int | None
    name: str
    new: Any
    undo: Callable[[], Any]


def _entries(entries: dict) -> Variables:
    return Variables(entries.copy, entries.__setitem__, entries.pop)


def variables_of(value: Any) -> list[Variables]:
    if isinstance(value, type):
        setter, deleter = functools.partial(setattr, value), functools.partial(delattr, value)
        return [] if is_library(value.__module__) else [Variables(lambda: dict(vars(value)), setter, deleter)]
    if isinstance(value, types.ModuleType) and is_library(value.__name__):
        return []
    # A library's own objects fill caches as they are used.
    is_watched = isinstance(value, _HOLDERS) or not is_library(type(value).__module__)
    own = getattr(value, "__dict__", None) if is_watched else None
    tables = [own[name] for name in MODULE_TABLES] if own and isinstance(value, nn.Module) else []
    groups = [_entries(entries) for entries in (value, own, *tables) if isinstance(entries, dict)]
    if isinstance(value, types.FunctionType):
        cells = dict(zip(value.__code__.co_freevars, value.__closure__ or (), strict=True))
        groups.append(
            Variables(
                lambda: {name: cell.cell_contents for name, cell in cells.items() if _is_assigned(cell)},
                lambda name, new: setattr(cells[name], "cell_contents", new),
                lambda name: delattr(cells[name], "cell_contents"),
            )
        )
    elif slots := [
        n for b in type(value).__mro__ if not is_library(b.__module__) for n in vars(b).get("__slots__", ())
    ]:
        setter, deleter = functools.partial(setattr, value), functools.partial(delattr, value)
        groups.append(
            Variables(lambda: {n: getattr(value, n) for n in slots if hasattr(value, n)}, setter, deleter)
        )
    return groups


def _is_assigned(cell: types.CellType) -> bool:
    with contextlib.suppress(ValueError):
        return cell.cell_contents is not ABSENT
    return False


class Watch:
    """Remembers the objects of each fingerprint that it is shown, as they are then."""

    def __init__(self) -> None:
        self._watched: dict[int, tuple[Any, list[Callable[[], Iterator[Change]]]]] = {}
        self._codes: frozenset[types.CodeType] = frozenset()

    def include(self, fingerprint: Fingerprint) -> None:
        self._codes = fingerprint.scope.codes
        scopes = [scope for scope, _ in fingerprint.scope.variables if "__name__" in scope]
        for value in *fingerprint.objects, *scopes:
            if id(value) not in self._watched and not isinstance(value, (Tensor, tuple)):
                self._watched[id(value)] = value, list(_watchers(value))

    def changes(self) -> list[Change]:
        found = [change for _, checks in self._watched.values() for check in checks for change in check()]
        return list({(id(change.new), change.name, id(change.owner)): change for change in found}.values())

    def blocker(self, change: Change) -> Blocker:
        name = change.name or self._name_of(change.owner)
        mentions = [
            (not step.opname.startswith("STORE"), code.co_name != "forward", code.co_filename, line)
            for code in self._codes
            for step in dis.get_instructions(code)
            if step.argval == name and step.positions and (line := step.positions.lineno)
        ]
        place = min(mentions)[2:] if mentions else (None, None)
        return Blocker(
            f"it changes `{name}` in the step", "Carry the value in the state, or output it.", *place
        )

    def _name_of(self, value: Any) -> str:
        groups = (group for owner, _ in self._watched.values() for group in variables_of(owner))
        names = (str(name) for group in groups for name, held in group.read().items() if held is value)
        return next(names, "random" if "random" in type(value).__module__ else type(value).__name__)


def _watchers(value: Any) -> Iterator[Callable[[], Iterator[Change]]]:
    def contents(read: Callable[[], Any], write: Callable[[Any], Any], same: Any = _alike) -> Any:
        before = read()
        return lambda: [] if same(before, read()) else [Change(value, None, "", None, lambda: write(before))]

    if isinstance(value, random.SystemRandom):
        raise refusal("it holds a SystemRandom, whose draws cannot be seen", "Use `torch.rand_like`.")
    if isinstance(value, random.Random):
        yield contents(value.getstate, value.setstate)
    elif isinstance(value, np.random.RandomState):
        yield contents(value.get_state, value.set_state)
    elif isinstance(value, np.random.Generator):
        yield contents(
            lambda: value.bit_generator.state, functools.partial(setattr, value.bit_generator, "state")
        )
    elif isinstance(value, np.ndarray):
        yield contents(
            value.copy, functools.partial(np.copyto, value), lambda a, b: a.tobytes() == b.tobytes()
        )
    elif isinstance(value, (list, deque, set, bytearray)):
        yield contents(lambda: list(value), functools.partial(_refill, value), _identical)
    else:
        for group, variables in enumerate(variables_of(value)):
            yield functools.partial(_changed_entries, value, group, variables, variables.read())


def _changed_entries(owner: Any, group: int, variables: Variables, before: Mapping) -> Iterator[Change]:
    after = variables.read()
    for name in {**before, **after}:
        old, new = before.get(name, ABSENT), after.get(name, ABSENT)
        # Python keeps caches of its own in attributes such as __slotnames__.
        if not is_unchanged(old, new) and not str(name).startswith("__") and name not in RNN_CACHES:
            undo = (
                functools.partial(variables.delete, name)
                if old is ABSENT
                else functools.partial(variables.write, name, old)
            )
            yield Change(owner, group if isinstance(name, str) else None, str(name), new, undo)


def is_unchanged(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and type(old) in (int, float, str) and old == new)


def _identical(old: list[Any], new: list[Any]) -> bool:
    return len(old) == len(new) and all(map(is_unchanged, old, new))


def _alike(old: Any, new: Any) -> bool:
    return pickle.dumps(old) == pickle.dumps(new)


def _refill(collection: Any, items: list[Any]) -> None:
    collection.clear()
    (collection.update if isinstance(collection, set) else collection.extend)(items)
