"""Two real processes under torchrun."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from stored_runs import KINDS

from cellwright.tasks import load, model_class

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="torchrun's rendezvous needs libuv")

# 5 streams are shared unevenly. SGD shows the size of each gradient, which Adam would hide.
OPTIONS = {"hidden_size": 16, "batch_size": 5, "optimizer": "sgd", "learning_rate": 0.1, "max_steps": 6}
UNMASKED = {"dropout": 0.0, "weight_dropout": 0.0, "word_dropout": 0.0}

EVERY_KIND = {
    kind: (
        task,
        str(file),
        options
        | OPTIONS
        | (UNMASKED if task in ("lm", "tag") or kind in ("texts", "labels-2") else {"dropout": 0.0}),
    )
    for kind, (task, file, options) in KINDS.items()
}

PROGRAM = """
import atexit, json, os, sys
from pathlib import Path
import torch
from cellwright.tasks import model_class
from cellwright.errors import RunError
from cellwright.tasks.lm import train

text, out = sys.argv[1:3]

@atexit.register  # first, and so run last
def note_threads():
    names = "".join(path.read_text() for path in Path("/proc/self/task").glob("*/comm"))
    Path(out, f"threads-{os.environ['RANK']}").write_text(names)

options = {"hidden_size": 16, "auto": False, "dropout": 0.3, "valid": text, "quiet": True}
whole = train(text, f"{out}/whole", max_steps=6, **options)
train(text, f"{out}/paused", max_steps=2, **options)
resumed = train(text, f"{out}/paused", valid=text, max_steps=6, resume=True, quiet=True)
torch.testing.assert_close(resumed.network.state_dict(), whole.network.state_dict(), rtol=0, atol=0)
# Only the first process needs the earlier run, and all begin the new tokens alike.
earlier = "missing" if torch.distributed.get_rank() else f"{out}/whole"
train(sys.argv[4], f"{out}/grown", start_from=earlier, dropout=0.0, max_steps=3, optimizer="sgd", quiet=True)
train(text, f"{out}/lone-stream", batch_size=1, max_steps=3, **options | {"dropout": 0.0})
for kind, (task, file, options) in json.loads(sys.argv[3]).items():
    model_class(task).train(file, f"{out}/{kind}", **options)
try:
    train(text, f"{out}/whole")
except RunError:
    open(f"{out}/refused-{torch.distributed.get_rank()}", "w").close()
"""


def torchrun(*arguments):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    result = subprocess.run(
        [*command, "--local-addr=127.0.0.1", *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def assert_same_weights(run, other):
    ours, theirs = (
        {k: v for k, v in load_file(r / "last.safetensors").items() if "weights/" in k} for r in (run, other)
    )
    torch.testing.assert_close(ours, theirs)


@pytest.mark.slow
def test_the_command_makes_the_updates_of_one_process_on_the_joined_batch(animals, tmp_path):
    options = OPTIONS | UNMASKED | {"embedding_size": 8}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    printed = torchrun("-m", "cellwright", "train", "lm", animals, "--out", tmp_path / "two", *flags)
    assert printed.count("validation perplexity") == 1
    model_class("lm").train(animals, tmp_path / "one", quiet=True, **options)
    assert_same_weights(tmp_path / "two", tmp_path / "one")


@pytest.fixture(scope="module")
def shared_runs(animals, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared")
    (folder / "program.py").write_text(PROGRAM)
    torchrun(folder / "program.py", animals, folder, json.dumps(EVERY_KIND), KINDS["lm"][1])
    return folder


@pytest.mark.slow
def test_processes_resume_exactly_share_errors_and_may_sit_idle(shared_runs, animals, tmp_path):
    assert sorted(path.name for path in shared_runs.glob("refused-*")) == ["refused-0", "refused-1"]
    train = model_class("lm").train
    train(
        animals,
        tmp_path / "one",
        valid=animals,
        batch_size=1,
        max_steps=3,
        hidden_size=16,
        auto=False,
        dropout=0.0,
        quiet=True,
    )
    assert_same_weights(shared_runs / "lone-stream", tmp_path / "one")
    alone = train(animals, shared_runs / "paused", valid=animals, resume=True, max_steps=60, quiet=True)
    assert alone.perplexity(animals) < load(shared_runs / "whole").perplexity(animals)


@pytest.mark.slow
def test_processes_start_from_a_run_as_one_does(shared_runs, tmp_path):
    options = {"start_from": shared_runs / "whole", "dropout": 0.0, "max_steps": 3, "optimizer": "sgd"}
    model_class("lm").train(KINDS["lm"][1], tmp_path, quiet=True, **options)
    assert_same_weights(shared_runs / "grown", tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_thread_of_the_process_group_is_left_to_abort_the_exit(shared_runs):
    for rank in "01":
        assert "gloo" not in (shared_runs / f"threads-{rank}").read_text()


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_every_task_makes_the_updates_of_one_process(shared_runs, kind, tmp_path):
    task, file, options = EVERY_KIND[kind]
    model_class(task).train(file, tmp_path, quiet=True, **options)
    assert_same_weights(shared_runs / kind, tmp_path)
