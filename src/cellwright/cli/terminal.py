"""Printing that keeps users' text from steering the terminal."""

import json
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

from cellwright.data.blocks import in_blocks

# Control characters other than the tab and the line end, and the bidirectional overrides.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202d\u202e]")


def show(text: str) -> None:
    """Print a result."""
    _print(text, sys.stdout)


def show_lines(lines: Iterable[str]) -> None:
    for block in in_blocks(lines, 1024):
        show("\n".join(block))


def show_results(results: Any, rows: Sequence[Mapping[str, Any]], as_json: bool, folder: Path) -> None:
    """The end of every study: its table or its JSON, and where its files are."""
    if as_json:
        show(json.dumps(results))
    else:
        show_table([{key.replace("_", " "): value for key, value in row.items()} for row in rows])
    warn(f"the JSON and the plots are in {folder}")


def show_table(rows: Sequence[Mapping[str, Any]]) -> None:
    """Print aligned columns under their keys: text to the left and numbers to the right."""
    from rich.cells import cell_len

    columns = []
    for key in dict.fromkeys(key for row in rows for key in row):
        values = [row.get(key) for row in rows]
        texts = [_escaped(text).replace("\n", "\\n") for text in (key, *map(_cell, values))]
        width, is_text = max(map(cell_len, texts)), any(isinstance(value, str) for value in values)
        gaps = [" " * (width - cell_len(text)) for text in texts]
        columns.append([text + gap if is_text else gap + text for text, gap in zip(texts, gaps, strict=True)])
    show_lines("  ".join(line).rstrip() for line in zip(*columns, strict=True))


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:#.4g}"
    return "-" if value is None else str(value)


def warn(text: str) -> None:
    """Print one line on standard error."""
    _print(text.replace("\n", "\\n"), sys.stderr)


def _escaped(text: str) -> str:
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def _print(text: str, stream: TextIO) -> None:
    encoding = stream.encoding or "utf-8"
    print(_escaped(text).encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
