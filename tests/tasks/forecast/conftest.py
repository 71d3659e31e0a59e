from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import cellwright as cw
from cellwright.tasks.forecast import task, train
from cellwright.training.loop import Loop


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(Loop, "draw_curve", lambda _: None)
    monkeypatch.setattr(task, "_LEAST_UPDATES", 2)
    with cw.backend("reference"):  # which has no kernels to compile
        yield


@pytest.fixture
def fitted(tmp_path):
    def fit(frame, name="run", valid=None, **options):
        frame.to_csv(tmp_path / "train.csv", index=False)
        if valid is not None:
            valid.to_csv(options.setdefault("valid", tmp_path / "valid.csv"), index=False)
        small = {"target": "y", "epochs": 1, "hidden_size": 16, "quiet": True, "device": "cpu"}
        return train(tmp_path / "train.csv", tmp_path / name, **small | options)

    return fit


@pytest.fixture
def stirred():
    """Makes every part of a model count, so that a fault in any of its inputs would show."""

    def stir(model):
        network, generator = model.network, torch.Generator().manual_seed(0)
        network.trust.fill_(0.5)
        network.reads_all.fill_(1)
        network.baseline.mixture.fill_(1 / len(network.baseline.mixture))
        for weights, size in (network.head.weight, 0.3), (network.baseline.linear, 0.02):
            torch.nn.init.normal_(weights, std=size, generator=generator)
        return model

    return stir


@pytest.fixture
def sales():
    return pd.read_csv(Path(__file__).parents[2] / "samples/sales.csv", parse_dates=["date"])


@pytest.fixture
def stores():
    """Six stores of very different sizes, which opened at different times. A promotion adds a half."""
    random, frames = np.random.default_rng(0), []
    for number, steps in enumerate([150, 150, 120, 90, 60, 150]):
        dates, promo = pd.date_range(end="2024-06-30", periods=steps), random.random(steps) < 0.2
        y = (
            10.0**number
            * (1 + 0.3 * (dates.day_name() == "Saturday"))
            * (1 + promo / 2)
            * random.normal(1, 0.02, steps)
        )
        fixed = {"region": ["north", "south"][number % 2], "area": 50.5 * 3**number}
        frames.append(
            pd.DataFrame({"store": f"s{number}", "date": dates, "y": y, "promo": promo * 1} | fixed)
        )
    return pd.concat(frames, ignore_index=True)
