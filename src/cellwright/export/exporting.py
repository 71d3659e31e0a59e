"""From a layer or a trained model to a checked file."""

from __future__ import annotations

import errno
import os
import uuid
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import torch
from torch import nn

from cellwright.errors import ExportError
from cellwright.export.axes import Axes
from cellwright.export.checking import check
from cellwright.export.layers import RecurrentInterface, layer_interface
from cellwright.export.modules import ModuleInterface
from cellwright.export.translating import translate
from cellwright.interface import ExportOptions, Interface
from cellwright.layers.convert import as_stack, convert
from cellwright.layers.snapshots import snapshot_of
from cellwright.layers.stack import Stack
from cellwright.layers.stock import STOCK_CLASSES

METADATA_FORMAT = 1

_FIXED_SIZE = (
    "an axis that should take any size is fixed by the model. The sizes within a scan's step, such as the "
    "length of an encoder's memory, always are: leave them out of dynamic_axes, and pad and mask such inputs"
)


def export(
    model: Any, path: str | os.PathLike[str], options: ExportOptions, inputs: Any, dynamic_axes: Axes | None
) -> None:
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "No such folder", os.fspath(path))
    if target.exists() and not target.is_file():
        raise FileExistsError(errno.EEXIST, "Exists, and is not a file", os.fspath(path))
    if inputs is None and dynamic_axes is not None:
        raise ValueError("dynamic_axes names axes of inputs, so give those too")
    interface = (
        _interface(model, options)
        if inputs is None
        else ModuleInterface(model, options, inputs, dynamic_axes)
    )
    if options.resets and not isinstance(interface, RecurrentInterface):
        raise ValueError(f"resets is for recurrent layers, not a {type(model).__name__}")
    if (size := 4 * sum(weight.numel() for weight in interface.parameters())) > onnx.checker.MAXIMUM_PROTOBUF:
        raise ExportError(f"its weights take {size / 2**30:.1f} GiB, and an ONNX file holds 2 GiB at most")
    with torch.inference_mode(False), torch.device("cpu"):
        interface = snapshot_of(interface).to("cpu", torch.float32)
        try:
            interface.prepare()
            content = ir.to_proto(translate(interface)).SerializeToString()
            check(content, interface)
        except (ExportError, MemoryError):
            raise
        except Exception as error:  # of the model's own code, torch.export, torch.onnx or onnxruntime
            reason = str(error).strip().partition("\n")[0]
            if reason.startswith("Constraints violated"):
                raise ExportError(_FIXED_SIZE) from error
            raise ExportError(f"{type(error).__name__}: {reason}") from error
    _write(target, content)


def _interface(model: Any, options: ExportOptions) -> Interface:
    if isinstance(model, STOCK_CLASSES) and not isinstance(model, Stack):
        return layer_interface(as_stack(convert(snapshot_of(model))), options)
    if isinstance(model, nn.Module) or not hasattr(model, "task"):
        return layer_interface(model, options)
    interface = model.interface(options)
    interface.metadata = {"format": METADATA_FORMAT, "task": model.task, **interface.metadata}
    return interface


def _write(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)
