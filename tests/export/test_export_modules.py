"""Users' modules around recurrent layers as ONNX files."""

import pytest
import torch
from layer_tools import Minimal, assert_matches, leaves, seeded
from onnx_tools import quick_exporter  # noqa: F401
from torch import nn

import cellwright as cw

onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.out, self.crf = nn.Embedding(9, 4), nn.Linear(8, 3), cw.CRF(3)
        self.rnn = cw.LSTM(4, 4, batch_first=True, bidirectional=True, variant="vanilla")

    def forward(self, tokens, lengths, temperature=1.0):
        scores = self.out(self.rnn(self.embed(tokens), lengths=lengths)[0]) / temperature
        return {"scores": scores, "tags": self.crf.decode(scores.transpose(0, 1), lengths)}


class Streamer(nn.Module):
    """A strided convolution, one of torch.nn's layers, a frozen layer and a scan."""

    def __init__(self):
        super().__init__()
        self.convolution, self.cell = nn.Conv1d(2, 4, 3, stride=2, padding=1), Minimal(4, 4)
        self.stock, self.frozen = nn.LSTM(4, 4), cw.freeze(cw.GRU(4, 4))

    def forward(self, x, state):
        y, state = self.stock(self.convolution(x).permute(2, 0, 1), state)
        y = self.frozen(y)[0]
        return cw.scan(self.cell, y, y[0])[0], state


def exported(module, folder, inputs, **options):
    cw.export_onnx(module, path := folder / "module.onnx", inputs, **options)
    session = onnxruntime.InferenceSession(path)
    return session, {each.name: each.shape for each in session.get_inputs()}


def run(session, *inputs):
    feeds = {each.name: x.numpy() for each, x in zip(session.get_inputs(), leaves(inputs), strict=True)}
    return list(map(torch.from_numpy, session.run(None, feeds)))


def test_tokens_and_lengths_with_an_example_whose_sizes_coincide(tmp_path):
    tagger = seeded(Tagger)
    example = {"tokens": torch.randint(9, (4, 4)), "lengths": torch.tensor([4, 2, 1, 3]), "temperature": 2.0}
    session, shapes = exported(tagger, tmp_path, example)
    assert shapes == {"tokens": ["batch", "time"], "lengths": ["batch"]}
    assert [each.name for each in session.get_outputs()] == ["scores", "tags"]
    tokens, lengths = torch.randint(9, (3, 17)), torch.tensor([5, 17, 1])
    assert_matches(run(session, tokens, lengths), tagger(tokens, lengths, 2.0))
    with pytest.raises(Exception, match="sequence_lens"):
        run(session, tokens, lengths + 1)


def test_nested_states_with_an_example_of_one_sequence(tmp_path):
    streamer = seeded(Streamer)
    session, shapes = exported(streamer, tmp_path, (torch.zeros(1, 2, 8), (torch.zeros(1, 1, 4),) * 2))
    assert shapes == {"x": ["batch", 2, "time"], "state_0": [1, "batch", 4], "state_1": [1, "batch", 4]}
    assert type(streamer.stock) is nn.LSTM and streamer.training
    for steps in 1, 21:
        x, state = torch.randn(5, 2, steps), (torch.randn(1, 5, 4), torch.randn(1, 5, 4))
        assert_matches(run(session, x, state), streamer(x, state))


def test_axes_that_the_user_names(tmp_path):
    layer, x = nn.GRU(3, 5), torch.randn(11, 2, 3)
    session, shapes = exported(layer, tmp_path, x[:4], dynamic_axes={"input": {0: "frames"}})
    assert shapes == {"input": ["frames", 2, 3]}
    assert_matches(run(session, x), layer(x))


def test_a_subclass_of_a_stock_layer(tmp_path):
    class Doubling(nn.LSTM):
        def forward(self, x):
            return 2 * super().forward(x)[0]

    layer, x = Doubling(3, 5), torch.randn(11, 3, 3)
    assert_matches(run(exported(layer, tmp_path, x[:4, :2])[0], x), layer(x))


def test_packing_is_refused_with_the_remedy(tmp_path):
    class Packing(nn.Sequential):
        def forward(self, x, lengths):
            return self[0](nn.utils.rnn.pack_padded_sequence(x, lengths))[1]

    with pytest.raises(cw.ExportError, match="lengths=lengths"):
        exported(Packing(nn.GRU(3, 5)), tmp_path, (torch.zeros(4, 2, 3), torch.tensor([4, 2])))


def test_a_module_that_the_trace_misreads_is_refused(tmp_path):
    class Drifting(nn.Sequential):
        def forward(self, x):
            return self[0](x)[0] + torch.compiler.is_exporting()

    with pytest.raises(cw.ExportError, match="onnxruntime's y holds"):
        cw.export_onnx(Drifting(cw.GRU(3, 5)), tmp_path / "module.onnx", torch.zeros(4, 2, 3))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"inputs": (torch.zeros(4, 2, 3),) * 6}, "inputs do not fit"),
        ({"inputs": torch.zeros(4, 2, 7)}, "input_size"),
        ({"inputs": torch.zeros(4, 2, 3), "resets": True}, "do not apply"),
        ({"inputs": torch.zeros(4, 2, 3), "dynamic_axes": {"z": {0: "time"}}}, "some of input"),
        ({"dynamic_axes": {}}, "give those too"),
    ],
)
def test_bad_arguments_are_named(options, named, tmp_path):
    with pytest.raises((TypeError, ValueError, cw.ExportError), match=named):
        cw.export_onnx(cw.GRU(3, 5), tmp_path / "module.onnx", **options)


def test_a_stock_layer_needs_no_example_and_stays_unconverted(tmp_path):
    layer, x = nn.GRU(4, 6), torch.randn(5, 2, 4)
    cw.export_onnx(layer, path := tmp_path / "gru.onnx")
    found = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
    assert_matches(list(map(torch.from_numpy, found)), layer(x))
    assert not isinstance(layer, cw.GRU)
