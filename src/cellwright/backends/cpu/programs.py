"""Runs recurrences on tensors: allocates the results, divides the work and calls the kernels.

Callers have checked dtypes, devices, shapes and lengths. Steps and batch are at least one.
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
from cellwright.backends.cpu.precisions import Precision, available_precision
from cellwright.backends.cpu.products import LINE
from cellwright.backends.cpu.skeleton import emit_kernel
from cellwright.backends.cpu.target import Target, host
from cellwright.backends.rows import dense_rows
from cellwright.compiler.differentiate import Recurrence
from cellwright.compiler.schedule import schedule

Variant = tuple[Target, Precision]
Tensors = Sequence[Tensor]


def variant(precision: str, device: torch.device) -> Variant:
    """What kernels are built for."""
    if device.type != "cpu":
        raise ValueError(f"the cpu back end cannot run on {device}")
    target = host()
    return target, available_precision(precision, target)


def listing(recurrence: Recurrence, variant: Variant) -> str:
    """The generated code, as LLVM IR."""
    target, precision = variant
    layout = Layout(schedule(recurrence), precision, target.lanes)
    return str(jit.optimise(emit_kernel(layout, target), target))


class Inference:
    def __init__(self, recurrence: Recurrence, variant: Variant) -> None:
        self.kernel = Kernel(schedule(recurrence), *variant)
        self.output_widths = [node.width for node in recurrence.outputs]
        self.works = [self.kernel.work]
        self.shape = functools.lru_cache(maxsize=256)(self._shape)

    def _shape(self, steps: int, batch: int, thread_count: int, teams: int | None = None) -> Shape:
        division = divide(self.works, steps, batch, thread_count, self.kernel.target.lanes, teams)
        return self.kernel.shape(steps, batch, division)

    def tensors(self, inputs: Tensors, states: Tensors) -> tuple[list[Tensor], list[Tensor]]:
        """The kernel's tensors up to the operands, and the results among them."""
        steps, batch, _ = inputs[0].shape
        outputs = [memory.allocate(steps, batch, width) for width in self.output_widths]
        finals = [memory.allocate(batch, width) for width in self.kernel.layout.state_widths]
        return [*map(dense_rows, inputs), *outputs, *map(dense_rows, states), *finals], outputs + finals

    def run(
        self, inputs: Tensors, states: Tensors, operands: Tensors, lengths: Tensor | None, reverse: bool
    ) -> list[Tensor]:
        """The outputs, then the final states."""
        tensors, results = self.tensors(inputs, states)
        tensors += map(dense_rows, operands)
        shape = self.shape(*inputs[0].shape[:2], threads.available())
        self.kernel.launch(self.kernel.arguments(tensors, shape, reverse), shape, lengths)
        return results


class Training:
    """What is saved is one flat tensor: a cache line that holds the number of teams, then the rows."""

    def __init__(self, forward: Recurrence, backward: Recurrence, variant: Variant) -> None:
        self.ahead, self.back = Inference(forward, variant), Inference(backward, variant)
        self.ahead.works += self.back.works

    @staticmethod
    def saved_floats(widths: Sequence[int], rows: int) -> int:
        return LINE + rows * Record(enumerate(widths)).stride

    def _floats_used(self, steps: int, batch: int, lengths: Tensor | None) -> int:
        rows = steps * batch if lengths is None else sum(lengths.tolist())
        return LINE + rows * self.ahead.kernel.layout.records["saved"].stride

    def forward(
        self,
        inputs: Tensors,
        states: Tensors,
        operands: Tensors,
        lengths: Tensor | None,
        reverse: bool,
        saved: Tensor | None = None,
    ) -> tuple[list[Tensor], Tensor]:
        """The outputs and final states, and what `backward` needs."""
        (steps, batch, _), kernel = inputs[0].shape, self.ahead.kernel
        tensors, results = self.ahead.tensors(inputs, states)
        tensors += map(dense_rows, operands)
        if saved is None:
            saved = memory.allocate(self._floats_used(steps, batch, lengths))
        shape = self.ahead.shape(steps, batch, threads.available())
        ctypes.c_float.from_address(saved.data_ptr()).value = shape.teams
        kernel.launch(kernel.arguments(tensors, shape, reverse, saved.data_ptr() + 4 * LINE), shape, lengths)
        return results, saved

    def backward(
        self,
        inputs: Tensors,
        final_gradients: Tensors,
        operands: Tensors,
        lengths: Tensor | None,
        reverse: bool,
        saved: Tensor,
    ) -> tuple[list[Tensor], dict[int, Tensor]]:
        """The backward loop's results, and the operands' gradients. `inputs` end with the outputs' gradients."""
        (steps, batch, _), kernel = inputs[0].shape, self.back.kernel
        whole = (
            saved.dtype is torch.float32
            and saved.is_cpu
            and saved.numel() >= self._floats_used(steps, batch, lengths)
        )
        teams = ctypes.c_float.from_address(saved.data_ptr()).value if whole else 0
        if not 1 <= teams <= batch:
            raise ValueError("saved is not what the forward pass returned")
        tensors, results = self.back.tensors(inputs, final_gradients)
        shapes, turned = kernel.layout.shapes, kernel.layout.turned
        gradients = {
            i: memory.allocate(*shapes[i][::-1]).t() if i in turned else memory.allocate(*shapes[i])
            for i in kernel.layout.gradients
        }
        tensors += *map(dense_rows, operands), *gradients.values()
        shape = self.back.shape(steps, batch, threads.available(), int(teams))
        kernel.launch(
            kernel.arguments(tensors, shape, not reverse, saved.data_ptr() + 4 * LINE), shape, lengths
        )
        return results, gradients
