"""A stock layer as ONNX's own RNN, GRU or LSTM operator, with constant weights."""

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from cellwright.bench.problem import Problem

_GATE_ORDER = {"rnn": [0], "gru": [1, 0, 2], "lstm": [0, 3, 1, 2]}  # PyTorch's blocks, in ONNX's order


def state_names(problem: Problem) -> list[str]:
    return [] if problem.case.work != "streaming" else ["h", "c"] if problem.case.cell == "lstm" else ["h"]


def onnx_model(problem: Problem) -> onnx.ModelProto:
    cell, (steps, batch, input_size, hidden_size) = problem.case.cell, problem.case.shape
    w = {
        name: weight.detach().unflatten(0, (-1, hidden_size))[_GATE_ORDER[cell]].flatten(0, 1)[None].numpy()
        for name, weight in problem.weights.items()
    }
    constants = {"W": w["weight_ih"], "R": w["weight_hh"], "B": np.hstack([w["bias_ih"], w["bias_hh"]])}
    states, state_shape = state_names(problem), (1, batch, hidden_size)
    inputs = {"x": (1 if states else steps, batch, input_size)} | dict.fromkeys(states, state_shape)
    # The output of a single step is its new state.
    outputs: dict[str, tuple[int, ...]]
    outputs = {f"new_{name}": state_shape for name in states} if states else {"y": (steps, *state_shape)}
    options: dict[str, Any] = {"linear_before_reset": 1} if cell == "gru" else {}
    node = helper.make_node(
        cell.upper(),
        ["x", *constants, "", *states],
        ["", *outputs] if states else ["y"],
        hidden_size=hidden_size,
        **options,
    )

    def declare(shapes: dict[str, Any]) -> list[onnx.ValueInfoProto]:
        return [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shapes[name]) for name in shapes]

    initializers = [numpy_helper.from_array(value, name) for name, value in constants.items()]
    graph = helper.make_graph([node], cell, declare(inputs), declare(outputs), initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
