"""The loops of a kernel over teams, chunks, steps and rows, filled in from a plan.

Within a team the sequences are sorted longest first, so those still running at a step are its first
slots. Only those rows exist in `chunk` and `saved`, step after step: padding costs nothing.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from llvmlite import ir

from cellwright.backends.cpu.builder import I64, Function, Int, Pointer
from cellwright.backends.cpu.layout import Header, Layout
from cellwright.backends.cpu.products import NEAR_FLOATS, NEXT_PANEL, padded
from cellwright.backends.cpu.sweeps import emit_sweep
from cellwright.backends.cpu.target import Target
from cellwright.backends.cpu.threads import BARRIER_WORDS, flushing_denormals
from cellwright.compiler.plan import Place, Product, Stage


class _Rows(NamedTuple):
    """The first of some consecutive rows, in each space."""

    state: Pointer
    step: Pointer
    chunk: Pointer
    saved: Pointer


class _Tensor(NamedTuple):
    start: Pointer
    outer_stride: Int
    inner_stride: Int


def emit_kernel(layout: Layout, target: Target) -> ir.Module:
    """A module with the function `kernel(arguments, thread, threads)`."""
    module = ir.Module("kernel")
    _emit_rows_before(module)
    with Function(module, "kernel", "pii") as code, flushing_denormals(code, target):
        _Skeleton(code, layout, target).emit()
    return module


def _emit_rows_before(module: ir.Module) -> None:
    """How many rows `count` sequences have before a step."""
    with Function(module, "rows_before", "pii", returns=I64, private=True) as code:
        lengths, count, step = code.args
        total = code.variable(count * step)
        with code.when(lengths.is_set()), code.loop(0, count) as slot:
            total.set(total.get() - (step - lengths.index_at(slot)).at_least(0))
        code.ir.ret(total.get().value)


class _Skeleton:
    def __init__(self, code: Function, layout: Layout, target: Target) -> None:
        self.code, self.layout, self.plan, self.target = code, layout, layout.plan, target
        self.arguments, thread, threads = code.args
        header = code.read_fields(Header, addresses=Header._fields.index("packs"))
        # OpenMP may give fewer threads than were asked for; the first then does everything.
        whole = threads.equals(header.groups * header.members)
        fewer = {
            name: whole.select(getattr(header, name), 1) for name in ("groups", "members", "loop_members")
        }
        self.header = header = header._replace(**fewer)
        self.thread, self.threads = thread, header.groups * header.members
        self.group, self.member = thread // header.members, thread % header.members
        self.scratch = header.scratch + thread * header.thread_floats
        groups_scratch = header.scratch + self.threads * header.thread_floats
        own = groups_scratch + self.group * header.group_floats
        offsets = layout.group_scratch(header.slots, header.chunk_steps)
        self.base = _Rows(own + offsets["state"], own + offsets["step"], own + offsets["chunk"], header.saved)
        self.partials = groups_scratch + header.groups * header.group_floats
        self.accumulates = code.variable(code.index(0))

    def emit(self) -> None:
        code, header = self.code, self.header
        with code.when(self.thread < self.threads):
            with code.when(header.packs > 0):
                self._pack()
            with code.loop(self.group, header.teams, header.groups) as team:
                self._run_team(team)
            if self.plan.gradients:
                with code.when(header.groups > 1):
                    self._add_partials()

    def _tensor(self, kind: str, index: int, arguments: Pointer | None = None) -> _Tensor:
        arguments, word = arguments or self.arguments, self.layout.word(kind, index)
        return _Tensor(arguments.pointer_at(word), arguments.index_at(word + 1), arguments.index_at(word + 2))

    def _wait_for_all(self) -> None:
        self.code.call("barrier", self._counter(0), self.threads)

    def _wait(self, members: Int) -> None:
        """For the members of this group."""
        self.code.call("barrier", self._counter(self.group + 1), members)

    def _counter(self, number: Int | int) -> Pointer:
        return self.arguments + 2 * (self.layout.word("end", 0) + (number + 1) * BARRIER_WORDS)

    def _pack(self) -> None:
        precision = self.layout.precision
        for (operand, transposed), offset in self.layout.packings.items():
            depth, width = self.layout.shapes[operand][:: -1 if transposed else 1]
            if precision.trailer:
                depth = precision.words(depth) + precision.trailer
            matrix, stride, _ = self._tensor("operand", operand)
            packed = self.header.packed + offset
            self.code.call(
                "pack", packed, matrix, stride, depth, width, transposed, self.thread, self.threads
            )
        self._wait_for_all()

    def _add_partials(self) -> None:
        self._wait_for_all()
        partials = self.layout.partials
        for position, operand in enumerate(self.layout.gradients):
            others = self.partials + partials.offsets[operand], partials.stride
            sizes = self.layout.elements(operand), self.header.groups - 1
            self.code.call(
                "add_partials",
                self._tensor("gradient", position).start,
                *others,
                *sizes,
                self.thread,
                self.threads,
            )

    def _run_team(self, team: Int) -> None:
        code, header = self.code, self.header
        first, end = header.batch.share(team, header.teams)
        ragged = header.lengths.is_set()
        self.count, self.order = end - first, header.order + first * 2
        self.lengths = ragged.select(header.lengths + first * 2, header.lengths)
        earlier_rows = Int(code, code.call("rows_before", header.lengths, first, header.steps))
        steps = code.variable(header.steps)
        with code.when(ragged):
            steps.set(self.lengths.index_at(0))

        if self.plan.recurrence.outputs:
            with code.when(ragged):
                self._clear_padding()
        self._copy_states("initial")
        # Even a team of empty sequences runs one chunk, which sets its group's gradients to zero.
        with self._in_direction(code.index(0), steps.get().ceil_div(header.chunk_steps).at_least(1)) as chunk:
            self.first_step = chunk * header.chunk_steps
            self.end_step = (self.first_step + header.chunk_steps).at_most(steps.get())
            self.first_row = self._rows_before(self.first_step)
            self.row_count = self._rows_before(self.end_step) - self.first_row
            saved = self.base.saved + (earlier_rows + self.first_row) * self.layout.records["saved"].stride
            self.chunk = self.base._replace(saved=saved)
            self._run_at_once(self.plan.before, 0)
            self._run_loop()
            self._run_at_once(self.plan.after, 1)
            self._add_gradients()
        self._copy_states("final")
        self._wait(header.members)

    def _rows_before(self, step: Int) -> Int:
        return Int(self.code, self.code.call("rows_before", self.lengths, self.count, step))

    @contextlib.contextmanager
    def _in_direction(self, start: Int, end: Int) -> Iterator[Int]:
        with self.code.loop(start, end) as index:
            yield (self.header.reverse > 0).select(start + end - 1 - index, index)

    def _clear_padding(self) -> None:
        code, header = self.code, self.header
        with code.loop(self.member, self.count, header.members) as slot:
            sequence = self.order.index_at(slot)
            with code.loop(self.lengths.index_at(slot), header.steps) as step:
                for index, output in enumerate(self.plan.recurrence.outputs):
                    start, step_stride, sequence_stride = self._tensor("output", index)
                    row = start + (step * step_stride + sequence * sequence_stride)
                    code.call("llvm.memset.p0.i64", row, ir.IntType(8)(0), 4 * output.width, ir.IntType(1)(0))

    def _copy_states(self, kind: str) -> None:
        """Each slot is copied by the member that updates it."""
        code, members, record = self.code, self.header.loop_members, self.layout.records["state"]
        with code.when(self.member < members), code.loop(self.member, self.count, members) as slot:
            for index, width in enumerate(self.layout.state_widths):
                tensor = self._tensor(kind, index)
                theirs = tensor.start + self.order.index_at(slot) * tensor.outer_stride
                ours = self.base.state + slot * record.stride + record.offsets[index]
                source, target = (theirs, ours) if kind == "initial" else (ours, theirs)
                code.call("llvm.memcpy.p0.p0.i64", target, source, 4 * width, ir.IntType(1)(0))

    def _step(self, step: Int) -> tuple[_Rows, Int, Int]:
        """A step's rows, the number of the first within the chunk, and how many there are."""
        before = self._rows_before(step)
        row, records = before - self.first_row, self.layout.records
        rows = self.chunk._replace(
            **{s: getattr(self.chunk, s) + row * records[s].stride for s in ("chunk", "saved")}
        )
        return rows, row, self._rows_before(step + 1) - before

    def _run_loop(self) -> None:
        code, members = self.code, self.header.loop_members
        with code.when(self.member < members), self._in_direction(self.first_step, self.end_step) as step:
            rows, _, count = self._step(step)
            ahead = self._wanted(self.plan.loop, members, rows, count, 1)
            for stage in self.plan.loop:
                if stage.products:
                    self._wait(members)
                    self._multiply(stage.products, rows, count, members, ahead)
                    ahead = ahead[0], ahead[1].at_most(0)
                    self._wait(members)
                self._sweep(stage, rows, step, self.member, count, members)
        self._wait(self.header.members)

    def _wanted(
        self, stages: list[Stage], members: Int, rows: _Rows, count: Int, skip: int
    ) -> tuple[Pointer, Int]:
        """What products fetch as they run: their weights if those outgrow the cache, else saved rows.

        With `skip`, it is about as many rows again, further on in the direction of running.
        """
        layout = self.layout
        weights = sum(layout.elements(product.operand) for stage in stages for product in stage.products)
        floats = members.equals(1).select(count * layout.records["saved"].stride, 0)
        if stages is not self.plan.loop and any(stage.products for stage in self.plan.loop):
            floats = self.code.index(0)  # the loop fetches them just in time
        start = rows.saved + (self.header.reverse > 0).select(0 - floats, floats) * skip
        return start, (members * NEAR_FLOATS < layout.precision.words(weights)).select(NEXT_PANEL, floats)

    def _run_at_once(self, stages: list[Stage], skip: int) -> None:
        code, members = self.code, self.header.members
        for stage in stages:
            if stage.products:
                ahead = self._wanted(stages, members, self.chunk, self.row_count, skip)
                self._multiply(stage.products, self.chunk, self.row_count, members, ahead)
                self._wait(members)
            if stage.sweeps:
                with code.loop(self.first_step, self.end_step) as step:
                    rows, row, count = self._step(step)
                    self._sweep(stage, rows, step, (self.member + row) % members, count, members)
                self._wait(members)

    def _located(self, place: Place, rows: _Rows) -> tuple[Pointer, int]:
        """A place's address in the first row, and the stride to the next."""
        record = self.layout.records[place.buffer.space]
        return getattr(rows, place.buffer.space) + (
            record.offsets[place.buffer.index] + place.start
        ), record.stride

    def _multiply(self, products: list[Product], rows: _Rows, count: Int, members: Int, ahead: tuple) -> None:
        for product in products:
            depth, width = self.layout.plan.sizes(product)
            offset = self.layout.packings.get((product.operand, product.transposed))
            matrix = (
                self._tensor("operand", product.operand)[:2]
                if offset is None
                else (self.header.packed + offset, 0)
            )
            factors = (
                *self._located(product.target, rows),
                padded(width),
                *self._located(product.source, rows),
            )
            sizes, share = (count, width, depth), (self.scratch, self.member, members)
            self.code.call("multiply", *factors, *matrix, *sizes, 0, *ahead, *share)

    def _add_gradients(self) -> None:
        code, layout, started = self.code, self.layout, set()
        for operand, left, right in self.plan.gradients:
            # The first group sums straight into the result; the others' sums are added at the end.
            partial = (
                self.partials + (self.group - 1) * layout.partials.stride + layout.partials.offsets[operand]
            )
            total = (self.group > 0).select(
                partial, self._tensor("gradient", layout.gradients.index(operand)).start
            )
            sums = self.row_count, 1 if operand in started else self.accumulates.get()
            share = self.member, self.header.members
            started.add(operand)
            if left is None:
                code.call(
                    "sum_rows",
                    total,
                    *self._located(right, self.chunk),
                    layout.elements(operand),
                    *sums,
                    *share,
                )
                continue
            height, width = layout.shapes[operand]
            if operand in layout.turned:
                left, right, height, width = right, left, width, height
            factors = *self._located(left, self.chunk), *self._located(right, self.chunk)
            code.call("outer", total, width, *factors, height, width, *sums, self.scratch, *share)
        if started:
            self.accumulates.set(code.index(1))
            self._wait(self.header.members)

    def _sweep(self, stage: Stage, rows: _Rows, step: Int, first: Int, end: Int, stride: Int) -> None:
        """Runs a stage's sweeps on some slots of a step, in a function of their own."""
        if not stage.sweeps:
            return
        module, records = self.code.function.module, self.layout.records
        name = module.get_unique_name("sweeps") + str(len(module.globals))
        with Function(module, name, "ppppppiiii", private=True) as code:
            arguments, order, *starts, own_step, own_first, own_end, own_stride = code.args
            with code.loop(own_first, own_end, own_stride) as slot:
                sequence = order.index_at(slot)
                row = _Rows(
                    *(
                        start + slot * records[s].stride
                        for s, start in zip(_Rows._fields, starts, strict=True)
                    )
                )

                def address(place: Place) -> Pointer:
                    space, index = place.buffer.space, place.buffer.index
                    if space in records:
                        return self._located(place, row)[0]
                    if space == "vector":
                        return self._tensor("operand", index, arguments).start + place.start
                    start, step_stride, sequence_stride = self._tensor(space, index, arguments)
                    return start + (own_step * step_stride + sequence * sequence_stride + place.start)

                for sweep in stage.sweeps:
                    emit_sweep(code, sweep, address, self.target.lanes)
        self.code.call(name, self.arguments, self.order, *rows, step, first, end, stride)
