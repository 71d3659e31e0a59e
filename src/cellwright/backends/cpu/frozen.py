"""Inference with weights that are packed once."""

from __future__ import annotations

from collections.abc import Sequence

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
        (kernel,) = program.kernels.usual
        layout = kernel.layout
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
        inputs = [memory.allocate(1, 1, width) for width in layout.plan.recurrence.input_widths]
        given = [*inputs, *(memory.allocate(1, width) for width in layout.state_widths), *prepared]
        call = PreparedCall(kernel, given, False, None, self.packed)
        call.run(call.divided(), given, torch.zeros(1, dtype=torch.int64, device="cpu"))  # it only packs

    def forward(self, example: Sequence[Tensor], reverse: bool, packed_steps: int | None) -> Runner:
        return PreparedCall(self.kernel, example, reverse, packed_steps, self.packed, packs=False).infer
