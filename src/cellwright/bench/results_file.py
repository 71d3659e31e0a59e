"""A JSON file of results that can be refreshed in part. Each entry records its own machine and versions."""

import json
from pathlib import Path
from typing import Any

from cellwright.errors import InputError

Entries = dict[str, dict[str, Any]]


def read(file: Path) -> Entries:
    """A file that does not exist yet has no entries."""
    if not file.parent.is_dir():
        raise InputError(f"{file}: its folder does not exist")
    try:
        entries = json.loads(file.read_text("utf-8")) if file.exists() else {}
    except (OSError, ValueError):
        entries = None
    if not isinstance(entries, dict) or not all(map(_is_entry, entries.values())):
        raise InputError(f"{file}: this is no file of benchmark results; give another name")
    return entries


def update(file: Path, entries: Entries) -> None:
    """Replaces the entries of these names, and keeps the rest."""
    rounded = json.loads(json.dumps(entries), parse_float=lambda text: float(f"{float(text):.5g}"))
    blocks = [f"{json.dumps(name)}: {_format(entry)}" for name, entry in (read(file) | rounded).items()]
    file.write_text("{\n" + ",\n".join(blocks) + "\n}\n", "utf-8")


def _is_entry(value: object) -> bool:
    return isinstance(value, dict) and {"machine", "results"} <= value.keys()


def _format(entry: dict[str, Any]) -> str:
    """With a line for each result, so that a diff shows which cases changed."""
    fields = [
        f" {json.dumps(key)}: {json.dumps(value)},\n" for key, value in entry.items() if key != "results"
    ]
    results = ",\n".join(f"  {json.dumps(result)}" for result in entry["results"])
    return "{\n" + "".join(fields) + f' "results": [\n{results}\n ]\n}}'
