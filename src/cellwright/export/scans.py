"""Any compiled step as an ONNX Scan."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

import onnx_ir as ir

from cellwright.compiler import graph, primitives
from cellwright.compiler.graph import Node
from cellwright.compiler.step import Step
from cellwright.export.primitives import BOOL, ELEMENTWISE, FLOAT, Array, ArrayWriter
from cellwright.export.splicing import Writer

_MAX_GROWTH = 4  # a larger value, such as an outer product, is not worth keeping for all steps at once


def write_scan(step: Step, reverse: bool, write: Writer, values: Sequence[ir.Value]) -> list[ir.Value]:
    """`values` are the step's inputs, states and operands, then any lengths. Returns what a kernel does."""
    remaining = iter(values)
    inputs, states, operands = (
        list(itertools.islice(remaining, len(group)))
        for group in (step.input_widths, step.state_widths, step.operand_shapes)
    )
    lengths, step = next(remaining, None), step.rewrite(_lowered)
    loop = _Loop(step, write, inputs, states, operands)
    new, outputs = ([loop.result(node) for node in group] for group in (step.updates, step.outputs))
    body, previous = loop.body, loop.previous
    if lengths is not None:
        # Run backwards, a sequence keeps its state through the padding, and so starts at its true end.
        real = loop.one_step(_real_steps(write, inputs[0], lengths), [1], BOOL)
        outputs = [body("Where", real, output, 0.0) for output in outputs]
        new = [body("Where", real, *pair) for pair in zip(new, previous, strict=True)]
    if not loop.scanned:  # something must count the steps
        loop.one_step(inputs[0], step.input_widths[:1])
    subgraph = body.subgraph("step", [*previous, *loop.scanned.values()], [*new, *outputs])
    return write.scan(subgraph, states, list(loop.scanned), reverse)


def _lowered(node: Node, args: list[Node]) -> Node | None:
    """The rule that leaves only primitives that ONNX has."""
    primitive = primitives.ELEMENTWISE.get(node.op)
    if primitive and primitive.decomposition and node.op not in ELEMENTWISE:
        return primitive.decomposition(*args)
    return graph.values_only(node, args)


class _Loop:
    """Writes each node in the loop's body, or before the loop if it does not depend on the state."""

    def __init__(
        self,
        step: Step,
        write: Writer,
        inputs: Sequence[ir.Value],
        states: Sequence[ir.Value],
        operands: Sequence[ir.Value],
    ) -> None:
        self.body = write.branch()
        self.previous = [self.body.value(FLOAT, [None, width]) for width in step.state_widths]
        self.scanned: dict[ir.Value, ir.Value] = {}  # a whole sequence -> one step of it, in the body
        self._arrays: dict[Node, Array] = {}

        @functools.cache
        def matrix(operand: int, transposed: bool) -> ir.Value:
            return write("Transpose", operands[operand]) if transposed else operands[operand]

        shared = ArrayWriter(write, Array(write.constant([0.0]), (), shared=True), matrix)
        each_sequence = ArrayWriter(write, Array(states[0], ()), matrix)
        all_steps = ArrayWriter(write, Array(inputs[0], (), leading=2), matrix)
        self._in_body = ArrayWriter(self.body, Array(self.previous[0], ()), matrix)
        order = [shared, each_sequence, all_steps, self._in_body]
        writers: dict[Node, ArrayWriter] = {}
        products = [node.size for node in step.nodes if node.op == "product" and not node.recurrent]
        widths = [width for index, width in enumerate(step.input_widths) if index not in step.fixed_inputs]
        limit = _MAX_GROWTH * max(widths + products)

        for node in step.nodes:
            if node.op == "parameter":
                writer, value = shared, write("Unsqueeze", operands[node.attr], [0])
            elif node.op == "input":
                writer = each_sequence if node.attr in step.fixed_inputs else all_steps
                value = inputs[node.attr]
            elif node.op == "state":
                writer, value = self._in_body, self.previous[node.attr]
            else:
                writer = max([shared, *(writers[arg] for arg in node.args)], key=order.index)
                if writer is all_steps and node.size > limit:
                    writer = self._in_body
                args = [self._at_step(a) if writer is self._in_body else self._arrays[a] for a in node.args]
                writers[node], self._arrays[node] = writer, writer.node(node, args)
                continue
            flat = writer.rows._replace(value=value, shape=(node.size,))
            writers[node], self._arrays[node] = writer, writer.reshape(flat, node.shape)

    def one_step(self, sequence: ir.Value, shape: Sequence[int], dtype: ir.DataType = FLOAT) -> ir.Value:
        return self.scanned.setdefault(sequence, self.body.value(dtype, [None, *shape]))

    def result(self, node: Node) -> ir.Value:
        """In the body, shaped (batch, width)."""
        writer = self._in_body
        flat = writer.reshape(writer.expand(self._at_step(node), node.shape), [node.size])
        return writer.for_each_row(flat).value

    def _at_step(self, node: Node) -> Array:
        array = self._arrays[node]
        return array if array.leading == 1 else Array(self.one_step(array.value, array.shape), array.shape)


def _real_steps(write: Writer, x: ir.Value, lengths: ir.Value) -> ir.Value:
    """Booleans shaped (time, batch, 1)."""
    times = write("Range", 0, write("Squeeze", write("Shape", x, end=1)), 1)
    return write("Less", write("Unsqueeze", times, [1, 2]), write("Unsqueeze", lengths, [1]))
