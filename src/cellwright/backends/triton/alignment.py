"""Reshapes and cuts a loop's sweeps, so that a value is read in the same tiles as it was written.

Triton cannot slice a value in registers. Whatever does not line up has to pass through memory.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence

from cellwright.backends.triton.tasks import Indexed, new_buffer, places, stand_in, with_views
from cellwright.compiler import graph
from cellwright.compiler.plan import Buffer, Place, Plan, Product, Store, Sweep
from cellwright.compiler.views import View

_MAX_PIECES = 32  # of one buffer

Tasks = Sequence[Sweep | Product]
Edges = dict[Buffer, set[int]]


def passed_on(tasks: Tasks) -> set[Buffer]:
    """The buffers that carry values from one task to another, or from one step to the next."""
    sweeps = [task for task in tasks if isinstance(task, Sweep)]
    read = {place.buffer for sweep in sweeps for place in sweep.reads()}
    stored = {store.place.buffer for sweep in sweeps for store in sweep.stores}
    multiplied = {place.buffer for task in tasks if isinstance(task, Product) for place in task[:2]}
    return multiplied | {buffer for buffer in stored if buffer in read or buffer.space == "state"}


def with_common_axes(tasks: Tasks) -> list[Sweep | Product]:
    """A sweep over (heads * width,) of what another sees as (heads, width) gets those two axes."""
    tasks, passed = list(tasks), passed_on(tasks)
    while split := _axis_to_split(tasks, passed):
        position, axis, inner = split
        sweep = tasks[position]
        assert isinstance(sweep, Sweep)
        tasks[position] = with_views(sweep, functools.partial(_split, axis, inner))
    return tasks


def _split(axis: int, inner: int, view: View) -> View:
    size, stride = view.axes[axis]
    pair = (size // inner, stride * inner), (inner, stride)
    return View.of([*view.axes[:axis], *pair, *view.axes[axis + 1 :]], view.offset)


def _axis_to_split(tasks: Tasks, passed: set[Buffer]) -> tuple[int, int, int] | None:
    accesses = defaultdict(list)
    for position, task in enumerate(tasks):
        for buffer, view in places(task) if type(task) is Sweep else ():
            if buffer in passed:
                accesses[buffer, view.bounds].append((position, view))
    for group in accesses.values():
        strides = sorted({stride for _, view in group for stride in view.strides})
        for (position, view), other in itertools.product(group, strides):
            for axis, (size, stride) in enumerate(view.axes):
                if 0 < stride < other < size * stride and other % stride == size * stride % other == 0:
                    return position, axis, other // stride
    return None


def cut(plan: Plan, tasks: Tasks) -> tuple[list[Sweep | Product], Edges]:
    """The tasks with each flat sweep in pieces, such as one for each gate, and where buffers are cut."""
    edges, of_sweeps = _find_edges(plan, tasks)
    pieces: list[Sweep | Product] = []
    for position, task in enumerate(tasks):
        own = of_sweeps.get(position, set())
        pieces += _pieces(plan, task, own) if isinstance(task, Sweep) and len(own) > 2 else [task]
    return pieces, edges


def _find_edges(plan: Plan, tasks: Tasks) -> tuple[Edges, dict[int, set[int]]]:
    edges = {buffer: {0, buffer.width} for buffer in passed_on(tasks)}
    of_sweeps, links = {}, []
    for position, task in enumerate(tasks):
        if isinstance(task, Product):
            edges[task.source.buffer] |= set(task.source.view.bounds)
        elif len(task.shape) < 2 and not isinstance(task, Indexed):
            of_sweeps[position] = {0, *task.shape}
            for buffer, view in places(task):
                if buffer in edges and view.strides in ((), (0,), (1,)):
                    edges[buffer] |= set(view.bounds)
                    links += [(of_sweeps[position], edges[buffer], *view.bounds)] * (view.strides == (1,))
    first, count = {buffer: set(found) for buffer, found in edges.items()}, 0
    while count < (count := sum(map(len, (*edges.values(), *of_sweeps.values())))):
        if max(map(len, edges.values()), default=0) > _MAX_PIECES:
            return first, {}
        for of_sweep, of_buffer, start, stop in links:
            of_sweep |= {edge - start for edge in of_buffer if start < edge < stop}
            of_buffer |= {edge + start for edge in of_sweep}
    return edges, of_sweeps


def _pieces(plan: Plan, sweep: Sweep, edges: set[int]) -> list[Sweep]:
    """A reduction gets a partial result from each piece, and a last sweep that combines those."""
    pieces = [
        with_views(sweep, functools.partial(_narrowed, low, high))
        for low, high in itertools.pairwise(sorted(edges))
    ]
    last = Sweep(())
    for number, (_, place, combine) in enumerate(sweep.stores):
        if combine not in graph.REDUCTIONS:
            continue
        parts = []
        for piece in pieces:
            partial, store = new_buffer(plan, "step", 1), piece.stores[number]
            piece.stores[number] = store._replace(place=Place(partial, store.place.view._replace(offset=0)))
            parts.append(stand_in(len(last.loads)))
            last.loads[parts[-1]] = Place(partial, View((), ()))
        total = functools.reduce(
            functools.partial(graph.apply, "add" if combine == "sum" else "maximum"), parts
        )
        last.stores.append(Store(total, Place(place.buffer, View((), (), place.start))))
    return [*pieces, last] if last.stores else pieces


def _narrowed(low: int, high: int, view: View) -> View:
    return view.narrow(0, low, high - low).squeezed()
