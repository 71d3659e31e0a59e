"""`train --from RUN`, for taggers, language models, and what all tasks share."""

import json
import shutil

import pytest
import torch
from stored_runs import FOLDER, KINDS, TESTS

import cellwright as cw
from cellwright.errors import InputError, RunError
from cellwright.tasks import lm, model_class, tag
from cellwright.training.loop import Loop

NAMES, TEXT = KINDS["tag"][1], FOLDER / "text.txt"
UNMOVED = {"max_steps": 1, "learning_rate": 1e-12, "quiet": True}


@pytest.fixture(autouse=True)
def quick(monkeypatch, tmp_path):
    monkeypatch.setattr(Loop, "draw_curve", lambda _: None)
    monkeypatch.chdir(tmp_path)
    with cw.backend("reference"):  # which has no kernels to compile
        yield


@pytest.fixture
def zebras(tmp_path):
    (tmp_path / "zebras.txt").write_text("".join(f"the zebra {n} counts the yaks\n" for n in range(30)))
    return tmp_path / "zebras.txt"


@pytest.fixture
def firms(tmp_path):
    rows = (f"Ada B-PER\njoins O\nZ\xfcrix{n % 15} B-ORG\nAG I-ORG\n\n" for n in range(30))
    (tmp_path / "firms.txt").write_text("".join(rows), "utf-8")
    return tmp_path / "firms.txt"


def assert_same_weights(one, other):
    torch.testing.assert_close(one.network.state_dict(), other.network.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_every_stored_run_can_be_started_from(kind):
    task, file, _ = KINDS[kind]
    before = cw.load(FOLDER / kind).evaluate(file)
    after = model_class(task).train(file, "run", start_from=FOLDER / kind, **UNMOVED).evaluate(file)
    score = next(name for name in ("accuracy", "loss", "mae", "rmse") if name in before)
    assert after[score] == pytest.approx(before[score], rel=0.05)
    assert cw.load("run").evaluate(file)[score] == pytest.approx(after[score])


def test_a_tagger_keeps_what_it_knew_and_learns_new_words_and_tags(firms):
    old = cw.load(FOLDER / "tag")
    new = tag.train(firms, "run", start_from=FOLDER / "tag", **UNMOVED)
    assert new.tags == sorted([*old.tags, "B-ORG", "I-ORG"]) and new.settings.hidden_size == 4
    assert "joins" in new.lexicon and "\xfc" in new.lexicon.alphabet.characters
    words, known = (
        ["Ada", "joins", "Z\xfcrix1", "in", "Oslo"],
        [new.tagset.states.index(s) for s in old.tagset.states],
    )
    with torch.no_grad():
        now, then = (
            next(
                each.network.read(
                    each.preprocessing.read(words), torch.arange(5).numpy(), torch.tensor([5]).numpy()
                )
            ).scores
            for each in (new, old)
        )
    torch.testing.assert_close(now[..., known], then)
    torch.testing.assert_close(
        new.network.crf.transitions[[*known, -1]][:, [*known, -1]], old.network.crf.transitions
    )
    learned = tag.train(firms, "learned", start_from=FOLDER / "tag", epochs=6, dropout=0.0, quiet=True)
    assert learned.evaluate(firms)["type"]["ORG"]["f1"] == 1


def test_tags_of_another_kind_replace_a_taggers_own(tmp_path):
    (tmp_path / "pos.txt").write_text("Ada NOUN\nleft VERB\n. PUNCT\n\nOslo NOUN\nwon VERB\n")
    assert tag.train("pos.txt", "run", start_from=FOLDER / "tag", **UNMOVED).tags == ["NOUN", "PUNCT", "VERB"]


def test_pretrained_vectors_are_inherited_without_their_file(firms, tmp_path):
    (tmp_path / "vectors.txt").write_text("oslo 1 1\njoins 2 2\nBergen 3 3\n")
    tag.train(NAMES, "first", vectors="vectors.txt", hidden_size=4, layers=1, filters=2, **UNMOVED)
    (tmp_path / "vectors.txt").unlink()
    new = tag.train(firms, "run", start_from="first", **UNMOVED)
    numbers = torch.from_numpy(new.preprocessing.read(["Oslo", "joins", "Bergen"]).numbers)
    assert new.network.embedding(numbers)[:, 0].tolist() == pytest.approx([1, 2, 3])
    assert new.lexicon.fixed == ["Bergen"]


@pytest.mark.parametrize(
    "options",
    [{}, {"tied": False, "unit": "char"}, {"spelling": True, "filters": 1}, {"softmax": "two-level"}],
)
def test_a_language_model_keeps_the_odds_between_the_tokens_that_it_knew(options, zebras):
    old = lm.train(
        TEXT, "first", hidden_size=4, layers=1, calibrate=False, max_steps=2, quiet=True, **options
    )
    new = lm.train(zebras, "run", start_from="first", min_count=1, **UNMOVED)
    known = len(old.vocabulary)
    assert new.vocabulary.tokens[:known] == old.vocabulary.tokens and len(new.vocabulary) > known + 10
    now, then = (
        each.network.logits(each.network.recurrent(each.embed(each.tokenize("the zebra")))[0]).log_softmax(-1)
        for each in (new, old)
    )
    if "softmax" in options:  # within a cluster
        step = old.network.two_level.count
        torch.testing.assert_close(now[:, 1:known:step].diff(), then[:, 1::step].diff())
    else:
        torch.testing.assert_close(now[:, 1:known], then[:, 1:])
    assert cw.load("run").predict("the yaks") == new.predict("the yaks")


def test_repeating_the_command_with_resume_gives_the_unbroken_run(firms, tmp_path):
    options = {
        "start_from": shutil.copytree(FOLDER / "tag", "first"),
        "epochs": 1,
        "resume": True,
        "quiet": True,
    }
    whole = tag.train(firms, "whole", **options)
    for run in "paused", "killed":
        tag.train(firms, run, max_steps=2, **options)
    for name in "last.safetensors", "best.safetensors", "metrics.jsonl":  # as before the first checkpoint
        (tmp_path / "killed" / name).unlink()
    with pytest.raises(RunError, match="repeat its command, with --from"):
        tag.train(firms, "killed", resume=True)
    assert_same_weights(tag.train(firms, "killed", **options), whole)
    shutil.rmtree("first")
    tag.train(firms, "paused", **options)
    ours, theirs = (
        json.loads((tmp_path / run / "metrics.jsonl").read_text().splitlines()[-1])
        for run in ("paused", "whole")
    )
    assert ours["valid_loss"] == theirs["valid_loss"]
    assert json.loads((tmp_path / "paused/run.json").read_text())["from"] == "first"


def test_the_recipe_is_inherited_but_not_what_suited_the_earlier_data(zebras):
    settings = lm.train(
        zebras, "run", start_from=FOLDER / "lm", dropout=0.1, max_steps=1, quiet=True
    ).settings
    assert (settings.learning_rate, settings.unroll, settings.dropout, settings.batch_size) == (
        0.03,
        5,
        0.1,
        4,
    )


def test_a_users_cell_is_named_again(zebras):
    cell = f"{TESTS}/samples/minimal.py:Minimal"
    old = lm.train(TEXT, "first", cell=cell, hidden_size=4, **UNMOVED)
    with pytest.raises(RunError, match="name the cell again"):
        lm.train(zebras, "run", start_from="first")
    new = lm.train(zebras, "run", start_from="first", cell=cell, **UNMOVED)
    torch.testing.assert_close(new.network.recurrent.state_dict(), old.network.recurrent.state_dict())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--hidden-size 9", "--hidden-size 9: the network comes from first, which has --hidden-size 4"),
        ("--unit char", "which has --unit word"),
        ("--preset zaremba-small", "which has --layers 1"),
        ("--cell gru", "was trained with the cell lstm, not gru"),
        ("--vectors glove.txt", "first gives the embedding"),
        ("--decay 0.5", "1 or more"),
        ("--from nowhere", "nowhere: has no run.json"),
        (f"--from {FOLDER}/tag", "holds a run of `train tag`; give --from one of `train lm`"),
        ("--out first --overwrite", "would replace the run that --from reads"),
        ("--out first/../first --resume", "would replace the run that --from reads"),
        (f"--out first --from {FOLDER}/lm --resume", "did not begin from another run"),
    ],
)
def test_a_conflict_gets_a_message_and_changes_nothing(options, message, cellwright, tmp_path):
    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    shutil.copytree(FOLDER / "lm", "first")
    before = contents()
    status, _, errors = cellwright(f"train lm --from first --out run {options}", TEXT)
    assert status == 1 and message in errors and contents() == before


def test_an_option_that_changes_a_shape_is_named_even_if_its_task_does_not_list_it(monkeypatch):
    monkeypatch.setattr(lm.LanguageModel, "architecture", ())
    with pytest.raises(InputError, match="do not fit this model; check --hidden-size"):
        lm.train(TEXT, "run", start_from=FOLDER / "lm", hidden_size=5)


def test_resuming_in_another_encoding_is_refused(firms):
    tag.train(firms, "run", start_from=FOLDER / "tag", **UNMOVED)
    with pytest.raises(RunError, match="began with --encoding utf-8, not cp1252"):
        tag.train(firms, "run", resume=True, encoding="cp1252")
