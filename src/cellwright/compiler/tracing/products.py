"""Arranges a step's matrix products so that there are few of them and little is left inside the loop."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor

from cellwright.compiler import graph
from cellwright.compiler.graph import Node
from cellwright.compiler.tracing.prelude import Tape, original
from cellwright.compiler.views import Shape

aten = torch.ops.aten


def arrange_products(
    updates: Sequence[Node], outputs: Sequence[Node], operands: Sequence[Tensor], tape: Tape
) -> tuple[tuple[Node, ...], list[Tensor]]:
    """The new updates and outputs, with the operands that they use, each once."""
    matrices = list(operands)
    roots = _lay_side_by_side(_renumber([*updates, *outputs], matrices, tape), len(updates), matrices, tape)
    return _renumber(_split_off_inputs(roots, matrices, tape), matrices, tape), matrices


def _renumber(roots: Sequence[Node], operands: list[Tensor], tape: Tape) -> tuple[Node, ...]:
    """Drops the unused and the repeated from `operands`."""
    numbers: dict[tuple, int] = {}
    originals = tape.originals()

    def number(index: int, shape: Shape = ()) -> int:
        return numbers.setdefault((original(tape.slot_of(operands[index]), originals), shape), len(numbers))

    def rule(node: Node, args: list[Node]) -> Node | None:
        if node.op == "parameter":
            return graph.leaf("parameter", number(node.attr, node.shape), node.shape)
        if node.op == "product":
            return graph.make("product", args, node.shape, (number(node.attr[0]), *node.attr[1:]))
        return None

    roots = graph.rewrite(roots, rule)
    operands[:] = [tape.examples[slot] for slot, _ in numbers]
    return roots


def _lay_side_by_side(
    roots: Sequence[Node], updates: int, operands: list[Tensor], tape: Tape
) -> tuple[Node, ...]:
    """Separate gate matrices that multiply the same rows become one.

    Those that only an output needs stay apart: they can leave the loop, and may get no gradient at all.
    """
    sharing: defaultdict[tuple, list[Node]] = defaultdict(list)
    for node in graph.ordered(roots[:updates]):
        if node.op == "product":
            sharing[node.args[0], *node.attr[1:]].append(node)
    joined: dict[tuple[int, ...], int] = {}

    def rule(node: Node, args: list[Node]) -> Node | None:
        group = sharing[node.args[0], *node.attr[1:]] if node.op == "product" else []
        if node not in group or len(group) == 1:
            return None
        _, transposed, height = node.attr
        members, widths = [member.attr[0] for member in group], [member.size // height for member in group]
        if (key := (transposed, *members)) not in joined:
            joined[key] = len(operands)
            operands.append(tape.call(aten.cat.default, [operands[i] for i in members], int(not transposed)))
        whole = graph.product(args[0], joined[key], transposed, args[0].size // height, sum(widths))
        start = sum(widths[: group.index(node)])
        return graph.narrow(whole, (height, sum(widths)), 1, start, node.size // height)

    return graph.rewrite(roots, rule)


def _split_off_inputs(roots: Sequence[Node], operands: list[Tensor], tape: Tape) -> tuple[Node, ...]:
    """`cat([x, h]) @ W` becomes `x @ W1 + h @ W2`, whose first term can leave the loop."""

    def rule(node: Node, args: list[Node]) -> Node | None:
        if node.op != "product" or node.attr[2] > 1 or not graph.is_partition(args[0]):
            return None
        parts = sorted(graph.parts(args[0]), key=lambda part: part[1].offset)
        runs = [[part for part, _ in run] for _, run in groupby(parts, lambda part: part[0].recurrent)]
        if len(runs) == 1 or not all(place.is_dense for _, place in parts):
            return None
        index, transposed, _ = node.attr
        sizes, total = [sum(part.size for part in run) for run in runs], graph.constant(0, node.shape)
        blocks = tape.call(aten.split_with_sizes.default, operands[index], sizes, int(transposed))
        for run, size, block in zip(runs, sizes, blocks, strict=True):
            operands.append(block)
            total += graph.product(graph.concat(run, [size]), len(operands) - 1, transposed, size, node.size)
        return total

    return graph.rewrite(roots, rule)
