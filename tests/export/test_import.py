"""ONNX's RNN, LSTM and GRU nodes as layers."""

import copy
import importlib
import itertools

import numpy as np
import pytest
import torch
from layer_tools import assert_matches, leaves
from onnx_tools import quick_exporter  # noqa: F401
from torch import nn

import cellwright as cw
from cellwright.errors import InputError

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxscript")

from cellwright.export.checking import session_of  # noqa: E402

helper, from_array = onnx.helper, onnx.numpy_helper.from_array
GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def node_tests():
    """Importing a module of cases runs them, and adds them to a list."""
    cases = importlib.import_module("onnx.backend.test.case.node")
    for operator in GATES:
        importlib.import_module(f"{cases.__name__}.{operator.lower()}")
    return [case for case in cases._NodeTestCases if case.model.graph.node[0].op_type in GATES]


def save(folder, nodes, inputs, stored, outputs):
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
        for name, value in inputs.items()
    ]
    results = [helper.make_empty_tensor_value_info(name) for name in outputs if name]
    graph = helper.make_graph(nodes, "g", declared, results, [from_array(v, k) for k, v in stored.items()])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)
    onnx.save(model, path := folder / "model.onnx")
    return path


def as_onnx_outputs(layer, results):
    y, *states = leaves(results)
    y = y.unflatten(2, (layer.directions, -1))
    return [y, *(s.transpose(0, 1) for s in states)] if layer.batch_first else [y.transpose(1, 2), *states]


def test_there_are_18_node_tests_or_more():
    assert len(node_tests()) >= 18


@pytest.mark.parametrize("case", node_tests(), ids=lambda case: case.name)
@torch.no_grad()
def test_onnxs_node_tests(case, tmp_path):
    (node,), ((inputs, expected),) = case.model.graph.node, case.data_sets
    stored = dict(zip(filter(None, node.input), inputs, strict=True))
    x = stored.pop("X")
    layer = cw.import_onnx(save(tmp_path, [node], {"X": x}, stored, node.output))
    with cw.backend("cpu"):
        actual = itertools.compress(as_onnx_outputs(layer, layer(torch.from_numpy(x))), node.output)
    for got, wanted in zip(actual, expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=case.rtol, atol=case.atol)


def random_node(operator, optional="B", **attributes):
    """A node, and random values for its inputs, at 7 steps of 3 sequences, with 4 features and 5 units."""
    draw, count = np.random.default_rng(0), 1 + (attributes.get("direction") == "bidirectional")
    rows = 5 * GATES[operator]
    shapes = {"W": (rows, 4), "R": (rows, 5), "B": (2 * rows,), "L": (), "H": (3, 5), "C": (3, 5), "P": (15,)}
    values = {name: draw.uniform(-0.7, 0.7, (count, *shape)).astype("f") for name, shape in shapes.items()}
    values = {"X": draw.standard_normal((7, 3, 4), "f")} | values | {"L": np.array([4, 7, 1], np.int32)}
    names = [name if name in f"XWR{optional}" else "" for name in values][: 8 if operator == "LSTM" else 6]
    outputs = ["Y", "Y_h", "Y_c"][: 3 if operator == "LSTM" else 2]
    node = helper.make_node(operator, names, outputs, **{"name": "cell", "hidden_size": 5} | attributes)
    return node, {name: values[name] for name in names if name}


FORMS = [
    ("RNN", "BLH", {}),
    ("RNN", "", {"activations": ["Relu"]}),
    ("GRU", "BLH", {}),
    ("GRU", "BH", {"linear_before_reset": 1}),
    ("LSTM", "BC", {}),
    ("LSTM", "BLHCP", {}),
    ("LSTM", "BLHCP", {"input_forget": 1}),
    ("LSTM", "BL", {"input_forget": 1}),
]


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("operator, optional, attributes", FORMS)
@torch.no_grad()
def test_random_weights_match_onnxruntime(operator, optional, attributes, direction, tmp_path):
    if direction == "bidirectional" and "activations" in attributes:
        attributes = {"activations": attributes["activations"] * 2}
    node, stored = random_node(operator, optional, direction=direction, **attributes)
    x = stored.pop("X")
    constant = helper.make_node("Constant", [], ["R"], value=from_array(stored.pop("R")))
    path = save(tmp_path, [constant, node], {"X": x}, stored, node.output)
    expected = list(map(torch.from_numpy, session_of(path.read_bytes()).run(None, {"X": x})))
    layer = copy.deepcopy(cw.import_onnx(path))
    with cw.backend("cpu"):
        assert_matches(as_onnx_outputs(layer, layer(torch.from_numpy(x))), expected)
    assert_matches(as_onnx_outputs(layer, cw.freeze(layer)(torch.from_numpy(x))), expected)


@torch.no_grad()
def test_states_and_lengths_that_the_file_takes_are_arguments_and_layout_is_batch_first(tmp_path):
    node, values = random_node("GRU", "BLH", direction="bidirectional")
    inputs = {name: values.pop(name) for name in "XLH"}
    path = save(tmp_path, [node], inputs, values, node.output)
    y, h = map(torch.from_numpy, session_of(path.read_bytes()).run(None, inputs))
    x, lengths, initial = map(torch.from_numpy, inputs.values())
    layer = cw.import_onnx(path)
    assert type(layer) is cw.GRU
    assert_matches(as_onnx_outputs(layer, layer(x, initial, lengths=lengths)), [y, h])

    node.attribute.append(helper.make_attribute("layout", 1))  # which onnxruntime refuses
    values["H"] = inputs.pop("H").swapaxes(0, 1)
    layer = cw.import_onnx(save(tmp_path, [node], inputs, values, node.output))
    results = layer(x.transpose(0, 1), lengths=lengths)
    assert_matches(as_onnx_outputs(layer, results), [y.permute(2, 0, 1, 3), h.transpose(0, 1)])
    with pytest.raises(ValueError, match="initial state is for 3 sequences; give hx"):
        layer(torch.zeros(2, 7, 4))


@pytest.mark.parametrize(
    "operator, attributes, message",
    [
        ("LSTM", {"clip": 3.0}, "attribute clip is not supported"),
        ("GRU", {"activation_alpha": [0.1]}, "attribute activation_alpha is not supported"),
        ("GRU", {"activations": ["HardSigmoid", "Tanh"]}, r"attribute activations is \['HardSigmoid'"),
        ("RNN", {"activations": ["Tanh", "Relu"], "direction": "bidirectional"}, "attribute activations"),
        ("RNN", {"direction": "sideways"}, "attribute direction is 'sideways'"),
        ("LSTM", {"hidden_size": 6}, r"W is shaped \(1, 20, 4\)"),
    ],
)
def test_what_we_do_not_support_is_refused_by_name(operator, attributes, message, tmp_path):
    node, values = random_node(operator, **attributes)
    with pytest.raises(InputError, match=f"model.onnx, {operator} node 'cell': .*{message}"):
        cw.import_onnx(save(tmp_path, [node], {"X": values.pop("X")}, values, node.output))


def test_a_file_without_a_usable_node_is_refused(tmp_path):
    node, values = random_node("GRU")
    path = save(tmp_path, [node], values, {}, node.output)
    with pytest.raises(InputError, match="its W depends on the model's inputs"):
        cw.import_onnx(path)
    path.write_bytes(path.read_bytes()[:50])
    with pytest.raises(InputError, match="cannot be read as ONNX"):
        cw.import_onnx(path)
    with pytest.raises(InputError, match="no RNN, LSTM or GRU node"):
        cw.import_onnx(save(tmp_path, [helper.make_node("Relu", ["X"], ["Y"])], values, {}, ["Y"]))


@pytest.mark.filterwarnings("ignore")
@torch.no_grad()
def test_a_stack_that_torch_onnx_wrote_keeps_its_learned_initial_state(tmp_path):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.gru = nn.Embedding(9, 4), nn.GRU(4, 5, 2, bidirectional=True)
            self.start = nn.Parameter(torch.randn(4, 1, 5))

        def forward(self, words):
            return self.gru(self.embedding(words), self.start.repeat(1, words.shape[1], 1))[0]

    model, path, words = Model().eval(), tmp_path / "model.onnx", torch.randint(9, (6, 3))
    # The newer exporter writes the same nodes, and takes seconds over it.
    torch.onnx.export(model, (words,), path, input_names=["x"], dynamic_axes={"x": {1: "n"}}, dynamo=False)
    with pytest.raises(InputError, match=r"several recurrent nodes; give node= .*: 0 \(GRU '.*'\), 1 \(GRU"):
        cw.import_onnx(path)
    name = [node.name for node in onnx.load(path).graph.node if node.op_type == "GRU"][1]
    first, second, words = cw.import_onnx(path, 0), cw.import_onnx(path, name), torch.randint(9, (8, 5))
    assert_matches(second(first(model.embedding(words))[0])[0], model(words))


def test_a_round_trip_gives_the_same_layer(tmp_path):
    layer = cw.LSTM(4, 5, variant="cifg", bidirectional=True)
    cw.export_onnx(layer, tmp_path / "layer.onnx")
    returned = cw.import_onnx(tmp_path / "layer.onnx")
    assert repr(returned) == repr(layer)
    torch.testing.assert_close(returned.state_dict(), layer.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("direction", ["forward", "reverse"])
@pytest.mark.parametrize("operator, optional", [("GRU", "BH"), ("LSTM", "BC")])
def test_resets_go_to_the_stored_states(operator, optional, direction, tmp_path):
    node, stored = random_node(operator, optional, direction=direction)
    x = stored.pop("X")
    layer, x = cw.import_onnx(save(tmp_path, [node], {"X": x}, stored, node.output)), torch.from_numpy(x)
    resets = torch.zeros(7, 3, dtype=torch.bool)
    resets[4] = True
    expected = torch.cat([layer(x[:4])[0], layer(x[4:])[0]])
    for each in layer, cw.freeze(layer):
        assert_matches(each(x, resets=resets)[0], expected)
