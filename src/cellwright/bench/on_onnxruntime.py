"""The peers in onnxruntime."""

import logging
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import torch

from cellwright.bench.onnx_model import onnx_model, state_names
from cellwright.bench.problem import Contender, Problem, Unavailable


def in_float32(problem: Problem) -> Contender:
    return _contender(problem, onnx_model(problem).SerializeToString(), torch.get_num_threads())


def on_one_thread(problem: Problem) -> Contender:
    """A single step can be too short to be worth sharing."""
    return _contender(problem, onnx_model(problem).SerializeToString(), 1)


def in_int8(problem: Problem) -> Contender:
    from onnxruntime.quantization import quantize_dynamic

    if problem.case.cell != "lstm":
        raise Unavailable("it quantises only the LSTM")
    logging.disable(logging.WARNING)  # it advises preprocessing, which has nothing to do on a single node
    try:
        with tempfile.TemporaryDirectory() as folder:
            quantize_dynamic(onnx_model(problem), path := Path(folder, "int8.onnx"))
            contender = _contender(problem, path.read_bytes(), torch.get_num_threads())
    finally:
        logging.disable(logging.NOTSET)
    return replace(contender, precision="int8", is_peer=False)


def _contender(problem: Problem, model: bytes, threads: int) -> Contender:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    x, names, shape = problem.x.numpy(), state_names(problem), problem.output_gradient.shape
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
