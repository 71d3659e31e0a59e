"""The default forecaster on ETTh1, beside the same model written with pandas and torch.nn.

The plain one fits a single ridge regression, and checks neither its dates nor its cells.
"""

import gzip
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import nn
from torch.optim import swa_utils

import cellwright as cw
from cellwright.tasks.forecast import Settings, train
from cellwright.training import curve

WINDOW, HORIZON, TARGET = 96, 24, "OT"
S = Settings(target=TARGET)
HOURS = torch.tensor([24, 12, 8, 168, 84, 56])


class Plain(nn.Module):
    def __init__(self, frame):
        super().__init__()
        self.columns = [TARGET, *frame.columns.drop(TARGET)]
        self.mean, self.deviation = frame[self.columns].mean(), frame[self.columns].std()
        self.lstm = nn.LSTM(len(self.columns) + 2 * len(HOURS), S.hidden_size, batch_first=True)
        self.head = nn.Sequential(nn.Dropout(S.dropout), nn.Linear(S.hidden_size, 2 * HORIZON))
        self.core = torch.cat([torch.arange(len(self.columns)) == 0, HOURS <= 24, HOURS <= 24])
        self.register_buffer("linear", torch.zeros(WINDOW + 2 * len(HOURS), HORIZON))

    def encode(self, frame):
        values = torch.tensor(((frame[self.columns].ffill() - self.mean) / self.deviation).to_numpy())
        hours = torch.tensor(frame.index.to_numpy().astype("datetime64[h]").astype(int))
        angles = 2 * torch.pi * (hours[:, None] % HOURS) / HOURS
        return torch.cat([values.float(), angles.sin(), angles.cos()], 1)

    def windows(self, frame):
        return self.encode(frame).unfold(0, WINDOW + HORIZON, 1).transpose(1, 2)

    def terms(self, x):
        return torch.cat([x[:, :, 0] - x[:, -1:, 0], x[:, -1, len(self.columns) :]], 1)

    def both(self, x, reads_all):
        past = x[:, :, :1]
        spread = (past.var(1, keepdim=True) + 0.1).sqrt()
        scaled = torch.cat([(past - past.mean(1, keepdim=True)) / spread, x[:, :, 1:]], 2)
        outputs, _ = self.lstm(scaled * (self.core | reads_all))
        error, own = (spread[:, 0] * self.head(outputs[:, -1])).chunk(2, 1)
        return past[:, -1] + torch.stack([self.terms(x) @ self.linear + error, own])

    def forward(self, x, reads_all=True):
        return self.both(x, reads_all).mean(0)


def read(file):
    return pd.read_csv(file, index_col="date", parse_dates=True)


def plain_train(file, out, epochs):
    frame = read(file)
    end = len(frame) - round(S.valid_share * len(frame))
    model, rows = Plain(frame[:end]), []
    windows = model.windows(frame[:end])
    terms = model.terms(windows[:, :WINDOW])
    changes = windows[:, WINDOW:, 0] - windows[:, WINDOW - 1 : WINDOW, 0]
    model.linear = torch.linalg.solve(terms.T @ terms + 100 * torch.eye(terms.shape[1]), terms.T @ changes)
    average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(S.averaging))
    optimizer = torch.optim.AdamW(
        model.parameters(), S.learning_rate, weight_decay=S.weight_decay, fused=True
    )
    for epoch in range(epochs):
        losses = []
        for step, chosen in enumerate(torch.randperm(len(windows)).split(S.batch_size)):
            batch = windows[chosen]
            forecasts = model.both(batch[:, :WINDOW], torch.rand(len(batch), 1, 1) < 0.5)
            loss = (forecasts - batch[:, WINDOW:, 0]).abs().mean()
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), S.clip, foreach=True)
            optimizer.step()
            if step % 4 == 0:
                average.update_parameters(model)
            losses.append(loss.item())
        mae = min(
            plain_evaluate(average.module.eval(), frame[end - WINDOW :], each)[0] for each in (False, True)
        )
        rows.append({"step": epoch, "train_loss": np.mean(losses), "valid_loss": mae, "valid_mae": mae})
        torch.save(average.module.state_dict(), out / "best.pt")
        torch.save([model.state_dict(), average.state_dict(), optimizer.state_dict()], out / "last.pt")
    (out / "curve.png").write_bytes(curve.draw(rows, rows[-1]))
    return average.module


@torch.no_grad()
def plain_evaluate(model, frame, reads_all=True):
    windows = model.windows(frame)
    forecasts = torch.cat([model(batch[:, :WINDOW], reads_all) for batch in windows.split(256)])
    truth, last = windows[:, WINDOW:, 0], windows[:, WINDOW - 1 : WINDOW, 0]
    errors = [(guess - truth) * model.deviation[TARGET] for guess in (forecasts, last)]
    return [float(score) for error in errors for score in (error.abs().mean(), error.square().mean().sqrt())]


@torch.no_grad()
def plain_predict(model, frame):
    values = model(model.encode(frame[-WINDOW:])[None])[0].numpy()
    times = pd.date_range(frame.index[-1], periods=HORIZON + 1, freq="h")[1:]
    return pd.Series(values * model.deviation[TARGET] + model.mean[TARGET], times).to_csv()


def cases(data, scratch):
    lines = gzip.decompress((data / "etth1/ETTh1.csv.gz").read_bytes()).splitlines(keepends=True)
    file, recent, epochs, trained = scratch / "all.csv", scratch / "recent.csv", 2, {}
    file.write_bytes(b"".join(lines))
    recent.write_bytes(b"".join([lines[0], *lines[-200:]]))

    def ours():
        run = Path(tempfile.mkdtemp(dir=scratch))
        train(
            file, run, target=TARGET, window=WINDOW, horizon=HORIZON, epochs=epochs, quiet=True, device="cpu"
        )
        trained["run"] = run

    def plain():
        trained["plain"] = plain_train(file, scratch, epochs)

    yield f"forecast train, ETTh1, {epochs} epochs", ours, plain
    forecaster, model = cw.load(trained["run"]), trained["plain"]
    forecaster.network.trust.fill_(1)  # at 0, ours would skip the network
    yield (
        "forecast evaluate, 17,301 windows",
        lambda: forecaster.evaluate(file),
        lambda: plain_evaluate(model, read(file)),
    )
    for name, rows, calls in ("17,420", file, 10), ("200", recent, 100):
        yield (
            f"forecast predict, {name} rows, {calls} times",
            lambda rows=rows, calls=calls: [list(forecaster.predict_file(rows)) for _ in range(calls)],
            lambda rows=rows, calls=calls: [plain_predict(model, read(rows)) for _ in range(calls)],
        )
