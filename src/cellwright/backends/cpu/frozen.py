"""Inference with weights that are packed once."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cellwright.backends import Runner
from cellwright.backends.cpu import memory, products
from cellwright.backends.cpu.kernel import Kernel, PreparedCall
from cellwright.backends.cpu.precisions import available_precision
from cellwright.backends.cpu.programs import Inference


class Frozen:
    """One recurrence with a private copy of its operands. Calls pass `stand_ins` for those."""

    def __init__(self, program: Inference, operands: Sequence[Tensor]) -> None:
        kernel, layout = program.kernel, program.kernel.layout
        if layout.precision.trailer and len(dict(layout.packings.keys())) < len(layout.packings):
            # One matrix is used both ways round, and cannot have scales along both axes.
            kernel = Kernel(layout.plan, kernel.target, available_precision("bfloat16", kernel.target))
        self.kernel, layout = kernel, kernel.layout
        self.precision, self.packed = layout.precision.name, memory.allocate(layout.packed_floats)
        prepared = [operand.contiguous() for operand in operands]
        self.stand_ins = [
            o.clone() if o.dim() == 1 else o.new_zeros(o.shape[1]).expand(o.shape) for o in prepared
        ]
        for (operand, transposed), start in layout.packings.items():
            depth, width = prepared[operand].shape[:: -1 if transposed else 1]
            start += products.appendix_start(depth, width, layout.precision)
            appendix = layout.precision.appendix(prepared[operand], transposed)
            self.packed[start : start + len(appendix)] = appendix
            prepared[operand] = layout.precision.prepare(prepared[operand], transposed)
        given = [*self.example(1, 1), *prepared]
        call = PreparedCall(kernel, given, False, None, self.packed)
        call.run(call.divided(), given, torch.zeros(1, dtype=torch.int64, device="cpu"))

    def example(self, steps: int, batch: int) -> list[Tensor]:
        """Contiguous inputs and states, never read or written."""
        layout = self.kernel.layout
        inputs = [memory.allocate(steps, batch, width) for width in layout.plan.recurrence.input_widths]
        return inputs + [memory.allocate(batch, width) for width in layout.state_widths]

    def prepare(
        self, example: Sequence[Tensor], reverse: bool, packed_steps: int | None = None
    ) -> PreparedCall:
        return PreparedCall(self.kernel, example, reverse, packed_steps, self.packed, packs=False)

    def forward(self, example: Sequence[Tensor], reverse: bool, packed_steps: int | None) -> Runner:
        return self.prepare(example, reverse, packed_steps).infer


class Chain:
    """Frozen recurrences of one input and output, each feeding the next, with the least Python between.

    Unless it is `stacked`, it has one link, and takes one step whose tensors lack their first axis.
    """

    def __init__(self, links: Sequence[Frozen], stacked: bool = True) -> None:
        self.stacked = stacked
        self.links, layout = links, links[0].kernel.layout
        (self.input_width,), self.state_widths = layout.plan.recurrence.input_widths, layout.state_widths
        self.calls = functools.lru_cache(maxsize=256)(self._calls)
        self._last: tuple[list[torch.Size], Any] = [], None  # comparing shapes is quicker than hashing them

    def _calls(self, shape: tuple[int, ...], *state_shapes: tuple[int, ...]) -> Any:
        """All that calls of one shape share; None if it is wrong."""
        if not self.stacked:
            shape, state_shapes = (1, *shape), tuple((1, *each) for each in state_shapes)
        if len(shape) != 3 or shape[2] != self.input_width or 0 in shape:
            return None
        steps, batch, _ = shape
        expected = tuple((len(self.links), batch, width) for width in self.state_widths)
        if state_shapes and state_shapes != expected:
            return None
        calls = []
        for number, link in enumerate(self.links):
            call = link.prepare([*link.example(steps, batch), *link.stand_ins], False)
            # From this link's part of each stacked state to the next link's.
            row_bytes = [4 * batch * width for width in self.state_widths if number + 1 < len(self.links)]
            calls.append((call, [operand.data_ptr() for operand in link.stand_ins], row_bytes))
        zeros = () if state_shapes else [memory.allocate(*shape).zero_() for shape in expected]
        return calls, zeros

    def run(self, x: Tensor, states: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]] | None:
        """The last output, and the final states stacked as `states` are. Without `states` they start at zero.

        Returns None, having run nothing, unless every tensor is plain, contiguous and rightly shaped.
        """
        shapes, given, float32 = [], [], torch.float32
        for tensor in (x, *states):
            if type(tensor) is not Tensor or tensor.dtype is not float32 or not tensor.is_cpu:
                return None
            if not tensor.is_contiguous() or tensor.is_neg():
                return None
            shapes.append(tensor.shape)
            given.append(tensor.data_ptr())
        last_shapes, prepared = self._last
        if shapes != last_shapes:
            self._last = shapes, (prepared := self.calls(*shapes))
        if prepared is None or 0 in given:
            return None
        calls, zeros = prepared
        finals, written = [], []
        for state in states or zeros:
            finals.append(final := torch.empty_like(state))
            written.append(final.data_ptr())
        if zeros:
            given += map(Tensor.data_ptr, zeros)
        for call, operands, row_bytes in calls:
            y = call.allocators[0]()
            call.launch(call.divided(), [*given, *operands, y.data_ptr(), *written])
            x = y  # it must live until the next kernel has run
            if row_bytes:
                given[0] = y.data_ptr()
                for index, size in enumerate(row_bytes):
                    given[index + 1] += size
                    written[index] += size
        return x, finals
