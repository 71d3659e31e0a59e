"""Training, scoring and using forecasters."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from stored_runs import FOLDER, KINDS

import cellwright as cw
from cellwright.errors import InputError
from cellwright.inspection import subjects
from cellwright.tasks.forecast import Forecaster, Settings, task
from cellwright.tasks.model import Files

SALES = KINDS["forecast"][1]


@pytest.fixture
def model(fitted, stirred, sales):
    return stirred(fitted(sales, target="SALES", window=14, horizon=7, quantiles=[0.9, 0.1]))


@pytest.fixture
def prepared(tmp_path):
    def prepare(frame, valid=None, **options):
        frame.to_csv(tmp_path / "train.csv", index=False)
        if valid is not None:
            valid.to_csv(tmp_path / "valid.csv", index=False)
        files = Files(tmp_path / "train.csv", None if valid is None else tmp_path / "valid.csv", "utf-8")
        return Forecaster.prepare(files, Settings(**{"target": "sales", "horizon": 7} | options), set())

    return prepare


def test_evaluate_is_predict_from_every_start_of_the_file(model, sales):
    """So nothing later than a window's last row reaches its forecast, even across gaps."""
    frame = sales.set_index("date").asfreq("D")[40:85].copy()
    frame.iloc[25:29, :2] = np.nan
    rows = []
    for end in range(14, len(frame) - 6):
        past, truth = frame.sales[:end], frame.sales[end : end + 7].to_numpy()
        weekly = past.interpolate().to_numpy()[-7:]
        if np.isnan(past.iloc[-1]):  # predict would begin with that row
            continue
        forecast = model.predict(frame[:end])
        scores = model.evaluate(frame[end : end + 7], history=frame[:end])
        scale, inside = past.diff(7).abs().mean(), (forecast["q0.1"] <= truth) & (truth <= forecast["q0.9"])
        for prefix, points in (
            ("", forecast.sales),
            ("repeat_last_", past.iloc[-1]),
            ("seasonal_naive_", weekly),
        ):
            errors = pd.Series(np.abs(points - truth))
            expected = [errors.mean(), (errors**2).mean() ** 0.5, errors.mean() / scale]
            expected.append(200 * (errors / (np.abs(points) + truth)).mean())
            assert [scores[prefix + name] for name in ("mae", "rmse", "mase", "smape")] == pytest.approx(
                expected, rel=1e-4
            )
        assert scores["coverage"] == inside[~np.isnan(truth)].mean()
        rows.append(end)
    assert len(rows) > 15

    each = [model.evaluate(frame[end : end + 7], history=frame[:end]) for end in range(14, len(frame) - 6)]
    whole = model.evaluate(frame.dropna(how="all"))
    assert (whole["windows"], whole["values"]) == (len(each), sum(one["values"] for one in each))
    assert whole["mae"] * whole["values"] == pytest.approx(
        sum(one["mae"] * one["values"] for one in each), rel=1e-5
    )


def test_training_sees_nothing_of_the_held_out_part(prepared, sales):
    changed = sales.copy()
    changed.loc[152:, ["sales", "temperature", "weather"]] = 1e4, np.nan, "snow"
    sales.loc[151, "sales"] = changed.loc[151, "sales"] = np.nan  # a gap that ends beyond the cut
    first, second = (
        prepared(frame.assign(offer=frame.index % 3), known="offer") for frame in (sales, changed)
    )
    assert first.schema["features"] == second.schema["features"]
    baselines = (each.task.build_model().baseline.state_dict() for each in (first, second))
    torch.testing.assert_close(*baselines, rtol=0, atol=0)
    torch.testing.assert_close(
        *(list(each.task.batches(0, 0, slice(None))) for each in (first, second)), rtol=0, atol=0
    )


def test_validation_shares_no_time_with_training_in_any_series(prepared, stores):
    closed = stores[(stores.store != "s1") | (stores.date < "2024-06-20")]
    parts = prepared(closed, target="y").task
    times = parts.train.windows.encoded.times.numpy()
    assert times[parts.train.windows.ends - 1].max() < times[parts.valid.origins].min()
    assert len(set(parts.valid.windows.series(parts.valid.origins))) == 6


@pytest.mark.parametrize(("first", "change", "series"), [(140, 0, 1), (100, 0, 1), (145, 0, 1), (100, 1, 2)])
def test_a_validation_file_goes_on_from_the_training_file_unless_it_differs(
    prepared, sales, first, change, series
):
    valid = prepared(sales[:140], sales[first:].assign(sales=sales.sales + change)).task.valid
    assert len(valid.windows.starts) == series
    start = valid.windows.encoded.times[valid.origins[0]].item()
    assert change or sales.date[139] < pd.Timestamp(start, unit="us") <= sales.date[max(first, 140)]


def test_missing_targets_teach_nothing(prepared, sales):
    forecasting = prepared(sales).task
    network, batch = forecasting.build_model().eval(), next(forecasting.batches(0, 0, slice(None)))
    wild = batch._replace(targets=batch.targets + 100 * (batch.weights == 0))
    assert not batch.weights.all()
    assert (
        forecasting.outcome(network, wild, ()).objective == forecasting.outcome(network, batch, ()).objective
    )


@pytest.mark.parametrize("stop", ["pause", "kill in the refit"])
def test_resuming_ends_with_the_same_weights(fitted, stores, monkeypatch, stop):
    monkeypatch.setattr(
        task, "_surest", lambda losses, prior: (4, 0.0)
    )  # so that the network is refitted too
    monkeypatch.setattr(task, "_MOST_AN_EPOCH", 256)
    options = {"epochs": 5, "known": "promo"}
    whole = fitted(stores, "whole", **options).network.state_dict()
    if stop == "pause":
        fitted(stores, "parts", max_steps=2, **options)
    else:
        with monkeypatch.context() as patch, pytest.raises(MemoryError):
            patch.setattr(task.Refit, "outcome", lambda *_: (_ for _ in ()).throw(MemoryError))
            fitted(stores, "parts", **options)
    for _ in range(2):  # a finished run is not refitted again
        parts = fitted(stores, "parts", resume=True, **options).network.state_dict()
        torch.testing.assert_close(parts, whole, rtol=0, atol=0)
    unfitted = fitted(stores, "unfitted", refit=False, **options).network.state_dict()
    assert not torch.equal(unfitted["head.weight"], whole["head.weight"])


def test_the_refit_learns_what_only_the_newest_rows_show(fitted):
    random, steps = np.random.default_rng(0), np.arange(200)
    holiday = (steps > 172) & (steps % 5 == 0) | (steps == 198)
    frame = pd.DataFrame({"holiday": holiday * 1, "y": 50 + 20 * holiday + random.normal(size=200)})
    frame.loc[196:, "y"] = np.nan
    jumps = [
        np.diff(fitted(frame, f"{each}", known="holiday", refit=each).predict(frame))[1]
        for each in (False, True)
    ]
    assert jumps == pytest.approx([0, 20], abs=3)


def test_files_and_frames_give_the_same_forecast(fitted, stirred, sales):
    model = stirred(fitted(sales, target="sales", window=14, horizon=7))
    expected, before = model.predict(SALES), sales.copy()
    assert list(expected.index) == list(pd.date_range("2024-06-29", periods=7))
    indexed = sales.set_index("date")
    shuffled = sales.sample(frac=1, random_state=0).iloc[:, ::-1].rename(columns=str.upper).assign(more=1)
    for frame in sales, indexed, indexed.to_period("D"), shuffled, sales.convert_dtypes(), sales[-14:]:
        pd.testing.assert_series_equal(model.predict(frame), expected)
    assert str(model.predict(indexed.tz_localize("Asia/Tokyo")).index[0]) == "2024-06-29 00:00:00+09:00"
    assert np.isfinite(model.predict(sales.assign(weather="hail", temperature=np.nan))).all()
    pd.testing.assert_frame_equal(sales, before)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda frame: frame.drop(columns="weather"), "no column 'weather'"),
        (lambda frame: frame[::7], "trained on a step of 1 day"),
        (lambda frame: frame.assign(date=range(len(frame))), "kind of time"),
        (lambda frame: frame.assign(sales=np.nan), "'sales' is empty"),
    ],
)
def test_data_that_cannot_be_continued(model, sales, change, message):
    with pytest.raises(InputError, match=message):
        model.predict(change(sales))


def test_commands(cellwright, sales):
    sales[:-14].to_csv("old.csv", index=False)
    sales[-14:].to_csv("next.csv", index=False)
    assert (
        cellwright("train forecast old.csv --out run --target sales --epochs 1 --quantiles 0.1,0.9")[0] == 0
    )
    status, out, remark = cellwright("evaluate run old.csv --json")
    scores = json.loads(out)
    assert "was trained on" in remark and scores["trained_on_values"] == scores["values"]
    assert scores["mae"] < scores["seasonal_naive_mae"] < scores["repeat_last_mae"]
    assert "--history" in cellwright("evaluate run next.csv")[2]
    status, out, remark = cellwright("evaluate run next.csv --history old.csv --json --plot f.svg")
    assert (status, remark, json.loads(out)["trained_on_values"]) == (0, "", 0)
    assert "seasonal naive" in Path("f.svg").read_text()
    printed = pd.read_csv(io.StringIO(cellwright("predict run old.csv")[1]), parse_dates=["date"])
    assert list(printed) == ["date", "sales", "q0.1", "q0.9"]
    pd.testing.assert_frame_equal(printed, cw.load("run").predict("old.csv"), atol=1e-3)


def test_a_network_without_trust_can_be_inspected(fitted, tmp_path):
    model = fitted(pd.DataFrame({"y": np.arange(20.0)}), window=8, horizon=3)
    assert (
        not model.network.trust
        and len(subjects.trained(tmp_path / "run", file=tmp_path / "train.csv").x) == 8
    )


def test_without_times_the_training_rows_are_known_by_their_values(fitted):
    values = np.random.default_rng(0).normal(size=160)
    model = fitted(pd.DataFrame({"y": values[:80]}), horizon=1)
    shown = [model.evaluate(part)["trained_on_values"] for part in (values[:80], values, values[80:])]
    assert (
        shown[0]
        == shown[1]
        > 0
        == shown[2]
        == model.evaluate(values[80:], history=values[:80])["trained_on_values"]
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "--target: is required"),
        ("--target sale", "no column 'sale', only 'date', 'sales'"),
        ("--target sales --horizon 180", "has 180 steps, too few for --horizon 180"),
        ("--target sales --known sales", "another option"),
        ("--target sales --quantiles 10,90", "such as 0.1,0.9"),
        ("--target sales --time none --time-zone UTC", "--time-zone: has no effect"),
        (f"--target sales --valid {SALES}", "no window to validate on"),
        (f"--target sales --from {FOLDER / 'forecast'} --quantiles 0.9", "format 1"),
    ],
)
def test_faulty_commands(cellwright, options, message):
    status, _, error = cellwright(f"train forecast --out run {options}", SALES)
    assert status == 1 and message in error and not Path("run").exists()


def test_years_and_months_become_dates(fitted, tmp_path):
    months = pd.date_range("2020-01-01", periods=60, freq="MS")
    frame = pd.DataFrame({"No": range(1, 61), "Year": months.year, "Month": months.month, "y": range(60)})
    model = fitted(frame[::-1])
    for data in frame, frame.y.set_axis(months), tmp_path / "train.csv":
        assert model.predict(data)["2025-01-01"] == pytest.approx(60, abs=0.1)
    assert next(model.predict_file(tmp_path / "train.csv")) == "time,y"


def test_names_stay_text(fitted, tmp_path):
    frame = pd.DataFrame({"id": ["=a", "b,$c^$"] * 30, "=$x^$": np.sin(np.arange(60))})
    model = fitted(frame, target="=$x^$", series="id", horizon=1)
    header, first, second = model.predict_file(tmp_path / "train.csv")
    assert header == "id,step,'=$x^$" and first.startswith("'=a,31,") and second.startswith('"b,$c^$",31,')
    assert model.evaluate(tmp_path / "train.csv", plot=tmp_path / "f.png")["series"] == 2


def test_a_new_run_keeps_what_an_earlier_one_learnt(fitted, stirred, stores, tmp_path, monkeypatch):
    monkeypatch.setattr(task, "_surest", lambda losses, prior: (prior or 4, 0.0))
    earlier = fitted(stores, "earlier", known="promo", epochs=2)
    new = stores[stores.store == "s4"].assign(store="new").rename(columns={"y": "units"})
    options = {"target": "units", "start_from": tmp_path / "earlier", "learning_rate": 1e-12}
    later = fitted(new, **options, quantiles="0.2,0.8")
    assert later.features == earlier.features and later.network.trust == 0.5
    torch.testing.assert_close(later.network.head.weight, earlier.network.head.weight)
    assert later.evaluate(new)["mase"] == pytest.approx(
        earlier.evaluate(new.assign(y=new.units))["mase"], rel=0.25
    )
    assert len(fitted(new[:12], "short", **options).predict(new.assign(units=new.units[:-14]))) == 14
    with pytest.raises(InputError, match="no column 'region'"):
        fitted(new.drop(columns="region"), "lacking", **options)
    with pytest.raises(InputError, match="--horizon 3: the network comes from"):
        fitted(new, "other", **options, horizon=3)


def test_a_run_of_format_1_needs_a_whole_window_and_survives_losing_its_checkpoints(tmp_path, sales):
    with pytest.raises(InputError, match="last 14 steps are needed"):
        cw.load(FOLDER / "forecast").predict(sales[:10])
    run = shutil.copytree(
        FOLDER / "forecast", tmp_path / "run", ignore=shutil.ignore_patterns("*.safetensors", "*.jsonl")
    )
    scores = Forecaster.train(SALES, run, resume=True, max_steps=30, quiet=True).evaluate(SALES)
    assert scores["mae"] < scores["repeat_last_mae"]
