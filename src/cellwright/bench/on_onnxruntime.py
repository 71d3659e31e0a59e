"""The peers in onnxruntime: its own RNN, GRU and LSTM operators, with constant weights."""

import logging
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import helper, numpy_helper

from cellwright.bench.problem import Contender, Problem, Unavailable

_GATE_ORDER = {"rnn": [0], "gru": [1, 0, 2], "lstm": [0, 3, 1, 2]}  # PyTorch's blocks, in ONNX's order


def in_float32(problem: Problem) -> Contender:
    return _contender(problem, _model(problem).SerializeToString(), torch.get_num_threads())


def on_one_thread(problem: Problem) -> Contender:
    """A single step can be too short to be worth sharing."""
    return _contender(problem, _model(problem).SerializeToString(), 1)


def in_int8(problem: Problem) -> Contender:
    from onnxruntime.quantization import quantize_dynamic

    if problem.case.cell != "lstm":
        raise Unavailable("it quantises only the LSTM")
    logging.disable(logging.WARNING)  # it advises preprocessing, which has nothing to do on a single node
    try:
        with tempfile.TemporaryDirectory() as folder:
            quantize_dynamic(_model(problem), path := Path(folder, "int8.onnx"))
            contender = _contender(problem, path.read_bytes(), torch.get_num_threads())
    finally:
        logging.disable(logging.NOTSET)
    return replace(contender, precision="int8", is_peer=False)


def _state_names(problem: Problem) -> list[str]:
    return [] if problem.case.work != "streaming" else ["h", "c"] if problem.case.cell == "lstm" else ["h"]


def _model(problem: Problem) -> onnx.ModelProto:
    cell, (steps, batch, input_size, hidden_size) = problem.case.cell, problem.case.shape
    w = {
        name: weight.detach().unflatten(0, (-1, hidden_size))[_GATE_ORDER[cell]].flatten(0, 1)[None].numpy()
        for name, weight in problem.weights.items()
    }
    constants = {"W": w["weight_ih"], "R": w["weight_hh"], "B": np.hstack([w["bias_ih"], w["bias_hh"]])}
    states, state_shape = _state_names(problem), (1, batch, hidden_size)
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


def _contender(problem: Problem, model: bytes, threads: int) -> Contender:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    x, names, shape = problem.x.numpy(), _state_names(problem), problem.output_gradient.shape
    if not names:
        return Contender(lambda: session.run(["y"], {"x": x}), lambda outputs: [outputs[0].reshape(shape)])
    rows, zeros = list(x[:, None]), np.zeros((1, *shape[1:]), np.float32)
    new_names = [f"new_{name}" for name in names]

    def stream() -> list[np.ndarray]:
        feed, outputs = dict.fromkeys(names, zeros), []
        for feed["x"] in rows:
            feed.update(zip(names, session.run(new_names, feed), strict=True))
            outputs.append(feed["h"])
        return outputs

    return Contender(stream, lambda outputs: [np.concatenate(outputs)])
