import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics

from cellwright.errors import InputError
from cellwright.tasks.settings import classify, regress
from cellwright.tasks.targets import choose_target, target_from_json
from cellwright.tasks.targets.classes import separator_of, split_labels


def fitted(values, **options):
    is_number = isinstance(values, np.ndarray)
    values = values if is_number else pd.Categorical(values)
    target = choose_target(values, (regress if is_number else classify).Settings(**options), "a.csv")
    truth = target.encode(values)
    target.fit(truth[target.is_given(truth)])
    return target_from_json(target.as_json()), values, truth


def in_blocks(outputs, values):
    return [(outputs[:70], values[:70]), (outputs[70:], values[70:])]


@pytest.fixture
def several():
    """Five labels, from common to rare, with outputs that are right more often than not."""
    random = np.random.default_rng(0)
    flags = random.random((3000, 5)) < [0.5, 0.3, 0.1, 0.05, 0.02]
    target, values, truth = fitted(
        [",".join(map(str, np.flatnonzero(row))) for row in flags], multi_label=True
    )
    return target, values, truth, flags, torch.tensor(random.normal(4 * flags - 2, 2)).float()


def test_the_scores_of_several_labels_equal_scikit_learns(several):
    target, values, truth, flags, outputs = several
    validated = target.validate(in_blocks(outputs, truth))
    scores, predicted = target.evaluate(in_blocks(outputs, values)), target.predictions(outputs)
    for name, average in ("f1", "macro"), ("micro_f1", "micro"):
        expected = metrics.f1_score(flags, predicted["labels"], average=average)
        assert (scores[name], validated[name]) == pytest.approx((expected, expected))
    assert scores["accuracy"] == metrics.accuracy_score(flags, predicted["labels"])
    table = metrics.precision_recall_fscore_support(flags, predicted["labels"])
    np.testing.assert_allclose([[*row.values()] for row in scores["class"].values()], np.transpose(table))
    loss = sum(map(metrics.log_loss, flags.T, predicted["probabilities"].T))
    assert validated["loss"] == pytest.approx(loss, rel=1e-5)
    assert target.losses(outputs, torch.from_numpy(truth)).mean().item() == pytest.approx(loss, rel=1e-5)


def test_thresholds_come_near_the_best_and_are_kept_with_the_weights(several):
    target, _, truth, flags, outputs = several
    halves = metrics.f1_score(flags, target.predictions(outputs)["labels"], average="macro")
    tuned = target.validate([(outputs, truth)])["f1"]
    curves = map(metrics.precision_recall_curve, flags.T, outputs.T)
    best = np.mean([np.max(2 * p * r / (p + r + 1e-12)) for p, r, _ in curves])
    assert halves + 0.03 < tuned <= best < tuned + 0.02
    (copy := target_from_json(target.as_json())).load_state_dict(target.state_dict())
    assert copy.answers(outputs) == target.answers(outputs)


def test_an_item_gets_no_label_only_if_training_had_such_items():
    outputs = torch.tensor([[-9.0, -7.0], [9.0, 9.0]])
    assert fitted(["a", "a;b", "b"], multi_label=True)[0].answers(outputs) == [["b"], ["a", "b"]]
    target = fitted(["a", "a;b", "b", ""], multi_label=True)[0]
    assert target.answers(outputs) == [[], ["a", "b"]]
    assert [line.split(",")[0] for line in target.lines(outputs)] == ['""', "a;b"]


@pytest.mark.parametrize(
    ("cell", "labels"),
    [
        ("1,20", ["1", "20"]),
        ("big cat, dog,", ["big cat", "dog"]),
        ("food, drink|travel", ["food, drink", "travel"]),
        ("a; b", ["a", "b"]),
        ("a b", ["a", "b"]),
        ('["a, b", "caf\\u00e9"]', ["a, b", "café"]),
        ("['a', \"b's\"]", ["a", "b's"]),
        ("['a' 'b c']", ["a", "b c"]),
        ("[3, 27]", ["3", "27"]),
        ("[ 3 27]", ["3", "27"]),
        ("[]", []),
    ],
)
def test_ways_to_write_several_labels(cell, labels):
    assert split_labels(cell, separator_of([cell])) == labels


@pytest.mark.parametrize(
    ("labels", "option"),
    [
        (["1", "2", "20", "1,2", "1,20"], "--multi-label"),
        (["1,2", "3,4"], "--multi-label"),
        (["joy", "fear", "joy|anger"], "--multi-label"),
        (["['a', 'b']", "['c']"], "--multi-label"),
        ([str(n / 4) for n in range(21)], "train regress"),
    ],
)
def test_labels_that_may_be_no_classes_are_asked_about(labels, option):
    with pytest.raises(InputError, match=f"{option}.*--exact-labels"):
        fitted(labels * 3)
    assert sorted(fitted(labels * 3, exact_labels=True)[0].classes.names) == sorted(labels)


@pytest.mark.parametrize(
    "labels", [["Food, drink", "Travel"], ["1,0", "2,0"], ["0.5", "1.5"], ["very good", "very bad", "good"]]
)
def test_other_labels_with_separators_are_classes(labels):
    assert fitted(labels * 3)[0].width == len(labels)


def test_a_rare_class_is_predicted_and_validation_equals_evaluation():
    """The outputs are the exact log-likelihoods, by which the rare class is seldom the likeliest."""
    random = np.random.default_rng(0)
    y = (random.random(20_000) < 0.02).astype(int)
    x = random.normal(1.5 * y)
    target, values, truth = fitted(y.astype(str).tolist())
    outputs = torch.tensor(np.stack([-(x**2) / 2, -((x - 1.5) ** 2) / 2], 1)).float()
    likeliest = (outputs.numpy() + np.log([0.98, 0.02])).argmax(1)
    validated, scores = target.validate(in_blocks(outputs, truth)), target.evaluate([(outputs, values)])
    assert scores["class"]["1"]["recall"] > 0.25 > 4 * metrics.recall_score(y, likeliest)
    assert scores["f1"] > metrics.f1_score(y, likeliest, average="macro") + 0.05
    assert (validated["macro_f1"], validated["accuracy"]) == pytest.approx((scores["f1"], scores["accuracy"]))
    predicted = target.predictions(outputs)
    assert (predicted["label"] == predicted["probabilities"].argmax(1)).all()


def test_the_scores_of_numbers_equal_scikit_learns():
    random = np.random.default_rng(0)
    y = 1e9 + random.normal(0, 3, 200)
    y[::7] = np.nan
    target, values, _ = fitted(y)
    outputs, given = torch.randn(200, 1), ~np.isnan(y)
    true, predicted = y[given], np.array(target.answers(outputs))[given]
    scores = target.evaluate(in_blocks(outputs, values))
    assert scores == pytest.approx(
        {
            "mae": metrics.mean_absolute_error(true, predicted),
            "rmse": metrics.root_mean_squared_error(true, predicted),
            "r2": metrics.r2_score(true, predicted),
            "baseline_mae": np.abs(true - true.mean()).mean(),
            "baseline_rmse": true.std(),
            "examples": given.sum(),
        }
    )
    assert target.validate(in_blocks(outputs[given], true))["rmse"] == pytest.approx(scores["rmse"])
    np.testing.assert_allclose(np.array([*target.lines(outputs)], float)[given], predicted, 0, 1e-4)


@pytest.mark.parametrize(
    ("values", "low", "high"), [([1, 2, 5] * 9, 1, 5), (range(3, 30), 0, None), (range(-9, 9), None, None)]
)
def test_numbers_stay_within_the_bounds_that_training_showed(values, low, high):
    least, most = fitted(np.array(values, float))[0].answers(torch.tensor([[-1e3], [1e3]]))
    assert least < -100 if low is None else least == low
    assert most > 100 if high is None else most == high
