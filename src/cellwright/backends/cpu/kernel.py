"""One compiled recurrence, and calls of it that are prepared once for each layout of tensors."""

from __future__ import annotations

import functools
import time
from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from cellwright.backends.cpu import jit, memory, products, threads
from cellwright.backends.cpu.crowding import Crowding
from cellwright.backends.cpu.division import Shares, Work, chunk_steps, divide
from cellwright.backends.cpu.layout import Header, Layout
from cellwright.backends.cpu.precisions import Precision
from cellwright.backends.cpu.skeleton import emit_kernel
from cellwright.backends.cpu.target import Target
from cellwright.compiler.plan import Plan

_SCRATCH, _PACKED, _SAVED, _ORDER, _LENGTHS = map(
    Header._fields.index, ("scratch", "packed", "saved", "order", "lengths")
)
_ADDRESSES = len(Header._fields)


class Kernel:
    def __init__(self, plan: Plan, target: Target, precision: Precision) -> None:
        self.layout = layout = Layout(plan, precision, target.lanes)
        self.target = target
        self.works = [Work.of(layout)]  # of every kernel that must share this one's teams
        imports = {name: products.runtime(target, precision)[name] for name in products.EXPORTS}
        imports["barrier"] = threads.runtime(target)["barrier"]
        emit = functools.partial(emit_kernel, layout, target)
        self._library = jit.load(f"{plan}\n{precision.name}", emit, target, ["kernel"], imports)
        self.address: int = self._library["kernel"]
        self.entry = threads.Entry(self.address)


class Division(NamedTuple):
    arguments: array  # complete but for addresses
    teams: int
    threads: int
    scratch_floats: int
    crowding: Crowding | None = None
    alone: Division | None = None  # the same teams, each with one thread


class PreparedCall:
    """All that calls share when their inputs, initial states and operands have the same shapes and strides.

    Those are float32, of the plan's widths, and dense along their last axis. `packed` holds the matrices
    if they are packed already, or with `packs`, receives them; without it they are packed into scratch.
    """

    def __init__(
        self,
        kernel: Kernel,
        given: Sequence[Tensor],
        reverse: bool,
        packed: Tensor | None = None,
        packs: bool = True,
    ) -> None:
        self.kernel, layout = kernel, kernel.layout
        self.steps, self.batch, _ = given[0].shape
        self.result_shapes = layout.result_shapes(self.steps, self.batch)
        self.order = array("q", range(self.batch))
        self.packed_floats = layout.packed_floats if packed is None else 0
        packed_address = 0 if packed is None else packed.data_ptr()
        self.header = [kernel.address, 0, packed_address, 0, self.order.buffer_info()[0], 0, packs, reverse]
        strides = [tensor.stride() for tensor in given]
        strides += [
            (shape[1] * shape[2], shape[2]) if len(shape) == 3 else shape[-1:] for shape in self.result_shapes
        ]
        self.strides = [word for stride in strides for word in (0, *stride, 0)[:3]]
        self.addresses = slice(_ADDRESSES, _ADDRESSES + len(self.strides), 3)
        self.allocators: list[Callable[[], Tensor]] = list(map(memory.allocator, self.result_shapes))
        self.divisions: dict[tuple[int, int | None], Division] = {}

    def divided(self, teams: int | None = None) -> Division:
        """For the present number of threads. A backward pass gives its forward pass's `teams`."""
        key = threads.available(), teams
        return self.divisions.get(key) or self.divisions.setdefault(key, self._divide(*key))

    def _divide(self, thread_count: int, teams: int | None) -> Division:
        kernel = self.kernel
        shares = divide(kernel.works, self.steps, self.batch, thread_count, kernel.target.lanes, teams)
        if shares.members == 1:
            return self._laid_out(shares)
        alone = self._laid_out(shares._replace(members=1, loop_members=1))
        return self._laid_out(shares)._replace(crowding=Crowding(shares.members), alone=alone)

    def _laid_out(self, shares: Shares) -> Division:
        layout = self.kernel.layout
        slots, count = -(-self.batch // shares.teams), shares.groups * shares.members
        chunk = chunk_steps(layout, self.steps, slots)
        of_group, of_thread = layout.group_scratch(slots, chunk)["end"], layout.thread_scratch(slots * chunk)
        floats = count * of_thread + shares.groups * of_group + (shares.groups - 1) * layout.partials.stride
        sizes = self.steps, self.batch, *shares, slots, chunk, of_group, of_thread
        barriers = [0] * (threads.BARRIER_WORDS * (shares.groups + 2))
        arguments = array("q", [*self.header, *sizes, *self.strides, *barriers])
        return Division(arguments, shares.teams, count, self.packed_floats + floats)

    def launch(
        self, division: Division, addresses: list[int], lengths: Tensor | None = None, saved: int = 0
    ) -> None:
        """`addresses` are those of the given tensors, then of the results."""
        if division.crowding and division.alone and lengths is None:  # ragged calls vary too much to compare
            shared, start = division.crowding.calls_alone <= 0, time.perf_counter()
            self._launch(division if shared else division.alone, addresses, None, saved)
            division.crowding.note(time.perf_counter() - start, shared)
        else:
            self._launch(division, addresses, lengths, saved)

    def _launch(self, division: Division, addresses: list[int], lengths: Tensor | None, saved: int) -> None:
        arguments, scratch = division.arguments[:], memory.scratch(division.scratch_floats)
        arguments[self.addresses] = array("q", addresses)
        arguments[_SAVED], start = saved, scratch.data_ptr()
        arguments[_SCRATCH] = start + 4 * self.packed_floats
        if self.packed_floats:
            arguments[_PACKED] = start
        if lengths is not None:
            length_of, teams = lengths.tolist().__getitem__, division.teams
            longest_first = sorted(self.order, key=length_of, reverse=True)
            order = array("q", [sequence for team in range(teams) for sequence in longest_first[team::teams]])
            sorted_lengths = array("q", map(length_of, order))
            arguments[_ORDER], arguments[_LENGTHS] = order.buffer_info()[0], sorted_lengths.buffer_info()[0]
        threads.launch(self.kernel.entry, arguments.buffer_info()[0], division.threads, self.kernel.target)

    def run(
        self, division: Division, given: Sequence[Tensor], lengths: Tensor | None, saved: int = 0
    ) -> list[Tensor]:
        """The outputs, the final states and the operands' gradients."""
        results = [allocate() for allocate in self.allocators]
        addresses = list(map(Tensor.data_ptr, (*given, *results)))
        if 0 in addresses:
            raise ValueError("a tensor's storage has been freed")
        self.launch(division, addresses, lengths, saved)
        return results

    def infer(self, given: Sequence[Tensor], lengths: Tensor | None, saved: Tensor | None) -> tuple:
        """The `Runner` of a kernel that saves nothing."""
        return self.run(self.divided(), given, lengths), saved
