"""The planner: decides when each value of a recurrence is computed and where it is kept."""

from __future__ import annotations

import sys
from collections import defaultdict
from typing import NamedTuple

from cellwright.compiler import graph
from cellwright.compiler.differentiate import Recurrence
from cellwright.compiler.graph import REDUCTIONS, Node
from cellwright.compiler.plan import Buffer, Gradient, Lookup, Place, Plan, Product, Stage, Store, Sweep, Task
from cellwright.compiler.primitives import ELEMENTWISE
from cellwright.compiler.views import View, are_disjoint, compose, locate

BEFORE, LOOP, AFTER = range(3)
# Cheaper to do again than to store and load, when their arguments are in memory anyway.
_CHEAP = frozenset({"add", "sub", "mul", "neg"}) | graph.COMPARISONS
_LOOKUPS = frozenset({"gather", "scatter"})
_PINNED = REDUCTIONS | _LOOKUPS | {"product"}  # done once, at a fixed time, with the result in memory
_LAST_TURN, _MIN_LARGE = sys.maxsize, 64
_RECORDS = ("step", "chunk", "saved")  # the spaces whose rows are evenly spaced


class _Time(NamedTuple):
    phase: int
    stage: int = 0  # products on the longest path here, within the phase
    cycle: int = 0  # large sweeps on that path, within the stage
    turn: int = 0  # small sweeps since the last large one

    def next(self) -> _Time:
        is_last = self.turn == _LAST_TURN
        return self._replace(cycle=self.cycle + is_last, turn=0 if is_last else self.turn + 1)


def schedule(recurrence: Recurrence) -> Plan:
    return _Planner(recurrence).plan()


class _Planner:
    def __init__(self, recurrence: Recurrence) -> None:
        self.recurrence, self.nodes = recurrence, graph.ordered(recurrence.roots())
        self.ready: dict[Node, _Time] = {}  # when a sweep can first compute or load it
        self.started: dict[Node, _Time] = {}  # when the task of a reduction, lookup or `assemble` runs
        self.large = max([_MIN_LARGE, *(node.size // 4 for node in self.nodes if node.op in ELEMENTWISE)])
        self._find_earliest_times()
        self.homes: dict[Node, Place] = {}  # of leaves and pinned nodes
        self.copies: dict[Node, Place] = {}  # of the others that must be in memory, and of states
        self.late_copies: dict[Node, Place] = {}
        self.handed_over: dict[Node, Place] = {}  # from the loop to the sweeps after it
        self.temporaries: list[Buffer] = []
        self.tasks: defaultdict[_Time, dict[object, Task]] = defaultdict(dict)
        self.products: defaultdict[_Time, list[Product]] = defaultdict(list)

    def _find_earliest_times(self) -> None:
        carried, hoisted = set(graph.ordered(self.recurrence.updates)), self._worth_hoisting()
        for node in self.nodes:
            when = self._in_memory_at if node.op == "view" or node.op in _LOOKUPS else self.ready.__getitem__
            is_early = not node.recurrent and (node in hoisted or not node.args or node.op == "view")
            time = max([_Time(BEFORE if is_early else LOOP), *map(when, node.args)])
            if node.op == "product":
                phase = AFTER if node.recurrent and node not in carried else time.phase
                time = _Time(phase, time.stage + 1 if phase == time.phase else 1)
            elif node.op in _PINNED or node.op == "assemble":
                self.started[node] = time
                time = time.next()
            elif node.op in ELEMENTWISE:
                time = self._turn_for(node, time)
            self.ready[node] = time

    def _worth_hoisting(self) -> set[Node]:
        """Products gain by taking many rows at once. Work that is far from any would only leave the cache."""
        early = [node for node in self.nodes if node.op == "product" and not node.recurrent]
        following = set(early)
        for node in self.nodes:
            if not following.isdisjoint(node.args):
                following.add(node)
        return set(graph.ordered(node for node in following if not node.recurrent))

    def _turn_for(self, node: Node, time: _Time) -> _Time:
        """Large work waits for all the small work that can run first, and so shares fewer sweeps."""
        return time._replace(turn=_LAST_TURN) if node.size >= self.large else time

    def _in_memory_at(self, node: Node) -> _Time:
        waits = node.op in ELEMENTWISE or node.op in ("view", "constant")
        return self.ready[node].next() if waits else self.ready[node]

    def plan(self) -> Plan:
        recurrence = self.recurrence
        states = [Buffer("state", index, node.size) for index, node in enumerate(recurrence.updates)]
        for node in self.nodes:
            if node.op in graph.LEAVES:
                buffer = states[node.attr] if node.op == "state" else Buffer(node.op, node.attr, node.size)
                self.homes[node] = _whole(buffer, node)
        saves = [(n, _whole(Buffer("saved", i, n.size), n)) for i, n in enumerate(recurrence.saves)]
        for node, place in saves:
            if node.op in _PINNED:
                self.homes[node] = place
            elif node.recurrent:
                self.copies[node] = place
        for node in self.nodes:
            if node.op in _PINNED and node not in self.homes:
                self.homes[node] = self._temporary(node, self.ready[node].phase)
        for node, place in saves:
            if self.homes.get(node) != place:
                self._store(node, place, LOOP)
        for node in self.nodes:
            if node.op in _PINNED:
                self._pin(node)
        for index, node in enumerate(recurrence.outputs):
            self._store(node, _whole(Buffer("output", index, node.size), node), LOOP)
        for node, buffer in zip(recurrence.updates, states, strict=True):
            if self.homes.get(node) != _whole(buffer, node):
                self._store(node, _whole(buffer, node), LOOP)
        gradients = self._gradients()
        self._fill_in_loads()
        self._defer_early_updates()
        before, loop, after = map(self._stages, (BEFORE, LOOP, AFTER))
        return Plan(recurrence, before, loop, after, gradients, self.temporaries)

    def _temporary(self, node: Node, phase: int) -> Place:
        buffer = Buffer("step" if phase == LOOP else "chunk", len(self.temporaries), node.size)
        self.temporaries.append(buffer)
        return _whole(buffer, node)

    def _add(self, time: _Time, store: Store, alone: bool = False) -> None:
        """To the sweep of that time and shape; or `alone` to a new one, which runs after the others."""
        self._provide(store.node, time.phase)
        key = len(self.tasks[time]) if alone else store.node.shape
        sweep = self.tasks[time].setdefault(key, Sweep(store.node.shape))
        assert isinstance(sweep, Sweep)
        sweep.stores.append(store)

    def _provide(self, root: Node, phase: int) -> None:
        """Puts in memory all that a sweep of `phase` must load to compute `root`."""

        def is_left_behind(node: Node) -> bool:
            return phase == AFTER and node.recurrent and self.ready[node].phase == LOOP

        for node in graph.ordered([root], lambda n: n.op not in ELEMENTWISE or is_left_behind(n)):
            if is_left_behind(node):  # the states have moved on when the loop ends
                self.handed_over[node] = self._place(node, phase)
            elif node.op not in ELEMENTWISE and node.op != "constant":
                self._place(node, phase)

    def _store(self, node: Node, place: Place, not_before: int) -> None:
        base, layout = graph.source(node)
        if base is not node and base.op not in ("view", *graph.LEAVES, *_PINNED) and base.size == node.size:
            # A mere rearrangement is done as the value is stored.
            inverse = locate(View.dense(base.shape), layout) if layout.is_injective else None
            if inverse and (composed := compose(inverse, place.view)):
                return self._store(base, Place(place.buffer, composed), not_before)
        if node.op == "assemble" and place.view.is_dense:
            parts = [(part, Place(place.buffer, at.shifted(place.start))) for part, at in graph.parts(node)]
            if graph.is_partition(node):
                for part, at in parts:
                    self._store(part, at, max(not_before, min(self.ready[node].phase, LOOP)))
                return None
            if place.buffer.space != "state":
                time = max(_Time(not_before), self.started[node])
                self._add(time, Store(graph.constant(0, node.shape), place), alone=True)
                for part, at in parts:
                    self._add(time, Store(part, at, "add"), alone=True)
                return None
        time = max(self.ready[node], _Time(not_before))
        is_final = node.op in graph.LEAVES and place.buffer.space in ("saved", "output", "state")
        return self._add(self._turn_for(node, time) if is_final else time, Store(node, place))

    def _copy(self, node: Node, phase: int, not_before: int = BEFORE) -> Place:
        # A copy that is put off may come too late for the sweeps that read views of the node.
        is_late = node not in self.copies and not_before > self.ready[node].phase
        copies = self.late_copies if is_late else self.copies
        if node not in copies:
            copies[node] = self._temporary(node, max(self.ready[node].phase, not_before))
            self._store(node, copies[node], not_before)
        return _kept_until(phase, copies[node])

    def _stored(self, node: Node, phase: int) -> Place:
        """All of the node, dense, where tasks of `phase` can read it."""
        if node not in self.homes or (node.op == "state" and phase != LOOP):
            return self._copy(node, phase)
        return _kept_until(phase, self.homes[node])

    def _place(self, node: Node, phase: int) -> Place:
        """Where tasks of `phase` can read the node, with any strides."""
        base, layout = graph.source(node)
        stored = self._stored(base, phase)
        return Place(stored.buffer, layout.shifted(stored.start))

    def _matrix(self, node: Node, height: int, phase: int) -> Place:
        """The node as `height` dense vectors, in evenly spaced rows. The caller's tensors are not that."""
        (base, layout), shape = graph.source(node), (height, node.size // height)
        vectors = compose(View.dense(shape), layout)
        usable = base.op not in ("input", "parameter") and base is not node
        if vectors and (vectors.strides[1] == 1 or shape[1] == 1) and usable:
            stored = self._stored(base, phase)
            return Place(stored.buffer, vectors.shifted(stored.start))
        if node in self.homes and node.op not in ("input", "parameter"):
            stored = self._stored(node, phase)
        else:
            stored = self._copy(node, phase, min(phase, LOOP))
        return Place(stored.buffer, View.dense(shape, stored.start))

    def _pin(self, node: Node) -> None:
        time, home, arg = self.ready[node], self.homes[node], node.args[0]
        if node.op == "product":
            self.products[time].append(Product(home, self._matrix(arg, node.attr[2], time.phase), *node.attr))
        elif node.op in REDUCTIONS:
            kept = [1 if axis in node.attr else size for axis, size in enumerate(arg.shape)]
            place = Place(home.buffer, View.dense(kept).expand(arg.shape))
            self._add(self.started[node], Store(arg, place, node.op))
        else:
            source, indices = (
                (self._place if graph.source(each)[1].is_dense else self._stored)(each, time.phase)
                for each in node.args
            )
            count = node.args[1].size
            sizes = node.attr, (node.size if node.op == "gather" else arg.size) // count, count
            self.tasks[self.started[node]][node] = Lookup(node.op, home, source, indices, *sizes)

    def _gradients(self) -> list[Gradient]:
        return [
            Gradient(
                operand,
                self._matrix(left, height, AFTER) if left else None,
                self._matrix(right, height, AFTER),
                height,
            )
            for operand, left, right, height in self.recurrence.outers
        ]

    def _in_order(self) -> list[tuple[_Time, Task]]:
        return [(time, task) for time in sorted(self.tasks) for task in self.tasks[time].values()]

    def _fill_in_loads(self) -> None:
        """A value that two sweeps need is stored by the first, unless it is cheap to compute again."""
        computed_by: dict[Node, tuple[int, Sweep]] = {}
        written: dict[Node, Place] = {}

        def is_worth_keeping(node: Node) -> bool:
            return node.op not in _CHEAP or any(a.op in ELEMENTWISE and a not in written for a in node.args)

        for time, sweep in self._in_order():
            if not isinstance(sweep, Sweep):
                continue
            given = self.handed_over if time.phase == AFTER else {}

            def is_loaded(node: Node, given: dict[Node, Place] = given) -> bool:
                if node.op not in ELEMENTWISE or node in given:
                    return node.op != "constant"
                return node in written or (node in computed_by and is_worth_keeping(node))

            nodes = graph.ordered((store.node for store in sweep.stores), is_loaded)
            for node, loaded in [(node, is_loaded(node)) for node in nodes]:
                if not loaded:
                    computed_by.setdefault(node, (time.phase, sweep))
                elif node in given or node.op not in ELEMENTWISE:
                    sweep.loads[node] = given.get(node) or self._place(node, time.phase)
                else:
                    if node not in written:
                        phase, first = computed_by[node]
                        written[node] = self._temporary(node, phase)
                        first.stores.append(Store(node, written[node]))
                    sweep.loads[node] = _kept_until(time.phase, written[node])
            for node, place, combine in sweep.stores:
                is_readable = not combine and place.buffer.space in _RECORDS
                if node.op in ELEMENTWISE and is_readable and is_worth_keeping(node):
                    written.setdefault(node, place)

    def _defer_early_updates(self) -> None:
        """States are updated in place, so an update must not overwrite what is still to be read."""
        tasks = [(time, task) for time, task in self._in_order() if time.phase == LOOP]
        readers: defaultdict[Buffer, list[tuple[int, Place]]] = defaultdict(list)
        for position, (_, task) in enumerate(tasks):
            for place in task.reads():
                readers[place.buffer].append((position, place))
        for position, (time, sweep) in enumerate(tasks):
            for index, (node, place, _) in enumerate(sweep.stores if isinstance(sweep, Sweep) else ()):
                if place.buffer.space != "state":
                    continue
                # A sweep may write the very element that it has just read.
                later = [
                    at for i, at in readers[place.buffer] if i > position or (i == position and at != place)
                ]
                later += [
                    p.source for when, products in self.products.items() if when > time for p in products
                ]
                if any(at.buffer is place.buffer and not are_disjoint(at.view, place.view) for at in later):
                    assert isinstance(sweep, Sweep)
                    waiting = self._temporary(node, LOOP)
                    sweep.stores[index] = Store(node, waiting)
                    self._copy_at_the_end(tasks[-1][0], node, waiting, place)

    def _copy_at_the_end(self, last: _Time, node: Node, source: Place, target: Place) -> None:
        last = max([last, *(when for when in self.products if when.phase == LOOP)]).next()
        final = self.tasks[last].setdefault(node.shape, Sweep(node.shape))
        assert isinstance(final, Sweep)
        final.stores.append(Store(node, target))
        final.loads[node] = source

    def _stages(self, phase: int) -> list[Stage]:
        stages: defaultdict[int, Stage] = defaultdict(Stage)
        for time in sorted({*self.products, *self.tasks}):
            if time.phase == phase:
                stages[time.stage].products += self.products[time]
                stages[time.stage].tasks += self.tasks[time].values()
        return list(stages.values())


def _whole(buffer: Buffer, node: Node) -> Place:
    return Place(buffer, View.dense(node.shape))


def _kept_until(phase: int, place: Place) -> Place:
    if place.buffer.space == "step" and phase != LOOP:
        place.buffer.space = "chunk"
    return place
