"""Checks of the arguments that layers are built and called with."""

from __future__ import annotations

import numbers
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from cellwright.scanning.arguments import check_device
from cellwright.scanning.choice import COMPILED_DTYPES
from cellwright.scanning.traces import autocast_dtype


class ShapeError(ValueError, RuntimeError):
    """torch.nn's layers raise RuntimeError for these mistakes, and code written for them may catch that."""


def checked_size(name: str, size: Any) -> int:
    if isinstance(size, bool) or not isinstance(size, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {type(size).__name__}")
    if size < 1:
        raise ValueError(f"{name} must be greater than zero; got {size}")
    return int(size)


def checked_rate(name: str, rate: Any) -> float:
    if isinstance(rate, bool) or not isinstance(rate, numbers.Real) or not 0 <= float(rate) <= 1:
        raise ValueError(f"{name} must be a number from 0 to 1; got {rate!r}")
    return float(rate)


def checked_flag(name: str, flag: Any) -> bool:
    """Anything else in a flag's place is most likely a positional argument that has slipped."""
    if flag not in (True, False):
        raise TypeError(f"{name} must be True or False; got {flag!r}")
    return bool(flag)


def checked_choice(name: str, value: Any, choices: Collection[Any]) -> Any:
    if value not in tuple(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")
    return value


def check_weight(weight: Tensor, x: Tensor) -> None:
    if weight.dtype is not x.dtype or not (weight.is_cpu and x.is_cpu):
        check_device("the layer", weight, x.device)
        _check_dtype("x", x, "the layer's weights", weight)


def check_state(name: str, state: Tensor, shape: tuple[int, ...], x: Tensor) -> None:
    if state.shape != shape:
        raise ShapeError(f"{name} must have shape {shape}; got {tuple(state.shape)}")
    if state.dtype is not x.dtype or not (state.is_cpu and x.is_cpu):
        check_device(name, state, x.device)
        _check_dtype(name, state, "x", x)


def _check_dtype(name: str, tensor: Tensor, other_name: str, other: Tensor) -> None:
    if tensor.dtype != other.dtype and not (
        autocast_dtype(tensor.device) and tensor.dtype in COMPILED_DTYPES and other.dtype in COMPILED_DTYPES
    ):
        mismatch = f"{name} has dtype {tensor.dtype}, unlike {other_name} ({other.dtype})"
        raise ShapeError(f"{mismatch}; convert it with .to()")


def stock_arguments(layer: Any, kind: type) -> dict[str, Any]:
    """What rebuilds a layer of torch.nn's class `kind` as one of ours, or the other way, but for dropout."""
    names = ["input_size", "hidden_size", "num_layers", "bias", "batch_first", "bidirectional"]
    names += {torch.nn.RNN: ["nonlinearity"], torch.nn.LSTM: ["proj_size"]}.get(kind, [])
    return {name: getattr(layer, name) for name in names}
