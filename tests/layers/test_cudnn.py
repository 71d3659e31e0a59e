"""Stock layers on cuDNN. Without a GPU, the same hand-over runs on torch.nn's CPU code."""

import copy

import pytest
import torch
from layer_tools import assert_matches, leaves, twins
from torch.nn.utils.rnn import pack_padded_sequence

import cellwright as cw
from cellwright.layers import cudnn

pytestmark = pytest.mark.gpu
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def cudnn_is_there(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    if DEVICE == "cpu":
        monkeypatch.setattr(cudnn, "PRESENT", True)
        monkeypatch.setattr(cudnn, "accepts", lambda x: x.dtype != torch.bfloat16)


def sequence(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0)).to(DEVICE).requires_grad_()


def gradients(layer, results, x, **options):
    loss = sum(tensor.sin().sum() for tensor in leaves(results))
    return torch.autograd.grad(loss, [x, *layer.parameters()], **options)


@pytest.mark.parametrize("form", ["dense", "packed", "unbatched"])
@pytest.mark.parametrize(
    ("name", "options"),
    [("LSTM", {"proj_size": 3}), ("GRU", {"bias": False}), ("RNN", {"nonlinearity": "relu"})],
)
def test_matches_torch_even_backward_in_eval_mode(name, options, form):
    ours, theirs = (
        m.to(DEVICE) for m in twins(name, 4, 6, 2, batch_first=True, bidirectional=True, **options)
    )
    ours.eval().dropout = 0.5
    x, found = sequence(3, 5, 4), []
    for layer in ours, theirs:
        packed = pack_padded_sequence(x, [2, 5, 1], batch_first=True, enforce_sorted=False)
        given = {"dense": x, "packed": packed, "unbatched": x[0]}[form]
        results = layer(given, layer(given)[1])
        found.append([*leaves(results), *gradients(layer, results, x)])
    assert cw.explain(ours, given).backend == "cudnn"
    assert_matches(*found)


def test_second_derivatives():
    layer, x, found = cw.LSTM(4, 6, 2).to(DEVICE), sequence(5, 3, 4), []
    for backend in "cudnn", "reference":
        with cw.backend(backend):
            penalty = gradients(layer, layer(x), x, create_graph=True)[0].square().sum()
        found.append(torch.autograd.grad(penalty, list(layer.parameters())))
    assert_matches(*found)


def test_second_derivatives_with_dropout_name_the_cure():
    layer, x = cw.GRU(4, 6, 2, dropout=0.5).to(DEVICE), sequence(5, 3, 4)
    with pytest.raises(RuntimeError, match=r'cw.backend\("triton"\)'):
        gradients(layer, layer(x), x, create_graph=True)


def test_new_weights_are_used():
    ours, theirs = (layer.to(DEVICE) for layer in twins("GRU", 4, 6))
    x = sequence(5, 3, 4)
    ours(x)
    for layer in ours, theirs:
        layer.weight_hh_l0 = torch.nn.Parameter(layer.weight_hh_l0 * 2)
        layer.bias_ih_l0.data = layer.bias_ih_l0.data + 1
    assert_matches(ours(x), theirs(x))


def test_a_converted_layer_moves_its_weights_only_once(monkeypatch):
    made, new_twin = [], cudnn._new_twin
    monkeypatch.setattr(cudnn, "_new_twin", lambda *args: made.append(args) or new_twin(*args))
    _, theirs = (layer.to(DEVICE) for layer in twins("GRU", 4, 6, 2))
    converted, x = cw.convert(copy.deepcopy(theirs)), sequence(5, 3, 4)
    packed = pack_padded_sequence(x, [5, 2, 1])
    results = converted(packed)
    assert_matches(converted.eval()(packed), theirs(packed))
    found = gradients(converted, results, x, retain_graph=True)
    assert_matches(found, gradients(theirs, theirs(packed), x))
    assert len(made) == 1


@pytest.mark.parametrize(
    ("options", "call", "steps", "reason"),
    [
        ({"variant": "cifg"}, {}, 2, "equations"),
        ({"zoneout": 0.1}, {}, 2, "options"),
        ({}, {"lengths": [1]}, 2, "lengths"),
        ({}, {}, cudnn.MAX_STEPS + 1, "65,535"),
    ],
)
def test_what_cudnn_cannot_do_goes_to_our_kernels(options, call, steps, reason):
    layer, x = cw.LSTM(2, 3, **options).to(DEVICE), sequence(steps, 1, 2)
    assert cw.explain(layer, x, **call).backend in ("cpu", "triton")
    assert layer(x, **call)[0].isfinite().all()
    with cw.backend("cudnn"), pytest.raises(RuntimeError, match=reason):
        layer(x, **call)


def test_a_zoneout_of_zeros_is_still_stock():
    assert cw.explain(cw.LSTM(2, 3, zoneout=(0, 0)).to(DEVICE), sequence(2, 1, 2)).backend == "cudnn"


def test_bad_arguments_are_named():
    layer, x = cw.GRU(4, 6).to(DEVICE), sequence(5, 3, 4)
    packed = pack_padded_sequence(x, [5, 2, 1])
    for given, hx, named in [
        (x, (sequence(1, 3, 6),), "hx must be a tensor"),
        (packed, sequence(1, 2, 6), "hx must have shape"),
        (packed._replace(data=packed.data[1:]), None, "x must hold 8 rows"),
        (x.double(), None, "x has dtype"),
    ]:
        with pytest.raises(ValueError, match=named):
            layer(given, hx)
