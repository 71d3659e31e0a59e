import csv
import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from sklearn import metrics
from torch import nn
from torch.nn.utils import rnn

from cellwright.errors import InputError, RunError
from cellwright.tasks import load
from cellwright.tasks.classify import Classifier, Settings, train
from cellwright.tasks.confusion import Confusion
from cellwright.tasks.model import Files
from cellwright.tasks.pooled import task, texts

SAMPLES = Path(__file__).parents[2] / "samples"
REVIEWS = SAMPLES / "reviews.csv"
QUICK = {"quiet": True, "device": "cpu"}


@pytest.fixture(scope="module")
def reviews(tmp_path_factory):
    train(REVIEWS, run := tmp_path_factory.mktemp("run"), epochs=25, **QUICK)
    return run


def waves(count, seed):
    """Slow or quick waves far from zero, beside a constant channel; of unequal lengths and with gaps."""
    random = np.random.default_rng(seed)
    y = np.arange(count) % 2
    wave = np.sin(np.arange(90) * (0.1 + 0.3 * y[:, None]) + random.uniform(0, 6, (count, 1)))
    x = np.stack([1e9 + wave, np.full_like(wave, 0.1)], -1)
    x[random.random(x.shape) < 0.1] = np.nan
    return {"x": x, "y": y, "lengths": random.integers(60, 91, count)}


@pytest.fixture(scope="module")
def signals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("waves")
    np.savez(folder / "train.npz", **waves(40, 0))
    return train(folder / "train.npz", folder / "run", epochs=20, **QUICK)


def prepared(file, valid=None, **options):
    return Classifier.prepare(Files(file, valid, "utf-8"), Settings(**options), set(options))


def test_texts_are_learnt(reviews):
    model = load(reviews)
    assert model.predict("A LOVELY garden") == "good"
    assert model.predict(iter(["the garden was dirty", "perfect"])) == ["bad", "good"]
    assert model.predict([]) == []
    assert model.probabilities("terrible")["bad"] > 0.7


def test_probabilities_do_not_depend_on_the_other_texts(reviews):
    model, several = load(reviews), ["", "a", "cold soup", "unheard-of extraordinarily long words " * 9, "好"]
    for text, together in zip(several, model.probabilities(several), strict=True):
        assert model.probabilities(text) == pytest.approx(together, abs=1e-6)
        assert sum(together.values()) == pytest.approx(1)


def test_the_network_and_its_gradient_equal_packed_torch_nn(reviews):
    network, lengths = load(reviews).network, torch.tensor([2, 7, 4])
    stock, x = nn.LSTM(64, 64, bidirectional=True), torch.randn(7, 3, 64, requires_grad=True)
    stock.load_state_dict(network.recurrent.state_dict())
    hidden = rnn.unpack_sequence(stock(rnn.pack_padded_sequence(x, lengths, enforce_sorted=False))[0])
    expected = network.output(torch.stack([each.max(0).values.relu() for each in hidden]))
    logits = network.read(x, lengths)
    torch.testing.assert_close(logits, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), x) for each in (logits, expected)))
    with torch.no_grad():
        torch.testing.assert_close(network.read(x, lengths), expected)


def test_a_batch_in_pieces_has_the_gradient_of_the_whole(reviews, monkeypatch):
    work, results = prepared(REVIEWS).task, []
    for steps, pieces in (1000, range(1, 2)), (12, range(4, 17)):
        monkeypatch.setattr(task, "_STEPS_AT_ONCE", steps)
        network, batch = load(reviews).network, work.training_batch(np.arange(16))
        assert len(batch) in pieces
        outcome = work.outcome(network, batch, ())
        assert outcome.objective * 16 > outcome.loss or len(batch) > 1  # the perturbation does harm
        outcome.objective.backward()
        results.append([outcome.loss, *(p.grad.to_dense() for p in network.parameters() if p.requires_grad)])
    torch.testing.assert_close(*results, atol=1e-6, rtol=1e-4)


def test_sequences_are_learnt(signals, tmp_path):
    np.savez(tmp_path / "test.npz", **(test := waves(30, 1)))
    assert signals.schema.coding.stride == 2
    assert signals.evaluate(tmp_path / "test.npz")["accuracy"] == 1
    assert signals.predict(test["x"][:4]) == ["0", "1", "0", "1"]
    assert signals.predict(test["x"][1].tolist()) == signals.predict(torch.tensor(test["x"][1])) == "1"
    uneven = [test["x"][0, :1], test["x"][1, :33], test["x"][2]]
    for sequence, together in zip(uneven, signals.probabilities(uneven), strict=True):
        assert signals.probabilities(sequence) == pytest.approx(together, abs=1e-6)


def test_wrong_kinds_of_input_are_refused(signals, reviews):
    for model, given in [
        (signals, "text"),
        (signals, np.ones((2, 9))),
        (signals, 3),
        (load(reviews), [None]),
    ]:
        with pytest.raises(InputError, match="give"):
            model.predict(given)
    with pytest.raises(InputError, match="no number"):
        signals.evaluate(REVIEWS)


def test_scaling_and_vocabulary_come_from_the_training_part_alone(tmp_path):
    x = np.random.default_rng(0).normal(size=(20, 5, 2)) * np.arange(1, 21)[:, None, None]
    np.savez(tmp_path / "a.npz", x=x, y=np.arange(20) % 2)
    work, _, schema, *_ = prepared(tmp_path / "a.npz")
    kept = x[work.train.indices]
    assert len(kept) == 18
    np.testing.assert_allclose(schema["coding"]["means"], kept.mean((0, 1)))
    np.testing.assert_allclose(schema["coding"]["deviations"], kept.std((0, 1)))
    (tmp_path / "a.txt").write_text("".join(f"{n // 10} word{n}\n" for n in range(20)))
    work, _, schema, *_ = prepared(tmp_path / "a.txt")
    assert set(schema["coding"]["words"]) == {f"word{n}" for n in work.train.indices}
    assert sorted(work.valid.truth[work.valid.indices]) == [0, 1]  # though the file is sorted by label


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.csv", "id,Text\n1,lovely soup\n2,\n3,stale bread\n", ""),
        ("a.csv", "label,text\n,lovely soup\nnew,\ngood,stale bread\n", ""),
        ("a.csv", 'lovely soup\n""\nstale bread\n', ""),
        ("a.jsonl", '{"text": "lovely soup"}\n{"text": null}\n{"text": "stale bread"}\n', ""),
        ("a.txt", "lovely soup\n\nstale bread\n\n", ""),
        ("a.txt", "bad lovely soup\ngood\nGood stale bread\n", ""),
        ("a.txt", "x lovely soup\ny\nz stale bread\n", "--columns"),
    ],
)
def test_predict_gives_a_line_for_each_row(cellwright, reviews, name, content, options):
    Path(name).write_text(content)
    status, printed, _ = cellwright(f"predict {reviews} {name} {options}")
    header, *rows = csv.reader(printed.splitlines())
    expected = load(reviews).probabilities(["lovely soup", "", "stale bread"])
    assert (status, header, rows[0][0], rows[2][0]) == (0, ["label", "p(bad)", "p(good)"], "good", "bad")
    np.testing.assert_allclose(np.array(rows)[:, 1:].astype(float), [[*p.values()] for p in expected], 1e-5)


def test_rows_of_numbers_may_lack_labels(tmp_path):
    (tmp_path / "a.tsv").write_text("0\t0\t1\t0\n1\t1\t0\t1\n" * 3)
    (tmp_path / "b.tsv").write_text("0\t1\t0\n1\t0\t1\n" * 3)
    model = train(tmp_path / "a.tsv", tmp_path / "run", max_steps=1, **QUICK)
    assert list(model.predict_file(tmp_path / "a.tsv")) == list(model.predict_file(tmp_path / "b.tsv"))
    assert model.predict([[0, 1, 0], [1, 0]]) == [model.predict(np.array([0, 1, 0])), model.predict([1, 0])]


def test_an_unseen_label_counts_as_wrong(cellwright, reviews):
    Path("a.tsv").write_text("GOOD\tlovely soup\nbad\tstale bread\n$\\x$ 好\tcold soup\nbad\tawful bed\n")
    scores = json.loads(cellwright(f"evaluate {reviews} a.tsv --json --plot a.svg")[1])
    assert (scores["accuracy"], scores["examples"], scores["unseen_labels"]) == (0.75, 4, 1)
    assert scores["f1"] == pytest.approx((0.8 + 1 + 0) / 3)
    assert "accuracy 75.0%" in Path("a.svg").read_text()
    model = train(REVIEWS, "run", valid="a.tsv", epochs=10, **QUICK)
    assert prepared(REVIEWS, Path("a.tsv")).task.validate(model.network)["accuracy"] == 0.75


def test_scores_by_class_equal_scikit_learns():
    random = np.random.default_rng(0)
    true, predicted = (random.integers(low, low + 40, 500).astype(str).tolist() for low in (0, 2))
    confusion = Confusion()
    confusion.add(true, predicted)
    expected = metrics.precision_recall_fscore_support(true, predicted, zero_division=0)
    np.testing.assert_allclose(
        [[*row.values()] for row in confusion.by_class().values()], np.transpose(expected)
    )
    assert confusion.macro_f1() == pytest.approx(metrics.f1_score(true, predicted, average="macro"))
    assert confusion.accuracy() == metrics.accuracy_score(true, predicted)
    axes = confusion.draw().axes[0]
    assert axes.get_xticklabels()[-1].get_text() == "(13 others)"
    assert sum(int(text.get_text()) for text in axes.texts) == 500


def test_labels_with_levels_and_labels_that_look_like_formulas(cellwright):
    Path("a.txt").write_text("=A:x one\n=a:y two\n@B:x three\n@B:y four\n" * 2)
    status, _, said = cellwright("train classify a.txt --out run --max-steps 1")
    assert status == 0
    assert "2 classes; '=A:x' is read as" in said
    assert "--exact-labels" in said
    assert all(line.startswith(("'=", "'@")) for line in list(load("run").predict_file("a.txt"))[1:])
    assert len(prepared(Path("a.txt"), label_levels=2).schema["target"]["classes"]) == 4


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("text,label\nx,a\ny,A\n", "", "one class only"),
        ("text,label\nx,a\ny,\nz,b\n", "", "line 3: has no label"),
        ("text,label\nx,a\ny,b\n", "", "no class has two examples"),
        ("text,label\nx,a\ny,b\n", "--label stars", "no column 'stars', only 'text', 'label'"),
        ("text,label\n" + "".join(f"x,{n}\n" for n in range(30)), "", "has 30 classes"),
        ("text,label\nx,a\n" + "y " * 51 + ",b\n", "", "line 3: has over 50 tokens"),
        ("1,2,3\n2,3,4\n" * 2, "--vectors v.txt", "holds sequences"),
        ("1,2,3\n2,3,4\n" * 2, "--label y", "has no column 'y'"),
        ("1,2,3\n2,3,4\n" * 2, "--decay 3", "--schedule is linear"),
        ("text,label\n" + "x,a\ny,b\n" * 2, "--channels-first", "holds texts"),
    ],
)
def test_training_refuses(cellwright, monkeypatch, content, options, message):
    monkeypatch.setattr(texts, "MOST_STEPS", 50)
    Path("a.csv").write_text(content)
    status, _, said = cellwright(f"train classify a.csv --out run {options}")
    assert (status, said.count("\n"), Path("run").exists()) == (1, 1, False)
    assert message in said


def test_a_file_without_the_training_files_column_is_refused(reviews, tmp_path):
    (tmp_path / "a.csv").write_text("label,author\ngood,Ann Lee Ray\nbad,Bo van Dam\n")
    with pytest.raises(InputError, match="no column 'text'"):
        load(reviews).predict_file(tmp_path / "a.csv")


def test_pretrained_vectors_reach_words_that_training_never_showed(tmp_path):
    (tmp_path / "v.txt").write_text("Lovely 1 2 3\nso-so 0 0 0\nSUPERB 4 5 6\nsuperb 7 8 9\n")
    train(REVIEWS, tmp_path / "run", vectors=tmp_path / "v.txt", max_steps=1, **QUICK)
    model = load(tmp_path / "run")
    numbers = torch.tensor([model.schema.coding.words.index(word) + 1 for word in ("lovely", "superb")])
    np.testing.assert_allclose(
        model.network.encoder.words(numbers).detach(), [[1, 2, 3], [4, 5, 6]], atol=0.01
    )
    assert len(model.network.encoder.words.fixed) == 1
    assert model.predict("superb") in model.classes


def test_vectors_may_move_and_may_cover_words_left_out_of_the_vocabulary(tmp_path):
    (tmp_path / "v.txt").write_text("the 1 2\nlovely 3 4\ncold 5 6\nbed 7 8\n")
    train(REVIEWS, tmp_path / "run", vectors=tmp_path / "v.txt", max_vocabulary=3, max_steps=3, **QUICK)
    moved = (tmp_path / "v.txt").rename(tmp_path / "w.txt")
    assert train(REVIEWS, tmp_path / "run", vectors=moved, resume=True, max_steps=4, **QUICK).classes
    moved.write_text(moved.read_text().replace("7", "9"))
    with pytest.raises(RunError, match="vectors data"):
        train(REVIEWS, tmp_path / "run", resume=True, **QUICK)


def test_resuming_keeps_the_encoding_and_another_cannot_spoil_the_run(tmp_path):
    (file := tmp_path / "a.txt").write_text("good thé chaud\nbad café froid\n" * 3, "utf-8")
    first = train(file, run := tmp_path / "run", encoding="latin-1", max_steps=1, **QUICK)
    with pytest.raises(RunError, match="began with --encoding latin-1"):
        train(file, run, encoding="utf-8", resume=True, **QUICK)
    assert load(run).probabilities("chaud") == first.probabilities("chaud")
    assert train(file, run, resume=True, max_steps=2, **QUICK).schema.coding == first.schema.coding


def test_the_named_column_of_labels_beside_numbers_is_remembered(tmp_path):
    (file := tmp_path / "a.csv").write_text("kind,1,2\n" + "0,1,2\n1,2,1\n" * 2)
    assert train(file, tmp_path / "run", label="Kind", max_steps=1, **QUICK).evaluate(file)["examples"] == 4


@pytest.mark.parametrize(
    ("top", "row", "label"),
    [
        ("Reviews of May", "{} fine and warm", "Reviews"),
        ("verdict,What did you think?", "{},fine and warm", "verdict"),
        ("verdict,opinion,2024", "{},fine and warm,{}", "verdict"),
        ("Survey;May\nverdict;opinion", "{};fine and warm", "verdict"),
        ("verdict,400,410,420", "{},1,2,3", "verdict"),
    ],
)
def test_a_first_row_that_may_be_a_heading_is_refused_until_that_is_settled(tmp_path, top, row, label):
    rows = "".join(row.format(name, n) + f"{n}\n" for n, name in enumerate(["good", "bad"] * 5))
    (file := tmp_path / "a.txt").write_text(f"{top}\n{rows}")
    line = top.count("\n") + 1
    with pytest.raises(InputError, match=f"line {line}: no other example is labelled '{label}'.*heading"):
        prepared(file)
    if label == "verdict":
        assert prepared(file, label=label).schema["target"]["classes"] == ["bad", "good"]
    file.write_text(f"{rows}{row.format(label, 10)}\n")
    assert len(prepared(file).schema["target"]["classes"]) == 3


@pytest.mark.parametrize("kind", ["many classes", "sequences"])
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, kind):
    np.savez(file := tmp_path / "a.npz", **waves(40, 0))
    if kind == "many classes":
        (file := tmp_path / "a.txt").write_text(
            "".join(f"c{n % 40} word{n % 40} and {n}\n" for n in range(80))
        )
    whole = train(file, tmp_path / "whole", max_steps=7, **QUICK)
    train(file, tmp_path / "broken", max_steps=2, **QUICK)
    train(file, tmp_path / "broken", max_steps=7, resume=True, **QUICK)
    last = [safetensors.torch.load_file(tmp_path / run / "last.safetensors") for run in ("whole", "broken")]
    torch.testing.assert_close(*last, atol=0, rtol=0)
    assert len(whole.classes) == (40 if kind == "many classes" else 2)
