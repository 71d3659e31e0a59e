"""Stock layers on cuDNN. Without a GPU, the same hand-over runs on torch.nn's CPU code."""

import copy

import pytest
import torch
from layer_tools import assert_matches, leaves, twins
from torch.nn.utils.rnn import pack_padded_sequence

import cellwright as cw
from cellwright.layers import cudnn
from cellwright.layers.stock import STOCK_CLASSES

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


def test_states_need_not_be_contiguous(monkeypatch):
    def strict_lstm(x, hx, *rest, lstm=torch._VF.lstm):
        assert all(state.is_contiguous() for state in hx)  # cuDNN insists, and the CPU's code does not
        return lstm(x, hx, *rest)

    monkeypatch.setattr(torch._VF, "lstm", strict_lstm)
    layer, x, learned, found = cw.LSTM(4, 6, 2).to(DEVICE), sequence(5, 3, 4), sequence(2, 1, 6), []
    for backend in "cudnn", "reference":
        with cw.backend(backend):
            results = leaves(layer(x, (learned.expand(2, 3, 6), sequence(3, 2, 6).transpose(0, 1))))
        found.append([*results, *torch.autograd.grad(results[0].sin().sum(), learned)])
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


@pytest.fixture
def flattening(monkeypatch):
    """On the CPU, stands in for cuDNN's move of the weights into one block."""

    def flatten(layer):
        weights = layer._flat_weights
        if type(layer) in STOCK_CLASSES and not weights[0].is_meta:
            parts = torch.cat([w.detach().flatten() for w in weights]).split([w.numel() for w in weights])
            for weight, part in zip(weights, parts, strict=True):
                weight.data = part.view_as(weight)

    if DEVICE == "cpu":
        monkeypatch.setattr(torch.nn.RNNBase, "flatten_parameters", flatten)


def blocks(layer):
    return {weight.untyped_storage().data_ptr() for weight in layer.parameters()}


def test_weights_move_with_the_layer_and_never_in_a_call(flattening):
    layer, x = cw.GRU(4, 6, 2).to(DEVICE), sequence(5, 3, 4)
    made = [layer, cw.LSTM(4, 6, device=DEVICE), copy.deepcopy(layer), copy.deepcopy(layer).double()]
    assert [len(blocks(each)) for each in made] == [1] * 4

    expected = gradients(layer, layer(x), x)
    layer.bias_ih_l0.data = layer.bias_ih_l0.data.clone()
    before = blocks(layer)
    assert_matches(gradients(layer, layer(x), x), expected)
    assert blocks(layer) == before and len(before) == 2
    layer.flatten_parameters()
    assert len(blocks(layer)) == 1


def test_a_converted_layer_keeps_its_weights_in_place(flattening):
    _, theirs = (layer.to(DEVICE) for layer in twins("GRU", 4, 6, 2))
    converted, x = cw.convert(copy.deepcopy(theirs).to(DEVICE)), sequence(5, 3, 4)
    packed, before = pack_padded_sequence(x, [5, 2, 1]), blocks(converted)
    results = converted(packed)
    assert_matches(converted.eval()(packed), theirs(packed))
    found = gradients(converted, results, x, retain_graph=True)
    assert_matches(found, gradients(theirs, theirs(packed), x))
    assert blocks(converted) == before


@pytest.mark.parametrize("lengths", [[2, 4, 1, 4], [0, 5, 1, 0], [0, 0, 0, 0], 3, 0])
@pytest.mark.parametrize(("name", "with_state"), [("LSTM", True), ("GRU", False)])
def test_lengths_match_the_reference(name, with_state, lengths):
    layer = next(twins(name, 4, 6, 2, batch_first=True, bidirectional=True)).to(DEVICE)
    batch, found = torch.tensor(lengths).shape, []
    padding = torch.arange(5) >= torch.tensor(lengths)[..., None]
    x = sequence(*batch, 5, 4).masked_fill(padding[..., None].to(DEVICE), torch.nan).detach().requires_grad_()
    start = sequence(4, *batch, 6)
    hx = (start, start.cos()) if with_state else None
    assert cw.explain(layer, x, hx, lengths=lengths).backend == "cudnn"
    for backend in "cudnn", "reference":
        with cw.backend(backend):
            results = leaves(layer(x, hx, lengths=lengths))
        sources, loss = [x, start, *layer.parameters()], sum(each.sin().sum() for each in results)
        found.append(
            [*results, *torch.autograd.grad(loss, sources, retain_graph=True, materialize_grads=True)]
        )
    assert_matches(*found)


@pytest.mark.parametrize(
    ("options", "call", "steps", "reason"),
    [
        ({"variant": "cifg"}, {}, 2, "equations"),
        ({"zoneout": 0.1}, {}, 2, "options"),
        ({}, {"resets": [[False], [True]]}, 2, "resets"),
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
