"""The compiled programs of this process, by step."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from cellwright.compiler import differentiate
from cellwright.compiler.step import Step

derive = functools.lru_cache(maxsize=256)(differentiate.training)


@functools.cache
def load_backend(name: str) -> Any:
    """Back ends load on first use, as their compilers are slow to import."""
    if name != "cpu":
        raise ValueError(f"there is no compiled back end named {name!r}")
    with _disable_current_modes():  # under torch.compile, a tensor made on import would be a fake one
        return importlib.import_module(f"cellwright.backends.{name}")


def program(
    step: Step, backend: str, precision: str, device: torch.device, wanted: tuple[bool, ...] | None
) -> Any:
    """The back end's `Training` for these gradients, or its `Inference` when `wanted` is None."""
    return _program(step, backend, load_backend(backend).variant(precision, device), wanted)


@functools.lru_cache(maxsize=256)
def _program(step: Step, backend: str, variant: Hashable, wanted: tuple[bool, ...] | None) -> Any:
    if wanted is None:
        return load_backend(backend).Inference(differentiate.inference(step), variant)
    return load_backend(backend).Training(*derive(step, wanted), variant)


def verify(
    step: Step, inputs: Sequence[Tensor], states: Sequence[Tensor], operands: Sequence[Tensor]
) -> None:
    """The last check before raw pointers: every tensor is just what the kernels were built for."""
    steps, batch = inputs[0].shape[:2]
    expected: list[tuple[int, ...]] = [(steps, batch, width) for width in step.input_widths]
    expected += [(batch, width) for width in step.state_widths]
    expected += step.operand_shapes
    tensors, device = (*inputs, *states, *operands), states[0].device
    if (
        len(inputs) != len(step.input_widths)
        or [tensor.shape for tensor in tensors] != expected
        or not steps * batch
    ):
        got = [tuple(tensor.shape) for tensor in tensors]
        raise ValueError(f"the cell needs inputs, states and weights of the shapes {expected}; got {got}")
    for tensor in tensors:
        if tensor.dtype is not torch.float32 or tensor.device != device:
            raise ValueError(f"the kernels need float32 on {device}; got {tensor.dtype} on {tensor.device}")
