"""An answer at each step with the default settings, beside the same networks and recipe in plain PyTorch.

Both use our readers, batches and validation. torch.nn's GRU cannot restart within a window, so the plain
networks carry their state from one series into the next, which costs nothing.
"""

import functools
import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.optim import swa_utils

import cellwright as cw
from cellwright.tasks import model_class
from cellwright.tasks.model import Files
from cellwright.training import curve


class PlainGRU(nn.GRU):
    def forward(self, x, state, **_):
        return super().forward(x, state)


class PlainAverages(nn.Module):
    """As products with a matrix of decays, which is several times quicker than a loop over the steps."""

    def __init__(self, like, steps=128):
        super().__init__()
        rates, lags = (
            like.rates[:: like.count, None, None],
            torch.arange(steps)[:, None] - torch.arange(steps),
        )
        self.count, self.weights = like.count, rates * (1 - rates) ** lags.clamp(min=0) * (lags >= 0)
        self.spreads = like.spreads
        self.kept = (1 - like.rates) ** torch.arange(1, steps + 1)[:, None, None]

    def forward(self, x, last, _):
        parts = []
        for part in x[..., : self.count].split(len(self.kept)):
            steps = len(part)
            averages = torch.einsum("rts,sbc->tbrc", self.weights[:, :steps, :steps], part).flatten(2)
            parts.append(averages if last is None else averages + self.kept[:steps] * last)
            last = parts[-1][-1]
        return torch.cat(parts) / self.spreads, last


def plain(network, settings):
    network.remembering.averages = PlainAverages(network.remembering.averages)
    for member in network.steady, network.remembering:
        sizes = member.recurrent.input_size, settings.hidden_size, settings.layers
        member.recurrent = PlainGRU(*sizes, dropout=settings.dropout)
    return network


def plain_train(kind, file, options, out, epochs):
    task, settings, *_ = kind.prepare(Files(file, None, "utf-8"), kind.settings_type(**options), set(options))
    model, history, step = plain(task.build_model(), settings), [], 0
    average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.99)).eval()
    optimizer = torch.optim.AdamW(model.parameters(), settings.learning_rate, fused=True)

    def learn(task, epoch):
        nonlocal step
        state = ()
        for batch in task.batches(epoch, 0, slice(None)):
            outcome = task.outcome(model, batch, state)
            outcome.objective.backward()
            state = tuple(each.detach() for each in outcome.state)
            nn.utils.clip_grad_norm_(model.parameters(), settings.clip, foreach=True)
            optimizer.step()
            optimizer.zero_grad()
            if (step := step + 1) % 4 == 1:
                average.update_parameters(model)
        return outcome.objective.item()

    for epoch in range(epochs):
        loss = learn(task, epoch)
        history.append(
            {"step": step, "train_loss": loss, "valid_loss": task.validate(average.module)["loss"]}
        )
        torch.save(average.module.state_dict(), out / "best.pt")
        torch.save([model.state_dict(), average.state_dict(), optimizer.state_dict()], out / "last.pt")
    learn(task.refit(average.module.state_dict(), step), 0)
    (out / "curve.png").write_bytes(curve.draw(history, history[-1]))


def predict(model, file):
    return list(model.predict_file(file))


def cases(data, scratch):
    sets = [
        ("turbofan", "regress", data / "turbofan/train.csv.gz", {"target": "life", "series": ["engine"]}),
        ("occupancy", "classify", data / "occupancy/datatraining.txt.gz", {"label": ["Occupancy"]}),
    ]
    for name, task, file, options in sets:
        kind, (run, plain_run) = model_class(task), (Path(tempfile.mkdtemp(dir=scratch)) for _ in range(2))
        ours = functools.partial(kind.train, file, run, overwrite=True, quiet=True, device="cpu", **options)
        yield (
            f"{task}: train {name}, 2 epochs",
            functools.partial(ours, epochs=2),
            functools.partial(plain_train, kind, file, options, plain_run, 2),
        )
        model, other = cw.load(run), cw.load(run)
        for each in model, other:
            each.network.shares.fill_(0.25)  # a network without a share would not be run
        plain(other.network, other.settings).eval()
        yield f"{task}: predict {name}", *(functools.partial(predict, each, file) for each in (model, other))
