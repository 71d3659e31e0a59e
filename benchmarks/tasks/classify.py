"""Classifiers and regressors of examples, beside the same network, recipe and readers in plain PyTorch."""

import functools
import gzip
import tempfile
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.optim import swa_utils

import cellwright as cw
from benchmarks.tasks import bilstm
from cellwright.data.batching import scoring_batches
from cellwright.data.labelled import open_source
from cellwright.tasks import model_class
from cellwright.tasks.model import Files
from cellwright.tasks.pooled.texts import TextEncoder
from cellwright.training import curve


class PlainTextEncoder(nn.Module):
    def __init__(self, like, dropout):
        super().__init__()
        self.words, self.dropout = nn.Embedding(*like.words.weight.shape), nn.Dropout(dropout)
        self.grams = nn.EmbeddingBag(*like.grams.shape, mode="sum", padding_idx=0)
        self.tally = nn.EmbeddingBag(*like.tally.shape, mode="sum", padding_idx=0)
        self.hidden_chance = like.hidden_chance
        for table in self.words, self.grams, self.tally:
            nn.init.normal_(table.weight, std=0.1)

    def forward(self, batch):
        words, (characters, rows), lengths = batch
        if self.training:
            words = words * (torch.rand(words.shape) >= self.hidden_chance[words])
        runs = functional.pad(characters, (0, 1)).unfold(1, 4, 1)
        present = runs[..., -1] > 0
        present[:, 0] = True
        grams = (runs * 1009 ** torch.arange(4)).sum(-1) % self.grams.num_embeddings * present
        x = self.words(words) + functional.embedding(rows, self.grams(grams) / present.sum(1, True).sqrt())
        real = torch.arange(len(words))[:, None] < lengths
        pairs = torch.cat([words * real, (words[:-1] * 1_000_003 + words[1:]) * real[1:]])
        return self.dropout(x), self.tally(pairs.T % self.tally.num_embeddings) * 4 / lengths[:, None].sqrt()


class Plain(nn.Module):
    def __init__(self, like, settings):
        super().__init__()
        is_text = isinstance(like.encoder, TextEncoder)
        self.encoder = PlainTextEncoder(like.encoder, settings.dropout) if is_text else like.encoder
        self.lstm = nn.LSTM(like.encoder.output_size, settings.hidden_size, bidirectional=True)
        self.dropout, self.output = nn.Dropout(settings.dropout), like.output
        self.mean_weight, self.target = like.encoder.mean_weight, like.target

    def forward(self, batch):
        x, scores = self.encoder(batch)
        return self.read(x, batch.lengths) + scores

    def read(self, x, lengths):
        hidden = bilstm.outputs(self.lstm, x, lengths) * (torch.arange(len(x))[:, None] < lengths)[..., None]
        pooled = hidden.max(0).values.relu()
        if self.mean_weight:
            pooled = pooled + self.mean_weight * hidden.sum(0) / lengths[:, None]
        return self.output(self.dropout(pooled))

    def loss(self, batch, truth, adversarial):
        x, scores = self.encoder(batch)
        if adversarial:
            start = x.detach().requires_grad_()
            outputs = self.read(start, batch.lengths) + scores
            (gradient,) = torch.autograd.grad(self.target.losses(outputs, truth).sum(), start)
            skill = self.target.skill(outputs.detach(), truth)
            size = adversarial * skill * x.detach().square().sum(2).mean(0).sqrt()
            x = x + gradient * (size / (gradient.square().sum((0, 2)).sqrt() + 1e-12))[:, None]
        return self.target.losses(self.read(x, batch.lengths) + scores, truth).mean()


@torch.no_grad()
def outputs_of(model, inputs, indices):
    result = torch.empty(len(indices), model.output.out_features)
    for places in scoring_batches(inputs.lengths[indices]):
        result[places] = model(inputs.batch(indices[places], False))
    return result


def plain_train(kind, file, out, epochs, options):
    task, settings, *_ = kind.prepare(Files(file, None, "utf-8"), kind.settings_type(**options), set(options))
    model, history, step = Plain(task.build_model(), settings), [], 0
    average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.99)).eval()
    optimizer = torch.optim.AdamW(model.parameters(), settings.learning_rate, weight_decay=0, fused=True)
    for epoch in range(epochs):
        for ((batch, truth),) in task.batches(epoch, 0, slice(None)):
            loss = model.loss(batch, truth, settings.adversarial)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), settings.clip, foreach=True)
            optimizer.step()
            optimizer.zero_grad()
            if (step := step + 1) % 4 == 1:
                average.update_parameters(model)
        inputs, truth, indices = task.valid
        scores = average.module.target.validate(
            [(outputs_of(average.module, inputs, indices), truth[indices])]
        )
        history.append(
            {"step": step, "train_loss": loss.item()} | {f"valid_{k}": v for k, v in scores.items()}
        )
        torch.save(average.module.state_dict(), out / "best.pt")
        torch.save([model.state_dict(), average.state_dict(), optimizer.state_dict()], out / "last.pt")
    (out / "curve.png").write_bytes(curve.draw(history, history[-1]))


def plain_predict(model, like, file):
    store = like.schema.coding.store()
    for example in open_source(like.schema.request(file, "utf-8", like.settings)).examples:
        store.put(example.content)
    return list(
        model.target.lines(outputs_of(model, like.schema.coding.inputs(store), np.arange(len(store))))
    )


def pair(name, task, file, epochs, options, scratch):
    """The cases for training and for predicting."""
    kind, run, plain_run = model_class(task), *(Path(tempfile.mkdtemp(dir=scratch)) for _ in range(2))
    quietly = {"overwrite": True, "quiet": True, "device": "cpu"}
    ours = functools.partial(kind.train, file, run, epochs=epochs, **quietly, **options)
    plain = functools.partial(plain_train, kind, file, plain_run, epochs, options)
    yield f"{task}: train {f'{epochs} epochs' if epochs > 1 else 'an epoch'} of {name}", ours, plain
    model = cw.load(run)
    yield (
        f"{task}: predict {name}",
        lambda: list(model.predict_file(file, plain=False)),
        functools.partial(plain_predict, Plain(model.network, model.settings).eval(), model, file),
    )


def cases(data, scratch):
    """The regressor learns SST-2's labels as numbers, which takes as long as any others."""
    texts, comments = scratch / "sst2.txt", scratch / "goemotions.tsv"
    with (data / "sst2/stsa.binary.train").open("rb") as file:
        texts.write_bytes(b"".join(islice(file, 3000)))
    with gzip.open(data / "goemotions/train.tsv.gz") as file:
        comments.write_bytes(b"".join(islice(file, 3000)))
    yield from pair("3,000 texts", "classify", texts, 1, {}, scratch)
    yield from pair("3,000 texts, several labels", "classify", comments, 1, {"multi_label": True}, scratch)
    yield from pair("3,000 texts", "regress", texts, 1, {}, scratch)
    vowels = data / "japanese-vowels/JapaneseVowels_TRAIN.ts"
    yield from pair("270 sequences", "classify", vowels, 10, {}, scratch)
