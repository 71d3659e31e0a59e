"""Runs an exported model in onnxruntime beside PyTorch, at shapes that the export has not seen."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from cellwright.errors import ExportError
from cellwright.interface import FINAL, INITIAL, LENGTHS, Interface
from cellwright.scanning import backend

TOLERANCE = 1e-3  # of each value; a tenth as much of the output's largest is allowed besides

_STEADY = 0.25  # stands in for every random draw
_STEADY_ATTRIBUTES = {
    "RandomUniform": {"low": _STEADY, "high": _STEADY},
    "RandomNormal": {"mean": _STEADY, "scale": 1e-30},  # onnxruntime aborts at zero
}


def session_of(model: bytes) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4  # errors are raised as well as logged
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def check(model: bytes, interface: Interface) -> None:
    """Each shape runs without the optional inputs, then with ragged lengths and the states it ended in."""
    onnx.checker.check_model(model)
    steadied = _steadied(model)
    session = session_of(steadied or model)
    # The plain loop shares nothing with the export. Only kernels draw a cell's noise as the file does.
    manner: Any = _SteadyNoise() if steadied else backend("reference")
    with manner, torch.no_grad(), torch.autocast("cpu", enabled=False), torch.random.fork_rng(devices=[]):
        for feeds in interface.checked_inputs():
            defaults, outputs = _compare(session, interface, feeds)
            for name, default in defaults.items():
                if name == LENGTHS:
                    feeds[name] = (default * np.resize([1, 0.5, 0], len(default))).astype(np.int64)
                else:
                    feeds[name] = outputs[FINAL + name.removeprefix(INITIAL)]
            if defaults:
                _compare(session, interface, feeds)


class _Feeder(NamedTuple):
    feeds: Mapping[str, np.ndarray]
    defaults: dict[str, np.ndarray]

    def gives(self, name: str, default: Tensor) -> Tensor:
        self.defaults[name] = default.numpy()
        return torch.from_numpy(self.feeds[name]) if name in self.feeds else default

    def checked(self, value: Tensor, wrong: Tensor, message: str) -> Tensor:
        return value


def _compare(
    session: onnxruntime.InferenceSession, interface: Interface, feeds: Mapping[str, np.ndarray]
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Returns the optional inputs' defaults, and PyTorch's outputs."""
    defaults: dict[str, np.ndarray] = {}
    caller = _Feeder(feeds, defaults)
    outputs = {name: output.numpy() for name, output in interface(caller, **interface.tensors(feeds)).items()}
    results = session.run(list(outputs), feeds if interface.options.optional else defaults | dict(feeds))
    for (name, expected), actual in zip(outputs.items(), results, strict=True):
        if difference := _difference(actual, expected, interface.labels.get(name)):
            inputs = ", ".join(f"{name} {value.shape}" for name, value in feeds.items())
            raise ExportError(f"given {inputs}, onnxruntime's {name} {difference}")
    return defaults, outputs


def _difference(actual: np.ndarray, expected: np.ndarray, labels: Sequence[str] | None) -> str | None:
    if actual.shape != expected.shape:
        return f"has the shape {actual.shape}, and PyTorch's {expected.shape}"
    if labels:
        expected = np.array([*labels, ""], object)[expected]
    if expected.dtype.kind == "f":
        largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        same = np.isclose(actual, expected, TOLERANCE, TOLERANCE / 10 * largest + 1e-6, equal_nan=True)
    else:
        same = actual == expected
    return None if same.all() else f"holds {actual[~same][0]} where PyTorch's holds {expected[~same][0]}"


def _steadied(serialized: bytes) -> bytes | None:
    """The model with constants for its random draws, if it has any."""
    model, found = onnx.load_from_string(serialized), False
    for node in model.graph.node:
        if steady := _STEADY_ATTRIBUTES.get(node.op_type.removesuffix("Like")):
            kept, found = [attribute for attribute in node.attribute if attribute.name not in steady], True
            del node.attribute[:]
            node.attribute.extend([*kept, *(onnx.helper.make_attribute(*pair) for pair in steady.items())])
    return model.SerializeToString() if found else None


class _SteadyNoise(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        return result.fill_(_STEADY) if func in (torch.rand, torch.randn) else result
