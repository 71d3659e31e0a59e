"""A traced step, and the text that carries it into compiled and exported programs."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from cellwright.compiler import graph
from cellwright.compiler.graph import Node
from cellwright.compiler.locks import cached_property
from cellwright.compiler.primitives import differentiable_arguments, verify
from cellwright.compiler.views import Shape, View, squeezed

FORMAT = 2


@dataclass(frozen=True, eq=False)
class Step:
    """Outputs and new states, as functions of inputs, states and operands. Shapes are for one sequence."""

    input_shapes: tuple[Shape, ...]
    operand_shapes: tuple[Shape, ...]  # (rows, columns) of a product's matrix, (size,) of any other
    updates: tuple[Node, ...]
    outputs: tuple[Node, ...]
    fixed_inputs: tuple[int, ...] = ()  # those that are the same at every step, such as an encoder's memory
    resizable: bool = False  # its sizes change from call to call, so kernels should not build them in

    @cached_property
    def input_widths(self) -> tuple[int, ...]:
        return tuple(map(math.prod, self.input_shapes))

    @cached_property
    def state_widths(self) -> tuple[int, ...]:
        return tuple(update.size for update in self.updates)

    @cached_property
    def output_widths(self) -> tuple[int, ...]:
        return tuple(output.size for output in self.outputs)

    @cached_property
    def nodes(self) -> list[Node]:
        return graph.ordered([*self.updates, *self.outputs])

    @cached_property
    def text(self) -> str:
        number = {node: index for index, node in enumerate(self.nodes)}
        records = [(node.op, [number[arg] for arg in node.args], node.shape, node.attr) for node in number]
        roots = [[number[node] for node in group] for group in (self.updates, self.outputs)]
        fields = [self.input_shapes, self.operand_shapes, records, *roots, self.fixed_inputs, self.resizable]
        return json.dumps([FORMAT, *fields], separators=(",", ":"))

    def reached_from(self, results: Iterable[int]) -> set[int]:
        """The inputs, states and operands, numbered in that order, that get gradients from these results.

        Those are numbered as the outputs, then the states.
        """
        first = {"input": 0, "state": len(self.input_shapes)}
        operands, roots = first["state"] + len(self.updates), (*self.outputs, *self.updates)
        pending, seen, found = [roots[index] for index in results], set[Node](), set[int]()
        while pending:
            if (node := pending.pop()) not in seen:
                seen.add(node)
                pending += [self.updates[node.attr]] if node.op == "state" else differentiable_arguments(node)
                if node.op == "product" or node.op in graph.LEAVES:
                    found.add(
                        first.get(node.op, operands) + (node.attr[0] if node.op == "product" else node.attr)
                    )
        return found

    def rewrite(self, rule: graph.Rule, **changes: Any) -> Step:
        return self.with_roots(graph.rewrite([*self.updates, *self.outputs], rule), **changes)

    def with_roots(self, roots: tuple[Node, ...], **changes: Any) -> Step:
        """`roots` are the new updates, then the new outputs."""
        count = len(self.updates)
        return replace(self, updates=roots[:count], outputs=roots[count:], **changes)


@functools.lru_cache(maxsize=1024)
def with_resets(step: Step, count: int, to_zero: bool) -> Step:
    """Adds an input that is true where the first `count` states start anew: from zeros, or else from
    further fixed inputs.
    """
    flag, shapes = len(step.input_shapes), () if to_zero else tuple(u.shape for u in step.updates[:count])

    def rule(node: Node, _: list[Node]) -> Node | None:
        if node.op != "state" or node.attr >= count:
            return None
        start = 0 if to_zero else graph.leaf("input", flag + 1 + node.attr, node.shape)
        return graph.where(graph.leaf("input", flag, ()), start, node)

    fixed = (*step.fixed_inputs, *range(flag + 1, flag + 1 + len(shapes)))
    return parse(step.rewrite(rule, input_shapes=(*step.input_shapes, (), *shapes), fixed_inputs=fixed).text)


@functools.lru_cache(maxsize=1024)
def parse(text: str) -> Step:
    """The step that `text` describes. Equal texts give one object, and so share their kernels."""
    version, *fields = json.loads(text)
    if version not in (1, FORMAT):
        raise ValueError(f"this program holds a cell in format {version}; upgrade cellwright to run it")
    step = (_from_format_1 if version == 1 else _from_fields)(*map(_tuples, fields))
    verify(step.nodes)
    _verify_leaves(step)
    return step


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _from_fields(inputs: Any, operands: Any, records: Any, updates: Any, outputs: Any, *rest: Any) -> Step:
    nodes: list[Node] = []
    for op, args, shape, attr in records:
        if op in ("view", "assemble"):
            attr = View(*attr) if op == "view" else tuple(View(*place) for place in attr)
        nodes.append(graph.make(op, [nodes[arg] for arg in args], shape, attr))
    return Step(inputs, operands, tuple(nodes[i] for i in updates), tuple(nodes[i] for i in outputs), *rest)


def _from_format_1(widths: Any, operands: Any, records: Any, updates: Any, output_count: int) -> Step:
    """Every value was one flat row, and the outputs were the first states."""
    nodes: list[Node] = []
    for op, numbers, width, attr in records:
        args, shape = [nodes[number] for number in numbers], squeezed([width])
        match op:
            case "input" | "state" | "vector":
                node = graph.leaf("parameter" if op == "vector" else op, attr, shape)
            case "constant":
                node = graph.constant(attr, shape)
            case "slice":
                node = graph.view(args[0], View.dense(shape, attr))
            case "concat":
                node = graph.concat(args, [width])
            case "broadcast":
                node = graph.broadcast(args[0], shape)
            case "sum" | "max":
                node = graph.reduce(op, args[0], [args[0].size], [0])
            case "product":
                node = graph.product(args[0], attr[0], attr[1], args[0].size, width)
            case _:
                node = graph.apply(op, *args)
        nodes.append(node)
    roots = tuple(nodes[number] for number in updates)
    return Step(tuple(squeezed([width]) for width in widths), operands, roots, roots[:output_count])


def _verify_leaves(step: Step) -> None:
    for node in step.nodes:
        if node.op == "product":
            operand, transposed, height = node.attr
            expected: Any = (node.args[0].size // height, node.size // height)[:: -1 if transposed else 1]
            actual: Any = step.operand_shapes[operand]
        elif node.op == "parameter":
            expected, actual = (node.size,), step.operand_shapes[node.attr]
        elif node.op in graph.LEAVES:
            sizes = {"input": step.input_widths, "state": step.state_widths, "saved": ()}[node.op]
            expected, actual = node.size, sizes[node.attr]
        else:
            continue
        if expected != actual:
            raise ValueError(f"the step is malformed: `{node.op}` needs {expected}, and is given {actual}")
