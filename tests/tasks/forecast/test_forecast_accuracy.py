"""Forecasts of made-up series, beside what the best possible forecast would do."""

import numpy as np
import pandas as pd
import pytest
import torch

from cellwright.data.steps import DAY, HOUR, Step
from cellwright.tasks.forecast import linear, seasons, smoothing


def kinds_of_series():
    """In each, all that no model could foresee is standard normal noise."""
    random, t = np.random.default_rng(0), np.arange(600)
    noise, x, kind = random.normal(size=600), random.normal(size=600), random.choice(["a", "b"], 600)
    yield "trend", {"y": 1e9 + t + noise}
    yield "season", {"y": 10 * np.sin(t * np.pi / 6) + noise}
    yield "gaps", {"y": np.where(random.random(600) < 0.1, np.nan, 3 * np.sin(t * np.pi / 6) + noise)}
    yield "steady", {"y": 50 + noise}
    yield "led", {"x": x, "kind": kind, "y": np.roll(5 * x + 8 * (kind == "a"), 4) + noise}
    yield "short", {"y": (t + 5 * np.sin(t * np.pi / 2) + noise)[:160]}
    yield "growing season", {"y": (50 + t / 3) * (1 + 0.3 * np.sin(t * np.pi / 6)) + noise}


@pytest.mark.parametrize("columns", [pytest.param(columns, id=name) for name, columns in kinds_of_series()])
def test_forecasts_come_near_the_noise(fitted, columns):
    frame = pd.DataFrame(columns)
    cut = len(frame) * 2 // 3
    noise = np.sqrt(2 / np.pi)  # the mean absolute value of a standard normal draw
    assert fitted(frame[:cut], horizon=4).evaluate(frame[cut:], history=frame[:cut])["mae"] < 1.25 * noise


@pytest.mark.slow
def test_random_walks_are_not_taken_for_more(fitted):
    ratios = []
    for seed in range(6):
        random = np.random.default_rng(seed)
        y = pd.Series(100 + random.normal(size=500).cumsum())
        frame = pd.DataFrame({"date": pd.bdate_range("2022-01-03", periods=500), "y": y})
        frame = frame.assign(high=y + random.random(500), mean=y.rolling(10, 1).mean())
        scores = fitted(frame[:400], f"{seed}", epochs=3).evaluate(frame[400:], history=frame[:400])
        ratios.append(scores["mae"] / scores["repeat_last_mae"])
    assert np.mean(ratios) < 1.04 and max(ratios) < 1.15


def test_spikes_do_not_lift_the_forecast_off_the_median(fitted):
    random = np.random.default_rng(0)
    y = 100 + random.normal(size=400) + 50 * (random.random(400) < 0.2)
    y[-1] = 150
    assert list(fitted(pd.DataFrame({"y": y})).predict(y)) == pytest.approx([100] * 12, abs=3)


def test_smoothing_follows_a_trend_that_bends_slowly():
    random = np.random.default_rng(0)
    y = random.normal(0, 0.1, (200, 172)).cumsum(1).cumsum(1) + random.normal(size=(200, 172))
    level = slope = np.zeros((200, 1))
    for value in y.T[:160, :, None]:  # Holt's method, with the gains of this process' Kalman filter
        error = value - level - slope
        level, slope = level + slope + 0.36 * error, slope + 0.08 * error
    ours = smoothing.Trend(160, 12)(torch.tensor(y[:, :160]).float(), torch.full((200, 1), 160)).numpy()
    errors = [np.abs(each - y[:, 160:]).mean() for each in (ours, level + slope * np.arange(1, 13))]
    assert errors[0] < 1.15 * errors[1]


def test_a_late_shift_of_level_is_followed(fitted):
    y = np.where(np.arange(300) < 260, 100, 40) + np.random.default_rng(0).normal(0, 3, 300)
    assert list(fitted(pd.DataFrame({"y": y}), epochs=3).predict(y)) == pytest.approx([40] * 12, abs=4)


@pytest.mark.parametrize("jump", ["shift", "outlier"])
def test_a_recent_jump_leaves_the_season_and_the_level_clear(fitted, jump):
    t = np.arange(314)
    # At so high a level it does not matter whether the season is taken to grow with it.
    truth = 1000 + 5 * np.sin(2 * np.pi * t / 7) + 60 * (t >= 290) * (jump == "shift")
    y = truth + np.random.default_rng(0).normal(size=314) + 60 * (t == 297) * (jump == "outlier")
    frame = pd.DataFrame({"date": pd.date_range("2024-01-01", periods=314), "y": y})[:300]
    assert np.abs(fitted(frame).predict(frame) - truth[300:]).mean() < 1.5


@pytest.mark.parametrize("values", [[0.0] * 30, [7.5] * 30, list(range(30)), [1, 2, 3, 4]])
def test_plain_series_go_on(fitted, values):
    forecast = fitted(pd.DataFrame({"y": values})).predict(values)
    steps = np.arange(1, len(forecast) + 1)
    assert list(forecast.index) == list(len(values) + steps)
    assert list(forecast) == pytest.approx(values[-1] + steps * (values[1] - values[0]), abs=0.1)


@pytest.mark.parametrize("role", [pytest.param("past", marks=pytest.mark.slow), "known"])
def test_the_network_learns_what_no_line_can(fitted, role):
    x = np.random.default_rng(0).normal(size=1200)
    frame = pd.DataFrame({"x": x, "y": np.roll(np.abs(x), role == "past")})
    options = {"known": "x"} if role == "known" else {"dropout": 0.0}
    model = fitted(frame[:1000], window=12, horizon=1, epochs=25, learning_rate=0.02, **options)
    whole = model.evaluate(frame[1000:])["mae"]
    model.network.trust.zero_()
    model.network.recurrent = None  # which is then not run
    assert whole < model.evaluate(frame[1000:])["mae"] / 2


@pytest.mark.slow
def test_other_columns_are_left_aside_if_they_mislead_on_later_data(fitted):
    random = np.random.default_rng(0)
    x, unrelated = random.normal(size=(2, 1200))
    frame = pd.DataFrame({"x": np.r_[x[:850], unrelated[850:]], "y": np.roll(np.abs(x), 1)})
    model = fitted(frame[:1000], window=12, horizon=1, epochs=20, learning_rate=0.02, dropout=0.0)
    scores = model.evaluate(frame[1000:])
    assert not model.network.reads_all and scores["mae"] < 1.1 * (frame.y - frame.y.median()).abs().mean()
    model.network.trust.fill_(1)
    model.network.baseline.linear.zero_()
    assert model.predict(frame).equals(model.predict(frame.assign(x=-x)))


@pytest.mark.parametrize(
    ("period", "step", "expected"),
    [
        (24, Step("number", 1), [24, 168]),
        (17, Step("number", 1), [17]),
        (None, Step("number", 1), []),
        (None, Step("seconds", HOUR), [24, 168]),
        (10, Step("seconds", DAY), [10]),
        (12, Step("months", 1), [12]),
    ],
)
def test_seasons_come_from_the_calendar_unless_the_values_show_others(period, step, expected):
    random = np.random.default_rng(0)
    y = random.normal(size=800).cumsum() + (np.resize(random.normal(0, 8, period), 800) if period else 0)
    assert seasons.find(y, np.array([0]), np.array([800]), step) == expected


@pytest.mark.parametrize("length", [60, 96])
@pytest.mark.parametrize("share", [0.25, 0.7])
def test_one_model_of_the_trend_is_simple_exponential_smoothing(monkeypatch, share, length):
    for name, value in {"_SMOOTHING": [share], "_TRENDS": [(0.0, 0.0, 1.0)], "_RETURNS": []}.items():
        monkeypatch.setattr(smoothing, name, value)
    monkeypatch.setattr(smoothing, "_matrices", smoothing._matrices.__wrapped__)
    values = np.random.default_rng(0).normal(size=96).cumsum()
    expected = pd.Series(values[-length:]).ewm(alpha=share, adjust=False).mean().iloc[-1]
    values[:-length] = 1000
    forecast = smoothing.Trend(96, 3)(torch.tensor(values[None]).float(), torch.tensor([[length]]))
    assert forecast[0].tolist() == pytest.approx([expected] * 3, abs=1e-4)


def test_the_linear_fit_tends_to_least_squares_on_the_known_targets():
    random = np.random.default_rng(0)
    x = random.normal(size=(500, 4))
    y = 5 + x @ random.normal(size=(4, 3)) + random.normal(size=(500, 3))
    y[random.random(y.shape) < 0.2] = np.nan
    exact = [np.linalg.lstsq(x[~np.isnan(each)], each[~np.isnan(each)], rcond=None)[0] for each in y.T]
    assert linear.refined(x, y, np.linalg.inv(x.T @ x)) == pytest.approx(np.stack(exact, 1), abs=1e-3)
