"""`cw.freeze`."""

import copy
import functools
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from layer_tools import LAYERS, Branching, assert_matches, leaves, seeded, sequence, twins
from torch import nn
from torch.nn.utils import prune
from torch.nn.utils.rnn import pack_padded_sequence

import cellwright as cw

TOLERANCES = {"float32": 1e-4, "bfloat16": 3e-2, "int8": 6e-2}


def data(*shape):
    return sequence(*shape).detach()


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("name", LAYERS)
def test_every_layer_matches_its_float64_loop(name, precision):
    layer = seeded(LAYERS[name], 19, 37, num_layers=2, dropout=0.5, zoneout=0.1)
    frozen, exact = cw.freeze(layer, precision), copy.deepcopy(layer).double().eval()
    x, resets = data(6, 7, 19), data(6, 7) > 1
    for call in {}, {"lengths": [6, 0, 1, 3, 6, 2, 5], "resets": resets}:
        assert_matches(frozen(x, **call), exact(x.double(), **call), TOLERANCES[frozen.precision])
    assert layer.training and not frozen(x)[0].requires_grad


@pytest.mark.parametrize("options", [{}, {"batch_first": True, "proj_size": 5}, {"bidirectional": True}])
def test_call_forms_match_torch(options):
    ours, theirs = twins("LSTM", 3, 17, 2, **options)
    frozen, x = cw.freeze(ours), data(4, 4, 3)
    for given in x, x[0], x.transpose(0, 1), pack_padded_sequence(x, [4, 4, 2, 1]):
        state = theirs(given)[1]
        assert_matches(frozen(given), theirs(given))
        assert_matches(frozen(given, state), theirs(given, state))


@pytest.mark.parametrize("precision", TOLERANCES)
def test_streaming_equals_one_call(precision):
    frozen, x = cw.freeze(seeded(cw.LSTM, 5, 33, 2), precision), data(20, 1, 5)
    outputs, state = [], None
    for step in x.split(1):
        y, state = frozen(step, state)
        outputs.append(y)
    assert_matches([torch.cat(outputs), state], frozen(x))


@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
def test_narrow_precision_is_really_used_or_else_reported(precision):
    layer, x = seeded(cw.GRU, 64, 64), data(5, 3, 64)
    frozen = cw.freeze(layer, precision)
    assert ((frozen(x)[0] - layer(x)[0]).abs().max() > 1e-4) == (frozen.precision == precision)


@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
def test_a_processor_without_the_instructions_uses_float32(precision, monkeypatch):
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("needs AVX2")
    monkeypatch.setenv("CELLWRIGHT_ISA", "avx2")
    ours, theirs = twins("GRU", 7, 19)
    frozen = cw.freeze(ours, precision)
    assert frozen.precision == "float32"
    assert_matches(frozen(data(5, 3, 7)), theirs(data(5, 3, 7)))


def test_int8_keeps_nan_and_scales_each_row_alone():
    layer, x = seeded(cw.RNN, 20, 9, nonlinearity="relu", bias=False), data(1, 4, 20)
    x *= torch.tensor([1e-6, 1e6, 0, 1])[:, None]
    x[0, 3, 7] = torch.nan
    y, expected = cw.freeze(layer, "int8")(x)[0][0], layer(x)[0][0]
    assert_matches(list(y[:3]), list(expected[:3]), TOLERANCES["int8"])
    assert y[3].isnan().all()


def test_int8_with_a_matrix_used_both_ways_round():
    class Antisymmetric(nn.Module):
        def __init__(self, input_size, hidden_size):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(hidden_size, 11) / 4)

        def forward(self, x, h):
            return torch.tanh(x + torch.tanh(h @ self.weight) @ self.weight.t())

    layer, x = seeded(cw.Recurrent, Antisymmetric, 9, 9), data(4, 2, 9)
    assert_matches(cw.freeze(layer, "int8")(x), layer(x), TOLERANCES["int8"])


def test_it_is_a_snapshot_that_copies_and_pickles():
    layer, x = seeded(cw.IndRNN, 3, 8), data(5, 2, 3)
    frozen, expected = cw.freeze(layer), layer(x)
    for parameter in layer.parameters():
        parameter.data.zero_()
    for each in frozen, copy.deepcopy(frozen), pickle.loads(pickle.dumps(frozen)):
        assert_matches(each(x), expected)
        assert_matches(each(x, resets=torch.zeros(5, 2, dtype=torch.bool)), expected)


def test_a_learned_initial_state_is_kept():
    class Started(nn.GRUCell):
        def initial_state(self, batch):
            return self.bias_ih[: self.hidden_size].expand(batch, -1)

    layer, x = seeded(cw.Recurrent, Started, 3, 8), data(2, 2, 3)
    assert_matches(cw.freeze(layer)(x), layer(x))


@pytest.mark.filterwarnings("ignore::cellwright.SlowCellWarning")
def test_what_does_not_compile_still_runs():
    x = data(3, 2, 4)
    for layer, given in (cw.Recurrent(Branching, 4, 5), x), (cw.GRU(4, 5).double(), x.double()):
        assert_matches(cw.freeze(layer, "int8")(given), layer(given))


def test_threads_share_one_frozen_layer():
    frozen, inputs = cw.freeze(seeded(cw.LSTM, 8, 64)), [data(30, batch, 8) for batch in (1, 2, 3, 4) * 8]
    with ThreadPoolExecutor(8) as pool:
        for found, x in zip(pool.map(frozen, inputs), inputs, strict=True):
            assert all(map(torch.equal, leaves(found), leaves(frozen(x))))


@pytest.mark.parametrize(
    ("x", "hx", "named"),
    [
        (torch.zeros(1, 1, 4), None, "x must"),
        (torch.zeros(1, 1, 3).double(), None, "x has dtype"),
        (torch.zeros(1, 1, 3), torch.zeros(1, 1, 5), "hx must"),
        (torch.zeros(1, 1, 3), (), "hx must"),
        (torch.zeros(1, 1, 3), (torch.zeros(1, 1, 5), None), "hx must"),
        (torch.zeros(1, 2, 3), (torch.zeros(1, 2, 5), torch.zeros(1, 1, 5)), r"hx\[1\] must"),
    ],
)
def test_bad_arguments_are_named(x, hx, named):
    with pytest.raises((TypeError, ValueError), match=named):
        cw.freeze(cw.LSTM(3, 5))(x, hx)


def test_bad_layers_and_precisions_are_named():
    with pytest.raises(TypeError, match="not type"):
        cw.freeze(nn.LSTM)
    with pytest.raises(ValueError, match="precision must"):
        cw.freeze(cw.LSTM(3, 5), "int4")


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "rewire",
    [nn.utils.spectral_norm, nn.utils.weight_norm, functools.partial(prune.l1_unstructured, amount=0.5)],
)
def test_weights_that_a_hook_computes(rewire):
    layer, x = seeded(cw.LSTM, 9, 17).eval(), data(4, 2, 9)
    rewire(layer, "weight_hh_l0")
    for parameter in layer.parameters():
        parameter.data *= 2
    frozen = cw.freeze(layer)
    assert_matches(frozen(x), layer(x))


def test_int8_takes_an_infinite_input_as_the_layer_does():
    (ours, theirs), x = twins("GRU", 8, 8), data(1, 1, 8)
    x[..., 3] = torch.inf
    assert_matches(cw.freeze(ours, "int8")(x), theirs(x), TOLERANCES["int8"])


@pytest.mark.parametrize("weights_match", [True, False])
@pytest.mark.parametrize("width", [3, 70])
@pytest.mark.parametrize("scales", ["one", "several", "all", "offset"])
def test_int8_with_features_of_different_sizes(scales, width, weights_match):
    layer, x, sizes = seeded(nn.LSTM, width, 83), data(20, 9, width), torch.ones(width)
    if scales == "all":
        sizes = torch.logspace(-3, 3, width)
    else:
        sizes[:3] = torch.tensor([1000, 30, 0.001] if scales == "several" else [1000, 1, 1])
    with torch.no_grad():
        if weights_match:
            layer.weight_ih_l0 /= sizes
        if scales == "offset":  # a reading such as air pressure, whose mean the bias takes off
            x[..., 0] += 1000
            layer.bias_ih_l0 -= 1000 * layer.weight_ih_l0[:, 0]
        else:
            x *= sizes
    ours = cw.LSTM(width, 83)
    ours.load_state_dict(layer.state_dict())
    assert_matches(cw.freeze(ours, "int8")(x), layer.double()(x.double()), 3e-2)


def test_int8_with_states_of_different_sizes():
    layer, x = seeded(cw.RNN, 16, 40, nonlinearity="relu"), data(20, 3, 16)
    sizes, expected = torch.logspace(-3, 3, 40), layer(x)[0]
    with torch.no_grad():  # the same network, with each unit in other units
        for parameter in layer.parameters():
            parameter.view(40, -1).mul_(sizes[:, None])
        layer.weight_hh_l0 /= sizes
    assert_matches(cw.freeze(layer, "int8")(x)[0] / sizes, expected, 3e-2)


def test_sizes_and_explain():
    frozen = cw.freeze(cw.GRU(3, 5, bidirectional=True))
    assert (frozen.input_size, frozen.output_size) == (3, 10)
    assert cw.explain(frozen, data(2, 1, 3)).backend == "cpu"


def test_hooks_on_the_snapshot_run():
    frozen, seen = cw.freeze(cw.GRU(3, 5)), []
    frozen.register_forward_hook(lambda module, given, results: seen.append(results))
    assert frozen(data(2, 1, 3)) is seen[0]
