"""Several labels, numbers, several texts, copies and --from, as a user meets them."""

import io
import json
import random
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from stored_runs import FOLDER

import cellwright as cw
from cellwright.errors import InputError
from cellwright.tasks import classify, regress
from cellwright.tasks.model import Earlier, Files

QUICK = {"quiet": True, "device": "cpu", "hidden_size": 64, "embedding_size": 64}
UNMOVED = {"max_steps": 1, "learning_rate": 1e-12, "quiet": True}
ANIMALS = ["cat", "dog", "owl"]


def noise(draw, count=4):
    return " ".join(f"w{draw.randrange(60)}" for _ in range(count))


def pets(count, seed=0):
    """Each text names its labels, and its `legs` add up theirs."""
    draw = random.Random(seed)
    sets = [sorted(draw.sample(ANIMALS, draw.randrange(3))) for _ in range(count)]
    texts = [f"{noise(draw)} {' and '.join(labels)}".strip() for labels in sets]
    legs = [sum(2 if label == "owl" else 4 for label in labels) for labels in sets]
    return pd.DataFrame(
        {"id": [f"p{n:03}" for n in range(count)], "text": texts, "labels": sets, "legs": legs}
    )


def prepared(file, valid=None, task=classify, **options):
    model = classify.Classifier if task is classify else regress.Regressor
    return model.prepare(
        Files(Path(file), valid and Path(valid), "utf-8"), task.Settings(**options), set(options)
    )


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_several_labels_are_learnt(cellwright):
    pets(300).to_json("a.jsonl", orient="records", lines=True)
    (test := pets(50, 1)).assign(labels=test.labels.str.join(",")).to_csv("b.csv", index=False)
    model = classify.train("a.jsonl", "run", multi_label=True, epochs=8, **QUICK)
    assert model.predict(test.text) == model.predict(test) == test.labels.tolist()
    assert model.predict("w1 w2 w3 w4 cat and owl") == ["cat", "owl"]
    scores = json.loads(cellwright("evaluate run b.csv --json --plot b.svg")[1])
    assert (scores["f1"], scores["micro_f1"], scores["examples"]) == (1, 1, 50)
    assert model.evaluate(test) == scores
    assert "recall" in Path("b.svg").read_text()
    rows = pd.read_csv(io.StringIO(cellwright("predict run b.csv --keep id")[1]), keep_default_na=False)
    assert list(rows) == ["id", "label", "p(cat)", "p(dog)", "p(owl)"]
    assert (rows.id.tolist(), rows.label.tolist()) == (test.id.tolist(), test.labels.str.join(",").tolist())


def flagged(rows):
    return rows[["id", "text"]].assign(
        **{name: [int(name in own) for own in rows.labels] for name in ANIMALS}
    )


@pytest.mark.parametrize(
    ("name", "save", "options"),
    [
        ("a.csv", lambda rows, file: rows.to_csv(file), {}),
        ("a.parquet", lambda rows, file: rows.to_parquet(file), {}),
        ("a.csv", lambda rows, file: rows.assign(labels=rows.labels.str.join(" ")).to_csv(file), {}),
        ("a.csv", lambda rows, file: flagged(rows).to_csv(file, index=False), {}),
        ("a.csv", lambda rows, file: flagged(rows).to_csv(file), {"label": ANIMALS}),
        (
            "a.tsv",
            lambda rows, file: rows.assign(labels=rows.labels.str.join(","))[["text", "labels", "id"]].to_csv(
                file, sep="\t", header=False, index=False
            ),
            {},
        ),
        (
            "a.txt",
            lambda rows, file: file.write_text(
                "".join(
                    f"{''.join(f'__label__{x} ' for x in row.labels)}{row.text}\n"
                    for row in rows.itertuples()
                )
            ),
            {},
        ),
    ],
)
def test_every_layout_gives_the_same_labels(name, save, options):
    save(rows := pets(60), Path(name))
    work, _, schema, *_ = prepared(name, multi_label=True, **options)
    assert schema["target"]["classes"] == ANIMALS
    assert [sorted(ANIMALS[n] for n in row if n >= 0) for row in work.train.truth] == rows.labels.tolist()
    with pytest.raises(InputError, match=r"--multi-label|--label|has no label"):
        prepared(name, **options)


def test_an_archive_may_have_a_column_for_each_label():
    draw = np.random.default_rng(0)
    np.savez("a.npz", x=draw.normal(size=(20, 5)), y=(y := draw.random((20, 3)) < 0.5))
    truth = prepared("a.npz", multi_label=True).task.train.truth
    assert [sorted(row[row >= 0]) for row in truth] == [list(np.flatnonzero(row)) for row in y]


def test_a_number_is_learnt_from_a_text(cellwright):
    rows = pets(300).drop(columns="labels").astype({"legs": float})
    rows.loc[::10, "legs"] = np.nan
    rows.to_csv("a.csv", index=False)
    status, _, said = cellwright("train regress a.csv --target legs --out run --epochs 8")
    assert (status, "30 without a target" in said) == (0, True)
    scores = json.loads(cellwright("evaluate run a.csv --json --plot a.svg")[1])
    assert (scores["examples"], scores["r2"] > 0.9, scores["mae"] < scores["baseline_mae"] / 3) == (
        270,
        True,
        True,
    )
    assert "predicted legs" in Path("a.svg").read_text()
    rows.drop(columns="legs").to_csv("b.csv", index=False)
    printed = cellwright("predict run b.csv --keep id")[1]
    assert printed == cellwright("predict run a.csv --keep id")[1]  # so the target is no input
    predicted = pd.read_csv(io.StringIO(printed))
    assert (list(predicted), predicted.id.tolist()) == (["id", "legs"], rows.id.tolist())
    np.testing.assert_allclose(predicted.legs, cw.load("run").predict(rows.text), 1e-5)
    assert cellwright("predict run a.csv --keep legs")[1].startswith("legs (given),legs\n")


def test_a_number_is_learnt_from_sequences_in_every_format():
    draw = np.random.default_rng(0)
    y = draw.uniform(1, 3, 80).round(3)
    x = (y[:, None] * np.sin(np.arange(20) + draw.uniform(0, 6, (80, 1)))).round(3)
    y[5] = np.nan
    np.savez("a.npz", x=x, y=y)
    np.savetxt("a.tsv", np.c_[y, x], delimiter="\t")
    np.savetxt("unlabelled.tsv", x, delimiter="\t")
    lines = (
        f"{','.join(map(str, values))}:{target}\n".replace("nan", "?")
        for values, target in zip(x, y, strict=True)
    )
    Path("a.ts").write_text("@problemName a\n@targetLabel true\n@data\n" + "".join(lines))
    model = regress.train("a.ts", "run", epochs=30, **QUICK)
    assert (scores := model.evaluate("a.ts"))["r2"] > 0.9
    for name in "a.npz", "a.tsv":
        assert prepared(name, task=regress).schema["target"]["mean"] == model.network.target.mean
        assert model.evaluate(name) == pytest.approx(scores | {"examples": 79})
    assert (
        [*model.predict_file("unlabelled.tsv")]
        == [*model.predict_file("a.tsv")]
        == [*model.predict_file("a.npz")]
    )
    with pytest.raises(InputError, match="line 1: has values but no target"):
        model.evaluate("unlabelled.tsv")
    with pytest.raises(InputError, match="train regress"):
        prepared("a.ts")


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("a b c,1\nd e f,1\n", "always 1"),
        ("a b c,\nd e f,\n", "no value"),
        ("a b c,1\nd e f,2\ng h i,x\n", "line 4"),
    ],
)
def test_a_target_that_cannot_be_learnt_is_refused(rows, message):
    Path("a.csv").write_text(f"text,stars\n{rows}")
    with pytest.raises(InputError, match=message):
        prepared("a.csv", task=regress, target="stars")


def test_every_text_column_is_read():
    """The label is right only if both columns are."""
    draw = random.Random(0)
    rows = [
        (a, b, f"{noise(draw, 2)} {a}", f"{b} {noise(draw, 2)}")
        for a in "ab"
        for b in "xy"
        for _ in range(30)
    ]
    Path("a.tsv").write_text("".join(f"{a}{b}\t{first}\t{second}\n" for a, b, first, second in rows))
    model = classify.train("a.tsv", "run", text=[2, 3], epochs=15, **QUICK)
    assert model.evaluate("a.tsv")["accuracy"] == 1
    assert model.predict({"2": "w1 w2 b", "3": "x w3 w4"}) == "bx"


def test_copies_stay_on_one_side():
    draw = random.Random(0)
    rows = [(noise(draw), draw.choice("ab")) for _ in range(100)]
    spellings = [(spell(text), label) for spell in (str, str.upper, " {}".format) for text, label in rows]
    pd.DataFrame(spellings, columns=["text", "label"]).to_csv("a.csv", index=False)
    work = prepared("a.csv").task
    assert (len(work.valid.indices), set(work.train.indices % 100) & set(work.valid.indices % 100)) == (
        30,
        set(),
    )

    Path("b.txt").write_text(f"a {rows[0][0].title()}\nb a new text\n")
    work, _, _, summary, *_ = prepared("a.csv", "b.txt")
    assert (
        len(work.train.indices),
        work.valid.indices.tolist(),
        "1 validation examples are copies" in summary,
    ) == (300, [1], True)
    assert len(prepared("a.csv", "a.csv").task.train.indices) == 270

    np.savez("a.npz", x=np.tile(np.random.default_rng(0).normal(size=(50, 6)), (2, 1)), y=np.arange(100) % 2)
    work = prepared("a.npz").task
    assert (len(work.valid.indices), set(work.train.indices % 50) & set(work.valid.indices % 50)) == (
        10,
        set(),
    )


def test_predictions_keep_in_step_with_their_rows(cellwright):
    run = FOLDER / "texts"
    Path("blank.csv").write_text("text\nThe soup was cold.\n\nWe found the bed lovely.\n")
    Path("ids.csv").write_text(
        'id,text,note\n007,The soup was cold.,"a,b"\n8,,=1+1\n9,We found the bed lovely.,\n'
    )
    plain = cellwright(f"predict {run} blank.csv")[1].splitlines()
    kept = cellwright(f"predict {run} ids.csv --keep note --keep ID")[1].splitlines()
    starts = ["note,ID,", '"a,b",007,', "'=1+1,8,", ",9,"]
    assert kept == [start + line for start, line in zip(starts, plain, strict=True)]
    Path("a.txt").write_text("The soup was cold.\n")
    assert "has no columns" in cellwright(f"predict {run} a.txt --keep id")[2]
    assert "has no column 'age'" in cellwright(f"predict {run} ids.csv --keep age")[2]


@pytest.mark.parametrize("new_classes", [1, 40])
def test_a_run_starts_from_one_with_fewer_words_and_classes(new_classes):
    """The earlier run is of format 1. With 40 more classes the tally is narrower than the outputs."""
    draw, old = random.Random(0), cw.load(FOLDER / "texts")
    rows = (f"c{n % new_classes} zebra{n} über {noise(draw, 9)}\ngood lovely {n}\n" for n in range(200))
    Path("a.txt").write_text("".join(rows), "utf-8")
    new = classify.train("a.txt", "run", start_from=FOLDER / "texts", **UNMOVED)
    assert (new.classes[:3], len(new.classes)) == (["bad", "good", "c0"], 2 + new_classes)
    assert "über" in new.schema.coding.words
    assert new.schema.coding.tally > old.schema.coding.tally
    texts = ["The soup was cold.", "oh, what a lovely view!"]
    np.testing.assert_allclose(new._outputs(texts)[0][:, :2], old._outputs(texts)[0], atol=1e-5)


def test_new_classes_are_learnt_from_an_earlier_run_which_then_resumes():
    Path("a.txt").write_text("".join(f"odd zebra {n}\ngood lovely {n}\nbad cold {n}\n" for n in range(40)))
    classify.train("a.txt", "run", start_from=FOLDER / "texts", max_steps=30, quiet=True)
    model = classify.train("a.txt", "run", resume=True, max_steps=80, quiet=True)
    assert model.predict(["zebra", "lovely", "cold"]) == ["odd", "good", "bad"]


def test_a_regressor_keeps_its_scaling_on_new_data():
    x = np.random.default_rng(0).normal(size=(30, 8, 2))
    np.savez("a.npz", x=x, y=x.sum((1, 2)))
    np.savez("b.npz", x=x + 1, y=x.sum((1, 2)) - 16)
    old = regress.train("a.npz", "old", max_steps=3, **QUICK)
    new = regress.train("b.npz", "new", start_from="old", **UNMOVED)
    assert new.predict(x) == pytest.approx(old.predict(x), abs=1e-5)
    pets(20).to_csv("a.csv")
    with pytest.raises(InputError, match="holds texts"):
        regress.train("a.csv", "other", start_from="old", target="legs")


def test_a_run_of_format_1_resumes_on_rows_that_are_now_read_as_steps():
    """Such a run stored no table, and took any header above a label and numbers."""
    Path("a.csv").write_text(
        "label,ax,ay\n" + "".join(f"{'ab'[n % 2]},{n % 7},{n % 11}\n" for n in range(30))
    )
    coding = {"means": [0], "deviations": [1], "changes": [1], "has_gaps": False, "stride": 1, "length": 2}
    stored = {"kind": "sequences", "classes": ["a", "b"], "label_levels": None, "columns": [None, None]}
    _, schema = classify.Classifier.migrated(1, {"exact_labels": False}, stored | {"coding": coding})
    settings, files = classify.Settings(), Files(Path("a.csv"), None, "utf-8")
    work = classify.Classifier.prepare(files, settings, set(), Earlier(settings, schema, True)).task
    assert (work.train.truth.tolist(), set(work.train.inputs.lengths)) == ([0, 1] * 15, {2})


def test_a_row_of_a_dataframe_is_one_example_and_the_training_file_is_named(cellwright):
    table = pets(60)[["id", "text", "legs"]]
    table.to_csv("pets.csv", index=False)
    table[:9].to_csv("few.csv", index=False)
    model = regress.train("pets.csv", "run", target="legs", **UNMOVED)
    assert model.predict(table.iloc[3][["id", "text"]]) == model.predict(table.text[3])
    assert "trained on this file" in cellwright("evaluate run pets.csv")[2]
    assert not cellwright("evaluate run few.csv")[2]


def test_na_among_numbered_labels_is_no_class():
    pets(60).assign(label=["0", "1", "NA"] * 20).to_csv("pets.csv", index=False)
    with pytest.raises(InputError, match="'NA' among numbers"):
        prepared("pets.csv")
