"""A tagger with the default settings, beside the same network, recipe and readers in plain PyTorch."""

import functools
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.optim import swa_utils

import cellwright as cw
from benchmarks.tasks import bilstm
from cellwright.data.batching import hold_out, scoring_batches, shuffled_batches
from cellwright.data.spelling import Spelled
from cellwright.data.spool import TokenSequences
from cellwright.data.tagged import open_tagged
from cellwright.tasks.tag import Settings, network, train
from cellwright.tasks.tag.lexicon import Lexicon, Preprocessing
from cellwright.tasks.tag.tagset import Tagset
from cellwright.tasks.tag.task import TaggedText
from cellwright.training import curve

S = Settings()


class Plain(nn.Module):
    def __init__(self, lexicon, tagset):
        super().__init__()
        self.lexicon, self.tagset, states = lexicon, tagset, len(tagset.states)
        self.words = nn.Embedding(len(lexicon.words), network.EMBEDDING_SIZE)
        self.characters = nn.Embedding(len(lexicon.alphabet), network.CHARACTER_SIZE, padding_idx=0)
        self.convolutions = nn.ModuleList(
            nn.Conv1d(network.CHARACTER_SIZE, S.filters, width) for width in network.FILTER_WIDTHS
        )
        spelled = S.filters * len(network.FILTER_WIDTHS)
        self.highway, self.dropout = nn.Linear(spelled, 2 * spelled), nn.Dropout(S.dropout)
        self.lstm = nn.LSTM(
            network.EMBEDDING_SIZE + spelled, S.hidden_size, S.layers, dropout=S.dropout, bidirectional=True
        )
        self.output = nn.Linear(2 * S.hidden_size, states)
        self.transitions = nn.Parameter(torch.zeros(states + 1, states + 1))
        self.penalty = torch.tensor(~tagset.allowed()) * -1e4

    def forward(self, types, words, lengths):
        characters, rows = Spelled.of(words, types.spellings)
        x = self.characters(functional.pad(characters, (0, 2))).transpose(1, 2)
        y = torch.cat([convolution(x).max(-1).values for convolution in self.convolutions], 1).tanh()
        gate, changed = self.highway(y).chunk(2, -1)
        spelled = functional.embedding(rows, y.lerp(changed.relu(), torch.sigmoid(gate - 2)))
        numbers = torch.from_numpy(types.numbers[words])
        if self.training:
            numbers *= torch.rand(numbers.shape) > S.word_dropout
        hidden = bilstm.outputs(
            self.lstm, self.dropout(torch.cat([self.words(numbers), spelled], -1)), lengths
        )
        return self.output(self.dropout(hidden))

    def loss(self, scores, tags, real):
        full = self.transitions + self.penalty
        start, between, end = full[-1, :-1], full[:-1, :-1], full[:-1, -1]
        given = (scores.gather(2, tags[..., None])[..., 0] * real).sum() + start[tags[0]].sum()
        given += (between[tags[:-1], tags[1:]] * real[1:]).sum() + end[
            tags.gather(0, real.sum(0)[None] - 1)
        ].sum()
        sums = start + scores[0]
        for score, counts in zip(scores[1:], real[1:, :, None], strict=True):
            sums = torch.where(counts, (sums[..., None] + between).logsumexp(1) + score, sums)
        return (sums + end).logsumexp(1).sum() - given

    def decode(self, scores, real):
        full = self.transitions + self.penalty
        best, pointers = full[-1, :-1] + scores[0], []
        for score, counts in zip(scores[1:], real[1:, :, None], strict=True):
            entering, previous = (best[..., None] + full[:-1, :-1]).max(1)
            best = torch.where(counts, entering + score, best)
            pointers.append(torch.where(counts, previous, torch.arange(best.shape[1])))
        path = [(best + full[:-1, -1]).argmax(1, keepdim=True)]
        for previous in reversed(pointers):
            path.append(previous.gather(1, path[-1]))
        return torch.cat(path[::-1], 1)


def plain_train(file, out, batch_size):
    text = TaggedText()
    everything, names = text.extend(open_tagged(file).tagged()), text.tags.numbering.types()
    training, validation = hold_out(np.zeros(len(everything)), 0, text.fingerprints())
    tagset = Tagset.build(names, (block[1:] for block in text.blocks(everything)))
    words = text.words.numbering.types()
    lexicon = Lexicon.build(words, text.words.counts(validation), S.min_count, S.max_vocabulary)
    types, encode, lengths = Preprocessing(lexicon).read(words), tagset.encoder(names), text.words.lengths()

    def batch(indices):
        padded, sizes = text.words.padded(indices)
        real = np.arange(len(padded))[:, None] < sizes
        states = np.zeros(padded.shape, int)
        states.T[real.T] = encode(*text.joined(indices)[1:])
        return padded, torch.from_numpy(states), torch.from_numpy(real)

    model, total = Plain(lexicon, tagset), 0.0
    average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(S.averaging)).eval()
    optimizer = torch.optim.AdamW(
        model.parameters(), S.learning_rate, weight_decay=S.weight_decay, fused=True
    )
    for step, places in enumerate(shuffled_batches(lengths[training], batch_size, 0, 0)):
        padded, states, real = batch(training[places])
        loss = model.loss(model(types, padded, real.sum(0)), states, real)
        (loss / len(places)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), S.clip, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        if step % 4 == 0:
            average.update_parameters(model)
        total += loss.item()
    row = {"step": step, "train_loss": total / lengths.sum(), "valid_loss": 0.0, "valid_accuracy": 0.0}
    with torch.no_grad():
        for places in scoring_batches(lengths[validation]):
            padded, states, real = batch(validation[places])
            scores, tokens = average(types, padded, real.sum(0)), lengths[validation].sum()
            row["valid_loss"] += average.module.loss(scores, states, real).item() / tokens
            right = (states == average.module.decode(scores, real).T) & real
            row["valid_accuracy"] += right.sum().item() / tokens
    torch.save(average.module.state_dict(), out / "best.pt")
    torch.save([model.state_dict(), average.state_dict(), optimizer.state_dict()], out / "last.pt")
    (out / "curve.png").write_bytes(curve.draw([row], row))
    return average.module


@torch.no_grad()
def plain_predict(model, file):
    source, text = open_tagged(file), TokenSequences()
    sentences = [each for each in source.untagged(source.columns.tags, "tag", str.split) if each[0]]
    for words, _ in sentences:
        text.add(words)
    types, lengths, paths = Preprocessing(model.lexicon).read(text.numbering.types()), text.lengths(), {}
    for chosen in scoring_batches(lengths):
        padded, sizes = text.padded(chosen)
        best = model.decode(
            model(types, padded, sizes), torch.from_numpy(np.arange(len(padded))[:, None] < sizes)
        )
        paths |= {index: path[:size] for index, path, size in zip(chosen, best.numpy(), sizes, strict=True)}
    tags = iter(model.tagset.write(np.concatenate([paths[index] for index in sorted(paths)]), lengths))
    return [line for words, lines in sentences for line in lines([next(tags) for _ in words])]


def our_train(file, scratch, batch_size):
    run = Path(tempfile.mkdtemp(dir=scratch)) / "run"
    train(file, run, epochs=1, batch_size=batch_size, quiet=True, device="cpu")
    return run


def our_predict(tagger, file):
    return list(tagger.predict_file(file))


def cases(data, scratch):
    file, runs, models = data / "conll2000/test.txt.gz", [], []
    yield (
        "tag: train an epoch of 47,000 tokens",
        lambda: runs.append(our_train(file, scratch, S.batch_size)),
        lambda: models.append(plain_train(file, scratch, S.batch_size)),
    )
    yield (
        "tag: predict 47,000 tokens",
        functools.partial(our_predict, cw.load(runs[0]), file),
        functools.partial(plain_predict, models[0], file),
    )
