"""Arranges a step's matrix products so that there are few of them and little is left inside the loop."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor

from cellwright.compiler import graph
from cellwright.compiler.graph import Node
from cellwright.compiler.tracing.prelude import Tape

aten = torch.ops.aten


def arrange_products(
    updates: Sequence[Node], operands: Sequence[Tensor], tape: Tape
) -> tuple[tuple[Node, ...], list[Tensor], tuple[tuple[int, ...], ...]]:
    """The new updates, with the operands that they use, each once, and those operands' shapes."""
    matrices = list(operands)
    updates = _renumber(updates, matrices, tape)[0]
    updates = _split_off_inputs(_lay_side_by_side(updates, matrices, tape), matrices, tape)
    updates, shapes = _renumber(updates, matrices, tape)
    return updates, matrices, shapes


def _renumber(
    updates: Sequence[Node], operands: list[Tensor], tape: Tape
) -> tuple[tuple[Node, ...], tuple[tuple[int, ...], ...]]:
    """Drops the unused and the repeated from `operands`."""
    numbers: dict[tuple, int] = {}

    def number(index: int, shape: Sequence[int]) -> int:
        return numbers.setdefault((tape.slots[id(operands[index])], tuple(shape)), len(numbers))

    def rule(node: Node, args: list[Node]) -> Node | None:
        if node.op == "vector":
            return graph.leaf("vector", number(node.attr, [node.width]), node.width)
        if node.op == "product":
            index, transposed = node.attr
            return graph.product(args[0], number(index, operands[index].shape), transposed, node.width)
        return None

    updates = graph.rewrite(updates, rule)
    operands[:] = [tape.examples[slot] for slot, _ in numbers]
    return updates, tuple(shape for _, shape in numbers)


def _lay_side_by_side(updates: Sequence[Node], operands: list[Tensor], tape: Tape) -> tuple[Node, ...]:
    """Separate gate matrices that multiply the same rows become one."""
    sharing: defaultdict[tuple[Node, bool], list[Node]] = defaultdict(list)
    for node in graph.ordered(updates):
        if node.op == "product":
            sharing[node.args[0], node.attr[1]].append(node)
    joined: dict[tuple[int, ...], int] = {}

    def rule(node: Node, args: list[Node]) -> Node | None:
        if node.op != "product" or len(group := sharing[node.args[0], node.attr[1]]) == 1:
            return None
        transposed, members = node.attr[1], tuple(member.attr[0] for member in group)
        key = (transposed, *members)
        if key not in joined:
            joined[key] = len(operands)
            operands.append(tape.call(aten.cat.default, [operands[i] for i in members], int(not transposed)))
        whole = graph.product(args[0], joined[key], transposed, sum(member.width for member in group))
        return graph.take(whole, sum(member.width for member in group[: group.index(node)]), node.width)

    return graph.rewrite(updates, rule)


def _split_off_inputs(updates: Sequence[Node], operands: list[Tensor], tape: Tape) -> tuple[Node, ...]:
    """`cat([x, h]) @ W` becomes `x @ W1 + h @ W2`, whose first term can leave the loop."""

    def rule(node: Node, args: list[Node]) -> Node | None:
        if node.op != "product":
            return None
        parts = (part for _, part in graph.segments(args[0]))
        runs = [graph.concat(run) for _, run in groupby(parts, lambda part: part.recurrent)]
        if len(runs) == 1:
            return None
        index, transposed = node.attr
        sizes = [run.width for run in runs]
        total = graph.constant(0, node.width)
        blocks = tape.call(aten.split_with_sizes.default, operands[index], sizes, int(transposed))
        for run, block in zip(runs, blocks, strict=True):
            operands.append(block)
            total += graph.product(run, len(operands) - 1, transposed, node.width)
        return total

    return graph.rewrite(updates, rule)
