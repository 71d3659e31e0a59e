"""The names by which commands know cells, and the loading of a user's own."""

import importlib.util
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from cellwright.errors import InputError, RunError
from cellwright.registry import BUILT_IN

CELL_HELP = f"{', '.join(BUILT_IN)}, or your own as FILE.py:CLASS."

Cell = str | Callable[[int, int], Any]


class UserCell(str):
    """The name of a user's cell, with its code. A run stores only the name, so it can never be executed."""

    make: Callable[[int, int], Any]

    @classmethod
    def of(cls, name: str, make: Callable[[int, int], Any]) -> Self:
        cell = cls(name)
        cell.make = make
        return cell


def resolve(cell: Cell) -> str:
    """A built-in cell's name, or a `UserCell`. Give it what a user has just named, never stored text."""
    if isinstance(cell, UserCell):
        return cell
    if not isinstance(cell, str):
        named = getattr(cell, "func", cell)  # a functools.partial has no name of its own
        return UserCell.of(f"{named.__module__}:{getattr(named, '__name__', type(named).__name__)}", cell)
    if cell.lower() in BUILT_IN:
        return cell.lower()
    file, _, name = cell.rpartition(":")
    if not file.endswith(".py"):
        raise InputError(f"--cell {cell}: give {CELL_HELP.removesuffix('.')}")
    make = getattr(_execute(Path(file)), name, None)
    if not callable(make):
        raise InputError(f"--cell {cell}: {file} defines no class {name}; check the name")
    return UserCell.of(cell, make)


def short_name(cell: str) -> str:
    """Without the file, which may move."""
    return cell.rpartition(":")[2]


def named_again(run: Path, stored: str, given: str | None, key: Callable[[str], str] = short_name) -> str:
    """The cell with which to open a run. Cells with the same `key` count as the same."""
    if given is None and stored not in BUILT_IN:
        raise RunError(
            f"{run}: was trained with your own cell, {stored}, and a run executes no code; "
            "name the cell again with --cell FILE.py:CLASS, or cell= in Python"
        )
    if given is not None and key(given) != key(stored):
        raise RunError(f"{run}: was trained with the cell {stored}, not {given}; check --cell")
    return given or stored


def _execute(file: Path) -> Any:
    if not file.is_file():
        raise InputError(f"--cell {file}: no such file; give the path of the file that defines the cell")
    spec = importlib.util.spec_from_file_location(f"cellwright_cell_{file.stem}", file)
    assert spec and spec.loader
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    sys.path.insert(0, folder := str(file.resolve().parent))  # as for a script: it may import its neighbours
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        frames = [
            frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == spec.origin
        ]
        place = f"{file}, line {frames[-1].lineno}" if frames else file
        raise InputError(f"{place}: {type(error).__name__}: {error}; correct the cell's file") from error
    finally:
        sys.path.remove(folder)
    return module
