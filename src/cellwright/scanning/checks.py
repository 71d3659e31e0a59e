"""Checks of what callers pass. Each error names the argument."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def check_sequences(inputs: Sequence[Tensor], states: Sequence[Tensor]) -> None:
    first = inputs[0]
    for x in inputs:
        if x.dim() < 2 or x.shape[:2] != first.shape[:2]:
            shapes = ", ".join(str(tuple(x.shape)) for x in inputs)
            raise ValueError(
                f"x must be shaped (time, batch, features), alike in time and batch; got {shapes}"
            )
    for state in states:
        if state.dim() != 2 or state.shape[0] != first.shape[1]:
            raise ValueError(
                f"state must be shaped (batch, width) with batch {first.shape[1]}; got {tuple(state.shape)}"
            )
    for name, tensors in ("x", inputs), ("state", states):
        for tensor in tensors:
            check_device(name, tensor, first.device)


def check_device(name: str, tensor: Tensor, device: torch.device) -> None:
    if tensor.device != device:
        raise ValueError(f"{name} is on device {tensor.device}, but x is on {device}")


def checked_lengths(lengths: Any, steps: int, batch: int) -> Tensor | None:
    """A private copy as int64 on the CPU, so that the caller may reuse theirs before the backward pass."""
    if lengths is None:
        return None
    lengths = as_tensor(lengths, "lengths")
    if lengths.dim() != 1 or lengths.shape[0] != batch:
        shape = tuple(lengths.shape)
        raise ValueError(f"lengths must have one entry for each of the {batch} sequences; got shape {shape}")
    if (lengths.is_floating_point() or lengths.is_complex() or lengths.dtype == torch.bool) and batch:
        raise TypeError(f"lengths must be integers, not {lengths.dtype}")
    lengths = lengths.to("cpu", torch.int64, copy=True)
    if torch.compiler.is_compiling() or is_symbolic(lengths):
        valid = ((lengths >= 0) & (lengths <= steps)).all()
        torch._assert_async(valid, "lengths must lie between 0 and the number of steps of x")
    else:
        check_range(_unwrapped(lengths), steps)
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
    return _unwrapped(tensor).dim() == tensor.dim()


def is_symbolic(tensor: Tensor) -> bool:
    """Whether the tensor is a stand-in, or something records the operations on it."""
    return (
        torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_tracing()
        or type(tensor).__module__.startswith("torch._subclasses")
    )


def _unwrapped(tensor: Tensor) -> Tensor:
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def checked_resets(resets: Any, shape: Sequence[int], device: torch.device) -> Tensor | None:
    if resets is None:
        return None
    resets = as_tensor(resets, "resets")
    if resets.dtype != torch.bool:
        raise TypeError(f"resets must be booleans, not {resets.dtype}")
    expected, got = tuple(shape), tuple(resets.shape)
    if got != expected:
        raise ValueError(f"resets must be shaped like the time and batch axes of x, {expected}; got {got}")
    return resets.to(device)


def as_tensor(value: Any, name: str) -> Tensor:
    if isinstance(value, Tensor):
        return value
    try:
        return torch.as_tensor(value, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} must be a tensor or a list of numbers: {error}") from None
