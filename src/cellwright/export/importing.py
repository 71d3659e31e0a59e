"""Reads an RNN, LSTM or GRU node of an ONNX file into a layer."""

from __future__ import annotations

import os
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from torch import Tensor

from cellwright import layers
from cellwright.errors import InputError
from cellwright.export import imported
from cellwright.export.constants import Dependence, dependence_of, value_of
from cellwright.export.operators import ONNX_BLOCKS, ONNX_PEEPHOLES, input_names, operator_of, reordered
from cellwright.layers.builtin import BuiltIn

_ACTIVATIONS = {
    "RNN": [["tanh"], ["relu"]],
    "GRU": [["sigmoid", "tanh"]],
    "LSTM": [["sigmoid", "tanh", "tanh"]],
}
_CHOICES: dict[str, tuple] = {  # the first is the default
    "direction": ("forward", "reverse", "bidirectional"),
    "layout": (0, 1),
    "input_forget": (0, 1),
    "linear_before_reset": (0, 1),
}
_OTHER_ATTRIBUTES = "activations", "hidden_size", "output_sequence"
_OWN_CELL = "write the cell for cw.Recurrent"
_STORED = "initial_h", "initial_c", "sequence_lens"


def read_layer(path: str | os.PathLike[str], choice: str | int | None) -> BuiltIn:
    try:
        model = ir.from_proto(onnx.load(path, format="protobuf"))
    except (DecodeError, onnx.checker.ValidationError, ir.serde.SerdeError) as error:
        raise InputError(f"{path}: cannot be read as ONNX ({error}); give a whole .onnx file") from None
    node = _chosen(model, choice, str(path))
    place = f"{path}, {node.op_type} node {node.name or 'without a name'!r}"
    attributes = _attributes(node, place)
    inputs = _inputs(model, node, place)
    if attributes["layout"]:
        inputs |= {name: inputs[name].transpose(0, 1) for name in _STORED[:2] if name in inputs}
    _check_shapes(node.op_type, attributes, inputs, place)
    layer = _build(node.op_type, attributes, inputs)
    _copy_weights(layer, inputs)
    return layer.eval()


def _chosen(model: ir.Model, choice: str | int | None, path: str) -> ir.Node:
    nodes = [node for node in model.graph if node.op_type in ONNX_BLOCKS and not node.domain]
    if not nodes:
        raise InputError(f"{path}: its main graph has no RNN, LSTM or GRU node; give a model that has")
    matches = [node for number, node in enumerate(nodes) if choice in (None, number, node.name)]
    if len(matches) != 1:
        problem = "has several recurrent nodes" if choice is None else f"has no single node {choice!r}"
        choices = ", ".join(f"{n} ({node.op_type} {node.name or ''!r})" for n, node in enumerate(nodes))
        raise InputError(f"{path}: {problem}; give node= one of these numbers or names: {choices}")
    return matches[0]


def _attributes(node: ir.Node, place: str) -> dict[str, Any]:
    given = {name: attribute.value for name, attribute in node.attributes.items()}
    attributes = {name: choices[0] for name, choices in _CHOICES.items()} | given
    for name in given.keys() - _CHOICES.keys() - set(_OTHER_ATTRIBUTES):
        raise InputError(f"{place}: the attribute {name} is not supported; {_OWN_CELL}")
    for name, choices in _CHOICES.items():
        if attributes[name] not in choices:
            raise InputError(f"{place}: the attribute {name} is {given[name]!r}; give one of {choices}")
    supported = _ACTIVATIONS[node.op_type]
    named = [name.lower() for name in given.get("activations", supported[0])]
    attributes["activations"] = named[: len(supported[0])]
    if not any(named in (choice, choice * 2) for choice in supported):
        raise InputError(
            f"{place}: the attribute activations is {list(given['activations'])}, and only "
            f"{' or '.join(map(str, supported))} in every direction is supported; {_OWN_CELL}"
        )
    return attributes


def _inputs(model: ir.Model, node: ir.Node, place: str) -> dict[str, Tensor]:
    """Those that the file settles. The others are arguments of a call."""
    found = {}
    for name, value in list(zip(input_names(node.op_type), node.inputs, strict=False))[1:]:
        if value is None:
            continue
        source, is_state = dependence_of(value), name.startswith("initial")
        if source is Dependence.FILE or (source is Dependence.SHAPES and is_state):
            array = value_of(model, value, f"{place}, input {name}")
            found[name] = torch.from_numpy(np.array(array, np.float32 if array.dtype.kind == "V" else None))
        elif name not in _STORED:
            raise InputError(f"{place}: its {name} depends on the model's inputs; store it as an initializer")
    return found


def _check_shapes(operator: str, attributes: dict[str, Any], inputs: dict[str, Tensor], place: str) -> None:
    for name in "W", "R", "initial_h", "initial_c":
        if (name in ("W", "R") or name in inputs) and getattr(inputs.get(name), "ndim", 0) != 3:
            raise InputError(f"{place}: its {name} must have three axes; mend the model")
    directions = 1 + (attributes["direction"] == "bidirectional")
    hidden_size = attributes.get("hidden_size", inputs["R"].shape[2])
    rows = len(ONNX_BLOCKS[operator]) * hidden_size
    shapes = {
        "W": (rows, inputs["W"].shape[2]),
        "R": (rows, hidden_size),
        "B": (2 * rows,),
        "P": (3 * hidden_size,),
    }
    shapes |= {name: (inputs[name].shape[1], hidden_size) for name in _STORED[:2] if name in inputs}
    for name, shape in shapes.items():
        if name in inputs and inputs[name].shape != (directions, *shape):
            raise InputError(
                f"{place}: its {name} is shaped {tuple(inputs[name].shape)}, and its direction and "
                f"hidden_size need {(directions, *shape)}; mend the model"
            )


def _build(operator: str, attributes: dict[str, Any], inputs: dict[str, Tensor]) -> BuiltIn:
    options = {
        "RNN": {"nonlinearity": attributes["activations"][0]},
        "GRU": {"reset_after": bool(attributes["linear_before_reset"])},
        "LSTM": {"variant": "cifg" if attributes["input_forget"] else "vanilla" if "P" in inputs else "np"},
    }[operator]
    reverse = attributes["direction"] == "reverse"
    stored = {name: inputs[name] for name in _STORED if name in inputs}
    for name in _STORED[:2]:
        if name in stored and not stored[name].any():
            del stored[name]
        elif name in stored and (stored[name] == stored[name][:, :1]).all():
            stored[name] = stored[name][:, :1]  # which then serves any batch
    kind = getattr(imported, f"Imported{operator}") if reverse or stored else getattr(layers, operator)
    with torch.random.fork_rng(devices=[]):  # leaves the caller's seed alone
        layer = kind(
            inputs["W"].shape[2],
            inputs["R"].shape[2],
            bias="B" in inputs,
            batch_first=bool(attributes["layout"]),
            bidirectional=attributes["direction"] == "bidirectional",
            device="cpu",
            dtype=inputs["W"].dtype,
            **options,
        )
    if isinstance(layer, imported.Imported):
        layer.reverse = reverse
        for name in _STORED:
            layer.register_buffer(name, stored[name].contiguous() if name in stored else None)
    return layer


@torch.no_grad()
def _copy_weights(layer: BuiltIn, inputs: dict[str, Tensor]) -> None:
    operator = operator_of(layer.cell(0))
    assert operator is not None
    orders = ONNX_BLOCKS[operator.name], operator.blocks
    for direction in range(layer.directions):
        weights = layer.weights(direction)
        given = {"weight_ih": inputs["W"][direction], "weight_hh": inputs["R"][direction]}
        if "B" in inputs:
            given["bias_ih"], given["bias_hh"] = inputs["B"][direction].chunk(2)
        for name, weight in given.items():
            weights[name].copy_(reordered(weight, *orders))
        if "P" in inputs:
            gates = operator.blocks.replace("g", "")
            weights["weight_peephole"].copy_(reordered(inputs["P"][direction], ONNX_PEEPHOLES, gates))
        elif "weight_peephole" in weights:
            weights["weight_peephole"].zero_()
