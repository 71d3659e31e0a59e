import json
import math
import multiprocessing
import os
import random
import re
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import optuna
import pytest
import torch
from scipy import stats

from cellwright.data.chorales import read_chorales
from cellwright.errors import InputError, RunError
from cellwright.experiments import variants
from cellwright.experiments.chorales import Chorales
from cellwright.experiments.settings.variants import ChoraleSettings, Search
from cellwright.experiments.variants import comparison, ledger, report
from cellwright.experiments.variants.ledger import Ledger, Slot
from cellwright.experiments.variants.space import Space

SMALL = "--min-width 8 --max-width 8 --epochs 2 --cell lstm-vanilla --cell lstm-nfg"
DONE = {"diverged": False, "objective": 1.0}

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def scales(tmp_path_factory):
    """Rising scales of unequal length over a held note."""
    draw = random.Random(0).randrange
    splits = {
        split: [[[40, 60 + step] for step in range(draw(4), draw(6, 12))] for _ in range(count)]
        for split, count in (("train", 24), ("valid", 5), ("test", 5))
    }
    file = tmp_path_factory.mktemp("music") / "scales.json"
    file.write_text(json.dumps(splits))
    return file


@pytest.fixture
def undrawn(monkeypatch):
    monkeypatch.setattr(report, "pictures", lambda results: {})


@pytest.fixture
def impatient(monkeypatch):
    for name, seconds in ("BEAT_SECONDS", 0.02), ("SILENCE_SECONDS", 0.5), ("POLL_SECONDS", 0.02):
        monkeypatch.setattr(ledger, name, seconds)


def work(storage, slots, attempt):
    return Ledger(storage, "study", Space(Search(), 0)).work(slots, attempt, lambda: None)


def without_times(results):
    return [{key: value for key, value in t.items() if key != "cpu_seconds"} for t in results["trials"]]


def test_the_loss_is_the_likelihood_of_each_frame_but_the_first(scales):
    torch.manual_seed(0)
    model = Chorales(ChoraleSettings(hidden_size=8, init_deviation=0.5), [0.0] * 88)
    stock, output = torch.nn.LSTM(88, 8).double(), model.network.eval().output
    stock.load_state_dict(model.network.recurrent.state_dict())
    losses = []
    for piece in json.loads(scales.read_text())["test"]:
        roll = torch.tensor([[note in frame for note in range(21, 109)] for frame in piece]).double()
        for t in range(1, len(roll)):
            logits = stock(roll[:t])[0][-1] @ output.weight.double().T + output.bias
            losses.append(-torch.distributions.Bernoulli(logits=logits).log_prob(roll[t]).sum().item())
    assert model.evaluate(scales)["loss"] == pytest.approx(np.mean(losses), rel=1e-5)


def test_the_published_chorales_are_read_whole(data_dir):
    splits = read_chorales(data_dir / "jsb-chorales" / "jsb-chorales-quarter.json")
    assert [(len(s), len(s.steps)) for s in splits.values()] == [(229, 13_807), (76, 4602), (77, 4725)]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"\x80\x03}q\x00", "not utf-8"),
        (b'{"train": [', "not JSON"),
        (b"[" * 100_000, "not JSON"),
        (b"[1]", "no train piece"),
        (b'{"train": [[[60], []]], "valid": [[[60]]]}', "no valid piece"),
        (b'{"train": [[[60], [20]]]}', "train piece 1, frame 2"),
        (b'{"train": [[[60], [60.5]]]}', "train piece 1, frame 2"),
        (b'{"train": [[60, 62]]}', "train piece 1, frame 1"),
        (b'{"train": [3]}', "train piece 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_faulty_file_is_met_with_what_is_needed_and_where_it_is(cellwright, tmp_path, content, cause):
    if content:
        (tmp_path / "jsb.json").write_bytes(content)
    status, _, error = cellwright("experiment variants jsb jsb.json")
    assert status == 1 and error.count("\n") == 1
    assert "jsb.json" in error and cause in error and "https://github.com/czhuang" in error
    assert not (tmp_path / "runs").exists()


def made_up(scores, metric="loss"):
    """Validation prefers the earlier trials, whatever their scores. None is a diverged trial."""
    return [
        {"diverged": score is None, "objective": i, "valid_loss": 0, "score": score, "metric": metric}
        for i, score in enumerate(scores)
    ]


def test_the_best_on_validation_are_compared_by_welchs_test():
    draw = np.random.default_rng(0).normal
    scores = {"a": draw(8, 0.1, 20), "b": draw(9, 0.3, 20), "c": draw(8, 0.2, 20), "d": draw(7, 0.1, 20)}
    base, *others = comparison.compare({cell: made_up([None, *s]) for cell, s in scores.items()}, top=0.25)
    assert base["diverged"] == 1 and base["best"]["score"] == scores["a"][0]
    for other in others:
        ours, theirs, test = scores[other["cell"]][:5], scores["a"][:5], other["welch"]
        errors = ours.var(ddof=1) / 5, theirs.var(ddof=1) / 5
        t = (ours.mean() - theirs.mean()) / math.sqrt(sum(errors))
        freedom = sum(errors) ** 2 / sum(error**2 / 4 for error in errors)
        assert (test["t"], test["p"]) == pytest.approx((t, 2 * stats.t.sf(abs(t), freedom)))
        expected = stats.ttest_ind(ours, theirs, equal_var=False).pvalue
        assert test["corrected_p"] == pytest.approx(min(1, 3 * expected))
        assert other["wins"] == (scores[other["cell"]] < scores["a"]).sum()
    assert [other["welch"]["verdict"] for other in others] == ["worse", "not significant", "better"]


def test_a_higher_accuracy_is_better_and_equal_scores_are_not_tested():
    scores = {"a": [0.5] * 3, "b": [0.9, 0.91, 0.92], "c": [0.6] * 3, "d": [None, None, 0.1]}
    _, b, c, d = comparison.compare({cell: made_up(s, "accuracy") for cell, s in scores.items()}, top=1)
    assert (b["welch"]["verdict"], b["wins"]) == ("better", 3)
    assert c["welch"] is None and d["welch"] is None and d["wins"] == 0


def test_importance_is_the_share_of_variance_on_the_scale_of_the_search():
    space = Space(Search(min_rate=1e-6, max_rate=1e-2, max_momentum=0), 0)
    points = [space.point(index) for index in range(40)]
    assert points[3] == Space(Search(min_rate=1e-6, max_rate=1e-2, max_momentum=0), 0).point(3) != points[4]
    # Two steps in the middle of their ranges, with variances of 1 and 1/4.
    scores = [2.0 * (p["learning_rate"] > 1e-4) + (p["input_noise"] > 0.15) for p in points]
    expected = {"width": 0, "learning_rate": 0.8, "momentum": 0, "input_noise": 0.2}
    assert space.importance(points, scores) == pytest.approx(expected, abs=0.07)


def test_what_makes_trials_diverge_is_important():
    space = Space(Search(min_rate=1e-6, max_rate=1e-2), 0)
    points = [space.point(index) for index in range(40)]
    scores = [None if p["learning_rate"] > 1e-4 else float(p["width"] > 150) for p in points]
    assert space.importance(points, scores)["learning_rate"] > 0.5  # among the survivors, it explains nothing


def test_two_workers_share_a_study_and_find_what_one_would(cellwright, scales, undrawn):
    command = f"experiment variants jsb {scales} {SMALL} --json --trials 3"
    alone = json.loads(cellwright(f"{command} --out alone")[1])
    # Each worker holds its first trial until the other has one too.
    program = (
        "import os, pathlib, sys, time; from cellwright.cli import main\n"
        "from cellwright.experiments.variants import report; report.pictures = lambda results: {}\n"
        "from cellwright.experiments.variants.problem import Problem\n"
        "def attempt(*arguments, real=Problem.attempt):\n"
        "    pathlib.Path(f'{os.getpid()}.ready').touch()\n"
        "    while len(list(pathlib.Path().glob('*.ready'))) < 2: time.sleep(0.05)\n"
        "    return real(*arguments)\n"
        "Problem.attempt = attempt; main(sys.argv[1:])"
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    workers = [subprocess.Popen([sys.executable, "-c", program, *command.split()], **pipes) for _ in "ab"]
    try:
        outputs = [worker.communicate(timeout=300) for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    ran = [re.findall(r"^trial \S+  \S+", error, re.MULTILINE) for _, error in outputs]
    assert all(ran) and len(ran[0] + ran[1]) == len({*ran[0], *ran[1]}) == 6
    for printed, _ in outputs:
        assert without_times(json.loads(printed)) == without_times(alone)


def test_racing_workers_run_each_trial_once(tmp_path, impatient, monkeypatch):
    monkeypatch.setattr(ledger, "SILENCE_SECONDS", 60)
    slots, ran = [Slot("a", index) for index in range(12)], []
    storages = [ledger.open_journal(tmp_path / "journal") for _ in range(4)]
    threads = [
        threading.Thread(target=work, args=(storage, slots, lambda slot: ran.append(slot) or DONE))
        for storage in storages
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(ran) == slots


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_trial_is_left_to_a_living_worker_and_taken_from_a_killed_one(tmp_path, impatient):
    slots, forking = [Slot("a", 0)], multiprocessing.get_context("fork")
    began, dying = forking.Event(), forking.Event()

    def linger_and_die(slot):
        began.set()
        time.sleep(3 * ledger.SILENCE_SECONDS)
        dying.set()
        os.kill(os.getpid(), signal.SIGKILL)

    def worker(attempt):
        return work(ledger.open_journal(tmp_path / "journal"), slots, attempt)

    doomed = forking.Process(target=worker, args=(linger_and_die,))
    doomed.start()
    assert began.wait(60)
    assert worker(lambda slot: DONE | {"waited": dying.is_set()}) == [DONE | {"waited": True}]
    doomed.join()


def test_a_damaged_journal_is_named(tmp_path):
    (tmp_path / "journal").write_text("{\n{\n")
    with pytest.raises(RunError, match="journal: is damaged"):
        ledger.open_journal(tmp_path / "journal")


def test_an_interrupted_trial_is_free_at_once():
    def interrupt(slot):
        raise KeyboardInterrupt

    storage = optuna.storages.InMemoryStorage()
    with pytest.raises(KeyboardInterrupt):
        work(storage, [Slot("a", 0)], interrupt)
    assert [trial.state.name for trial in storage.get_all_trials(0)] == ["FAIL"]
    assert work(storage, [Slot("a", 0)], lambda slot: DONE) == [DONE]


def test_a_study_resumes_grows_and_refuses_other_settings(cellwright, scales, tmp_path, undrawn):
    command = f"experiment variants jsb {scales} {SMALL} --storage sqlite:///shared.db"
    assert cellwright(f"{command} --trials 2")[2].count("\ntrial ") == 4
    status, table, progress = cellwright(f"{command} --trials 3 --out elsewhere")
    assert status == 0 and progress.count("\ntrial ") == progress.count("\ntrial 3/3") == 2
    assert "test loss" in table and "baseline" in table
    assert not any("shared.db" in file.read_text() for file in (tmp_path / "elsewhere").iterdir())
    status, _, error = cellwright(f"{command} --max-noise 0.5")
    assert status == 1 and "began with --max-noise 0.3" in error


@pytest.mark.parametrize("url", ["nosuch://me:hunter2@/db", "sqlite://me:hunter2@/db", "me:hunter2"])
def test_a_password_is_neither_printed_nor_stored(cellwright, scales, tmp_path, url):
    status, printed, error = cellwright(f"experiment variants jsb {scales} {SMALL} --storage {url}")
    stored = "".join(file.read_text() for file in tmp_path.rglob("*") if file.is_file())
    assert status == 1 and "--storage" in error and "hunter2" not in printed + error + stored


def test_diverged_trials_are_recorded_and_the_study_goes_on(cellwright, scales, tmp_path, monkeypatch):
    monkeypatch.setattr("cellwright.experiments.variants.space._FEWEST_FOR_IMPORTANCE", 3)
    command = f"experiment variants jsb {scales} {SMALL} --max-rate 1e9 --min-rate 1e-9 --trials 12"
    assert cellwright(command)[0] == 0
    results = json.loads((tmp_path / "runs/variants/results.json").read_text())
    for trial in results["trials"]:
        assert trial["diverged"] or trial["learning_rate"] < 1e3
        assert not trial["diverged"] or trial["learning_rate"] > 0.1
    assert 0 < results["cells"][0]["diverged"] < 12
    assert results["best"]["valid"] == min(t["valid"] for t in results["trials"] if not t["diverged"])
    for name in "variants", "importance":
        assert (tmp_path / f"runs/variants/{name}.png").read_bytes().startswith(b"\x89PNG")
    monkeypatch.setattr("cellwright.plots.render", lambda picture: b"")
    assert cellwright(command, "--trials", 2)[0] == 0
    assert not (tmp_path / "runs/variants/importance.png").exists()


def test_the_papers_setting_yields_to_options(scales, tmp_path, undrawn):
    options = {"trials": 2, "epochs": 1, "min_width": 8, "max_width": 8}
    results = variants.run(scales, tmp_path, cells="lstm-vanilla", paper=True, quiet=True, **options)
    expected = options | {"batch_size": 1, "patience": 15, "min_rate": 1e-6, "max_rate": 1e-2, "top": 0.1}
    assert expected.items() <= results["settings"].items()
    assert all(1e-6 <= trial["learning_rate"] <= 1e-2 for trial in results["trials"])


def test_a_users_task_and_cell(animals, tmp_path, undrawn):
    options = {"trials": 2, "epochs": 1, "min_width": 8, "max_width": 8, "unroll": 12, "batch_size": 16}
    cells = ["lstm-vanilla", torch.nn.GRUCell]
    results = variants.run(animals, tmp_path, task="lm", test=animals, cells=cells, quiet=True, **options)
    assert [cell["cell"].rpartition(".")[2] for cell in results["cells"]] == ["lstm-vanilla", "GRUCell"]
    assert report.score_name(results) == "test perplexity"
    assert results["best"]["score"] == pytest.approx(results["best"]["valid"], rel=0.1)
    assert results["best"]["score"] < 10  # of 11 tokens


def test_a_task_takes_its_own_options_and_needs_no_test_file(cellwright, tmp_path, undrawn):
    noise = np.random.default_rng(0).normal(0, 0.15, 200)  # or the baseline is exact, and no trial comes near
    rows = (f"{step},{math.sin(step / 3) + noise[step]:.3f}\n" for step in range(200))
    (tmp_path / "wave.csv").write_text("step,level\n" + "".join(rows))
    command = "experiment variants forecast wave.csv --target level --window 8 --horizon 2 --json"
    results = json.loads(cellwright(f"{command} --trials 2 --epochs 1 --max-width 20 --cell rnn")[1])
    assert report.score_name(results) == "validation mae" and results["settings"]["target"] == ["level"]
    assert results["best"]["score"] == results["best"]["valid"] < 0.3


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"min_width": 300}, "--min-width"),
        ({"learning_rate": 0.1}, "--learning-rate"),
        ({"task": "music"}, "--task"),
        ({"test": "more.json"}, "--test"),
        ({"cells": []}, "--cell"),
    ],
)
def test_faulty_options_are_named(scales, tmp_path, options, named):
    with pytest.raises(InputError, match=named):
        variants.run(scales, tmp_path, **options)


def test_without_optuna_the_message_says_how_to_install_it(cellwright, scales, monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    monkeypatch.delitem(sys.modules, variants.__name__)
    status, _, error = cellwright(f"experiment variants jsb {scales}")
    assert status == 1 and 'pip install "cellwright[study]"' in error
