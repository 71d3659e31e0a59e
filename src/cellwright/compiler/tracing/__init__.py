"""Reads one step of an ordinary PyTorch cell into a graph."""

from cellwright.compiler.tracing.fingerprint import fingerprint
from cellwright.compiler.tracing.noise import Noise
from cellwright.compiler.tracing.trace import Trace, trace
from cellwright.compiler.tracing.untraceable import Untraceable

__all__ = ["Noise", "Trace", "Untraceable", "fingerprint", "trace"]
