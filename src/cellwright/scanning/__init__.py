"""Runs a cell over time: checks, choice of back end, autograd, and the registered operator."""

from cellwright.scanning.api import scan
from cellwright.scanning.forcing import SlowCellWarning, backend

__all__ = ["SlowCellWarning", "backend", "scan"]
