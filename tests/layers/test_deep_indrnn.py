import copy

import pytest
import torch
from layer_tools import assert_matches, leaves, loss_of, seeded, sequence, with_gradients
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import cellwright as cw
from cellwright.layers.deep_indrnn.norm import SequenceNorm

SHAPES = {"plain": 2, "residual": 3, "dense": (2, 1)}


@pytest.fixture(autouse=True)
def compiled():
    with cw.backend("cpu"):
        yield


def network_of(connection, **options):
    return seeded(cw.DeepIndRNN, 3, 4, SHAPES[connection], connection=connection, **options)


def recur(part, x):
    """The recurrence written out, with channels on the axis after the batch."""
    u, states = part.cell.weight_hh.view(-1, *[1] * (x.dim() - 3)), [0]
    for step in x:
        states.append(torch.relu(step + u * states[-1]))
    return torch.stack(states[1:])


def connect(part, x):
    return nn.functional.linear(x, part.weight, part.bias)


def normalise(part, x, axes):
    variance, mean = torch.var_mean(x, axes, correction=0, keepdim=True)
    return (x - mean) / (variance + 1e-5).sqrt() * part.norm.weight + part.norm.bias


@pytest.mark.parametrize("norm, axes", [("step", 1), ("sequence", (0, 1))])
@pytest.mark.parametrize("position", ["before", "after"])
def test_a_plain_stack_equals_its_equations(norm, axes, position):
    network = network_of("plain", norm=norm, norm_position=position)
    x = y = sequence(6, 16, 3)
    for weights, part in zip(network.parts[::2], network.parts[1::2], strict=True):
        y = connect(weights, y)
        y = (
            recur(part, normalise(part, y, axes))
            if position == "before"
            else normalise(part, recur(part, y), axes)
        )
    assert_matches(with_gradients(network(x)[0], x, network), with_gradients(y, x, network))


def test_a_residual_stack_equals_its_equations():
    network, x = network_of("residual", norm=None), sequence(6, 5, 3)
    stem, (first, first_weights, second, second_weights), last = network.parts
    y = connect(stem, x)
    y = recur(last, y + connect(second_weights, recur(second, connect(first_weights, recur(first, y)))))
    assert_matches(with_gradients(network(x)[0], x, network), with_gradients(y, x, network))


def test_a_dense_stack_equals_its_equations():
    network, x = cw.DeepIndRNN(3, 4, 1, connection="dense", norm=None), sequence(6, 5, 3)
    stem_weights, stem, (wide_weights, wide, narrow_weights, narrow), last_weights, last = network.parts
    y = recur(stem, connect(stem_weights, x))
    y = torch.cat([y, recur(narrow, connect(narrow_weights, recur(wide, connect(wide_weights, y))))], -1)
    y = recur(last, connect(last_weights, y))
    assert_matches(with_gradients(network(x)[0], x, network), with_gradients(y, x, network))


def trained_once(network, x, **call):
    results = seeded(network, x, **call)
    return [*with_gradients(results, x, network), *network.buffers()]


@pytest.mark.parametrize(
    "connection, options",
    [
        ("plain", {"norm": "sequence"}),
        ("plain", {"norm": "sequence", "norm_position": "before"}),
        ("residual", {"norm": "step"}),
    ],
)
@pytest.mark.parametrize("resets", [None, torch.eye(6, 8, dtype=torch.bool)])
def test_fused_layers_equal_their_parts_called_in_turn(connection, options, resets):
    x, call = sequence(6, 8, 3), {"lengths": [6, 0, 3, 6, 1, 5, 6, 6], "resets": resets}
    fused, apart = (network_of(connection, dropout=0.3, **options) for _ in range(2))
    for training in True, False:
        with cw.backend("reference"):
            expected = trained_once(apart.train(training), x, **call)
        assert_matches(trained_once(fused.train(training), x, **call), expected)


def test_a_small_variance_beside_a_large_mean_is_kept():
    network = seeded(cw.DeepIndRNN, 3, 4, 1, norm="sequence")
    nn.init.constant_(network.parts[0].bias, 1000)
    nn.init.zeros_(network.parts[1].cell.weight_hh)
    network.parts[1].norm.momentum = 1
    x = sequence(500, 4, 3)
    network(x)
    expected = (x.double() @ network.parts[0].weight.double().T).var((0, 1))
    assert_matches(network.parts[1].norm.running_var, expected)


def test_a_plain_stack_makes_no_pass_for_its_connections_or_norms(monkeypatch):
    monkeypatch.setattr(nn.Linear, "forward", None)
    monkeypatch.setattr(SequenceNorm, "forward", None)
    y, _ = network_of("plain", norm="sequence", dropout=0.3)(sequence(6, 8, 3))
    assert y.mean((0, 1)).abs().max() < 1e-5


def test_dense_widths_are_the_papers():
    assert network_of("dense").state_widths == (24, 16, 4, 16, 4, 16, 16, 4, 10)


def test_a_convolutional_stack_equals_its_equations():
    network = seeded(cw.DeepIndRNN, 3, 4, 1, kernel_size=3, norm="sequence", norm_position="before")
    x = sequence(6, 2, 3, 5, 7)
    weights, part = network.parts
    frames = nn.functional.conv2d(x.flatten(0, 1), weights.weight, padding=1)
    frames = nn.functional.batch_norm(frames, None, None, part.norm.weight, part.norm.bias, training=True)
    y = recur(part, frames.unflatten(0, (6, 2)))
    assert_matches(with_gradients(network(x), x, network), with_gradients((y, y[-1]), x, network))


@pytest.mark.parametrize(
    "norm, training, leaks", [("step", True, False), ("sequence", False, False), ("sequence", True, True)]
)
def test_only_statistics_of_the_whole_sequence_see_the_future(norm, training, leaks):
    x = sequence(6, 5, 3)
    y = network_of("residual", norm=norm).train(training)(x, lengths=[6, 2, 2, 1, 2])[0]
    (slope,) = torch.autograd.grad(loss_of(y[:3]), x)
    assert slope[:3].any()
    assert slope[3:].any() == leaks


@pytest.mark.parametrize("connection", SHAPES)
@pytest.mark.parametrize("norm, position, pixels", [("step", "before", ()), ("sequence", "after", (3, 2))])
def test_padding_changes_nothing(connection, norm, position, pixels):
    lengths, results = torch.tensor([5, 2, 0, 4]), []
    for steps, value in (5, 0), (8, torch.nan):
        network = network_of(connection, norm=norm, norm_position=position, kernel_size=3 if pixels else None)
        source = sequence(5, 4, 3, *pixels)
        x = torch.cat([source, source])[:steps]
        padding = torch.arange(steps)[:, None] >= lengths
        x[padding] = value
        y, states = network(x, lengths=lengths)
        assert not y[padding].any()
        results.append([*with_gradients((y[:5], states), source), *network.buffers()])
        assert all(
            gradient.isfinite().all() for gradient in with_gradients(network(x, lengths=lengths), network)
        )
    assert_matches(*results)


@pytest.mark.parametrize("per_step", [False, True])
def test_statistics_are_those_of_the_real_steps(per_step):
    norm, plain, x = SequenceNorm(3, per_step), nn.BatchNorm1d(3), sequence(5, 4, 3)
    real = torch.arange(5)[:, None] < torch.tensor([5, 3, 0, 5])
    y, expected = norm(x, ~real[..., None]), plain(x[real])
    if per_step:
        expected = torch.cat([nn.BatchNorm1d(3)(x[t, real[t]]) for t in range(5)])
    assert_matches(
        [y[real], norm.running_mean, norm.running_var], [expected, plain.running_mean, plain.running_var]
    )
    assert_matches(norm.eval()(x, None)[real], plain.eval()(x[real]))


@pytest.mark.parametrize("per_step", [False, True])
def test_a_lone_value_is_normalised_by_the_running_statistics(per_step):
    norm, x = SequenceNorm(3, per_step), sequence(1, 1, 3)
    assert_matches(norm(x, None), x)
    assert_matches(norm.state_dict(), SequenceNorm(3, per_step).state_dict(), 0)


def test_dropout_is_shared_over_time():
    network, x = seeded(cw.DeepIndRNN, 3, 50, 2, dropout=0.3), sequence(6, 40, 3)
    seen = []
    nn.init.ones_(network.parts[1].norm.bias)  # so that only dropout makes zeros
    network.parts[1].register_forward_hook(lambda module, args, y: seen.append(y == 0))
    network(x), network.eval()(x)
    dropped, dropped_in_eval = seen
    assert (dropped == dropped[0]).all()
    assert abs(dropped.float().mean() - 0.3) < 0.04
    assert not dropped_in_eval.any()


@pytest.mark.parametrize("connection, pixels", [("residual", ()), ("dense", ()), ("plain", (3, 2))])
def test_carried_state_resets_and_call_forms(connection, pixels):
    network = network_of(connection, kernel_size=3 if pixels else None).eval()
    x = sequence(6, 2, 3, *pixels)
    y, states = network(x)
    first, middle = network(x[:4])
    assert_matches([first, *network(x[4:], middle)], [y[:4], y[4:], states])
    assert_matches(network(x[4:, 1], [state[1] for state in middle]), [y[4:, 1], [s[1] for s in states]])

    resets = torch.zeros(6, 2, dtype=torch.bool)
    resets[4, 0] = True
    expected = torch.stack([network(x[4:, 0])[0], y[4:, 1]], 1)
    assert_matches(network(x, resets=resets)[0][4:], expected)

    packed, packed_states = network(pack_padded_sequence(x, [4, 6], enforce_sorted=False))
    assert_matches([pad_packed_sequence(packed)[0], packed_states], network(x, lengths=[4, 6]))
    twin = copy.deepcopy(network)
    twin.batch_first = True
    assert_matches(twin(x.transpose(0, 1)), [y.transpose(0, 1), states])


def test_recurrent_weights_start_and_stay_within_the_bound():
    network, bound = network_of("residual", max_steps=100, max_gain=5), 5**0.01
    *others, last = (weight for name, weight in network.named_parameters() if name.endswith("weight_hh"))
    assert last.min() >= 1 / bound > torch.cat(others).min()
    nn.init.constant_(last, 3)
    network(sequence(6, 5, 3))
    assert last.max() <= bound


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_narrow_precision(dtype):
    network, x = network_of("residual", dtype=dtype), sequence(6, 5, 3, dtype=dtype)
    with torch.autocast("cpu", enabled=dtype == torch.float32):
        results = network(x, network(x)[1], lengths=[6, 5, 4, 3, 2])
    assert {result.dtype for result in leaves(results)} == {dtype}
    assert all(result.isfinite().all() for result in with_gradients(results, network))


@pytest.mark.slow
def test_a_21_layer_residual_stack_learns_the_adding_problem():
    def batch(size, steps=20):
        values, marks = torch.rand(steps, size), torch.rand(steps, size).argsort(0) < 2
        return torch.stack([values, marks], -1), (values * marks).sum(0)[:, None] - 1

    torch.manual_seed(0)
    network = cw.DeepIndRNN(2, 16, 21, connection="residual", norm="sequence", max_steps=20)
    head = nn.Linear(16, 1)
    assert len(network.state_widths) == 21
    optimiser = torch.optim.Adam([*network.parameters(), *head.parameters()], 0.01, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0.01, 250)
    for _ in range(250):
        x, target = batch(32)
        optimiser.zero_grad()
        nn.functional.mse_loss(head(network(x)[0][-1]), target).backward()
        optimiser.step()
        schedule.step()
    x, target = batch(500)
    assert nn.functional.mse_loss(head(network.eval()(x)[0][-1]), target) < 0.03  # a constant scores 1/6


@pytest.mark.parametrize(
    "name, options",
    [
        ("num_layers", {"connection": "residual"}),
        ("num_layers", {"num_layers": (2, 2)}),
        ("num_layers", {"connection": "dense", "num_layers": ()}),
        ("connection", {"connection": "highway"}),
        ("norm", {"norm": "layer"}),
        ("norm_position", {"norm_position": "inside"}),
        ("kernel_size", {"kernel_size": 0}),
        ("dropout", {"dropout": 2}),
    ],
)
def test_bad_options(name, options):
    with pytest.raises((TypeError, ValueError), match=name):
        cw.DeepIndRNN(3, 4, **{"num_layers": 2} | options)


@pytest.mark.parametrize(
    "name, arguments",
    [
        ("x", {"input": torch.zeros(6, 2, 3)}),
        ("x", {"input": torch.zeros(6, 2, 4, 5, 5)}),
        ("x", {"input": torch.zeros(6, 2, 3, 5, 5).double()}),
        ("hx", {"hx": torch.zeros(2, 2, 4, 5, 5)}),
        ("hx", {"hx": [torch.zeros(2, 4)] * 2}),
        ("lengths", {"lengths": [7, 1]}),
    ],
)
def test_bad_calls(name, arguments):
    with pytest.raises(ValueError, match=rf"\b{name}\b"):
        network_of("plain", kernel_size=3)(**{"input": torch.zeros(6, 2, 3, 5, 5)} | arguments)
