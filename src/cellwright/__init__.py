"""Recurrent networks for PyTorch: write a cell, get fused forward and backward kernels."""

import importlib
import os
import sys
from typing import TYPE_CHECKING, Any

from cellwright.registry import LAYER_NAMES
from cellwright.version import __version__ as __version__

if TYPE_CHECKING:
    from cellwright import cells
    from cellwright.errors import ExportError
    from cellwright.export import export_onnx, import_onnx
    from cellwright.layers import (
        CRF,
        DeepIndRNN,
        Highway,
        Recurrent,
        WordEncoder,
        freeze,
        linear_cross_entropy,
    )
    from cellwright.layers.convert import NotConvertedWarning, convert
    from cellwright.layers.explain import explain
    from cellwright.layers.named import *  # noqa: F403
    from cellwright.scanning import SlowCellWarning, backend, scan
    from cellwright.tasks import load

__all__ = [
    *LAYER_NAMES,
    "CRF",
    "DeepIndRNN",
    "ExportError",
    "Highway",
    "NotConvertedWarning",
    "Recurrent",
    "SlowCellWarning",
    "WordEncoder",
    "backend",
    "cells",
    "convert",
    "explain",
    "export_onnx",
    "freeze",
    "import_onnx",
    "linear_cross_entropy",
    "load",
    "scan",
]
# The others are in `layers`.
_HOMES = {
    "ExportError": "errors",
    "SlowCellWarning": "scanning",
    "backend": "scanning",
    "export_onnx": "export",
    "import_onnx": "export",
    "load": "tasks",
    "scan": "scanning",
}


def __getattr__(name: str) -> Any:
    """Public names load on first use, so that `cellwright --help` need not wait for torch."""
    if name not in __all__:
        raise AttributeError(f"module 'cellwright' has no attribute {name!r}")
    if name == "cells":
        return importlib.import_module("cellwright.cells")
    return getattr(importlib.import_module(f"cellwright.{_HOMES.get(name, 'layers')}"), name)


def __dir__() -> list[str]:
    return __all__


def _is_command_line() -> bool:
    program = sys.argv[0] if sys.argv else ""
    if program == "-m":  # Python is still importing the package that it was asked to run
        program = sys.orig_argv[-len(sys.argv)].removeprefix("-m")
    return os.path.basename(program).removesuffix(".exe") == "cellwright"


# A program that loads an exported model needs our operator registered by `import cellwright` alone.
if not _is_command_line():
    globals().update({name: __getattr__(name) for name in __all__ if name != "load"})
