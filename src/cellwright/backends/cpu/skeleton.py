"""The loops of a kernel over teams, chunks, steps and rows, filled in from a lowered plan.

Within a team the sequences are sorted longest first, so those still running at a step are its first
slots. Only those rows exist in `chunk` and `saved`, step after step: padding costs nothing.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from llvmlite import ir

from cellwright.backends.cpu.builder import I64, Condition, Function, Int, Pointer
from cellwright.backends.cpu.layout import BLOCK_VECTORS, TALL_SHARE, Header, group_scratch
from cellwright.backends.cpu.lowering import (
    Multiply,
    Phase,
    Program,
    Vectors,
)
from cellwright.backends.cpu.products import NEAR_FLOATS, NEXT_PANEL, padded
from cellwright.backends.cpu.rows import (
    Crew,
    Rows,
    Strided,
    emit_tasks,
    has_shared_sweeps,
    tensor_at,
    with_sizes,
    word_of,
)
from cellwright.backends.cpu.target import Target
from cellwright.backends.cpu.threads import BARRIER_WORDS


class _Block(NamedTuple):
    """Evenly spaced vectors for one call of a product: some of one row's, or the same one of every row."""

    row: Int | int
    vector: Int | int
    size: Int
    within_row: Any = None  # a condition; None if it cannot hold


def _emit_rows_before(module: ir.Module) -> None:
    """How many rows `count` sequences have before a step."""
    with Function(module, "rows_before", "pii", returns=I64, private=True) as code:
        lengths, count, step = code.args
        total = code.variable(count * step)
        with code.when(lengths.is_set()), code.loop(0, count) as slot:
            total.set(total.get() - (step - lengths.index_at(slot)).at_least(0))
        code.ir.ret(total.get().value)


class Skeleton:
    def __init__(self, code: Function, program: Program, target: Target) -> None:
        self.code, self.target = code, target
        self.arguments, thread, threads = code.args
        # Tasks run in functions of their own, which read their sizes themselves.
        self.unsized = program
        emptied = {
            name: phase._replace(stages=tuple(stage._replace(tasks=()) for stage in phase.stages))
            for name, phase in zip(program._fields, program[:4], strict=False)
        }
        self.program: Program = with_sizes(program._replace(**emptied), self.arguments)  # type: ignore[arg-type]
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
        offsets = group_scratch(
            self.program.strides[:3], 1 if program.narrow else header.slots, header.chunk_steps
        )
        self.checkpoint_floats = sum(padded(floats) for _, floats in self.program.checkpoints)
        self.chunks = header.steps.ceil_div(header.chunk_steps)
        saved = header.saved + header.batch * self.chunks * self.checkpoint_floats
        self.base = Rows(own + offsets["state"], own + offsets["step"], own + offsets["chunk"], saved)
        self.partials = groups_scratch + header.groups * header.group_floats
        self.accumulates = code.variable(code.index(0))
        _emit_rows_before(code.function.module)

    def emit(self) -> None:
        code, header = self.code, self.header
        with code.when(self.thread < self.threads):
            with code.when(header.packs > 0):
                self._pack()
            # Neighbouring teams share cache lines of the results, so a group takes a run of them.
            first, end = header.teams.share(self.group, header.groups)
            with code.loop(first, end) as team:
                self._run_team(team, team > first)
            if self.program.partials:
                with code.when(header.groups > 1):
                    self._add_partials()

    def tensor(self, kind: str, index: int, arguments: Pointer | None = None) -> Strided:
        return tensor_at(arguments or self.arguments, self.program, kind, index)

    def _wait_for_all(self) -> None:
        self.code.call("barrier", self._counter(0), self.threads)

    def _wait(self, members: Int) -> None:
        """For the members of this group."""
        self.code.call("barrier", self._counter(self.group + 1), members)

    def _counter(self, number: Int | int) -> Pointer:
        return self.arguments + 2 * (word_of(self.program, "end", 0) + (number + 1) * BARRIER_WORDS)

    def _pack(self) -> None:
        for operand, transposed, offset, depth, width in self.program.packings:
            matrix, stride, _ = self.tensor("parameter", operand)
            sizes = stride, depth, width, transposed
            self.code.call("pack", self.header.packed + offset, matrix, *sizes, self.thread, self.threads)
        self._wait_for_all()

    def _add_partials(self) -> None:
        self._wait_for_all()
        for number, (offset, floats) in enumerate(self.program.partials):
            others = self.partials + offset, self.program.partial_stride, floats, self.header.groups - 1
            total = self.tensor("gradient", number).start
            self.code.call("add_partials", total, *others, self.thread, self.threads)

    def _run_team(self, team: Int, follows_another: Condition) -> None:
        code, header, program = self.code, self.header, self.program
        first, end = header.batch.share(team, header.teams)
        ragged = header.lengths.is_set()
        self.count, self.order = end - first, header.order + first * 2
        self.lengths = ragged.select(header.lengths + first * 2, header.lengths)
        earlier_rows = Int(code, code.call("rows_before", header.lengths, first, header.steps))
        steps = code.variable(header.steps)
        with code.when(ragged):
            steps.set(self.lengths.index_at(0))

        if program.output_widths:
            with code.when(ragged & ~header.step_starts.is_set()):
                self._clear_padding()
        self.copy_states("initial")
        # Even a team of empty sequences runs one chunk, which sets its group's gradients to zero.
        chunks = steps.get().ceil_div(header.chunk_steps).at_least(1)
        with self._in_direction(code.index(0), chunks, header.reverse > 0) as chunk:
            self.first_step = chunk * header.chunk_steps
            self.end_step = (self.first_step + header.chunk_steps).at_most(steps.get())
            self.first_row = self.rows_before(self.first_step)
            self.row_count = self.rows_before(self.end_step) - self.first_row
            saved = self.base.saved + (earlier_rows + self.first_row) * program.strides.saved
            self.chunk = self.base._replace(saved=saved)
            self.run_chunk(chunk)
        self.copy_states("final")
        self._wait(header.members)
        if program.accumulators:
            for number, offset, floats in program.accumulators:
                adds = follows_another.select(code.index(1), 0)
                self.sum_accumulator(self._total(number), offset, floats, adds)
            self._wait(header.members)

    def run_chunk(self, chunk: Int) -> None:
        self._copy_checkpoints(chunk)
        if self.program.replay.stages:
            self._run_loop(self.program.replay, self.unsized.replay, self.header.reverse.equals(0))
        self._run_at_once(self.program.before, self.unsized.before, 0)
        self._run_loop(self.program.loop, self.unsized.loop, self.header.reverse > 0)
        self._run_at_once(self.program.after, self.unsized.after, 1)
        self._add_gradients()

    def sum_accumulator(self, total: Pointer, offset: Any, floats: Any, adds: Int) -> None:
        rows = self.base.state + offset, self.program.strides.state, floats, self.count
        self.code.call("sum_rows", total, *rows, adds, self.member, self.header.members)

    def _total(self, gradient: int) -> Pointer:
        """The first group sums straight into the result; the others' sums are added at the end."""
        program = self.program
        partial = (
            self.partials + (self.group - 1) * program.partial_stride + program.partials[gradient].offset
        )
        return (self.group > 0).select(partial, self.tensor("gradient", gradient).start)

    def position(self, step: Int) -> Int:
        """Of a step along the first axis of the caller's tensors."""
        position, starts = self.code.variable(step), self.header.step_starts
        with self.code.when(starts.is_set()):
            position.set(starts.index_at(step))
        return position.get()

    def rows_before(self, step: Int) -> Int:
        return Int(self.code, self.code.call("rows_before", self.lengths, self.count, step))

    @contextlib.contextmanager
    def _in_direction(self, start: Int, end: Int, backwards: Condition) -> Iterator[Int]:
        with self.code.loop(start, end) as index:
            yield backwards.select(start + end - 1 - index, index)

    def _clear_padding(self) -> None:
        code, header = self.code, self.header
        with code.loop(self.member, self.count, header.members) as slot:
            sequence = self.order.index_at(slot)
            with code.loop(self.lengths.index_at(slot), header.steps) as step:
                for index, width in enumerate(self.program.output_widths):
                    start, step_stride, sequence_stride = self.tensor("output", index)
                    (start + (step * step_stride + sequence * sequence_stride)).clear(width)

    @contextlib.contextmanager
    def _own_slots(self) -> Iterator[tuple[Int, Pointer]]:
        """The sequence and the states of each slot that this member updates."""
        code, members = self.code, self.header.loop_members
        with code.when(self.member < members), code.loop(self.member, self.count, members) as slot:
            yield self.order.index_at(slot), self.base.state + slot * self.program.strides.state

    def copy_states(self, kind: str) -> None:
        with self._own_slots() as (sequence, states):
            for index, (offset, width) in enumerate(self.program.states):
                tensor = self.tensor(kind, index)
                pair = states + offset, tensor.start + sequence * tensor.outer_stride
                target, source = pair if kind == "initial" else pair[::-1]
                target.copy_from(source, width)
            for _, offset, floats in self.program.accumulators if kind == "initial" else ():
                (states + offset).clear(floats)

    def _copy_checkpoints(self, chunk: Int) -> None:
        if self.program.checkpoints:
            with self._own_slots() as (sequence, states):
                checkpoint = self.header.saved + (sequence * self.chunks + chunk) * self.checkpoint_floats
                for offset, floats in self.program.checkpoints:
                    pair = states + offset, checkpoint
                    target, source = pair if self.program.replay.stages else pair[::-1]
                    target.copy_from(source, floats)
                    checkpoint += padded(floats)

    def _step(self, step: Int) -> tuple[Rows, Int, Int]:
        """A step's rows, the number of the first within the chunk, and how many there are."""
        before, strides = self.rows_before(step), self.program.strides
        row = before - self.first_row
        rows = self.chunk._replace(
            chunk=self.chunk.chunk + row * strides.chunk, saved=self.chunk.saved + row * strides.saved
        )
        return rows, row, self.rows_before(step + 1) - before

    def _run_loop(self, phase: Phase, unsized: Phase, backwards: Condition) -> None:
        code, members, steps = self.code, self.header.loop_members, (self.first_step, self.end_step)
        with code.when(self.member < members), self._in_direction(*steps, backwards) as step:
            rows, _, count = self._step(step)
            ahead = self._to_prefetch(phase, members, rows, count, 1)
            for stage, (_, tasks) in zip(phase.stages, unsized.stages, strict=True):
                if stage.products:
                    self._wait(members)
                    self._multiply(stage.products, rows, count, members, ahead)
                    ahead = ahead[0], ahead[1].at_most(0)
                    self._wait(members)
                self._run_tasks(tasks, rows, step, count, self._crew(self.member, members, count))
        self._wait(self.header.members)

    def _to_prefetch(
        self, phase: Phase, members: Int, rows: Rows, count: Int, skip: int
    ) -> tuple[Pointer, Int]:
        """What products fetch as they run: their weights if those outgrow the cache, else saved rows.

        With a `skip` of one, these are not the `count` rows in hand but the ones that will be run next.
        """
        floats = members.equals(1).select(count * self.program.strides.saved, 0)
        if phase is not self.program.loop and any(stage.products for stage in self.program.loop.stages):
            floats = self.code.index(0)  # the loop fetches them just in time
        start = rows.saved + (self.header.reverse > 0).select(0 - floats, floats) * skip
        return start, (members * NEAR_FLOATS < phase.weight_words).select(NEXT_PANEL, floats)

    def _run_at_once(self, phase: Phase, unsized: Phase, skip: int) -> None:
        members = self.header.members
        for stage, (_, tasks) in zip(phase.stages, unsized.stages, strict=True):
            if stage.products:
                ahead = self._to_prefetch(phase, members, self.chunk, self.row_count, skip)
                self._multiply(stage.products, self.chunk, self.row_count, members, ahead)
                self._wait(members)
            if tasks:
                with self._in_direction(self.first_step, self.end_step, self.header.reverse > 0) as step:
                    rows, row, count = self._step(step)
                    crew = self._crew((self.member + row) % members, members, self.row_count)
                    self._run_tasks(tasks, rows, step, count, crew)
                self._wait(members)

    @contextlib.contextmanager
    def _blocks(self, count: Int, height: Any, part: tuple[Int, Int] | None = None) -> Iterator[_Block]:
        """Covers `height` vectors in each of `count` rows, along whichever of the two is longer.

        A `part` is a range of those vectors.
        """
        code = self.code
        if height is None:
            yield _Block(0, 0, count)
            return
        within_row, one = (count > 0) & (count < height), code.index(1)
        first, end = part or (0, height)
        with (
            code.loop(0, within_row.select(count, 1)) as row,
            code.loop(first, (count > 0).select(end, one), within_row.select(BLOCK_VECTORS, one)) as vector,
        ):
            size = within_row.select((end - vector).at_most(BLOCK_VECTORS), count)
            yield _Block(row, vector, size, within_row)

    def _located(self, vectors: Vectors, rows: Rows, block: _Block) -> tuple[Pointer, Any]:
        """The address of a block's first vector, and the stride to the next."""
        (space, _, offset), stride = vectors
        start, row_stride = getattr(rows, space) + offset, getattr(self.program.strides, space)
        if block.within_row is None:
            return start, row_stride
        start += block.row * row_stride + block.vector * stride
        return start, block.within_row.select(self.code.index(stride), row_stride)

    def _multiply(
        self, products: tuple[Multiply, ...], rows: Rows, count: Int, members: Int, ahead: tuple
    ) -> None:
        for target, source, operand, transposed, packed_at, height, room, width, depth in products:
            unpacked = self.tensor("parameter", operand)[:2]
            matrix = unpacked if packed_at is None else (self.header.packed + packed_at, 0)
            share, part = (self.member, members), None
            if (
                height is not None
            ):  # of a tall product, each member takes the vectors that its sweeps have made
                is_tall = members * TALL_SHARE <= height
                part = self.code.index(height).share(
                    is_tall.select(self.member, 0), is_tall.select(members, 1)
                )
                share = is_tall.select(0, self.member), is_tall.select(1, members)
            with self._blocks(count, height, part) as block:
                c, a = self._located(target, rows, block), self._located(source, rows, block)
                sizes = block.size, width, depth
                with self.code.either(self.header.packed.is_set()) as (from_panels, in_place):
                    with from_panels:
                        self.code.call(
                            "multiply", *c, room, *a, *matrix, *sizes, 0, *ahead, self.scratch, *share
                        )
                    with in_place:
                        self.code.call("multiply_unpacked", *c, *a, *unpacked, *sizes, transposed, *share)

    def _add_gradients(self) -> None:
        code, program, started = self.code, self.program, set()
        for number, left, right, height, rows, columns in program.accumulations:
            total = self._total(number)
            adds = code.variable(code.index(1) if number in started else self.accumulates.get())
            started.add(number)
            with self._blocks(self.row_count, height) as block:
                sums, share = (block.size, adds.get()), (self.member, self.header.members)
                rights = self._located(right, self.chunk, block)
                if left is None:
                    code.call("sum_rows", total, *rights, columns, *sums, *share)
                else:
                    factors = *self._located(left, self.chunk, block), *rights
                    code.call("outer", total, columns, *factors, rows, columns, *sums, self.scratch, *share)
                adds.set(code.index(1))
        if started:
            self.accumulates.set(code.index(1))
            self._wait(self.header.members)

    def _run_tasks(self, tasks: tuple, rows: Rows, step: Int, count: Int, crew: Crew) -> None:
        if tasks:
            crew = crew if has_shared_sweeps(tasks) else crew._replace(sharers=self.code.index(1))
            name = emit_tasks(self.code.function.module, self.unsized, tasks, self.target.lanes)
            self.code.call(name, self.arguments, self.order, *rows, *crew, self.position(step), count)

    def _crew(self, member: Int, members: Int, rows: Int) -> Crew:
        return Crew(self._counter(self.group + 1), member, members, (rows < members).select(members, 1))
