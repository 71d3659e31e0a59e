"""Emits a plan's tasks for one row: loop nests of fused element-wise work, and lookups."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from cellwright.backends.cpu.arithmetic import PRIMITIVES, REDUCTIONS
from cellwright.backends.cpu.builder import I64, Condition, Floats, Function, Int, Pointer, Variable
from cellwright.backends.cpu.lowering import Access, Address, Lookup, Nest, Write

Locate = Callable[[Address], Pointer]


def emit_task(code: Function, task: Nest | Lookup, locate: Locate, lanes: int) -> None:
    if isinstance(task, Lookup):
        _emit_lookup(code, task, locate, lanes)
    else:
        _NestEmitter(code, task, locate, lanes).loop([])


def _is_plain(stride: Any, value: int) -> bool:
    return type(stride) is int and stride == value


class _NestEmitter:
    """A reduction stays in a register across the innermost loops that it spans, and otherwise in memory."""

    def __init__(self, code: Function, nest: Nest, locate: Locate, lanes: int) -> None:
        self.code, self.nest, self.locate, self.lanes = code, nest, locate, lanes
        self.totals: dict[int, Variable[Floats]] = {}  # by the write's number

    def _register_depth(self, write: Write) -> int:
        """How many loops lie outside those that the write reduces over in a register."""
        strides = list(write.access.strides)
        while write.combine in REDUCTIONS and strides and _is_plain(strides[-1], 0):
            strides.pop()
        return len(strides)

    def loop(self, outer: list[Int]) -> None:
        code, nest = self.code, self.nest
        own = {i: write for i, write in enumerate(nest.writes) if self._register_depth(write) == len(outer)}
        for number, write in own.items():
            self.totals[number] = code.variable(code.floats(REDUCTIONS[str(write.combine)][1], self.lanes))
        if len(outer) < len(nest.extents) - 1:
            with code.loop(0, nest.extents[len(outer)]) as index:
                self.loop([*outer, index])
        else:
            self._vector_loop(outer)
        for number, write in own.items():
            total = self.totals[number].get().fold(REDUCTIONS[str(write.combine)][0])
            place = self._start(write.access, outer)
            place.store(self._combined(write, outer, total, lambda place=place: place.load(1)))  # type: ignore[misc]

    def _start(self, access: Access, outer: list[Int]) -> Pointer:
        start = self.locate(access.address)
        for index, stride in zip(outer, access.strides, strict=False):
            start = start if _is_plain(stride, 0) else start + index * stride
        return start

    def _combined(self, write: Write, outer: list[Int], new: Floats, load: Callable[[], Floats]) -> Floats:
        """With what earlier turns of the outer loops have left in memory."""
        if write.combine == "add":
            return load() + new
        reduced = [index for index, s in zip(outer, write.access.strides, strict=False) if _is_plain(s, 0)]
        if write.combine is None or not reduced:
            return new
        is_first: Condition = sum(reduced[1:], reduced[0]).equals(0)
        return is_first.select(new, REDUCTIONS[write.combine][0](load(), new))

    def _vector_loop(self, outer: list[Int]) -> None:
        code, nest, extent = self.code, self.nest, self.nest.extents[-1]
        accesses = [op.attr for op in nest.operations if op.op == "load"] + [w.access for w in nest.writes]
        starts = {id(access): self._start(access, outer) for access in accesses}
        tail = extent % self.lanes
        if isinstance(extent, Int) or extent >= self.lanes:
            with code.loop(0, extent - tail, self.lanes) as unit:
                self._body(outer, starts, unit, self.lanes)
        if isinstance(tail, Int):
            with code.when(tail > 0):
                self._body(outer, starts, extent - tail, tail)
        elif tail:
            self._body(outer, starts, code.index(extent - tail), tail)

    def _body(self, outer: list[Int], starts: dict[int, Pointer], unit: Int, count: Int | int) -> None:
        """For `count` elements from `unit` on. It touches no others, but may compute on more lanes."""
        code, nest = self.code, self.nest
        lanes = self.lanes if isinstance(count, Int) else 1 << (count - 1).bit_length()

        def load(access: Access) -> Floats:
            start, stride = starts[id(access)], access.strides[-1]
            if _is_plain(stride, 0):
                return start.load(1).splat(lanes)
            if not _is_plain(stride, 1):
                return (start + unit * stride).load_strided(lanes, count, stride)
            start += unit
            return (
                start.load_first(lanes, count) if isinstance(count, Int) else start.load(count).resized(lanes)
            )

        def store(access: Access, value: Floats) -> None:
            start, stride = starts[id(access)], access.strides[-1]
            if not _is_plain(stride, 1):
                (start + unit * stride).store_strided(value, count, stride)
            elif isinstance(count, Int):
                (start + unit).store_first(value, count)
            else:
                (start + unit).store(value.resized(count))

        values: list[Floats] = []
        for op, args, attr in nest.operations:
            if op in ("load", "constant"):
                values.append(load(attr) if op == "load" else code.floats(float(attr), lanes))
            else:
                values.append(PRIMITIVES[op](*(values[arg] for arg in args)))
        for number, write in enumerate(nest.writes):
            value = values[write.value]
            if self._register_depth(write) == len(nest.extents):
                store(write.access, self._combined(write, outer, value, lambda w=write: load(w.access)))  # type: ignore[misc]
                continue
            (combine, neutral), total = REDUCTIONS[str(write.combine)], self.totals[number]
            if isinstance(count, Int):
                value = code.first_lanes(lanes, count).select(value, neutral)
            else:
                value = value.resized(count).resized(self.lanes, neutral)
            total.set(combine(total.get(), value))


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
