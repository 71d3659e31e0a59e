"""Emits a plan's tasks for one row: loop nests of fused element-wise work, and lookups."""

from __future__ import annotations

import contextlib
import itertools
from collections import ChainMap
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from llvmlite import ir

from cellwright.backends.cpu.arithmetic import PRIMITIVES, REDUCTIONS, instructions
from cellwright.backends.cpu.builder import I64, Floats, Function, Int, Pointer, Variable, fold_each
from cellwright.backends.cpu.lowering import MAX_TRANSPOSED, Access, Address, Lookup, Nest, Write, mapped
from cellwright.backends.cpu.products import padded

Locate = Callable[[Address], Pointer]
# Unrolling stops at so many copies of the body, or instructions: the former need registers, the latter time.
_MAX_COPIES, _MAX_INSTRUCTIONS = 8, 500
_MAX_TILES = 6  # for loads, and for writes; they lie on the stack


class _Lanes(NamedTuple):
    """An index of the vectorised loop: `count` elements from `start` on."""

    start: Int | int
    count: Int | int  # type: ignore[assignment]


_Index = tuple[Any, ...]  # for each loop so far: an `Int`, a number if it is unrolled, or `_Lanes`


def emit_task(code: Function, task: Nest | Lookup, locate: Locate, lanes: int, unroll: bool = False) -> None:
    """With `unroll`, no loop is left."""
    if isinstance(task, Lookup):
        _emit_lookup(code, task, locate, lanes)
    else:
        _NestEmitter(code, task, locate, lanes, 0 if unroll else _loops_to_keep(task, lanes)).emit(())


def part_of(code: Function, nest: Nest, member: Int, members: Int, lanes: int) -> Nest:
    """One member's share of the first loop."""
    extent, unit = nest.extents[0], lanes if len(nest.extents) == 1 else 1
    first, end = (bound * unit for bound in code.index(extent).ceil_div(unit).share(member, members))

    def shifted(access: Access) -> Access:
        offset = access.address.offset + first * access.strides[0]
        return access._replace(address=access.address._replace(offset=offset))

    extents = (end.at_most(extent) - first).at_least(0), *nest.extents[1:]
    return mapped(nest, Access, shifted)._replace(extents=extents)


def _is_plain(stride: Any, value: int) -> bool:
    return type(stride) is int and stride == value


def _loops_to_keep(nest: Nest, lanes: int) -> int:
    """Short inner loops are unrolled, so what the loop around them sums or rereads stays in registers."""
    kept, copies, size = len(nest.extents), 1, instructions(op for op, _, _ in nest.operations)
    for extent in reversed(nest.extents):
        if isinstance(extent, Int):
            break
        copies *= -(-extent // lanes) if kept == len(nest.extents) else extent
        if copies > 1 and (copies > _MAX_COPIES or copies * size > _MAX_INSTRUCTIONS or kept == 1):
            break
        kept -= 1
    return kept


class _NestEmitter:
    """A reduction stays in registers across the innermost loops that it spans, and otherwise in memory."""

    def __init__(self, code: Function, nest: Nest, locate: Locate, lanes: int, kept: int) -> None:
        self.code, self.nest, self.kept = code, nest, kept
        accesses = [
            *(attr for op, _, attr in nest.operations if op == "load"),
            *(w.access for w in nest.writes),
        ]
        self.bases = {access.address: locate(access.address) for access in accesses}
        *outer, inner = nest.extents
        self.lanes = lanes if isinstance(inner, Int) else min(lanes, 1 << (inner - 1).bit_length())
        self.unrolled: list[_Index] = [()]  # the indices of the unrolled loops, for each copy of the body
        if kept <= len(outer):
            pieces = [_Lanes(start, min(lanes, inner - start)) for start in range(0, inner, lanes)]
            self.unrolled = list(itertools.product(*map(range, outer[kept:]), pieces))
        self.varies: list[set[int]] = []  # for each operation, the loops along which it does
        for op, args, attr in nest.operations:
            own = _loops_of(attr) if op == "load" else set()
            self.varies.append(own.union(*(self.varies[arg] for arg in args)))
        self.known: ChainMap[tuple, Floats] = ChainMap()
        self.totals: dict[tuple[Write, _Index], Variable[Floats]] = {}
        self.staged: dict[Access | Write, Pointer] = {}  # the row of a transposed tile that stands for each
        self.unfolded: dict[Write, Pointer] = {}  # where a total goes whose lanes are combined later

    def _register_depth(self, write: Write) -> int:
        """How many loops lie outside those that the write reduces over in registers."""
        return max((loop + 1 for loop in _loops_of(write.access) if loop < self.kept), default=0)

    def _reductions_at(self, depth: int) -> list[Write]:
        return [w for w in self.nest.writes if w.combine in REDUCTIONS and self._register_depth(w) == depth]

    def _target(self, write: Write, unrolled: _Index) -> _Index:
        """The unrolled indices that tell the write's results apart, with None for the others."""
        return tuple([i if n in _loops_of(write.access) else None for n, i in enumerate(unrolled, self.kept)])

    @contextlib.contextmanager
    def _scope(self) -> Iterator[None]:
        self.known = self.known.new_child()
        yield
        self.known = self.known.parents

    def emit(self, outer: _Index) -> None:
        if len(outer) == self.kept:
            return self._body(outer)
        totals = {
            (write, target): self.code.variable(self.code.floats(REDUCTIONS[write.combine][1], self.lanes))
            for write in self._reductions_at(len(outer))
            for target in dict.fromkeys(self._target(write, each) for each in self.unrolled)
        }
        self.totals |= totals
        if len(outer) == self.kept - 1:
            for number, unrolled in itertools.product(range(len(self.varies)), self.unrolled):
                if len(outer) not in self.varies[number]:
                    self._value(number, (*outer, None, *unrolled))
        (self._vector_loop if len(outer) == len(self.nest.extents) - 1 else self._loop)(outer)
        for (write, target), total in totals.items():
            self._finish(write, (*outer, *[None] * (self.kept - len(outer)), *target), total.get())

    def _loop(self, outer: _Index) -> None:
        """Taking its turns in blocks makes two things cheaper: sums across lanes, and transposed accesses."""
        code, lanes, extent = self.code, self.lanes, self.nest.extents[len(outer)]
        writes = [w for w in self._reductions_at(len(outer) + 1) if max(_loops_of(w.access)) == len(outer)]
        loads, stores = self._transposed(len(outer))
        if (
            lanes < 4
            or (not isinstance(extent, Int) and 2 * extent < lanes)
            or not (writes or loads or stores)
        ):
            with code.loop(0, extent) as index, self._scope():
                return self.emit((*outer, index))
        blocks = {write: code.scratch(lanes * lanes) for write in writes}
        width = self.nest.extents[-1]
        read = {access: code.scratch(lanes * padded(width)) for access in loads}
        written = {write: code.scratch(lanes * padded(width)) for write in stores}
        with code.loop(0, extent, lanes) as start:
            count, first = (extent - start).at_most(lanes), (*outer, start, _Lanes(0, width))
            for access, tile in read.items():
                code.call(
                    "transpose",
                    tile,
                    padded(width),
                    self._start(access, first),
                    access.strides[-1],
                    width,
                    count,
                    0,
                )
            with code.loop(0, count) as row, self._scope():
                self.unfolded |= {write: block + row * lanes for write, block in blocks.items()}
                self.staged |= {access: tile + row * padded(width) for access, tile in read.items()}
                self.staged |= {write: tile + row * padded(width) for write, tile in written.items()}
                self.emit((*outer, start + row))
            for write, tile in written.items():
                target = self._start(write.access, first), write.access.strides[-1]
                code.call("transpose", *target, tile, padded(width), count, width, write.combine == "add")
            for write, block in blocks.items():
                rows = [(block + row * lanes).load(lanes) for row in range(lanes)]
                access = write.access._replace(strides=write.access.strides[: len(outer) + 1])
                results = fold_each(rows, REDUCTIONS[write.combine][0])
                self._write(write._replace(access=access), (*outer, _Lanes(start, count)), results)

    def _transposed(self, loop: int) -> tuple[list[Access], list[Write]]:
        """The loads and writes that are dense along this loop, and not along the vectorised one within it."""
        width = self.nest.extents[-1]
        if loop != len(self.nest.extents) - 2 or isinstance(width, Int) or width > MAX_TRANSPOSED:
            return [], []

        def crosses(access: Access) -> bool:
            *_, own, inner = access.strides
            return _is_plain(own, 1) and not (_is_plain(inner, 0) or _is_plain(inner, 1))

        loads = [attr for op, _, attr in self.nest.operations if op == "load" and crosses(attr)]
        writes = [w for w in self.nest.writes if w.combine not in REDUCTIONS and crosses(w.access)]
        return loads[:_MAX_TILES], writes[:_MAX_TILES]

    def _vector_loop(self, outer: _Index) -> None:
        code, extent = self.code, self.nest.extents[-1]
        tail = extent % self.lanes
        with code.loop(0, extent - tail, self.lanes) as start, self._scope():
            self.emit((*outer, _Lanes(start, self.lanes)))
        if isinstance(tail, Int) or tail:
            with code.when(tail > 0) if isinstance(tail, Int) else contextlib.nullcontext(), self._scope():
                self.emit((*outer, _Lanes(extent - tail, tail)))

    def _body(self, outer: _Index) -> None:
        sums: dict[tuple[Write, _Index], Floats] = {}
        for unrolled in self.unrolled:
            index = *outer, *unrolled
            values = [self._value(number, index) for number in range(len(self.varies))]
            for write in self.nest.writes:
                value, key = values[write.value], (write, self._target(write, unrolled))
                if write.combine not in REDUCTIONS:
                    self._write(write, index, value)
                    continue
                combine, neutral = REDUCTIONS[write.combine]
                if _is_plain(write.access.strides[-1], 0):
                    value = self._padded(value, index[-1].count, neutral)
                if key in self.totals and write.combine == "sum" and key not in sums:
                    value = self.totals[key].get() + value  # first, so that every product fuses with a sum
                sums[key] = combine(sums[key], value) if key in sums else value
        for (write, target), value in sums.items():
            if total := self.totals.get((write, target)):
                total.set(
                    value if write.combine == "sum" else REDUCTIONS[write.combine][0](total.get(), value)
                )
            else:
                self._finish(write, (*outer, *target), value)

    def _value(self, number: int, index: _Index) -> Floats:
        """Computed once for all the indices at which it is the same. Its arguments are known already."""

        def key(number: int) -> tuple:
            return number, *(index[loop] for loop in sorted(self.varies[number]))

        if key(number) not in self.known:
            op, args, attr = self.nest.operations[number]
            if op in ("load", "constant"):
                value = self._load(attr, index) if op == "load" else self.code.floats(float(attr), self.lanes)
            else:
                value = PRIMITIVES[op](*(self.known[key(arg)] for arg in args))
            self.known[key(number)] = value
        return self.known[key(number)]

    def _padded(self, value: Floats, count: Int | int, neutral: float) -> Floats:
        if isinstance(count, Int):
            return self.code.first_lanes(self.lanes, count).select(value, neutral)
        return value.resized(count).resized(self.lanes, neutral)

    def _finish(self, write: Write, index: _Index, total: Floats) -> None:
        if write in self.unfolded:
            self.unfolded[write].store(total)
        elif _is_plain(write.access.strides[-1], 0):
            single = write._replace(access=write.access._replace(strides=(*write.access.strides[:-1], 1)))
            self._write(single, (*index[:-1], _Lanes(0, 1)), total.fold(REDUCTIONS[write.combine][0]))
        else:
            self._write(write, index, total)

    def _start(self, access: Access, index: _Index) -> Pointer:
        start = self.bases[access.address]
        for each, stride in zip(index, access.strides, strict=True):
            if not _is_plain(stride, 0):
                start += (each.start if isinstance(each, _Lanes) else each) * stride
        return start

    def _load(self, access: Access, index: _Index) -> Floats:
        if access in self.staged:
            return (self.staged[access] + index[-1].start).load(self.lanes)
        start, stride = self._start(access, index), access.strides[-1]
        if _is_plain(stride, 0):
            return start.load(1).splat(self.lanes)
        count = index[-1].count
        if not _is_plain(stride, 1):
            return start.load_strided(self.lanes, count, stride)
        if isinstance(count, Int):
            return start.load_first(self.lanes, count)
        return start.load(count).resized(self.lanes)

    def _write(self, write: Write, index: _Index, value: Floats) -> None:
        """Touches no other elements. A reduction joins what earlier turns of the outer loops have left."""
        if write in self.staged:
            return (self.staged[write] + index[-1].start).store(value)
        access, count = write.access, index[-1].count
        reduced = [
            i for i, s in zip(index, access.strides, strict=True) if isinstance(i, Int) and _is_plain(s, 0)
        ]
        if write.combine == "add":
            value = self._load(access, index) + value
        elif write.combine and reduced:
            joined = REDUCTIONS[write.combine][0](self._load(access, index).resized(value.lanes), value)
            value = sum(reduced[1:], reduced[0]).equals(0).select(value, joined)
        start = self._start(access, index)
        if not _is_plain(access.strides[-1], 1):
            start.store_strided(value, count, access.strides[-1])
        elif isinstance(count, Int):
            start.store_first(value, count)
        else:
            start.store(value.resized(count))


def _loops_of(access: Access) -> set[int]:
    """Those along which it moves."""
    return {loop for loop, stride in enumerate(access.strides) if not _is_plain(stride, 0)}


def _emit_lookup(code: Function, task: Lookup, locate: Locate, lanes: int) -> None:
    target, source, indices = map(locate, (task.target, task.source, task.indices))
    if task.op == "scatter":
        target.clear(task.height * task.width)
    with code.loop(0, task.pieces) as piece:
        # Saturating, so that not even NaN can lead outside the table.
        number = code.ir.extract_element((indices + piece).load(1).value, ir.IntType(32)(0))
        index = Int(code, code.call("llvm.fptosi.sat.i64.f32", number, returns=I64))
        in_table, in_order = index.at_least(0).at_most(task.height - 1) * task.width, piece * task.width
        with code.loop(0, task.width, lanes) as unit:
            count = task.width - unit
            if task.op == "gather":
                (target + in_order + unit).store_first(
                    (source + in_table + unit).load_first(lanes, count), count
                )
            else:
                place, added = target + in_table + unit, (source + in_order + unit).load_first(lanes, count)
                place.store_first(place.load_first(lanes, count) + added, count)
