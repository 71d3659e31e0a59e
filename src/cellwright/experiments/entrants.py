"""The cells that take part in an experiment, and what tells one from another."""

import ast
import contextlib
import hashlib
import importlib.util
import inspect
import re
import sys
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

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
    """The whole file and those beside it that it imports; of the script that runs it, what the cell uses."""
    place, definition = cell.rpartition(":")[0], getattr(cell.make, "func", cell.make)
    with contextlib.suppress(OSError, TypeError):  # a class typed at the prompt has no source
        if place == "__main__":
            return "".join(_definitions(definition, set()))
        file = place if place.endswith(".py") else inspect.getfile(definition)
        return "".join(_files(Path(file), Path(file).parent, set()))
    return ""


def _files(file: Path, root: Path, seen: set[Path]) -> Iterator[str]:
    """The text of `file`, then of the modules under `root` that it imports, directly or not."""
    if file in seen:
        return
    seen.add(file)
    yield (text := importlib.util.decode_source(file.read_bytes()))
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            base, names = root, [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = file.absolute().parents[node.level - 1] if node.level else root
            names = [node.module or "", *(f"{node.module or ''}.{alias.name}" for alias in node.names)]
        else:
            continue
        for path in (base.joinpath(*name.split(".")) for name in names if name):
            for module in filter(Path.is_file, (path.with_suffix(".py"), path / "__init__.py")):
                yield from _files(module, root, seen)


def _definitions(definition: Any, seen: set[str]) -> Iterator[str]:
    """The source of a script's class or function, then the script's definitions and constants that it names.

    The rest is left out, or a change to the experiment's own options would make another cell of it.
    """
    yield (text := inspect.getsource(definition))
    script = vars(sys.modules["__main__"])
    nodes = list(ast.walk(ast.parse(textwrap.dedent(text))))
    arguments = {node.arg for node in nodes if isinstance(node, ast.arg)}
    for name in sorted({node.id for node in nodes if isinstance(node, ast.Name)} - arguments):
        if name in seen or (value := script.get(name)) is None or value is definition:
            continue
        seen.add(name)
        if isinstance(value, int | float | str):
            yield f"{name} = {value!r}"
        elif (inspect.isclass(value) or inspect.isfunction(value)) and value.__module__ == "__main__":
            yield from _definitions(value, seen)
