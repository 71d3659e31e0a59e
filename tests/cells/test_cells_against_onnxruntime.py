"""The built-in cells against another team's implementation of the same equations."""

import pytest
import torch
from cell_catalogue import cell_problem
from cell_checks import BACKENDS, as_list, assert_close

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

# name -> (ONNX operator, our order of blocks, ONNX's, its attributes)
OPERATORS = {
    "rnn": ("RNN", "h", "h", {}),
    "irnn": ("RNN", "h", "h", {"activations": ["Relu"]}),
    "lstm-np": ("LSTM", "ifgo", "iofg", {}),
    "lstm-vanilla": ("LSTM", "ifgo", "iofg", {}),
    "lstm-cifg": ("LSTM", "igo", "iofg", {"input_forget": 1}),
    "gru": ("GRU", "rzn", "zrn", {"linear_before_reset": 1}),
    "gru-reset-before": ("GRU", "rzn", "zrn", {"linear_before_reset": 0}),
}


def reordered(tensor, ours, theirs):
    blocks = dict(zip(ours, tensor.chunk(len(ours)), strict=True))
    return torch.cat([blocks.get(name, torch.zeros_like(blocks[ours[0]])) for name in theirs])[None]


def onnxruntime_results(name, made):
    operator, ours, theirs, attributes = OPERATORS[name]
    cell, states = made.cell, as_list(made.state)
    feeds = {
        "X": made.x,
        "W": reordered(cell.weight_ih, ours, theirs),
        "R": reordered(cell.weight_hh, ours, theirs),
        "B": torch.cat([reordered(bias, ours, theirs) for bias in (cell.bias_ih, cell.bias_hh)], 1),
        "lengths": made.options["lengths"].int(),
        **{f"state{index}": state[None] for index, state in enumerate(states)},
    }
    if getattr(cell, "weight_peephole", None) is not None:
        feeds["P"] = reordered(cell.weight_peephole, ours.replace("g", ""), "iof")
    feeds = {key: tensor.detach().numpy() for key, tensor in feeds.items()}
    results = ["output 0", *(f"final state {index}" for index in range(len(states)))]

    helper, direction = onnx.helper, "reverse" if made.options["reverse"] else "forward"
    node = helper.make_node(
        operator, feeds, results, hidden_size=cell.hidden_size, direction=direction, **attributes
    )
    inputs = [
        helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(v.dtype), v.shape)
        for k, v in feeds.items()
    ]
    outputs = [helper.make_tensor_value_info(key, onnx.TensorProto.FLOAT, None) for key in results]
    graph = helper.make_graph([node], name, inputs, outputs)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    values = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)
    return {key: torch.from_numpy(value).squeeze(-3) for key, value in zip(results, values, strict=True)}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("name", OPERATORS)
def test_matches_onnxruntime(name, reverse, backend):
    made = cell_problem(name, steps=6, batch=3, lengths=torch.tensor([4, 6, 1]), reverse=reverse)
    expected, actual = onnxruntime_results(name, made), made.on(backend)
    assert_close({key: actual[key] for key in expected}, expected)
