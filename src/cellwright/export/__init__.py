"""To and from ONNX. The packages of the `onnx` extra load on first use."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cellwright.layers import Stack

__all__ = ["export_onnx", "import_onnx"]

_EXTRA = "onnx", "onnx_ir", "onnxruntime", "onnxscript"


def export_onnx(
    layer: Any,
    path: str | os.PathLike[str],
    inputs: Any = None,
    *,
    dynamic_axes: Mapping[str, Mapping[int, str]] | None = None,
    states: bool = True,
    lengths: bool = True,
    resets: bool = False,
    optional: bool = True,
) -> None:
    """Writes a layer, your own module or a model from `load` to an ONNX file, checked in onnxruntime.

    The file computes what eval mode does, in float32, for any number of steps and sequences. A layer's
    inputs are `x`, its initial states and `lengths`; its outputs are `y` and its final states.

    Args:
        inputs: for your own module, an example of its arguments: a tensor, a tuple, or a dict by name.
            Their tensors are the file's inputs, and the last four options do not apply.
        dynamic_axes: with `inputs`, the axes of any size, as in `{"x": {0: "time", 1: "batch"}}`.
            By default, those that set the time and batch of a recurrent layer.
        states, lengths: False leaves these inputs out of the file.
        resets: adds the boolean input `resets` to a layer.
        optional: False makes the states and lengths ordinary inputs, which must be given.

    Example:
        >>> export_onnx(LSTM(8, 16, num_layers=2), "lstm.onnx")
    """
    _require_extra()
    from cellwright.export.exporting import export
    from cellwright.interface import ExportOptions

    export(layer, path, ExportOptions(states, lengths, resets, optional), inputs, dynamic_axes)


def import_onnx(path: str | os.PathLike[str], node: str | int | None = None) -> Stack:
    """The RNN, LSTM or GRU node of an ONNX file, as a layer in eval mode.

    If the file has several, `node` gives the name of one, or its place among them, from 0.

    Example:
        >>> outputs, (h, c) = import_onnx("lstm.onnx", node=0)(torch.randn(100, 4, 8))
    """
    _require_extra()
    from cellwright.export.importing import read_layer

    return read_layer(path, node)


def _require_extra() -> None:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or onnxruntime reports its use to Microsoft
    for name in _EXTRA:
        if importlib.util.find_spec(name) is None:
            raise ModuleNotFoundError(
                f"ONNX files need the package {name}; run: pip install 'cellwright[onnx]'", name=name
            )
