"""A traced step, and the text that carries it into compiled and exported programs."""

from __future__ import annotations

import functools
import json
from dataclasses import dataclass

from cellwright.compiler.graph import Node, make, ordered
from cellwright.compiler.locks import cached_property

FORMAT = 1


@dataclass(frozen=True, eq=False)
class Step:
    """New states as a function of inputs, states and operands. The first `shown` states are the outputs."""

    input_widths: tuple[int, ...]
    operand_shapes: tuple[tuple[int, ...], ...]  # (rows, columns) of a matrix, (length,) of a vector
    updates: tuple[Node, ...]
    shown: int

    @cached_property
    def state_widths(self) -> tuple[int, ...]:
        return tuple(update.width for update in self.updates)

    @cached_property
    def text(self) -> str:
        number = {node: index for index, node in enumerate(ordered(self.updates))}
        nodes = [(node.op, [number[arg] for arg in node.args], node.width, node.attr) for node in number]
        updates = [number[update] for update in self.updates]
        fields = [FORMAT, self.input_widths, self.operand_shapes, nodes, updates, self.shown]
        return json.dumps(fields, separators=(",", ":"))


@functools.lru_cache(maxsize=256)
def parse(text: str) -> Step:
    """The step that `text` describes. Equal texts give one object, and so share their kernels."""
    version, *fields = json.loads(text)
    if version != FORMAT:
        raise ValueError(f"this program holds a cell in format {version}; upgrade cellwright to run it")
    input_widths, operand_shapes, records, updates, shown = fields
    nodes: list[Node] = []
    for op, args, width, attr in records:
        nodes.append(make(op, [nodes[arg] for arg in args], width, tuple(attr) if op == "product" else attr))
    shapes = tuple(map(tuple, operand_shapes))
    return Step(tuple(input_widths), shapes, tuple(nodes[update] for update in updates), shown)
