"""One compiled recurrence, and calls of it that are prepared once for each layout of tensors."""

from __future__ import annotations

import contextlib
import functools
import itertools
import time
from array import array
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from llvmlite import ir
from torch import Tensor

from cellwright.backends.cpu import jit, memory, products, threads
from cellwright.backends.cpu.builder import Function
from cellwright.backends.cpu.crowding import Crowding
from cellwright.backends.cpu.division import Shares, Work, chunk_steps, divide
from cellwright.backends.cpu.layout import Header, Layout
from cellwright.backends.cpu.lowering import Program, lower, without_sizes
from cellwright.backends.cpu.narrow_skeleton import NarrowSkeleton
from cellwright.backends.cpu.precisions import Precision
from cellwright.backends.cpu.skeleton import Skeleton
from cellwright.backends.cpu.target import Target
from cellwright.compiler.plan import Plan

_SCRATCH, _PACKED, _SAVED, _ORDER, _LENGTHS, _STEP_STARTS = map(
    Header._fields.index, ("scratch", "packed", "saved", "order", "lengths", "step_starts")
)
_ADDRESSES = len(Header._fields)
# Dot products with a matrix's rows are nearly as quick as packed panels; sums of its rows are not.
_MAX_UNPACKED_ROWS, _MAX_UNPACKED_ROWS_TRANSPOSED = 16, 40


class Kernel:
    def __init__(self, plan: Plan, target: Target, precision: Precision) -> None:
        self.layout = layout = Layout(plan, precision, target.lanes)
        self.target = target
        self.works = [Work.of(layout)]  # of every kernel that must share this one's teams
        program, sizes = without_sizes(lower(layout)) if plan.recurrence.resizable else (lower(layout), [])
        self.sizes = array("q", sizes)
        self._library = _load(program, target, precision)
        self.address: int = self._library["kernel"]
        self.entry = threads.Entry(self.address)
        self._height = max((product.height for product in plan.products()), default=1)
        transposed = all(product.transposed for product in plan.products())
        self._max_unpacked = _MAX_UNPACKED_ROWS_TRANSPOSED if transposed else _MAX_UNPACKED_ROWS

    def gains_by_packing(self, rows: int) -> bool:
        """Whether a call of so many rows uses each weight often enough. Narrow weights exist only packed."""
        return rows * self._height > self._max_unpacked or self.layout.precision.per_word > 1


def emit_kernel(program: Program, target: Target) -> ir.Module:
    """A module with the function `kernel(arguments, thread, threads)`."""
    module = ir.Module("kernel")
    with (
        Function(module, "kernel", "pii") as code,
        contextlib.nullcontext() if program.keeps_denormals else threads.flushing_denormals(code, target),
    ):
        (NarrowSkeleton if program.narrow else Skeleton)(code, program, target).emit()
    return module


@functools.lru_cache(maxsize=64)
def _load(program: Program, target: Target, precision: Precision) -> Any:
    imports = {name: products.runtime(target, precision)[name] for name in products.EXPORTS}
    imports["barrier"] = threads.runtime(target)["barrier"]
    emit = functools.partial(emit_kernel, program, target)
    return jit.load(f"{program}\n{precision.name}", emit, target, ["kernel"], imports)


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
    Results are dense, unless examples of them follow the operands.
    """

    def __init__(
        self,
        kernel: Kernel,
        given: Sequence[Tensor],
        reverse: bool,
        packed_steps: int | None = None,
        packed: Tensor | None = None,
        packs: bool = True,
    ) -> None:
        self.kernel, layout = kernel, kernel.layout
        rows = given[0].shape[0], given[0].shape[1]
        self.steps, self.batch = packed_steps or rows[0], given[layout.first_tensor["initial"]].shape[0]
        self.rows, self.is_packed = rows[0] * rows[1], packed_steps is not None
        self.result_shapes = layout.result_shapes(rows, self.batch)
        self.order = array("q", range(self.batch))
        if packed is None and not kernel.gains_by_packing(self.rows):
            packs = False
        self.packed_floats = layout.packed_floats if packed is None and packs else 0
        # The arguments that point into the scratch, with their offsets in floats.
        self.in_scratch = [(_SCRATCH, self.packed_floats), *[(_PACKED, 0)] * (packed is None and packs)]
        packed_address = 0 if packed is None else packed.data_ptr()
        order, sizes = self.order.buffer_info()[0], kernel.sizes.buffer_info()[0]
        self.header = [kernel.address, 0, packed_address, 0, order, 0, 0, sizes, packs, reverse]
        strides = [tensor.stride() for tensor in given]
        dense = self.result_shapes[len(given) - layout.first_tensor["output"] :]
        strides += [(s[1] * s[2], s[2], 1) if len(s) == 3 else s[-1:] for s in dense]
        if self.is_packed:  # a row's number is its step's start plus its sequence's
            stacks = [
                len(s) == 3 and (i >= len(given) or given[i].shape[1] == 1) for i, s in enumerate(strides)
            ]
            strides = [(s[0], s[0]) if stack else s for s, stack in zip(strides, stacks, strict=True)]
        self.strides = [word for stride in strides for word in (0, *stride, 0)[:3]]
        self.addresses = slice(_ADDRESSES, _ADDRESSES + len(self.strides), 3)
        self.allocators: list[Callable[[], Tensor]] = list(map(memory.allocator, self.result_shapes))
        # A narrow kernel's sweeps read matrices, and know no stride between their rows.
        first = layout.first_tensor["parameter"] if layout.plan.sequences > 1 else len(given)
        self.strided = [index for index in range(first, len(given)) if not given[index].is_contiguous()]
        self.divisions: dict[tuple[int, int | None], Division] = {}

    def divided(self, teams: int | None = None) -> Division:
        """For the present number of threads. A backward pass gives its forward pass's `teams`."""
        key = threads.available(), teams
        return self.divisions.get(key) or self.divisions.setdefault(key, self.divide(*key))

    def divide(self, thread_count: int, teams: int | None = None) -> Division:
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
        of_group, of_thread = layout.group_floats(slots, chunk), layout.thread_scratch(slots * chunk)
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
        for word, offset in self.in_scratch:
            arguments[word] = start + 4 * offset
        if lengths is not None:
            length_of, teams = lengths.tolist().__getitem__, division.teams
            longest_first = sorted(self.order, key=length_of, reverse=True)
            order = array("q", [sequence for team in range(teams) for sequence in longest_first[team::teams]])
            sorted_lengths = array("q", map(length_of, order))
            arguments[_ORDER], arguments[_LENGTHS] = order.buffer_info()[0], sorted_lengths.buffer_info()[0]
            if self.is_packed:
                ended = Counter(sorted_lengths)
                running = itertools.accumulate(
                    (-ended[step] for step in range(1, self.steps)), initial=self.batch
                )
                starts = array("q", itertools.accumulate(running, initial=0))
                arguments[_STEP_STARTS] = starts.buffer_info()[0]
        threads.launch(self.kernel.entry, arguments.buffer_info()[0], division.threads, self.kernel.target)

    def run(
        self, division: Division, given: Sequence[Tensor], lengths: Tensor | None, saved: int = 0
    ) -> list[Tensor]:
        """The outputs, the final states and the operands' gradients."""
        if self.strided:
            given = [each.contiguous() if i in self.strided else each for i, each in enumerate(given)]
        results = [allocate() for allocate in self.allocators]
        addresses = list(map(Tensor.data_ptr, (*given, *results)))
        if 0 in addresses:
            raise ValueError("a tensor's storage has been freed")
        self.launch(division, addresses, lengths, saved)
        return results

    def infer(self, given: Sequence[Tensor], lengths: Tensor | None, saved: Tensor | None) -> tuple:
        """The `Runner` of a kernel that saves nothing."""
        return self.run(self.divided(), given, lengths), saved
