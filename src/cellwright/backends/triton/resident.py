"""The two skeletons that run the whole time loop in one launch, with the state in registers.

- Element-wise: with no product or reduction in the loop, programs divide the units as well as the batch.
- Resident: a program has whole rows, and loads the weights once.

Triton cannot slice a value in registers, so each buffer is held as pieces that are only ever used whole.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from itertools import pairwise

from cellwright.backends.triton.source import (
    MIN_DOT,
    ONE,
    Source,
    Units,
    Writer,
    power_of_two,
    reductions_of,
)
from cellwright.backends.triton.target import Target
from cellwright.compiler.graph import Node
from cellwright.compiler.plan import Buffer, Place, Plan, Product, Sweep

_MAX_PIECES = 32  # of one buffer
_ELEMENTWISE_UNITS = 128
_MAX_TILE_FLOATS = 4096  # of one value; more would spill from the registers

Cuts = dict[Buffer | int, set[int]]  # of a buffer, or of a sweep by its id


def elementwise(plan: Plan, target: Target) -> Source | None:
    sweeps = [sweep for stage in plan.loop for sweep in stage.sweeps]
    if (
        any(stage.products for stage in plan.loop)
        or any(map(reductions_of, sweeps))
        or not (cuts := _cut(plan))
    ):
        return None
    widest = _widest(cuts)
    tile = min(_ELEMENTWISE_UNITS, power_of_two(widest))
    writer = _LoopWriter(plan, target, _ELEMENTWISE_UNITS // tile, cuts, tile)
    return writer.write().source(programs=-(-widest // tile))


def resident(plan: Plan, target: Target) -> Source | None:
    products = [product for stage in plan.loop for product in stage.products]
    rows = MIN_DOT if products else 1
    if not (cuts := _cut(plan)) or rows * power_of_two(_widest(cuts)) > _MAX_TILE_FLOATS:
        return None
    writer = _LoopWriter(plan, target, rows, cuts, None).write()
    # The rest of shared memory is for moving values between the layouts of products and sweeps.
    if writer.matrix_floats * target.dtype.itemsize > 0.8 * target.shared_bytes:
        return None
    return writer.source(warps=8 if rows * _widest(cuts) >= 1024 else 4)._replace(
        fills_registers=bool(products)
    )


def _widest(cuts: Cuts) -> int:
    return max(high - low for edges in cuts.values() for low, high in pairwise(sorted(edges)))


def _cut(plan: Plan) -> Cuts | None:
    """Where to cut sweeps and the buffers held in registers so that all their pieces line up."""
    sweeps = [sweep for stage in plan.loop for sweep in stage.sweeps]
    products = [product for stage in plan.loop for product in stage.products]
    stored = {place.buffer for sweep in sweeps for _, place in sweep.stores}
    read = {place.buffer for sweep in sweeps for place in sweep.loads.values()}
    held = {buffer for buffer in stored if buffer in read or buffer.space == "state"}
    held |= {place.buffer for product in products for place in product[:2]}
    cuts: Cuts = defaultdict(set, {buffer: {0, buffer.width} for buffer in held})
    for product in products:
        cuts[product.source.buffer] |= {product.source.start, product.source.start + plan.sizes(product)[0]}
    links = []
    for sweep in sweeps:
        cuts[id(sweep)] = {0, sweep.width}
        for node, (buffer, start) in (*sweep.loads.items(), *sweep.stores):
            if buffer in held:
                cuts[buffer] |= {start, start + node.width}
                links += [(cuts[id(sweep)], cuts[buffer], start, sweep.width)] * (node.width > 1)
    count = 0
    while count < (count := sum(map(len, cuts.values()))):
        if max(map(len, cuts.values())) > _MAX_PIECES:
            return None
        for of_sweep, of_buffer, start, width in links:
            of_sweep |= {edge - start for edge in of_buffer if start < edge < start + width}
            of_buffer |= {edge + start for edge in of_sweep}
    return dict(cuts)


class _LoopWriter(Writer):
    def __init__(self, plan: Plan, target: Target, rows: int, cuts: Cuts, shared_tile: int | None) -> None:
        super().__init__(plan, target, rows)
        self.cuts, self.shared_tile = cuts, shared_tile
        self.held: dict[Place, str] = {}
        self.updates: dict[Place, str] = {}
        self.matrices: dict[tuple, str] = {}
        self.matrix_floats = 0

    def _pieces(
        self, key: Buffer | int, start: int = 0, width: float = float("inf")
    ) -> list[tuple[int, int]]:
        """Starts, counted from `start`, and widths."""
        edges = sorted(edge - start for edge in self.cuts[key] if start <= edge <= start + width)
        return [(low, high - low) for low, high in pairwise(edges)]

    def _tile(self, width: int) -> int:
        return self.shared_tile or max(power_of_two(width), self.rows)

    def _units(self, start: int, width: int, *, for_dot: bool = False) -> Units:
        if width == 1 and not for_dot:
            return ONE._replace(start=start)
        first = f"tl.program_id(1) * {self.shared_tile} + " if self.shared_tile else ""
        numbers = f"({first}tl.arange(0, {self._tile(width)})[None, :])"
        return Units(numbers, f"({numbers} < {width})", start)

    def write(self) -> _LoopWriter:
        self.find_sequences(self.own_rows())
        states = sorted(
            (b for b in self.cuts if isinstance(b, Buffer) and b.space == "state"), key=lambda b: b.index
        )
        pieces = [(Place(b), self._units(start, width)) for b in states for start, width in self._pieces(b)]
        for state, units in pieces:
            self.held[state._replace(start=units.start)] = self.load(state, units)
        carried = dict(self.held)
        for product in (product for stage in self.plan.loop for product in stage.products):
            self._load_weights(product)
        with self.loop(0, "steps", stages=4 if self.shared_tile else 1) as done:
            self.find_step(done)
            for stage in self.plan.loop:
                for product in stage.products:
                    self._multiply(product)
                for sweep in stage.sweeps:
                    self._sweep(sweep)
            new = [
                self.let(f"tl.where(active, {self.updates[place]}, {old})") for place, old in carried.items()
            ]
            for old, value in zip(carried.values(), new, strict=True):
                self.line(f"{old} = {value}")
        for (state, units), value in zip(pieces, carried.values(), strict=True):
            self.store(state, units, value, plane="1")
        return self

    def _factors(self, product: Product) -> list[tuple[int, int]]:
        return self._pieces(*product.source, self.plan.sizes(product)[0])

    def _load_weights(self, product: Product) -> None:
        for summed in self._factors(product):
            for result in self._pieces(product.target.buffer):
                if (key := (*product[2:], summed, result)) not in self.matrices:
                    units = (self._units(*piece, for_dot=True) for piece in (summed, result))
                    self.matrices[key] = self.load_matrix(product, *units)
                    self.matrix_floats += self._tile(summed[1]) * self._tile(result[1])

    def _multiply(self, product: Product) -> None:
        factors = {}
        for piece in self._factors(product):
            value = self._read(self._units(*piece), product.source)
            factors[piece] = self.let(
                f"tl.where({self._units(*piece, for_dot=True).and_('active')}, {value}, 0.0)"
            )
        for result in self._pieces(product.target.buffer):
            total = self.let(f"tl.zeros(({self.rows}, {self._tile(result[1])}), tl.float32)")
            for summed, rows in factors.items():
                self.add_product(total, rows, self.matrices[*product[2:], summed, result])
            if result[1] == 1:
                total = self.let(
                    f"row_sum(tl.where({self._units(*result, for_dot=True).exist}, {total}, 0.0))"
                )
            self._write(product.target, self._units(*result), total)

    def _read(self, units: Units, place: Place) -> str:
        return self.held.get(Place(place.buffer, place.start + units.start)) or self.load(place, units)

    def _write(self, place: Place, units: Units, value: str) -> None:
        space = place.buffer.space
        (self.updates if space == "state" else self.held)[Place(place.buffer, place.start + units.start)] = (
            value
        )
        if space not in ("state", "step"):
            self.store(place, units, value)

    def _sweep(self, sweep: Sweep) -> None:
        values: dict[Node, str] = {}
        self.evaluate(sweep, False, values, functools.partial(self._read, ONE))
        self.start_reductions(sweep, values)
        for piece in self._pieces(id(sweep)) if sweep.width > 1 else ():
            units = self._units(*piece)
            self.evaluate(sweep, True, values, functools.partial(self._read, units))
            self.reduce(sweep, units, values)
            for node, place in sweep.stores:
                if node.width > 1:
                    self._write(place, units, values[node])
        for node, place in sweep.stores:
            if node.width == 1:
                self._write(place, ONE, values[node])
