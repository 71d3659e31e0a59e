"""The graph of one step.

A node is a row of `width` floats for each sequence of the batch. Nodes are interned, so equal
expressions are one object. The constructors keep a normal form on which every later pass relies:

- the arguments of an element-wise node have its own width, and none is a `concat`;
- a `slice` is taken only of something that lies in memory (`STORED`);
- `broadcast` is outermost, so arithmetic on one number a row is done once a row.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

from cellwright.compiler.locks import INTERNING

LEAVES = frozenset({"input", "state", "vector", "saved"})
STORED = LEAVES | {"product"}
REDUCTIONS = frozenset({"sum", "max"})
COMPARISONS = frozenset({"lt", "le", "eq"})


class Node:
    """`attr` is a leaf's index, a constant's value, a slice's start or a product's (operand, transposed)."""

    __slots__ = ("__weakref__", "args", "attr", "op", "recurrent", "slices", "width")
    op: str
    args: tuple[Node, ...]
    width: int
    attr: Any
    recurrent: bool  # depends on the state
    slices: dict[tuple[int, int], Node]

    def __add__(self, other: Operand) -> Node:
        return apply("add", self, other)

    def __radd__(self, other: float) -> Node:
        return apply("add", other, self)

    def __sub__(self, other: Operand) -> Node:
        return apply("sub", self, other)

    def __rsub__(self, other: float) -> Node:
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> Node:
        return apply("mul", self, other)

    def __rmul__(self, other: float) -> Node:
        return apply("mul", other, self)

    def __truediv__(self, other: Operand) -> Node:
        return apply("div", self, other)

    def __rtruediv__(self, other: float) -> Node:
        return apply("div", other, self)

    def __neg__(self) -> Node:
        return apply("neg", self)

    def __lt__(self, other: Operand) -> Node:
        return apply("lt", self, other)

    def __le__(self, other: Operand) -> Node:
        return apply("le", self, other)

    def __gt__(self, other: Operand) -> Node:
        return apply("lt", other, self)

    def __ge__(self, other: Operand) -> Node:
        return apply("le", other, self)


Operand = Node | float

_interned: weakref.WeakValueDictionary[tuple, Node] = weakref.WeakValueDictionary()


def make(op: str, args: Sequence[Node], width: int, attr: Any = None) -> Node:
    """The node with exactly these fields; the other constructors normalise first."""
    key = (op, tuple(map(id, args)), width, repr(attr))  # repr tells -0.0 from 0.0 and equates NaNs
    with INTERNING:
        node = _interned.get(key)
        if node is None:
            node = _interned[key] = Node()
            node.op, node.args, node.width, node.attr, node.slices = op, tuple(args), width, attr, {}
            node.recurrent = op == "state" or any(arg.recurrent for arg in args)
        return node


def leaf(op: str, index: int, width: int) -> Node:
    return make(op, (), width, index)


def constant(value: float, width: int = 1) -> Node:
    return make("constant", (), width, float(value))


def broadcast(value: Operand, width: int) -> Node:
    if not isinstance(value, Node):
        return constant(value, width)
    if value.width == width:
        return value
    assert value.width == 1, "only one number a row can be broadcast"
    return constant(value.attr, width) if value.op == "constant" else make("broadcast", (value,), width)


def segments(node: Node) -> Iterator[tuple[int, Node]]:
    """The parts of a concatenation with their starts; any other node is its own one part."""
    parts = node.args if node.op == "concat" else (node,)
    return zip(accumulate((part.width for part in parts), initial=0), parts, strict=False)


def span(node: Node) -> tuple[Node, int]:
    """What a slice is taken of, and where it starts."""
    return (node.args[0], node.attr) if node.op == "slice" else (node, 0)


def concat(nodes: Iterable[Node]) -> Node:
    parts: list[Node] = []
    for part in (part for node in nodes for _, part in segments(node)):
        if parts and part.op == "slice":
            base, start = span(parts[-1])
            if span(part) == (base, start + parts[-1].width):
                part = take(base, start, parts.pop().width + part.width)
        parts.append(part)
    return parts[0] if len(parts) == 1 else make("concat", parts, sum(part.width for part in parts))


def take(node: Node, start: int, width: int) -> Node:
    """Columns `start` to `start + width`, pushed down through element-wise work."""
    if width == node.width:
        return node
    if node.op in STORED or node.op == "slice":
        base, offset = span(node)
        return make("slice", (base,), width, offset + start)
    if node.op == "constant":
        return constant(node.attr, width)
    if node.op == "broadcast":
        return broadcast(node.args[0], width)
    if node.op == "concat":
        overlaps = ((p, max(start - at, 0), min(start + width - at, p.width)) for at, p in segments(node))
        return concat(take(part, low, high - low) for part, low, high in overlaps if low < high)
    if (start, width) not in node.slices:
        node.slices[start, width] = apply(node.op, *(take(arg, start, width) for arg in node.args))
    return node.slices[start, width]


def apply(op: str, *operands: Operand) -> Node:
    """An element-wise operation. Numbers and nodes of width one are broadcast."""
    width = max((x.width for x in operands if isinstance(x, Node)), default=1)
    args = [broadcast(x, width) for x in operands]
    cuts = sorted({start for arg in args for start, _ in segments(arg)} | {width})
    if len(cuts) > 2:
        return concat(apply(op, *(take(arg, a, b - a) for arg in args)) for a, b in pairwise(cuts))
    if width > 1 and all(arg.op in ("broadcast", "constant") for arg in args):
        return broadcast(apply(op, *(take(arg, 0, 1) for arg in args)), width)
    neutral = {"add": 0.0, "sub": 0.0, "mul": 1.0, "div": 1.0}.get(op)
    if neutral is not None and args[1] is constant(neutral, width):
        return args[0]
    if neutral is not None and op in ("add", "mul") and args[0] is constant(neutral, width):
        return args[1]
    return make(op, args, width)


def where(condition: Node, chosen: Operand, otherwise: Operand) -> Node:
    """Selects by a condition that is 0 or 1; NaN in the other branch stays out."""
    return apply("where", condition, chosen, otherwise)


def reduce(op: str, node: Node) -> Node:
    """The `sum` or `max` of a row."""
    totals = [part if part.width == 1 else make(op, (part,), 1) for _, part in segments(node)]
    result = totals[0]
    for total in totals[1:]:
        result = apply("add" if op == "sum" else "maximum", result, total)
    return result


def product(rows: Node, operand: int, transposed: bool, width: int) -> Node:
    """`rows @ matrix`, or `rows @ matrix.T` as in `nn.Linear` when `transposed`."""
    return make("product", (rows,), width, (operand, transposed))


def rebuild(node: Node, args: Sequence[Node]) -> Node:
    """The same operation on other arguments."""
    if node.op == "slice":
        return take(args[0], node.attr, node.width)
    if node.op == "concat":
        return concat(args)
    if node.op == "broadcast":
        return broadcast(args[0], node.width)
    if node.op in REDUCTIONS:
        return reduce(node.op, args[0])
    if node.op == "product" or not args:
        return make(node.op, args, node.width, node.attr)
    return apply(node.op, *args)


def ordered(roots: Iterable[Node], stop: Callable[[Node], bool] = lambda node: False) -> list[Node]:
    """Every node under `roots`, arguments first, without looking under those where `stop` holds."""
    done: dict[Node, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if node in done:
            continue
        if expanded or stop(node):
            done[node] = None
        else:
            stack.append((node, True))
            stack.extend((arg, False) for arg in reversed(node.args))
    return list(done)


def rewrite(roots: Sequence[Node], rule: Callable[[Node, list[Node]], Node | None]) -> tuple[Node, ...]:
    """Rebuilds a graph from the leaves up; `rule(node, new_args)` may give a node's replacement."""
    new: dict[Node, Node] = {}
    for node in ordered(roots):
        args = [new[arg] for arg in node.args]
        new[node] = rule(node, args) or rebuild(node, args)
    return tuple(new[root] for root in roots)
