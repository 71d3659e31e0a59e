"""What is held out, what is read, and what is fitted before training."""

import numpy as np
import pandas as pd
import pytest
import torch
from series_tools import machines, prepared
from sklearn.linear_model import LogisticRegression, Ridge

from cellwright.tasks.stepwise import splitting
from cellwright.tasks.stepwise.lanes import draw_lanes
from cellwright.tasks.stepwise.linear import drifts, fit_linear
from cellwright.tasks.targets import Number, OneLabel

WEAR = {"target": "wear", "ignore": "state"}


def parts(table, folder, **options):
    """The tables must be sorted by series and time."""
    task = prepared(table, folder, **options).task
    return table.iloc[task.train.scored], table.iloc[task.valid.scored]


def test_whole_series_are_held_out_with_their_copies(tmp_path):
    table = pd.concat([machines().assign(unit=lambda t, copy=copy: t.unit + copy) for copy in "abc"])
    train, valid = parts(table, tmp_path, **WEAR)
    assert len(valid) == 2 * 3 * 30 and not set(train["size"]) & set(valid["size"])


@pytest.mark.parametrize(
    ("count", "options"), [(1, {}), (4, {}), (12, {"series": "unit", "categorical": "unit"})]
)
def test_of_few_dated_series_the_latest_times_are_held_out(tmp_path, count, options):
    table = machines(count, 100)
    train, valid = parts(table, tmp_path, **WEAR, **options)
    assert train.when.max() < valid.when.min() and len(train) + len(valid) == len(table)
    assert ("unit" in prepared(table, tmp_path, **WEAR, **options).schema["features"]["categories"]) == (
        count > 1
    )


def test_nothing_is_fitted_on_the_validation_part(tmp_path):
    table = machines(1, 200)
    changed = table.assign(
        heat=table.heat.mask(table.index >= 170, 0), wear=table.wear.mask(table.index >= 170, 9)
    )
    first, second = (prepared(each, tmp_path, **WEAR) for each in (table, changed))
    assert first.schema == second.schema
    assert torch.equal(first.task.build_model().linear, second.task.build_model().linear)


def test_rows_without_a_target_are_read_but_not_learnt_from(tmp_path):
    table = machines(1, 200).assign(wear=lambda t: t.wear.where(t.index % 4 == 3))
    task = prepared(table, tmp_path, **WEAR, window=8).task
    batch = next(task.batches(0, 0, slice(None)))
    assert (batch.weights > 0).float().mean() == pytest.approx(0.25, abs=0.05)
    assert set(batch.truth[batch.weights > 0].tolist()) <= set(table.wear[:170].dropna())


def test_a_validation_file_loses_the_rows_that_training_has(tmp_path):
    table = machines(1, 200)
    overlapping = prepared(table[:150], tmp_path, valid=table[100:], **WEAR)
    following = prepared(table[:150], tmp_path, valid=table[150:], **WEAR)
    for each in overlapping, following:
        assert each.task.valid.truth[each.task.valid.scored] == pytest.approx(table.wear[150:].to_numpy())
        assert len(each.task.train.scored) == 150 and each.task.refit({}, 1) is None
    assert len(following.task.valid.x) == 200  # the training file is its history


def test_every_class_is_on_both_sides():
    classes = np.repeat([0, 1, 0, 2], [50, 10, 130, 10])
    is_held = splitting.held_times(np.arange(200), classes)
    assert set(classes[is_held]) == set(classes[~is_held]) == {0, 1, 2}
    groups, classes = np.repeat(np.arange(30), 2), np.zeros(60, int)
    classes[[5, 21]], classes[41] = 1, 2
    for seed in range(20):
        is_held = splitting.held_series(groups, classes, seed)
        assert (set(classes[is_held]), set(classes[~is_held])) == ({0, 1}, {0, 1, 2})
        assert not set(groups[is_held]) & set(groups[~is_held])


def test_lanes_stay_within_series_and_draw_all_rows_alike():
    starts, lengths = np.array([0, 3, 10]), np.array([3, 7, 40])
    lanes = draw_lanes(starts, lengths, 8, 20_000, 5, np.random.default_rng(0))
    assert np.bincount(lanes.rows.ravel()) == pytest.approx(np.full(50, 2000), rel=0.1)
    goes_on = lanes.places[1:] > 0
    assert (np.diff(lanes.rows, axis=0)[goes_on] == 1).all() and not np.isin(
        lanes.rows[1:][goes_on], starts
    ).any()
    assert not lanes.places[0].any() and not lanes.is_cut[lanes.rows < 10].any()


def test_the_linear_models_are_sklearns():
    random = np.random.default_rng(0)
    x = random.normal(size=(500, 4)) @ (np.eye(4) + 3 * random.normal(size=(4, 1)) * random.normal(size=4))
    y = x @ [1, -2, 0, 0.5] + random.normal(size=500)
    weights = fit_linear(torch.tensor(x).float(), torch.tensor(y), Number("y", 0, 1)).numpy()
    np.testing.assert_allclose(x @ weights[:-1, 0] + weights[-1], Ridge(0.5).fit(x, y).predict(x), atol=1e-3)
    labels = np.digitize(y, [-1, 2])
    weights = fit_linear(torch.tensor(x).float(), torch.tensor(labels), OneLabel(list("abc"))).double()
    expected = LogisticRegression(tol=1e-8, max_iter=1000).fit(x, labels).predict_proba(x)
    np.testing.assert_allclose((torch.tensor(x) @ weights[:-1] + weights[-1]).softmax(1), expected, atol=2e-3)


def test_drift_is_a_change_of_level_that_the_target_does_not_explain():
    random, label = np.random.default_rng(0), np.arange(1000) // 300 % 2
    columns = np.stack([2.0 * label, np.linspace(-1.7, 1.7, 1000), np.zeros(1000)], 1)
    values = columns + random.normal(size=(1000, 3)) * [0.1, 0.1, 1]
    found = drifts(values, np.zeros(1000, int), label)
    assert found[0] == found[2] == 0 and found[1] > 0.7


def test_one_wild_reading_does_not_set_a_sensors_scale(tmp_path):
    table = machines(1, 2000)
    table.loc[50, "heat"] = 1e7
    assert prepared(table, tmp_path, **WEAR).schema["scaling"]["gains"][0] == pytest.approx(1 / 5, rel=0.1)
