"""Tracks where every element of a traced tensor comes from.

Each tensor that depends on the input or the state has a shadow of integer labels, one for each
element, naming a column of a graph node and a row of the batch. Views, transposes, concatenations
and in-place writes then need no rules of their own: PyTorch does them to the labels.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch

from cellwright.compiler import graph
from cellwright.compiler.graph import Node
from cellwright.compiler.tracing.untraceable import Untraceable

MAX_PIECES = 64


class Line:
    """The units that one reduction covers. Its results are spread over the whole line again.

    With `group` above one, it is that many lines interleaved, as in `x.view(batch, 3, group).sum(1)`.
    """

    def __init__(self, size: int, group: int = 1) -> None:
        self.size, self.group = size, group

    def sum(self, x: Node) -> Node:
        return self._reduce("sum", "add", x)

    def max(self, x: Node) -> Node:
        """Passes no gradient: how equal maxima share one depends on the operation."""
        return self._reduce("max", "maximum", graph.apply("detach", x))

    def mean(self, x: Node) -> Node:
        return self.sum(x) * (1 / self.size)

    def _reduce(self, reduction: str, pairwise_op: str, x: Node) -> Node:
        if self.group == 1:
            return graph.broadcast(graph.reduce(reduction, x), x.width)
        total = graph.take(x, 0, self.group)
        for start in range(self.group, x.width, self.group):
            total = graph.apply(pairwise_op, total, graph.take(x, start, self.group))
        return graph.concat([total] * self.size)


class Labels:
    """A label is `column * (batch + 1) + row`; row `batch` marks a value that all rows share."""

    def __init__(self, batch: int) -> None:
        self.batch = batch
        self.nodes: list[Node] = []
        self.starts = [0]

    def shared(self, node: Node) -> torch.Tensor:
        """Labels, shaped (width,), of a value that is the same in every row."""
        self.nodes.append(node)
        self.starts.append(self.starts[-1] + node.width + 1)  # the gap keeps runs of two nodes apart
        return (self.starts[-2] + torch.arange(node.width)) * (self.batch + 1) + self.batch

    def rows(self, node: Node) -> torch.Tensor:
        """Labels shaped (batch, width)."""
        return self.with_rows(self.shared(node).expand(self.batch, -1))

    def with_rows(self, shared: torch.Tensor) -> torch.Tensor:
        """Assigns shared labels to rows along the axis that has the batch's size."""
        shape = [1] * shared.dim()
        shape[shared.shape.index(self.batch)] = self.batch
        return shared - self.batch + torch.arange(self.batch).view(shape)

    def order(self, lines: torch.Tensor) -> torch.Tensor:
        """For labels shaped (lines, length): the lines that belong to each row, shaped (batch, count)."""
        rows = lines[:, 0] % (self.batch + 1)
        if lines.shape[0] % self.batch or bool((rows == self.batch).any()):
            raise Untraceable("it mixes the rows of the batch")
        return rows.argsort(stable=True).view(self.batch, -1)

    def read(self, labels: torch.Tensor) -> Node:
        """The node for labels shaped (batch, width)."""
        columns, rows = labels // (self.batch + 1), labels % (self.batch + 1)
        own_row = (rows == torch.arange(self.batch)[:, None]) | (rows == self.batch)
        if not (own_row.all() and (columns == columns[0]).all()):
            raise Untraceable("it mixes the rows of the batch")
        parts = []
        sequence, start = columns[0].tolist(), 0
        for end in _run_ends(sequence):
            index = bisect.bisect_right(self.starts, sequence[start]) - 1
            first, repeated = sequence[start] - self.starts[index], sequence[start] == sequence[end - 1]
            part = graph.take(self.nodes[index], first, 1 if repeated else end - start)
            parts.append(graph.broadcast(part, end - start))
            start = end
        return graph.concat(parts)

    def map(self, rule: Callable[..., Node], operands: Sequence[torch.Tensor]) -> torch.Tensor:
        """Applies an element-wise rule, with broadcasting."""
        operands = torch.broadcast_tensors(*operands)
        guide = min(operands, key=lambda labels: int((labels % (self.batch + 1) == self.batch).sum()))
        order = self.order(guide.reshape(-1, 1))
        result = torch.empty(guide.numel(), dtype=torch.int64)
        node = rule(*(self.read(operand.reshape(-1)[order]) for operand in operands))
        result[order] = self.rows(graph.broadcast(node, order.shape[1]))
        return result.view(guide.shape)

    def map_lines(
        self, rule: Callable[..., Node], operands: Sequence[torch.Tensor], dims: Sequence[int]
    ) -> torch.Tensor:
        """Applies `rule(line, *nodes)` along `dims` of the first operand, which has no shared labels."""
        last = list(range(-len(dims), 0))
        moved = [operand.movedim(list(dims), last) for operand in operands]
        size = math.prod(moved[0].shape[-len(dims) :])
        lines = [operand.reshape(-1, size) for operand in moved]
        order = self.order(lines[0])
        count = order.shape[1]
        result = torch.empty_like(lines[0])
        if count > 1 and (size == 1 or min(dims) + len(dims) < operands[0].dim()) and size <= MAX_PIECES:
            interleaved = (self.read(line[order].transpose(1, 2).flatten(1)) for line in lines)
            node = rule(Line(size, count), *interleaved)
            result[order] = self.rows(node).view(self.batch, size, count).transpose(1, 2)
        else:
            for chosen in self.groups(order):
                result[chosen] = self.rows(rule(Line(size), *(self.read(line[chosen]) for line in lines)))
        return result.view(moved[0].shape).movedim(last, list(dims))

    def groups(self, order: torch.Tensor) -> Sequence[torch.Tensor]:
        if order.shape[1] > MAX_PIECES:
            raise Untraceable(f"it treats the units in more than {MAX_PIECES} separate groups")
        return order.unbind(1)


def _run_ends(columns: list[int]) -> list[int]:
    """Cuts a list into runs that count up by one or repeat one value."""
    ends: list[int] = []
    stride = None
    for position, (previous, column) in enumerate(pairwise(columns), 1):
        if stride is None and column - previous in (0, 1):
            stride = column - previous
        elif column - previous != stride:
            ends.append(position)
            stride = None
    if len(ends) >= MAX_PIECES:
        raise Untraceable(f"it rearranges the units into more than {MAX_PIECES} pieces")
    return [*ends, len(columns)]
