import gzip
import json
import math
import os
import re
import subprocess
import sys

import pytest
from stored_runs import FOLDER

from cellwright.tasks.lm import LanguageModel, train


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "cellwright", "train", "lm", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--preset" in result.stdout
    assert not re.search(r"\| +(torch|numpy)$", result.stderr, re.MULTILINE)


def test_training_does_not_wait_for_dynamo_to_load(animals, tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "cellwright", "train", "lm", animals, "--out", "run"]
    result = subprocess.run([*command, "--max-steps", "1"], capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 0
    assert not re.search(r"\| +(torch._dynamo|sympy)$", result.stderr, re.MULTILINE)


def test_train_evaluate_and_generate_characters(cellwright, animals, tmp_path):
    status, out, err = cellwright(
        "train lm --unit char --hidden-size 16 --epochs 2 --seed 7 --out run", animals
    )
    assert status == 0
    assert re.fullmatch(r"run: validation perplexity [\d.]+ in epoch 2\n", out)
    assert "epoch 2/2" in err and "tokens/s" in err
    assert json.loads((tmp_path / "run/run.json").read_text())["settings"]["seed"] == 7

    scores = json.loads(cellwright("evaluate --json run", animals)[1])
    assert scores["tokens"] == len(animals.read_text())
    assert scores["bits_per_character"] == pytest.approx(math.log2(scores["perplexity"]))
    assert f"perplexity          {scores['perplexity']:.5g}\n" in cellwright("evaluate run", animals)[1]

    status, out, err = cellwright("generate run --prompt owl! --length 30 --top-k 3 --seed 0")
    assert out.startswith("owl!") and len(out) == 4 + 30 + 1
    assert "'!'" in err


@pytest.fixture(scope="module")
def run(animals, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    train(animals, folder, hidden_size=16, max_steps=1, quiet=True)
    return folder


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train lm missing.txt --out new", "missing.txt: No such file"),
        ("train lm . --out new", ".: Is a directory"),
        ("train lm latin.txt --out new", "latin.txt, line 2: not utf-8 text"),
        ("train lm latin.txt --out new --encoding klingon", "--encoding klingon"),
        ("train lm latin.txt --out new --encoding cp1252", "latin.txt: 4 tokens are too few"),
        ("train lm TEXT --out new --min-count 9999", "no token occurs 9999 times"),
        ("train lm TEXT --out new --preset huge", "--preset huge: give fast or zaremba-small or"),
        ("train lm TEXT --out new --dropout 1", "--dropout 1.0"),
        ("train lm TEXT --out new --lr nan", "--learning-rate nan"),
        ("train lm TEXT --out new --max-steps 0", "--max-steps 0"),
        ("train lm TEXT --out new --resume --overwrite", "only one"),
        ("train lm TEXT --out latin.txt", "latin.txt: exists and is not a run"),
        ("train lm TEXT --out RUN", "already holds a run"),
        ("train lm TEXT --out new --cell lsmt", "--cell lsmt: give lstm, gru"),
        ("train lm TEXT --out new --cell mine.py:Mine", "mine.py: no such file"),
        ("train lm TEXT --out new --highway-layers 2", "--spelling as well"),
        ("train lm TEXT --out new --tied --embedding-size 8", "as wide as the state"),
        ("train lm TEXT --out new --momentum 0.9", "--momentum: has no effect, as --optimizer is adamw"),
        ("train lm TEXT --out new --preset kim-small --weight-decay 0.1", "--optimizer is sgd"),
        ("train lm TEXT --out new --schedule linear --decay-after 2", "--schedule is linear"),
        ("train lm TEXT --out new --decay 0.5", "the rate is divided by it"),
        ("train lm TEXT --out new --vectors latin.txt", "line 2: not utf-8 text; give UTF-8 text whose"),
        ("train lm TEXT --out new --config latin.txt", "latin.txt: "),
        ("predict RUN latin.txt", "latin.txt, line 2"),
        ("predict RUN latin.txt --out new", "latin.txt, line 2"),
        ("predict RUN TEXT --out latin.txt", "exists already"),
        ("predict RUN TEXT --out new/scores.tsv", "--out new/scores.tsv: No such file"),
        ("evaluate RUN TEXT --plot new.png", "--plot: does not apply"),
        ("evaluate new TEXT", "new: has no run.json"),
        ("evaluate RUN latin.txt", "latin.txt, line 2"),
        ("generate RUN --temperature -1", "--temperature -1.0"),
        ("generate RUN --top-k 0", "--top-k 0"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing_behind(
    cellwright, animals, run, tmp_path, command, message
):
    (tmp_path / "latin.txt").write_bytes(b"tea\ncaf\xe9\n")
    status, out, err = cellwright(
        "", *({"TEXT": animals, "RUN": run}.get(word, word) for word in command.split())
    )
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert message in err
    assert not list(tmp_path.glob("new*"))


def test_users_text_is_printed_as_text(cellwright, run):
    _, out, err = cellwright("generate --length 0", run, "--prompt", "[bold]a[/red] \x1b[31m\x9b2J")
    assert out == "[bold]a[/red] \\x1b[31m\\x9b2J\n"
    assert "\x1b" not in err
    assert cellwright("evaluate", run, "a\x1b[31m\nb")[2].startswith("error: a\\x1b[31m\\nb: ")


def test_demo_prints_a_sample_and_both_speeds(cellwright, tmp_path):
    status, out, _ = cellwright("demo --seconds 1")
    assert status == 0
    assert "The function " in out
    assert re.search(r"cellwright +[\d.]+ ms.*\n +torch.nn +[\d.]+ ms", out)
    assert re.search(r"cellwright +[\d.]+ ms.*\n +PyTorch loop +[\d.]+ ms", out)
    assert not list(tmp_path.iterdir())


def test_options_come_from_a_toml_file_and_the_command_line_wins(cellwright, animals, tmp_path):
    config = tmp_path / "options.toml"
    config.write_text('out = "run"\nhidden_size = 8\nlr = 1\nmax-steps = 1\ntied = false\nseed = 3\n')
    assert cellwright("train lm --config options.toml --seed 4", animals)[0] == 0
    stored = json.loads((tmp_path / "run/run.json").read_text())["settings"]
    assert [stored[name] for name in ("hidden_size", "learning_rate", "tied", "seed")] == [8, 1.0, False, 4]
    config.write_text("hiden-size = 8")
    assert "hiden-size is no option" in cellwright("train lm --config options.toml --out new", animals)[2]


def test_predict_scores_every_line(cellwright, run, tmp_path):
    (tmp_path / "lines.txt").write_text("owl sees\n\nyak")
    _, out, _ = cellwright("predict", run, "lines.txt")
    assert [line.split("\t")[3:] for line in out.splitlines()[1:]] == [["3", "0"], ["1", "0"], ["2", "1"]]
    cellwright("predict --out scores.tsv", run, "lines.txt")
    assert (tmp_path / "scores.tsv").read_text() == out
    cellwright("predict --out scores.tsv.gz", run, "lines.txt")
    assert gzip.decompress((tmp_path / "scores.tsv.gz").read_bytes()).decode() == out


def test_predictions_get_their_name_only_when_whole(cellwright, run, tmp_path, monkeypatch):
    def lines(*_, encoding):
        yield f"seen early: {(tmp_path / 'out.txt').exists()}"

    monkeypatch.setattr(LanguageModel, "predict_file", lines)
    cellwright("predict --out out.txt", run, "lines.txt")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [
        ("out.txt", "seen early: False\n")
    ]


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
@pytest.mark.parametrize("kind", ["texts", "sequences", "forecast"])
def test_a_pipe_is_refused_where_it_would_lose_rows(cellwright, kind):
    os.mkfifo("pipe")
    status, out, err = cellwright("predict", FOLDER / kind, "pipe")
    assert (status, out) == (1, "") and "pipe: is a pipe" in err
