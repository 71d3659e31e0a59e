"""A plan as loops and addresses: all that the emitters read, in plain tuples.

Every decision is made here, and every number that follows from the step's sizes is a `Size`. Plans that
differ only in those can share one kernel, which reads them from a table.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from cellwright.backends.cpu import narrow, sharing
from cellwright.backends.cpu.layout import Layout
from cellwright.backends.cpu.products import padded
from cellwright.compiler import plan as plans
from cellwright.compiler.views import View

MAX_TRANSPOSED = 256  # floats in a row of a transposed tile
_MAX_UNROLLED = 1500  # instructions of a narrow step


class Size(int):
    """An emitter may compute with it, but not branch on it."""


class TableEntry(NamedTuple):
    """Stands for a `Size` that the kernel reads when it runs."""

    position: int


# A number or a `Size`; in a resizable program a `TableEntry`, and while that is emitted, a kernel's `Int`.
Count: TypeAlias = Any


class Address(NamedTuple):
    """In a row of one of the kernel's records, or of one of the caller's tensors."""

    space: str
    tensor: int
    offset: Count


class Access(NamedTuple):
    address: Address
    strides: tuple[Count, ...]  # for each loop; a plain 0 or 1 where the emitter may rely on that


class Operation(NamedTuple):
    op: str  # a primitive, `constant` or `load`
    args: tuple[int, ...]  # earlier operations
    attr: Any = None  # the constant's text, or the load's `Access`


class Write(NamedTuple):
    value: int
    access: Access
    combine: Any  # as in the plan's `Store`


class Nest(NamedTuple):
    """Loops, outermost first. The last one is vectorised."""

    extents: tuple[Count, ...]
    operations: tuple[Operation, ...]
    writes: tuple[Write, ...]
    is_shared: bool = False  # whether threads may each take a part of the first loop


class Lookup(NamedTuple):
    op: str
    target: Address
    source: Address
    indices: Address
    height: Count
    width: Count
    pieces: Count


class Vectors(NamedTuple):
    """The vectors that a product reads or writes: in each row, some that lie `stride` apart."""

    address: Address
    stride: Count


class Multiply(NamedTuple):
    target: Vectors
    source: Vectors
    operand: int
    transposed: bool
    packed_at: Count  # None if the matrix is packed block by block, as it is used
    height: Count  # None for one vector in each row
    room: Count  # floats of a target's vector that may be written
    width: Count
    depth: Count


class Accumulate(NamedTuple):
    """Adds to gradient number `gradient`, which has `rows` by `columns` floats."""

    gradient: int
    left: Vectors | None
    right: Vectors
    height: Count
    rows: Count
    columns: Count


class Stage(NamedTuple):
    products: tuple[Multiply, ...]
    tasks: tuple[Nest | Lookup, ...]


class Phase(NamedTuple):
    stages: tuple[Stage, ...]
    weight_words: Count


class Packing(NamedTuple):
    operand: int
    transposed: bool
    offset: Count
    depth: Count
    width: Count


class Span(NamedTuple):
    offset: Count
    floats: Count


class Accumulator(NamedTuple):
    """A state that sums gradient number `gradient`."""

    gradient: int
    offset: Count
    floats: Count


class Staged(NamedTuple):
    """What a narrow kernel copies between a tensor, or `saved`, and a chunk's rows."""

    space: str
    tensor: int
    offset: int
    width: int


class Strides(NamedTuple):
    """From one row to the next, in each of the kernel's records."""

    state: Count
    step: Count
    chunk: Count
    saved: Count


class Narrow(NamedTuple):
    staged: tuple[Staged, ...]
    saved_widths: tuple[int, ...]
    writes_saved: bool
    operand_count: int
    is_unrolled: bool


class Program(NamedTuple):
    before: Phase
    loop: Phase
    after: Phase
    replay: Phase
    accumulations: tuple[Accumulate, ...]
    packings: tuple[Packing, ...]
    states: tuple[Span, ...]
    output_widths: tuple[Count, ...]
    partials: tuple[Span, ...]  # a group's sum of each gradient
    partial_stride: Count
    strides: Strides
    first_tensor: tuple[tuple[str, int], ...]
    keeps_denormals: bool
    checkpoints: tuple[Span, ...]  # among the states
    accumulators: tuple[Accumulator, ...]
    narrow: Narrow | None


def mapped(tree: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    """The same tuples, with each value of this kind replaced."""
    if type(tree) is kind:
        return replace(tree)
    if not isinstance(tree, tuple):
        return tree
    return tuple.__new__(type(tree), [mapped(item, kind, replace) for item in tree])


def without_sizes(program: Program) -> tuple[Program, list[int]]:
    """The program with a `TableEntry` for each `Size`, and the table."""
    table: list[int] = []

    def entry(size: Size) -> TableEntry:
        table.append(size)
        return TableEntry(len(table) - 1)

    return mapped(program, Size, entry), table


def lower(layout: Layout) -> Program:
    plan, precision, states = layout.plan, layout.precision, layout.records["state"]
    packings = []
    for (operand, transposed), offset in layout.packings.items():
        depth, width = layout.shapes[operand][:: -1 if transposed else 1]
        depth = precision.words(depth) + precision.trailer if precision.trailer else depth
        packings.append(Packing(operand, transposed, Size(offset), Size(depth), Size(width)))
    return Program(
        _phase(layout, plan.before),
        _phase(layout, plan.loop),
        _phase(layout, plan.after),
        _phase(layout, plan.replay),
        tuple(_accumulation(layout, gradient) for gradient in plan.gradients),
        tuple(packings),
        tuple(Span(Size(states.offsets[i]), Size(width)) for i, width in enumerate(layout.state_widths)),
        tuple(Size(output.size) for output in plan.recurrence.outputs),
        tuple(Span(Size(layout.partials.offsets[i]), Size(layout.elements(i))) for i in layout.gradients),
        Size(layout.partials.stride),
        Strides(*(Size(layout.records[space].stride) for space in Strides._fields)),
        tuple(layout.first_tensor.items()),
        plan.recurrence.keeps_denormals,
        tuple(Span(Size(states.offsets[buffer.index]), Size(buffer.width)) for buffer in plan.checkpointed),
        tuple(
            Accumulator(
                layout.gradients.index(operand), Size(states.offsets[i]), Size(layout.elements(operand))
            )
            for i, operand in enumerate(plan.recurrence.accumulated, len(layout.state_widths))
        ),
        _narrow(layout) if plan.sequences > 1 else None,
    )


def _narrow(layout: Layout) -> Narrow:
    plan, offsets = layout.plan, layout.records["chunk"].offsets
    return Narrow(
        tuple(Staged(own.space, own.index, offsets[copy.index], own.width) for own, copy in plan.staged),
        plan.recurrence.saved_widths,
        bool(plan.recurrence.saves),
        len(layout.shapes),
        narrow.instructions_of(plan) <= _MAX_UNROLLED,
    )


def _phase(layout: Layout, stages: list[plans.Stage]) -> Phase:
    weights = sum(layout.elements(product.operand) for stage in stages for product in stage.products)
    lowered = (
        Stage(
            tuple(_multiply(layout, product) for product in stage.products),
            tuple(
                _nest(layout, t) if isinstance(t, plans.Sweep) else _lookup(layout, t) for t in stage.tasks
            ),
        )
        for stage in stages
    )
    return Phase(tuple(lowered), Size(layout.precision.words(weights)))


def _address(layout: Layout, place: plans.Place) -> Address:
    space, index = place.buffer.space, place.buffer.index
    if space in layout.records:
        return Address(space, 0, Size(layout.records[space].offsets[index] + place.start))
    return Address(space, index, Size(place.start))


def _vectors(layout: Layout, place: plans.Place) -> Vectors:
    return Vectors(_address(layout, place), Size(place.view.strides[0]))


def _multiply(layout: Layout, product: plans.Product) -> Multiply:
    depth, width = layout.plan.sizes(product)
    packed_at, single = layout.packings.get((product.operand, product.transposed)), product.height == 1
    return Multiply(
        Vectors(_address(layout, product.target), Size(width)),
        _vectors(layout, product.source),
        product.operand,
        product.transposed,
        None if packed_at is None else Size(packed_at),
        None if single else Size(product.height),
        Size(padded(width) if single else width),
        Size(width),
        Size(depth),
    )


def _accumulation(layout: Layout, gradient: plans.Gradient) -> Accumulate:
    operand, left, right, height = gradient
    rows, columns = (1, *layout.shapes[operand])[-2:]
    if left and operand in layout.transposed_gradients:
        left, right, rows, columns = right, left, columns, rows
    return Accumulate(
        layout.gradients.index(operand),
        left and _vectors(layout, left),
        _vectors(layout, right),
        None if height == 1 else Size(height),
        Size(rows),
        Size(columns),
    )


def _lookup(layout: Layout, task: plans.Lookup) -> Lookup:
    target, source, indices = (_address(layout, place) for place in (task.target, task.source, task.indices))
    return Lookup(task.op, target, source, indices, Size(task.height), Size(task.width), Size(task.pieces))


def _nest(layout: Layout, sweep: plans.Sweep) -> Nest:
    nodes = sweep.nodes()
    places = [*sweep.loads.values(), *(store.place for store in sweep.stores)]
    views = [place.view for place in places]
    loops = _loops(sweep.shape, views, len(nodes), layout.lanes)
    if sweep.shape and not layout.plan.recurrence.resizable:
        loops = _in_tiles(loops, views, layout.lanes)

    def access(place: plans.Place) -> Access:
        strides = (place.view.strides[axis] * pace if sweep.shape else 1 for axis, _, pace in loops)
        return Access(_address(layout, place), tuple(n if n in (0, 1) else Size(n) for n in strides))

    number = {node: index for index, node in enumerate(nodes)}
    operations = (
        Operation("load", (), access(sweep.loads[node]))
        if node in sweep.loads
        else Operation("constant", (), repr(node.attr))
        if node.op == "constant"
        else Operation(node.op, tuple(number[arg] for arg in node.args))
        for node in nodes
    )
    writes = tuple(Write(number[node], access(place), combine) for node, place, combine in sweep.stores)
    is_shared = sharing.is_worth_sharing(layout.plan, sweep) and all(w.access.strides[0] for w in writes)
    return Nest(tuple(Size(n) if n > 1 else 1 for _, n, _ in loops), tuple(operations), writes, is_shared)


class _Loop(NamedTuple):
    axis: int  # the one that gives its strides
    extent: int
    pace: int = 1  # elements of that axis in each turn

    def split(self, inner: int) -> tuple[list[_Loop], _Loop]:
        outer = [_Loop(self.axis, self.extent // inner, inner)] if inner < self.extent else []
        return outer, _Loop(self.axis, inner)


def _loops(shape: tuple[int, ...], views: list[View], work: int, lanes: int) -> list[_Loop]:
    """Axes merge where every view allows."""
    loops: list[_Loop] = []
    for axis, extent in enumerate(shape):
        if loops and all(view.strides[axis - 1] == extent * view.strides[axis] for view in views):
            extent *= loops.pop().extent
        loops.append(_Loop(axis, extent))

    def cost(loop: _Loop) -> float:
        """For one element. A strided access moves each lane by itself."""
        strided = sum(view.strides[loop.axis] not in (0, 1) for view in views)
        return (work + len(views)) * math.ceil(loop.extent / lanes) / loop.extent + 2 * strided

    if not loops:
        return [_Loop(0, 1)]
    vectorised = min(reversed(loops), key=cost)
    return [*(loop for loop in loops if loop != vectorised), vectorised]


def _in_tiles(loops: list[_Loop], views: list[View], lanes: int) -> list[_Loop]:
    """Puts the loop along which strided accesses are dense next to the last, so they can be transposed."""
    *outer, last = loops
    strided = [view for view in views if view.strides[last.axis] not in (0, 1)]
    dense = [
        loop for loop in outer if 2 * loop.extent >= lanes and any(v.strides[loop.axis] == 1 for v in strided)
    ]
    widths = [n for n in range(min(lanes, last.extent), MAX_TRANSPOSED + 1) if last.extent % n == 0]
    if not dense or not widths:
        return loops
    blocks, across = dense[0].split(dense[0].extent if dense[0].extent % lanes else lanes)
    runs, along = last.split(max(widths, key=lambda n: (n % lanes == 0, n)))
    return [*(loop for loop in outer if loop != dense[0]), *blocks, *runs, across, along]
