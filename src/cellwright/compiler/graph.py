"""The graph of one step.

A node is an array of floats for each sequence of the batch; booleans and integers are carried as floats.
Nodes are interned, so equal expressions are one object. `primitives.py` lists the operations. The
constructors here keep a normal form on which every later pass relies:

- no shape has an axis of size one;
- the arguments of an element-wise node have its own shape, so broadcasting is an explicit `view`;
- broadcasting is outermost, so nothing is computed more often than it has distinct values.
"""

from __future__ import annotations

import enum
import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from cellwright.compiler.locks import INTERNING
from cellwright.compiler.views import Shape, View, are_disjoint, compose, locate, squeezed

LEAVES = frozenset({"parameter", "input", "state", "saved"})
REDUCTIONS = frozenset({"sum", "max"})
COMPARISONS = frozenset({"lt", "le", "eq"})


class Level(enum.IntEnum):
    """What a value varies with, which decides when it can be computed."""

    PARAMETER = 0
    STEP = 1  # the sequence and its inputs, but not the state
    RECURRENT = 2


_LEVELS = {"input": Level.STEP, "saved": Level.STEP, "cotangent": Level.STEP, "state": Level.RECURRENT}


class Node:
    __slots__ = ("__weakref__", "args", "attr", "level", "op", "shape", "size")
    op: str
    args: tuple[Node, ...]
    shape: Shape
    attr: Any
    size: int
    level: Level

    @property
    def recurrent(self) -> bool:
        return self.level is Level.RECURRENT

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


def make(op: str, args: Sequence[Node], shape: Shape, attr: Any = None) -> Node:
    """The node with exactly these fields; the other constructors normalise first."""
    # repr tells -0.0 from 0.0, and equates NaNs.
    key = (op, tuple(map(id, args)), shape, repr(attr) if op == "constant" else attr)
    with INTERNING:
        node = _interned.get(key)
        if node is None:
            node = _interned[key] = Node()
            node.op, node.args, node.shape, node.attr = op, tuple(args), shape, attr
            node.size = math.prod(shape)
            node.level = max([_LEVELS.get(op, Level.PARAMETER), *(arg.level for arg in args)])
        return node


def leaf(op: str, index: int, shape: Sequence[int]) -> Node:
    return make(op, (), squeezed(shape), index)


def constant(value: float, shape: Sequence[int] = ()) -> Node:
    return make("constant", (), squeezed(shape), float(value))


def source(node: Node) -> tuple[Node, View]:
    """What a view is taken of, and how. Any other node is all of itself."""
    return (node.args[0], node.attr) if node.op == "view" else (node, View.dense(node.shape))


def view(node: Node, layout: View) -> Node:
    """The elements that `layout` picks from the node's, counted row-major."""
    layout = layout.squeezed()
    if layout.shape == node.shape and layout == View.dense(node.shape):
        return node
    if node.op == "constant":
        return constant(node.attr, layout.shape)
    if node.op == "view" and (composed := compose(layout, node.attr)):
        return view(node.args[0], composed)
    if node.op == "assemble":
        touched = [pair for pair in parts(node) if not are_disjoint(layout, pair[1])]
        if not touched:
            return constant(0, layout.shape)
        if len(touched) == 1 and touched[0][1].is_injective and (inside := locate(layout, touched[0][1])):
            return view(touched[0][0], inside)
    return make("view", (node,), layout.shape, layout)


def reshape(node: Node, shape: Sequence[int]) -> Node:
    return view(node, View.dense(shape))


def narrow(node: Node, shape: Sequence[int], axis: int, start: int, size: int) -> Node:
    """A slice of the node, seen with `shape`."""
    return view(node, View.dense(shape).narrow(axis, start, size))


def broadcast(value: Operand, shape: Shape) -> Node:
    """A number, or a node that has one element or this shape already."""
    if not isinstance(value, Node):
        return constant(value, shape)
    assert value.shape in ((), shape), f"{value.shape} cannot stand for {shape}"
    return value if value.shape == shape else view(value, View(shape, (0,) * len(shape)))


def spread(node: Node, shape: Sequence[int], axes: Sequence[int]) -> Node:
    """Repeats what a reduction over `axes` of `shape` gave, along those axes."""
    return view(node, View.dense([1 if i in axes else size for i, size in enumerate(shape)]).expand(shape))


def parts(node: Node) -> list[tuple[Node, View]]:
    """The arguments of an `assemble`, each with its place."""
    return list(zip(node.args, node.attr, strict=True))


def assemble(placed: Iterable[tuple[Node, View]], shape: Sequence[int]) -> Node:
    """Zeros of `shape`, with each node added in at its place. It is the transpose of `view`."""
    shape, flat = squeezed(shape), list[tuple[Node, View]]()
    for node, place in placed:
        place = place.squeezed()
        node = reshape(node, place.shape)
        inner = [(part, compose(at, place)) for part, at in parts(node)] if is_partition(node) else []
        merged = [(part, at) for part, at in inner if at]
        flat += merged if inner and len(merged) == len(inner) else [(node, place)]
    if all(node is constant(0, node.shape) for node, _ in flat):
        return constant(0, shape)
    rearranges = len(flat) == 1 and flat[0][0].size == math.prod(shape) and flat[0][1].is_injective
    if rearranges and (inverse := locate(View.dense(shape), flat[0][1])):
        return view(flat[0][0], inverse)
    return make("assemble", [node for node, _ in flat], shape, tuple([place for _, place in flat]))


def is_partition(node: Node) -> bool:
    """Whether the node is an `assemble` whose every element comes from exactly one of its parts'."""
    return (
        node.op == "assemble"
        and sum(part.size for part in node.args) == node.size
        and all(place.is_injective for place in node.attr)
        and all(are_disjoint(*pair) for pair in itertools.combinations(node.attr, 2))
    )


def concat(nodes: Sequence[Node], shape: Sequence[int], axis: int = 0) -> Node:
    """Joins the nodes along an axis of `shape`, which is the result's."""
    whole, across, placed, start = View.dense(shape), math.prod(shape) // shape[axis], [], 0
    for node in nodes:
        placed.append((node, whole.narrow(axis, start, node.size // across)))
        start += node.size // across
    return assemble(placed, shape)


def apply(op: str, *operands: Operand) -> Node:
    """An element-wise operation. Numbers and nodes of one element are broadcast."""
    shape = max((x.shape for x in operands if isinstance(x, Node)), key=len, default=())
    args = [broadcast(x, shape) for x in operands]
    if (neutral := _NEUTRAL.get(op)) is not None:
        if args[1] is constant(neutral, shape):
            return args[0]
        if op in ("add", "mul") and args[0] is constant(neutral, shape):
            return args[1]
    if op == "where" and args[1] is args[2]:
        return args[1]
    if op == "detach" and args[0].op in ("constant", "detach", *COMPARISONS):
        return args[0]
    if all(arg.op in ("view", "constant") for arg in args):
        layouts = [arg.attr for arg in args if arg.op == "view"]
        if repeated := [i for i in range(len(shape)) if not any(layout.strides[i] for layout in layouts)]:
            once = View.of(a for i, a in enumerate(View.dense(shape).axes) if i not in repeated)
            return spread(apply(op, *(view(arg, once) for arg in args)), shape, repeated)
    return make(op, args, shape)


_NEUTRAL = {"add": 0.0, "sub": 0.0, "mul": 1.0, "div": 1.0}


def where(condition: Node, chosen: Operand, otherwise: Operand) -> Node:
    """Selects by whether the condition is other than 0; NaN in the other branch stays out."""
    return apply("where", condition, chosen, otherwise)


def reduce(op: str, node: Node, shape: Sequence[int], axes: Sequence[int]) -> Node:
    """The `sum` or `max` over some axes of the node, seen with `shape`."""
    node, sizes = reshape(node, shape), [(i in axes, size) for i, size in enumerate(shape) if size != 1]
    reduced = tuple([i for i, (is_reduced, _) in enumerate(sizes) if is_reduced])
    kept = tuple([size for is_reduced, size in sizes if not is_reduced])
    return make(op, (node,), kept, reduced) if reduced else node


def product(rows: Node, operand: int, transposed: bool, depth: int, width: int) -> Node:
    """`rows @ matrix`, or `rows @ matrix.T` as in `nn.Linear` when `transposed`. A row is `depth` long."""
    height = rows.size // depth
    shape = squeezed((height, width))
    return make("product", (reshape(rows, (height, depth)),), shape, (operand, transposed, height))


def gather(table: Node, index: Node, height: int) -> Node:
    """Rows of a table of `height` rows. An index out of range gives the nearest row."""
    width = table.size // height
    args = reshape(table, (height, width)), reshape(index, (index.size,))
    return make("gather", args, squeezed((index.size, width)), height)


def scatter(rows: Node, index: Node, height: int) -> Node:
    """A table of zeros with the rows added in where `index` says. It is the transpose of `gather`."""
    width = rows.size // index.size
    args = reshape(rows, (index.size, width)), reshape(index, (index.size,))
    return make("scatter", args, squeezed((height, width)), height)


def cotangent(like: Node) -> Node:
    """Stands for the gradient of `like`, in the formulas that are given to `surrogate`."""
    return make("cotangent", (), like.shape)


def surrogate(value: Node, gradients: Sequence[tuple[Node, Node]]) -> Node:
    """`value` with a derivative of its own: each pair is a node, and the formula of its gradient."""
    return make("surrogate", (value, *itertools.chain(*gradients)), value.shape)


def rebuild(node: Node, args: Sequence[Node]) -> Node:
    """The same operation on other arguments of the same shapes."""
    if all(new is old for new, old in zip(args, node.args, strict=True)):
        return node
    if node.op == "view":
        return view(args[0], node.attr)
    if node.op == "assemble":
        return assemble(zip(args, node.attr, strict=True), node.shape)
    if node.attr is None and node.op != "surrogate":
        return apply(node.op, *args)
    return make(node.op, args, node.shape, node.attr)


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


Rule = Callable[[Node, list[Node]], Node | None]


def rewritten(roots: Iterable[Node], rule: Rule) -> dict[Node, Node]:
    """Rebuilds a graph from the leaves up; `rule(node, new_args)` may give a node's replacement."""
    new: dict[Node, Node] = {}
    for node in ordered(roots):
        args = [new[arg] for arg in node.args]
        new[node] = rule(node, args) or rebuild(node, args)
    return new


def rewrite(roots: Sequence[Node], rule: Rule) -> tuple[Node, ...]:
    new = rewritten(roots, rule)
    return tuple([new[root] for root in roots])


def values_only(node: Node, args: list[Node]) -> Node | None:
    """The rule that drops what only matters to gradients."""
    return args[0] if node.op in ("detach", "surrogate") else None
