"""Whole-sequence kernels for the CPU, built with LLVM."""

from cellwright.backends.cpu.programs import Frozen, Inference, Training, listing, variant

__all__ = ["Frozen", "Inference", "Training", "listing", "variant"]
