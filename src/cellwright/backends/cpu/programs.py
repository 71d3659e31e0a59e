"""The CPU's side of the interface that `cellwright.backends` describes."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor

from cellwright.backends import Runner
from cellwright.backends.cpu import jit, memory
from cellwright.backends.cpu.kernel import Kernel, PreparedCall
from cellwright.backends.cpu.layout import Layout, Record
from cellwright.backends.cpu.lowering import lower
from cellwright.backends.cpu.precisions import Precision, available_precision
from cellwright.backends.cpu.products import LINE
from cellwright.backends.cpu.skeleton import emit_kernel
from cellwright.backends.cpu.target import Target, host
from cellwright.compiler.differentiate import Recurrence
from cellwright.compiler.schedule import schedule

Variant = tuple[Target, Precision]

READS_PACKED = True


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


def saved_floats(widths: Sequence[int], rows: int) -> int:
    return LINE + rows * Record(enumerate(widths)).stride


class Inference:
    def __init__(self, recurrence: Recurrence, variant: Variant) -> None:
        self.kernel = Kernel(schedule(recurrence), *variant)

    def fall_back(self, backward: bool = False) -> bool:
        return False

    def forward(self, example: Sequence[Tensor], reverse: bool, packed_steps: int | None) -> Runner:
        return PreparedCall(self.kernel, example, reverse, packed_steps).infer


class Training:
    """What is saved is a cache line that holds the number of teams, then the rows that are not padding."""

    def __init__(self, forward: Recurrence, backward: Recurrence, variant: Variant) -> None:
        self.ahead, self.back = Kernel(schedule(forward), *variant), Kernel(schedule(backward), *variant)
        self.ahead.works += self.back.works
        self.row_floats = self.ahead.layout.records["saved"].stride

    def fall_back(self, backward: bool = False) -> bool:
        return False

    def _floats_used(self, call: PreparedCall, lengths: Tensor | None) -> int:
        return LINE + self.row_floats * (call.rows if lengths is None else sum(lengths.tolist()))

    def forward(self, example: Sequence[Tensor], reverse: bool, packed_steps: int | None) -> Runner:
        call = PreparedCall(self.ahead, example, reverse, packed_steps)

        def run(tensors: Sequence[Tensor], lengths: Tensor | None, saved: Tensor | None) -> tuple:
            saved = memory.borrow(self._floats_used(call, lengths)) if saved is None else saved
            division, address = call.divided(), saved.data_ptr()
            ctypes.c_float.from_address(address).value = division.teams
            return call.run(division, tensors, lengths, address + 4 * LINE), saved

        return run

    def backward(self, example: Sequence[Tensor], reverse: bool, packed_steps: int | None) -> Runner:
        call, layout = PreparedCall(self.back, example, not reverse, packed_steps), self.back.layout
        transposed = [
            i - len(layout.gradients)
            for i, operand in enumerate(layout.gradients)
            if operand in layout.transposed_gradients
        ]

        def run(tensors: Sequence[Tensor], lengths: Tensor | None, saved: Tensor) -> tuple:
            address, whole = saved.data_ptr(), saved.numel() >= self._floats_used(call, lengths)
            teams = ctypes.c_float.from_address(address).value if whole and address else 0
            if not 1 <= teams <= call.batch:
                raise ValueError("saved is not what the forward pass returned")
            results = call.run(call.divided(int(teams)), tensors, lengths, address + 4 * LINE)
            for position in transposed:
                results[position] = results[position].t()
            return results, saved

        return run
