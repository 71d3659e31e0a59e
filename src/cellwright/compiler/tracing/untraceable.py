"""The error for a cell outside the cell language."""

import linecache


class Untraceable(Exception):
    """Says what the cell does that cannot be compiled, in words for its author."""


def describe(error: Exception) -> str:
    return str(error) if isinstance(error, Untraceable) else f"{type(error).__name__}: {error}"


def source_line(file: str, number: int) -> str:
    """The end of a message that points at a line of the author's."""
    return f" ({file}, line {number}: {linecache.getline(file, number).strip()})"
