"""Random draws in a step. Each becomes an extra input, so nothing is drawn while tracing or in a kernel."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from cellwright.compiler.graph import Node, apply


class Noise(NamedTuple):
    """An extra input, drawn from PyTorch's generator before the kernel runs."""

    normal: bool  # else uniform on [0, 1)
    width: int


# name -> (whether the noise is normal, (noise, the tensor drawn for, the arguments by name) -> the draw)
DISTRIBUTIONS: dict[str, tuple[bool, Callable[[Node, Node, dict[str, Any]], Node]]] = {
    "rand": (False, lambda u, x, named: u),
    "randn": (True, lambda z, x, named: z),
    "uniform": (False, lambda u, x, named: u * (named["to"] - named["from"]) + named["from"]),
    "normal": (True, lambda z, x, named: z * named["std"] + named["mean"]),
    "bernoulli": (False, lambda u, x, named: u < named.get("p", x)),
    # The shift is half the noise's resolution: PyTorch never draws a zero, and callers take the logarithm.
    "exponential": (False, lambda u, x, named: (2.0**-25 - apply("log1p", -u)) / named["lambd"]),
}
