"""One compiled recurrence, and the call that hands it tensors."""

from __future__ import annotations

import functools
from array import array
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from cellwright.backends.cpu import jit, memory, products, threads
from cellwright.backends.cpu.division import Division, Work, chunk_steps
from cellwright.backends.cpu.layout import Layout
from cellwright.backends.cpu.precisions import Precision
from cellwright.backends.cpu.skeleton import emit_kernel
from cellwright.backends.cpu.target import Target
from cellwright.compiler.plan import Plan


class Shape(NamedTuple):
    """What follows from a call's size and its division."""

    words: tuple[int, ...]  # the header from `steps` on
    teams: int
    threads: int
    scratch_floats: int
    order: array
    barriers: bytes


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
        barriers = bytes(8 * threads.BARRIER_WORDS * (division.groups + 2))
        return Shape(words, division.teams, count, floats, array("q", range(batch)), barriers)

    def __call__(
        self,
        tensors: Sequence[Tensor],
        shape: Shape,
        lengths: Tensor | None,
        reverse: bool,
        saved: int = 0,
        packed: Tensor | None = None,
        packs: bool = True,
    ) -> None:
        """`tensors` are in the layout's order, float32, of the plan's widths, and dense along their last axis."""
        packed_floats = self.layout.packed_floats if packed is None else 0
        scratch = memory.scratch(shape.scratch_floats + packed_floats)
        start = scratch.data_ptr()
        order, lengths_address = shape.order, 0
        if lengths is not None:
            teams, length_of = shape.teams, lengths.tolist().__getitem__
            longest_first = sorted(shape.order, key=length_of, reverse=True)
            order = array("q", [sequence for team in range(teams) for sequence in longest_first[team::teams]])
            sorted_lengths = array("q", map(length_of, order))
            lengths_address = sorted_lengths.buffer_info()[0]
        words = [
            self.address,
            0,
            start + 4 * packed_floats,
            start if packed is None else packed.data_ptr(),
            saved,
        ]
        words += order.buffer_info()[0], lengths_address, packs, reverse, *shape.words
        for tensor in tensors:
            words += (tensor.data_ptr(), *tensor.stride(), 0, 0)[:3]
        arguments = array("q", words)
        arguments.frombytes(shape.barriers)
        address = arguments.buffer_info()[0]
        arguments[1] = address + 8 * (len(words) + threads.BARRIER_WORDS)
        threads.launch(self.entry, address, shape.threads, self.target)
