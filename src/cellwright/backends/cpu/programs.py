"""The CPU's side of the interface that `cellwright.backends` describes."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from cellwright.backends import LARGE_BATCH, Runner
from cellwright.backends.cpu import jit, memory, narrow, sharing
from cellwright.backends.cpu.kernel import Kernel, PreparedCall, emit_kernel
from cellwright.backends.cpu.layout import Layout, Record, checkpoint_floats
from cellwright.backends.cpu.lowering import lower
from cellwright.backends.cpu.precisions import Precision, available_precision
from cellwright.backends.cpu.products import LINE
from cellwright.backends.cpu.target import Target, host
from cellwright.backends.failures import building
from cellwright.compiler import graph
from cellwright.compiler.differentiate import Recurrence
from cellwright.compiler.locks import cached_property
from cellwright.compiler.plan import Plan
from cellwright.compiler.replay import schedule_training, split_saves
from cellwright.compiler.schedule import schedule

Variant = tuple[Target, Precision]

READS_PACKED = True
_MAX_SUMMED_FLOATS = 600


def variant(precision: str, device: torch.device) -> Variant:
    if device.type != "cpu":
        raise ValueError(f"the cpu back end cannot run on {device}")
    target = host()
    return target, available_precision(precision, target)


def obstacle(device: torch.device) -> str | None:
    return None if device.type == "cpu" else f"its tensors are on {device}"


def listing(recurrence: Recurrence, variant: Variant) -> str:
    """The generated code, as LLVM IR."""
    target, precision = variant
    layout = Layout(schedule(recurrence), precision, target.lanes)
    return str(jit.optimise(emit_kernel(lower(layout), target), target))


def saved_floats(forward: Recurrence, steps: int, batch: int) -> int:
    widths, checkpoints = forward.saved_widths, 0
    if split := split_saves(forward):
        widths = tuple(node.size for node in split.kept)
        states = [forward.updates[index].size for index in split.states]
        checkpoints = checkpoint_floats(states, split.interval, steps, batch)
    return LINE + checkpoints + steps * batch * Record(enumerate(widths)).stride


class _Kernels:
    """The kernels of some passes, built when they are first needed. A narrow step has two kinds."""

    def __init__(self, plans: Sequence[Plan], variant: Variant) -> None:
        (self.target, self.precision), self.plans = variant, plans
        for plan in plans:
            sharing.split_reductions(plan)

    def _built(self, plans: Sequence[Plan]) -> list[Kernel]:
        with building(key=plans[0].recurrence):
            kernels = [Kernel(plan, self.target, self.precision) for plan in plans]
        kernels[0].works = [kernel.works[0] for kernel in kernels]
        return kernels

    @cached_property
    def usual(self) -> list[Kernel]:
        return self._built(self.plans)

    @cached_property
    def _narrow(self) -> list[Kernel]:
        return self._built(self._narrow_plans)

    @cached_property
    def _narrow_plans(self) -> list[Plan]:
        loops, narrows = [plan.recurrence for plan in self.plans], self.precision.per_word > 1
        if (narrows and self.plans[0].products()) or not all(map(narrow.can_plan, self.plans)):
            return []
        return [narrow.plan_narrow(loop, self.target.lanes) for loop in loops]

    @cached_property
    def _narrow_is_quicker(self) -> list[bool]:
        """For a small batch, and for a large one. Telling no more apart keeps compilations few."""
        plans, lanes = self._narrow_plans, self.target.lanes
        counts = 2, min(lanes, 3 * LARGE_BATCH // 2)
        return [bool(plans) and narrow.is_quicker(plans, self.plans, count, lanes) for count in counts]

    def for_batch(self, batch: int) -> list[Kernel]:
        return self._narrow if self._narrow_is_quicker[batch >= LARGE_BATCH] else self.usual

    def prepare(
        self, number: int, example: Sequence[Tensor], reverse: bool, packed_steps: int | None
    ) -> PreparedCall:
        batch = example[len(self.plans[number].recurrence.input_widths)].shape[0]
        return PreparedCall(self.for_batch(batch)[number], example, reverse, packed_steps)


class Inference:
    def __init__(self, recurrence: Recurrence, variant: Variant) -> None:
        self.kernels = _Kernels([schedule(recurrence)], variant)

    def fall_back(self, backward: bool = False) -> bool:
        return False

    def forward(self, example: Sequence[Tensor], reverse: bool, packed_steps: int | None) -> Runner:
        return self.kernels.prepare(0, example, reverse, packed_steps).infer


def _counting_saved(call: PreparedCall) -> Callable[[Tensor | None], int]:
    """From a call's lengths to the floats that it saves."""
    count = functools.partial(call.kernel.layout.saved_floats, call.steps, call.batch)
    most = count(call.rows)
    return lambda lengths: LINE + (most if lengths is None else count(sum(lengths.tolist())))


class Training:
    """What is saved starts with a cache line that holds the number of teams."""

    def __init__(self, forward: Recurrence, backward: Recurrence, variant: Variant) -> None:
        shapes = backward.operand_shapes
        if not any(node.op == "product" and node.recurrent for node in graph.ordered(backward.updates)):
            # The loop then has the cache to itself, and a large gradient is best summed there.
            backward = backward.with_accumulators(
                lambda i: len(shapes[i]) == 1 and shapes[i][0] > _MAX_SUMMED_FLOATS
            )
        self.kernels = _Kernels(schedule_training(forward, backward), variant)

    def build(self, batch: int) -> None:
        self.kernels.for_batch(batch)

    def fall_back(self, backward: bool = False) -> bool:
        return False

    def forward(self, example: Sequence[Tensor], reverse: bool, packed_steps: int | None) -> Runner:
        call = self.kernels.prepare(0, example, reverse, packed_steps)
        floats_used = _counting_saved(call)

        def run(tensors: Sequence[Tensor], lengths: Tensor | None, saved: Tensor | None) -> tuple:
            saved = memory.borrow(floats_used(lengths)) if saved is None else saved
            division, address = call.divided(), saved.data_ptr()
            ctypes.c_float.from_address(address).value = division.teams
            return call.run(division, tensors, lengths, address + 4 * LINE), saved

        return run

    def backward(self, example: Sequence[Tensor], reverse: bool, packed_steps: int | None) -> Runner:
        call = self.kernels.prepare(1, example, not reverse, packed_steps)
        layout, floats_used = call.kernel.layout, _counting_saved(call)
        transposed = [
            i - len(layout.gradients)
            for i, operand in enumerate(layout.gradients)
            if operand in layout.transposed_gradients
        ]

        def run(tensors: Sequence[Tensor], lengths: Tensor | None, saved: Tensor) -> tuple:
            address, whole = saved.data_ptr(), saved.numel() >= floats_used(lengths)
            teams = ctypes.c_float.from_address(address).value if whole and address else 0
            if not 1 <= teams <= call.batch:
                raise ValueError("saved is not what the forward pass returned")
            results = call.run(call.divided(int(teams)), tensors, lengths, address + 4 * LINE)
            for position in transposed:
                results[position] = results[position].t()
            return results, saved

        return run
