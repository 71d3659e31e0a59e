"""Every mistake in a call is an error that names the argument."""

import pytest
import torch
from layer_tools import Minimal
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

import cellwright as cw

X, H = torch.zeros(4, 2, 3), torch.zeros(1, 2, 6)
RESETS = torch.zeros(4, 2, dtype=torch.bool)
PACKED = pack_padded_sequence(X, [4, 2])
ERRORS = (TypeError, ValueError, RuntimeError)

MISTAKES_IN_ANY_CALL = [
    ("lengths", {"lengths": [6, 4]}),
    ("lengths", {"lengths": [-1, 4]}),
    ("lengths", {"lengths": [4]}),
    ("lengths", {"lengths": [[4, 4]]}),
    ("lengths", {"lengths": [4.0, 2.0]}),
    ("lengths", {"lengths": [True, True]}),
    ("lengths", {"lengths": [2**70, 1]}),
    ("lengths", {"lengths": "long"}),
    ("resets", {"resets": RESETS.t()}),
    ("resets", {"resets": RESETS[:, :1]}),
    ("resets", {"resets": RESETS.float()}),
    ("resets", {"resets": object()}),
    ("x", {"x": X.numpy()}),
    ("x", {"x": X[0, 0]}),
    ("x", {"x": X[..., :2]}),
    ("x", {"x": X.double()}),
]
MISTAKES_IN_A_LAYER_CALL = [
    ("x", {"x": X.long()}),
    ("x", {"x": X.bfloat16()}),
    ("x", {"x": X[None]}),
    ("x", {"x": X[:, 0, :2]}),
    ("x", {"x": torch.nested.as_nested_tensor(list(X), layout=torch.jagged)}),
    ("x", {"x": pack_padded_sequence(X[..., :2], [4, 2])}),
    ("x", {"x": PackedSequence(PACKED.data[:5], PACKED.batch_sizes)}),
    ("x", {"x": PackedSequence(PACKED.data, PACKED.batch_sizes.flip(0))}),
    ("x", {"x": PackedSequence(PACKED.data, PACKED.batch_sizes, *[torch.tensor([1, 1])] * 2)}),
    ("lengths", {"x": PACKED, "lengths": [4, 2]}),
    ("lengths", {"x": X[:, 0], "lengths": 5}),
    ("lengths", {"x": X[:, 0], "lengths": "long"}),
    ("resets", {"x": PACKED, "resets": pack_padded_sequence(RESETS, [3, 3])}),
    ("hx", {"hx": H[..., :5]}),
    ("hx", {"hx": H[:, :1]}),
    ("hx", {"hx": H[0]}),
    ("hx", {"hx": (H, H)}),
    ("hx", {"hx": H.double()}),
    ("hx", {"hx": H.to("meta")}),
    ("hx", {"hx": 0}),
    ("hx", {"x": X[:, 0], "hx": H}),
    ("hx", {"x": PACKED, "hx": H[..., :5]}),
]
MISTAKES_IN_A_SCAN = [
    ("state", {"state": H[0, :, :5]}),
    ("state", {"state": H[0, :1]}),
    ("state", {"state": H}),
    ("state", {"state": None}),
    ("state", {"state": H[0].double()}),
    ("state", {"state": H[0].to("meta")}),
    ("x", {"x": (X, X[:3])}),
    ("x", {"x": ()}),
    ("cell", {"cell": Minimal}),
    ("cell", {"cell": Minimal(3, 6).to("meta"), "backend": "cpu"}),
    ("cell", {"cell": lambda x, h: h[:, :5]}),
    ("cell", {"cell": lambda x, h: (h, h)}),
    ("cell", {"cell": lambda x, h: None}),
]


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("layer", [cw.GRU(3, 6), cw.Recurrent(Minimal, 3, 6)], ids=["built_in", "users"])
@pytest.mark.parametrize("name, mistake", MISTAKES_IN_ANY_CALL + MISTAKES_IN_A_LAYER_CALL)
def test_calling_a_layer(backend, layer, name, mistake):
    arguments = {"x": X} | mistake
    with cw.backend(backend), pytest.raises(ERRORS, match=rf"\b{name}\b"):
        layer(arguments.pop("x"), **arguments)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("name, mistake", MISTAKES_IN_ANY_CALL + MISTAKES_IN_A_SCAN)
def test_calling_scan(backend, name, mistake):
    arguments = {"cell": Minimal(3, 6), "x": X, "state": H[0], "backend": backend} | mistake
    with cw.backend(arguments.pop("backend")), pytest.raises(ERRORS, match=rf"\b{name}\b"):
        cw.scan(**arguments)


@pytest.mark.parametrize("hx", [H, (H,), (H, H, H), (H, None), (H, H[..., :5])])
def test_an_lstm_needs_both_states(hx):
    with pytest.raises(ERRORS, match="hx"):
        cw.LSTM(3, 6)(X, hx)


def test_a_layer_on_another_device():
    with pytest.raises(ValueError, match="layer is on device meta, but x is on cpu"):
        cw.GRU(3, 6, device="meta")(X)


@pytest.mark.parametrize("name", ["weight_ih_l0", "weight_hh_l0", "bias_hh_l0"])
def test_a_replaced_weight_of_the_wrong_shape_never_reaches_a_kernel(name):
    layer = cw.GRU(3, 6)
    layer(X)
    getattr(layer, name).data = getattr(layer, name).data[:-1]
    with pytest.raises(ERRORS, match=r"shape|size"):
        layer(X)


@pytest.mark.parametrize(
    "name, value",
    [
        ("input_size", 0),
        ("hidden_size", 2.5),
        ("num_layers", True),
        ("bias", None),
        ("batch_first", 0.5),
        ("dropout", 1.5),
        ("recurrent_dropout", -0.1),
        ("weight_dropout", "0.5"),
        ("zoneout", float("nan")),
        ("zoneout", (0.1, 0.1, 0.1)),
        ("merge", "max"),
        ("recompute", 0),
        ("proj_size", 6),
        ("variant", "best"),
        ("unheard_of", 1),
    ],
)
def test_building_a_layer(name, value):
    with pytest.raises(ERRORS, match=name):
        cw.LSTM(**{"input_size": 3, "hidden_size": 6, name: value})


@pytest.mark.parametrize("make_cell", [nn.GRUCell(3, 6), "gru", lambda *sizes: None])
def test_building_a_recurrent_layer(make_cell):
    with pytest.raises(TypeError, match="make_cell"):
        cw.Recurrent(make_cell, 3, 6)
