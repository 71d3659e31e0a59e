"""Kernels for CUDA devices, written out in Triton from the same plans as the CPU's."""

from cellwright.backends.triton.programs import (
    READS_PACKED,
    Inference,
    Training,
    listing,
    saved_floats,
    variant,
)
from cellwright.backends.triton.target import obstacle

__all__ = ["READS_PACKED", "Inference", "Training", "listing", "obstacle", "saved_floats", "variant"]
