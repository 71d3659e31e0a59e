"""What a user of a trained model sees."""

import io
import json

import numpy as np
import pandas as pd
import pytest
import torch
from series_tools import QUICK, machines, prepared, saved, trained
from sklearn import metrics

import cellwright as cw
from cellwright.errors import InputError
from cellwright.inspection import subjects
from cellwright.training.run import LAST, Run

WEAR = {"target": "wear", "ignore": "state"}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("steps")
    trained(machines(), folder, **WEAR, **QUICK)
    return folder / "run"


@pytest.fixture
def model(run):
    """Every member has a share, whatever validation chose."""
    model = cw.load(run)
    model.network.shares.fill_(0.25)
    return model


def test_an_answer_depends_on_no_later_row_no_other_series_and_no_target(model):
    table = machines(seed=1)
    whole = model.predict(table).wear
    early = table[table.groupby("unit").cumcount() < 11].drop(columns="wear")
    np.testing.assert_allclose(model.predict(early).wear, whole[early.index], atol=1e-4)
    alone = table[table.unit == "u5"].assign(wear="?")
    np.testing.assert_allclose(model.predict(alone).wear, whole[alone.index], atol=1e-4)
    assert not np.allclose(model.predict(alone[4:]).wear, whole[alone.index[4:]], atol=1e-2)


def test_long_and_short_series_are_read_in_parts_as_if_whole(model, monkeypatch):
    table = pd.concat([machines(1, 300), machines(5, 7, seed=1).assign(unit=lambda t: t.unit + "b")])
    whole = model.predict(table)
    monkeypatch.setattr("cellwright.tasks.stepwise.network._STEPS_AT_ONCE", 16)
    monkeypatch.setattr("cellwright.tasks.stepwise.network._MOST_STEPS_A_SERIES", 4)
    pd.testing.assert_frame_equal(model.predict(table), whole, atol=1e-4)


def test_predictions_follow_the_files_rows_and_keep_columns(cellwright, run):
    table = machines(seed=1)
    expected = cw.load(run).predict(table).wear
    table = table.assign(note=["=1+1", 'a,"b"', ""] * 120).sample(frac=1, random_state=0)
    status, output, errors = cellwright(
        "predict", run, saved(table, "new.csv"), "--keep", "note", "--keep", "wear"
    )
    assert status == 0, errors
    printed = pd.read_csv(io.StringIO(output), parse_dates=["when"], keep_default_na=False)
    assert list(printed) == ["unit", "when", "note", "wear (given)", "wear"]
    assert printed[["unit", "when"]].to_numpy().tolist() == table[["unit", "when"]].to_numpy().tolist()
    assert printed.note.tolist() == table.note.replace("=1+1", "'=1+1").tolist()
    np.testing.assert_allclose(printed.wear, expected[table.index], rtol=1e-4, atol=1e-4)


def test_scores_are_sklearns_on_the_rows_that_have_a_target(model, tmp_path):
    table = machines(seed=1)
    table.loc[::7, "wear"] = np.nan
    scores = model.evaluate(saved(table, tmp_path / "test.csv"), plot=tmp_path / "course.png")
    pair = table.wear.dropna(), model.predict(table).wear[table.wear.notna()]
    assert scores["examples"] == len(pair[0])
    assert scores["mae"] == pytest.approx(metrics.mean_absolute_error(*pair))
    assert scores["r2"] == pytest.approx(metrics.r2_score(*pair))
    assert (tmp_path / "course.png").stat().st_size > 1000


def test_a_history_is_read_first_and_not_answered(model, cellwright, run):
    table = machines(seed=1)
    is_early = table.groupby("unit").cumcount() < 20
    early, late = table[is_early].drop(columns="wear"), table[~is_early]
    whole = model.predict(table).loc[late.index]
    pd.testing.assert_frame_equal(model.predict(late, history=early), whole, atol=1e-4)
    assert model.evaluate(late, history=early)["mae"] == pytest.approx((whole.wear - late.wear).abs().mean())
    files = saved(late, "late.csv"), "--history", saved(early, "early.csv")
    assert len(cellwright("predict", run, *files)[1].splitlines()) == len(late) + 1
    assert json.loads(cellwright("evaluate --json", run, *files)[1])["examples"] == len(late)


def test_unknown_categories_wild_values_and_dead_sensors_give_finite_answers(model):
    table = machines(2).assign(mode="turbo", size=np.nan)
    table.loc[5, "heat"] = 1e25
    assert np.isfinite(model.predict(table).wear).all()
    with pytest.raises(InputError, match="heat"):
        model.predict(table.drop(columns="heat"))
    with pytest.raises(InputError, match="DataFrame"):
        model.predict(np.zeros((3, 2)))


def test_inspection_takes_the_network_with_the_larger_share(model, run, tmp_path, monkeypatch):
    monkeypatch.setattr("cellwright.tasks.load", lambda *_: model)
    file = saved(machines(3), tmp_path / "three.csv")
    model.network.shares.copy_(torch.tensor([0, 0, 0.25, 0.75]))
    subject = subjects.trained(run, file=file)
    assert subject.module is model.network.remembering.recurrent and subject.x.shape[:2] == (30, 3)
    model.network.shares.copy_(torch.tensor([1, 0, 0, 0]))
    with pytest.raises(InputError, match="chose a linear model"):
        subjects.trained(run, file=file)


def test_a_resumed_run_ends_as_an_unbroken_one(tmp_path):
    options = WEAR | QUICK | {"cell": "lstm", "max_steps": 5}
    trained(machines(), tmp_path, "whole", **options)
    trained(machines(), tmp_path, "paused", **options | {"max_steps": 2})
    trained(machines(), tmp_path, "paused", **options, resume=True)
    ours, theirs = (Run(tmp_path / name).read_checkpoint(LAST)[0] for name in ("whole", "paused"))
    torch.testing.assert_close(ours["unaveraged"], theirs["unaveraged"], rtol=0, atol=0)


def test_a_run_starts_from_another_and_gains_a_class(tmp_path):
    options = {"label": "state", "ignore": "wear"} | QUICK
    old = trained(machines(), tmp_path, "old", **options)
    table = machines(seed=2).assign(heat=lambda t: t.heat + 1)
    table.loc[table.heat < 295, "state"] = "cold"
    new = trained(table, tmp_path, "new", **options, start_from=tmp_path / "old", learning_rate=1e-9)
    assert new.classes == [*old.classes, "cold"]
    assert new.stored.scaling == old.stored.scaling
    torch.testing.assert_close(new.network.steady.output.weight[:2], old.network.steady.output.weight)
    with pytest.raises(InputError, match="--series"):
        trained(table, tmp_path, "other", **options, start_from=tmp_path / "old", series="mode")


def test_a_dated_table_is_classified_by_its_sensors(cellwright):
    light = np.tile(np.repeat([400, 0], 20), 5)
    table = pd.DataFrame({"date": pd.date_range("2024-01-01", periods=200, freq="min"), "light": light})
    saved(table.assign(temp=20.1 + np.arange(200) % 7, occupied=np.where(light, "1", "0")), "sensors.csv")
    status, _, errors = cellwright(
        "train classify sensors.csv --label occupied --out run --max-steps 2 --hidden-size 8"
    )
    assert status == 0 and "an answer at each step" in errors
    assert any(line.split()[:3] == ["light", "number", "input"] for line in errors.splitlines())
    assert json.loads(cellwright("evaluate run sensors.csv --json")[1])["accuracy"] == 1
    assert cellwright("predict run sensors.csv")[1].startswith("date,label,p(0),p(1)\n2024-01-01 00:00:00,1,")


def test_a_step_without_any_reading_keeps_its_row(tmp_path):
    model = trained(machines(1, 100)[["heat", "mode", "wear"]], tmp_path, target="wear", **QUICK)
    (tmp_path / "new.csv").write_text("heat,mode\n,\n301,idle\n,\n\n299,half\n,\n")
    lines = list(model.predict_file(tmp_path / "new.csv", keep=["heat"]))
    assert [line.split(",")[0] for line in lines] == ["heat", "", "301", "", "299"]


def test_rows_marked_na_among_numbers_are_unlabelled(tmp_path):
    table = machines().assign(state=lambda t: np.where(t.state == "hot", "1", "0"))
    table.loc[::3, "state"] = "NA"
    model = trained(table, tmp_path, label="state", **QUICK)
    assert model.classes == ["0", "1"] and model.evaluate(table)["examples"] == 240
    assert list(model.probabilities(table)) == ["0", "1"]


def test_columns_of_zeros_and_ones_are_several_labels_at_each_step(tmp_path):
    table = machines().assign(hot=lambda t: (t.heat > 302) * 1, full=lambda t: (t["mode"] == "Full") * 1)
    model = trained(table, tmp_path, label=["hot", "full"], multi_label=True, ignore="wear", **QUICK)
    assert model.evaluate(table)["f1"] > 0.9


def gestures(count, seed):
    random, kinds = np.random.default_rng(seed), np.repeat(np.arange(count) % 2, 10)
    steps = {"series_id": np.repeat(np.arange(count), 10), "t": np.tile(np.arange(10), count)}
    signal = np.cos(np.pi * steps["t"] * kinds) * np.repeat(random.choice([-1, 1], count), 10)
    ax = (signal + random.normal(0, 0.2, len(kinds))).round(2)
    return pd.DataFrame(steps | {"ax": ax, "label": np.where(kinds, "run", "walk")})


def test_a_label_that_is_constant_within_series_is_answered_once_for_each(tmp_path):
    model = trained(gestures(60, 0), tmp_path, hidden_size=8, epochs=8, learning_rate=0.02)
    table = gestures(20, 1).sample(frac=1, random_state=0)
    expected = table.groupby("series_id", sort=False)[["label"]].first()
    pd.testing.assert_frame_equal(model.predict(table.drop(columns="label")), expected)
    lines = list(model.predict_file(table, keep=["label"]))
    assert lines[0] == "series_id,label (given),label,p(run),p(walk)"
    assert [line.split(",")[:3] for line in lines[1:]] == [[str(n), x, x] for n, x in expected.label.items()]
    assert model.evaluate(table)["examples"] == 20
    assert np.isfinite(model.probabilities(table.assign(ax=np.nan))).all(axis=None)
    with pytest.raises(InputError, match="--per step"):
        model.evaluate(table.assign(label=["run", "walk"] * 100))
    assert len(trained(table, tmp_path, "steps", per="step", **QUICK).predict(table)) == 200


def test_a_number_on_one_row_of_each_series_is_answered_once(tmp_path):
    table = machines().assign(wear=lambda t: t.wear.where(t.index % 30 == 29))
    model = trained(table, tmp_path, **WEAR, max_steps=2, hidden_size=8)
    predicted = model.predict(table).wear
    assert predicted.index.tolist() == table.unit.unique().tolist()
    assert model.evaluate(table)["mae"] == pytest.approx(
        np.abs(predicted.to_numpy() - table.wear.dropna()).mean()
    )


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda t: t[["unit", "wear"]], {"series": "unit"}, "train forecast"),
        (lambda t: t, {"per": "series"}, "--per step"),
        (lambda t: t, {"stride": 2}, "--stride: has no effect"),
        (lambda t: t.assign(wear=np.nan), {}, "no value of the target"),
    ],
)
def test_what_cannot_be_trained_is_refused(tmp_path, change, options, message):
    with pytest.raises(InputError, match=message):
        trained(change(machines()), tmp_path, target="wear", **options)


def test_a_validation_file_shares_no_date_of_a_series_with_training(tmp_path):
    table = machines()
    step = table.groupby("unit").cumcount()
    revised = table[step >= 10].assign(heat=table.heat + 0.5)
    summary = prepared(table[step < 20], tmp_path, revised, **WEAR).summary
    assert "120 of the 240 targets in --valid are in training too" in summary


def test_a_history_of_other_series_is_pointed_out(model, capsys):
    model.predict(machines(2), history=machines(2).assign(unit=lambda t: t.unit + "b"))
    assert "has none of the series" in capsys.readouterr().err


def test_from_takes_options_that_name_the_runs_own_columns(run, tmp_path):
    trained(machines(seed=1), tmp_path, start_from=run, target="WEAR", series="unit", max_steps=1)
