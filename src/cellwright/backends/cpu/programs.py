"""Runs recurrences on tensors: allocates the results, divides the work and calls the kernels.

Callers have checked dtypes, devices and shapes. Steps and batch are at least one.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from cellwright.backends.cpu import jit, memory, threads
from cellwright.backends.cpu.division import divide
from cellwright.backends.cpu.kernel import Kernel, Shape
from cellwright.backends.cpu.layout import Layout, Record
from cellwright.backends.cpu.precisions import PRECISIONS, Precision
from cellwright.backends.cpu.products import LINE
from cellwright.backends.cpu.skeleton import emit_kernel
from cellwright.backends.cpu.target import Target, host
from cellwright.compiler.differentiate import Recurrence
from cellwright.compiler.schedule import schedule

Variant = tuple[Target, Precision]
Lengths = Tensor | None


def variant(precision: str, device: torch.device) -> Variant:
    """What kernels are built for. Without instructions for a narrow precision, float32 is fastest."""
    target = host()
    return target, PRECISIONS[precision if precision in target.precisions else "float32"]


def listing(recurrence: Recurrence, variant: Variant) -> str:
    """The generated code, as LLVM IR."""
    target, precision = variant
    return str(
        jit.optimise(emit_kernel(Layout(schedule(recurrence), precision, target.lanes), target), target)
    )


def _rows(tensor: Tensor) -> Tensor:
    """The tensor with a dense last axis. A broadcast leading axis stays one: `sum().backward()` sends those."""
    if tensor.is_neg() or not tensor.data_ptr():
        tensor = tensor.clone()
    if tensor.stride(-1) == 1:
        return tensor
    distinct = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride()[:-1])]
    return distinct.contiguous().expand(tensor.shape)


def _sequences(widths: Sequence[int], steps: int, batch: int, lengths: Lengths) -> list[Tensor]:
    tensors = [memory.allocate(steps, batch, width) for width in widths]
    return tensors if lengths is None else [tensor.zero_() for tensor in tensors]


class Inference:
    def __init__(self, recurrence: Recurrence, variant: Variant) -> None:
        self.kernel = Kernel(schedule(recurrence), *variant)
        self.output_widths = [node.width for node in recurrence.outputs]
        self.state_widths = self.kernel.layout.state_widths
        self.works = [self.kernel.work]
        self.shape = functools.lru_cache(maxsize=64)(self._shape)

    def _shape(self, steps: int, batch: int, thread_count: int, teams: int | None = None) -> Shape:
        division = divide(self.works, steps, batch, thread_count, self.kernel.target.lanes, teams)
        return self.kernel.shape(steps, batch, division)

    def tensors(
        self, inputs: Sequence[Tensor], states: Sequence[Tensor], lengths: Lengths
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The kernel's tensors up to the operands, and the results among them."""
        steps, batch, _ = inputs[0].shape
        outputs = _sequences(self.output_widths, steps, batch, lengths)
        finals = [memory.allocate(batch, width) for width in self.state_widths]
        return [*map(_rows, inputs), *outputs, *map(_rows, states), *finals], outputs + finals

    def run(
        self,
        inputs: Sequence[Tensor],
        states: Sequence[Tensor],
        operands: Sequence[Tensor],
        lengths: Lengths,
        reverse: bool,
    ) -> list[Tensor]:
        """The outputs, then the final states."""
        tensors, results = self.tensors(inputs, states, lengths)
        shape = self.shape(*inputs[0].shape[:2], threads.available())
        self.kernel([*tensors, *map(_rows, operands)], shape, lengths, reverse)
        return results


class Frozen:
    """Inference with a private copy of the operands, packed once."""

    def __init__(self, program: Inference, operands: Sequence[Tensor]) -> None:
        self.program, layout = program, program.kernel.layout
        self.packed = memory.allocate(layout.packed_floats)
        self.operands = [operand.clone() if operand.dim() == 1 else self.packed[:0] for operand in operands]
        inputs = [torch.zeros(1, 1, width) for width in layout.plan.recurrence.input_widths]
        tensors, _ = program.tensors(inputs, [torch.zeros(1, width) for width in layout.state_widths], None)
        prepared = list(operands)
        for operand, transposed in layout.packings:
            prepared[operand] = layout.precision.prepare(operands[operand], transposed)
        program.kernel(
            [*tensors, *map(_rows, prepared)], program.shape(1, 1, 1), None, False, packed=self.packed
        )

    def run(
        self, inputs: Sequence[Tensor], states: Sequence[Tensor], lengths: Lengths, reverse: bool
    ) -> list[Tensor]:
        program = self.program
        tensors, results = program.tensors(inputs, states, lengths)
        shape = program.shape(*inputs[0].shape[:2], threads.available())
        program.kernel(tensors + self.operands, shape, lengths, reverse, packed=self.packed, packs=False)
        return results


class Training:
    """What the forward kernel saves is one flat tensor: a line that holds the number of teams, then the rows."""

    def __init__(self, forward: Recurrence, backward: Recurrence, variant: Variant) -> None:
        self.ahead, self.back = Inference(forward, variant), Inference(backward, variant)
        self.ahead.works += self.back.works

    @staticmethod
    def saved_floats(widths: Sequence[int], rows: int) -> int:
        return LINE + rows * Record(enumerate(widths)).stride

    def forward(
        self,
        inputs: Sequence[Tensor],
        states: Sequence[Tensor],
        operands: Sequence[Tensor],
        lengths: Lengths,
        reverse: bool,
        saved: Tensor | None = None,
    ) -> tuple[list[Tensor], Tensor]:
        """The outputs and final states, and what `backward` needs."""
        steps, batch, _ = inputs[0].shape
        tensors, results = self.ahead.tensors(inputs, states, lengths)
        if saved is None:
            rows = steps * batch if lengths is None else sum(lengths.tolist())
            saved = memory.allocate(LINE + rows * self.ahead.kernel.layout.records["saved"].stride)
        shape = self.ahead.shape(steps, batch, threads.available())
        ctypes.c_float.from_address(saved.data_ptr()).value = shape.teams
        self.ahead.kernel(
            [*tensors, *map(_rows, operands)], shape, lengths, reverse, saved.data_ptr() + 4 * LINE
        )
        return results, saved

    def backward(
        self,
        inputs: Sequence[Tensor],
        final_gradients: Sequence[Tensor],
        operands: Sequence[Tensor],
        lengths: Lengths,
        reverse: bool,
        saved: Tensor,
    ) -> tuple[list[Tensor], dict[int, Tensor]]:
        """`inputs` end with the outputs' gradients. Returns the backward loop's results, and operands' gradients."""
        layout = self.back.kernel.layout
        tensors, results = self.back.tensors(inputs, final_gradients, lengths)
        gradients = {
            i: memory.allocate(*layout.shapes[i][::-1]).t()
            if i in layout.turned
            else memory.allocate(*layout.shapes[i])
            for i in layout.gradients
        }
        teams = int(ctypes.c_float.from_address(saved.data_ptr()).value)
        steps, batch, _ = inputs[0].shape
        rows = steps * batch if lengths is None else sum(lengths.tolist())
        if not 1 <= teams <= batch or saved.numel() < LINE + rows * layout.records["saved"].stride:
            raise ValueError("saved is not what the forward pass returned")
        shape = self.back.shape(steps, batch, threads.available(), teams)
        tensors += *map(_rows, operands), *gradients.values()
        self.back.kernel(tensors, shape, lengths, not reverse, saved.data_ptr() + 4 * LINE)
        return results, gradients
