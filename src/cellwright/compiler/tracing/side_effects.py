"""Notices what a traced step changes outside its result, and undoes it."""

from __future__ import annotations

import contextlib
import dis
import functools
import pickle
import random
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from cellwright.compiler.tracing.fingerprint import fingerprint, is_library, reachable
from cellwright.compiler.tracing.names import code_within, names_in
from cellwright.compiler.tracing.untraceable import Untraceable, source_line

_ABSENT = object()
# Gives the name of what has changed since it was made, after putting it back; None if nothing has.
_Undo = Callable[[], str | None]


class _Variables(NamedTuple):
    """A dictionary, a class or a closure, as something with named entries."""

    read: Callable[[], Mapping[Any, Any]]
    write: Callable[[Any, Any], Any]
    delete: Callable[[Any], Any]


@contextlib.contextmanager
def forbidden(cell: object) -> Iterator[None]:
    """Raises `Untraceable` if the block changes anything within the cell's reach.

    The plain loop that runs next must find counters and generators as the user left them.
    """
    objects, (key, _) = reachable(cell), fingerprint(cell)
    undos = [undo for value in objects for undo in _watch(value, objects)]
    try:
        yield
    finally:
        changed = [name for undo in undos if (name := undo()) is not None]
    if changed or fingerprint(cell)[0] != key:
        name = changed[0] if changed else "a Python object"
        raise Untraceable(f"it changes `{name}` in the step{_line_that_changes(name, objects)}")


def _watch(value: Any, objects: list[Any]) -> Iterator[_Undo]:
    def contents(read: Callable[[], Any], write: Callable[[Any], Any], same: Any = _identical) -> _Undo:
        before = read()

        def undo() -> str | None:
            if same(before, read()):
                return None
            write(before)
            return _name_of(value, objects)

        return undo

    if isinstance(value, random.SystemRandom):
        raise Untraceable("it holds a SystemRandom, whose draws cannot be seen")
    if isinstance(value, random.Random):
        yield contents(value.getstate, value.setstate, _alike)
    elif isinstance(value, np.random.RandomState):
        yield contents(value.get_state, value.set_state, _alike)
    elif isinstance(value, np.random.Generator):
        bits = value.bit_generator
        yield contents(lambda: bits.state, functools.partial(setattr, bits, "state"), _alike)
    elif isinstance(value, np.ndarray):
        yield contents(
            value.copy, functools.partial(np.copyto, value), lambda a, b: a.tobytes() == b.tobytes()
        )
    elif isinstance(value, (list, deque, set)):
        yield contents(lambda: list(value), functools.partial(_refill, value))
    else:
        yield from map(_watch_variables, _variables(value))


def _variables(value: Any) -> Iterator[_Variables]:
    if isinstance(value, type):
        yield _Variables(
            lambda: vars(value), functools.partial(setattr, value), functools.partial(delattr, value)
        )
    elif isinstance(value, types.FunctionType):
        scope, names = value.__globals__, names_in(value.__code__).globals
        yield _Variables(lambda: {n: scope[n] for n in names if n in scope}, scope.__setitem__, scope.pop)
        for module in map(scope.get, names):
            if isinstance(module, types.ModuleType) and not is_library(module.__name__):
                yield from _variables(module)
        cells = dict(zip(value.__code__.co_freevars, value.__closure__ or (), strict=True))
        yield _Variables(
            lambda: {name: cell.cell_contents for name, cell in cells.items() if _is_assigned(cell)},
            lambda name, old: setattr(cells[name], "cell_contents", old),
            lambda name: delattr(cells[name], "cell_contents"),
        )
    for entries in value, getattr(value, "__dict__", None):
        if isinstance(entries, dict):
            yield _Variables(entries.copy, entries.__setitem__, entries.pop)


def _is_assigned(cell: types.CellType) -> bool:
    with contextlib.suppress(ValueError):
        return cell.cell_contents is not _ABSENT
    return False


def _watch_variables(variables: _Variables) -> _Undo:
    before = dict(variables.read())

    def undo() -> str | None:
        after = dict(variables.read())
        changed = [n for n in before | after if not _unchanged(before.get(n, _ABSENT), after.get(n, _ABSENT))]
        for name in changed:
            if name in before:
                variables.write(name, before[name])
            else:
                variables.delete(name)
        # Python keeps caches of its own in attributes such as __slotnames__.
        return next((str(name) for name in changed if not str(name).startswith("__")), None)

    return undo


def _unchanged(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and type(old) in (int, float, str) and old == new)


def _identical(old: list[Any], new: list[Any]) -> bool:
    return len(old) == len(new) and all(map(_unchanged, old, new))


def _alike(old: Any, new: Any) -> bool:
    return pickle.dumps(old) == pickle.dumps(new)


def _refill(collection: Any, items: list[Any]) -> None:
    collection.clear()
    (collection.update if isinstance(collection, set) else collection.extend)(items)


def _name_of(value: Any, objects: list[Any]) -> str:
    entries = (entry for owner in objects for group in _variables(owner) for entry in group.read().items())
    public = (str(name) for name, held in entries if held is value and str(name) not in ("_inst", "_rand"))
    return next(public, "random" if "random" in type(value).__module__ else type(value).__name__)


def _line_that_changes(name: str, objects: Iterable[Any]) -> str:
    """The first line that assigns to the name, or else mentions it, looking in `forward` first."""
    functions = [f for f in objects if isinstance(f, types.FunctionType)]
    mentions = [
        (not step.opname.startswith("STORE"), function.__name__ != "forward", code.co_filename, line)
        for function in functions
        for code in code_within(function.__code__)
        for step in dis.get_instructions(code)
        if step.argval == name and step.positions and (line := step.positions.lineno)
    ]
    return source_line(*min(mentions)[2:]) if mentions else ""
