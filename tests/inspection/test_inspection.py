import json
import math
from pathlib import Path

import pytest
import torch
from stored_runs import FOLDER, KINDS
from torch import nn
from torch.nn import functional

import cellwright as cw
from cellwright import inspection
from cellwright.errors import InputError
from cellwright.experiments import adding
from cellwright.tasks.lm import train

MINIMAL = f"{Path(__file__).parents[1] / 'samples/minimal.py'}:Minimal"


def linear_layers(u, w, **options):
    """h = w x + u h in every unit of two layers."""
    layer = cw.IndRNN(3, 3, 2, nonlinearity="identity", max_steps=1, max_gain=10, **options).requires_grad_(
        False
    )
    for name, parameter in layer.named_parameters():
        parameter.copy_(torch.eye(3) * w if "weight_ih" in name else torch.tensor(u))
    return layer


@pytest.mark.parametrize("u", [0.5, 1.0, 4.0])
def test_the_profile_of_linear_layers_has_its_closed_form(u):
    """The top layer's gradient is u^d. Below it, d + 1 paths each carry w u^d. 4^299 is beyond float32."""
    flow = inspection.gradients(
        linear_layers(u, 0.25), torch.randn(300, 4, 3), torch.tensor([300, 7, 1, 120])
    )
    d = torch.arange(300, dtype=torch.float64)
    expected = {"layer 1": 0.25 * (d + 1) * u**d, "layer 2": u**d}
    torch.testing.assert_close(flow.by_distance, expected, rtol=1e-9, atol=0)
    assert flow.by_depth["layer 2"] == pytest.approx(math.hypot(*expected["layer 2"].tolist()))


def test_a_reverse_layer_is_measured_from_the_first_step():
    layer = linear_layers(0.5, 1.0, bidirectional=True, merge="sum", batch_first=True)
    sizes = inspection.gradients(layer, torch.randn(2, 9, 3)).by_distance
    assert list(sizes) == ["layer 1", "layer 1 reverse", "layer 2", "layer 2 reverse"]
    torch.testing.assert_close(sizes["layer 2 reverse"], 0.5 ** torch.arange(9.0).double())


def test_a_gain_turns_vanishing_into_explosion_but_not_within_indrnns_bound():
    def farthest(cell, gain):
        subject = inspection.fresh(cell, length=60, hidden_size=64, gain=gain)
        return inspection.gradients(subject.module, subject.x).by_distance["layer 1"][-1]

    assert farthest("rnn", 1) < 1e-6 and farthest("rnn", 8) > 1e3
    assert farthest("indrnn", 8) <= 1
    assert farthest(MINIMAL, 1) < farthest(MINIMAL, 20)


@pytest.mark.parametrize("make", [cw.LSTM, lambda *sizes: cw.Recurrent(nn.LSTMCell, *sizes)])
def test_states_and_gates_satisfy_the_lstms_equations(make):
    torch.manual_seed(0)
    layer, x = make(3, 5), torch.randn(8, 3)
    seen = inspection.neurons(layer, x).layers["layer 1"]
    (h, c), (i, f, o) = seen.states.values(), seen.gates.values()
    weight_ih, weight_hh, bias_ih, bias_hh = (p.detach().double() for p in layer.parameters())
    total = x.double() @ weight_ih.T + functional.pad(h[:-1], (0, 0, 1, 0)) @ weight_hh.T + bias_ih + bias_hh
    a_i, a_f, a_g, a_o = total.chunk(4, 1)
    torch.testing.assert_close([i, f, o], [a_i.sigmoid(), a_f.sigmoid(), a_o.sigmoid()])
    torch.testing.assert_close(c[1:], f[1:] * c[:-1] + (i * a_g.tanh())[1:])
    torch.testing.assert_close(h.float(), layer(x)[0])


def test_a_reverse_grus_gates_belong_to_their_own_steps():
    layer, x = cw.GRU(3, 4, bidirectional=True), torch.randn(6, 3)
    seen = inspection.neurons(layer, x).layers["layer 1 reverse"]
    previous = functional.pad(seen.states["state h"][1:], (0, 0, 0, 1)).float()
    total = functional.linear(x, layer.weight_ih_l0_reverse, layer.bias_ih_l0_reverse)
    total = total + functional.linear(previous, layer.weight_hh_l0_reverse, layer.bias_hh_l0_reverse)
    torch.testing.assert_close(seen.gates["gate keep"].float(), total[:, 4:8].sigmoid())


def test_a_memory_time_is_how_long_an_impulse_takes_to_fall_to_one_over_e():
    network = cw.DeepIndRNN(1, 3, 2, norm=None)
    network.parts[1].cell.weight_hh.data = torch.tensor([math.exp(-1 / 20), 0.0, 1.5])
    times = inspection.neurons(network, torch.rand(5, 1)).layers["layer 1"].memory_times
    assert times.tolist() == pytest.approx([20, 0, math.inf], rel=1e-5)


def test_the_neuron_that_adds_is_found():
    layer = cw.IndRNN(2, 4).requires_grad_(False)
    # Neuron 2 sums twice the value where it is marked, and nothing elsewhere, since the other feature is 0.
    layer.weight_ih_l0[2], layer.weight_hh_l0[2] = torch.tensor([2.0, 0.0]), 1.0
    x, sums = adding.examples(30, 64)
    readout = inspection.best_neuron(layer, torch.stack([x.prod(-1), x[..., 0]], -1), sums)
    assert readout[:4] == pytest.approx((2, 0.5, 0, 0), abs=1e-5)


def test_a_module_without_our_layers_is_refused():
    with pytest.raises(InputError, match=r"cw\.convert"):
        inspection.gradients(nn.GRU(2, 2), torch.zeros(3, 1, 2))


@pytest.fixture(scope="module")
def aware(animals, tmp_path_factory):
    run = tmp_path_factory.mktemp("aware")
    train(animals, run, spelling=True, filters=4, hidden_size=8, max_steps=3, quiet=True)
    return run


def test_neighbours_are_the_nearest_by_cosine(aware):
    model = cw.load(aware)
    found = inspection.neighbours(model, ["hare", "hearss"], 3)
    assert found.unseen == ["hearss"]
    assert next(iter(found.nearest["hearss"]["before the highway"])) == "hears"
    others = [word for word in model.vocabulary.tokens[2:] if word != "hare"]
    similarity = {w: functional.cosine_similarity(*model.embed(["hare", w]), dim=0).item() for w in others}
    expected = dict(sorted(similarity.items(), key=lambda pair: -pair[1])[:3])
    assert found.nearest["hare"]["after the highway"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("command", "printed"),
    [
        ("gradients --length 12 --layers 2 --hidden-size 8 --cell irnn --gain 1 --gain 1e6", "11 back"),
        ("gradients RUN --file TEXT", "layer 1"),
        ("neurons RUN --text $owl$", "gate forget"),
        ("neurons --cell indrnn --length 9", "memory time"),
        ("neighbours RUN _owl $x^$", "_owl (unseen)"),
    ],
)
def test_commands_print_a_table_and_write_json_and_a_plot(cellwright, aware, animals, command, printed):
    status, out, _ = cellwright(
        "inspect", *({"RUN": aware, "TEXT": animals}.get(w, w) for w in command.split())
    )
    assert status == 0 and printed in out
    stem = Path("runs/inspect", command.split()[0])
    assert json.loads(stem.with_suffix(".json").read_text(), parse_constant=pytest.fail)
    assert stem.with_suffix(".png").read_bytes().startswith(b"\x89PNG")


def test_a_language_model_reads_a_file_as_unpadded_running_text(aware, animals):
    subject, model = inspection.trained(aware, file=animals), cw.load(aware)
    tokens = model.tokenize(animals.read_text())
    assert subject.x.shape[:2] == (200, 8) and subject.steps == tokens[:200]
    torch.testing.assert_close(subject.x[:, 1], model.embed(tokens[200:400]))


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_of_every_task_can_be_inspected(kind):
    subject = inspection.trained(FOLDER / kind, file=KINDS[kind][1])
    assert inspection.gradients(subject.module, subject.x, subject.lengths).by_depth["layer 1"] > 0.5
    states = inspection.neurons(subject.module, subject.first_sequence()).layers["layer 1"].states
    with cw.backend("reference"):
        expected = subject.module(subject.first_sequence())[0][:, :4]
    torch.testing.assert_close(states["state h"].float(), expected)


@pytest.mark.parametrize(
    ("command", "named"),
    [
        ("gradients lm --text a --length 50", "--length 50"),
        ("neurons lm --text a --hidden-size 32", "--hidden-size 32"),
        ("neurons sequences --text 12", "give --file"),
        ("neurons texts --text=", "nothing to read"),
        ("gradients --cell mingru --gain 2", "no recurrent matrix"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(cellwright, command, named):
    status, _, message = cellwright("inspect", *(FOLDER / w if w in KINDS else w for w in command.split()))
    assert status == 1 and named in message


class Reservoir(nn.Linear):
    def __init__(self, input_size, hidden_size):
        super().__init__(input_size, hidden_size)
        self.fixed = torch.eye(hidden_size) / 2  # neither a parameter nor a buffer

    def forward(self, x, h):
        return super().forward(x) + h @ self.fixed


def test_a_cells_own_float32_tensors():
    layer, x = cw.Recurrent(Reservoir, 2, 3), torch.randn(4, 1, 2)
    assert inspection.gradients(layer, x).by_distance["layer 1"].tolist() == pytest.approx(
        [1, 0.5, 0.25, 0.125]
    )
    assert layer.cells[0].fixed.dtype == torch.float32
    layer.cells[0].forward = lambda x, h: h @ torch.eye(3)
    with pytest.raises(InputError, match="does not run in float64"):
        inspection.gradients(layer, x)


def test_the_depth_panel_keeps_the_directions_apart():
    flow = inspection.gradients(cw.GRU(2, 3, 2, bidirectional=True), torch.randn(4, 1, 2))
    lines = flow.figure().axes[1].lines
    assert [(list(line.get_xdata()), line.get_ydata()[-1]) for line in lines] == [([1, 2], 1)] * 2


def test_an_adding_trial_shows_its_best_neuron(cellwright):
    adding.run(
        "runs/adding", cells="indrnn", lengths=[6], learning_rates=[0.01], steps=5, hidden_size=8, quiet=True
    )
    assert "best single neuron" in cellwright("inspect neurons runs/adding/indrnn-T6-lr0.01")[1]
    for option in "--text", "--file":
        assert (
            f"{option} a: give none"
            in cellwright("inspect neurons runs/adding/indrnn-T6-lr0.01", option, "a")[2]
        )
    assert "one trial within it" in cellwright("inspect neurons runs/adding")[2]
