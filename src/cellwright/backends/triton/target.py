"""What a kernel is built for."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
import triton

_INTERPRETED_SHARED_BYTES = 227 * 1024  # as on an H100


class Target(NamedTuple):
    precision: str  # of the products: float32, tf32, bfloat16 or float16
    shared_bytes: int
    interpreted: bool = False

    @property
    def dtype(self) -> torch.dtype:
        """Of a product's factors."""
        return getattr(torch, self.precision.replace("tf32", "float32"))


def target_of(precision: str, device: torch.device) -> Target:
    if device.type == "cuda":
        precision = on_cuda(precision)
    if triton.knobs.runtime.interpret:
        return Target(precision, _INTERPRETED_SHARED_BYTES, True)
    if device.type != "cuda":
        raise ValueError(f"the triton back end runs on {device} only with TRITON_INTERPRET=1")
    return Target(precision, _shared_bytes(device))


def on_cuda(precision: str) -> str:
    """Products in float32 follow the switch that torch.nn's recurrent layers follow."""
    switch = torch.backends.cudnn.rnn.fp32_precision  # type: ignore[attr-defined]
    return "tf32" if (precision, switch) == ("float32", "tf32") else precision


@functools.cache
def obstacle(device: torch.device) -> str | None:
    """Why Triton cannot run on a device, if it cannot."""
    if triton.knobs.runtime.interpret:
        return None
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "Triton needs a GPU of compute capability 8.0 or more"
    try:
        _shared_bytes(device)
    except Exception as error:  # of many kinds: a missing libcuda is an AssertionError
        needs = "libcuda, a C compiler and Python's headers"
        return f"Triton cannot start its driver, which takes {needs}: {' '.join(str(error).split())}"
    return None


@functools.cache
def _shared_bytes(device: torch.device) -> int:
    return triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"]
