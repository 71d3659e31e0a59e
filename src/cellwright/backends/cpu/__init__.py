"""Whole-sequence kernels for the CPU, built with LLVM."""

from cellwright.backends.cpu.cross_entropy import CrossEntropy
from cellwright.backends.cpu.frozen import Chain, Frozen
from cellwright.backends.cpu.programs import Inference, Training, listing, variant

__all__ = ["Chain", "CrossEntropy", "Frozen", "Inference", "Training", "listing", "variant"]
