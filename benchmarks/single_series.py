"""The default forecaster on single series, beside the best of repeat-last, seasonal naive and ETS.

pip install statsmodels
python benchmarks/single_series.py

All methods are fitted to the first 80% of a series, and forecast from every later step.
"""

import tempfile
import warnings
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from statsmodels.datasets import co2, elec_equip, elnino, macrodata, nile, sunspots
from statsmodels.tsa.exponential_smoothing.ets import ETSModel

from cellwright.tasks.forecast import train

SEASONS_AND_HORIZONS = {"D": (7, 14), "MS": (12, 12), "QS": (4, 4), "YS": (1, 4)}


def made_up():
    random = np.random.default_rng(2024)
    for steps, frequency in product([150, 300, 600], ["D", "MS"]):
        t, noise = np.arange(steps), random.normal(size=(5, steps))
        wave = np.sin(2 * np.pi * t / SEASONS_AND_HORIZONS[frequency][0])
        shift = random.choice([-30, 30]) * (t > steps * random.uniform(0.5, 0.8))
        yield "walks", frequency, 100 + noise[0].cumsum()
        yield "walks with drift", frequency, 100 + (noise[1] + 0.2).cumsum()
        yield "level shifts", frequency, 100 + shift + 5 * wave + 2 * noise[2]
        yield "growing seasons", frequency, (50 + t / 2) * (1 + 0.3 * wave) * (1 + 0.03 * noise[3])


def assorted():
    random = np.random.default_rng(777)
    for steps, frequency in (60, "QS"), (90, "MS"), (220, "D"), (900, "D"):
        t, noise = np.arange(steps), random.normal(size=(8, steps))
        pattern = np.resize(random.normal(size=SEASONS_AND_HORIZONS[frequency][0]), steps)
        yield "geometric walks", frequency, 50 * np.exp((0.03 * noise[0] + 0.003).cumsum())
        shifts = random.normal(0, 20, steps) * (random.random(steps) < 4 / steps)
        yield "several shifts", frequency, 200 + shifts.cumsum() + 3 * noise[1]
        yield "compound growth", frequency, 30 * np.exp(2 * t / steps + 0.15 * pattern + 0.03 * noise[2])
        yield "seasonal walks", frequency, 100 + noise[3].cumsum() + 4 * pattern + noise[4]
        yield "counts", frequency, random.poisson(np.exp(1 + 0.4 * pattern)).astype(float)
        bends = (0.15 * noise[5]).cumsum().cumsum() * (60 / steps)
        yield "bending trends", frequency, 500 + bends + 2 * noise[6]


def real():
    economy = macrodata.load_pandas().data
    for name in "realgdp", "realinv", "realgovt", "cpi", "m1", "tbilrate", "unemp", "infl":
        yield "real", "QS", economy[name]
    yield "real", "MS", co2.load_pandas().data.co2.resample("MS").mean().interpolate()
    yield "real", "MS", elec_equip.load().data.iloc[:, 0]
    yield "real", "MS", elnino.load_pandas().data.iloc[:, 1:].to_numpy().ravel()
    yield "real", "YS", nile.load_pandas().data.volume
    yield "real", "YS", sunspots.load_pandas().data.SUNACTIVITY


def ets(y, cut, season, origins, horizon):
    """The form with the least AICc. Its states go on through the later steps, with the same parameters."""
    seasonal = [None, "add", "mul"][: 1 if season == 1 else 2 + (y.min() > 0)]
    forms = [
        {"trend": trend, "damped_trend": damped, "seasonal": kind, "seasonal_periods": kind and season}
        | {"error": kind or "add"}
        for (trend, damped), kind in product([(None, False), ("add", False), ("add", True)], seasonal)
    ]
    with warnings.catch_warnings(action="ignore"):
        fits = [ETSModel(pd.Series(y[:cut]), **form).fit(disp=False) for form in forms]
        fit, form = min(zip(fits, forms, strict=True), key=lambda pair: pair[0].aicc)
        states = ETSModel(pd.Series(y), **form).smooth(fit.params)
    steps, forecasts = np.arange(horizon), states.level.to_numpy()[origins - 1]
    if form["trend"]:
        damping = fit.damping_trend if form["damped_trend"] else 1
        forecasts = forecasts + states.slope.to_numpy()[origins - 1] * (damping ** (steps + 1)).cumsum()
    if form["seasonal"]:
        pattern = states.season.to_numpy()[origins - season + steps % season]
        forecasts = forecasts * pattern if form["seasonal"] == "mul" else forecasts + pattern
    return forecasts


def compared(y, frequency, folder):
    """Our mean absolute error as a multiple of the best baseline's, and our interval's coverage."""
    (season, horizon), cut = SEASONS_AND_HORIZONS[frequency], round(0.8 * len(y))
    frame = pd.DataFrame({"date": pd.date_range("1900-01-01", periods=len(y), freq=frequency), "y": y})
    frame[:cut].to_csv(folder / "train.csv", index=False)
    options = {"target": "y", "horizon": horizon, "quantiles": "0.1,0.9", "overwrite": True, "quiet": True}
    scores = train(folder / "train.csv", folder / "run", **options).evaluate(frame[cut:], history=frame[:cut])
    origins, steps = np.arange(cut, len(y) - horizon + 1)[:, None], np.arange(horizon)
    others = y[origins - 1], y[origins - season + steps % season], ets(y, cut, season, origins, horizon)
    least = min(np.abs(each - y[origins + steps]).mean() for each in others)
    return scores["mae"] / least, scores["coverage"]


with tempfile.TemporaryDirectory() as scratch:
    every = *made_up(), *assorted(), *real()
    rows = [(kind, *compared(np.array(y), step, Path(scratch))) for kind, step, y in every]
results = pd.DataFrame(rows, columns=["kind", "ratio", "coverage"])
for kind, own in *results.groupby("kind", sort=False), ("all", results):
    print(
        f"{kind:18}{len(own):3} series   geometric mean {np.exp(np.log(own.ratio).mean()):.3f}   "
        f"worst {own.ratio.max():.2f}   coverage {own.coverage.mean():.2f}"
    )
