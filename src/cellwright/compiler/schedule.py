"""The planner: decides when each value of a recurrence is computed and where it is kept."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from cellwright.compiler import graph
from cellwright.compiler.differentiate import Recurrence
from cellwright.compiler.graph import REDUCTIONS, Node
from cellwright.compiler.plan import Buffer, Gradient, Place, Plan, Product, Stage, Sweep

BEFORE, LOOP, AFTER = range(3)
# Cheaper to do again than to store and load, when their arguments are in memory anyway.
_CHEAP = frozenset({"add", "sub", "mul", "neg", "detach"}) | graph.COMPARISONS
_FREE = frozenset({"constant", "broadcast"})


class _Time(NamedTuple):
    phase: int
    stage: int = 0  # products on the longest path here, within the phase
    sweep: int = 0  # reductions on that path, within the stage


def schedule(recurrence: Recurrence) -> Plan:
    return _Planner(recurrence).plan()


class _Planner:
    def __init__(self, recurrence: Recurrence) -> None:
        self.recurrence = recurrence
        factors = [side for outer in recurrence.outers for side in (outer.left, outer.right) if side]
        self.nodes = graph.ordered([*recurrence.updates, *recurrence.outputs, *recurrence.saves, *factors])
        self.ready = self._earliest_times()
        self.homes: dict[Node, Place] = {}  # where a sweep reads a value that is already computed
        self.copies: dict[Node, Place] = {}  # values laid out for a product or for a later phase
        self.temporaries: list[Buffer] = []
        self.sweeps: defaultdict[_Time, dict[int, Sweep]] = defaultdict(dict)
        self.products: defaultdict[_Time, list[Product]] = defaultdict(list)

    def _earliest_times(self) -> dict[Node, _Time]:
        carried = set(graph.ordered(self.recurrence.updates))
        ready: dict[Node, _Time] = {}
        for node in self.nodes:
            time = max((ready[arg] for arg in node.args), default=_Time(LOOP if node.recurrent else BEFORE))
            if node.op == "product":
                phase = AFTER if node.recurrent and node not in carried else time.phase
                time = _Time(phase, time.stage + 1 if phase == time.phase else 1)
            elif node.op in REDUCTIONS:
                time = time._replace(sweep=time.sweep + 1)
            ready[node] = time
        return ready

    def plan(self) -> Plan:
        recurrence = self.recurrence
        states = [Buffer("state", index, node.width) for index, node in enumerate(recurrence.updates)]
        for node in self.nodes:
            if node.op in graph.LEAVES:
                buffer = states[node.attr] if node.op == "state" else Buffer(node.op, node.attr, node.width)
                self.homes[node] = Place(buffer)
        for index, node in enumerate(recurrence.saves):
            place = Place(Buffer("saved", index, node.width))
            if node.op == "product" or node.op in REDUCTIONS:
                self.homes[node] = place
            else:
                self._store(node, place, LOOP)
                if node.recurrent:
                    self.copies[node] = place
        for node in self.nodes:
            if node.op == "product" or node.op in REDUCTIONS:
                self._pin(node)
        for index, node in enumerate(recurrence.outputs):
            self._store(node, Place(Buffer("output", index, node.width)), LOOP)
        gradients = [
            Gradient(
                o.operand, self._laid_out(o.left, AFTER) if o.left else None, self._laid_out(o.right, AFTER)
            )
            for o in recurrence.outers
        ]
        for node, buffer in zip(recurrence.updates, states, strict=True):
            self._store(node, Place(buffer), LOOP)
        self._share_between_sweeps(self._hand_over_from_loop())
        self._defer_early_updates()
        before, loop, after = map(self._stages, (BEFORE, LOOP, AFTER))
        return Plan(recurrence, before, loop, after, gradients, self.temporaries)

    def _temporary(self, width: int, phase: int) -> Place:
        self.temporaries.append(Buffer("step" if phase == LOOP else "chunk", len(self.temporaries), width))
        return Place(self.temporaries[-1])

    def _sweep(self, time: _Time, width: int) -> Sweep:
        return self.sweeps[time].setdefault(width, Sweep(width))

    def _in_order(self) -> list[tuple[_Time, Sweep]]:
        return [(time, sweep) for time in sorted(self.sweeps) for sweep in self.sweeps[time].values()]

    def _store(self, node: Node, place: Place, not_before: int) -> None:
        for start, part in graph.segments(node):
            time = max(self.ready[part], _Time(not_before))
            self._sweep(time, part.width).stores.append((part, Place(place.buffer, place.start + start)))

    def _home(self, node: Node, phase: int) -> Place:
        base, start = graph.span(node)
        buffer, offset = self.homes[base]
        return _kept_until(phase, Place(buffer, offset + start))

    def _pin(self, node: Node) -> None:
        """Products and reductions happen once, at a fixed time, and leave their result in memory."""
        time, (arg,) = self.ready[node], node.args
        if node not in self.homes:
            self.homes[node] = self._temporary(node.width, time.phase)
        if node.op == "product":
            self.products[time].append(Product(self.homes[node], self._laid_out(arg, time.phase), *node.attr))
        else:
            self._sweep(self.ready[arg], arg.width).stores.append((node, self.homes[node]))

    def _laid_out(self, node: Node, phase: int) -> Place:
        """The value in evenly spaced rows that last until `phase`. The caller's tensors are not that."""
        base = graph.span(node)[0]
        if base.op in ("product", "saved") or (base.op == "state" and phase == LOOP):
            return self._home(node, phase)
        if node not in self.copies:
            self.copies[node] = self._temporary(node.width, min(phase, LOOP))
            self._store(node, self.copies[node], min(phase, LOOP))
        return _kept_until(phase, self.copies[node])

    def _hand_over_from_loop(self) -> dict[Node, Place]:
        """The states have moved on when the loop ends, so it stores what later sweeps need of them."""
        late = [n for n in self.nodes if self.ready[n].phase == AFTER and n.op not in ("product", "concat")]
        args = [arg.args[0] if arg.op == "broadcast" else arg for node in late for arg in node.args]
        return {arg: self._laid_out(arg, AFTER) for arg in args if self.ready[arg].phase == LOOP}

    def _share_between_sweeps(self, handed_over: dict[Node, Place]) -> None:
        """Fills in each sweep's loads. A value that two sweeps need is stored by the first."""
        computed_by: dict[Node, tuple[int, Sweep]] = {}

        def in_memory(node: Node) -> bool:
            return graph.span(node)[0] in self.homes

        def worth_keeping(node: Node) -> bool:
            cheap = node.op in _CHEAP and all(in_memory(arg) or arg.op in _FREE for arg in node.args)
            return not cheap and node.op not in _FREE

        for time, sweep in self._in_order():
            given = handed_over if time.phase == AFTER else {}
            known = {n for n in self.nodes if in_memory(n) or (n in computed_by and worth_keeping(n))}
            known -= {n for n, place in sweep.stores if n.op in REDUCTIONS and self.homes[n] == place}
            known.update(given)
            for node in graph.ordered((node for node, _ in sweep.stores), known.__contains__):
                if node not in known:
                    computed_by.setdefault(node, (time.phase, sweep))
                    continue
                if node not in given and not in_memory(node):
                    phase, first = computed_by[node]
                    self.homes[node] = self._temporary(node.width, phase)
                    first.stores.append((node, self.homes[node]))
                sweep.loads[node] = given.get(node) or self._home(node, time.phase)
            for node, place in sweep.stores:
                if (
                    place.buffer.space not in ("state", "output")
                    and not in_memory(node)
                    and worth_keeping(node)
                ):
                    self.homes[node] = place

    def _defer_early_updates(self) -> None:
        """States are updated in place, so an update must not overwrite what is still to be read."""
        sweeps = self._in_order()
        last = max(time for time, _ in sweeps if time.phase == LOOP)
        for position, (time, sweep) in enumerate(sweeps):
            # (place, width, whether each unit is read just before the same sweep writes it)
            reads = [
                (place, node.width, other is sweep and node.width == sweep.width)
                for _, other in sweeps[position:]
                for node, place in other.loads.items()
            ]
            reads += [
                (product.source, self.recurrence.operand_shapes[product.operand][product.transposed], False)
                for when, products in self.products.items()
                for product in products
                if when > time
            ]
            for index, (node, place) in enumerate(sweep.stores):
                if place.buffer.space == "state" and any(
                    read.buffer is place.buffer
                    and place.start - width < read.start < place.start + node.width
                    and not (in_step and read.start == place.start)
                    for read, width, in_step in reads
                ):
                    waiting = self._temporary(node.width, LOOP)
                    sweep.stores[index] = (node, waiting)
                    final = self._sweep(last._replace(sweep=last.sweep + 1), node.width)
                    final.stores.append((node, place))
                    final.loads[node] = waiting

    def _stages(self, phase: int) -> list[Stage]:
        stages: defaultdict[int, Stage] = defaultdict(Stage)
        for time in sorted({*self.products, *self.sweeps}):
            if time.phase == phase:
                stages[time.stage].products += self.products[time]
                stages[time.stage].sweeps += self.sweeps[time].values()
        return list(stages.values())


def _kept_until(phase: int, place: Place) -> Place:
    if place.buffer.space == "step" and phase != LOOP:
        place.buffer.space = "chunk"
    return place
