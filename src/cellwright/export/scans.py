"""Any compiled step as an ONNX Scan."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import onnx_ir as ir

from cellwright.compiler import graph
from cellwright.compiler.graph import Node, apply, where
from cellwright.compiler.step import Step
from cellwright.export.splicing import Writer

FLOAT, BOOL = ir.DataType.FLOAT, ir.DataType.BOOL

_SAME_NAME = "abs add atan cos div erf exp floor log mul neg pow relu round sigmoid sin sqrt sub tanh"
_RENAMED = {"maximum": "Max", "minimum": "Min", "detach": "Identity"}
_COMPARISONS = {"lt": "Less", "le": "LessOrEqual", "eq": "Equal"}
Rule = Callable[..., ir.Value]


def _plain(operator: str) -> Rule:
    return lambda write, node, *args: write(operator, *args)


def _comparison(operator: str) -> Rule:
    return lambda write, node, *args: write("Cast", write(operator, *args), to=FLOAT)


# (writer, node, *its arguments' values) -> its value. The last axis is the node's width, and any others are
# broadcast, so one rule serves a weight vector, a step and a whole sequence.
RULES: dict[str, Rule] = {
    **{op: _plain(op.capitalize()) for op in _SAME_NAME.split()},
    **{op: _plain(operator) for op, operator in _RENAMED.items()},
    **{op: _comparison(operator) for op, operator in _COMPARISONS.items()},
    "where": lambda write, node, condition, a, b: write("Where", write("Cast", condition, to=BOOL), a, b),
    "constant": lambda write, node: write.constant([node.attr] * node.width),
    "broadcast": lambda write, node, x: write("Expand", x, [node.width]),
    "slice": lambda write, node, x: write("Slice", x, [node.attr], [node.attr + node.width], [-1]),
    "concat": lambda write, node, *parts: write("Concat", *parts, axis=-1),
    "sum": lambda write, node, x: write("ReduceSum", x, [-1]),
    "max": lambda write, node, x: write("ReduceMax", x, [-1]),
    "product": _plain("MatMul"),
}


def _log1p(x: Node) -> Node:
    """The quotient undoes the rounding of 1 + x."""
    whole = 1 + x
    exact = apply("eq", whole, 1) + apply("eq", whole, math.inf)
    return where(exact, x, apply("log", whole) * (x / (whole - 1)))


# Primitives that ONNX lacks, in forms that stay accurate near zero.
_EXPANSIONS: dict[str, Callable[[Node], Node]] = {
    "log1p": _log1p,
    "expm1": lambda x: apply("tanh", x * 0.5) * (apply("exp", x) + 1),
}


def write_scan(step: Step, reverse: bool, write: Writer, values: Sequence[ir.Value]) -> list[ir.Value]:
    """`values` are the step's inputs, states and operands, then any lengths. Returns what a kernel does.

    Whatever does not depend on the state is computed before the loop, for all steps at once.
    """
    remaining = iter(values)
    inputs, states, operands = (
        [next(remaining) for _ in group]
        for group in (step.input_widths, step.state_widths, step.operand_shapes)
    )
    lengths = next(remaining, None)
    updates = graph.rewrite(step.updates, lambda n, a: _EXPANSIONS[n.op](*a) if n.op in _EXPANSIONS else None)
    nodes = graph.ordered(updates)
    fixed: set[Node] = set()  # the same in every row, and so shaped (width,)
    for node in nodes:
        if node.op not in ("input", "state") and fixed.issuperset(node.args):
            fixed.add(node)

    body = write.branch()
    previous = [body.value(FLOAT, [None, width]) for width in step.state_widths]
    leaves = {"input": inputs, "state": previous, "vector": operands}
    known: dict[Node, ir.Value] = {}
    scanned: dict[ir.Value, ir.Value] = {}  # a whole sequence -> one step of it, in the body

    def one_step(sequence: ir.Value, width: int, dtype: ir.DataType = FLOAT) -> ir.Value:
        return scanned.setdefault(sequence, body.value(dtype, [None, width]))

    def in_body(node: Node) -> ir.Value:
        return known[node] if node.recurrent or node in fixed else one_step(known[node], node.width)

    for node in nodes:
        if node.op in leaves:
            known[node] = leaves[node.op][node.attr]
            continue
        writer, rows = (body, previous[0]) if node.recurrent else (write, inputs[0])
        args = [in_body(arg) if node.recurrent else known[arg] for arg in node.args]
        if node.op == "concat" and node not in fixed:
            pairs = zip(node.args, args, strict=True)
            args = [_like(writer, value, rows) if arg in fixed else value for arg, value in pairs]
        elif node.op == "product":
            operand, transposed = node.attr
            args.append(write("Transpose", operands[operand]) if transposed else operands[operand])
        known[node] = RULES[node.op](writer, node, *args)

    new = [_like(body, known[node], previous[0]) if node in fixed else in_body(node) for node in updates]
    shown = new[: step.shown]
    if lengths is not None:
        # Run backwards, a sequence keeps its state through the padding, and so starts at its true end.
        real = one_step(_real_steps(write, inputs[0], lengths), 1, BOOL)
        shown = [body("Where", real, state, 0.0) for state in shown]
        new = [body("Where", real, *pair) for pair in zip(new, previous, strict=True)]
    if not scanned:  # something must count the steps
        one_step(inputs[0], step.input_widths[0])
    loop = body.subgraph("step", [*previous, *scanned.values()], [*new, *shown])
    return write.scan(loop, states, list(scanned), reverse)


def _real_steps(write: Writer, x: ir.Value, lengths: ir.Value) -> ir.Value:
    """Booleans shaped (time, batch, 1)."""
    times = write("Range", 0, write("Squeeze", write("Shape", x, end=1)), 1)
    return write("Less", write("Unsqueeze", times, [1, 2]), write("Unsqueeze", lengths, [1]))


def _like(write: Writer, vector: ir.Value, rows: ir.Value) -> ir.Value:
    """The vector, once for each row."""
    return write("Expand", vector, write("Concat", write("Shape", rows, end=-1), [1], axis=0))
