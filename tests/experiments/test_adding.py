import functools
import json
import subprocess
import sys

import pytest
import torch
from torch import nn

from cellwright.errors import InputError, RunError
from cellwright.experiments import adding
from cellwright.experiments.entrants import identity, resolved
from cellwright.experiments.settings.trials import AddingSettings

TINY = {"hidden_size": 8, "lengths": [4], "quiet": True}
OWN_CELL = """
import torch
class Own(torch.nn.RNNCell):
    pass
"""


class Forgetful(nn.Linear):
    def forward(self, x, h):
        return torch.tanh(super().forward(x))


class Exploding(nn.Linear):
    def forward(self, x, h):
        return super().forward(x) + 1e30 * h


@pytest.mark.parametrize("length", [2, 7, 50])
def test_examples_mark_one_value_in_each_half(length):
    x, sums = adding.examples(length, 4000)
    values, marks = x.unbind(-1)
    for half in marks[: length // 2], marks[length // 2 :]:
        assert (half.sum(0) == 1).all() and half.any(1).all()
    assert torch.allclose((values * marks).sum(0), sums)
    assert (sums - 1).square().mean() == pytest.approx(1 / 6, abs=0.01)


def test_the_command_solves_reports_and_resumes(cellwright, tmp_path):
    command = "experiment adding --cell indrnn -T 20 --hidden-size 16 --lr 0.02 --lr 0.001 --out out"
    status, table, _ = cellwright(command)
    assert status == 0 and table.splitlines()[1].split()[:3] == ["20", "indrnn", "solved"]
    results = json.loads((tmp_path / "out/results.json").read_text())
    (row,) = results["summary"]
    assert row["rates_tried"] == 1 and row["steps"] < row["budget"]
    assert (tmp_path / "out/adding.png").read_bytes().startswith(b"\x89PNG")

    network, (x, sums) = adding.load(tmp_path / "out" / row["trial"]), adding.examples(20, 5000, seed=99)
    error = (network(x)[:, 0] - sums).square().mean().item()
    assert error < 0.01 and row["test_mse"] == pytest.approx(error, rel=0.25)

    _, printed, progress = cellwright(command, "--json")
    assert json.loads(printed) == results and "step" not in progress
    status, _, message = cellwright(command, "--hidden-size", 9)
    assert status == 1 and "--hidden-size 16, not 9" in message


def test_failures_are_recorded_and_the_study_goes_on(tmp_path):
    options = TINY | {"lengths": [6, 4], "steps": 200, "learning_rates": [1e-2, 1e-3]}
    trials = adding.run(tmp_path, cells=[Exploding, Forgetful], **options)["trials"]
    found = [(t["cell"], t["length"], t["status"], t["steps_taken"]) for t in trials]
    assert found[:2] == [("test_adding.Exploding", 4, "diverged", 1)] * 2
    # Half of the time the last step is marked, so at the better rate a cell without memory learns something.
    assert found[2:] == [
        ("test_adding.Forgetful", 4, "hopeless", 100),
        ("test_adding.Forgetful", 4, "unsolved", 200),
    ]


def test_an_interrupted_trial_ends_as_an_unbroken_one(tmp_path, monkeypatch):
    options = TINY | {"cells": "rnn", "steps": 200, "learning_rates": [1e-2], "give_up": False}
    whole = adding.run(tmp_path / "whole", **options)["trials"][0]

    def interrupt(self, history):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(adding.Adding, "verdict", interrupt)
        adding.run(tmp_path / "broken", **options)
    (checkpoint,) = tmp_path.glob("broken/*/metrics.jsonl")
    first_row = json.loads(checkpoint.read_text())
    resumed = adding.run(tmp_path / "broken", **options)["trials"][0]
    assert resumed["history"][0] == first_row and resumed["test"] == whole["test"]


def test_an_edited_cell_is_not_given_the_old_results(cellwright, tmp_path):
    command, file = "experiment adding --cell own.py:Own -T 4 --hidden-size 8 --steps 2 --lr 0.01", "own.py"
    (tmp_path / file).write_text(OWN_CELL)
    assert cellwright(command)[0] == 0
    trial = tmp_path / "runs/adding/own.Own-T4-lr0.01"
    with pytest.raises(RunError, match="your own cell"):
        adding.load(trial)
    assert adding.load(trial, "own.py:Own")(adding.examples(4, 3)[0]).shape == (3, 1)
    (tmp_path / file).write_text(OWN_CELL.replace("RNNCell", "GRUCell") + "\n")
    status, _, message = cellwright(command)
    assert status == 1 and "began with --cell own.Own" in message


def test_a_cell_is_known_by_the_modules_beside_it_that_it_imports(tmp_path):
    (tmp_path / "own.py").write_text(f"from gains_of_own import GAIN{OWN_CELL}")

    def known_as(gain):
        (tmp_path / "gains_of_own.py").write_text(f"GAIN = {gain}")
        return identity(resolved(f"{tmp_path / 'own.py'}:Own")[0])

    assert known_as(1) == known_as(1) != known_as(2)


@pytest.mark.slow
@pytest.mark.subprocess
def test_a_scripts_cell_is_known_by_what_it_uses(tmp_path):
    script = """
from cellwright.experiments.entrants import identity, resolved
GAIN, STEPS = {}, {}
def scale(x):
    return GAIN * x
class Own:
    def forward(self, x, h):
        return scale(x)
print(identity(resolved(Own)[0]))
"""

    def known_as(gain, steps):
        (tmp_path / "script.py").write_text(script.format(gain, steps))
        return subprocess.check_output([sys.executable, tmp_path / "script.py"])

    assert known_as(1, 10) == known_as(1, 20) != known_as(2, 10)


def test_a_cell_is_known_by_its_whole_file_as_it_was_loaded(tmp_path):
    old, new = (tmp_path / folder / "own.py" for folder in ("old", "new"))
    for file, gain in (old, 1), (new, 2):
        file.parent.mkdir()
        file.write_text(f"GAIN = {gain}{OWN_CELL}")
    with pytest.raises(InputError, match="two different cells"):
        resolved([f"{old}:Own", f"{new}:Own"])
    (cell,) = resolved([f"{old}:Own", f"{old}:Own"])
    before = identity(cell)
    old.write_text(new.read_text())
    assert identity(cell) == before != identity(*resolved(f"{old}:Own"))


def test_a_trial_is_not_opened_with_another_cell_of_the_same_shapes(tmp_path):
    adding.run(tmp_path, cells="rnn", steps=1, learning_rates=[0.01], **TINY)
    with pytest.raises(RunError, match="with the cell rnn, not relu"):
        adding.load(tmp_path / "rnn-T4-lr0.01", "relu")
    with pytest.raises(InputError, match="at least one cell"):
        adding.run(tmp_path, cells=[])


def test_two_cells_of_one_name_are_refused(tmp_path):
    with pytest.raises(InputError, match="two different cells"):
        adding.run(tmp_path, cells=[nn.RNNCell, functools.partial(nn.RNNCell, nonlinearity="relu")], **TINY)


def test_the_papers_rate_falls_tenfold_in_20_000_steps():
    task = adding.Adding("indrnn", 100, AddingSettings.choose(True, {}))
    recipe = task.recipe(2e-4)
    assert recipe.decay ** (20_000 / task.steps_per_epoch) == pytest.approx(10)
    assert recipe.epochs * task.steps_per_epoch == 60_000


@pytest.mark.parametrize(
    "options, named",
    [
        ("-T 1", "--length 1"),
        ("--lr 0", "--learning-rate 0"),
        ("--steps 0", "--steps 0"),
        ("--cell lstn", "--cell lstn"),
        ("--out .", "new or empty folder"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(cellwright, tmp_path, options, named):
    (tmp_path / "results.json").write_text("mine")
    status, _, message = cellwright(f"experiment adding {options}")
    assert status == 1 and named in message and message.count("\n") == 1
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
