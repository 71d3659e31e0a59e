"""The peers in OpenVINO, which run the same ONNX model as onnxruntime."""

import importlib
import sys
from types import ModuleType

import numpy as np
import torch

from cellwright.bench.onnx_model import onnx_model, state_names
from cellwright.bench.problem import Contender, Problem


def _import_without_telemetry() -> ModuleType:
    """OpenVINO's model converter reports each import to Intel, and keeps an ID in the home folder.

    The runtime needs no converter, and goes on without it if importing that fails.
    """
    if "openvino" in sys.modules:
        return importlib.import_module("openvino")
    blocked = "openvino.tools.ovc", "openvino_telemetry"
    sys.modules.update(dict.fromkeys(blocked))  # type: ignore[arg-type]
    try:
        return importlib.import_module("openvino")
    finally:
        for name in blocked:
            del sys.modules[name]


openvino = _import_without_telemetry()


def in_float32(problem: Problem) -> Contender:
    return _contender(problem, torch.get_num_threads())


def on_one_thread(problem: Problem) -> Contender:
    return _contender(problem, 1)


def _contender(problem: Problem, threads: int) -> Contender:
    core = openvino.Core()
    options = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",  # its default is bfloat16 where the processor has that
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_CPU_PINNING": False,  # no other contender pins its threads
    }
    model = core.read_model(onnx_model(problem).SerializeToString())
    request = core.compile_model(model, "CPU", options).create_infer_request()
    x, names, shape = problem.x.numpy(), state_names(problem), problem.output_gradient.shape
    if not names:
        return Contender(
            lambda: request.infer([x], share_inputs=True, share_outputs=True),
            lambda outputs: [outputs[0].reshape(shape).copy()],
        )
    # Writing into the request's own buffers skips Python's conversion of arguments and results.
    row_buffer = request.get_tensor("x").data
    states = [(request.get_tensor(name).data, request.get_tensor(f"new_{name}").data) for name in names]
    rows, infer = list(x[:, None]), super(openvino.InferRequest, request).infer

    def stream() -> list[np.ndarray]:
        outputs = []
        for _, new_state in states:
            new_state.fill(0)
        for row in rows:
            row_buffer[...] = row
            for state, new_state in states:
                state[...] = new_state
            infer({}, True, False)
            outputs.append(states[0][1].copy())
        return outputs

    return Contender(stream, lambda outputs: [np.concatenate(outputs)])
