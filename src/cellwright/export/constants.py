"""Finds the values in an ONNX graph that no caller's numbers can change."""

from __future__ import annotations

import enum

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from cellwright.errors import InputError
from cellwright.export.checking import session_of

_ANY_SIZE = 2


class Dependence(enum.IntEnum):
    """What a value depends on, when every input that can be left out is."""

    FILE = 0
    SHAPES = 1  # of the inputs, as a state that is repeated for each sequence does
    INPUTS = 2


def dependence_of(value: ir.Value) -> Dependence:
    found, seen, waiting = Dependence.FILE, {value}, [value]
    while waiting:
        current = waiting.pop()
        if (node := current.producer()) is None:
            if current.graph is value.graph and _is_required(current):
                return Dependence.INPUTS
        elif node.op_type in ("Shape", "Size"):
            found = Dependence.SHAPES
        else:
            bodies = [a.as_graph() for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]
            read = [*node.inputs, *(output for body in bodies for output in body.outputs)]
            new = {each for each in read if each is not None} - seen
            seen |= new
            waiting += new
    return found


def value_of(model: ir.Model, value: ir.Value, place: str) -> np.ndarray:
    """Exporters leave slices and concatenations of weights in the graph. onnxruntime computes those."""
    if (tensor := ir.convenience.get_const_tensor(value)) is not None:
        return tensor.numpy()
    outputs = list(model.graph.outputs)
    model.graph.outputs[:] = [value]
    part = model.clone()
    model.graph.outputs[:] = outputs
    RemoveUnusedNodesPass()(part)
    try:
        feeds = {each.name: _stand_in(each) for each in part.graph.inputs if _is_required(each)}
        return session_of(ir.to_proto(part).SerializeToString()).run(None, feeds)[0]
    except Exception as error:  # onnxruntime's errors have no common base
        reason = str(error).partition("\n")[0]
        raise InputError(f"{place}: cannot be computed ({reason}); store it as an initializer") from None


def _is_required(value: ir.Value) -> bool:
    return (
        value.is_graph_input() and value.const_value is None and not isinstance(value.type, ir.OptionalType)
    )


def _stand_in(value: ir.Value) -> np.ndarray:
    shape = [size if isinstance(size, int) else _ANY_SIZE for size in value.shape or ()]
    if value.dtype is None or value.dtype == ir.DataType.STRING:
        return np.full(shape, "", object)
    return np.ones(shape, value.dtype.numpy())  # ones are valid lengths, as well as valid token numbers
