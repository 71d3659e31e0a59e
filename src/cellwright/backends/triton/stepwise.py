"""The skeleton for any plan: a few launches for each step, with everything in global memory.

Where it can, a launch computes a tile of a product and applies the gates while it is in registers. Other
products, such as a convolution's, are PyTorch's. Programs never wait for each other: what crosses between
them crosses between launches.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from cellwright.backends.triton import source
from cellwright.backends.triton.source import MIN_DOT, Axis, Source
from cellwright.backends.triton.sweeps import OLD_PLANE, SweepWriter, needs
from cellwright.backends.triton.target import Target
from cellwright.backends.triton.tasks import (
    Tiling,
    copying,
    has_reduction,
    in_order,
    merged,
    new_buffer,
    power_of_two,
    tiled,
)
from cellwright.compiler.plan import Buffer, Place, Plan, Product, Stage, Sweep
from cellwright.compiler.views import View

_TILE = 1024  # floats of a value in a launch without products
_MAX_UNDIVIDED = 1 << 15  # elements of a sweep that one program takes, if that saves a launch
_MAX_PROGRAMS = 4096  # for one row
_MAX_DEPTH = 2048  # a deeper product needs its sum divided among programs, as cuBLAS does
_MAX_RANGES = 8  # of products, that one sweep sums in registers
_LARGE_MATRIX = 1 << 19  # from here on, reading the weights again for each tile of rows is the main cost
_STAGES = 3


class _Task(NamedTuple):
    """A sweep, and the products that it computes in place of loading their results."""

    sweep: Sweep
    products: dict[Buffer, Product]

    def depends_on(self, other: _Task) -> bool:
        places = [*needs(self.sweep), *(product.source for product in self.products.values())]
        written = {store.place.buffer for store in other.sweep.stores if store.place.buffer.space != "state"}
        return any(place.buffer in written for place in places)


class Steps(NamedTuple):
    """Launches that find their arguments in a table on the device, so that one CUDA graph serves all calls.

    The table's first word counts the steps done; a launch's `offset` is added to it. A product among the
    launches is PyTorch's, from one whole temporary to another.
    """

    fill: Source
    launches: list[Source | Product]
    advance: Source


def stepwise(plan: Plan, target: Target) -> Steps | None:
    tasks = list(in_order(plan.loop))
    fused = [t for t in tasks if isinstance(t, Product) and t.height == 1 and plan.sizes(t)[0] <= _MAX_DEPTH]
    return _steps(plan, target, tasks, fused) if fused else None


def unfused(plan: Plan, target: Target) -> Steps:
    """The plainest way: every product is PyTorch's."""
    return _steps(plan, target, list(in_order(plan.loop)), [])


def all_rows(plan: Plan, target: Target, stages: Sequence[Stage]) -> list[Source | Product]:
    """The work outside the loop, on every row of every step."""
    launches: list[Source | Product] = []
    for tasks in _launches(t if isinstance(t, Product) else _Task(merged(t), {}) for t in in_order(stages)):
        if isinstance(tasks, Product):
            launches.append(tasks)
            continue
        largest = max(math.prod(map(power_of_two, task.sweep.shape)) for task in tasks)
        writer = _TaskWriter(plan, target, max(1, _TILE // largest))
        writer.line(f"row = {writer.own_rows()}")
        writer.find_sequences("row % batch", "row // batch < steps")
        writer.line("t = row // batch")
        writer.line("active = t < length")
        launches.append(writer.source(writer.write_tasks(tasks)))
    return launches


def _steps(plan: Plan, target: Target, tasks: list[Sweep | Product], fused: list[Product]) -> Steps:
    grouped = _launches(_tasks(plan, tasks, fused))
    written = [each if isinstance(each, Product) else _step_launch(plan, target, each) for each in grouped]
    names = tuple(
        {name: None for each in written if not isinstance(each, Product) for name in each[0].parameters}
    )
    launches: list[Source | Product] = []
    for each in written:
        if isinstance(each, Product):
            launches.append(each)
            continue
        writer, programs = each
        writer.lines[:0] = [_read_table(name, 1 + names.index(name), target) for name in writer.parameters]
        writer.parameters = dict.fromkeys(["table", "offset"])
        launches.append(writer.source(programs))
    fills = [
        f"tl.store(table + {word}, tl.cast({name}, tl.int64))" for word, name in enumerate(("0", *names))
    ]
    advance = source.function(("table", "offset"), ["tl.store(table, tl.load(table) + offset)"])
    fill = Source(source.function(("table", *names), fills), ("table", *names), 1, warps=1)
    return Steps(fill, launches, Source(advance, ("table", "offset"), 1, warps=1))


def _read_table(name: str, word: int, target: Target) -> str:
    value = f"tl.load(table + {word})"
    if not source.is_number(name):
        value += f".to(tl.pointer_type(tl.{source.element_type(name, target)}))"
        if not name.startswith(("input", "parameter", "lengths")):  # we allocate the others
            value = f"tl.multiple_of({value}, 16)"
    return f"{name} = {value}"


def _tasks(plan: Plan, given: list[Sweep | Product], fused: list[Product]) -> Iterator[_Task | Product]:
    given = [task if isinstance(task, Product) else merged(task) for task in given]
    own = {id(task): _Task(task, {}) for task in given if isinstance(task, Sweep)}
    sources = {task.source.buffer for task in given if isinstance(task, Product)}
    for task in given:
        if isinstance(task, Sweep):
            yield own[id(task)]
        elif task not in fused:
            yield from _around_library_product(plan, task)
        elif task.target.buffer not in sources and (reader := _only_reader(task.target.buffer, own.values())):
            reader.products[task.target.buffer] = task
        else:
            result, unstored = (
                View.dense([task.target.buffer.width]),
                Buffer("step", -1, task.target.buffer.width),
            )
            yield _Task(copying(Place(unstored, result), Place(task.target.buffer, result)), {unstored: task})


def _only_reader(result: Buffer, tasks: Iterable[_Task]) -> _Task | None:
    """The one flat sweep that reads a product's result, if it can compute that for itself."""
    reads = [(task, place) for task in tasks for place in task.sweep.reads() if place.buffer is result]
    if result.space != "step" or not reads:
        return None
    reader = reads[0][0]
    ranges = len(reads) + sum(place.buffer in reader.products for place in reader.sweep.reads())
    is_flat = all(task is reader and place.view.strides == (1,) for task, place in reads)
    is_plain = type(reader.sweep) is Sweep and not has_reduction(reader.sweep)
    return reader if is_flat and is_plain and ranges <= _MAX_RANGES else None


def _around_library_product(plan: Plan, product: Product) -> Iterator[_Task | Product]:
    """A CUDA graph fixes the addresses of PyTorch's operands, so they must be the same at every step."""

    def fixed(place: Place) -> Place:
        if place.buffer.space == "step" and place.view.is_dense and place.view.size == place.buffer.width:
            return place
        return Place(new_buffer(plan, "step", place.view.size), View.dense(place.view.shape))

    def copy(*pair: Place) -> list[_Task]:
        squeezed = (Place(buffer, view.squeezed()) for buffer, view in pair)
        return [] if pair[0] == pair[1] else [_Task(merged(copying(next(squeezed), next(squeezed))), {})]

    moved = product._replace(source=fixed(product.source), target=fixed(product.target))
    yield from copy(product.source, moved.source)
    yield moved
    yield from copy(moved.target, product.target)


def _is_a_chain(tasks: Sequence[_Task]) -> bool:
    return any(any(map(task.depends_on, tasks[:index])) for index, task in enumerate(tasks))


def _launches(tasks: Iterable[_Task | Product]) -> list[list[_Task] | Product]:
    """Products and large sweeps want to be divided among programs; a chain of sweeps needs whole rows."""
    launches: list[list[_Task] | Product] = []
    for task in list(tasks):  # all of them first: a sweep is given its products before it is reached
        if isinstance(task, _Task) and launches and isinstance(last := launches[-1], list):
            joined = [*last, task]
            is_divided = any(t.products or math.prod(t.sweep.shape) > _MAX_UNDIVIDED for t in joined)
            is_mixed = any(t.products for t in joined) and any(has_reduction(t.sweep) for t in joined)
            if not is_mixed and not (is_divided and _is_a_chain(joined)):
                last.append(task)
                continue
        launches.append([task] if isinstance(task, _Task) else task)
    return launches


def _step_launch(plan: Plan, target: Target, tasks: list[_Task]) -> tuple[_TaskWriter, int]:
    matrices = [math.prod(plan.sizes(product)) for task in tasks for product in task.products.values()]
    writer = _TaskWriter(
        plan, target, 1 if not matrices else MIN_DOT * (1 + (max(matrices) >= _LARGE_MATRIX))
    )
    writer.line("done = tl.load(table) + offset")
    with writer.block("if done < steps"):
        writer.find_sequences(writer.own_rows())
        writer.find_step("done")
        return writer, writer.write_tasks(tasks)


class _TaskWriter(SweepWriter):
    task: _Task
    sums: dict[Place, str]

    def write_tasks(self, tasks: Sequence[_Task]) -> int:
        """Returns the number of programs that each row needs."""
        work = [(task, tiling) for task in tasks for tiling in self._tilings(task)]
        programs = 1 if _is_a_chain(tasks) else max(tiling.tile_count(tiling.outer) for _, tiling in work)
        for self.task, tiling in work:
            self.sums = {}
            self.synchronise(needs(tiling.sweep))
            self.sweep(tiling, shared=programs > 1)
        return min(programs, _MAX_PROGRAMS)

    def _tilings(self, task: _Task) -> list[Tiling]:
        if not task.products:
            return tiled(task.sweep, max(1, _TILE // self.rows))
        # A product's ranges share its rows, so one range alone needs a wider tile for the same reuse.
        ranges = sum(place.buffer in task.products for place in task.sweep.reads())
        return [Tiling(task.sweep, (MIN_DOT if ranges > 2 else self.rows,), {})]

    def read(self, tiling: Tiling, place: Place, axes: Sequence[Axis]) -> str:
        if place.buffer not in self.task.products:
            return super().read(tiling, place, axes)
        if place not in self.sums:
            self._multiply(tiling, place.buffer, axes[0])
        return self.sums[place]

    def _multiply(self, tiling: Tiling, result: Buffer, units: Axis) -> None:
        """A tile of each range of a product that the sweep reads, such as four gates of the same units."""
        product, (tile,) = self.task.products[result], tiling.tiles
        ranges = list(dict.fromkeys(place for place in tiling.sweep.reads() if place.buffer is result))
        self.sums |= {place: self.let(f"tl.zeros(({self.rows}, {tile}), tl.float32)") for place in ranges}
        depth = self.plan.sizes(product)[0]
        # The blocks in flight take at most half the shared memory.
        room = self.target.shared_bytes // 2 // (4 * _STAGES * (self.rows + tile * len(ranges)))
        block = max(MIN_DOT, min(64, power_of_two(depth), power_of_two(room + 1) // 2))
        with self.loop(0, self.size(depth), block, _STAGES) as first:
            summed = self.axis(0, 1, block, depth, first, depth + -depth % block)
            vector = Place(product.source.buffer, View.dense([depth], product.source.start))
            factor = self.factor(self.load(vector, [summed], OLD_PLANE))
            for place in ranges:
                self.add_product(
                    self.sums[place], factor, self.load_matrix(product, summed, units, (0, place.start))
                )
