"""Time loops of every kind as ONNX files."""

import pytest
import torch
from layer_tools import assert_matches, seeded
from loop_catalogue import LOOPS, RWKV, AdditiveAttention, python_scan, sorted_leaves
from onnx_tools import quick_exporter  # noqa: F401
from torch import nn

import cellwright as cw

onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")

pytestmark = pytest.mark.slow


def exported(module, folder, inputs, **options):
    """A function that runs the file, and the shapes of its inputs."""
    cw.export_onnx(module, path := folder / "loop.onnx", inputs, **options)
    session = onnxruntime.InferenceSession(path)

    def run(*inputs):
        feeds = {each.name: x.numpy() for each, x in zip(session.get_inputs(), inputs, strict=True)}
        return list(map(torch.from_numpy, session.run(None, feeds)))

    return run, [each.shape for each in session.get_inputs()]


class Wrapped(nn.Module):
    """A number of steps comes as the length of a tensor, since a file has no other kind of input."""

    def __init__(self, loop):
        super().__init__()
        self.loop = loop

    def inputs(self, steps, batch):
        used = self.loop.inputs(steps, batch)[: 3 if isinstance(self.loop, RWKV) else None]
        return [torch.zeros(x, dtype=torch.int8) if isinstance(x, int) else x for x in used]

    def forward(self, *inputs, scan=cw.scan):
        return sorted_leaves(self.loop(scan, *(len(x) if x.dtype == torch.int8 else x for x in inputs)))


@pytest.mark.parametrize(
    "name", [name if name == "viterbi" else pytest.param(name, marks=pytest.mark.slow) for name in LOOPS]
)
def test_a_loop_of_each_kind_serves_other_lengths_and_batches(name, tmp_path):
    module = Wrapped(seeded(LOOPS[name]))
    run, _ = exported(module, tmp_path, module.inputs(4, 2))
    for sizes in (9, 5), (6, 1), (1, 7):
        inputs = module.inputs(*sizes)
        results = run(*inputs), module(*inputs, scan=python_scan)
        assert_matches(*([each.double() for each in group] for group in results))


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = cw.GRU(3, 8, batch_first=True), AdditiveAttention(8, words=11)

    def forward(self, source, tokens):
        return self.decoder(cw.scan, tokens, self.encoder(source)[0], source[..., 0] < 1e3)


def test_a_source_keeps_its_length_and_an_index_out_of_range_fails(tmp_path):
    model = seeded(Translator)
    run, shapes = exported(model, tmp_path, (torch.randn(2, 5, 3), torch.randint(11, (5, 2))))
    assert shapes == [["batch", 5, 3], ["time", "batch"]]
    source, tokens = torch.randn(3, 5, 3), torch.randint(11, (8, 3))
    assert_matches(run(source, tokens), model(source, tokens))
    for wrong in 11, -1:
        tokens[4, 1] = wrong
        with pytest.raises(Exception, match=r"in a scan, .*index"):
            run(source, tokens)


class Centring(nn.Module):
    def forward(self, x):
        return cw.scan(lambda x, h: torch.tanh(x + h - h.mean(0)), x, x[0])


def test_a_step_that_mixes_its_sequences_keeps_their_number(tmp_path):
    run, shapes = exported(Centring(), tmp_path, torch.randn(4, 3, 5))
    assert shapes == [["time", 3, 5]]
    x = torch.randn(7, 3, 5)
    assert_matches(run(x), python_scan(lambda x, h: torch.tanh(x + h - h.mean(0)), x, x[0]))


class Sampler(nn.Module):
    def forward(self, logits):
        def step(logits, previous):
            return torch.distributions.Categorical(logits=logits).sample()

        return cw.scan(step, logits, logits[0].argmax(-1))[0]


def test_draws_from_a_categorical_distribution(tmp_path):
    run, _ = exported(Sampler(), tmp_path, torch.randn(4, 2, 3))
    shares = torch.tensor([0.1, 0.3, 0.6])
    (draws,) = run(shares.log().repeat(100, 100, 1))
    torch.testing.assert_close(draws.flatten().bincount() / draws.numel(), shares, atol=0.03, rtol=0)


class Counter(nn.Module):
    """Integer and bool states that restart from its own values."""

    def initial_state(self, batch):
        return torch.full((batch, 2), 3), torch.ones(batch, dtype=torch.bool)

    def forward(self, x, state):
        count, odd = (state[0] + x[:, None]) % 7, ~state[1]
        return count * odd[:, None], (count, odd)


class Counting(nn.Module):
    def forward(self, x, lengths, resets):
        cell, options = Counter(), {"lengths": lengths, "resets": resets, "reverse": True}
        return cw.scan(cell, x, cell.initial_state(x.shape[1]), has_output=True, **options)


def test_integer_and_bool_states_with_lengths_and_restarts(tmp_path):
    def inputs(steps, batch):
        lengths = torch.arange(batch) * steps // (batch - 1)
        return torch.randint(9, (steps, batch)), lengths, torch.rand(steps, batch) < 0.3

    run, _ = exported(Counting(), tmp_path, inputs(4, 3))
    others = inputs(10, 5)
    with cw.backend("reference"):
        torch.testing.assert_close(run(*others), sorted_leaves(Counting()(*others)))
