"""The operations of the graph: one record for each, and a verifier that holds a graph to them.

Derivatives make PyTorch's choices at the kinks.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from cellwright.compiler import graph
from cellwright.compiler.graph import Node, apply, where
from cellwright.compiler.views import squeezed

# (gradient, result, *arguments) -> the gradient of one argument
Derivative = Callable[..., Node]


class Primitive(NamedTuple):
    """`derivatives` has an entry for each argument: None where no gradient passes, which must be said."""

    derivatives: tuple[Derivative | None, ...]
    decomposition: Callable[..., Node] | None = None  # in other primitives, for a target that lacks this one

    @property
    def arity(self) -> int:
        return len(self.derivatives)


def _of(*derivatives: Derivative | None, decomposition: Callable[..., Node] | None = None) -> Primitive:
    return Primitive(derivatives, decomposition)


def equal(a: graph.Operand, b: graph.Operand) -> Node:
    return apply("eq", a, b)


def _if_larger(g: Node, a: Node, b: Node) -> Node:
    return where(a < b, 0, where(equal(a, b), g * 0.5, g))


def _log1p(x: Node) -> Node:
    """The quotient undoes the rounding of 1 + x."""
    whole = 1 + x
    return where(equal(whole, 1) + equal(whole, math.inf), x, apply("log", whole) * (x / (whole - 1)))


ELEMENTWISE: dict[str, Primitive] = {
    "add": _of(lambda g, y, a, b: g, lambda g, y, a, b: g),
    "sub": _of(lambda g, y, a, b: g, lambda g, y, a, b: -g),
    "mul": _of(lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    "div": _of(lambda g, y, a, b: g / b, lambda g, y, a, b: -(g / b) * y),
    "fmod": _of(lambda g, y, a, b: g, lambda g, y, a, b: -g * apply("round", (a - y) / b)),
    "neg": _of(lambda g, y, a: -g),
    "abs": _of(lambda g, y, a: g * ((a > 0) - (a < 0))),
    "relu": _of(lambda g, y, a: where(y <= 0, 0, g)),
    "sqrt": _of(lambda g, y, a: g / (y + y)),
    "exp": _of(lambda g, y, a: g * y),
    "expm1": _of(
        lambda g, y, a: g * (y + 1), decomposition=lambda x: apply("tanh", x * 0.5) * (apply("exp", x) + 1)
    ),
    "log": _of(lambda g, y, a: g / a),
    "log1p": _of(lambda g, y, a: g / (a + 1), decomposition=_log1p),
    "tanh": _of(lambda g, y, a: g * (1 - y * y)),
    "sigmoid": _of(lambda g, y, a: g * (y * (1 - y))),
    "erf": _of(lambda g, y, a: g * (2 / math.sqrt(math.pi)) * apply("exp", -(a * a))),
    "sin": _of(lambda g, y, a: g * apply("cos", a)),
    "cos": _of(lambda g, y, a: -g * apply("sin", a)),
    "atan": _of(lambda g, y, a: g / (1 + a * a)),
    "pow": _of(
        lambda g, y, a, b: where(
            equal(b, 0), 0, g * b * apply("pow", a, b.attr - 1 if b.op == "constant" else b - 1)
        ),
        lambda g, y, a, b: where(equal(a, 0) * (b >= 0), 0, g * y * apply("log", a)),
    ),
    "maximum": _of(lambda g, y, a, b: _if_larger(g, a, b), lambda g, y, a, b: _if_larger(g, b, a)),
    "minimum": _of(lambda g, y, a, b: _if_larger(g, b, a), lambda g, y, a, b: _if_larger(g, a, b)),
    "where": _of(None, lambda g, y, c, a, b: where(c, g, 0), lambda g, y, c, a, b: where(c, 0, g)),
    **dict.fromkeys(["floor", "round", "detach"], _of(None)),
    **dict.fromkeys(sorted(graph.COMPARISONS), _of(None, None)),
}


class Structural(NamedTuple):
    """An operation that is not element-wise. `differentiate.py` transposes those that are linear."""

    attr: str  # what the node's `attr` holds
    is_valid: Callable[[Node], bool]
    passes_gradient: Callable[[Node], Iterable[Node]] = lambda node: node.args


def _is_leaf(node: Node) -> bool:
    return not node.args


def _within(view: graph.View, size: int) -> bool:
    return view.bounds[0] >= 0 and view.bounds[1] <= size


def _reduces(node: Node) -> bool:
    kept = tuple(size for axis, size in enumerate(node.args[0].shape) if axis not in node.attr)
    return len(node.args) == 1 and kept == node.shape and len(kept) < len(node.args[0].shape)


STRUCTURAL: dict[str, Structural] = {
    **dict.fromkeys(sorted(graph.LEAVES), Structural("its number", _is_leaf)),
    "constant": Structural("its value", _is_leaf),
    "cotangent": Structural("nothing", _is_leaf),
    "view": Structural("a View", lambda n: n.attr.shape == n.shape and _within(n.attr, n.args[0].size)),
    "assemble": Structural(
        "a View for each argument",
        lambda n: all(part.shape == at.shape and _within(at, n.size) for part, at in graph.parts(n)),
    ),
    "sum": Structural("the axes", _reduces),
    "max": Structural("the axes", _reduces, lambda node: ()),  # ties are the tracer's business
    "product": Structural(
        "the operand's number, whether it is transposed, and the number of rows",
        lambda n: len(n.args) == 1 and n.args[0].size % n.attr[2] == n.size % n.attr[2] == 0,
    ),
    "gather": Structural(
        "the table's height",
        lambda n: n.size * n.attr == n.args[0].size * n.args[1].size,
        lambda node: node.args[:1],
    ),
    "scatter": Structural(
        "the table's height",
        lambda n: n.size * n.args[1].size == n.args[0].size * n.attr,
        lambda node: node.args[:1],
    ),
    "surrogate": Structural(
        "nothing",
        lambda n: [a.shape for a in n.args[1::2]] == [g.shape for g in n.args[2::2]],
        lambda node: node.args[1::2],
    ),
}


def differentiable_arguments(node: Node) -> Iterable[Node]:
    if node.op in STRUCTURAL:
        return STRUCTURAL[node.op].passes_gradient(node)
    return [arg for arg, rule in zip(node.args, ELEMENTWISE[node.op].derivatives, strict=True) if rule]


def verify(nodes: Iterable[Node]) -> None:
    """Kernels trust a graph with raw pointers, and one may have been read from a file."""
    for node in nodes:
        if node.op in ELEMENTWISE:
            valid = [arg.shape for arg in node.args] == [node.shape] * ELEMENTWISE[node.op].arity
        else:
            valid = node.op in STRUCTURAL and STRUCTURAL[node.op].is_valid(node)
        if not valid or node.shape != squeezed(node.shape) or min(node.shape, default=1) < 1:
            given = ", ".join(str(arg.shape) for arg in node.args)
            raise ValueError(f"the step is malformed: `{node.op}` of ({given}) cannot give {node.shape}")
