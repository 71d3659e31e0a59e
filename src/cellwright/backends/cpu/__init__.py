"""Whole-sequence kernels for the CPU, built with LLVM."""

from cellwright.backends.cpu.chain import Chain, Link
from cellwright.backends.cpu.cross_entropy import CrossEntropy
from cellwright.backends.cpu.frozen import Frozen
from cellwright.backends.cpu.programs import (
    READS_PACKED,
    Inference,
    Training,
    listing,
    obstacle,
    saved_floats,
    variant,
)

__all__ = [
    "READS_PACKED",
    "Chain",
    "CrossEntropy",
    "Frozen",
    "Inference",
    "Link",
    "Training",
    "listing",
    "obstacle",
    "saved_floats",
    "variant",
]
