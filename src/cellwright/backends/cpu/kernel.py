"""One compiled recurrence, and the call that hands it tensors."""

from __future__ import annotations

import functools
from array import array
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from cellwright.backends.cpu import jit, memory, products, threads
from cellwright.backends.cpu.division import Division, Work, chunk_steps
from cellwright.backends.cpu.layout import Header, Layout
from cellwright.backends.cpu.precisions import Precision
from cellwright.backends.cpu.skeleton import emit_kernel
from cellwright.backends.cpu.target import Target
from cellwright.compiler.plan import Plan

_SCRATCH, _PACKED, _ORDER, _LENGTHS = map(Header._fields.index, ("scratch", "packed", "order", "lengths"))


class Shape(NamedTuple):
    """What follows from a call's size and its division."""

    words: tuple[int, ...]  # the header from `steps` on
    teams: int
    threads: int
    scratch_floats: int
    order: array
    barriers: array


class Kernel:
    def __init__(self, plan: Plan, target: Target, precision: Precision) -> None:
        self.layout = layout = Layout(plan, precision, target.lanes)
        self.target, self.work = target, Work.of(layout)
        imports = {name: products.runtime(target, precision)[name] for name in products.EXPORTS}
        imports["barrier"] = threads.runtime(target)["barrier"]
        description = f"{plan}\n{precision.name}"
        self._library = jit.load(
            description, lambda: emit_kernel(layout, target), target, ["kernel"], imports
        )
        self.address: int = self._library["kernel"]
        self.entry = threads.Entry(self.address)
        self.shape = functools.lru_cache(maxsize=64)(self._shape)

    def _shape(self, steps: int, batch: int, division: Division) -> Shape:
        layout, slots = self.layout, -(-batch // division.teams)
        chunk = chunk_steps(layout, steps, slots)
        group_floats, thread_floats = (
            layout.group_scratch(slots, chunk)["end"],
            layout.thread_scratch(slots * chunk),
        )
        count = division.groups * division.members
        floats = (
            count * thread_floats
            + division.groups * group_floats
            + (division.groups - 1) * layout.partials.stride
        )
        words = (steps, batch, *division, slots, chunk, group_floats, thread_floats)
        barriers = array("q", [0]) * (threads.BARRIER_WORDS * (division.groups + 2))
        return Shape(words, division.teams, count, floats, array("q", range(batch)), barriers)

    def arguments(
        self,
        tensors: Sequence[Tensor],
        shape: Shape,
        reverse: bool,
        saved: int = 0,
        packed: Tensor | None = None,
        packs: bool = True,
    ) -> array:
        """`tensors` are in the layout's order, float32, of the plan's widths, and dense along the last axis.

        Without `packed`, the weights are packed into the scratch.
        """
        own_packed = 0 if packed is None else packed.data_ptr()
        words = [
            self.address,
            0,
            own_packed,
            saved,
            shape.order.buffer_info()[0],
            0,
            packs,
            reverse,
            *shape.words,
        ]
        for tensor in tensors:
            words += (tensor.data_ptr(), *tensor.stride(), 0, 0)[:3]
        return array("q", words) + shape.barriers

    def launch(self, arguments: array, shape: Shape, lengths: Tensor | None = None) -> None:
        packed_floats = 0 if arguments[_PACKED] else self.layout.packed_floats
        scratch = memory.scratch(packed_floats + shape.scratch_floats)
        start = scratch.data_ptr()
        arguments[_SCRATCH] = start + 4 * packed_floats
        if packed_floats:
            arguments[_PACKED] = start
        if lengths is not None:
            length_of, teams = lengths.tolist().__getitem__, shape.teams
            longest_first = sorted(shape.order, key=length_of, reverse=True)
            order = array("q", [sequence for team in range(teams) for sequence in longest_first[team::teams]])
            sorted_lengths = array("q", map(length_of, order))
            arguments[_ORDER], arguments[_LENGTHS] = order.buffer_info()[0], sorted_lengths.buffer_info()[0]
        threads.launch(self.entry, arguments.buffer_info()[0], shape.threads, self.target)
