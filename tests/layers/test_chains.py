"""Calls without gradients run a whole layer in one launch, from the second call of each layout on."""

import contextlib
import copy

import pytest
import torch
from layer_tools import LAYERS, assert_matches, leaves, seeded, sequence, twins
from torch import nn
from torch.nn.utils import parametrizations, prune

import cellwright as cw
from cellwright.backends.cpu import chain
from cellwright.layers import builtin
from cellwright.scanning.chains import Chains

WAYS = {"converted": lambda layer: cw.convert(copy.deepcopy(layer)), "frozen": cw.freeze}


@pytest.fixture
def launches(monkeypatch):
    """Grows with each run of a chain, by its number of threads."""
    counts, run = [], chain.Chain.run

    def counting(self, arguments):
        counts.append(self._laid_out(torch.get_num_threads())[0].threads)
        return run(self, arguments)

    monkeypatch.setattr(chain.Chain, "run", counting)
    monkeypatch.setattr(builtin, "_chains", Chains(builtin.BuiltIn._chain, waits=True))
    return counts


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def data(*shape):
    return sequence(*shape).detach()


def assert_same_thrice(ours, theirs, *arguments):
    for _ in range(3):
        assert_matches(ours(*arguments), theirs(*arguments))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("GRU", {"num_layers": 4, "batch_first": True}),
        ("LSTM", {"num_layers": 2, "bidirectional": True, "proj_size": 5}),
        ("RNN", {"bias": False}),
    ],
)
def test_every_form_of_call_matches_torch(way, name, options, launches):
    theirs = seeded(getattr(nn, name), 9, 21, **options)
    ours = WAYS[way](theirs)
    for x in data(1, 1, 9), data(4, 9), data(3, 5, 9), data(5, 6, 20)[::2, 1:, 3:12].transpose(0, 1):
        for hx in None, theirs(x)[1]:
            assert_same_thrice(ours, theirs, x, hx)
            assert launches and not any(each._is_view() for each in leaves(ours(x, hx)))
            launches.clear()


@pytest.mark.parametrize("name", [name for name in LAYERS if name != "Recurrent"])
def test_streaming_equals_the_float64_loop(name):
    layer, x, state, outputs = seeded(LAYERS[name], 7, 18, num_layers=2), data(6, 2, 7), None, []
    for step in x.split(1):
        y, state = layer(step, state)
        outputs.append(y)
    with cw.backend("reference"):
        assert_matches([torch.cat(outputs), state], layer.double()(x.double()))


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize(("steps", "batch", "both"), [(1, 1, False), (20, 1, True), (9, 7, True)])
def test_threads_share_a_chain(threads, steps, batch, both, launches):
    (ours, theirs), x = twins("GRU", 40, 250, 2, bidirectional=both), data(steps, batch, 40)
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        assert_same_thrice(ours, theirs, x)
    finally:
        torch.set_num_threads(before)
    assert (launches[0] > 1) == (threads > 1)


def _new_data(layer):
    layer.weight_hh_l0.data = layer.weight_hh_l0.data.flip(0)


def _other_strides(layer):
    layer.weight_hh_l0.data = layer.weight_hh_l0.data.flip(0).t().contiguous().t()


CHANGES = {
    "in place": lambda layer: layer.weight_ih_l1.data.mul_(2),
    "new data": _new_data,
    "other strides": _other_strides,
    "assigned": lambda layer: setattr(layer, "bias_ih_l0", nn.Parameter(torch.ones(18))),
    "pruned": lambda layer: prune.l1_unstructured(layer, "bias_hh_l1", 0.5),
    "parametrized": lambda layer: parametrizations.weight_norm(layer, "weight_hh_l0").apply(_doubled),
    "batch first": lambda layer: setattr(layer, "batch_first", True),
    "dropout": lambda layer: setattr(layer, "dropout", 1.0),
}


def _doubled(module):
    for parameter in module.parameters(recurse=False):
        parameter.mul_(2)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("converted", [False, True])
def test_a_chain_follows_every_change(change, converted):
    (ours, theirs), x = twins("GRU", 6, 6, 2), data(3, 3, 6)
    ours = cw.convert(copy.deepcopy(theirs)) if converted else ours
    assert_same_thrice(ours, theirs, x)
    before = theirs(x)[0]
    for layer in ours, theirs:
        CHANGES[change](layer)
    assert not torch.allclose(theirs(x)[0], before)
    assert_same_thrice(ours, theirs, x)


def test_a_subclass_may_compute_its_weights():
    class Doubling(cw.GRU):
        def weights(self, index):
            return {name: 2 * weight for name, weight in super().weights(index).items()}

    ours, theirs = seeded(Doubling, 6, 6), nn.GRU(6, 6)
    theirs.load_state_dict(ours.state_dict())
    _doubled(theirs)
    assert_same_thrice(ours, theirs, data(3, 3, 6))


def test_gradients_flow_after_calls_without_them():
    (ours, theirs), x = twins("GRU", 6, 6), data(1, 1, 6)
    assert_same_thrice(ours, theirs, x)
    with torch.enable_grad():
        assert all(ours(x)[0].requires_grad for _ in range(3))
        ours.requires_grad_(False)
        assert not any(ours(x)[0].requires_grad for _ in range(3))
        assert ours(x.requires_grad_())[0].requires_grad


@pytest.mark.filterwarnings("ignore:.*(nested|Sparse):UserWarning")
@pytest.mark.parametrize("way", WAYS)
def test_tensors_that_only_look_alike(way):
    theirs, x, h = seeded(nn.LSTM, 6, 6), data(1, 2, 6), data(1, 2, 6) / 2
    ours = WAYS[way](theirs)
    assert_same_thrice(ours, theirs, x, (h, -h))
    assert_same_thrice(ours, theirs, x, (h, h))
    assert_same_thrice(ours, theirs, torch._neg_view(x), (h, -h))
    for wrong in torch.nested.nested_tensor([h[0]]), h.to_mkldnn(), h.double(), h[..., :5], None:
        with pytest.raises((TypeError, ValueError, RuntimeError, AttributeError)):
            ours(x, (h, wrong))


def test_a_tensor_that_has_escaped_from_a_transform():
    (ours, theirs), x, escaped = twins("GRU", 6, 6), data(1, 1, 6), []
    torch.func.grad(lambda x: escaped.append(x.detach()) or x.sum())(x)
    assert_same_thrice(ours, theirs, x)
    with contextlib.suppress(RuntimeError):  # native code would abort the process
        assert_matches(ours(escaped[0]), theirs(x))
    assert_same_thrice(ours, theirs, x)


def test_a_freed_storage_is_an_error():
    layer, x = cw.GRU(6, 6), data(1, 1, 6)
    layer(x), layer(x)
    layer.weight_hh_l0.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="freed"):
        layer(x)


def test_the_two_directions_may_merge_in_any_way():
    layer, x = seeded(cw.GRU, 6, 6, bidirectional=True), data(3, 1, 6)
    joined = [layer(x)[0] for _ in range(3)][-1]
    layer.merge = "sum"
    for _ in range(3):
        assert_matches(layer(x)[0], joined[..., :6] + joined[..., 6:])
