"""What keeps a step from compiling, in words for its author."""

from __future__ import annotations

import functools
import linecache
import sys
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import NamedTuple

_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "einops", "opt_einsum", "sympy", "_pytest"}
_OWN_CODE = tuple(f"cellwright.{part}" for part in ("cells", "layers", "scanning", "compiler", "internals"))


class Blocker(NamedTuple):
    """One reason that a step does not compile. `file` and `line` are None if no one line is at fault."""

    reason: str
    remedy: str = ""
    file: str | None = None
    line: int | None = None
    mixes_rows: bool = False  # then another axis may be the batch, or the batch may run as one sequence

    def __str__(self) -> str:
        text = self.reason
        if self.file and self.line:
            text += f" ({self.file}, line {self.line}: {linecache.getline(self.file, self.line).strip()})"
        return f"{text}. {self.remedy}" if self.remedy else text

    def at(self, frames: Iterable[tuple[FrameType, int]]) -> Blocker:
        """With the first of these places that is in the user's own code."""
        own = ((frame.f_code.co_filename, line) for frame, line in frames if is_users(frame))
        file, line = (self.file, self.line) if self.file else next(own, (None, None))
        return self._replace(file=file, line=line)


class Untraceable(Exception):
    def __init__(self, *blockers: Blocker) -> None:
        super().__init__("; ".join(map(str, blockers)))
        self.blockers = blockers


def refusal(reason: str, remedy: str) -> Untraceable:
    return Untraceable(Blocker(reason, remedy))


def mixes_rows(remedy: str = "Keep each sequence to itself, or give no lengths or resets.") -> Untraceable:
    return Untraceable(Blocker("it mixes the rows of the batch", remedy, mixes_rows=True))


def unsupported(what: str = "this operation") -> Untraceable:
    remedy = "Write it with other operations or, if it needs only the input, apply it before the scan."
    return refusal(f"{what} is not supported", remedy)


def blockers_of(error: Exception) -> list[Blocker]:
    """Each with the innermost line of the user's that the error passed through."""
    failure = Blocker(f"{type(error).__name__}: {error}", "The step must run on any values of its arguments.")
    frames = list(traceback.walk_tb(error.__traceback__))[::-1]
    return [each.at(frames) for each in (error.blockers if isinstance(error, Untraceable) else [failure])]


@functools.lru_cache(maxsize=1024)
def is_library(module: str | None) -> bool:
    """Library code keeps no settings that a step's arithmetic depends on."""
    return module is not None and (module.partition(".")[0] in _LIBRARIES or module.startswith(_OWN_CODE))


def is_users(frame: FrameType) -> bool:
    return not is_library(frame.f_globals.get("__name__"))
