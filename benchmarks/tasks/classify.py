"""Classifiers with the default settings, beside the same network, recipe and readers in plain PyTorch."""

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
from cellwright.data.batching import scoring_batches
from cellwright.data.labelled import open_source
from cellwright.tasks.classify import Classifier, Settings, train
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
        self.mean_weight = like.encoder.mean_weight

    def forward(self, batch):
        x, scores = self.encoder(batch)
        return self.read(x, batch.lengths) + scores

    def read(self, x, lengths):
        hidden = bilstm.outputs(self.lstm, x, lengths) * (torch.arange(len(x))[:, None] < lengths)[..., None]
        pooled = hidden.max(0).values.relu()
        if self.mean_weight:
            pooled = pooled + self.mean_weight * hidden.sum(0) / lengths[:, None]
        return self.output(self.dropout(pooled))

    def loss(self, batch, targets, adversarial):
        x, scores = self.encoder(batch)
        if adversarial:
            start, chance = x.detach().requires_grad_(), 1 / self.output.out_features
            losses = functional.cross_entropy(
                self.read(start, batch.lengths) + scores, targets, reduction="none"
            )
            (gradient,) = torch.autograd.grad(losses.sum(), start)
            lead = ((-losses.detach()).exp() - chance).clamp(min=0) / (1 - chance)
            size = adversarial * lead * x.detach().square().sum(2).mean(0).sqrt()
            x = x + gradient * (size / (gradient.square().sum((0, 2)).sqrt() + 1e-12))[:, None]
        return functional.cross_entropy(self.read(x, batch.lengths) + scores, targets)


@torch.no_grad()
def logits_of(model, inputs, indices):
    result = torch.empty(len(indices), model.output.out_features)
    for places in scoring_batches(inputs.lengths[indices]):
        result[places] = model(inputs.batch(indices[places], False))
    return result


def plain_train(file, out, encoding, epochs):
    task, settings, *_ = Classifier.prepare(Files(file, None, encoding), Settings(), set())
    model, history, step = Plain(task.build_model(), settings), [], 0
    average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.99)).eval()
    optimizer = torch.optim.AdamW(model.parameters(), settings.learning_rate, weight_decay=0, fused=True)
    for epoch in range(epochs):
        for ((batch, targets),) in task.batches(epoch, 0, slice(None)):
            loss = model.loss(batch, targets, settings.adversarial)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), settings.clip, foreach=True)
            optimizer.step()
            optimizer.zero_grad()
            if (step := step + 1) % 4 == 1:
                average.update_parameters(model)
        inputs, targets, indices = task.valid
        logits, targets = logits_of(average.module, inputs, indices), torch.from_numpy(targets[indices])
        history.append(
            {
                "step": step,
                "train_loss": loss.item(),
                "valid_loss": functional.cross_entropy(logits, targets).item(),
                "valid_accuracy": (logits.argmax(1) == targets).float().mean().item(),
            }
        )
        torch.save(average.module.state_dict(), out / "best.pt")
        torch.save([model.state_dict(), average.state_dict(), optimizer.state_dict()], out / "last.pt")
    (out / "curve.png").write_bytes(curve.draw(history, history[-1]))


def plain_predict(model, like, file, encoding):
    store = like.schema.coding.store()
    for example in open_source(like.schema.request(file, encoding, like.settings)).examples:
        store.put(example.content)
    rows = logits_of(model, like.schema.coding.inputs(store), np.arange(len(store))).softmax(1)
    return [
        ",".join([like.classes[best], *(f"{p:.6g}" for p in row)])
        for best, row in zip(rows.argmax(1).tolist(), rows.tolist(), strict=True)
    ]


def cases(data, scratch):
    sets = [
        ("SST-2", data / "sst2/stsa.binary.train", 1),
        ("Japanese vowels", data / "japanese-vowels/JapaneseVowels_TRAIN.ts", 10),
    ]
    for name, file, epochs in sets:
        run, plain_run = Path(tempfile.mkdtemp(dir=scratch)), Path(tempfile.mkdtemp(dir=scratch))
        ours = functools.partial(train, file, run, epochs=epochs, overwrite=True, quiet=True, device="cpu")
        ours(max_steps=1)  # compiles the kernels
        plain = functools.partial(plain_train, file, plain_run, "utf-8", epochs)
        yield f"classify: train {name}, {epochs} epoch{'s' * (epochs > 1)}", ours, plain
        model = cw.load(run)
        yield (
            f"classify: predict {name}",
            lambda model=model, file=file: list(model.predict_file(file, plain=False)),
            functools.partial(
                plain_predict, Plain(model.network, model.settings).eval(), model, file, "utf-8"
            ),
        )
