"""Notices what changes between the traces of one step, so that it need not be compiled again each time.

A number that has changed, such as an annealed gain, becomes an operand. Sizes that have changed, such as an
encoder's length, make the step `resizable`.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable

import torch

from cellwright.compiler import graph
from cellwright.compiler.graph import Node
from cellwright.compiler.step import Step, parse
from cellwright.compiler.tracing import Trace
from cellwright.compiler.tracing.prelude import Literal
from cellwright.compiler.views import View

_MAX_STRUCTURES = 64


@dataclasses.dataclass
class _History:
    first: Step
    changed: set[int] = dataclasses.field(default_factory=set)  # constants, by their places among the nodes
    resizable: bool = False


class Family:
    """The traces of one piece of code."""

    def __init__(self) -> None:
        self._histories: dict[Hashable, _History] = {}

    def generalised(self, trace: Trace) -> Trace:
        step = trace.step
        number = {node: index for index, node in enumerate(step.nodes)}
        structure = tuple([(node.op, *map(number.get, node.args)) for node in step.nodes])
        if len(self._histories) > _MAX_STRUCTURES:
            self._histories.clear()
        history = self._histories.setdefault(structure, _History(step))
        for index, (old, new) in enumerate(zip(history.first.nodes, step.nodes, strict=True)):
            history.resizable |= old.shape != new.shape
            if new.op == "constant" and repr(old.attr) != repr(new.attr):
                history.changed.add(index)
        # A kernel must see a denormal constant, to know that it may not flush them.
        lifted = [
            step.nodes[i] for i in sorted(history.changed) if not 0 < abs(step.nodes[i].attr) < 2.0**-126
        ]
        if not lifted and not history.resizable:
            return trace
        numbers = graph.leaf("parameter", len(step.operand_shapes), [len(lifted)])

        def rule(node: Node, _: list[Node]) -> Node | None:
            if node not in lifted:
                return None
            return graph.view(numbers, View(node.shape, (0,) * len(node.shape), lifted.index(node)))

        shapes = (*step.operand_shapes, (len(lifted),)) if lifted else step.operand_shapes
        step = step.rewrite(rule, operand_shapes=shapes, resizable=history.resizable)
        values = [math.copysign(math.inf, n.attr) if abs(n.attr) > 3.4028235e38 else n.attr for n in lifted]
        results = (*trace.prelude.results, *[Literal(values, torch.float32, (len(lifted),))] * bool(lifted))
        prelude = dataclasses.replace(trace.prelude, results=results)
        return dataclasses.replace(trace, step=parse(step.text), prelude=prelude)
