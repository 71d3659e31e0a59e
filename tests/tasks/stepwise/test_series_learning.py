"""The default settings, on made-up tasks whose best answer is known."""

import numpy as np
import pandas as pd
import pytest
from series_tools import trained
from sklearn.linear_model import LinearRegression

pytestmark = pytest.mark.slow


def leaky(values, steps):
    return pd.Series(values).ewm(alpha=1 / steps, adjust=False).mean().to_numpy()


def test_a_river_remembers_the_rain_of_hundreds_of_steps(tmp_path):
    random = np.random.default_rng(0)
    rain = random.exponential(1, 12_000) * (random.random(12_000) < 0.2)
    table = pd.DataFrame({"rain": rain, "flow": leaky(rain, 200) * (20 + 5 * leaky(rain, 5))})
    model = trained(table[:9000], tmp_path, target="flow", epochs=12)
    assert model.evaluate(table[9000:], history=table[:9000])["r2"] > 0.95


def test_a_drifting_sensor_is_not_trusted(tmp_path):
    random = np.random.default_rng(0)
    label = (leaky(random.normal(size=6000), 50) > 0.03).astype(int)
    drift = random.normal(0, 0.03, 6000).cumsum() + 3 * (np.arange(6000) >= 4000)
    table = pd.DataFrame(
        {"noisy": label + random.normal(0, 0.7, 6000), "drifting": label + drift, "y": label}
    )
    scores = trained(table[:4000], tmp_path, label="y", epochs=12).evaluate(table[4000:])
    assert scores["accuracy"] > 0.85 > scores["linear_accuracy"]


def test_without_skill_it_is_as_good_as_least_squares(tmp_path):
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(3000, 3)), columns=["wind", "sun", "load"])
    table["y"] = table @ [1, -2, 0.1] + random.normal(size=3000)
    train, test = table[:1000], table[1000:]
    line = LinearRegression().fit(train.drop(columns="y"), train.y)
    model = trained(train, tmp_path, target="y", epochs=6)
    assert model.evaluate(test)["r2"] > line.score(test.drop(columns="y"), test.y) - 0.002


def test_a_rare_class_that_needs_memory_is_found_in_many_short_series(tmp_path):
    random = np.random.default_rng(0)
    table = pd.DataFrame({"unit": np.arange(30_000) // 10, "shock": random.normal(size=30_000)})
    table["label"] = np.where(table.groupby("unit").shock.shift(2) > 2.2, "fault", "fine")
    scores = trained(table[:24_000], tmp_path, series="unit", epochs=8).evaluate(table[24_000:])
    assert scores["class"]["fault"]["f1"] > 0.8
