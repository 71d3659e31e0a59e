"""Lengths, resets, carried state, users' cells in layers, and the choice of back end."""

import warnings
from typing import NamedTuple

import pytest
import torch
from layer_tools import (
    LAYERS,
    Branching,
    Minimal,
    assert_matches,
    leaves,
    saved_bytes,
    seeded,
    sequence,
    twins,
    with_gradients,
)
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import cellwright as cw


@pytest.fixture(params=["cpu", "reference"])
def each_backend(request):
    with cw.backend(request.param):
        yield


def test_each_ragged_row_equals_that_sequence_alone(each_backend):
    ours, theirs = twins("LSTM", 4, 6, 2, bidirectional=True)
    x, h, c = sequence(4, 3, 4), sequence(4, 3, 6), sequence(4, 3, 6) + 1
    y, (h_n, c_n) = ours(x, (h, c), lengths=[4, 2, 0])
    for row, length in enumerate([4, 2]):
        alone = theirs(x[:length, row], (h[:, row], c[:, row]))
        together = y[:length, row], h_n[:, row], c_n[:, row]
        assert_matches(leaves(together), alone)
    assert not y[2:, 1].any() and not y[:, 2].any()
    assert_matches([h_n[:, 2], c_n[:, 2]], [h[:, 2], c[:, 2]], 0)


@pytest.mark.parametrize("lengths", [[4, 2, 0], [0, 0, 0]])
def test_padding_is_never_read(each_backend, lengths):
    layer = cw.LSTM(4, 6, 2, bidirectional=True)
    padding = (torch.arange(4)[:, None] >= torch.tensor(lengths))[..., None]
    results = []
    for value in 0, torch.nan:
        x = sequence(4, 3, 4).detach().masked_fill(padding, value).requires_grad_()
        results.append(with_gradients(layer(x, lengths=lengths), x, layer))
    assert all(result.isfinite().all() for result in results[1])
    assert_matches(*results, 0)


def test_a_ragged_batch_saves_only_its_real_steps():
    layer, x, lengths = cw.LSTM(4, 32), sequence(400, 16, 4), torch.linspace(100, 400, 16).long()
    packed = pack_padded_sequence(x, lengths, enforce_sorted=False)
    padded = saved_bytes(lambda: layer(x))
    assert saved_bytes(lambda: layer(x, lengths=lengths)) < 0.7 * padded  # 62.5% of the steps are real
    assert saved_bytes(lambda: layer(packed)) < 0.7 * padded


def test_lengths_may_be_reused_before_the_backward_pass():
    layer, x, lengths = cw.GRU(4, 6), sequence(4, 3, 4), torch.tensor([1, 2, 0])
    expected, results = with_gradients(layer(x, lengths=lengths), x), layer(x, lengths=lengths)
    lengths.fill_(4)
    assert_matches(with_gradients(results, x), expected, 0)


@pytest.mark.parametrize("bidirectional", [False, True])
def test_a_reset_splits_a_row_into_two_runs(each_backend, bidirectional):
    ours, theirs = twins("GRU", 4, 6, bidirectional=bidirectional)
    x, hx = sequence(6, 2, 4), sequence(ours.directions, 2, 6)
    resets = torch.zeros(6, 2, dtype=torch.bool)
    resets[3, 0] = True
    # Each direction starts from hx in the episode that it meets first, and from zeros in the other.
    ahead = torch.tensor([[1.0], [0.0]])[: ours.directions]
    first, h_first = theirs(x[:3, 0], hx[:, 0] * ahead)
    second, h_second = theirs(x[3:, 0], hx[:, 0] * (1 - ahead))
    expected = (
        torch.cat([first, second]),
        h_second * ahead + h_first * (1 - ahead),
        *theirs(x[:, 1], hx[:, 1]),
    )
    y, h = ours(x, hx, resets=resets)
    actual = y[:, 0], h[:, 0], y[:, 1], h[:, 1]
    assert_matches(with_gradients(actual, x, hx, ours), with_gradients(expected, x, hx, theirs))


def test_resets_in_padding_are_ignored(each_backend):
    layer, x, hx = cw.GRU(4, 6, bidirectional=True), sequence(6, 2, 4), sequence(2, 2, 6)
    resets = torch.arange(6)[:, None] >= torch.tensor([3, 0])
    assert_matches(layer(x, hx, lengths=[3, 0], resets=resets), layer(x, hx, lengths=[3, 0]))


def test_lengths_and_resets_follow_every_call_form():
    layer, x, lengths = cw.GRU(4, 6, bidirectional=True), sequence(6, 3, 4), [2, 6, 5]
    resets = sequence(6, 3) > 0.5
    y, h = layer(x, lengths=lengths, resets=resets)
    assert_matches(layer(x[:, 2], lengths=5, resets=resets[:, 2]), (y[:, 2], h[:, 2]))
    packed, packed_resets = (pack_padded_sequence(t, lengths, enforce_sorted=False) for t in (x, resets))
    for given in resets, packed_resets:
        assert_matches(pad_packed_sequence(layer(packed, resets=given)[0])[0], y)
    layer.batch_first = True
    assert_matches(layer(x.transpose(0, 1), lengths=lengths, resets=resets.t()), (y.transpose(0, 1), h))


@pytest.mark.parametrize("name", LAYERS)
def test_streaming_in_chunks_equals_one_call(name):
    layer, x, state, outputs = LAYERS[name](6, 6, 2), sequence(100, 3, 6), None, []
    with torch.no_grad(), cw.backend("cpu"):
        for chunk in x.split([1, 7, 92]):
            y, state = layer(chunk, state)
            outputs.append(y)
        assert_matches((torch.cat(outputs), state), layer(x))


def test_full_gate_recurrence_starts_its_gates_at_zero():
    layer, x, h = cw.LSTM(4, 6, variant="fgr"), sequence(5, 3, 4), sequence(1, 3, 6)
    assert_matches(layer(x, (h, h)), layer(x, (h, h, torch.zeros(1, 3, 18))), 0)


def test_a_narrow_lstm_keeps_a_wide_cell_state():
    layer, x = seeded(cw.LSTM, 4, 6, forget_bias=8).bfloat16(), torch.ones(1000, 1, 4)
    narrow = layer(x.bfloat16())[1][1]
    wide = layer.float()(x)[1][1]
    assert wide.abs().max() > 64  # far beyond where bfloat16 sums stall
    assert_matches(narrow, wide, 0.02)


def test_states_and_gates_are_available_at_every_step():
    class Watched(Minimal):
        def forward(self, x, state):
            return super().forward(x, state[0]), torch.sigmoid(self.gate(torch.cat([x, state[0]], -1)))

    layer, cell, x, zeros = cw.LSTM(4, 6), Watched(4, 6), sequence(5, 3, 4), torch.zeros(3, 6)
    with cw.backend("cpu"):
        (hs, cs), _ = cw.scan(layer.cell(0), x, (zeros, zeros), all_states=True)
        (states, gates), _ = cw.scan(cell, x, (zeros, zeros), all_states=True)
    assert_matches([hs, cs], [layer(x)[0], torch.cat([layer(x[: t + 1])[1][1] for t in range(5)])])
    previous = torch.cat([zeros[None], states[:-1]])
    assert_matches(gates, torch.sigmoid(cell.gate(torch.cat([x, previous], -1))))


def test_indrnn_learns_from_the_first_of_5000_steps():
    torch.manual_seed(0)
    layer, head = cw.IndRNN(1, 16, 2, max_steps=5000), nn.Linear(16, 1)
    assert (layer.weight_hh_l1 - 1).abs().max() < 1e-3
    # Biases add up over all the steps, so they need far smaller updates than the weights.
    weights = [layer.weight_ih_l0, layer.weight_ih_l1, *head.parameters()]
    optimiser = torch.optim.Adam(weights, 0.02)
    x = torch.zeros(5000, 8, 1)
    x[0] = target = torch.linspace(-1, 1, 8)[:, None]
    for _ in range(100):
        loss = (head(layer(x)[1][-1]) - target).square().mean()
        layer.zero_grad(), head.zero_grad()
        loss.backward()
        optimiser.step()
    assert loss < 0.05 * target.var()


@pytest.mark.parametrize("name", ["GRU", "LSTM"])
def test_recurrent_makes_torchs_layer_from_torchs_cell(name):
    ours = seeded(cw.Recurrent, getattr(nn, f"{name}Cell"), 4, 6, 2, bidirectional=True, batch_first=True)
    theirs = seeded(getattr(nn, name), 4, 6, 2, bidirectional=True, batch_first=True)
    x = sequence(3, 5, 4)
    with cw.backend("cpu"):
        assert_matches(with_gradients(ours(x), x, ours), with_gradients(theirs(x), x, theirs))


class State(NamedTuple):
    h: torch.Tensor
    energy: torch.Tensor


class LearnedStart(Minimal):
    def __init__(self, input_size, hidden_size):
        super().__init__(input_size, hidden_size)
        self.start = nn.Parameter(torch.randn(hidden_size))

    def initial_state(self, batch):
        return State(self.start.expand(batch, -1), torch.zeros(batch, 1))

    def forward(self, x, state):
        h = super().forward(x, state.h)
        return State(h, state.energy + h.square().sum(-1, keepdim=True))


def test_recurrent_uses_the_cells_initial_state(each_backend):
    layer, x = cw.Recurrent(LearnedStart, 4, 6), sequence(5, 3, 4)
    states = [layer.cells[0].initial_state(3)]
    for step in x:
        states.append(layer.cells[0](step, states[-1]))
    expected = torch.stack([state.h for state in states[1:]]), [final[None] for final in states[-1]]
    results = layer(x)
    assert type(results[1]) is State
    assert_matches(with_gradients(results, x, layer), with_gradients(expected, x, layer))


def test_explain_names_the_back_end_and_shows_the_code():
    layer, x = cw.GRU(4, 6, recurrent_dropout=0.5), sequence(5, 3, 4)
    generator_state = torch.get_rng_state()
    explanation = cw.explain(layer, x)
    assert torch.equal(torch.get_rng_state(), generator_state)
    assert explanation.backend == "cpu"
    assert all(part in str(explanation) for part in ("forward plan", "backward plan", "define "))
    assert cw.explain(Minimal(4, 6), x).backend == cw.explain(nn.LSTMCell(4, 6), x).backend == "cpu"
    with cw.backend("reference"):
        assert cw.explain(layer, x).backend == "reference"
    assert "float64" in cw.explain(layer.double(), x.double()).reason


def test_a_cell_that_cannot_compile_warns_once_and_runs_right():
    class Unusual(Branching):
        pass

    slow, fast = (seeded(cw.Recurrent, kind, 4, 6) for kind in (Unusual, Minimal))
    x = sequence(5, 3, 4)
    assert "layer_tools.py" in cw.explain(slow, x).reason
    with pytest.warns(cw.SlowCellWarning, match=r"h\.sum\(\) > -1e9"):
        assert_matches(slow(x), fast(x))
    with warnings.catch_warnings(action="error"):
        slow(x)


def test_a_forced_back_end_refuses_what_it_cannot_run():
    layer, x = cw.GRU(4, 6, dtype=torch.float64), sequence(5, 3, 4).double()
    with pytest.raises(RuntimeError, match=r"cpu back end cannot run.*float64"), cw.backend("cpu"):
        layer(x)
    assert layer(x)[0].dtype == torch.float64
    with pytest.raises(ValueError, match="backend must be one of"), cw.backend("fast"):
        layer(x)


def test_repr_shows_what_differs_from_the_defaults():
    layer = cw.LSTM(4, 6, 2, zoneout=(0.1, 0.5), variant="cifg")
    assert repr(layer) == "LSTM(4, 6, num_layers=2, zoneout=(0.1, 0.5), variant='cifg')"


def test_an_option_of_the_equations_cannot_be_changed_unnoticed():
    with pytest.raises(AttributeError, match="reset_after is built into"):
        cw.GRU(3, 5).reset_after = False
