"""Turns a step into the recurrences that a back end runs: for inference, or forward and backward."""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

from cellwright.compiler import graph
from cellwright.compiler.derivatives import DERIVATIVES
from cellwright.compiler.graph import REDUCTIONS, Node
from cellwright.compiler.step import Step


@dataclass(frozen=True)
class Outer:
    """A share of an operand's gradient: `left.T @ right` over all rows and steps.

    For a vector, `left` is None and the rows of `right` are just summed.
    """

    operand: int
    left: Node | None
    right: Node


@dataclass(frozen=True)
class Recurrence:
    """One loop over time.

    The backward loop has the same form as the forward one. Its states are the states' gradients, its
    inputs are the step's inputs followed by the outputs' gradients, and its outputs are the gradients
    of the inputs listed in `output_sources`. It has one more state for each state in `recalled`, which
    starts as that one's final value, and at each step holds the new value that the step gave it.
    """

    input_widths: tuple[int, ...]
    operand_shapes: tuple[tuple[int, ...], ...]
    updates: tuple[Node, ...]
    outputs: tuple[Node, ...]
    saved_widths: tuple[int, ...] = ()
    saves: tuple[Node, ...] = ()
    outers: tuple[Outer, ...] = ()
    output_sources: tuple[int, ...] = ()
    recalled: tuple[int, ...] = ()


def inference(step: Step) -> Recurrence:
    return Recurrence(step.input_widths, step.operand_shapes, step.updates, step.updates[: step.shown])


def training(step: Step, wanted: Sequence[bool]) -> tuple[Recurrence, Recurrence]:
    """The forward and backward loops. `wanted` says which inputs, then operands, need a gradient."""
    nodes = graph.ordered(step.updates)
    # A first derivation, with a placeholder for every forward value, shows which of them are read.
    number = {node: index for index, node in enumerate(nodes)}
    trial = _backward(step, wanted, lambda node: graph.leaf("saved", number[node], node.width), ())
    factors = [side for outer in trial.outers for side in (outer.left, outer.right) if side]
    read = {n.attr for n in graph.ordered([*trial.updates, *trial.outputs, *factors]) if n.op == "saved"}
    saves = _choose_saves([nodes[index] for index in sorted(read)])

    # A step's new state is the next step's old one, which the backward loop has only just read.
    states = [graph.leaf("state", index, width) for index, width in enumerate(step.state_widths)]
    twice = {
        u: i for i, u in enumerate(step.updates) if u in saves and states[i] in saves and u.op != "state"
    }
    saves = tuple(node for node in saves if node not in twice)

    slot = {node: graph.leaf("saved", index, node.width) for index, node in enumerate(saves)}
    slot |= {node: graph.leaf("state", index, node.width) for index, node in enumerate(twice, len(states))}
    recomputed = dict(zip(nodes, graph.rewrite(nodes, lambda node, _: slot.get(node)), strict=True))
    widths = tuple(node.width for node in saves)
    outputs = step.updates[: step.shown]
    forward = Recurrence(step.input_widths, step.operand_shapes, step.updates, outputs, widths, saves)
    backward, recalled = _backward(step, wanted, recomputed.__getitem__, widths), tuple(twice.values())
    updates = (*backward.updates, *(slot[states[index]] for index in recalled))
    return forward, replace(backward, updates=updates, recalled=recalled)


def _choose_saves(needed: list[Node]) -> tuple[Node, ...]:
    """What the forward loop keeps so that `needed` can be had again without a product or a reduction."""

    def is_costly(node: Node) -> bool:
        # A value that is computed again may be rounded differently, and no longer equal its row's maximum.
        finds_winner = node.op == "eq" and all(arg.op != "constant" for arg in node.args)
        return node.op == "product" or node.op in REDUCTIONS or finds_winner

    def sources(node: Node, kept: dict[Node, None]) -> list[Node]:
        under = graph.ordered([node], lambda n: n in kept or is_costly(n))
        return [n for n in under if n not in kept and (is_costly(n) or n.op == "state")]

    # Either the values themselves (an LSTM's gates), or the results of the products that they come from
    # (which is less under layer norm, where many wide values come from one product).
    values: dict[Node, None] = {}
    origins: dict[Node, None] = {}
    for node in (part for whole in needed for _, part in graph.segments(whole)):
        origins.update(dict.fromkeys(sources(node, origins)))
        missing = sources(node, values)
        if any(is_costly(n) and n.width > 1 for n in missing):
            missing = [node]
        values.update(dict.fromkeys(missing))
    return tuple(min(values, origins, key=lambda kept: sum(node.width for node in kept)))


@dataclass
class _Shares:
    """The contributions to one node's gradient, each to a range of its columns."""

    parts: list[tuple[int, Node]] = field(default_factory=list)

    def total(self, width: int) -> Node:
        cuts = sorted({0, width} | {edge for start, g in self.parts for edge in (start, start + g.width)})
        sums = []
        for low, high in pairwise(cuts):
            terms = [graph.take(g, low - at, high - low) for at, g in self.parts if at <= low < at + g.width]
            sums.append(functools.reduce(operator.add, terms, graph.constant(0, high - low)))
        return graph.concat(sums)


def _backward(
    step: Step, wanted: Sequence[bool], value: Callable[[Node], Node], saved_widths: tuple[int, ...]
) -> Recurrence:
    """Reverse-mode differentiation; `value` gives a forward node as the backward loop sees it."""
    inputs = len(step.input_widths)
    nodes = graph.ordered(step.updates)
    live = _on_a_gradient_path(nodes, wanted[:inputs], wanted[inputs:])
    essential = _behind_the_first_state(step)
    shares: defaultdict[Node, _Shares] = defaultdict(_Shares)

    def send(node: Node, gradient: Node, start: int = 0) -> None:
        if node in live:
            shares[node].parts.append((start, gradient))

    for index, update in enumerate(step.updates):
        gradient = graph.leaf("state", index, update.width)
        if index < step.shown:
            gradient += graph.leaf("input", inputs + index, update.width)
        send(update, gradient)

    updates = [graph.constant(0, width) for width in step.state_widths]
    outputs: dict[int, Node] = {}
    outers: list[Outer] = []
    for node in reversed(nodes):
        if node not in shares:
            continue
        gradient = shares[node].total(node.width)
        if node.op == "state":
            updates[node.attr] = gradient
        elif node.op == "input":
            outputs[node.attr] = gradient
        elif node.op == "vector":
            outers.append(Outer(node.attr, None, gradient))
        elif node.op == "slice":
            send(node.args[0], gradient, node.attr)
        elif node.op == "concat":
            for start, part in graph.segments(node):
                send(part, graph.take(gradient, start, part.width))
        elif node.op == "product":
            (rows,), (operand, transposed) = node.args, node.attr
            send(rows, graph.product(gradient, operand, not transposed, rows.width))
            if wanted[inputs + operand]:
                sides = (gradient, value(rows)) if transposed else (value(rows), gradient)
                outers.append(Outer(operand, *sides))
        else:
            for arg, rule in zip(node.args, DERIVATIVES[node.op], strict=True):
                if rule and arg in live:
                    share = rule(gradient, value(node), *map(value, node.args))
                    if node not in essential and share.width == gradient.width:
                        # Autograd never visits a value that is only looked at; here its zero gradient
                        # must not meet an infinite slope, such as a square root's at zero.
                        share = graph.where(graph.apply("eq", gradient, 0), 0, share)
                    send(arg, share)

    return Recurrence(
        step.input_widths + step.state_widths[: step.shown],
        step.operand_shapes,
        tuple(updates),
        tuple(outputs.values()),
        saved_widths,
        outers=tuple(outers),
        output_sources=tuple(outputs),
    )


def _behind_the_first_state(step: Step) -> set[Node]:
    """The nodes that affect the first state, at this step or a later one."""
    states = {0}
    while True:
        nodes = graph.ordered(step.updates[index] for index in states)
        read = {node.attr for node in nodes if node.op == "state"}
        if read <= states:
            return set(nodes)
        states |= read


def _on_a_gradient_path(nodes: list[Node], inputs: Sequence[bool], operands: Sequence[bool]) -> set[Node]:
    live: set[Node] = set()
    for node in nodes:
        if node.op in graph.LEAVES:
            reached = node.op == "state" or (inputs if node.op == "input" else operands)[node.attr]
        elif node.op in ("slice", "concat", "product"):
            reached = not live.isdisjoint(node.args) or (node.op == "product" and operands[node.attr[0]])
        else:
            rules = DERIVATIVES.get(node.op, ())
            reached = any(rule and arg in live for arg, rule in zip(node.args, rules, strict=False))
        if reached:
            live.add(node)
    return live
