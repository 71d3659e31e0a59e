"""The built-in cells against the papers' equations, written out again, and their initialisation."""

import math

import pytest
import torch
from cell_catalogue import BUILT_IN, cell_problem
from cell_checks import as_list
from torch import sigmoid, tanh

import cellwright as cw
from cellwright import cells


def bias_of(cell):
    return sum(bias for name, bias in cell.named_parameters() if name.startswith("bias"))


def standardised(x):
    return (x - x.mean(1, keepdim=True)) / (x.var(1, correction=0, keepdim=True) + 1e-5).sqrt()


def rnn(cell, x, h):
    a = x @ cell.weight_ih.T + h @ cell.weight_hh.T + bias_of(cell)
    return [tanh(a) if cell.nonlinearity == "tanh" else a.clamp(min=0)]


def indrnn(cell, x, h):
    bound = 2 ** (1 / cell.max_steps) if cell.max_steps else 1
    a = x if cell.weight_ih is None else x @ cell.weight_ih.T + bias_of(cell)
    a = a + cell.weight_hh.clamp(-bound, bound) * h
    return [{"relu": a.clamp(min=0), "tanh": tanh(a), "identity": a}[cell.nonlinearity]]


def lstm(cell, x, h, c, gates=None):
    variant, n = cell.variant, cell.hidden_size
    absent = {"nig": "i", "nfg": "f", "cifg": "f", "nog": "o"}.get(variant)
    blocks, gated = ([name for name in names if name != absent] for names in ("ifzo", "ifo"))
    from_x, from_h = x @ cell.weight_ih.T, h @ cell.weight_hh.T
    if cell.gain_c is not None:
        from_x, from_h = standardised(from_x) * cell.gain_ih, standardised(from_h) * cell.gain_hh
    a = dict(zip(blocks, (from_x + from_h + bias_of(cell)).split(n, 1), strict=True))
    p = (
        dict.fromkeys(gated, 0)
        if variant == "np"
        else dict(zip(gated, cell.weight_peephole.split(n), strict=True))
    )
    if variant == "fgr":
        for name, rows in zip("ifo", cell.weight_gates.split(n), strict=True):
            a[name] = a[name] + sum(g @ w.T for g, w in zip(gates.split(n, 1), rows.split(n, 1), strict=True))

    z = a["z"] if variant == "niaf" else tanh(a["z"])
    i = 1 if variant == "nig" else sigmoid(a["i"] + p["i"] * c)
    f = 1 if variant == "nfg" else 1 - i if variant == "cifg" else sigmoid(a["f"] + p["f"] * c)
    c = i * z + f * c
    o = 1 if variant == "nog" else sigmoid(a["o"] + p["o"] * c)
    shown = c if cell.gain_c is None else standardised(c) * cell.gain_c + cell.shift_c
    h = o * (shown if variant == "noaf" else tanh(shown))
    h = h if cell.weight_hr is None else h @ cell.weight_hr.T
    return [h, c, torch.cat([i, f, o], 1)] if variant == "fgr" else [h, c]


def gru(cell, x, h):
    (w_r, w_z, w_n), (r_r, r_z, r_n) = cell.weight_ih.chunk(3), cell.weight_hh.chunk(3)
    b, d = ((0, 0, 0) if bias is None else bias.chunk(3) for bias in (cell.bias_ih, cell.bias_hh))
    r = sigmoid(x @ w_r.T + h @ r_r.T + b[0] + d[0])
    z = sigmoid(x @ w_z.T + h @ r_z.T + b[1] + d[1])
    recurrent = r * (h @ r_n.T + d[2]) if cell.reset_after else (r * h) @ r_n.T + d[2]
    return [z * h + (1 - z) * tanh(x @ w_n.T + b[2] + recurrent)]


def mingru(cell, x, h):
    (w_z, w), (b_z, b) = cell.weight_ih.chunk(2), cell.bias_ih.chunk(2)
    z = sigmoid(x @ w_z.T + b_z)
    return [(1 - z) * h + z * (x @ w.T + b)]


def sru(cell, x, h, c):
    w_f, w_r, w, *projection = cell.weight_ih.split(cell.hidden_size)
    (v_f, v_r), (b_f, b_r) = (
        cell.weight_hh.chunk(2),
        (0, 0) if cell.bias_ih is None else cell.bias_ih.chunk(2),
    )
    f, r = sigmoid(x @ w_f.T + v_f * c + b_f), sigmoid(x @ w_r.T + v_r * c + b_r)
    c = f * c + (1 - f) * (x @ w.T)
    alpha = math.sqrt(1 + 2 * math.exp(cell.highway_bias))
    return [r * c + (1 - r) * alpha * (x @ projection[0].T if projection else x), c]


def slstm(cell, x, h, c, n, m):
    recurrent = torch.cat([torch.block_diag(*blocks) for blocks in cell.weight_hh.chunk(4, 1)])
    a_i, a_f, a_z, a_o = (x @ cell.weight_ih.T + h @ recurrent.T + cell.bias_ih).chunk(4, 1)
    log_f = m + sigmoid(a_f).log()
    m = a_i if (n == 0).all() else torch.maximum(a_i, log_f)
    i, f = (a_i - m).exp(), (log_f - m).exp()
    c, n = f * c + i * tanh(a_z), f * n + i
    return [sigmoid(a_o) * c / n, c, n, m]


EQUATIONS = {"irnn": rnn} | {step.__name__: step for step in (rnn, indrnn, lstm, gru, mingru, sru, slstm)}


@pytest.mark.parametrize("start", ["random", "zero"])
@pytest.mark.parametrize("name", BUILT_IN)
def test_follows_its_equations(name, start):
    made = cell_problem(name)
    cell, x = made.cell.double(), made.x.double()
    state = cell.initial_state(x.shape[1]) if start == "zero" else made.state
    state = expected = [tensor.double() for tensor in as_list(state)]
    for step in x:
        state = as_list(cell(step, tuple(state) if len(state) > 1 else state[0]))
        expected = EQUATIONS[name.partition("-")[0]](cell, step, *expected)
        torch.testing.assert_close(state, expected, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_entry_of_every_parameter_is_used(name):
    made = cell_problem(name, batch=20)
    made.x.detach().mul_(5)  # wakes every ReLU
    gradients = made.on("reference")
    unused = [key for key, _ in made.cell.named_parameters() if gradients[f"gradient of {key}"].eq(0).any()]
    assert not unused


@pytest.mark.parametrize("name", BUILT_IN)
def test_reset_parameters_repeats_the_initialisation(name):
    cell = BUILT_IN[name](5, 6)
    drawn = []
    for filler in 7.0, math.nan:
        for parameter in cell.parameters():
            parameter.detach().fill_(filler)
        torch.manual_seed(0)
        cell.reset_parameters()
        drawn.append(torch.cat([parameter.flatten() for parameter in cell.parameters()]))
    assert torch.equal(*drawn)


@pytest.mark.parametrize("kind", ["RNNCell", "LSTMCell", "GRUCell"])
def test_stock_cells_start_as_pytorchs_do(kind):
    def made(library):
        torch.manual_seed(0)
        return getattr(library, kind)(5, 7).state_dict()

    torch.testing.assert_close(made(cells), made(torch.nn), rtol=0, atol=0)


@pytest.mark.parametrize("scale", [1.0, 0.01])
def test_irnn_starts_as_a_scaled_identity(scale):
    torch.manual_seed(0)
    cell = cells.IRNNCell(50, 100, scale=scale)
    assert torch.equal(cell.weight_hh, scale * torch.eye(100))
    assert not cell.bias_ih.any() and not cell.bias_hh.any()
    assert cell.weight_ih.std().item() == pytest.approx(0.001, rel=0.05)


@pytest.mark.parametrize(
    ("options", "low", "high"),
    [
        ({}, 0, 1),
        ({"last": True}, 0, 1),
        ({"max_steps": 10}, 0, 2**0.1),
        ({"max_steps": 10, "max_gain": 5, "last": True}, 5**-0.1, 5**0.1),
    ],
)
def test_indrnn_starts_uniform_within_its_bound(options, low, high):
    torch.manual_seed(0)
    cell = cells.IndRNNCell(3, 4000, **options)
    shares = (cell.weight_hh.detach().sort().values - low) / (high - low)
    assert shares[0] >= 0 and shares[-1] <= 1
    torch.testing.assert_close(shares, torch.linspace(0, 1, 4000), rtol=0, atol=0.03)
    assert not cell.bias_ih.any()


def test_indrnn_clamps_u_but_lets_it_return():
    cell = cells.IndRNNCell(None, 2, max_steps=10, nonlinearity="identity")
    cell.weight_hh.data = torch.tensor([3.0, -3.0])
    h = cw.scan(cell, torch.zeros(10, 1, 2), torch.ones(1, 2))[1]
    torch.testing.assert_close(h, torch.full((1, 2), 2.0))
    h.sum().backward()
    assert cell.weight_hh.grad.sign().tolist() == [1, -1]


def test_layer_norm_starts_with_unit_gains():
    cell = cells.LSTMCell(3, 4, layer_norm=True)
    assert torch.cat([cell.gain_ih, cell.gain_hh, cell.gain_c, cell.shift_c + 1]).eq(1).all()


@pytest.mark.parametrize(
    "name",
    [f"lstm-{variant}" for variant in cells.LSTM_VARIANTS if variant != "nfg"]
    + ["gru", "mingru", "sru-projected", "slstm"],
)
def test_forget_bias_sets_the_share_of_memory_that_is_kept(name):
    cell = BUILT_IN[name](3, 4, forget_bias=2.0)
    for key, parameter in cell.named_parameters():
        if not key.startswith("bias"):
            parameter.detach().zero_()
    state = [torch.ones(1, width, requires_grad=True) for width in cell.state_widths]
    new = as_list(cell(torch.zeros(1, 3), tuple(state) if len(state) > 1 else state[0]))
    memory = min(1, len(state) - 1)
    (kept,) = torch.autograd.grad(new[memory].sum(), state[memory])
    if name == "slstm":
        kept = kept * (new[3] - state[3]).exp()  # undoes the change of scale
    torch.testing.assert_close(kept, sigmoid(torch.full((1, 4), 2.0)))


def test_slstm_survives_huge_gates():
    torch.manual_seed(0)
    cell, x = cells.SLSTMCell(3, 4), (1000 * torch.randn(20, 5, 3)).requires_grad_()
    with cw.backend("cpu"):
        outputs = cw.scan(cell, x, cell.initial_state(5))[0]
    outputs.sum().backward()
    assert outputs.abs().max() <= 1 + 1e-6
    assert x.grad.isfinite().all()


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: cells.LSTMCell(3, 4, variant="peephole"), "variant must be one of"),
        (lambda: cells.LSTMCell(3, 4, variant="nfg", forget_bias=1), "no forget gate"),
        (lambda: cells.LSTMCell(3, 4, proj_size=4), "proj_size"),
        (lambda: cells.GRUCell(3, 4, bias=False, forget_bias=1), "needs bias"),
        (lambda: cells.GRUCell(3, 4, chrono=1), "chrono must be"),
        (lambda: cells.LSTMCell(3, 4, chrono=9, forget_bias=1), "without forget_bias"),
        (lambda: cells.SRUCell(3, 4, bias=False, highway_bias=1), "needs bias"),
        (lambda: cells.SLSTMCell(3, 4, heads=3), "heads"),
        (lambda: cells.IndRNNCell(3, 4, max_steps=0), "max_steps"),
        (lambda: cells.RNNCell(3, 4, nonlinearity="gelu"), "nonlinearity"),
    ],
)
def test_bad_options(make, words):
    with pytest.raises(ValueError, match=words):
        make()


def test_two_linear_indrnn_layers_equal_a_linear_rnn_with_real_eigenvalues():
    torch.manual_seed(0)
    basis = torch.eye(6) + 0.3 * torch.randn(6, 6)
    recurrent = basis @ torch.diag(torch.linspace(-0.9, 0.95, 6)) @ basis.inverse()
    incoming, x = torch.randn(6, 3), torch.randn(30, 2, 3)
    h = torch.zeros(2, 6)
    expected = torch.stack([h := step @ incoming.T + h @ recurrent.T for step in x])

    # The first layer runs the recurrence in the eigenvectors' basis; the second only changes the basis back.
    values, vectors = (part.real for part in torch.linalg.eig(recurrent))
    layer = cw.IndRNN(3, 6, num_layers=2, bias=False, nonlinearity="identity")
    first = {"weight_ih_l0": torch.linalg.solve(vectors, incoming), "weight_hh_l0": values}
    layer.load_state_dict(first | {"weight_ih_l1": vectors, "weight_hh_l1": torch.zeros(6)})
    with cw.backend("cpu"):
        torch.testing.assert_close(layer(x)[0], expected, rtol=1e-4, atol=1e-4)
