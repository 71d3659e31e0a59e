"""Runs a plan on a device: the loop in a Triton skeleton, and the large products around it in PyTorch.

The whole sequence is one chunk.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from cellwright.backends import Runner
from cellwright.backends.triton import resident, stepwise
from cellwright.backends.triton.launching import Stepper, launch
from cellwright.backends.triton.source import Source, matrix_name, name_of
from cellwright.backends.triton.target import Target, target_of
from cellwright.compiler.differentiate import Recurrence
from cellwright.compiler.plan import Place, Stage
from cellwright.compiler.schedule import schedule

Tensors = Sequence[Tensor]
variant = target_of

ONE_LAUNCH = {"element-wise": resident.elementwise, "resident": resident.resident}


def listing(recurrence: Recurrence, target: Target) -> str:
    """The Triton source of the time loop."""
    program = Inference(recurrence, target)
    return "\n".join([f"# {program.skeleton} skeleton", *(source.text for source in program.loop_sources())])


class Inference:
    def __init__(self, recurrence: Recurrence, target: Target) -> None:
        self.plan, self.target = schedule(recurrence), target
        fitting = ((name, write(self.plan, target)) for name, write in ONE_LAUNCH.items())
        self.one_launch: tuple[str, Source] | None = next(
            ((n, source) for n, source in fitting if source), None
        )
        self.steps = stepwise.stepwise(self.plan, target)
        outside = [stage for stage in (*self.plan.before, *self.plan.after) if stage.sweeps]
        self.outside = {id(stage): stepwise.all_rows(self.plan, target, stage.sweeps) for stage in outside}
        self.stepper = functools.lru_cache(maxsize=512)(
            lambda batch, device, stream: Stepper(self.steps, batch, device)
        )

    @property
    def skeleton(self) -> str:
        return self.one_launch[0] if self.one_launch else "stepwise"

    def loop_sources(self) -> list[Source]:
        return (
            [self.one_launch[1]]
            if self.one_launch
            else [self.steps.fill, *self.steps.launches, self.steps.advance]
        )

    def forward(self, example: Tensors, reverse: bool) -> Runner:
        return functools.partial(self._run, reverse)

    def _run(
        self, reverse: bool, tensors: Tensors, lengths: Tensor | None, saved: Tensor | None
    ) -> tuple[list[Tensor], Any]:
        plan, recurrence, device = self.plan, self.plan.recurrence, tensors[0].device
        first_state = len(recurrence.input_widths)
        first_operand = first_state + len(recurrence.updates)
        groups = tensors[:first_state], tensors[first_state:first_operand], tensors[first_operand:]
        with _on(device):
            named = self._arguments(*groups, lengths, saved)
            named["reverse"] = int(reverse)
            self._run_at_once(plan.before, named)
            plane = self._run_loop(named, device)
            self._run_at_once(plan.after, named)
            outputs = [named[f"output{index}"] for index in range(len(recurrence.outputs))]
            finals = [named[f"state{index}"][plane].clone() for index in range(len(recurrence.updates))]
            return [*outputs, *finals, *self._gradients(named)], saved

    def _arguments(
        self,
        inputs: Tensors,
        states: Tensors,
        operands: Tensors,
        lengths: Tensor | None,
        saved: Tensor | None,
    ) -> dict[str, Any]:
        """Everything that a kernel may ask for, by name."""
        like, recurrence = inputs[0], self.plan.recurrence
        steps, batch, _ = like.shape
        named: dict[str, Any] = {"steps": steps, "batch": batch}
        named["lengths"] = (
            like.new_full([batch], steps, dtype=torch.int64) if lengths is None else lengths.to(like.device)
        )
        for index, x in enumerate(inputs):
            named |= {
                f"input{index}": x,
                f"input{index}_step_stride": x.stride(0),
                f"input{index}_row_stride": x.stride(1),
            }
        named |= {f"state{index}": torch.stack([state, state]) for index, state in enumerate(states)}
        named |= {f"vector{index}": operand for index, operand in enumerate(operands) if operand.dim() == 1}
        for product in self.plan.products():
            matrix = (operands[product.operand].t() if product.transposed else operands[product.operand]).to(
                self.target.dtype
            )
            in_kernel = any(product in stage.products for stage in self.plan.loop)
            if in_kernel:
                named[matrix_name(product)] = matrix.clone(memory_format=torch.contiguous_format)
            named.setdefault(matrix_name(product), matrix)
        named |= {
            f"output{i}": like.new_empty(steps, batch, node.width)
            for i, node in enumerate(recurrence.outputs)
        }
        for buffer in self.plan.temporaries:
            named[name_of(buffer)] = like.new_empty(
                batch * (1 if buffer.space == "step" else steps), buffer.width
            )
        if recurrence.saved_widths and saved is not None:
            starts = _saved_starts(recurrence.saved_widths, steps * batch)
            for index, width in enumerate(recurrence.saved_widths):
                named[f"saved{index}"] = saved.narrow(0, starts[index], steps * batch * width).view(-1, width)
        return named

    def _run_loop(self, named: dict[str, Any], device: torch.device) -> int:
        """Returns the plane that holds the final states."""
        if one_launch := self.one_launch:
            try:
                launch(one_launch[1], named["batch"], named)
                return 1
            except OutOfResources:  # raised before anything runs
                self.one_launch = None
        on_device = device.type == "cuda" and not self.target.interpreted
        if (
            on_device and torch.cuda.is_current_stream_capturing()
        ):  # the user's own graph records every launch
            Stepper(self.steps, named["batch"], device).run(named, replay=False)
        else:
            stream = torch.cuda.current_stream().cuda_stream if on_device else None
            self.stepper(named["batch"], device, stream).run(named, replay=on_device)
        return named["steps"] % 2

    def _run_at_once(self, stages: list[Stage], named: dict[str, Any]) -> None:
        for stage in stages:
            for product in stage.products:
                rows = _columns(named, product.source, self.plan.sizes(product)[0])
                self._multiply(rows, named[matrix_name(product)], named[name_of(product.target.buffer)])
            if stage.sweeps:
                launch(self.outside[id(stage)], named["steps"] * named["batch"], named)

    def _gradients(self, named: dict[str, Any]) -> list[Tensor]:
        gradients: dict[int, Tensor] = {}
        for operand, left, right in self.plan.gradients:
            shape = self.plan.recurrence.operand_shapes[operand]
            rows = _columns(named, right, shape[-1])
            share = rows.sum(0) if left is None else self._multiply(_columns(named, left, shape[0]).t(), rows)
            gradients[operand] = gradients[operand] + share if operand in gradients else share
        return [gradients[operand] for operand in sorted(gradients)]

    def _multiply(self, left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
        """Narrow factors, but a float32 sum and result."""
        left, right = left.to(self.target.dtype), right.to(self.target.dtype)
        if left.dtype == torch.float32 or not left.is_cuda:
            return torch.mm(left.float(), right.float(), out=out)
        return torch.mm(left, right, out_dtype=torch.float32, out=out)


def _columns(named: dict[str, Any], place: Place, width: int) -> Tensor:
    return named[name_of(place.buffer)].narrow(1, place.start, width)


def _saved_starts(widths: Sequence[int], rows: int) -> list[int]:
    """Each buffer starts on a 16-byte boundary."""
    return list(accumulate((rows * (width + -width % 4) for width in widths), initial=0))


@contextlib.contextmanager
def _on(device: torch.device) -> Iterator[None]:
    # The interpreter computes with NumPy, which would warn of what happens in masked lanes.
    place = torch.cuda.device(device) if device.type == "cuda" else np.errstate(all="ignore")
    with place, torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


class Training:
    """What is saved is one flat tensor, with one buffer after another."""

    def __init__(self, forward: Recurrence, backward: Recurrence, target: Target) -> None:
        self.ahead, self.back = Inference(forward, target), Inference(backward, target)
        self.saved_widths = forward.saved_widths

    @staticmethod
    def saved_floats(widths: Sequence[int], rows: int) -> int:
        return _saved_starts(widths, rows)[-1] + 1

    def forward(self, example: Tensors, reverse: bool) -> Runner:
        ahead = self.ahead.forward(example, reverse)
        floats = self.saved_floats(self.saved_widths, example[0].shape[0] * example[0].shape[1])
        return lambda tensors, lengths, saved: ahead(
            tensors, lengths, tensors[0].new_empty(floats) if saved is None else saved
        )

    def backward(self, example: Tensors, reverse: bool) -> Runner:
        back = self.back.forward(example, not reverse)
        return lambda tensors, lengths, saved: back(
            tensors, lengths, saved.clone() if saved.data_ptr() % 16 else saved
        )
