"""Kernels for CUDA devices, written out in Triton from the same plans as the CPU's."""

from cellwright.backends.triton.programs import Inference, Training, listing, variant
from cellwright.backends.triton.target import obstacle

__all__ = ["Inference", "Training", "listing", "obstacle", "variant"]
