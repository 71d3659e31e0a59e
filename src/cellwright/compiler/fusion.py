"""Moves views down through element-wise work, so that the work on both sides can share one loop.

`sigmoid(gates).chunk(2)` becomes two sigmoids of slices. A view stays where moving it would repeat work.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from cellwright.compiler import graph
from cellwright.compiler.graph import Node
from cellwright.compiler.primitives import ELEMENTWISE
from cellwright.compiler.views import View, compose


def push_views(roots: Sequence[Node]) -> tuple[Node, ...]:
    nodes = graph.ordered(roots)
    needed: defaultdict[Node, dict[View, None]] = defaultdict(dict)  # the views of each node that are used
    pushed: set[Node] = set()
    verdicts: dict[tuple[Node, View], bool] = {}

    def need(node: Node, layout: View) -> None:
        base, distinct, _ = _resolved(node, layout)
        needed[base][distinct] = None

    for root in roots:
        need(root, View.dense(root.shape))
    for node in reversed(nodes):
        if not (layouts := needed.get(node)):
            continue
        if (
            node.op in ELEMENTWISE
            and sum(layout.size for layout in layouts) <= node.size
            and all(layout.is_injective and _passes(node, layout, verdicts) for layout in layouts)
        ):
            pushed.add(node)
        for arg in node.args:
            for layout in layouts if node in pushed else [View.dense(arg.shape)]:
                need(arg, layout)

    built: dict[tuple[Node, View], Node] = {}

    def fetch(node: Node, layout: View) -> Node:
        base, distinct, repeated = _resolved(node, layout)
        return graph.view(base if base.op == "constant" else built[base, distinct], repeated)

    for node in nodes:
        if node in pushed:
            for layout in needed[node]:
                built[node, layout] = graph.apply(node.op, *(fetch(arg, layout) for arg in node.args))
        elif needed.get(node):
            whole = graph.rebuild(node, [fetch(arg, View.dense(arg.shape)) for arg in node.args])
            built |= {(node, layout): graph.view(whole, layout) for layout in needed[node]}
    return tuple([fetch(root, View.dense(root.shape)) for root in roots])


def _resolved(node: Node, layout: View) -> tuple[Node, View, View]:
    """What a view of `node` really reads, its distinct elements there, and how those are repeated."""
    base, layout = graph.source(graph.view(node, layout))
    if base.op == "constant" or 0 not in layout.strides:
        return base, layout, View.dense(layout.shape)
    distinct, repeated = layout.compact()
    whole = distinct.size == base.size and distinct.is_dense
    return base, View.dense(base.shape) if whole else distinct, repeated


def _passes(node: Node, layout: View, verdicts: dict[tuple[Node, View], bool]) -> bool:
    """Whether `layout` merges with each view that the node's expression reads. If not, they need copies."""

    def is_settled(each: Node) -> bool:
        return (each, layout) in verdicts or each.op not in ELEMENTWISE

    for each in graph.ordered([node], is_settled):
        if (each, layout) not in verdicts:
            verdicts[each, layout] = (
                all(verdicts[arg, layout] for arg in each.args)
                if each.op in ELEMENTWISE
                else each.op != "view" or compose(layout, each.attr) is not None
            )
    return verdicts[node, layout]
