"""Traces a cell by running a copy of it on stand-ins."""

from __future__ import annotations

import itertools
import math
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from cellwright.compiler import graph
from cellwright.compiler.step import Step, parse
from cellwright.compiler.tracing import side_effects
from cellwright.compiler.tracing.fingerprint import fingerprint, is_library
from cellwright.compiler.tracing.guards import EscapeGuard
from cellwright.compiler.tracing.noise import Noise
from cellwright.compiler.tracing.prelude import Prelude, Tape
from cellwright.compiler.tracing.products import arrange_products
from cellwright.compiler.tracing.recorder import Recorder
from cellwright.compiler.tracing.shadows import Shadows
from cellwright.compiler.tracing.twin import make_twin
from cellwright.compiler.tracing.untraceable import Untraceable, describe, source_line

InputKind = tuple[tuple[int, ...], torch.dtype]  # the shape after the batch axis; float32 or bool
StepFunction = Callable[[Any, Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]]


@dataclass(frozen=True)
class Trace:
    """The step's inputs are the cell's, the resets if any, then the noise. The prelude gives its operands."""

    step: Step
    prelude: Prelude
    noise: tuple[Noise, ...]


def trace(
    cell: object,
    call: StepFunction,
    inputs: Sequence[InputKind],
    state_widths: Sequence[int],
    *,
    resets: bool,
    shown: int,
) -> Trace:
    """Traces `call(cell, inputs, states)`. The prelude numbers the cell's tensors as `fingerprint` does."""
    with (
        _disable_current_modes(),
        torch._C.DisableTorchFunctionSubclass(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.device("cpu"),
    ):
        tensors = fingerprint(cell)[1]
        sizes = [
            *(n for shape, _ in inputs for n in shape),
            *state_widths,
            *(n for t in tensors for n in map(int, t.shape)),
        ]
        batches = _unmistakable_batches(sizes)

        def attempt() -> Trace:
            # Two batch sizes give the same graph unless the cell computes with the batch size.
            first, second = (
                _trace_once(cell, tensors, call, inputs, state_widths, resets, shown, batch)
                for batch in itertools.islice(batches, 2)
            )
            if first.step is not second.step or repr(first.prelude) != repr(second.prelude):
                raise Untraceable("its arithmetic depends on the batch size, or differs from run to run")
            return first

        try:
            return attempt()
        except Untraceable:  # a size that arises only inside the step may have been mistaken for the batch's
            return attempt()


def _unmistakable_batches(sizes: Sequence[int]) -> Iterator[int]:
    """Primes that are no factor of any size in the cell, nor next to one."""
    for batch in itertools.count(11):
        if all(batch % divisor for divisor in range(2, batch)) and all(
            size % batch and abs(size - batch) > 1 for size in sizes if size
        ):
            yield batch


def _trace_once(
    cell: object,
    tensors: Sequence[Tensor],
    call: StepFunction,
    inputs: Sequence[InputKind],
    state_widths: Sequence[int],
    resets: bool,
    shown: int,
    batch: int,
) -> Trace:
    tape = Tape()
    input_widths = [math.prod(shape) for shape, _ in inputs] + [1] * resets
    states = [graph.leaf("state", index, width) for index, width in enumerate(state_widths)]
    if resets:
        states = [graph.where(graph.leaf("input", len(inputs), 1), 0, state) for state in states]
    try:
        twin = make_twin(cell, tensors, tape)
        shadows, guard = Shadows(tape, batch), EscapeGuard(batch)
        recorder = Recorder(shadows, len(input_widths), guard)
        x = [shadows.introduce(graph.leaf("input", i, input_widths[i]), *k) for i, k in enumerate(inputs)]
        previous = [shadows.introduce(state, [state.width], torch.float32) for state in states]
        with side_effects.forbidden(twin), guard, recorder:
            results = call(twin, x, previous)
        if guard.refusals:
            raise guard.refusals[0]
        shadows.check_initialised(results)
        updates = [shadows.labels.read(shadows.labels_of(result)) for result in results]
        arranged, operands, shapes = arrange_products(updates, shadows.operands, tape)
    except Exception as error:
        raise Untraceable(describe(error) + _users_line(error)) from error
    step = Step((*input_widths, *(noise.width for noise in recorder.noise)), shapes, arranged, shown)
    return Trace(parse(step.text), tape.finish(operands), tuple(recorder.noise))


def _users_line(error: Exception) -> str:
    for frame, number in reversed(list(traceback.walk_tb(error.__traceback__))):
        if not is_library(frame.f_globals.get("__name__")):
            return source_line(frame.f_code.co_filename, number)
    return ""
