"""Writes a sweep, tile by tile. The skeletons say where its values come from and where they go."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence

from cellwright.backends.triton.source import Axis, Writer, all_of, subscript
from cellwright.backends.triton.target import Target
from cellwright.backends.triton.tasks import Block, Indexed, Tiling, reduced
from cellwright.compiler.graph import Node
from cellwright.compiler.plan import Buffer, Place, Plan, Store, Sweep

EXPRESSIONS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "tl.div_rn({}, {})",  # `/` is approximate, which `floor` would magnify
    "neg": "-{}",
    **{op: f"tl.{op}({{}})" for op in ("abs", "floor", "exp", "log", "erf", "sin", "cos")},
    **{op: f"{op}({{}})" for op in ("expm1", "log1p", "tanh", "atan")},
    "sqrt": "tl.sqrt_rn({})",
    "relu": "tl.where({0} < 0, 0.0, {0})",
    "sigmoid": "1 / (1 + tl.exp(-{}))",
    "round": "round_to_even({})",
    "fmod": "fmod({}, {})",
    "pow": "power({}, {})",
    "maximum": "maximum({}, {})",
    "minimum": "-maximum(-{}, -{})",
    "lt": "({} < {}).to(tl.float32)",
    "le": "({} <= {}).to(tl.float32)",
    "eq": "({} == {}).to(tl.float32)",
    "where": "tl.where({} != 0, {}, {})",
}
# The primitive that combines partial results, the value that changes nothing, and the function for an axis.
REDUCTIONS = {"sum": ("add", "0.0", "tl.sum"), "max": ("maximum", 'float("-inf")', "max_along")}
# Both planes of a state start with its initial value. They alternate so that the last step writes plane 1.
OLD_PLANE, NEW_PLANE = "(steps - done + 1) % 2", "(steps - done) % 2"


class SweepWriter(Writer):
    """By default every value passes through memory. In a loop over time, `done` counts the earlier steps."""

    def __init__(self, plan: Plan, target: Target, rows: int) -> None:
        super().__init__(plan, target, rows)
        self.unsynchronised: set[Buffer] = set()  # written since the last barrier

    def read(self, tiling: Tiling, place: Place, axes: Sequence[Axis]) -> str:
        return self.load(place, axes, OLD_PLANE)

    def write(self, tiling: Tiling, store: Store, axes: Sequence[Axis], value: str) -> None:
        """`value` has lost the axes that the store reduces."""
        place, gone = store.place, reduced(store)
        value += subscript(axis not in gone for axis in range(-1, len(axes)))
        if place.buffer.space == "state":
            old = self.load(place, axes, OLD_PLANE)
            value = f"tl.where({self.by_row('active', len(axes))}, {value}, {old})"
        shift, stride = "", place.buffer.width
        for block in (tiling.blocks[axis] for axis in gone if axis in tiling.blocks):
            stride //= block.total  # each block has its own part of the buffer
            shift += f" + {self._block_number(block)} * {self.size(stride)}"
        self.store(place, axes, value, NEW_PLANE, shift)
        self.unsynchronised.add(place.buffer)

    def synchronise(self, needed: Sequence[Place]) -> None:
        """Waits for the program's other threads, if they may have written any of these places."""
        if any(place.buffer in self.unsynchronised and place.buffer.space != "state" for place in needed):
            self.line("tl.debug_barrier()")
            self.unsynchronised.clear()

    def sweep(self, tiling: Tiling, shared: bool = False) -> None:
        """If it is `shared`, the programs of a row take its tiles in turn."""
        sweep, axes = tiling.sweep, self.fixed_axes(tiling)
        reductions = [store for store in sweep.stores if reduced(store)]
        shape = (self.rows, *tiling.tiles)
        if any(store.combine == "max" for store in reductions):
            self.fuses_additions = False  # a value that is computed twice must still equal its maximum
        with self._tiles(tiling, tiling.outer, axes, shared):
            totals = [
                self.let(f"tl.full({shape}, {REDUCTIONS[str(s.combine)][1]}, tl.float32)") for s in reductions
            ]
            with self._tiles(tiling, tiling.inner, axes):
                values = self._evaluate(tiling, axes)
                for store, total in zip(reductions, totals, strict=True):
                    op, neutral, _ = REDUCTIONS[str(store.combine)]
                    exist, part = all_of(axes[axis].exist for axis in reduced(store)), values[store.node]
                    part = self.let(f"tl.where({exist}, {part}, {neutral})") if exist else part
                    combined = EXPRESSIONS[op].format(total, part)
                    self.line(
                        f"{total} = {combined if tiling.inner else f'tl.broadcast_to({part}, {shape})'}"
                    )
                for store in sweep.stores:
                    if store.combine == "add":
                        self._add(sweep, store.place, axes, values[store.node], values)
                    elif not reduced(store):
                        self.write(tiling, store, axes, values[store.node])
            for store, total in zip(reductions, totals, strict=True):
                for axis in reversed(reduced(store)):
                    total = self.let(f"{REDUCTIONS[str(store.combine)][2]}({total}, {1 + axis})")
                self.write(tiling, store, axes, total)

    def fixed_axes(self, tiling: Tiling) -> list[Axis]:
        """As they are outside the sweep's loops."""
        axes, rank = [], len(tiling.tiles)
        for position, (size, tile) in enumerate(zip(tiling.sweep.shape, tiling.tiles, strict=True)):
            block = tiling.blocks.get(position)
            first = f"{self._block_number(block)} * {tile}" if block else ""
            axes.append(self.axis(position, rank, tile, size, first, tile * (block.total if block else 1)))
        return axes

    def _block_number(self, block: Block) -> str:
        return self.once(f"tl.program_id(1) // {self.size(block.stride)} % {self.size(block.total)}")

    @contextlib.contextmanager
    def _tiles(
        self, tiling: Tiling, looped: list[int], axes: list[Axis], shared: bool = False
    ) -> Iterator[None]:
        """One loop over all the tiles of these axes, which it sets in `axes`."""
        if not (looped or shared):
            yield
            return
        start, step = ("tl.program_id(1)", "tl.num_programs(1)") if shared else (0, 1)
        with self.loop(start, self.size(tiling.tile_count(looped)), step) as number:
            for order, position in enumerate(looped):
                count, tile = tiling.tile_count([position]), tiling.tiles[position]
                stride = self.size(tiling.tile_count(looped[order + 1 :]))
                first = f"{number} // {stride} % {self.size(count)} * {tile}"
                axes[position] = self.axis(
                    position, len(axes), tile, tiling.sweep.shape[position], first, count * tile
                )
            yield

    def _evaluate(self, tiling: Tiling, axes: Sequence[Axis]) -> dict[Node, str]:
        sweep, values = tiling.sweep, dict[Node, str]()
        for node in sweep.nodes():
            if node in sweep.loads:
                shift = self._row_of_table(sweep, sweep.loads[node], values)
                place = sweep.loads[node]
                values[node] = (
                    self.load(place, axes, OLD_PLANE, shift) if shift else self.read(tiling, place, axes)
                )
            elif node.op == "constant":
                values[node] = self.let(
                    f'tl.full({(1,) * (1 + len(axes))}, float("{node.attr}"), tl.float32)'
                )
            else:
                values[node] = self.let(EXPRESSIONS[node.op].format(*(values[arg] for arg in node.args)))
        return values

    def _row_of_table(self, sweep: Sweep, place: Place, values: dict[Node, str]) -> str:
        """What a lookup adds to the address of its table."""
        if not isinstance(sweep, Indexed) or sweep.index not in values or place != sweep.table:
            return ""
        width = math.prod(size for size, stride in place.view.axes if stride)
        return f" + row_number({values[sweep.index]}, {self.size(sweep.height)}) * {self.size(width)}"

    def _add(
        self, sweep: Sweep, place: Place, axes: Sequence[Axis], value: str, values: dict[Node, str]
    ) -> None:
        if place.view.is_injective and not isinstance(sweep, Indexed):
            self.store(place, axes, f"{self.load(place, axes)} + {value}")
        else:
            address = self.address(place, axes) + self._row_of_table(sweep, place, values)
            mask = all_of([self.by_row("active", len(axes)), *(axis.exist for axis in axes)])
            everywhere = "".join(f" + 0 * {axis.indices}" for axis in axes)
            self.line(f'tl.atomic_add({address}{everywhere}, {value}, mask={mask}, sem="relaxed")')
        self.unsynchronised.add(place.buffer)


def needs(sweep: Sweep) -> list[Place]:
    """What must have been written before the sweep begins."""
    return [*sweep.reads(), *(store.place for store in sweep.stores if store.combine == "add")]
