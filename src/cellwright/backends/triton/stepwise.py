"""The skeleton for any plan: a few launches for each step, with everything in global memory.

Where it can, a launch computes a tile of a product and applies the gates while it is in registers.
Programs never wait for each other: what crosses between them crosses between launches.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from cellwright.backends.triton import source
from cellwright.backends.triton.source import MIN_DOT, ONE, Source, Units, Writer, power_of_two, reductions_of
from cellwright.backends.triton.target import Target
from cellwright.compiler import graph
from cellwright.compiler.graph import Node
from cellwright.compiler.plan import Buffer, Place, Plan, Product, Sweep

_PRODUCT_UNITS, _PRODUCT_DEPTH, _ROW_UNITS = 16, 64, 1024


class _Task(NamedTuple):
    """A sweep, and the products that it computes in place of loading their results."""

    sweep: Sweep
    products: dict[Buffer, Product]

    def depends_on(self, other: _Task) -> bool:
        places = [*self.sweep.loads.values(), *(product.source for product in self.products.values())]
        written = {place.buffer for _, place in other.sweep.stores if place.buffer.space != "state"}
        return any(place.buffer in written for place in places)


class Steps(NamedTuple):
    """Launches that find their arguments in a table on the device, so that one CUDA graph serves all calls.

    The table's first word counts the steps done; a launch's `offset` is added to it.
    """

    fill: Source
    launches: list[Source]
    advance: Source


def stepwise(plan: Plan, target: Target) -> Steps:
    writers = [_step_launch(plan, target, tasks) for tasks in _launches(_tasks(plan))]
    names = tuple({name: None for writer, _ in writers for name in writer.parameters})
    launches = []
    for writer, programs in writers:
        reads = [_read_table(name, 1 + names.index(name), target) for name in writer.parameters]
        text = source.function(("table", "offset"), reads + writer.lines)
        launches.append(Source(text, ("table", "offset"), writer.rows, programs))
    fills = [
        f"tl.store(table + {word}, tl.cast({name}, tl.int64))" for word, name in enumerate(("0", *names))
    ]
    advance = source.function(("table", "offset"), ["tl.store(table, tl.load(table) + offset)"])
    fill = Source(source.function(("table", *names), fills), ("table", *names), 1, warps=1)
    return Steps(fill, launches, Source(advance, ("table", "offset"), 1, warps=1))


def all_rows(plan: Plan, target: Target, sweeps: Sequence[Sweep]) -> Source:
    """Sweeps outside the loop, on every row of every step."""
    tile = min(_ROW_UNITS, power_of_two(max(sweep.width for sweep in sweeps)))
    writer = _TaskWriter(plan, target, _ROW_UNITS // tile, tile)
    writer.line(f"row = {writer.own_rows()}")
    writer.find_sequences("row % batch", "row // batch < steps")
    writer.line("t = row // batch")
    writer.line("active = t < length")
    writer.write([_Task(sweep, {}) for sweep in sweeps])
    return writer.source()


def _read_table(name: str, word: int, target: Target) -> str:
    value = f"tl.load(table + {word})"
    if not source.is_number(name):
        value += f".to(tl.pointer_type(tl.{source.element_type(name, target)}))"
        if not name.startswith(("input", "vector", "lengths")):  # we allocate the others
            value = f"tl.multiple_of({value}, 16)"
    return f"{name} = {value}"


def _tasks(plan: Plan) -> list[_Task]:
    sweeps = [sweep for stage in plan.loop for sweep in stage.sweeps]
    sources = {product.source.buffer for stage in plan.loop for product in stage.products}
    tasks = []
    for stage in plan.loop:
        own = {id(sweep): _Task(sweep, {}) for sweep in stage.sweeps}
        for product in stage.products:
            result = product.target.buffer
            reads = [(s, node) for s in sweeps for node, place in s.loads.items() if place.buffer is result]
            reader = (
                own.get(id(reads[0][0]))
                if reads and result.space == "step" and result not in sources
                else None
            )
            if (
                reader
                and not reductions_of(reader.sweep)
                and all(s is reader.sweep and n.width > 1 for s, n in reads)
            ):
                reader.products[result] = product
            else:
                value, unstored = graph.leaf("input", -1, result.width), Buffer("step", -1, result.width)
                tasks.append(
                    _Task(
                        Sweep(result.width, [(value, product.target)], {value: Place(unstored)}),
                        {unstored: product},
                    )
                )
        tasks += own.values()
    return tasks


def _needs_whole_rows(tasks: Sequence[_Task]) -> bool:
    return any(
        reductions_of(task.sweep) or any(map(task.depends_on, tasks[:i])) for i, task in enumerate(tasks)
    )


def _launches(tasks: list[_Task]) -> list[list[_Task]]:
    """Products want their columns divided among programs; reductions and chains of sweeps want whole rows."""
    launches: list[list[_Task]] = [[]]
    for task in tasks:
        joined = [*launches[-1], task]
        if any(task.products for task in joined) and _needs_whole_rows(joined):
            launches.append([])
        launches[-1].append(task)
    return launches


def _step_launch(plan: Plan, target: Target, tasks: list[_Task]) -> tuple[Writer, int]:
    widest = max(task.sweep.width for task in tasks)
    if any(task.products for task in tasks):
        rows, tile = MIN_DOT, _PRODUCT_UNITS
    else:
        rows, tile = 1, min(_ROW_UNITS, power_of_two(widest))
    writer = _TaskWriter(plan, target, rows, tile)
    writer.line("done = tl.load(table) + offset")
    with writer.block("if done < steps"):
        writer.find_sequences(writer.own_rows())
        writer.find_step("done")
        writer.write(tasks)
    return writer, 1 if _needs_whole_rows(tasks) else -(-widest // tile)


class _TaskWriter(Writer):
    def __init__(self, plan: Plan, target: Target, rows: int, tile: int) -> None:
        super().__init__(plan, target, rows)
        self.tile = tile

    def write(self, tasks: Sequence[_Task]) -> None:
        for index, task in enumerate(tasks):
            if any(map(task.depends_on, tasks[:index])):
                self.line("tl.debug_barrier()")  # other threads of this program wrote what it reads
            self._task(task)

    def _units(self, first: str, tile: int, width: int) -> Units:
        numbers = self.let(f"{first} + tl.arange(0, {tile})[None, :]")
        return Units(numbers, self.let(f"{numbers} < {width}"))

    def _task(self, task: _Task) -> None:
        sweep, values = task.sweep, dict[Node, str]()
        self.evaluate(sweep, False, values, functools.partial(self._read, task, ONE, {}))
        self.start_reductions(sweep, values)
        if sweep.width > 1:
            start, stride = (f"tl.{count}(1) * {self.tile}" for count in ("program_id", "num_programs"))
            with self.loop(start, sweep.width, stride) as first:
                units = self._units(first, self.tile, sweep.width)
                products = self._multiply(task, units)
                self.evaluate(sweep, True, values, functools.partial(self._read, task, units, products))
                self.reduce(sweep, units, values)
                self._store_all(sweep, True, units, values)
        self._store_all(sweep, False, ONE, values)

    def _read(self, task: _Task, units: Units, products: dict[Place, str], place: Place) -> str:
        if place.buffer not in task.products:
            return self.load(place, units, "done % 2")
        if place in products:
            return products[place]
        first = self._units("0", self.tile, 1)  # a product that is one number a row
        return self.let(f"row_sum(tl.where({first.exist}, {self._multiply(task, first)[place]}, 0.0))")

    def _multiply(self, task: _Task, units: Units) -> dict[Place, str]:
        """A tile of each range of a product that the sweep reads, such as four gates of the same units."""
        totals: dict[Place, str] = {}
        for result, product in task.products.items():
            places = [place for place in task.sweep.loads.values() if place.buffer is result]
            totals |= {
                place: self.let(f"tl.zeros(({self.rows}, {self.tile}), tl.float32)") for place in places
            }
            depth = self.plan.sizes(product)[0]
            block = max(MIN_DOT, min(_PRODUCT_DEPTH, power_of_two(depth)))
            with self.loop(0, depth, block) as first:
                summed = self._units(first, block, depth)
                rows = self.load(product.source, summed, "done % 2")
                for place in places:
                    matrix = self.load_matrix(product, summed, units._replace(start=place.start))
                    self.add_product(totals[place], rows, matrix)
        return totals

    def _store_all(self, sweep: Sweep, wide: bool, units: Units, values: dict[Node, str]) -> None:
        for node, place in sweep.stores:
            if (node.width > 1) == wide:
                value = values[node]
                if place.buffer.space == "state":
                    value = f"tl.where(active, {value}, {self.load(place, units, 'done % 2')})"
                self.store(place, units, value, "(done + 1) % 2")
