"""`cellwright export`: examples/without_pytorch.py must predict what the run does."""

import json
import random
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from onnx_tools import quick_exporter  # noqa: F401

import cellwright as cw
from cellwright.cli import main
from cellwright.data.spans import SCHEMES
from cellwright.interface import ExportOptions
from cellwright.tasks.tag.interface import TagInterface
from cellwright.training.run import BEST, Run

pytest.importorskip("onnxscript")

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/without_pytorch.py"
TEXTS = [
    "Dr. Smith doesn't live in Cape Town, near Oslo or e-mail a@b.org.",
    "the owl sees the RED fox",
    "Donaudampfschifffahrtsgesellschaftskapitänsmütze \U0001f600 cafe\u0301 \u6771\u4eac",
    "owl",
    "",
]
# The example's functions, in a process that cannot import PyTorch.
SERVE = """
import json, runpy, sys
sys.modules["torch"] = sys.modules["cellwright"] = None
example = runpy.run_path(sys.argv[1])
model = example["Model"]("model.onnx")
print(json.dumps(eval(sys.argv[2], example | {"model": model, "given": json.load(sys.stdin)})))
"""


@pytest.fixture
def deploy(cellwright):
    """Trains for a step, stirs the weights so that every one counts, exports, and opens the run."""

    def call(task, file, options=""):
        command = f"train {task} --out run --max-steps 1 --hidden-size 6 {options}"
        status, _, errors = cellwright(command, file)
        assert status == 0, errors
        torch.manual_seed(0)
        groups, notes = Run("run").read_checkpoint(BEST)
        for name, weight in sorted(groups["weights"].items()):
            weight += torch.randn_like(weight) * (0.1 if "bias" in name or "crf" in name else 0.6)
            if name.endswith(("grams", "tally")):
                weight[0] = 0  # the entry of the padding, which training never moves
        Run("run").write_checkpoint(BEST, groups, notes)
        status, output, errors = cellwright("export run model.onnx")
        assert (status, output) == (0, ""), errors
        return cw.load("run")

    with cw.backend("reference"):  # which has no kernels to compile
        yield call


def served(expression, given):
    command = [sys.executable, "-c", SERVE, EXAMPLE, expression]
    done = subprocess.run(command, input=json.dumps(given), capture_output=True, text=True)
    assert not (done.returncode or done.stderr), done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize(
    "options", ["--unit char --cell gru", "--spelling --filters 2 --widest-filter 2 --softmax two-level"]
)
@pytest.mark.slow
def test_from_text_to_the_next_tokens_scores(options, deploy, animals):
    model = deploy("lm", animals, options)
    model.lexicon = model.lexicon._replace(charges_unknown=False)  # the file scores <unk> as a whole
    texts = [model._tokens(text) for text in TEXTS]
    joint = " " * ("char" not in options)
    prefixes = [joint.join(tokens[:end]) for tokens in texts for end in range(len(tokens) + 1)]
    scores = iter(served("[next_tokens(model, text) for text in given]", prefixes))
    for tokens, expected in zip(texts, model.predict(TEXTS), strict=True):
        steps = zip([*tokens, "\n"], scores, strict=False)
        total = sum(score.get(token, score["<unk>"]) for token, score in steps)
        assert total == pytest.approx(expected.log_probability, rel=1e-5)


@pytest.mark.slow
def test_from_words_to_tags_in_the_training_files_scheme(deploy):
    """IOB1, in which a tag depends on its neighbour, and a pretrained word with a capital."""
    rows = "Oslo I-LOC\nCape B-LOC\nTown I-LOC\nsees O\nthe O\nowl I-BIRD\nowl B-BIRD\n\n"
    Path("train.txt").write_text(rows * 30)
    Path("vectors.txt").write_text("owl 1 2 3\nSmith 9 -9 9\nfox -7 8 1\n")
    model = deploy("tag", "train.txt", "--filters 2 --vectors vectors.txt")
    assert model.tagset.scheme == "IOB1" and "Smith" in model.lexicon.fixed
    words = " ".join(TEXTS).split()
    texts = TEXTS + [" ".join(random.Random(n).choices(words, k=n)) for n in range(1, 30)]
    expected = [list(map(list, pairs)) for pairs in model.predict(list(map(model.tokenize, texts)))]
    assert served("tag(model, given)", texts) == expected
    assert {tag[0] for pairs in expected for _, tag in pairs} >= {"B", "I"}

    example = runpy.run_path(str(EXAMPLE))
    inputs = example["text_inputs"](sentences := [model.tokenize(text) for text in texts])
    caller = SimpleNamespace(gives=lambda name, _: torch.from_numpy(inputs[name]), checked=lambda x, *_: x)
    for model.tagset.scheme in SCHEMES:  # in PyTorch, which the export's own check holds the file to
        interface = TagInterface(model, ExportOptions())
        tags = np.array(interface.labels["tags"])[interface(caller, **interface.tensors(inputs))["tags"].T]
        actual = [list(zip(*pair, strict=False)) for pair in zip(sentences, tags, strict=True)]
        assert actual == model.predict(sentences)


def assert_same_classes(results, model, examples):
    assert [label for label, _ in results] == model.predict(examples)
    for (_, actual), expected in zip(results, model.probabilities(examples), strict=True):
        assert actual == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_from_text_to_its_class(deploy):
    model = deploy("classify", ROOT / "tests/samples/reviews.csv", "--embedding-size 4")
    texts = [*TEXTS, *pd.read_csv(ROOT / "tests/samples/reviews.csv").iloc[:3].sum(axis=1)]
    assert_same_classes(served("classify(model, given)", texts), model, texts)


@pytest.mark.slow
def test_from_two_texts_to_several_labels(deploy):
    rows = [{"title": f"owl {n}", "body": text} for n, text in enumerate(TEXTS * 4)]
    pd.DataFrame(rows).assign(label=["a,b", "b", "c,a", "d"] * 5).to_csv("train.csv", index=False)
    model = deploy("classify", "train.csv", "--multi-label --text title --text body --embedding-size 4")
    assert len({tuple(labels) for labels in model.predict(rows)}) > 1
    assert_same_classes(served("classify(model, given)", rows), model, rows)


@pytest.mark.slow
def test_from_numbers_to_a_number_far_from_zero(deploy):
    draw = np.random.default_rng(0)
    np.savez("train.npz", x=(x := draw.normal(size=(40, 12, 2))), y=1e9 + 0.123 + draw.normal(size=40))
    model, examples = deploy("regress", "train.npz", "--embedding-size 4"), [x[0], x[1, :5], x[2, :1]]
    results = served("regress(model, given)", [example.tolist() for example in examples])
    assert results == pytest.approx(model.predict(examples), abs=1e-4, rel=0)


@pytest.mark.slow
def test_from_numbers_with_gaps_to_their_class(deploy):
    draw = np.random.default_rng(0)
    x = draw.normal([0, 1e9], [1, 5], (40, 12, 2))
    x[draw.random(x.shape) < 0.2] = np.nan
    np.savez("train.npz", x=x, y=np.arange(40) % 3)
    model = deploy("classify", "train.npz", "--stride 3 --embedding-size 4")
    examples = [np.concatenate(x[:3]), x[3] * [np.nan, 1], np.array([[1e6, 1e9]]), *x[4:9, :7]]
    results = served("classify(model, given)", [example.tolist() for example in examples])
    assert_same_classes(results, model, examples)
    printed = subprocess.check_output([sys.executable, EXAMPLE, "model.onnx", "1,1e9 nan,1e9 -2,1e9"])
    assert_same_classes([json.loads(printed)], model, [[[1, 1e9], [np.nan, 1e9], [-2, 1e9]]])


def test_the_command_keeps_an_existing_file_and_names_a_missing_extra(tmp_path, monkeypatch, capsys):
    (path := tmp_path / "model.onnx").write_text("old")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    for options, message in ([], "add --overwrite"), (["--overwrite"], "pip install 'cellwright[onnx]'"):
        with pytest.raises(SystemExit, match="1"):
            main(["export", str(ROOT / "tests/stored_run/format-1"), str(path), *options])
        assert message in capsys.readouterr().err
    assert path.read_text() == "old"
