"""The commands' results, tables and warnings."""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from cellwright.data.blocks import in_blocks
from cellwright.printing import escaped, print_escaped


def show(text: str) -> None:
    """Print a result."""
    print_escaped(text, sys.stdout)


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
        texts = [escaped(text).replace("\n", "\\n") for text in (key, *map(_cell, values))]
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
    print_escaped(text.replace("\n", "\\n"), sys.stderr)
