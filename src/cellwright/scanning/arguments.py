"""Checks of what callers pass. Each error names the argument."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cellwright import internals
from cellwright.backends import is_capturing


def check_sequences(inputs: Sequence[Tensor], states: Sequence[Tensor]) -> None:
    first = inputs[0]
    for x in inputs:
        if x.dim() < 2 or x.shape[:2] != first.shape[:2]:
            shapes = ", ".join(str(tuple(x.shape)) for x in inputs)
            raise ValueError(f"x must be shaped (time, batch, ...), alike in time and batch; got {shapes}")
    # In an export, a size that happens to equal the example's batch size would make that a constant.
    if not torch.compiler.is_exporting() and not any([first.shape[1] in state.shape for state in states]):
        shapes = ", ".join([str(tuple(state.shape)) for state in states])
        raise ValueError(f"state must have an axis of the batch size, {first.shape[1]}; got {shapes}")
    for name, tensors in ("x", inputs), ("state", states):
        for tensor in tensors:
            check_device(name, tensor, first.device)


def check_device(name: str, tensor: Tensor, device: torch.device) -> None:
    if tensor.device != device:
        raise ValueError(f"{name} is on device {tensor.device}, but x is on {device}")


def checked_count(name: str, count: Any, least: int) -> int:
    if isinstance(count, bool) or not isinstance(count, (numbers.Integral, torch.SymInt)):
        raise TypeError(f"{name} must be an integer, not {type(count).__name__}")
    if count < least:
        raise ValueError(f"{name} must be at least {least}; got {count}")
    return count if isinstance(count, (int, torch.SymInt)) else int(count)  # type: ignore[return-value]


def checked_lengths(lengths: Any, steps: int, batch: int | None) -> Tensor | None:
    """A private copy as int64 on the CPU, so that the caller may reuse theirs before the backward pass."""
    if lengths is None:
        return None
    lengths = as_tensor(lengths, "lengths")
    if lengths.dim() != 1 or batch not in (None, lengths.shape[0]):
        shape = tuple(lengths.shape)
        raise ValueError(f"lengths must have one entry for each of the {batch} sequences; got shape {shape}")
    if (lengths.is_floating_point() or lengths.is_complex() or lengths.dtype == torch.bool) and lengths.shape[
        0
    ]:
        raise TypeError(f"lengths must be integers, not {lengths.dtype}")
    if not torch.compiler.is_compiling() and is_capturing(lengths.device):
        raise ValueError(
            "while a CUDA graph is recorded, lengths must be on the CPU, and the graph keeps them"
        )
    lengths = lengths.to("cpu", torch.int64, copy=True)
    if torch.compiler.is_compiling() or is_symbolic(lengths):
        valid = ((lengths >= 0) & (lengths <= steps)).all()
        internals.assert_async(valid, "lengths must lie between 0 and the number of steps of x")
    else:
        check_range(internals.unwrapped(lengths), steps)
    return lengths


def check_range(lengths: Tensor, steps: int) -> None:
    values = lengths.flatten().tolist()
    if values and not 0 <= min(values) <= max(values) <= steps:
        wrong = next(value for value in values if not 0 <= value <= steps)
        raise ValueError(f"lengths must lie between 0 and the {steps} steps of x; got {wrong}")


def has_values(tensor: Tensor) -> bool:
    """Whether Python may branch on what a tensor holds, which it may not in a trace or under vmap."""
    if torch.compiler.is_compiling() or is_symbolic(tensor):
        return False
    return internals.unwrapped(tensor).dim() == tensor.dim()


def is_symbolic(tensor: Tensor) -> bool:
    """Whether the tensor is a stand-in, or something records the operations on it."""
    return bool(internals.dispatch_modes() or internals.is_jit_tracing() or internals.is_stand_in(tensor))


def checked_resets(resets: Any, shape: Sequence[int | None], device: torch.device) -> Tensor | None:
    if resets is None:
        return None
    resets = as_tensor(resets, "resets")
    if resets.dtype != torch.bool:
        raise TypeError(f"resets must be booleans, not {resets.dtype}")
    expected, got = tuple(shape), tuple(resets.shape)
    if len(got) != len(expected) or any(
        [a is not None and a != b for a, b in zip(expected, got, strict=True)]
    ):
        raise ValueError(f"resets must be shaped like the time and batch axes of x, {expected}; got {got}")
    return resets.to(device)


def as_tensor(value: Any, name: str) -> Tensor:
    if isinstance(value, Tensor):
        return value
    try:
        return torch.as_tensor(value, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} must be a tensor or a list of numbers: {error}") from None
