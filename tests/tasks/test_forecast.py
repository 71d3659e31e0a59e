"""Training, scoring and using forecasters."""

import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import cellwright as cw
from cellwright.errors import InputError
from cellwright.tasks.forecast import Forecaster, Settings, linear, train
from cellwright.tasks.forecast.features import Features, Scale
from cellwright.tasks.model import Files
from cellwright.training.loop import Loop

SALES = Path(__file__).parents[1] / "samples/sales.csv"
SMALL = {"hidden_size": 16, "quiet": True, "device": "cpu"}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sales")
    train(SALES, folder, target="SALES", window=14, horizon=7, epochs=3, **SMALL)
    return folder


@pytest.fixture
def model(run):
    """With a recurrent correction that is large enough to show any fault in its inputs."""
    model = cw.load(run)
    model.network.trust.fill_(1)
    model.network.reads_all.fill_(1)
    torch.nn.init.normal_(model.network.head.weight, generator=torch.Generator().manual_seed(0))
    return model


@pytest.fixture
def sales():
    return pd.read_csv(SALES, parse_dates=["date"])


@pytest.fixture
def fitted(tmp_path, monkeypatch):
    monkeypatch.setattr(Loop, "draw_curve", lambda _: None)

    def fit(frame, name="run", **options):
        frame.to_csv(tmp_path / "train.csv", index=False)
        return train(
            tmp_path / "train.csv", tmp_path / name, **{"target": "y", "epochs": 1} | SMALL | options
        )

    return fit


@pytest.fixture
def prepared(tmp_path):
    def prepare(frame, valid=None):
        frame.to_csv(tmp_path / "train.csv", index=False)
        if valid is not None:
            valid.to_csv(tmp_path / "valid.csv", index=False)
        files = Files(tmp_path / "train.csv", None if valid is None else tmp_path / "valid.csv", "utf-8")
        return Forecaster.prepare(files, Settings(target="sales", window=14, horizon=7), set())

    return prepare


def test_evaluate_is_predict_from_every_start_of_the_file(model, sales):
    """So nothing later than a window's last row reaches its forecast, even across gaps."""
    frame = sales.set_index("date").asfreq("D")[40:110].copy()
    frame.iloc[25:29, :2] = np.nan
    errors, naive = [], []
    for end in range(14, len(frame) - 6):
        forecast = model.predict(frame[:end])
        errors += list((forecast - frame.sales[end : end + 7]).dropna())
        naive += list((frame.sales[:end].dropna().iloc[-1] - frame.sales[end : end + 7]).dropna())
    assert model.evaluate(frame.dropna(how="all")) == pytest.approx(
        {
            "mae": np.abs(errors).mean(),
            "rmse": np.sqrt(np.square(errors).mean()),
            "repeat_last_mae": np.abs(naive).mean(),
            "repeat_last_rmse": np.sqrt(np.square(naive).mean()),
            "windows": 50,
            "values": len(errors),
        },
        rel=1e-5,
    )


def test_training_sees_nothing_of_the_held_out_part(prepared, sales):
    changed = sales.copy()
    changed.loc[152:, ["sales", "temperature", "weather"]] = 1e4, np.nan, "snow"
    sales.loc[151, "sales"] = changed.loc[151, "sales"] = np.nan  # a gap that ends beyond the cut
    first, second = prepared(sales), prepared(changed)
    assert first.schema == second.schema and np.array_equal(first.task.linear, second.task.linear)
    for one, other in zip(*(each.task.batches(0, 0, slice(None)) for each in (first, second)), strict=True):
        assert all(map(torch.equal, one, other))


@pytest.mark.parametrize(("first", "windows"), [(140, 33), (100, 33), (145, 14)])
def test_a_validation_file_goes_on_from_the_training_file(prepared, sales, first, windows):
    assert len(prepared(sales[:140], sales[first:]).task.valid.origins()) == windows


def test_missing_targets_teach_nothing(prepared, sales):
    task = prepared(sales).task
    network, batch = task.build_model().eval(), next(task.batches(0, 0, slice(None)))
    wild = batch._replace(targets=batch.targets + 100 * (1 - batch.known))
    assert not batch.known.all()
    assert task.outcome(network, wild, ()).loss == task.outcome(network, batch, ()).loss


def test_the_linear_fit_tends_to_least_squares_on_the_known_targets():
    random = np.random.default_rng(0)
    x = random.normal(size=(500, 4))
    y = 5 + x @ random.normal(size=(4, 3)) + random.normal(size=(500, 3))
    y[random.random(y.shape) < 0.2] = np.nan
    exact = [np.linalg.lstsq(x[~np.isnan(each)], each[~np.isnan(each)], rcond=None)[0] for each in y.T]
    assert linear._refined(x, y, np.linalg.inv(x.T @ x)) == pytest.approx(np.stack(exact, 1), abs=1e-3)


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


@pytest.mark.parametrize("columns", [pytest.param(columns, id=name) for name, columns in kinds_of_series()])
def test_forecasts_come_near_the_noise(fitted, columns):
    frame = pd.DataFrame(columns)
    cut = len(frame) * 2 // 3
    noise = np.sqrt(2 / np.pi)  # the mean absolute value of a standard normal draw
    assert fitted(frame[:cut], window=24, horizon=4).evaluate(frame[cut - 24 :])["mae"] < 1.25 * noise


def test_the_recurrent_network_learns_what_no_line_can(fitted):
    x = np.random.default_rng(0).normal(size=1200)
    frame = pd.DataFrame({"x": x, "y": np.roll(np.abs(x), 1)})
    model = fitted(frame[:1000], window=4, horizon=1, epochs=15, learning_rate=0.02)
    whole = model.evaluate(frame[1000:])["mae"]
    model.network.trust.zero_()
    assert whole < model.evaluate(frame[1000:])["mae"] / 3


def test_other_columns_are_left_aside_if_they_mislead_on_later_data(fitted):
    random = np.random.default_rng(0)
    y = np.zeros(1200)
    for t in range(1, 1200):
        y[t] = 1 - 1.5 * abs(y[t - 1]) + 0.1 * random.normal() if abs(y[t - 1]) < 1.5 else 0
    x = random.choice([-1, 1], 1200) * (2 + np.r_[y[1:851], random.permutation(y)[:350]])
    frame = pd.DataFrame({"x": x, "y": y})
    model = fitted(frame[:1000], window=4, horizon=1, epochs=10, learning_rate=0.02)
    scores = model.evaluate(frame[1000:])
    assert not model.network.reads_all and scores["mae"] < 0.12
    model.network.reads_all.fill_(1)
    assert model.evaluate(frame[1000:])["mae"] > scores["mae"]


def test_only_the_target_and_the_shortest_cycle_are_core():
    scale = Scale(0, 1, True, False)
    features = Features(scale, {"x": scale}, {"kind": ["a", "b"]}, [[86_400], [604_800]])
    assert list(features.core) == [1, 0, 0, 0, 1, 0, 1, 1, 0, 0]


def test_a_correction_without_trust_is_not_computed(model):
    model.network.trust.fill_(1e-12)
    expected = model.evaluate(SALES)
    model.network.trust.zero_()
    model.network.recurrent = None
    assert model.evaluate(SALES) == pytest.approx(expected)


@pytest.mark.parametrize("values", [[0.0] * 30, [7.5] * 30, list(range(30)), [1, 2, 3, 4]])
def test_plain_series_go_on(fitted, values):
    forecast = fitted(pd.DataFrame({"y": values})).predict(values)
    steps = np.arange(1, len(forecast) + 1)
    assert list(forecast.index) == list(len(values) + steps)
    assert list(forecast) == pytest.approx(values[-1] + steps * (values[1] - values[0]), abs=0.05)


def test_resuming_ends_with_the_same_weights(fitted, sales):
    options = {"target": "sales", "epochs": 3, "ignore": ["weather"]}
    whole = fitted(sales, "whole", **options).network.state_dict()
    fitted(sales, "parts", max_steps=2, **options)
    parts = fitted(sales, "parts", resume=True, **options).network.state_dict()
    assert all(torch.equal(whole[name], parts[name]) for name in whole)


def test_files_and_frames_give_the_same_forecast(model, sales):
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
        (lambda frame: frame[:10], "has 10 steps, but this needs 14"),
        (lambda frame: frame.drop(columns="weather"), "no column 'weather'"),
        (lambda frame: frame[::7], "trained on a step of 1 day"),
        (lambda frame: frame.assign(date=range(len(frame))), "not the kind of time"),
        (lambda frame: frame.assign(sales=frame.sales[:100]), "last 14 steps have no 'sales'"),
    ],
)
def test_data_that_cannot_be_continued(model, sales, change, message):
    with pytest.raises(InputError, match=message):
        model.predict(change(sales))


def test_commands(cellwright, run):
    status, out, _ = cellwright("evaluate --json --plot f.svg", run, SALES)
    scores = json.loads(out)
    assert status == 0 and scores["mae"] < scores["repeat_last_mae"] / 3 and Path("f.svg").stat().st_size
    printed = pd.read_csv(io.StringIO(cellwright("predict", run, SALES)[1]), index_col="date")
    assert printed.index[0] == "2024-06-29"
    assert list(printed.sales) == pytest.approx(list(cw.load(run).predict(SALES)), abs=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "--target: is missing"),
        ("--target sale", "no column 'sale', only 'date', 'sales'"),
        ("--target sales --window 170", "has 180 steps, but --window 170"),
        ("--target sales --ignore sales", "another option"),
        ("--target sales --time weather", "is no date"),
        ("--target sales --time-zone Mars", "such as Europe/Berlin"),
        ("--target sales --time none --time-zone UTC", "--time-zone: has no effect"),
        (f"--target sales --valid {SALES}", "no window to validate on"),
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


def test_predict_reads_earlier_rows_only_where_it_needs_them(model, sales):
    recent = sales.ffill().astype(str)[-30:].reset_index(drop=True)
    expected = model.predict(recent)
    recent.loc[3, "temperature"] = "broken"
    pd.testing.assert_series_equal(model.predict(recent), expected)
    for row, cell in (20, "odd"), (16, ""):
        with pytest.raises(InputError, match="row 3: 'broken'"):
            model.predict(recent.assign(temperature=recent.temperature.mask(recent.index == row, cell)))


def test_earlier_rows_show_the_decimal_mark(fitted):
    model = fitted(pd.DataFrame({"y": 1000.5 + np.arange(60)}), window=3)
    grouped = ["999,5", "1.000", "1.001", "1.002"]
    pd.testing.assert_series_equal(model.predict(grouped), model.predict([999.5, 1000, 1001, 1002]))


def test_a_column_name_stays_text(fitted, tmp_path):
    model = fitted(pd.DataFrame({"=$x^$": np.sin(np.arange(60))}), target="=$x^$")
    assert next(model.predict_file(tmp_path / "train.csv")) == "step,'=$x^$"
    assert model.evaluate(tmp_path / "train.csv", plot=tmp_path / "f.png")["windows"]
