"""Inference with weights that are packed once."""

from __future__ import annotations

import functools
from array import array
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cellwright.backends.cpu import memory, threads
from cellwright.backends.cpu.kernel import Shape
from cellwright.backends.cpu.precisions import available_precision
from cellwright.backends.cpu.programs import Inference, Tensors
from cellwright.backends.rows import dense_rows


class Frozen:
    """One recurrence with a private copy of its operands."""

    def __init__(self, program: Inference, operands: Tensors) -> None:
        layout, target = program.kernel.layout, program.kernel.target
        if layout.precision.trailer and len(dict(layout.packings.keys())) < len(layout.packings):
            # One matrix is used both ways round, and cannot have scales along both axes.
            program = Inference(layout.plan.recurrence, (target, available_precision("bfloat16", target)))
            layout = program.kernel.layout
        self.program, self.precision = program, layout.precision.name
        self.packed = memory.allocate(layout.packed_floats)
        # Matrices are no longer needed, but for their shapes.
        self.stand_ins = [o.clone() if o.dim() == 1 else o.new_zeros(()).expand(o.shape) for o in operands]
        prepared = list(operands)
        for operand, transposed in layout.packings:
            prepared[operand] = layout.precision.prepare(operands[operand], transposed)
        tensors, shape = [*self.blank_tensors(1, 1), *map(dense_rows, prepared)], program.shape(1, 1, 1)
        arguments = program.kernel.arguments(tensors, shape, False, packed=self.packed)
        program.kernel.launch(arguments, shape, torch.zeros(1, dtype=torch.int64, device="cpu"))

    def blank_tensors(self, steps: int, batch: int) -> list[Tensor]:
        layout = self.program.kernel.layout
        inputs = [memory.allocate(steps, batch, width) for width in layout.plan.recurrence.input_widths]
        return self.program.tensors(inputs, [memory.allocate(batch, w) for w in layout.state_widths])[0]

    def arguments(self, tensors: list[Tensor], shape: Shape, reverse: bool) -> array:
        return self.program.kernel.arguments(tensors + self.stand_ins, shape, reverse, 0, self.packed, False)

    def run(self, inputs: Tensors, states: Tensors, lengths: Tensor | None, reverse: bool) -> list[Tensor]:
        tensors, results = self.program.tensors(inputs, states)
        shape = self.program.shape(*inputs[0].shape[:2], threads.available())
        self.program.kernel.launch(self.arguments(tensors, shape, reverse), shape, lengths)
        return results


class Chain:
    """Frozen recurrences of one input and one output, each feeding the next, with the least Python between."""

    def __init__(self, links: Sequence[Frozen]) -> None:
        self.links, layout = links, links[0].program.kernel.layout
        (self.input_width,), self.state_widths = layout.plan.recurrence.input_widths, layout.state_widths
        self.addresses = slice(layout.word("input", 0), layout.word("operand", 0), 3)
        self.calls = functools.lru_cache(maxsize=256)(self._calls)

    def _calls(self, shape: torch.Size, thread_count: int) -> Any:
        """All that calls of one shape share: the states' shapes, the output's, and each kernel's arguments."""
        if len(shape) != 3 or shape[2] != self.input_width or 0 in shape:
            return None
        steps, batch, _ = shape
        calls = []
        for number, link in enumerate(self.links):
            divided = link.program.shape(steps, batch, thread_count)
            arguments = link.arguments(link.blank_tensors(1, batch), divided, False)
            offsets = [4 * number * batch * width for width in self.state_widths] * 2
            calls.append((link.program.kernel.launch, arguments, divided, offsets))
        state_shapes = [(len(self.links), batch, width) for width in self.state_widths]
        return state_shapes, (steps, batch, self.state_widths[0]), calls

    def run(self, x: Tensor, states: Tensors | None) -> tuple[Tensor, list[Tensor]] | None:
        """The last output and the final states, stacked as `states` are (zeros if None).

        Returns None, having run nothing, unless every tensor is plain, contiguous and rightly shaped.
        """
        prepared = self.calls(x.shape, threads.available())
        if prepared is None:
            return None
        state_shapes, output_shape, calls = prepared
        if states is None:
            states = [memory.allocate(*shape).zero_() for shape in state_shapes]
        for tensor in (x, *states):
            plain = type(tensor) is Tensor and tensor.dtype is torch.float32 and tensor.is_cpu
            if not (
                plain and tensor.layout is torch.strided and tensor.is_contiguous() and not tensor.is_neg()
            ):
                return None
        initial = [state.data_ptr() for state in states]
        if [state.shape for state in states] != state_shapes or 0 in initial or not x.data_ptr():
            return None
        finals = [memory.allocate(*shape) for shape in state_shapes]
        starts = initial + [final.data_ptr() for final in finals]
        for launch, template, divided, offsets in calls:
            y, arguments = memory.allocate(*output_shape), template[:]
            arguments[self.addresses] = array(
                "q", [x.data_ptr(), y.data_ptr(), *map(int.__add__, starts, offsets)]
            )
            launch(arguments, divided)
            x = y
        return x, finals
