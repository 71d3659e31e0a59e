"""RNN, LSTM and GRU against torch.nn's."""

import copy
import gc
import os
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from layer_tools import assert_matches, leaves, seeded, sequence, twins, with_gradients
from torch import nn
from torch.nn.utils import parametrizations
from torch.nn.utils.rnn import pack_padded_sequence

import cellwright as cw

NAMES = ["RNN", "LSTM", "GRU"]
WIDTHS = st.sampled_from([3, 17, 97])
pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections", "ignore:.*weight_norm.*deprecated")


@st.composite
def layers(draw):
    name, hidden_size = draw(st.sampled_from(NAMES)), draw(WIDTHS)
    options = {flag: draw(st.booleans()) for flag in ("bias", "batch_first", "bidirectional")}
    if name == "LSTM":
        options["proj_size"] = draw(st.sampled_from([0, 0, hidden_size // 2]))
    if name == "RNN":
        options["nonlinearity"] = draw(st.sampled_from(["tanh", "relu"]))
    return name, draw(WIDTHS), hidden_size, draw(st.sampled_from([1, 2, 3])), options


@st.composite
def calls(draw):
    steps, batch = draw(st.sampled_from([1, 2, 9])), draw(st.sampled_from([1, 7, 19]))
    form = draw(st.sampled_from(["dense", "strided", "unbatched", "sorted", "unsorted"]))
    lengths = draw(st.lists(st.integers(1, steps), min_size=batch, max_size=batch))
    return (
        steps,
        batch,
        form,
        sorted(lengths, reverse=True) if form == "sorted" else lengths,
        draw(st.booleans()),
    )


def compare_with_torch(layer, call_forms):
    name, input_size, hidden_size, num_layers, options = layer
    ours, theirs = twins(name, input_size, hidden_size, num_layers, **options)
    for steps, batch, form, lengths, has_state in call_forms:
        axes = (batch, steps) if ours.batch_first else (steps, batch)
        source = sequence(*((steps,) if form == "unbatched" else axes), input_size)
        rows = (num_layers * ours.directions, *([] if form == "unbatched" else [batch]))
        states = [sequence(*rows, width) for width in ours.state_widths] if has_state else []
        hx = (tuple(states) if name == "LSTM" else states[0]) if has_state else None
        results = []
        for module in ours, theirs:
            x = source
            if form == "strided":
                x = torch.stack([x, x], -1).transpose(0, 2).contiguous().transpose(0, 2)[..., 1]
            elif form in ("sorted", "unsorted"):
                x = pack_padded_sequence(x, lengths, ours.batch_first, enforce_sorted=form == "sorted")
            with cw.backend("cpu"):
                y, finals = module(x, hx)
            assert type(y) is type(x)
            assert type(finals) is (tuple if name == "LSTM" else torch.Tensor)
            results.append(with_gradients((y, finals), source, states, module))
        assert_matches(*results)


@settings(max_examples=24, derandomize=True, deadline=None, database=None)
@given(layers(), st.lists(calls(), min_size=4, max_size=4))
def test_results_and_gradients_match_torch(layer, call_forms):
    compare_with_torch(layer, call_forms)


@pytest.mark.slow
@pytest.mark.skipif(not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="needs AVX2")
@settings(max_examples=8, derandomize=True, deadline=None, database=None)
@given(layers(), st.lists(calls(), min_size=4, max_size=4))
def test_avx2_kernels_match_torch(layer, call_forms):
    with mock.patch.dict(os.environ, CELLWRIGHT_ISA="avx2"):
        compare_with_torch(layer, call_forms)


@pytest.mark.parametrize(
    "name, options", [("RNN", {}), ("GRU", {"bias": False}), ("LSTM", {}), ("LSTM", {"proj_size": 2})]
)
def test_parameters_are_torchs(name, options):
    ours, theirs = twins(name, 4, 6, 2, bidirectional=True, **options)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert_matches(ours.state_dict(), theirs.state_dict(), 0)
    assert_matches(ours.all_weights, theirs.all_weights, 0)
    assert ours.mode == theirs.mode
    for source, target in (ours, theirs), (theirs, ours):
        source.reset_parameters()
        target.load_state_dict(source.state_dict())
        assert_matches(ours.state_dict(), theirs.state_dict(), 0)
    for layer in ours, theirs:
        seeded(layer.reset_parameters)
    assert_matches(ours.state_dict(), theirs.state_dict(), 0)


def test_a_layer_built_without_memory_can_be_initialised_later():
    layer = cw.GRU(4, 6, device="meta")
    assert layer(torch.empty(5, 3, 4, device="meta"))[0].shape == (5, 3, 6)
    seeded(layer.to_empty(device="cpu").reset_parameters)
    x = sequence(5, 3, 4)
    assert_matches(layer(x), seeded(nn.GRU, 4, 6)(x))


def test_dropout_acts_between_layers_in_training_only():
    ours, theirs = twins("GRU", 4, 6, 2, dropout=0.5)
    x = sequence(5, 3, 4)
    assert_matches(seeded(ours, x), seeded(theirs, x))
    assert_matches(ours.eval()(x), theirs.eval()(x))


@pytest.mark.parametrize("batch_first", [False, True])
def test_results_may_be_edited_in_place(batch_first):
    ours, theirs = twins("LSTM", 4, 6, batch_first=batch_first)
    x = sequence(5, 3, 4)
    edited = [tensor.mul_(2).relu_() for tensor in leaves(ours(x))]
    expected = [tensor.mul(2).relu() for tensor in leaves(theirs(x))]
    assert_matches(with_gradients(edited, x, ours), with_gradients(expected, x, theirs))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_wide_dtypes_match_torch(name, dtype):
    ours, theirs = twins(name, 4, 6, 2, dtype=dtype)
    x = sequence(5, 3, 4, dtype=dtype)
    results = with_gradients(ours(x), x, ours)
    assert {result.dtype for result in results} == {dtype}
    assert_matches(results, with_gradients(theirs(x), x, theirs), 1e-12)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_dtypes_are_compiled_and_within_their_rounding(name, dtype):
    ours, theirs = twins(name, 4, 6)
    theirs.load_state_dict(ours.to(dtype).state_dict())
    x = sequence(5, 3, 4, dtype=dtype)
    with cw.backend("cpu"):
        results = with_gradients(ours(x), x, ours)
    assert {result.dtype for result in results} == {dtype}
    assert_matches(results, with_gradients(theirs(x.float()), x, theirs), 3 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("steps, batch", [(0, 3), (5, 0)])
def test_empty_input(steps, batch):
    hx = sequence(2, batch, 6)
    y, h = cw.GRU(4, 6, bidirectional=True)(torch.zeros(steps, batch, 4), hx)
    assert y.shape == (steps, batch, 12)
    assert torch.equal(h, hx)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.LSTM(4, 6, 2, bidirectional=True, proj_size=3, batch_first=True)
        self.shared = nn.GRU(6, 6)
        self.rest = nn.ModuleList([self.shared, nn.RNN(6, 6, nonlinearity="relu", bias=False)])

    def forward(self, x):
        for layer in self.first, self.shared, *self.rest:
            x = layer(x)[0]
        return x


def test_convert_keeps_sharing_and_an_existing_optimiser():
    original = seeded(Model)
    model, x = copy.deepcopy(original), sequence(5, 3, 4)
    optimisers = [torch.optim.SGD(each.parameters(), 0.1) for each in (model, original)]
    generator_state = torch.get_rng_state()
    assert cw.convert(model) is model
    assert torch.equal(torch.get_rng_state(), generator_state)
    assert all(map(isinstance, (model.first, *model.rest), (cw.LSTM, cw.GRU, cw.RNN)))
    assert model.shared is model.rest[0]
    for each, optimiser in zip((model, original), optimisers, strict=True):
        for _ in range(3):
            optimiser.zero_grad()
            each(x).square().sum().backward()
            optimiser.step()
    assert list(model.state_dict()) == list(original.state_dict())
    assert_matches(model.state_dict(), original.state_dict())


@pytest.mark.parametrize(
    "wrap",
    [parametrizations.orthogonal, parametrizations.weight_norm, nn.utils.weight_norm],
    ids=["orthogonal", "weight_norm", "hooked_weight_norm"],
)
def test_reparametrised_weights_work_before_and_after_convert(wrap):
    ours, theirs = (seeded(wrap, layer, "weight_hh_l0") for layer in twins("GRU", 4, 6))
    converted = cw.convert(seeded(wrap, seeded(nn.GRU, 4, 6), "weight_hh_l0"))
    assert isinstance(converted, cw.GRU)
    x, results = sequence(5, 3, 4), []
    for layer in ours, converted, theirs:
        layer(x)[0].sum().backward()
        torch.optim.SGD(layer.parameters(), 0.01).step()
        with cw.backend("cpu"):
            results.append(with_gradients(layer(x), x, layer))
    assert_matches(results[0], results[2])
    assert_matches(results[1], results[2])


def test_convert_keeps_hooks_and_mode():
    model, seen = nn.Sequential(nn.GRU(4, 6).eval()), []
    model[0].register_forward_hook(lambda module, args, result: seen.append(module))
    model[0].register_load_state_dict_pre_hook(lambda module, *rest: seen.append(module))
    cw.convert(model)
    gc.collect()
    model(sequence(5, 3, 4))
    model.load_state_dict(model.state_dict())
    assert seen == [model[0]] * 2
    assert not model[0].training
