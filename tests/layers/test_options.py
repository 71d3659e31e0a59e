"""The options that every layer takes, all on the compiled back end unless a test says otherwise."""

import copy

import pytest
import torch
from layer_tools import (
    LAYERS,
    Branching,
    Minimal,
    assert_matches,
    saved_bytes,
    seeded,
    sequence,
    with_gradients,
)
from torch import nn
from torch.nn.functional import dropout, linear

import cellwright as cw
from cellwright.layers.stack import quick_dropout

WITH_RECURRENT_WEIGHTS = [name for name in LAYERS if name != "MinGRU"]


@pytest.fixture(autouse=True)
def compiled():
    with cw.backend("cpu"):
        yield


def loop(step, x, states):
    outputs = []
    for t in range(len(x)):
        states = step(t, *states)
        outputs.append(states[0])
    return torch.stack(outputs), [state[None] for state in states]


def totals(layer, x, h):
    return linear(x, layer.weight_ih_l0, layer.bias_ih_l0), linear(h, layer.weight_hh_l0, layer.bias_hh_l0)


def lstm_step(layer, x, h, c):
    i, f, g, o = sum(totals(layer, x, h)).chunk(4, -1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def gru_step(layer, x, h, mask):
    (x_r, x_z, x_n), (h_r, h_z, h_n) = (total.chunk(3, -1) for total in totals(layer, x, h * mask))
    return [torch.lerp(torch.tanh(x_n + (x_r + h_r).sigmoid() * h_n), h, (x_z + h_z).sigmoid())]


MASKED_STEPS = {
    "LSTM": lambda layer, x, mask, h, c: lstm_step(layer, x, h * mask, c),
    "GRU": lambda layer, x, mask, h: gru_step(layer, x, h, mask),  # the carried h is not masked
    "Recurrent": lambda layer, x, mask, h: [layer.cells[0](x, h * mask)],
}


@pytest.mark.parametrize("name", MASKED_STEPS)
def test_recurrent_dropout_is_one_mask_for_each_sequence(name):
    layer, x = LAYERS[name](4, 6, recurrent_dropout=0.4), sequence(5, 3, 4)
    mask, zeros = seeded(dropout, torch.ones(3, 6), 0.4), [torch.zeros(3, 6)] * len(layer.state_widths)
    expected = loop(lambda t, *states: MASKED_STEPS[name](layer, x[t], mask, *states), x, zeros)
    assert_matches(with_gradients(seeded(layer, x), x, layer), with_gradients(expected, x, layer))


@pytest.mark.parametrize("name", WITH_RECURRENT_WEIGHTS)
def test_dropouts_act_in_training_only_and_as_the_plain_loop_has_them(name):
    plain, layer = (seeded(LAYERS[name], 4, 6, weight_dropout=p, recurrent_dropout=p) for p in (0, 0.4))
    x = sequence(5, 3, 4)
    results = with_gradients(seeded(layer, x), x, layer)
    with cw.backend("reference"):
        assert_matches(results, with_gradients(seeded(layer, x), x, layer))
        assert not torch.allclose(results[0], plain(x)[0], rtol=0.01)
        assert_matches(layer.eval()(x), plain(x), 0)


@pytest.mark.parametrize("option", ["recurrent_dropout", "weight_dropout"])
def test_a_layer_without_recurrent_weights_says_so(option):
    with pytest.warns(UserWarning, match="no recurrent weights"):
        cw.MinGRU(4, 6, **{option: 0.5})


def test_weight_dropout_masks_the_recurrent_matrix_once_a_call():
    layer, x = cw.LSTM(4, 6, weight_dropout=0.4), sequence(5, 3, 4)
    kept = seeded(quick_dropout, torch.ones(24, 6), 0.4) != 0
    weights = dict(layer.named_parameters(), weight_hh_l0=layer.weight_hh_l0 * kept / 0.6)
    expected = torch.func.functional_call(nn.LSTM(4, 6), weights, x)
    assert_matches(with_gradients(seeded(layer, x), x, layer), with_gradients(expected, x, layer))


@pytest.mark.parametrize("rate_at_first", [0, 0.5])
def test_weight_dropout_finds_the_recurrent_part_of_a_users_matrix(rate_at_first):
    layer, x = seeded(cw.Recurrent, Minimal, 4, 32, weight_dropout=rate_at_first), sequence(5, 3, 4)
    layer.weight_dropout, before = 0.5, copy.deepcopy(layer.state_dict())
    layer(x)[0].sum().backward()
    for matrix in layer.cells[0].gate, layer.cells[0].candidate:
        dropped = matrix.weight.grad == 0
        assert not dropped[:, :4].any()
        assert 0.42 < dropped[:, 4:].float().mean() < 0.58
        assert matrix.bias.grad.all()
    assert_matches(layer.state_dict(), before, 0)


def test_quick_dropout_draws_the_masks_that_stored_runs_resume_with():
    bits = seeded(torch.empty(100, dtype=torch.int64).random_, -(2**63), None)
    assert torch.equal(seeded(quick_dropout, torch.ones(400), 0.5), 2.0 * (bits.view(torch.int16) >= 0))


@pytest.mark.filterwarnings("ignore")
def test_weight_dropout_can_be_traced():
    traced = torch.jit.trace(cw.LSTM(4, 8, weight_dropout=0.5), x := sequence(5, 3, 4), check_trace=False)
    assert not torch.equal(traced(x)[0], traced(x)[0])


def test_weight_dropout_needs_a_cell_that_compiles():
    with pytest.raises(ValueError, match="weight_dropout needs a cell that compiles"):
        cw.Recurrent(Branching, 4, 6, weight_dropout=0.5)


def test_zoneout_keeps_each_state_at_its_own_rate():
    layer, x, zeros = seeded(cw.LSTM, 4, 32, zoneout=(0.1, 0.6)), sequence(1, 200, 4), torch.zeros(200, 32)
    for state, new, rate in zip(layer(x)[1], lstm_step(layer, x[0], zeros, zeros), (0.1, 0.6), strict=True):
        kept = state[0] == 0
        assert abs(kept.float().mean() - rate) < 0.03
        assert_matches(state[0], new.masked_fill(kept, 0))


def test_zoneout_passes_gradients_through_the_units_that_it_kept():
    layer, x = seeded(cw.GRU, 4, 6, zoneout=0.5), sequence(9, 3, 4)
    y, h = layer(x)
    kept = y == torch.cat([torch.zeros(1, 3, 6), y[:-1]])
    assert (kept[0] != kept[1]).any()
    expected = loop(lambda t, h: [h.where(kept[t], gru_step(layer, x[t], h, 1)[0])], x, [torch.zeros(3, 6)])
    assert_matches(with_gradients((y, h), x, layer), with_gradients(expected, x, layer))


def test_zoneout_takes_its_expectation_in_eval_mode():
    layer, x = cw.LSTM(4, 6, zoneout=(0.1, 0.6)).eval(), sequence(5, 3, 4)

    def step(t, h, c):
        new_h, new_c = lstm_step(layer, x[t], h, c)
        return new_h.lerp(h, 0.1), new_c.lerp(c, 0.6)

    assert_matches(layer(x), loop(step, x, [torch.zeros(3, 6)] * 2))


@pytest.mark.parametrize("name", LAYERS)
def test_every_layer_has_zoneout(name):
    plain, layer = (seeded(LAYERS[name], 4, 32, zoneout=rate) for rate in (0, 0.3))
    x = sequence(1, 400, 4)
    with torch.no_grad():
        kept, new = layer(x)[1], plain(x)[1]
    kept, new = (state[0] if isinstance(state, tuple) else state for state in (kept, new))
    assert abs((kept[new != 0] == 0).float().mean() - 0.3) < 0.03


def test_all_options_together_stay_compiled():
    options = {"recurrent_dropout": 0.2, "weight_dropout": 0.2, "zoneout": (0.1, 0.5), "layer_norm": True}
    layer, x = cw.LSTM(4, 6, **options), sequence(5, 3, 4)
    assert all(result.isfinite().all() for result in with_gradients(layer(x), x, layer))


@pytest.mark.parametrize(
    "merge, join", [("sum", torch.add), ("mean", lambda a, b: (a + b) / 2), ("product", torch.mul)]
)
def test_each_layer_merges_its_directions(merge, join):
    layer = seeded(cw.GRU, 6, 6, 2, bidirectional=True, merge=merge)
    singles = seeded(lambda: nn.ModuleList(nn.GRU(6, 6, bidirectional=True) for _ in range(2)))
    x = y = sequence(5, 3, 6)
    for single in singles:
        y = join(*single(y)[0].chunk(2, -1))
    assert layer.output_size == 6
    assert_matches(with_gradients(layer(x)[0], x, layer), with_gradients(y, x, singles))


@pytest.mark.parametrize("name", LAYERS)
def test_every_layer_stacks_merged_directions(name):
    layer = LAYERS[name](6, 6, 2, bidirectional=True, merge="sum")
    with torch.no_grad():
        assert layer(sequence(5, 3, 6))[0].shape == (5, 3, 6)


@pytest.mark.parametrize(
    "name, gate, sign", [("LSTM", 1, 1), ("GRU", 1, 1), ("SRU", 0, 1), ("MinGRU", 0, -1), ("SLSTM", 1, 1)]
)
def test_forget_bias_is_set_in_every_cell(name, gate, sign):
    layer = LAYERS[name](4, 6, 3, bidirectional=True, forget_bias=1)
    for _ in "built", "reset":
        for index in range(6):
            total = sum(weight for key, weight in layer.weights(index).items() if key.startswith("bias"))
            assert torch.equal(total.view(-1, 6)[gate], torch.full((6,), float(sign)))
        layer.reset_parameters()


@pytest.mark.parametrize(
    "name, signs", [("LSTM", [-1, 1]), ("GRU", [0, 1]), ("SRU", [1]), ("MinGRU", [-1]), ("SLSTM", [-1, 1])]
)
def test_chrono_spreads_the_memory_times_evenly(name, signs):
    torch.manual_seed(0)
    layer = LAYERS[name](2, 200, 2, chrono=1000)
    for index in range(2):
        total = sum(weight for key, weight in layer.weights(index).items() if key.startswith("bias"))
        gates = [sign * bias for sign, bias in zip(signs, total.view(-1, 200), strict=False) if sign]
        times = 1 / (1 - gates[0].sigmoid())  # for which a leaky unit remembers
        assert torch.equal(gates[0], gates[-1])
        torch.testing.assert_close(times.sort()[0], torch.linspace(2, 1000, 200), atol=120, rtol=0)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("setting", ["plain", "noisy", "autocast"])
def test_recompute_changes_no_result(backend, setting):
    noise = {"zoneout": (0.2, 0.4), "recurrent_dropout": 0.3, "weight_dropout": 0.3, "dropout": 0.3}
    layer = cw.LSTM(12, 6, 2, bidirectional=True, **(noise if setting == "noisy" else {}))
    x, hx = sequence(11, 3, 12), (sequence(4, 3, 6), sequence(4, 3, 6))
    results = []
    for layer.recompute in None, 4:
        # Autocast's cache would round the sum of a weight's gradients, in an order that segments change.
        narrow = torch.autocast("cpu", enabled=setting == "autocast", cache_enabled=False)
        with cw.backend(backend), narrow:
            outputs = seeded(layer, x, hx, lengths=[11, 4, 6], resets=sequence(11, 3) > 0.5)
        layer.eval()  # neither this nor leaving the block may change what is computed again
        results.append(with_gradients(outputs, x, hx, layer))
        layer.train()
    assert_matches(*results)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("make", [cw.LSTM, lambda *sizes, **o: cw.Recurrent(torch.nn.GRUCell, *sizes, **o)])
def test_recompute_notices_a_weight_that_is_edited_before_the_backward_pass(backend, make):
    layer = make(4, 6, recompute=5)
    with cw.backend(backend):
        y = layer(sequence(11, 3, 4))[0]
    with torch.no_grad():
        list(layer.parameters())[1].mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_recompute_keeps_a_narrow_layers_state_wide():
    layer, x = cw.LSTM(4, 6, dtype=torch.bfloat16), sequence(11, 3, 4).bfloat16()
    whole = layer(x)
    layer.recompute = 2
    assert_matches(layer(x), whole, 0)


def test_recompute_cuts_saved_activations():
    whole, segmented = (cw.LSTM(32, 32, recompute=steps) for steps in (None, 100))
    x = sequence(10_000, 2, 32)
    one_segment = saved_bytes(lambda: whole(x[:100].clone()))
    assert 4 * (saved_bytes(lambda: segmented(x)) + one_segment) < saved_bytes(lambda: whole(x))


@pytest.mark.parametrize("compile_it", [False, True])
@pytest.mark.parametrize("optimiser", [torch.optim.SGD, lambda *args: torch.optim.Adam(*args, fused=True)])
def test_indrnn_keeps_its_bound(compile_it, optimiser):
    layer, x = seeded(cw.IndRNN, 4, 6, max_steps=10), sequence(10, 3, 4)
    run = torch.compile(layer, fullgraph=True, backend="aot_eager") if compile_it else layer
    steps, bound = optimiser(layer.parameters(), 0.5), 2**0.1
    for _ in range(4):
        steps.zero_grad()
        penalty = layer.weight_hh_l0.square().sum()  # holds the parameter while the layer moves it
        (0.01 * penalty - run(x)[0].sum() - run(x)[0].sum()).backward()
        assert layer.weight_hh_l0.abs().max() <= bound
        steps.step()
    assert layer.weight_hh_l0.max() > bound
    # In eval mode the parameter stays as it is, and still the bound holds.
    layer.eval()
    u, inputs = layer.weight_hh_l0.clamp(-bound, bound), linear(x, layer.weight_ih_l0, layer.bias_ih_l0)
    assert_matches(run(x), loop(lambda t, h: [torch.relu(inputs[t] + u * h)], x, [torch.zeros(3, 6)]))
