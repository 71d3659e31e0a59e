"""Reads one step of ordinary PyTorch code into a graph."""

from cellwright.compiler.tracing.blockers import Blocker, Untraceable
from cellwright.compiler.tracing.fingerprint import Fingerprint, Scope
from cellwright.compiler.tracing.memory import Axis, Port
from cellwright.compiler.tracing.trace import Form, Request, Trace, trace

__all__ = [
    "Axis",
    "Blocker",
    "Fingerprint",
    "Form",
    "Port",
    "Request",
    "Scope",
    "Trace",
    "Untraceable",
    "trace",
]
