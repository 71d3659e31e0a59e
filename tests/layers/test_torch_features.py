"""Layers beside the rest of PyTorch: autocast, transforms, copies, threads and processes."""

import copy
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from layer_tools import (
    LAYERS,
    Minimal,
    assert_matches,
    leaves,
    loss_of,
    seeded,
    sequence,
    twins,
    with_gradients,
)
from torch import distributed, func, nn
from torch.nn.utils import parametrizations
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import cellwright as cw

needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="forks")


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("name", ["RNN", "GRU", "LSTM"])
def test_autocast_returns_float32_for_every_form(name, backend):
    ours, theirs = twins(name, 4, 6)
    x = sequence(5, 3, 4)
    for form in (lambda x: x), (lambda x: pack_padded_sequence(x, [5, 3, 2])):
        expected = with_gradients(theirs(form(x)), x, theirs)
        for dtype in torch.float32, torch.bfloat16:
            with torch.autocast("cpu", torch.bfloat16), cw.backend(backend):
                results = ours(form(x.to(dtype)))
            assert {result.dtype for result in leaves(results)} == {torch.float32}
            assert_matches(with_gradients(results, x, ours), expected, 4 * torch.finfo(torch.bfloat16).eps)


def test_autocast_narrows_only_products():
    layer, x = cw.LSTM(4, 6), sequence(50, 3, 4)
    for matrix in layer.weight_ih_l0, layer.weight_hh_l0:
        nn.init.zeros_(matrix)
    expected = layer(x)
    with torch.autocast("cpu", torch.bfloat16):
        assert_matches(layer(x), expected, 1e-6)


@pytest.fixture
def pair():
    """Our GRU, and the plain loop over its weights."""
    layer = seeded(cw.GRU, 4, 6)

    def plain(x):
        states = [x.new_zeros(x.shape[1], 6)]
        for step in x:
            states.append(torch.gru_cell(step, states[-1], *layer.all_weights[0]))
        return torch.stack(states[1:]), states[-1][None]

    return layer, plain


def test_vmap(pair):
    layer, plain = pair
    xs = sequence(2, 5, 3, 4)
    assert_matches(func.vmap(layer)(xs)[0], torch.stack([plain(x)[0] for x in xs]))


@pytest.mark.parametrize("name", ["LSTM", "IndRNN", "Recurrent"])
def test_per_sample_gradients_with_lengths(name):
    layer, lengths = LAYERS[name](4, 6, bidirectional=True, recompute=2), torch.tensor([5, 2, 0])
    xs = sequence(3, 5, 4).detach().masked_fill((torch.arange(5) >= lengths[:, None])[..., None], torch.nan)

    def loss(weights, x, length):
        return loss_of(func.functional_call(layer, weights, x, {"lengths": length}))

    per_sample = func.vmap(func.grad(loss), (None, 0, 0))
    weights = dict(layer.named_parameters())
    gradients = per_sample(weights, xs, lengths)
    for row in range(3):
        expected = torch.autograd.grad(loss(weights, xs[row], lengths[row]), list(weights.values()))
        assert_matches([gradient[row] for gradient in gradients.values()], expected)
    with pytest.raises(ValueError, match="lengths"):
        per_sample(weights, xs, lengths + 1)


@pytest.mark.parametrize("name", LAYERS)
def test_func_grad_of_the_input(name):
    layer, x = LAYERS[name](4, 6), sequence(5, 3, 4)
    with cw.backend("reference"):
        expected = with_gradients(layer(x), x)[-1]
    assert_matches(func.grad(lambda x: loss_of(layer(x)))(x), expected)


def test_forward_mode_derivatives(pair):
    x, tangent = sequence(5, 3, 4), torch.ones(5, 3, 4)
    actual, expected = (func.jvp(function, (x,), (tangent,)) for function in pair)
    assert_matches(actual, expected)
    forward_ad = torch.autograd.forward_ad
    with forward_ad.dual_level():
        y = pair[0](forward_ad.make_dual(x, tangent))[0]
        assert_matches(forward_ad.unpack_dual(y).tangent, expected[1][0])


@pytest.mark.parametrize("recompute", [None, 2])
def test_a_gradient_penalty(pair, recompute):
    x, results = sequence(5, 3, 4), []
    pair[0].recompute = recompute
    for function in pair:
        with cw.backend("cpu"):
            (slope,) = torch.autograd.grad(loss_of(function(x)), x, create_graph=True)
        results.append(with_gradients(slope.square(), x, pair[0]))
    assert_matches(*results)


def test_a_gradient_penalty_with_lengths_resets_and_both_directions():
    layer, x, results = cw.LSTM(4, 6, bidirectional=True), sequence(5, 3, 4), []
    for backend in "cpu", "reference":
        with cw.backend(backend):
            outputs = layer(x, lengths=[5, 3, 0], resets=sequence(5, 3) > 0.5)
        (slope,) = torch.autograd.grad(loss_of(outputs), x, create_graph=True)
        results.append(with_gradients(slope.square(), x, layer))
    assert_matches(*results)


def test_a_vectorised_jacobian(pair):
    x = sequence(3, 2, 4)
    assert_matches(*(torch.autograd.functional.jacobian(function, x, vectorize=True) for function in pair))


def test_backward_twice_through_one_graph(pair):
    x = sequence(5, 3, 4)
    loss = loss_of(pair[0](x))
    assert_matches(*(torch.autograd.grad(loss, x, retain_graph=True) for _ in range(2)), 0)


def test_a_weight_changed_before_the_backward_pass_is_an_error(pair):
    y = pair[0](sequence(5, 3, 4))[0]
    nn.init.zeros_(pair[0].weight_hh_l0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_parametrization_within_a_users_cell():
    layer, x = cw.Recurrent(Minimal, 4, 6), sequence(5, 3, 4)
    layer(x)
    parametrizations.weight_norm(layer.cells[0].gate)
    with cw.backend("cpu"):
        results = with_gradients(layer(x), x, layer)
    with cw.backend("reference"):
        assert_matches(results, with_gradients(layer(x), x, layer))


@pytest.mark.filterwarnings("ignore::cellwright.SlowCellWarning")
def test_hooks_run_once_on_a_layer_and_at_every_step_in_a_cell():
    layer, x, seen = cw.Recurrent(Minimal, 4, 6), sequence(5, 3, 4), []
    layer(x)
    layer.register_forward_hook(lambda *args: seen.append("layer"))
    layer.cells[0].gate.register_forward_hook(lambda *args: seen.append("gate"))
    layer(x)
    assert seen == ["gate"] * 5 + ["layer"]


@pytest.mark.parametrize("name", ["LSTM", "Recurrent"])
def test_functional_call(name):
    layer, other, x = LAYERS[name](4, 6), LAYERS[name](4, 6), sequence(5, 3, 4)
    with cw.backend("cpu"):
        results = func.functional_call(layer, dict(other.named_parameters()), x)
    assert_matches(with_gradients(results, other), with_gradients(other(x), other), 0)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_a_copy_is_equal_and_independent(name, duplicate):
    layer, x = LAYERS[name](4, 6), sequence(5, 3, 4)
    expected, twin = layer(x), duplicate(layer)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    assert_matches(twin(x), expected, 0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    layer, x, results = cw.GRU(4, 7, zoneout=0.3), sequence(5, 3, 4), []
    for function in (lambda x: checkpoint(layer, x, use_reentrant=reentrant)), layer:
        layer.zero_grad()
        loss_of(seeded(function, x)).backward()
        results.append([parameter.grad for parameter in layer.parameters()])
    assert_matches(*results, 0)


def test_a_layer_first_used_in_inference_mode_still_trains():
    ours, theirs = twins("GRU", 5, 9)
    x = sequence(5, 3, 5)
    with torch.inference_mode(), cw.backend("cpu"):
        assert_matches(ours(x.clone(), lengths=[5] * 3), theirs(x))
    assert_matches(with_gradients(ours(x), x, ours), with_gradients(theirs(x), x, theirs))


def test_updates_that_leave_no_trace_in_a_parameters_version_are_seen():
    layers, x = list(twins("LSTM", 4, 6)), sequence(5, 3, 4)
    for layer in layers:
        optimiser = torch.optim.Adam(layer.parameters(), 0.01, fused=True)
        for _ in range(3):
            optimiser.zero_grad()
            loss_of(layer(x)).backward()
            optimiser.step()
            layer.weight_hh_l0.data.mul_(1.1)
    assert_matches(*(layer(x) for layer in layers))


def test_several_threads_share_one_layer():
    ours, theirs = twins("LSTM", 5, 11, 2)  # sizes of its own, so that the threads also race to compile
    inputs = [sequence(20 + number, 1 + number % 5, 5) for number in range(24)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: with_gradients(ours(x), x, ours), inputs))
    assert_matches(results, [with_gradients(theirs(x), x, theirs) for x in inputs])


@needs_fork
@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*multi-threaded.*fork")
def test_forked_data_loader_workers_run_a_layer():
    layer, inputs = cw.GRU(4, 6).requires_grad_(False), [torch.randn(300, 64, 4) for _ in range(2)]
    threads = torch.get_num_threads()
    torch.set_num_threads(2)  # the parent's thread pool does not survive the fork
    try:
        expected = [layer(x) for x in inputs]
    finally:
        torch.set_num_threads(threads)
    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 60}
    assert_matches(list(DataLoader(inputs, batch_size=None, collate_fn=layer, **options)), expected)


def distributed_model():
    return seeded(cw.LSTM, 4, 6, bidirectional=True)


def train_one_rank(rank, folder):
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    model = nn.parallel.DistributedDataParallel(distributed_model())
    for _ in range(2):  # an unused parameter would show on the second step
        model.zero_grad()
        model(sequence(5, 4, 4).chunk(2, 1)[rank])[0].square().mean().backward()
    torch.save([parameter.grad for parameter in model.parameters()], folder / f"{rank}.pt")
    distributed.destroy_process_group()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
def test_distributed_data_parallel_averages_gradients(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    layer = distributed_model()
    layer(sequence(5, 4, 4))[0].square().mean().backward()
    torch.multiprocessing.spawn(train_one_rank, (tmp_path,), nprocs=2)
    for rank in range(2):
        assert_matches(torch.load(tmp_path / f"{rank}.pt"), [p.grad for p in layer.parameters()])
