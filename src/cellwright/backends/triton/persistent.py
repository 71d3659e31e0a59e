"""The skeletons that run the whole time loop in one launch, with the state in registers.

- Element-wise: with no product or reduction in the loop, programs divide the units as well as the batch.
- Per-sequence: a program has one sequence, or one head or block of channels of it.
- Resident: a program has 16 sequences, and loads the weights once for its tensor cores.

A value that is not read in the tiles in which it was written passes through memory instead. Only the
threads of one program ever wait for each other.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from itertools import pairwise
from typing import NamedTuple

from cellwright.backends.triton import alignment
from cellwright.backends.triton.division import divide
from cellwright.backends.triton.source import MIN_DOT, Axis, Source, all_of, subscript
from cellwright.backends.triton.sweeps import SweepWriter, needs
from cellwright.backends.triton.target import Target
from cellwright.backends.triton.tasks import (
    Indexed,
    Tiling,
    has_reduction,
    in_order,
    power_of_two,
    product_as_sweep,
    reduced,
    stand_in,
    tiled,
)
from cellwright.compiler.plan import Buffer, Place, Plan, Product, Stage, Store, Sweep
from cellwright.compiler.views import View

_MAX_TILE = 4096  # floats of one value; more would spill from the registers
_ELEMENTWISE_TILE, _REDUCING_TILE = 128, 512  # small, so that a small batch still fills the device
_MAX_WEIGHTS = 1 << 14  # that each sequence may read for itself at every step: they stay in the L1 cache
_MAX_WORK = 1 << 17  # elements in one step of one program; past that, launches that use the whole device win
_MAX_PREFETCHED = 2048  # floats of one step's loads


def elementwise(plan: Plan, target: Target) -> Source | None:
    tasks = list(in_order(plan.loop))
    if any(isinstance(task, Product | Indexed) or has_reduction(task) for task in tasks):
        return None
    return _without_products(plan, target, [task for task in tasks if isinstance(task, Sweep)], False)


def per_sequence(plan: Plan, target: Target) -> Source | None:
    tasks = list(in_order(plan.loop))
    operands = {task.operand for task in tasks if isinstance(task, Product)}
    if sum(math.prod(plan.recurrence.operand_shapes[operand]) for operand in operands) > _MAX_WEIGHTS:
        return None
    sweeps = [product_as_sweep(plan, task) if isinstance(task, Product) else task for task in tasks]
    return _without_products(plan, target, sweeps, True)


def _without_products(plan: Plan, target: Target, given: Sequence[Sweep], reduces: bool) -> Source | None:
    sweeps = [s for s in alignment.cut(plan, alignment.with_common_axes(given))[0] if isinstance(s, Sweep)]
    if division := divide(plan, sweeps, _REDUCING_TILE if reduces else _ELEMENTWISE_TILE, _MAX_TILE):
        loop, after, programs = division
        plan.after.insert(0, Stage([], list(after)))
    elif sum(math.prod(sweep.shape) for sweep in sweeps) <= _MAX_WORK:
        loop, programs = [tiling for sweep in sweeps for tiling in tiled(sweep, _MAX_TILE)], 1
    else:
        return None
    largest = max((math.prod(tiling.tiles) for tiling in loop), default=1)
    # A reduction within one warp needs no shared memory.
    warps = max(1, min(8, largest // 256)) if reduces else 4
    writer = _write(plan, target, max(1, 32 * warps // largest), loop, {})
    assert programs == 1 or not writer.in_memory, "programs cannot wait for each other"
    return writer.source(programs, warps)._replace(fills_registers=largest > _REDUCING_TILE)


def resident(plan: Plan, target: Target) -> Source | None:
    tasks = list(in_order(plan.loop))
    if {task.height for task in tasks if isinstance(task, Product)} != {1}:
        return None
    tasks, edges = alignment.cut(plan, alignment.with_common_axes(tasks))
    loop = [task if isinstance(task, Product) else _for_products(task) for task in tasks]
    widths = [math.prod(task.tiles) for task in loop if isinstance(task, Tiling)]
    for place in (
        place for task in tasks if isinstance(task, Product) for place in (task.source, task.target)
    ):
        widths += [piece.view.size for piece in _pieces(place, edges)]
    if MIN_DOT * max(widths) > _MAX_TILE:
        return None
    writer = _write(plan, target, MIN_DOT, loop, edges)
    # The rest of shared memory is for moving values between the layouts of products and sweeps.
    if writer.matrix_floats * target.dtype.itemsize > 0.8 * target.shared_bytes:
        return None
    return writer.source(warps=8 if max(widths) >= 64 else 4)._replace(fills_registers=True)


def _for_products(sweep: Sweep) -> Tiling:
    least = MIN_DOT if len(sweep.shape) == 1 else 1
    return Tiling(sweep, tuple([max(least, power_of_two(size)) for size in sweep.shape]), {})


def _pieces(place: Place, edges: alignment.Edges) -> list[Place]:
    start, stop = place.view.bounds
    inside = sorted(edge for edge in edges[place.buffer] if start <= edge <= stop)
    return [Place(place.buffer, View.dense([high - low], low).squeezed()) for low, high in pairwise(inside)]


def _write(
    plan: Plan, target: Target, rows: int, loop: Sequence[Tiling | Product], edges: alignment.Edges
) -> _LoopWriter:
    """A first draft, with everything in registers, shows which buffers cannot be."""
    draft = _LoopWriter(plan, target, rows, edges, set()).write_loop(loop)
    return _LoopWriter(plan, target, rows, edges, draft.missed).write_loop(loop) if draft.missed else draft


class _Held(NamedTuple):
    """What a value in registers is known by. After the rows, its axes are the sweep's `axes`."""

    key: Hashable
    axes: list[int]

    @staticmethod
    def at(tiling: Tiling, place: Place) -> _Held | None:
        strides = place.view.strides
        axes = sorted((axis for axis, stride in enumerate(strides) if stride), key=lambda a: -strides[a])
        if isinstance(tiling.sweep, Indexed) and place == tiling.sweep.table:
            return None
        form = [(place.view.axes[axis], tiling.tiles[axis], tiling.blocks.get(axis)) for axis in axes]
        return None if set(axes) & set(tiling.looped) else _Held((place.buffer, place.start, *form), axes)


def _permuted(value: str, old: Sequence[int], new: Sequence[int]) -> str:
    return value if old == new else f"tl.permute({value}, {(0, *(1 + old.index(axis) for axis in new))})"


class _LoopWriter(SweepWriter):
    def __init__(
        self, plan: Plan, target: Target, rows: int, edges: alignment.Edges, in_memory: set[Buffer]
    ) -> None:
        super().__init__(plan, target, rows)
        self.edges, self.in_memory = edges, in_memory
        self.missed: set[Buffer] = set()  # those that had to be read from memory
        self.written: set[Buffer] = set()  # anywhere in the loop
        self.held: dict[Hashable, str] = {}
        self.updates: dict[Hashable, str] = {}
        self.matrices: dict[Hashable, str] = {}
        self.matrix_floats = 0

    def write_loop(self, loop: Sequence[Tiling | Product]) -> _LoopWriter:
        tilings = [task for task in loop if isinstance(task, Tiling)]
        stores = [(tiling, store) for tiling in tilings for store in tiling.sweep.stores]
        products = [task for task in loop if isinstance(task, Product)]
        self.written = {store.place.buffer for _, store in stores} | {p.target.buffer for p in products}
        self.missed = {s.place.buffer for t, s in stores if s.combine == "add" or not _Held.at(t, s.place)}
        self.missed &= alignment.passed_on([*products, *(tiling.sweep for tiling in tilings)])
        self.find_sequences(self.own_rows())
        carried = [
            (tiling, place, held)
            for tiling, (_, place, _) in stores
            if place.buffer.space == "state" and place.buffer not in self.in_memory
            if (held := _Held.at(tiling, place))
        ]
        for tiling, place, held in carried:
            self.held[held.key] = self._hold(tiling, held, self.load(place, self.fixed_axes(tiling)))
        self._load_constants(tilings, products)
        with self.loop(0, "steps", stages=self._stages(tilings, products)) as done:
            self.line(f"done = {done}")
            self.find_step("done")
            for task in loop:
                if isinstance(task, Product):
                    self._multiply(task)
                else:
                    self.synchronise([p for p in needs(task.sweep) if not self._in_registers(task, p)])
                    self.missed |= {p.buffer for p in task.sweep.reads() if self._is_missing(task, p)}
                    self.sweep(task)
            self._end_step([held for _, _, held in carried])
        for tiling, place, held in carried:
            value = _permuted(self.held[held.key], held.axes, sorted(held.axes))
            self.store(place, self.fixed_axes(tiling), value, "1")
        return self

    def _stages(self, tilings: Sequence[Tiling], products: Sequence[Product]) -> int:
        """A load may run ahead of the loop only if the loop does not write what it reads."""
        loaded = sum(
            self.rows * math.prod(tiling.tiles[axis] for axis in held.axes)
            for tiling in tilings
            for place in tiling.sweep.reads()
            if (held := _Held.at(tiling, place))
            and held.key not in self.held
            and place.buffer not in self.written
        )
        adds = any(store.combine == "add" for tiling in tilings for store in tiling.sweep.stores)
        return 1 if products or adds or self.in_memory or loaded > _MAX_PREFETCHED else 4

    def _end_step(self, carried: Sequence[_Held]) -> None:
        new = [
            self.let(f"tl.where({self.by_row('active', len(axes))}, {self.updates[key]}, {self.held[key]})")
            for key, axes in carried
        ]
        for held, value in zip(carried, new, strict=True):
            self.line(f"{self.held[held.key]} = {value}")
        if self.in_memory:  # the next step reads this one's states, and overwrites its temporaries
            self.line("tl.debug_barrier()")

    def _load_constants(self, tilings: Sequence[Tiling], products: Sequence[Product]) -> None:
        room = _MAX_TILE
        for tiling in tilings:
            for place in tiling.sweep.reads():
                held = _Held.at(tiling, place)
                if held and place.buffer.space == "parameter" and held.key not in self.held:
                    room -= self.rows * math.prod(tiling.tiles[axis] for axis in held.axes)
                    if room >= 0 and len(held.axes) == len(tiling.tiles):
                        self.held[held.key] = self._hold(
                            tiling, held, self.load(place, self.fixed_axes(tiling))
                        )
        for product in products:
            for source in _pieces(product.source, self.edges):
                for target in _pieces(product.target, self.edges):
                    if (key := self._matrix_key(product, source, target)) not in self.matrices:
                        corner = source.start - product.source.start, target.start
                        self.matrices[key] = self.load_matrix(
                            product, self._flat(source), self._flat(target), corner
                        )
                        self.matrix_floats += _dot_tile(source) * _dot_tile(target)

    def _matrix_key(self, product: Product, source: Place, target: Place) -> Hashable:
        return product.operand, product.transposed, source.view.shifted(-product.source.start), target.view

    def _flat(self, piece: Place) -> Axis:
        return self.axis(0, 1, _dot_tile(piece), piece.view.size)

    def _hold(self, tiling: Tiling, held: _Held, value: str) -> str:
        kept = sorted(held.axes)
        value = f"tl.broadcast_to({value}, {(self.rows, *(tiling.tiles[axis] for axis in kept))})"
        return self.let(_permuted(value, kept, held.axes))

    def _in_registers(self, tiling: Tiling, place: Place) -> _Held | None:
        held = _Held.at(tiling, place)
        return held if held and held.key in self.held else None

    def _is_missing(self, tiling: Tiling, place: Place) -> bool:
        return place.buffer in self.written and not self._in_registers(tiling, place)

    def read(self, tiling: Tiling, place: Place, axes: Sequence[Axis]) -> str:
        if not (held := self._in_registers(tiling, place)):
            return super().read(tiling, place, axes)
        value = _permuted(self.held[held.key], held.axes, sorted(held.axes))
        return self.let(value + subscript([True, *(axis in held.axes for axis in range(len(axes)))]))

    def write(self, tiling: Tiling, store: Store, axes: Sequence[Axis], value: str) -> None:
        buffer, held = store.place.buffer, _Held.at(tiling, store.place)
        if buffer in self.in_memory or buffer.space not in ("state", "step"):
            super().write(tiling, store, axes, value)
        # A value that is made inside one of the sweep's loops does not outlive that loop.
        is_lasting = not tiling.outer and (bool(reduced(store)) or not tiling.inner)
        if held and is_lasting and buffer not in self.in_memory:
            (self.updates if buffer.space == "state" else self.held)[held.key] = self._hold(
                tiling, held, value
            )

    def _multiply(self, product: Product) -> None:
        factors = {}
        for piece in _pieces(product.source, self.edges):
            tiling = _for_products(Sweep(piece.view.shape))
            if self._is_missing(tiling, piece):
                self.missed.add(piece.buffer)
                self.synchronise([piece])
            value = self.read(tiling, piece, self.fixed_axes(tiling)) + ("" if tiling.tiles else "[:, None]")
            mask = all_of([self.by_row("active", 1), self._flat(piece).exist])
            factors[piece] = self.factor(f"tl.where({mask}, {value}, 0.0)")
        for piece in _pieces(product.target, self.edges):
            total = self.let(f"tl.zeros(({self.rows}, {_dot_tile(piece)}), tl.float32)")
            for source, factor in factors.items():
                self.add_product(total, factor, self.matrices[self._matrix_key(product, source, piece)])
            tiling = _for_products(Sweep(piece.view.shape))
            if not tiling.tiles:
                total = self.let(f"tl.sum(tl.where({self._flat(piece).exist}, {total}, 0.0), 1)")
            self.write(tiling, Store(stand_in(0), piece), self.fixed_axes(tiling), total)


def _dot_tile(piece: Place) -> int:
    return max(MIN_DOT, power_of_two(piece.view.size))
