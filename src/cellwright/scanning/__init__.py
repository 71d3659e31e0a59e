"""Runs a step over time: checks, choice of back end, autograd, and the registered operator."""

from cellwright.scanning.api import scan
from cellwright.scanning.reports import SlowCellWarning, backend

__all__ = ["SlowCellWarning", "backend", "scan"]
