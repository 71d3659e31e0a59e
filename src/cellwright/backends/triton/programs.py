"""Runs a plan on a device: the loop in a Triton skeleton, and the large products around it in PyTorch.

The whole sequence is one chunk.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cellwright.backends import Runner, is_capturing, upload
from cellwright.backends.failures import building
from cellwright.backends.triton import launching, persistent, stepwise
from cellwright.backends.triton.launching import Recorder, Stepper
from cellwright.backends.triton.products import multiply, packed
from cellwright.backends.triton.source import Source, matrix_name
from cellwright.backends.triton.stepwise import Steps
from cellwright.backends.triton.target import Target, target_of
from cellwright.compiler.differentiate import Recurrence
from cellwright.compiler.plan import Place, Plan, Product
from cellwright.compiler.schedule import schedule

Tensors = Sequence[Tensor]
variant = target_of

READS_PACKED = False

# Fastest first. Each gives None for a plan that it does not suit, but for the last, which takes any.
SKELETONS: dict[str, Callable[[Plan, Target], Source | Steps | None]] = {
    "element-wise": persistent.elementwise,
    "resident": persistent.resident,
    "per-sequence": persistent.per_sequence,
    "stepwise": stepwise.stepwise,
    "unfused": stepwise.unfused,
}

_recorders: dict[tuple[torch.device, int], Recorder] = {}


def listing(recurrence: Recurrence, target: Target) -> str:
    """The Triton source of the time loop."""
    kernels = Inference(recurrence, target).kernels
    launches = [kernels.loop] if isinstance(kernels.loop, Source) else kernels.loop.launches
    texts = [
        each.text if isinstance(each, Source) else f"{each.target} = {each.source} @ {matrix_name(each)}\n"
        for each in launches
    ]
    return "\n".join([f"# {kernels.skeleton} skeleton", *texts])


def saved_floats(forward: Recurrence, steps: int, batch: int) -> int:
    return _saved_starts(forward.saved_widths, steps * batch)[-1] + 1


def _saved_starts(widths: Sequence[int], rows: int) -> list[int]:
    """Each buffer starts on a 16-byte boundary."""
    return list(accumulate((rows * (width + -width % 4) for width in widths), initial=0))


class Kernels:
    """A recurrence in one skeleton."""

    def __init__(self, skeleton: str, plan: Plan, target: Target, loop: Source | Steps) -> None:
        self.skeleton, self.plan, self.target, self.loop = skeleton, plan, target, loop
        self.before, self.after = (
            stepwise.all_rows(plan, target, each) for each in (plan.before, plan.after)
        )
        self.wanted = set((loop if isinstance(loop, Source) else loop.fill).parameters)
        if isinstance(loop, Steps):
            self.wanted |= {matrix_name(each) for each in loop.launches if isinstance(each, Product)}
        for each in (*self.before, *self.after):
            self.wanted.update(each.parameters if isinstance(each, Source) else ())

    def run(
        self, tensors: Tensors, lengths: Tensor | None, saved: Tensor | None, reverse: bool
    ) -> list[Tensor]:
        recurrence, device = self.plan.recurrence, tensors[0].device
        first_state = len(recurrence.input_widths)
        first_operand = first_state + len(recurrence.updates)
        operands = tensors[first_operand:]
        with _on(device):
            named = self._arguments(
                tensors[:first_state], tensors[first_state:first_operand], operands, saved
            )
            steps, batch = named["steps"], named["batch"]
            named["reverse"] = int(reverse)
            named["lengths"] = (
                torch.full([batch], steps, device=device) if lengths is None else upload(lengths, device)
            )
            self._run_at_once(self.before, named, operands)
            self._run_loop(named, device)
            self._run_at_once(self.after, named, operands)
            outputs = [named[f"output{index}"] for index in range(len(recurrence.outputs))]
            finals = [named[f"state{index}"][1].clone() for index in range(len(recurrence.updates))]
            return [*outputs, *finals, *self._gradients(named)]

    def _arguments(
        self, inputs: Tensors, states: Tensors, operands: Tensors, saved: Tensor | None
    ) -> dict[str, Any]:
        """What the kernels ask for, by name."""
        like, recurrence = inputs[0], self.plan.recurrence
        steps, batch, _ = like.shape
        named: dict[str, Any] = {"steps": steps, "batch": batch}
        for index, x in enumerate(inputs):
            name = f"input{index}"
            named |= {name: x, f"{name}_step_stride": x.stride(0), f"{name}_row_stride": x.stride(1)}
        named |= {f"state{index}": torch.stack([state, state]) for index, state in enumerate(states)}
        for index, operand in enumerate(operands):
            if f"parameter{index}" in self.wanted:
                named[f"parameter{index}"] = operand.contiguous()
        for product in self.plan.products():
            if (name := matrix_name(product)) in self.wanted and name not in named:
                named[name] = packed(_matrix(product, operands), self.target)
        named |= {
            f"output{i}": like.new_empty(steps, batch, n.size) for i, n in enumerate(recurrence.outputs)
        }
        for buffer in self.plan.temporaries:
            if buffer.space != "step" or str(buffer) in self.wanted:
                named[str(buffer)] = like.new_empty(
                    batch * (1 if buffer.space == "step" else steps), buffer.width
                )
        if saved is not None:
            starts = _saved_starts(recurrence.saved_widths, steps * batch)
            for index, width in enumerate(recurrence.saved_widths):
                named[f"saved{index}"] = saved.narrow(0, starts[index], steps * batch * width).view(-1, width)
        return named

    def _run_loop(self, named: dict[str, Any], device: torch.device) -> None:
        if isinstance(self.loop, Source):
            launching.launch(self.loop, named["batch"], named)
        elif is_capturing(device):  # the user's own graph records every launch
            Stepper(self.loop, self.target, named["batch"], device, None).run(named)
        else:
            _stepper(self, named["batch"], device, _recorder(device, self.target)).run(named)

    def _run_at_once(
        self, launches: list[Source | Product], named: dict[str, Any], operands: Tensors
    ) -> None:
        for each in launches:
            if isinstance(each, Source):
                launching.launch(each, named["steps"] * named["batch"], named)
            else:
                rows = _vectors(named, each.source)
                result = named[str(each.target.buffer)].view(len(rows), -1)
                multiply(rows, _matrix(each, operands), self.target, result)

    def _gradients(self, named: dict[str, Any]) -> list[Tensor]:
        gradients: dict[int, Tensor] = {}
        for operand, left, right, _ in self.plan.gradients:
            rows = _vectors(named, right)
            share = rows.sum(0) if left is None else multiply(_vectors(named, left).t(), rows, self.target)
            gradients[operand] = gradients[operand] + share if operand in gradients else share
        return [gradients[operand] for operand in sorted(gradients)]


def _recorder(device: torch.device, target: Target) -> Recorder | None:
    """Of the current stream. None where there are no CUDA graphs."""
    if device.type != "cuda" or target.interpreted:
        return None
    key = device, torch.cuda.current_stream().cuda_stream
    return _recorders.get(key) or _recorders.setdefault(key, Recorder(device))


@functools.lru_cache(maxsize=64)  # each holds some device memory
def _stepper(kernels: Kernels, batch: int, device: torch.device, recorder: Recorder | None) -> Stepper:
    assert isinstance(kernels.loop, Steps)
    return Stepper(kernels.loop, kernels.target, batch, device, recorder)


def _matrix(product: Product, operands: Tensors) -> Tensor:
    return operands[product.operand].t() if product.transposed else operands[product.operand]


def _vectors(named: dict[str, Any], place: Place) -> Tensor:
    """A product's source as one matrix, with the vectors of all rows."""
    rows, (height, depth), stride = named[str(place.buffer)], place.view.shape, place.view.strides[0]
    first = rows.storage_offset() + place.view.bounds[0]
    vectors = rows.as_strided((len(rows), height, depth), (rows.stride(0), abs(stride), 1), first)
    return (vectors.flip(1) if stride < 0 else vectors).flatten(0, 1)


@contextlib.contextmanager
def _on(device: torch.device) -> Iterator[None]:
    # The interpreter computes with NumPy, which would warn of what happens in masked lanes.
    place = torch.cuda.device(device) if device.type == "cuda" else np.errstate(all="ignore")
    with place, torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


def _candidates(recurrence: Recurrence, target: Target) -> Iterator[Kernels]:
    for skeleton, write in SKELETONS.items():
        plan = schedule(recurrence)  # anew, since a skeleton may change it
        if loop := write(plan, target):
            yield Kernels(skeleton, plan, target, loop)


class Inference:
    def __init__(self, recurrence: Recurrence, target: Target) -> None:
        self._candidates = _candidates(recurrence, target)
        self.kernels = next(self._candidates)

    def fall_back(self, backward: bool = False) -> bool:
        with building():
            following = next(self._candidates, None)
        self.kernels = following or self.kernels
        return following is not None

    def forward(self, example: Tensors, reverse: bool, packed_steps: int | None = None) -> Runner:
        return lambda tensors, lengths, saved: (self.kernels.run(tensors, lengths, saved, reverse), saved)


class Training:
    """What is saved is one flat tensor, with one buffer after another, whatever the skeletons."""

    def __init__(self, forward: Recurrence, backward: Recurrence, target: Target) -> None:
        self.ahead, self.back = Inference(forward, target), Inference(backward, target)
        self.recurrence = forward

    def build(self, batch: int) -> None:
        """Triton compiles a kernel only at its first launch."""

    def fall_back(self, backward: bool = False) -> bool:
        return (self.back if backward else self.ahead).fall_back()

    def forward(self, example: Tensors, reverse: bool, packed_steps: int | None = None) -> Runner:
        ahead = self.ahead.forward(example, reverse)
        floats = saved_floats(self.recurrence, *example[0].shape[:2])
        return lambda tensors, lengths, saved: ahead(
            tensors, lengths, tensors[0].new_empty(floats) if saved is None else saved
        )

    def backward(self, example: Tensors, reverse: bool, packed_steps: int | None = None) -> Runner:
        back = self.back.forward(example, not reverse)
        return lambda tensors, lengths, saved: back(
            tensors, lengths, saved.clone() if saved.data_ptr() % 16 else saved
        )
