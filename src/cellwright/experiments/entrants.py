"""The cells that take part in an experiment, and what tells one from another."""

import contextlib
import hashlib
import importlib.util
import inspect
import re
from collections.abc import Iterable
from pathlib import Path

from cellwright.errors import InputError, require
from cellwright.tasks.settings.cells import Cell, UserCell, resolve


class _Digested(UserCell):
    digest: str  # of the code as it was loaded, since its file may be edited while an experiment runs


def resolved(given: Cell | Iterable[Cell]) -> list[str]:
    """One cell or several, each once."""
    found: dict[str, str] = {}
    for cell in map(_digested, [given] if isinstance(given, str) or callable(given) else given):
        if identity(found.setdefault(name_of(cell).lower(), cell)) != identity(cell):
            raise InputError(f"--cell {cell}: two different cells have the name {name_of(cell)}; rename one")
    require(bool(found), "cell", [], "at least one cell")
    return list(found.values())


def name_of(cell: str) -> str:
    """Fit for a folder. A user's cell is FILE.CLASS, which no built-in name resembles."""
    if not isinstance(cell, UserCell):
        return cell
    place, _, name = cell.rpartition(":")
    return re.sub(r"[^\w.]", "", f"{Path(place).name.removesuffix('.py').strip('_')}.{name}")


def identity(cell: str) -> str:
    """Of a result of `resolved`. It changes with a user's code, so an edited cell gets no old results."""
    return f"{name_of(cell)} (code {cell.digest})" if isinstance(cell, _Digested) else cell


def class_of(name: str) -> str:
    """Of a name or an identity: what is left without the file and the code."""
    return name.partition(" ")[0].rpartition(".")[2]


def _digested(given: Cell) -> str:
    if not isinstance(cell := resolve(given), UserCell):
        return cell
    arguments = repr([getattr(cell.make, name, None) for name in ("args", "keywords")])  # of a partial
    code = re.sub(" at 0x[0-9a-f]+", "", arguments) + _source(cell)
    digested = _Digested.of(cell, cell.make)
    digested.digest = hashlib.sha256(code.encode()).hexdigest()[:8]
    return digested


def _source(cell: UserCell) -> str:
    """The whole file, for the cell's helpers and constants, unless that is the script that runs it."""
    place, definition = cell.rpartition(":")[0], getattr(cell.make, "func", cell.make)
    with contextlib.suppress(OSError, TypeError):  # a class typed at the prompt has no source
        if place == "__main__":
            return inspect.getsource(definition)
        file = place if place.endswith(".py") else inspect.getfile(definition)
        return importlib.util.decode_source(Path(file).read_bytes())
    return ""
