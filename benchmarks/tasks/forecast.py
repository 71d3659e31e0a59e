"""The default forecaster on M4's hourly series, beside the same model in plain PyTorch.

The plain one has our preprocessing, baseline and decoder, which are ordinary modules, with torch.nn.LSTM as
its encoder. It reads with pandas, checks no cells, and trains in an ordinary loop.
"""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import nn
from torch.optim import swa_utils

import cellwright as cw
from cellwright.tasks.forecast import backtest, train
from cellwright.tasks.forecast.network import SIDES, Network
from cellwright.tasks.forecast.windows import Windows, thinned
from cellwright.training import curve

SERIES, STEPS, HORIZON, EPOCHS = 10, 700, 48, 4
OPTIONS = {"target": "y", "series": "unique_id", "horizon": HORIZON, "quantiles": "0.1,0.9"}


def read(file, like):
    frame = pd.read_csv(file)
    lengths = frame.groupby("unique_id", sort=False).size().to_numpy()
    starts, nothing = lengths.cumsum() - lengths, torch.zeros(0)
    values, firsts = torch.tensor(frame[["y"]].to_numpy()), torch.tensor(starts.repeat(lengths))
    encoded = like.preprocessing.encode(values, nothing, nothing, firsts)
    return frame, Windows(like.preprocessing, encoded, starts, starts + lengths)


def plain_train(file, out, like):
    """`like` is a trained forecaster, which has found the seasons and the window."""
    settings, whole = like.settings, read(file, like)[1]
    earlier = whole.until(whole.ends - round(settings.valid_share * STEPS))
    origins, later = earlier.origins(whole.starts + STEPS // 5), whole.origins(earlier.ends)
    model = Network(settings, like.features)
    model.recurrent = nn.LSTM(model.recurrent.input_size, settings.hidden_size)
    backtest.fit(model.baseline, earlier, origins)
    average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(settings.averaging))
    optimizer = torch.optim.AdamW(
        model.parameters(), settings.learning_rate, weight_decay=settings.weight_decay, fused=True
    )

    def learn(windows, origins):
        losses = []
        for step, chosen in enumerate(torch.tensor(origins).split(settings.batch_size)):
            window, truth = windows.with_truth(chosen.numpy())
            weights = torch.tensor(windows.weights(chosen.numpy(), window)).float() * ~truth.isnan()
            points, spreads = model.both(window, model.baseline(window), model.reads_all)[1]
            errors = truth.nan_to_num() - points
            beyond = errors.detach()[..., None] * torch.tensor([-1, 1]) - spreads
            pinball = torch.maximum(SIDES[1] * beyond, -SIDES[0] * beyond).sum(2)
            loss = ((errors.abs() + pinball / 2) * weights).mean()
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), settings.clip, foreach=True)
            optimizer.step()
            if step % 4 == 0:
                average.update_parameters(model)
            losses.append(loss.item())
        return np.mean(losses)

    rows, random = [], np.random.default_rng(0)
    for epoch in range(EPOCHS):
        loss = learn(earlier, random.permutation(origins))
        mae = np.nanmean(np.abs(forecast(average.module.eval(), whole, later)[..., 0] - whole.truth(later)))
        rows.append({"step": epoch, "train_loss": loss, "valid_loss": mae, "valid_mae": mae})
        torch.save(average.module.state_dict(), out / "best.pt")
        torch.save([model.state_dict(), average.state_dict(), optimizer.state_dict()], out / "last.pt")
    every = np.append(origins, later)
    backtest.fit(model.baseline, whole, every)
    learn(whole, random.permutation(thinned(every, EPOCHS * len(origins) // 5)))
    (out / "curve.png").write_bytes(curve.draw(rows, rows[-1]))
    return average.module


@torch.no_grad()
def forecast(model, windows, origins):
    cuts = (windows.cut(chosen.numpy()) for chosen in torch.tensor(origins).split(256))
    return torch.cat([window.restored(model(window)) for window in cuts]).numpy()


def plain_predict(model, file, like):
    frame, windows = read(file, like)
    last = frame.iloc[(windows.ends - 1).repeat(HORIZON)]
    last = last.assign(ds=last.ds + np.tile(np.arange(1, HORIZON + 1), len(windows.ends)))
    last[["y", "q0.1", "q0.9"]] = forecast(model, windows, windows.ends).reshape(-1, 3)
    return last.round(4).to_csv(index=False)


def cases(data, scratch):
    every, few, trained = data / "m4-hourly/train.csv.gz", scratch / "few.csv", {}
    frame = pd.read_csv(every)
    frame[: SERIES * STEPS].to_csv(few, index=False)

    def ours():
        run = Path(tempfile.mkdtemp(dir=scratch))
        train(few, run, epochs=EPOCHS, quiet=True, device="cpu", **OPTIONS)
        trained["ours"] = cw.load(run)

    def plain():
        trained["plain"] = plain_train(few, scratch, trained["ours"])

    yield f"forecast: train {EPOCHS} epochs of {SERIES} hourly series", ours, plain
    forecaster, model = trained["ours"], trained["plain"]
    forecaster.network.trust.fill_(1)  # at 0, ours would skip the network
    yield (
        "forecast: predict 414 series from 353,500 rows",
        lambda: list(forecaster.predict_file(every)),
        lambda: plain_predict(model, every, forecaster),
    )
