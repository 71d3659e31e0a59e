"""The loop and the run folder, driven through the language-model task."""

import copy
import errno
import io
import json
import math
import os
import shutil
import signal
import subprocess
import sys
import time
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from cellwright.errors import InputError, RunError
from cellwright.tasks import load
from cellwright.tasks.lm import train
from cellwright.tasks.lm.task import LanguageTask
from cellwright.training import display, loop, optimizer
from cellwright.training.display import ProgressBar
from cellwright.training.optimizer import Optimizer
from cellwright.training.progress import Progress
from cellwright.training.recipe import Recipe
from cellwright.training.run import LAST, Run

# Eight steps an epoch on `animals`, with dropout so that the random state matters.
TINY = {
    "schedule": "steps",
    "hidden_size": 16,
    "batch_size": 41,
    "unroll": 10,
    "dropout": 0.3,
    "epochs": 3,
    "quiet": True,
}


def assert_same_checkpoint(run, other, name=LAST):
    torch.testing.assert_close(load_file(run / name), load_file(other / name), rtol=0, atol=0)


def last_step(run):
    return Run(run).read_checkpoint(LAST)[1]["step"]


def metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def on_step(monkeypatch, step, change):
    """Pass the outcome of that training step through `change`."""
    outcome, steps = LanguageTask.outcome, iter(range(1, 10_000))

    def changed(*arguments):
        return change(outcome(*arguments)) if next(steps) == step else outcome(*arguments)

    monkeypatch.setattr(LanguageTask, "outcome", changed)


def script_validation(monkeypatch, losses):
    remaining = iter(losses)
    monkeypatch.setattr(LanguageTask, "validate", lambda *_: {"loss": next(remaining)})


@pytest.fixture(scope="module")
def unbroken(animals, tmp_path_factory):
    run = tmp_path_factory.mktemp("unbroken")
    train(animals, run, **TINY)
    return run


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"cell": "gru", "tied": False, "schedule": "linear"},
        {"preset": "zaremba-small", "decay_after": 1},
        {"preset": "kim-small", "filters": 2, "momentum": 0.5},
    ],
)
def test_pauses_within_and_between_epochs_change_nothing(animals, tmp_path, run, options):
    train(animals, tmp_path / "whole", **TINY | options)
    train(animals, run, max_steps=5, **TINY | options)
    for max_steps in 9, 19, None:
        train(animals, run, max_steps=max_steps, resume=True, quiet=True)
    assert last_step(run) == 27
    assert_same_checkpoint(run, tmp_path / "whole")


def test_resuming_with_more_epochs_equals_asking_for_them_at_first(animals, run, unbroken):
    train(animals, run, **TINY | {"epochs": 1})
    train(animals, run, resume=True, epochs=3, quiet=True)
    assert_same_checkpoint(run, unbroken)
    assert_same_checkpoint(run, unbroken, "best.safetensors")


def test_training_takes_numpy_numbers_and_leaves_the_callers_random_state_alone(animals, run):
    before = torch.get_rng_state()
    assert train(animals, run, seed=np.int64(3), cell=None, max_steps=1, **TINY).settings.seed == 3
    assert torch.equal(torch.get_rng_state(), before)
    with pytest.raises(InputError, match="training reads files"):
        train(["a list of sentences"], run)


def test_brief_epochs_print_the_first_line_and_the_last(capsys, monkeypatch):
    monkeypatch.setattr(time, "monotonic", lambda: 0.0)
    with ProgressBar(0, 9, quiet=False) as bar:
        for line in "abc":
            bar.report(line)
    assert capsys.readouterr().err == "a\nc\n"


def test_another_seed_gives_another_run(animals, run, unbroken):
    assert train(animals, run, seed=1, **TINY).perplexity(animals) != load(unbroken).perplexity(animals)


class ClosedTerminal(io.StringIO):
    def isatty(self):
        return True

    def write(self, text):
        raise OSError(errno.EIO, os.strerror(errno.EIO))


@pytest.fixture
def hang_up():
    """The signal, with its usual action even if the tests run under nohup."""
    number = getattr(signal, "SIGHUP", None) or signal.SIGBREAK
    previous = signal.signal(number, signal.SIG_DFL)
    yield number
    signal.signal(number, previous)


def test_under_nohup_training_outlives_its_terminal(animals, run, unbroken, monkeypatch, hang_up):
    signal.signal(hang_up, signal.SIG_IGN)
    on_step(monkeypatch, 3, lambda outcome: signal.raise_signal(hang_up) or outcome)
    monkeypatch.setattr(sys, "stderr", ClosedTerminal())
    train(animals, run, **TINY | {"quiet": False})
    assert_same_checkpoint(run, unbroken)


@pytest.mark.parametrize(
    "names", ["SIGINT", "SIGTERM", "hang-up", "hang-up hang-up", "hang-up SIGTERM hang-up"]
)
def test_a_signal_finishes_the_step_and_saves_it(animals, run, unbroken, monkeypatch, hang_up, names):
    def interrupt(outcome):
        monkeypatch.setattr(sys, "stderr", ClosedTerminal())
        for name in names.split():
            signal.raise_signal(getattr(signal, name, hang_up))
        return outcome

    on_step(monkeypatch, 3, interrupt)
    with pytest.raises(KeyboardInterrupt):
        train(animals, run, **TINY | {"quiet": False})
    assert last_step(run) == 3
    assert load(run).perplexity(animals) < 20
    train(animals, run, resume=True, **TINY)
    assert_same_checkpoint(run, unbroken)


@pytest.mark.slow
def test_a_killed_process_resumes_to_the_same_weights(animals, tmp_path, run):
    options = TINY | {"epochs": 12, "patience": None}
    # Saving after every step makes it likely that the kill lands within a write.
    program = (
        "from cellwright.training import loop; loop.CHECKPOINT_SECONDS = 0\n"
        f"import torch; torch.set_num_threads({torch.get_num_threads()})\n"
        f"from cellwright.tasks.lm import train; train({str(animals)!r}, {str(run)!r}, **{options!r})"
    )
    with subprocess.Popen([sys.executable, "-c", program]) as process:
        while not (run / LAST).exists() and process.poll() is None:
            time.sleep(0.005)
        process.kill()
    assert 0 < last_step(run) < 96
    train(animals, run, resume=True, **options)
    train(animals, tmp_path / "whole", **options)
    assert_same_checkpoint(run, tmp_path / "whole")


@pytest.mark.parametrize("good_writes", range(9))
def test_a_full_disk_at_any_write_can_be_resumed(animals, run, unbroken, monkeypatch, good_writes):
    allowance = iter(range(good_writes))

    def fsync(descriptor):
        if next(allowance, None) is None:
            os.ftruncate(descriptor, 10)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(RunError, match=r"No space left.*--resume"):
        patch.setattr(os, "fsync", fsync)
        train(animals, run, **TINY)
    train(animals, run, resume=True, **TINY)
    assert_same_checkpoint(run, unbroken)
    assert [row["valid_loss"] for row in metrics(run)] == [row["valid_loss"] for row in metrics(unbroken)]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda outcome: outcome._replace(loss=math.nan),
        lambda outcome: outcome._replace(objective=outcome.objective * math.inf),
    ],
    ids=["loss", "gradient"],
)
def test_divergence_names_the_step_and_keeps_the_last_checkpoint(animals, run, unbroken, monkeypatch, spoil):
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    on_step(monkeypatch, 12, spoil)
    with pytest.raises(RunError, match="diverged at step 12"):
        train(animals, run, **TINY)
    assert last_step(run) == 11
    assert (run / "curve.png").exists()
    train(animals, run, resume=True, **TINY)
    assert_same_checkpoint(run, unbroken)


def test_plateaus_lower_the_rate_then_stop_and_the_best_epoch_is_kept(animals, tmp_path, run, monkeypatch):
    script_validation(monkeypatch, [3, 2, 2.5, 2.1, 2.2, 3, 2])
    model = train(animals, run, **TINY | {"epochs": 10, "learning_rate": 0.008, "plateau_steps": 8})
    assert [row["learning_rate"] for row in metrics(run)] == [0.008, 0.008, 0.008, 0.004, 0.002]
    second_epoch = train(animals, tmp_path / "two", **TINY | {"epochs": 2, "learning_rate": 0.008})
    torch.testing.assert_close(model.network.state_dict(), second_epoch.network.state_dict())


def test_short_epochs_are_judged_together(animals, run, monkeypatch):
    script_validation(monkeypatch, [3] * 5)
    train(animals, run, **TINY | {"epochs": 10, "learning_rate": 0.008, "plateau_steps": 16, "patience": 2})
    assert [row["learning_rate"] for row in metrics(run)] == [0.008] * 3 + [0.004] * 2


def test_zaremba_small_has_four_epochs_at_rate_one_and_thirteen_in_all(animals, run, monkeypatch):
    script_validation(monkeypatch, [5] * 13)
    train(animals, run, preset="zaremba-small", hidden_size=16, batch_size=200, quiet=True)
    assert [row["learning_rate"] for row in metrics(run)] == [1] * 4 + [2**-n for n in range(1, 10)]


def test_a_run_is_replaced_only_on_request(animals, run, unbroken):
    shutil.copytree(unbroken, run)
    (run / "notes.txt").write_text("mine")
    with pytest.raises(RunError, match="already holds a run"):
        train(animals, run, **TINY)
    assert_same_checkpoint(run, unbroken)
    train(animals, run, overwrite=True, max_steps=2, **TINY)
    assert [row["step"] for row in metrics(run)] == [2]
    assert (run / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("name", ["vocabulary.json", "run.json"])
def test_a_folder_of_other_files_is_never_written_to(animals, tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(RunError):
        train(animals, tmp_path, overwrite=True, **TINY)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "{}")]


@pytest.mark.parametrize(
    ("names", "cut"),
    [
        (LAST, False),
        (f"{LAST} best.safetensors", False),
        (f"{LAST} metrics.jsonl", False),
        ("run.json", False),
        (LAST, True),
        ("best.safetensors", True),
        ("run.json", True),
    ],
)
def test_resuming_a_run_with_a_lost_or_cut_file_changes_nothing(animals, run, unbroken, names, cut):
    def contents():
        return {path.name: path.read_bytes() for path in run.glob("[!.]*")}

    shutil.copytree(unbroken, run)
    for path in map(run.joinpath, names.split()):
        path.write_bytes(path.read_bytes()[:-9]) if cut else path.unlink()
    before = contents()
    with pytest.raises(RunError, match=names.split()[0]):
        train(animals, run, resume=True, **TINY | {"epochs": 4})
    assert contents() == before


def test_an_old_checkpoint_replaces_neither_the_log_nor_better_weights(animals, tmp_path, run, unbroken):
    train(animals, tmp_path / "early", max_steps=2, **TINY)
    shutil.copytree(unbroken, run)
    shutil.copy(tmp_path / "early" / LAST, run)
    with pytest.raises(RunError, match=r"older than metrics\.jsonl"):
        train(animals, run, resume=True, **TINY)
    (run / "metrics.jsonl").rename(run / "earlier.jsonl")
    train(animals, run, resume=True, max_steps=8, **TINY)
    assert_same_checkpoint(run, unbroken, "best.safetensors")


def test_two_trainers_cannot_share_a_folder(animals, run):
    with Run(run).writing(replace_run=False), pytest.raises(RunError, match="another process"):
        train(animals, run, **TINY)


def test_resuming_refuses_other_data_and_other_settings(animals, tmp_path, unbroken):
    changed = tmp_path / "changed.txt"
    changed.write_text(animals.read_text().replace("red", "grey", 1))
    with pytest.raises(RunError, match=r"train data \(.*changed.txt\) differs"):
        train(changed, unbroken, resume=True)
    with pytest.raises(RunError, match="valid data"):
        train(animals, unbroken, valid=animals, resume=True)
    with pytest.raises(InputError, match="began with --hidden-size 16, not 32"):
        train(animals, unbroken, resume=True, hidden_size=32)


def test_an_unknown_format_version_is_refused(run, unbroken):
    shutil.copytree(unbroken, run)
    (run / "run.json").write_text('{"format_version": 99}')
    with pytest.raises(RunError, match=r"format version 99.*upgrade"):
        load(run)


@pytest.mark.parametrize("name", ["run.json", "vocabulary.json", "best.safetensors"])
def test_a_damaged_file_is_named(run, unbroken, name):
    shutil.copytree(unbroken, run)
    (run / name).write_bytes((run / name).read_bytes()[:-9])
    with pytest.raises(RunError, match=f"{name}: is missing or damaged"):
        load(run)


def test_kims_rate_halves_whenever_perplexity_gains_under_one(animals, run, monkeypatch):
    remaining = iter([120, 110, 109.5, 108.8, 100, 101, 90])
    monkeypatch.setattr(LanguageTask, "validate", lambda *_: {"loss": 1, "perplexity": next(remaining)})
    train(animals, run, preset="kim-small", filters=1, plateau_steps=1, **TINY | {"epochs": 7})
    assert [row["learning_rate"] for row in metrics(run)] == [1, 1, 1, 0.5, 0.25, 0.25, 0.125]


def test_the_linear_schedule_warms_up_and_falls():
    progress, rates = Progress(2.0), []
    for _ in range(200):
        progress.begin_step(Recipe(learning_rate=2.0, schedule="linear"), 200)
        rates.append(progress.learning_rate)
    assert [rates[step] for step in (0, 2, 100, 199)] == pytest.approx([1 / 3, 1, 1, 0.01])


@pytest.mark.parametrize("foreach", [False, True])  # the defaults on the CPU and on CUDA
@pytest.mark.parametrize("options", [{"weight_decay": 0.1}, {"optimizer": "sgd", "momentum": 0.9}])
def test_sparse_gradients_give_the_dense_update(options, foreach, monkeypatch):
    monkeypatch.setattr(optimizer, "sgd", partial(optimizer.sgd, foreach=foreach))
    torch.manual_seed(0)
    sparse, dense = torch.nn.Embedding(9, 4, sparse=True), torch.nn.Embedding(9, 4)
    dense.load_state_dict(sparse.state_dict())
    ours = Optimizer(sparse, Recipe(clip=2.0, **options))
    if "momentum" in options:
        plain = torch.optim.SGD(dense.parameters(), 0.1, momentum=0.9, nesterov=True)
    else:
        plain = torch.optim.AdamW(dense.parameters(), 0.1, weight_decay=0.1)
    for words in torch.randint(9, (6, 4)):
        plain.zero_grad()
        for embedding in sparse, dense:
            embedding(words).square().sum().backward()
        torch.nn.utils.clip_grad_norm_(dense.parameters(), 2.0)
        plain.step()
        ours.step(0.1)
    torch.testing.assert_close(sparse.weight, dense.weight)


def test_a_learning_curve_is_drawn(unbroken):
    assert (unbroken / "curve.png").read_bytes().startswith(b"\x89PNG")


def test_a_note_does_not_steer_the_terminal(capsys):
    display.note("column \x1b[2J\nnext", quiet=False)
    assert capsys.readouterr().err == "column \\x1b[2J\nnext\n"


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_muon_is_torchs_on_recurrent_matrices_and_adamw_elsewhere(precision):
    torch.manual_seed(0)
    ours = torch.nn.ModuleDict({"recurrent": torch.nn.LSTMCell(3, 16), "head": torch.nn.Linear(16, 20)})
    theirs, start = copy.deepcopy(ours), copy.deepcopy(ours)
    stepper = Optimizer(ours, Recipe(optimizer="muon", weight_decay=0.1, clip=1e9, precision=precision))
    matrix = theirs["recurrent"].weight_hh
    others = [
        {"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for p in theirs.parameters() if p is not matrix
    ]
    muon = torch.optim.Muon([matrix], 0.01, 0.1, 0.9, adjust_lr_fn="match_rms_adamw")
    adamw = torch.optim.AdamW(others, 0.01)
    for _ in range(3):
        for own, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            own.grad = torch.randn_like(own)
            other.grad = own.grad.clone()
        stepper.step(0.01), muon.step(), adamw.step()
    for own, other, first in zip(ours.parameters(), theirs.parameters(), start.parameters(), strict=True):
        share = 0.05 if other is matrix else 1e-4  # torch's Muon works in bfloat16
        assert (own - other).norm() <= share * (other - first).norm()
