"""Stores exported programs and pickled layers, with what they give, for later releases to be tested against.

Run it with the release whose format is to be stored: `python make.py NAME...`. Never store a name again.
"""

import io
import sys
import zipfile
from pathlib import Path

import torch
from torch import nn
from torch.export import Dim

import cellwright as cw

FOLDER = Path(__file__).parent


class Ordered(nn.Module):
    def __init__(self, input_size, hidden_size):
        super().__init__()
        self.width, self.gates = hidden_size, nn.Linear(input_size + hidden_size, 3 * hidden_size)

    def forward(self, x, h):
        gates, width = self.gates(torch.cat([x, h], -1)), self.width
        keep = gates[:, :width].softmax(-1).cumsum(-1)
        new = gates[:, width : 2 * width] - gates[:, 2 * width :].max(-1, keepdim=True).values
        return keep * h + (1 - keep) * new.tanh()


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.key, self.cell = nn.Embedding(7, 4), nn.Linear(4, 4), nn.GRUCell(8, 4)

    def forward(self, x, lengths):
        memory = torch.stack([x[0], x[0].sin(), x[0].cos()], 1)
        keys = self.key(memory)

        def step(x, state):
            h, token, sums = state
            weights = (keys @ h[..., None]).softmax(1)
            h = self.cell(torch.cat([self.embed(token) + x, (weights * memory).sum(1)], -1), h)
            sums = 0.5 * sums + h[:, :, None] * x[:, None]
            return sums.logsumexp(-1), (h, h.argmax(-1), sums)

        start = x[0], torch.zeros_like(lengths), x.new_zeros(x.shape[1], 4, 4)
        outputs, (h, _, sums) = cw.scan(step, x, start, has_output=True, lengths=lengths)
        return outputs, h, sums


# For each: the model, its keyword arguments, and whether it is exported for training.
PROGRAMS = {
    "format-1-lstm": (lambda: cw.LSTM(4, 6, bidirectional=True, proj_size=3), ["lengths", "resets"], False),
    "format-1-layer-norm": (lambda: cw.LSTM(4, 6, layer_norm=True), [], False),
    "format-1-slstm": (lambda: cw.SLSTM(4, 6, heads=2), [], False),
    "format-1-custom": (lambda: cw.Recurrent(Ordered, 4, 6), ["lengths"], False),
    "format-1-training": (lambda: cw.GRU(4, 6, 2), ["lengths"], True),
    "format-2-attention": (Attention, ["lengths"], True),
}


def arguments(names, steps, batch):
    every = {"lengths": torch.arange(steps, steps - batch, -1), "resets": torch.rand(steps, batch) < 0.3}
    return torch.randn(steps, batch, 4), {name: every[name] for name in names}


def leaves(value):
    return [value] if isinstance(value, torch.Tensor) else [leaf for item in value for leaf in leaves(item)]


def store_program(name):
    make, names, training = PROGRAMS[name]
    model, (x, named), time, batch = make(), arguments(names, 5, 2), Dim("time"), Dim("batch")
    shapes = [{0: time, 1: batch}, *({0: batch} if n == "lengths" else {0: time, 1: batch} for n in names)]
    with torch.set_grad_enabled(training):
        program = torch.export.export(model, (x,), named, dynamic_shapes=shapes)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it names this machine's files
    torch.export.save(program, buffer := io.BytesIO())
    with zipfile.ZipFile(buffer) as plain, zipfile.ZipFile(FOLDER / f"{name}.pt2", "w") as packed:
        for entry in plain.namelist():
            packed.writestr(entry, plain.read(entry), zipfile.ZIP_DEFLATED)

    x, named = arguments(names, 7, 3)
    sources = {"x": x.requires_grad_(), **dict(model.named_parameters())}
    results = leaves(model(x, **named))
    seeds = [torch.randn_like(result) for result in results]
    gradients = dict(zip(sources, torch.autograd.grad(results, list(sources.values()), seeds), strict=True))
    stored = {"x": x, "named": named, "results": results, "seeds": seeds, "gradients": gradients}
    torch.save(stored, FOLDER / f"{name}.pt")


def store_layers(name):
    layers = [
        cw.LSTM(4, 6, 2, bidirectional=True, proj_size=3, layer_norm=True),
        cw.SLSTM(4, 6, heads=2),
        cw.IndRNN(4, 6),
        cw.Recurrent(nn.GRUCell, 4, 6),
        cw.convert(nn.GRU(4, 6)),
        cw.freeze(cw.LSTM(4, 6)),
        cw.freeze(cw.Recurrent(nn.GRUCell, 4, 6)),
    ]
    x = torch.randn(7, 3, 4)
    with torch.no_grad():
        torch.save((x, [(layer, layer(x)) for layer in layers]), FOLDER / f"{name}.pickle")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        torch.manual_seed(0)
        (store_layers if name.endswith("layers") else store_program)(name)
