"""The derivative of each element-wise primitive and reduction, with PyTorch's choices at the kinks."""

from __future__ import annotations

import math
from collections.abc import Callable

from cellwright.compiler.graph import Node, apply, broadcast, reduce, where


def _equal(a: Node, b: Node | float) -> Node:
    return apply("eq", a, b)


def _if_larger(g: Node, a: Node, b: Node) -> Node:
    return where(a < b, 0, where(_equal(a, b), g * 0.5, g))


# One rule for each argument: (gradient, result, *arguments) -> gradient of that argument.
# Operations that are absent, and arguments whose rule is None, pass no gradient.
DERIVATIVES: dict[str, tuple[Callable[..., Node] | None, ...]] = {
    "add": (lambda g, y, a, b: g, lambda g, y, a, b: g),
    "sub": (lambda g, y, a, b: g, lambda g, y, a, b: -g),
    "mul": (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    "div": (lambda g, y, a, b: g / b, lambda g, y, a, b: -(g / b) * y),
    "neg": (lambda g, y, a: -g,),
    "abs": (lambda g, y, a: g * ((a > 0) - (a < 0)),),
    "relu": (lambda g, y, a: where(y <= 0, 0, g),),
    "sqrt": (lambda g, y, a: g / (y + y),),
    "exp": (lambda g, y, a: g * y,),
    "expm1": (lambda g, y, a: g * (y + 1),),
    "log": (lambda g, y, a: g / a,),
    "log1p": (lambda g, y, a: g / (a + 1),),
    "tanh": (lambda g, y, a: g * (1 - y * y),),
    "sigmoid": (lambda g, y, a: g * (y * (1 - y)),),
    "erf": (lambda g, y, a: g * (2 / math.sqrt(math.pi)) * apply("exp", -(a * a)),),
    "sin": (lambda g, y, a: g * apply("cos", a),),
    "cos": (lambda g, y, a: -g * apply("sin", a),),
    "atan": (lambda g, y, a: g / (1 + a * a),),
    "pow": (
        lambda g, y, a, b: where(_equal(b, 0), 0, g * b * apply("pow", a, b - 1)),
        lambda g, y, a, b: where(_equal(a, 0) * (b >= 0), 0, g * y * apply("log", a)),
    ),
    "maximum": (lambda g, y, a, b: _if_larger(g, a, b), lambda g, y, a, b: _if_larger(g, b, a)),
    "minimum": (lambda g, y, a, b: _if_larger(g, b, a), lambda g, y, a, b: _if_larger(g, a, b)),
    "where": (None, lambda g, y, c, a, b: where(c, g, 0), lambda g, y, c, a, b: where(c, 0, g)),
    "broadcast": (lambda g, y, a: reduce("sum", g),),
    "sum": (lambda g, y, a: broadcast(g, a.width),),
}
