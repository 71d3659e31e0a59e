"""A plan's tasks in the one form that the writers know: sweeps, and how each is divided into tiles."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from cellwright.compiler import graph
from cellwright.compiler.graph import REDUCTIONS, Node
from cellwright.compiler.plan import Buffer, Lookup, Place, Plan, Product, Stage, Store, Sweep, Task
from cellwright.compiler.views import Shape, View, squeezed


@dataclass
class Indexed(Sweep):
    """A lookup. Its `table` is the first of `height` rows, and the value `index` says which row is meant."""

    table: Place | None = None
    index: Node | None = None
    height: int = 1

    def nodes(self) -> list[Node]:
        return list(self.loads)


class Block(NamedTuple):
    """Which part of an axis a program has: `program_id(1) // stride % total`."""

    stride: int
    total: int


class Tiling(NamedTuple):
    """An axis that is longer than its tile is divided among programs if it has a block, and else looped."""

    sweep: Sweep
    tiles: Shape
    blocks: dict[int, Block]

    @property
    def looped(self) -> list[int]:
        pairs = enumerate(zip(self.sweep.shape, self.tiles, strict=True))
        return [axis for axis, (size, tile) in pairs if size > tile and axis not in self.blocks]

    @property
    def inner(self) -> list[int]:
        """The looped axes that a reduction runs over."""
        return [axis for axis in self.looped if any(axis in reduced(store) for store in self.sweep.stores)]

    @property
    def outer(self) -> list[int]:
        return [axis for axis in self.looped if axis not in self.inner]

    def tile_count(self, axes: Sequence[int]) -> int:
        return math.prod(-(-self.sweep.shape[axis] // self.tiles[axis]) for axis in axes)


def power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()


def reduced(store: Store) -> list[int]:
    strides = store.place.view.strides
    return [axis for axis, stride in enumerate(strides) if not stride and store.combine in REDUCTIONS]


def has_reduction(sweep: Sweep) -> bool:
    return any(store.combine in REDUCTIONS for store in sweep.stores)


def places(sweep: Sweep) -> list[Place]:
    return [*sweep.reads(), *(store.place for store in sweep.stores)]


def stand_in(number: int) -> Node:
    """A value to load, in a sweep that the planner did not make."""
    return graph.leaf("input", -1 - number, ())


def new_buffer(plan: Plan, space: str, width: int) -> Buffer:
    plan.temporaries.append(Buffer(space, len(plan.temporaries), width))
    return plan.temporaries[-1]


def copying(source: Place, target: Place, combine: str | None = None) -> Sweep:
    return Sweep(source.view.shape, [Store(stand_in(0), target, combine)], {stand_in(0): source})


def with_views(sweep: Sweep, change: Callable[[View], View]) -> Sweep:
    """The same work over other axes, or over a part of them."""

    def moved(place: Place) -> Place:
        return Place(place.buffer, change(place.view))

    stores = [store._replace(place=moved(store.place)) for store in sweep.stores]
    loads = {node: moved(place) for node, place in sweep.loads.items()}
    new = replace(sweep, shape=stores[0].place.view.shape, stores=stores, loads=loads)
    if isinstance(new, Indexed) and new.table:
        new.table = moved(new.table)
    return new


def in_order(stages: Sequence[Stage]) -> Iterator[Sweep | Product]:
    for stage in stages:
        yield from stage.products
        yield from (sweep for task in stage.tasks for sweep in _as_sweeps(task))


def _as_sweeps(task: Task) -> list[Sweep]:
    if not isinstance(task, Lookup):
        return [task]
    shape, value, index = (task.pieces, task.width), stand_in(0), stand_in(1)

    def seen(place: Place, *strides: int) -> Place:
        return Place(place.buffer, View(shape, strides, place.start).squeezed())

    is_gather = task.op == "gather"
    source = seen(task.source, 0 if is_gather else task.width, 1)
    target = seen(task.target, task.width if is_gather else 0, 1)
    store = Store(value, target, None if is_gather else "add")
    loads = {index: seen(task.indices, 1, 0), value: source}
    lookup = Indexed(squeezed(shape), [store], loads, source if is_gather else target, index, task.height)
    table = Place(target.buffer, View.dense(squeezed([task.height * task.width]), target.start))
    return [lookup] if is_gather else [Sweep(table.view.shape, [Store(graph.constant(0), table)]), lookup]


def product_as_sweep(plan: Plan, product: Product) -> Sweep:
    """For one sequence at a time, which is too few rows for a tensor core."""
    (depth, width), source = plan.sizes(product), product.source
    shape, matrix = (product.height, width, depth), Buffer("parameter", product.operand, depth * width)
    views = (
        View(shape, (source.view.strides[0], 0, 1), source.start),
        View(shape, (0, depth, 1) if product.transposed else (0, 1, width)),
    )
    loads = {stand_in(0): Place(source.buffer, views[0]), stand_in(1): Place(matrix, views[1])}
    target = Place(product.target.buffer, View(shape, (width, 1, 0)))
    store = Store(stand_in(0) * stand_in(1), target, "sum" if depth > 1 else None)
    return with_views(Sweep(shape, [store], loads), View.squeezed)


def merged(sweep: Sweep) -> Sweep:
    """With as few axes as can be, since each is padded to a power of two."""
    for axis in reversed(range(1, len(sweep.shape))):
        size = sweep.shape[axis]
        if all(p.view.strides[axis - 1] == size * p.view.strides[axis] for p in places(sweep)):

            def joined(view: View, axis: int = axis, size: int = size) -> View:
                both = view.shape[axis - 1] * size, view.strides[axis]
                return View.of([*view.axes[: axis - 1], both, *view.axes[axis + 1 :]], view.offset)

            sweep = sweep if isinstance(sweep, Indexed) else with_views(sweep, joined)
    return sweep


def tiled(sweep: Sweep, floats: int) -> list[Tiling]:
    """In tiles of at most so many floats.

    A reduction's loops must be the innermost, so stores that disagree on those get a sweep each. That is
    safe since no sweep overwrites what it reads: a new state is written beside the old one.
    """
    tiles, views = list(map(power_of_two, sweep.shape)), [place.view for place in places(sweep)]

    def worth(axis: int) -> float:
        """Keeping an axis whole is worth more the more accesses run along it in memory."""
        return (1 + 4 * sum(abs(view.strides[axis]) == 1 for view in views)) / tiles[axis]

    while math.prod(tiles) > floats:
        tiles[min((axis for axis, tile in enumerate(tiles) if tile > 1), key=worth)] //= 2
    whole = Tiling(sweep, tuple(tiles), {})
    groups: defaultdict[tuple[int, ...], list[Store]] = defaultdict(list)
    for store in sorted(sweep.stores, key=lambda store: not reduced(store)):
        loops = tuple([axis for axis in reduced(store) if axis in whole.looped])
        groups[loops if reduced(store) else next(iter(groups), ())].append(store)
    if len(groups) == 1:
        return [whole]
    parts = [replace(sweep, stores=stores) for stores in groups.values()]
    for part in parts:
        part.loads = {node: sweep.loads[node] for node in part.nodes() if node in sweep.loads}
    return [whole._replace(sweep=part) for part in parts]
