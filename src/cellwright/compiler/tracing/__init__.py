"""Reads one step of an ordinary PyTorch cell into a graph."""

from cellwright.compiler.tracing.fingerprint import fingerprint
from cellwright.compiler.tracing.trace import Noise, Trace, trace
from cellwright.compiler.tracing.untraceable import Untraceable

__all__ = ["Noise", "Trace", "Untraceable", "fingerprint", "trace"]
