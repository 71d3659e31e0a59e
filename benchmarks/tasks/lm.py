"""Kim's small model on Penn Treebank, beside a direct PyTorch rendering of the paper."""

import gzip
import itertools
import tempfile

import torch
from torch import nn
from torch.nn import functional

import cellwright as cw
from cellwright.tasks.lm import train

BATCH, UNROLL = 20, 35


class Plain(nn.Module):
    def __init__(self, words):
        super().__init__()
        self.numbers = {word: number for number, word in enumerate(words)}
        letters = {letter: n for n, letter in enumerate(sorted({*"".join(words), "{", "}"}), 1)}
        spelled = [torch.tensor([letters[letter] for letter in f"{{{word}}}"]) for word in words]
        self.spellings = nn.utils.rnn.pad_sequence(spelled, batch_first=True)
        self.embedding = nn.Embedding(len(letters) + 1, 15, padding_idx=0)
        self.convolutions = nn.ModuleList(nn.Conv1d(15, 25 * width, width) for width in range(1, 7))
        self.transform, self.gate = nn.Linear(525, 525), nn.Linear(525, 525)
        self.lstm, self.output = nn.LSTM(525, 300, 2, dropout=0.5), nn.Linear(300, len(words))

    def encode(self, line):
        return [self.numbers.get(word, self.numbers["<unk>"]) for word in [*line.split(), "\n"]]

    def forward(self, inputs, targets, state=None):
        distinct, rows = inputs.unique(return_inverse=True)
        x = self.embedding(self.spellings[distinct]).transpose(1, 2)
        y = torch.cat([convolution(x).max(-1).values for convolution in self.convolutions], 1).tanh()
        t = torch.sigmoid(self.gate(y) - 2)
        hidden, state = self.lstm(
            functional.embedding(rows, t * self.transform(y).relu() + (1 - t) * y), state
        )
        logits = self.output(functional.dropout(hidden, 0.5, self.training)).flatten(0, 1)
        losses = functional.cross_entropy(logits, targets.flatten(), reduction="none").view_as(targets)
        return losses, tuple(part.detach() for part in state)


def windows(model, lines):
    ids = torch.tensor([number for line in lines for number in model.encode(line)])
    streams = ids[: len(ids) // BATCH * BATCH].view(BATCH, -1).T
    return zip(streams[:-1].split(UNROLL), streams[1:].split(UNROLL), strict=True)


def plain_train(file, valid, steps, saved):
    with gzip.open(file, "rt") as text:
        lines = text.readlines()
    model, state = Plain(["\n", *{word for line in lines for word in line.split()}]), None
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    for inputs, targets in itertools.islice(windows(model, lines), steps):
        losses, state = model(inputs, targets, state)
        optimizer.zero_grad()
        (losses.sum() / BATCH).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 5)
        optimizer.step()
    model.eval()
    with torch.no_grad():
        for inputs, targets in windows(model, valid.read_text().splitlines()):
            _, state = model(inputs, targets, state)
    torch.save(model, saved)


@torch.no_grad()
def plain_predict(saved, file):
    model = torch.load(saved, weights_only=False)
    sentences = sorted((model.encode(line) for line in file.read_text().splitlines()), key=len)
    scores = []
    for start in range(0, len(sentences), 48):
        batch = [torch.tensor([0, *sentence]) for sentence in sentences[start : start + 48]]
        padded = nn.utils.rnn.pad_sequence(batch, padding_value=-100)
        scores += model(padded[:-1].clamp(min=0), padded[1:])[0].sum(0).tolist()
    return scores


def cases(data, scratch):
    file, saved, steps = data / "ptb/ptb.train.txt.gz", scratch / "plain.pt", 30
    lines = (data / "ptb/ptb.valid.txt").read_text().splitlines(keepends=True)
    few, many = scratch / "few.txt", scratch / "many.txt"
    few.write_text("".join(lines[:100]))
    many.write_text("".join(lines[:1000]))
    runs = []

    def ours():
        runs.append(tempfile.mkdtemp(dir=scratch))
        train(file, runs[-1], valid=few, preset="kim-small", max_steps=steps, quiet=True)

    yield f"lm: train `kim-small`, {steps} updates", ours, lambda: plain_train(file, few, steps, saved)
    yield (
        "lm: predict 1,000 sentences",
        lambda: list(cw.load(runs[-1]).predict_file(many)),
        lambda: plain_predict(saved, many),
    )
