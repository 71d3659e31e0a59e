"""Ties a step to kernels for one layout of tensors, so that the checks and look-ups happen once.

After a kernel has swept the caches, each Python function costs microseconds, and a small call would
otherwise spend most of its time here.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cellwright.backends import Runner
from cellwright.backends.failures import BuildError
from cellwright.compiler.locks import cached_property
from cellwright.compiler.step import Step, parse
from cellwright.scanning import fallback
from cellwright.scanning.programs import derive, load_backend, program

_MAX_REMEMBERED = 1024
# Why a step's kernels failed. Kept for good: a backward kernel cannot follow the loop's forward pass.
_failures: dict[Hashable, str] = {}


class Call(NamedTuple):
    """The operator's arguments that are not tensors. Its tensors are the inputs, states and operands."""

    step: str
    reverse: bool
    backend: str
    precision: str
    wanted: Sequence[bool]  # for each tensor, whether its gradient is prepared for; empty for inference

    def split(self, items: Sequence) -> tuple[Step, Any, Any, Any]:
        step = parse(self.step)
        inputs, states = len(step.input_widths), len(step.updates)
        return step, items[:inputs], items[inputs : inputs + states], items[inputs + states :]

    def derived(self) -> tuple[bool, ...] | None:
        """The states' gradients are always computed."""
        _, inputs, _, operands = self.split(self.wanted)
        return (*inputs, *operands) if self.wanted else None


class Memo(dict):
    """A dictionary that starts afresh when it is full."""

    def keep(self, key: Hashable, value: Any) -> Any:
        if len(self) >= _MAX_REMEMBERED:
            self.clear()
        self[key] = value
        return value


def layouts(tensors: Sequence[Tensor]) -> tuple:
    """All that a kernel relies on in its tensors."""
    return tuple(
        [(t.shape, t.stride(), t.dtype, t.device, t.is_neg() or t._is_zerotensor()) for t in tensors]
    )


def checked_runner(
    prepare: Callable[[Sequence[Tensor]], Runner],
    tensors: Sequence[Tensor],
    shapes: Sequence[tuple[int, ...]],
) -> Runner:
    """The last check before raw pointers, and a runner for tensors laid out as these are."""
    got, device = [tuple(tensor.shape) for tensor in tensors], tensors[0].device
    if got != list(shapes) or 0 in shapes[0]:
        raise ValueError(f"the cell needs inputs, states and weights of the shapes {list(shapes)}; got {got}")
    for tensor in tensors:
        if tensor.dtype is not torch.float32 or tensor.device != device:
            raise ValueError(f"the kernels need float32 on {device}; got {tensor.dtype} on {tensor.device}")
    dense = list(map(dense_rows, tensors))
    runner = prepare(dense)
    if all(new is old for new, old in zip(dense, tensors, strict=True)):
        return runner
    return lambda given, lengths, saved: runner(list(map(dense_rows, given)), lengths, saved)


def dense_rows(tensor: Tensor) -> Tensor:
    """With a dense last axis. Broadcast leading axes, as `sum().backward()` sends, are not written out."""
    if tensor.is_neg() or tensor._is_zerotensor():  # its memory does not hold its values
        tensor = tensor.clone()
    if tensor.stride(-1) == 1 or tensor.shape[-1] == 1:
        return tensor
    distinct = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride()[:-1])]
    return distinct.contiguous().expand(tensor.shape)


def tensor_shapes(step: Step, like: Tensor) -> list[tuple[int, ...]]:
    steps, batch = like.shape[:2]
    inputs = [(steps, batch, width) for width in step.input_widths]
    return [*inputs, *((batch, width) for width in step.state_widths), *step.operand_shapes]


def result_shapes(step: Step, like: Tensor) -> list[tuple[int, ...]]:
    steps, batch, _ = like.shape
    outputs = [(steps, batch, width) for width in step.state_widths[: step.shown]]
    return [*outputs, *((batch, width) for width in step.state_widths)]


class Bound:
    """`forward` is a back end's runner, or the plain loop if its kernels cannot be built."""

    def __init__(self, call: Call, tensors: Sequence[Tensor]) -> None:
        self.call, self.device = call, tensors[0].device
        step, inputs, states, _ = call.split(tensors)
        shapes, count = tensor_shapes(step, tensors[0]), len(inputs)
        self._key = call.step, call.backend, call.precision, tuple(call.wanted)
        self.variant_now: Callable[[], Hashable] = lambda: None
        try:
            variant = load_backend(call.backend).variant
            self.variant = variant(call.precision, self.device)
            self.variant_now = functools.partial(variant, call.precision, self.device)
            self.kernels = program(step, call.backend, self.variant, call.derived())
            self._forward = checked_runner(
                lambda example: self.kernels.forward(example, call.reverse), tensors, shapes
            )
        except BuildError as error:
            _failures[self._key], self.variant = str(error), self.variant_now()
            checked_runner(lambda _: self.forward, tensors, shapes)
        self.result_shapes = result_shapes(step, tensors[0])
        if call.wanted:
            backward, first_operand = derive(step, call.derived())[1], count + len(states)
            operands = sorted({first_operand + outer.operand for outer in backward.outers})
            self.recalled = [step.shown + index for index in backward.recalled]  # among the results
            spare = [len(tensors)] * len(self.recalled)
            self._differentiated = [*backward.output_sources, *range(count, first_operand), *spare, *operands]
            recalled_shapes = [self.result_shapes[position] for position in self.recalled]
            self._inputs, self._operands = slice(count), slice(first_operand, None)
            self._backward_shapes = [
                *shapes[:count],
                *self.result_shapes,
                *recalled_shapes,
                *shapes[first_operand:],
            ]
            self._backwards = Memo()

    def forward(self, tensors: Sequence[Tensor], lengths: Tensor | None, saved: Any) -> tuple[list, Any]:
        if not (_failures and self._key in _failures):
            try:
                return self._forward(tensors, lengths, saved)
            except BuildError as error:  # Triton builds a kernel at its first launch
                _failures[self._key] = str(error)
        fallback.report_failure(_failures[self._key])
        return fallback.forward(self.call, tensors, lengths), saved

    @cached_property
    def zero_gradients(self) -> list[Tensor]:
        """An unused result has no gradient; one row of zeros stands in for all of it."""
        with torch.inference_mode(False):
            return [
                torch.zeros(s[-1], dtype=torch.float32, device=self.device).expand(s)
                for s in self.result_shapes
            ]

    def backward(
        self, tensors: Sequence[Tensor], gradients: Sequence[Tensor], lengths: Tensor | None, saved: Tensor
    ) -> list[Any]:
        """A gradient or None for each tensor. After the results' `gradients` come the recalled states."""
        if not (_failures and self._key in _failures):
            try:
                return self._backward(tensors, gradients, lengths, saved)
            except BuildError as error:
                _failures[self._key] = str(error)
                fallback.report_failure(error)
        return fallback.backward(self.call, tensors, lengths, gradients[: len(self.result_shapes)])

    def _backward(
        self, tensors: Sequence[Tensor], gradients: Sequence[Tensor], lengths: Tensor | None, saved: Tensor
    ) -> list[Any]:
        given = [*tensors[self._inputs], *gradients, *tensors[self._operands]]
        key = layouts(given)
        runner = self._backwards.get(key) or self._backwards.keep(
            key,
            checked_runner(
                lambda example: self.kernels.backward(example, self.call.reverse),
                given,
                self._backward_shapes,
            ),
        )
        if saved.dtype is not torch.float32 or saved.device != self.device or not saved.is_contiguous():
            saved = saved.to(self.device, torch.float32).contiguous()  # a hook on saved tensors has moved it
        found: list[Any] = [None] * (len(tensors) + 1)
        for position, gradient in zip(self._differentiated, runner(given, lengths, saved)[0], strict=True):
            found[position] = gradient
        return found[:-1]


_bound = Memo()


def bind(call: Call, tensors: Sequence[Tensor]) -> Bound:
    key = *call[:-1], tuple(call.wanted), layouts(tensors)
    bound = _bound.get(key)
    if bound is None or bound.variant_now() != bound.variant:
        bound = _bound.keep(key, Bound(call, tensors))
    return bound
