"""Turns a step into the recurrences that a back end runs: for inference, or forward and backward."""

from __future__ import annotations

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

from cellwright.compiler import graph
from cellwright.compiler.fusion import push_views
from cellwright.compiler.graph import REDUCTIONS, Node
from cellwright.compiler.primitives import ELEMENTWISE, differentiable_arguments, verify
from cellwright.compiler.step import Step
from cellwright.compiler.views import Shape, View

_SMALLEST_NORMAL = 2.0**-126


class Outer(NamedTuple):
    """A share of an operand's gradient: `left.T @ right`, summed over all sequences and steps.

    Each has `height` rows. For an operand that is no matrix, `left` is None and `right` is just summed.
    """

    operand: int
    left: Node | None
    right: Node
    height: int = 1


@dataclass(frozen=True)
class Recurrence:
    """One loop over time.

    The backward loop has the same form as the forward one. Its inputs are the step's, followed by the
    outputs' gradients. Its states are the states' gradients; then the sum over time of the gradient of each
    input in `summed_inputs`; then one for each state in `recalled`, which starts as that one's final value,
    and at each step holds the new value that the step gave it. Its outputs are the gradients of the inputs in
    `output_sources`, then for each operand in `tables` the indices that were looked up and their gradients.
    """

    input_widths: tuple[int, ...]
    operand_shapes: tuple[Shape, ...]
    updates: tuple[Node, ...]
    outputs: tuple[Node, ...]
    resizable: bool = False
    keeps_denormals: bool = False
    saved_widths: tuple[int, ...] = ()
    saves: tuple[Node, ...] = ()
    outers: tuple[Outer, ...] = ()
    output_sources: tuple[int, ...] = ()
    summed_inputs: tuple[int, ...] = ()
    recalled: tuple[int, ...] = ()
    tables: tuple[int, ...] = ()
    fixed_inputs: tuple[int, ...] = ()
    # The operands whose gradients the last states sum, for each sequence. No caller sees those states.
    accumulated: tuple[int, ...] = ()

    def roots(self) -> list[Node]:
        factors = [side for outer in self.outers for side in (outer.left, outer.right) if side]
        return [*self.updates, *self.outputs, *self.saves, *factors]

    def _with_roots(self, roots: Sequence[Node]) -> Recurrence:
        new = iter(roots)
        updates, outputs, saves = (
            tuple([next(new) for _ in group]) for group in (self.updates, self.outputs, self.saves)
        )
        outers = tuple([o._replace(left=o.left and next(new), right=next(new)) for o in self.outers])
        return replace(self, updates=updates, outputs=outputs, saves=saves, outers=outers)

    def rewrite(self, rule: graph.Rule) -> Recurrence:
        return self._with_roots(graph.rewrite(self.roots(), rule))

    def fused(self) -> Recurrence:
        """Ready for the planner."""
        roots = push_views(graph.rewrite(self.roots(), graph.values_only))
        verify(graph.ordered(roots))
        return self._with_roots(roots)

    def with_accumulators(self, is_chosen: Callable[[int], bool]) -> Recurrence:
        """The chosen operands' gradients are summed as the loop runs, and not from stored rows after it."""
        totals: dict[int, Node] = {}
        for operand, left, share, height in (outer for outer in self.outers if is_chosen(outer.operand)):
            if left:
                _, rows, columns = shape = height, *self.operand_shapes[operand]
                lefts = graph.view(left, View(shape, (rows, 1, 0)))
                share = graph.reduce(
                    "sum", lefts * graph.view(share, View(shape, (columns, 0, 1))), shape, [0]
                )
            total = totals.get(operand) or graph.leaf("state", len(self.updates) + len(totals), share.shape)
            totals[operand] = total + graph.reshape(share, total.shape)
        outers = tuple(outer for outer in self.outers if outer.operand not in totals)
        return replace(
            self, updates=(*self.updates, *totals.values()), outers=outers, accumulated=tuple(totals)
        )


def _forward(step: Step) -> Recurrence:
    # Kernels flush denormal numbers to zero, which would defeat a guard such as `norm + 1e-38`.
    tiny = any(node.op == "constant" and 0 < abs(node.attr) < _SMALLEST_NORMAL for node in step.nodes)
    fields = step.input_widths, step.operand_shapes, step.updates, step.outputs
    return Recurrence(*fields, step.resizable, tiny, fixed_inputs=step.fixed_inputs)


def inference(step: Step) -> Recurrence:
    return _forward(step).fused()


def training(step: Step, requires_grad: Sequence[bool]) -> tuple[Recurrence, Recurrence]:
    """The forward and backward loops. `requires_grad` has a flag for each input, then for each operand."""
    plain = graph.rewritten(step.nodes, graph.values_only)
    nodes = graph.ordered(plain.values())
    # A first derivation, with a placeholder for every forward value, shows which of them are read.
    number = {node: index for index, node in enumerate(nodes)}
    trial = _Backward(step, requires_grad, plain, lambda n: graph.leaf("saved", number[n], n.shape)).derive()
    read = {node.attr for node in graph.ordered(trial.roots()) if node.op == "saved"}
    saves = _choose_saves([nodes[index] for index in sorted(read)])

    # A step's new state is the next step's old one, which the backward loop has only just read.
    states = [graph.leaf("state", index, update.shape) for index, update in enumerate(step.updates)]
    twice = {
        new: index
        for index, new in enumerate(map(plain.__getitem__, step.updates))
        if new in saves and states[index] in saves and new.op != "state"
    }
    saves = tuple(node for node in saves if node not in twice)

    slot = {node: graph.leaf("saved", index, node.shape) for index, node in enumerate(saves)}
    slot |= {node: graph.leaf("state", i, node.shape) for i, node in enumerate(twice, len(trial.updates))}
    recomputed = graph.rewritten(nodes, lambda node, _: slot.get(node))
    widths, recalled = tuple(node.size for node in saves), tuple(twice.values())
    backward = _Backward(step, requires_grad, plain, recomputed.__getitem__).derive()
    updates = (*backward.updates, *(slot[states[index]] for index in recalled))
    return (
        replace(_forward(step), saved_widths=widths, saves=saves).fused(),
        replace(backward, saved_widths=widths, updates=updates, recalled=recalled).fused(),
    )


def _choose_saves(needed: list[Node]) -> tuple[Node, ...]:
    """What the forward loop keeps so that `needed` can be had again without a product or a reduction."""

    def is_costly(node: Node) -> bool:
        # A value that is computed again may be rounded differently, and no longer equal its maximum.
        finds_winner = node.op == "eq" and node.args[1].op == "view" and node.args[1].args[0].op == "max"
        return node.op == "product" or node.op in REDUCTIONS or finds_winner

    def sources(node: Node, kept: dict[Node, None]) -> list[Node]:
        under = graph.ordered([node], lambda n: n in kept or is_costly(n))
        return [n for n in under if n not in kept and (is_costly(n) or n.op == "state")]

    def pieces(node: Node) -> list[Node]:
        """Without what only repeats or joins values."""

        def rearranges(each: Node) -> bool:
            return each.op == "assemble" or (each.op == "view" and each.size >= each.args[0].size)

        return [each for each in graph.ordered([node], lambda n: not rearranges(n)) if not rearranges(each)]

    # Either the values themselves (an LSTM's gates), or the results of the products that they come from
    # (which is less under layer norm or attention, where many large values come from one product).
    values: dict[Node, None] = {}
    origins: dict[Node, None] = {}
    for node in (piece for whole in needed for piece in pieces(whole)):
        origins.update(dict.fromkeys(sources(node, origins)))
        missing = sources(node, values)
        if any(is_costly(n) for n in missing) and node.size <= sum(n.size for n in missing):
            missing = [node]
        values.update(dict.fromkeys(missing))
    return tuple(min(values, origins, key=lambda kept: sum(node.size for node in kept)))


class _Backward:
    """Reverse-mode differentiation. `recall` gives a forward value as the backward loop sees it."""

    def __init__(
        self,
        step: Step,
        requires_grad: Sequence[bool],
        plain: dict[Node, Node],
        recall: Callable[[Node], Node],
    ) -> None:
        self.step, self.plain, self.recall = step, plain, recall
        self.of_inputs = requires_grad[: len(step.input_shapes)]
        self.of_operands = requires_grad[len(step.input_shapes) :]
        self.live = self._on_a_gradient_path()
        self.essential = _behind_the_first_state(step)
        self.shares: defaultdict[Node, list[tuple[Node, View]]] = defaultdict(list)
        self.outers: list[Outer] = []
        self.lookups: list[tuple[int, Node, Node]] = []

    def _on_a_gradient_path(self) -> set[Node]:
        live: set[Node] = set()
        for node in self.step.nodes:
            if node.op in graph.LEAVES:
                flags = self.of_inputs if node.op == "input" else self.of_operands
                reached = node.op == "state" or flags[node.attr]
            else:
                reached = not live.isdisjoint(differentiable_arguments(node))
                reached = reached or (node.op == "product" and self.of_operands[node.attr[0]])
            if reached:
                live.add(node)
        return live

    def value(self, node: Node) -> Node:
        return self.recall(self.plain[node])

    def send(self, node: Node, gradient: Node, place: View | None = None) -> None:
        """Adds to the gradient of the node, or of its elements at `place`."""
        if node in self.live:
            self.shares[node].append((gradient, place or View.dense(node.shape)))

    def derive(self) -> Recurrence:
        step, inputs = self.step, len(self.step.input_shapes)
        for index, update in enumerate(step.updates):
            self.send(update, graph.leaf("state", index, update.shape))
        for index, output in enumerate(step.outputs):
            self.send(output, graph.leaf("input", inputs + index, output.shape))

        updates = [graph.constant(0, update.shape) for update in step.updates]
        outputs: dict[int, Node] = {}
        summed: list[int] = []
        for node in reversed(step.nodes):
            if node not in self.shares:
                continue
            gradient = _total(self.shares[node], node.shape)
            if node.op == "state":
                updates[node.attr] = gradient
            elif node.op == "input" and node.attr in step.fixed_inputs:
                updates.append(graph.leaf("state", len(updates), node.shape) + gradient)
                summed.append(node.attr)
            elif node.op == "input":
                outputs[node.attr] = gradient
            elif node.op == "parameter":
                self.outers.append(Outer(node.attr, None, gradient))
            elif node.op in ELEMENTWISE:
                self._elementwise(node, gradient)
            else:
                getattr(self, f"_{node.op}")(node, gradient)

        return replace(
            _forward(step),
            input_widths=step.input_widths + step.output_widths,
            updates=tuple(updates),
            outputs=(*outputs.values(), *(node for _, *pair in self.lookups for node in pair)),
            outers=tuple(self.outers),
            output_sources=tuple(outputs),
            summed_inputs=tuple(summed),
            tables=tuple(operand for operand, *_ in self.lookups),
        )

    def _elementwise(self, node: Node, gradient: Node) -> None:
        for arg, rule in zip(node.args, ELEMENTWISE[node.op].derivatives, strict=True):
            if rule and arg in self.live:
                share = rule(gradient, self.value(node), *map(self.value, node.args))
                if node not in self.essential and not _has_finite_slope(node, arg):
                    # Autograd never visits a value that is only looked at; here its zero gradient
                    # must not meet an infinite slope, such as a square root's at zero.
                    share = graph.where(gradient, share, 0)
                self.send(arg, share)

    def _view(self, node: Node, gradient: Node) -> None:
        repeated = [axis for axis, stride in enumerate(node.attr.strides) if stride == 0]
        place = View.of((axis for axis in node.attr.axes if axis[1]), node.attr.offset)
        self.send(node.args[0], graph.reduce("sum", gradient, node.shape, repeated), place)

    def _assemble(self, node: Node, gradient: Node) -> None:
        for part, place in graph.parts(node):
            self.send(part, graph.view(gradient, place))

    def _sum(self, node: Node, gradient: Node) -> None:
        self.send(node.args[0], graph.spread(gradient, node.args[0].shape, node.attr))

    def _product(self, node: Node, gradient: Node) -> None:
        (rows,), (operand, transposed, height) = node.args, node.attr
        sizes = node.size // height, rows.size // height
        self.send(rows, graph.product(gradient, operand, not transposed, *sizes))
        if self.of_operands[operand]:
            left, right = (gradient, self.value(rows)) if transposed else (self.value(rows), gradient)
            self.outers.append(Outer(operand, left, right, height))

    def _gather(self, node: Node, gradient: Node) -> None:
        (table, index), (base, layout) = node.args, graph.source(node.args[0])
        if base.op == "parameter" and layout.is_dense and layout.size == base.size:
            # A whole table for each sequence and step would dwarf the few rows that were read.
            self.lookups.append((base.attr, self.value(index), gradient))
        else:
            self.send(table, graph.scatter(gradient, self.value(index), node.attr))

    def _scatter(self, node: Node, gradient: Node) -> None:
        self.send(node.args[0], graph.gather(gradient, self.value(node.args[1]), node.attr))

    def _surrogate(self, node: Node, gradient: Node) -> None:
        for arg, formula in zip(node.args[1::2], node.args[2::2], strict=True):
            known: dict[Node, Node] = {}  # the nodes that depend on the gradient
            for each in graph.ordered([self.plain[formula]]):
                if each.op == "cotangent":
                    known[each] = gradient
                elif any(a in known for a in each.args):
                    known[each] = graph.rebuild(each, [known.get(a) or self.recall(a) for a in each.args])
            self.send(arg, known.get(self.plain[formula]) or self.value(formula))


def _has_finite_slope(node: Node, arg: Node) -> bool:
    if node.op == "mul":
        factor = node.args[node.args[0] is arg]
        return factor.op == "constant" and math.isfinite(factor.attr)
    return node.op in ("add", "sub", "neg", "where")


def _total(shares: list[tuple[Node, View]], shape: Shape) -> Node:
    """The sum of the shares, each at its place in an array of `shape`."""
    size = math.prod(shape)
    whole = [graph.assemble([share], shape) for share in shares if share[0].size == size]
    by_place: dict[View, Node] = {}
    for gradient, place in shares:
        if gradient.size != size:
            by_place[place] = by_place[place] + gradient if place in by_place else gradient
    if len(shape) == 1 and by_place and all(place.is_dense for place in by_place):
        return _total_of_ranges({View.dense(shape): _sum(whole, shape), **by_place}, size)
    rest = graph.assemble([(gradient, place) for place, gradient in by_place.items()], shape)
    return _sum([*whole, rest], shape)


def _total_of_ranges(shares: dict[View, Node], size: int) -> Node:
    """Cut where any range begins or ends, so that each piece is one element-wise sum."""
    pieces = []
    for low, high in pairwise(sorted({edge for place in shares for edge in place.bounds})):
        covering = [(g, at) for at, g in shares.items() if at.bounds[0] <= low < at.bounds[1]]
        terms = [graph.view(g, View.dense([high - low], low - at.offset)) for g, at in covering]
        pieces.append(_sum(terms, terms[0].shape))
    return graph.concat(pieces, [size])


def _sum(terms: list[Node], shape: Shape) -> Node:
    return functools.reduce(operator.add, terms, graph.constant(0, shape))


def _behind_the_first_state(step: Step) -> set[Node]:
    """The nodes that affect the first state, at this step or a later one."""
    states = {0}
    while True:
        nodes = graph.ordered(step.updates[index] for index in states)
        read = {node.attr for node in nodes if node.op == "state"}
        if read <= states:
            return set(nodes)
        states |= read
