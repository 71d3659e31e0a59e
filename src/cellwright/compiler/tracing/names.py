"""The names that a Python function can look up, read from its bytecode."""

from __future__ import annotations

import dis
import functools
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple


class Names(NamedTuple):
    globals: tuple[str, ...]  # read or assigned
    imports: tuple[str, ...]
    attributes: tuple[str, ...]  # with its strings, which `getattr` may take


def code_within(code: CodeType) -> Iterator[CodeType]:
    """The code itself, and that of its lambdas, comprehensions and inner functions."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from code_within(constant)


@functools.lru_cache(maxsize=1024)
def names_in(code: CodeType) -> Names:
    steps = [step for inner in code_within(code) for step in dis.get_instructions(inner)]

    def arguments(*opnames: str) -> tuple[str, ...]:
        return tuple(
            dict.fromkeys(s.argval for s in steps if s.opname in opnames and isinstance(s.argval, str))
        )

    return Names(
        arguments("LOAD_GLOBAL", "STORE_GLOBAL"),
        arguments("IMPORT_NAME"),
        arguments("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "IMPORT_FROM", "LOAD_CONST"),
    )
