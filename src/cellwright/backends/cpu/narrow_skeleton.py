"""The kernel of a narrow plan, whose team of sequences shares each vector.

A chunk's inputs are first copied side by side, so the loop over its steps reads and writes whole vectors.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

from cellwright.backends.cpu.builder import Function, Int, Pointer
from cellwright.backends.cpu.lowering import Address, Narrow, Staged
from cellwright.backends.cpu.skeleton import Skeleton
from cellwright.backends.cpu.sweeps import emit_task

_MAX_UNROLLED_COPIES = 8


class NarrowSkeleton(Skeleton):
    @property
    def narrow(self) -> Narrow:
        assert self.program.narrow
        return self.program.narrow

    def copy_states(self, kind: str) -> None:
        code, lanes = self.code, self.target.lanes
        with code.loop(0, self.count) as slot:
            for index, (offset, width) in enumerate(self.program.states):
                tensor = self.tensor(kind, index)
                theirs = tensor.start + self.order.index_at(slot) * tensor.outer_stride
                self._copy_lane(self.base.state + offset + slot, theirs, width, kind == "initial")
        if kind == "initial":
            for _, offset, floats in self.program.accumulators:
                (self.base.state + offset).clear(floats * lanes)

    def sum_accumulator(self, total: Pointer, offset: int, floats: int, adds: Int) -> None:
        lanes = self.target.lanes
        with self.code.loop(0, floats) as unit:
            own = (self.base.state + offset + unit * lanes).load(lanes).fold(lambda a, b: a + b)
            (total + unit).store((adds > 0).select((total + unit).load(1) + own, own))

    def run_chunk(self, _: Int) -> None:
        saves = self.narrow.writes_saved
        self._copy_tensors("input")
        self._copy_saved(only_flags=saves)
        self._run_steps()
        self._copy_tensors("output")
        if saves:
            self._copy_saved(back=True)

    def _staged(self, space: str) -> list[Staged]:
        return [each for each in self.narrow.staged if each.space == space]

    def _row(self, step: Int) -> Pointer:
        return self.base.chunk + (step - self.first_step) * self.program.strides.chunk

    def _units(self, width: int) -> Iterable[Int | int]:
        if width <= _MAX_UNROLLED_COPIES:
            yield from range(width)
        else:
            with self.code.loop(0, width) as unit:
                yield unit

    def _copy_lane(self, ours: Pointer, theirs: Pointer, width: int, inwards: bool) -> None:
        for unit in self._units(width):
            pair = theirs + unit, ours + unit * self.target.lanes
            source, target = pair if inwards else pair[::-1]
            target.store(source.load(1))

    def _copy_tensors(self, space: str) -> None:
        code, header, lanes = self.code, self.header, self.target.lanes
        for _, index, offset, width in self._staged(space):
            start, step_stride, sequence_stride = self.tensor(space, index)
            side_by_side = sequence_stride.equals(1) & ~header.lengths.is_set() & code.index(width).equals(1)
            with code.either(side_by_side & (self.count > 1)) as (by_vectors, by_lanes):
                with by_vectors, code.loop(self.first_step, self.end_step) as step:
                    ours, theirs = (
                        self._row(step) + offset,
                        start + (step * step_stride + self.order.index_at(0)),
                    )
                    if space == "input":
                        ours.store(theirs.load_first(lanes, self.count))
                    else:
                        theirs.store_first(ours.load(lanes), self.count)
                with by_lanes, code.loop(0, self.count) as slot:
                    own = start + self.order.index_at(slot) * sequence_stride
                    with self._steps_of(slot) as step:
                        theirs = own + self.position(step) * step_stride
                        self._copy_lane(self._row(step) + offset + slot, theirs, width, space == "input")

    @contextlib.contextmanager
    def _steps_of(self, slot: Int) -> Iterator[Int]:
        end = self.code.variable(self.end_step)
        with self.code.when(self.lengths.is_set()):
            end.set(self.lengths.index_at(slot).at_most(self.end_step))
        with self.code.loop(self.first_step, end.get()) as step:
            yield step

    def _copy_saved(self, only_flags: bool = False, back: bool = False) -> None:
        """In `saved`, each vector has only the sequences that are still running. The flags mark those."""
        code, lanes = self.code, self.target.lanes
        theirs, count = code.variable(self.chunk.saved), code.variable(self.count)
        with code.loop(self.first_step, self.end_step) as step:
            with code.when(self.lengths.is_set()):
                count.set(self.rows_before(step + 1) - self.rows_before(step))
            row, running = self._row(step), count.get()
            for flags in () if back else self._staged("active"):
                (row + flags.offset).store(code.first_lanes(lanes, running).select(code.floats(1, lanes), 0))
            if not only_flags:
                with code.either(running > 1) as (several, single):
                    with several:
                        self._copy_saved_row(row, theirs.get(), running, back)
                    with single:  # masks would take longer than such a step
                        self._copy_saved_row(row, theirs.get(), 1, back)
            theirs.set(theirs.get() + self.program.strides.saved * running)

    def _copy_saved_row(self, row: Pointer, saved: Pointer, running: Int | int, back: bool) -> None:
        lanes = self.target.lanes
        for _, index, offset, width in self._staged("saved"):
            ours, theirs = row + offset, saved + sum(self.narrow.saved_widths[:index]) * running
            if not isinstance(running, Int):
                self._copy_lane(ours, theirs, width, not back)
                continue
            for unit in self._units(width):
                vector, compact = ours + unit * lanes, theirs + unit * running
                if back:
                    compact.store_first(vector.load(lanes), running)
                else:
                    vector.store(compact.load_first(lanes, running))

    def _run_steps(self) -> None:
        """A tiny step is unrolled in full, with its records on the stack, which LLVM turns into registers."""
        program, strides = self.unsized, self.program.strides
        with Function(self.code.function.module, "steps", "ppppii", private=True) as code:
            arguments, states, temporaries, first, stride, steps = code.args
            records = {"state": states, "step": temporaries}
            if self.narrow.is_unrolled:
                records = {"state": code.scratch(strides.state), "step": code.scratch(strides.step)}
                records["state"].copy_from(states, strides.state)
            operands = [
                self.tensor("parameter", i, arguments).start for i in range(self.narrow.operand_count)
            ]

            def locate(address: Address) -> Pointer:
                return (
                    operands[address.tensor] if address.space == "parameter" else records[address.space]
                ) + address.offset

            with code.loop(0, steps) as step:
                records["chunk"] = first + step * stride
                for task in (task for stage in program.loop.stages for task in stage.tasks):
                    emit_task(code, task, locate, self.target.lanes, self.narrow.is_unrolled)
            if self.narrow.is_unrolled:
                states.copy_from(records["state"], strides.state)
        backwards = self.header.reverse > 0
        start = self._row(backwards.select(self.end_step - 1, self.first_step))
        pace = backwards.select(self.code.index(-strides.chunk), strides.chunk)
        self.code.call(
            "steps",
            self.arguments,
            self.base.state,
            self.base.step,
            start,
            pace,
            self.end_step - self.first_step,
        )
