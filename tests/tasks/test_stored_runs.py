import json
import random
import re
import shutil

import numpy as np
import pytest
import torch
from stored_runs import EXPERIMENTS, FOLDER, KINDS, STEPS, TESTS, results

import cellwright as cw
from cellwright.data.batching import hold_out
from cellwright.data.corpus import Corpus
from cellwright.errors import InputError, RunError
from cellwright.tasks import model_class
from cellwright.tasks.model import Earlier, Files
from cellwright.training.learner import Learner
from cellwright.training.run import BEST, Run

each_kind = pytest.mark.parametrize("kind", KINDS)


@each_kind
def test_a_stored_run_gives_its_stored_results_and_resumes(kind, tmp_path):
    task, file, _ = KINDS[kind]
    now, then = results(cw.load(FOLDER / kind), file), json.loads((FOLDER / f"{kind}.json").read_text())
    assert {name: now["scores"][name] for name in then["scores"]} == pytest.approx(then["scores"], rel=1e-3)
    ours, stored = (re.split(r"(\d+\.\d+(?:e-\d+)?)", "\n".join(each["predictions"])) for each in (now, then))
    assert ours[::2] == stored[::2]
    assert [*map(float, ours[1::2])] == pytest.approx([*map(float, stored[1::2])], rel=1e-3)
    run = shutil.copytree(FOLDER / kind, tmp_path / "run")
    model_class(task).train(file, run, resume=True, max_steps=STEPS + 2, patience=99, quiet=True)
    assert json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])["step"] == STEPS + 2
    assert results(cw.load(run), file)["scores"].keys() == now["scores"].keys()
    assert Run(run).read_record()["format_version"] == Run(FOLDER / kind).read_record()["format_version"]


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_a_stored_experiment_gives_its_results_without_training_again(name, tmp_path, monkeypatch):
    monkeypatch.chdir(TESTS)
    monkeypatch.delattr(Learner, "step")
    folder = shutil.copytree(FOLDER / name, tmp_path / name)
    (folder / "results.json").unlink()
    EXPERIMENTS[name](folder, quiet=True)
    now, then = (
        json.loads((each / "results.json").read_text(), parse_float=parse)
        for each, parse in [(folder, float), (FOLDER / name, lambda text: pytest.approx(float(text)))]
    )
    assert now == then


@pytest.mark.parametrize("scheme", ["none", "zaremba", "naive"])
def test_each_run_of_the_stored_dropout_experiment_opens_and_resumes(scheme, tmp_path):
    folder = FOLDER / f"dropout/lstm-{scheme}"
    weights = cw.load(folder).network.state_dict()
    torch.testing.assert_close(weights, Run(folder).read_checkpoint(BEST)[0]["weights"], rtol=0, atol=0)
    run = shutil.copytree(folder, tmp_path / folder.name)
    model_class("lm").train(FOLDER / "text.txt", run, resume=True, epochs=2, quiet=True)
    assert cw.load(run).perplexity(FOLDER / "text.txt") < cw.load(folder).perplexity(FOLDER / "text.txt")


@pytest.mark.parametrize(("task", "rest"), [("lm", ""), ("tag", " O\n")])
def test_a_run_of_format_1_resumes_on_the_split_that_it_began_with(task, rest, tmp_path):
    """Its validation part may hold copies of training's lines, which a new run would keep apart."""
    lines = [f"the{rest} {n}{rest.replace('O', 'X')} of{rest} it{rest}\n" for n in range(30)]
    (file := tmp_path / "copies.txt").write_text("".join(lines * 2))
    model, files = model_class(task), Files(file, None, "utf-8")
    settings, schema = model._stored(Run(FOLDER / task), *model._read_run(Run(FOLDER / task)), None)

    def held_out(earlier):
        prepared = model.prepare(files, settings, set(), earlier).task
        return prepared._valid.tolist() if task == "tag" else prepared.valid.streams.tokens[:].tolist()

    tail = Corpus.read(file, "word").ids[-30:]
    expected = hold_out(np.zeros(60), settings.seed)[1] if task == "tag" else tail
    assert held_out(Earlier(settings, schema, True)) == expected.tolist() != held_out(None)


def test_a_renamed_naive_run_asks_for_its_cell_and_a_wrong_cell_is_not_called_damage(tmp_path):
    run, text = shutil.copytree(FOLDER / "dropout/lstm-naive", tmp_path / "run"), FOLDER / "text.txt"
    with pytest.raises(RunError, match="which cell"):
        cw.load(run)
    assert cw.load(run, "lstm").perplexity(text) == cw.load(FOLDER / "dropout/lstm-naive").perplexity(text)
    with pytest.raises(RunError, match="does not fit the model"):
        cw.load(run, "gru")
    with pytest.raises(InputError, match=r"--cell .*TypeError"):
        cw.load(run, lambda: None)


@pytest.mark.parametrize(
    ("name", "lost"),
    [
        ("adding", "gru-T4-lr0.01/last.safetensors gru-T4-lr0.01/result.json"),
        ("adding", "gru-T4-lr0.01/experiment.json"),
        ("adding", "experiment.json"),
        ("dropout", "lstm-none/last.safetensors"),
        ("dropout", "lstm-none/run.json"),
        ("variants", "journal.log"),
    ],
)
def test_an_experiment_that_lost_a_file_keeps_the_others(name, lost, tmp_path, monkeypatch):
    def contents():
        return {p: p.read_bytes() for p in folder.rglob("*") if p.is_file() and p.name != ".lock"}

    monkeypatch.chdir(TESTS)
    folder = shutil.copytree(FOLDER / name, tmp_path / name)
    for file in lost.split():
        (folder / file).unlink()
    before = contents()
    with pytest.raises(RunError):
        EXPERIMENTS[name](folder, quiet=True)
    assert contents() == before


@each_kind
def test_a_missing_cut_or_corrupted_file_is_named(kind, tmp_path):
    run = shutil.copytree(FOLDER / kind, tmp_path / "run")
    for path in [*run.glob("*.json"), run / "best.safetensors"]:
        whole = path.read_bytes()
        for damaged in (
            b"",
            whole[: len(whole) // 2],
            whole[:-3] + bytes([whole[-3] ^ 128]) + whole[-2:],
            b"[1]",
        ):
            path.write_bytes(damaged)
            with pytest.raises(RunError, match=re.escape(path.name)):
                cw.load(run)
        path.write_bytes(whole)


@each_kind
def test_an_edited_run_works_or_gets_a_message(kind, tmp_path):
    run, draw, refused = shutil.copytree(FOLDER / kind, tmp_path / "run"), random.Random(0), 0
    for path in sorted(run.glob("*.json")) * 15:
        whole = path.read_text()
        place = stored = json.loads(whole)
        while True:
            key = draw.choice([*place] if isinstance(place, dict) else range(len(place)))
            if not isinstance(place[key], dict | list) or not place[key] or draw.random() < 0.2:
                break
            place = place[key]
        place[key] = draw.choice([None, -1, "x", [], {}])
        path.write_text(json.dumps(stored))
        try:
            results(cw.load(run), KINDS[kind][1])
        except (RunError, InputError):
            refused += 1
        path.write_text(whole)
    assert refused >= 5
