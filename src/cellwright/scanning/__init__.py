"""Runs a cell over time: checks, choice of back end, autograd, and the registered operator."""

from cellwright.compiler.tracing.fingerprint import has_hooks
from cellwright.scanning.api import scan
from cellwright.scanning.forcing import SlowCellWarning, backend

__all__ = ["SlowCellWarning", "backend", "has_hooks", "scan"]
