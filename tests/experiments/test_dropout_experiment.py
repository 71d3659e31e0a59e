import json
import shutil

import pytest
import torch
from torch import nn

import cellwright as cw
from cellwright import plots
from cellwright.errors import InputError
from cellwright.experiments import dropout
from cellwright.layers.dropout import NaiveDropout
from cellwright.tasks.lm import LanguageModel, Settings
from cellwright.tasks.model import Files
from cellwright.tasks.settings.cells import resolve

SMALL = "--hidden-size 8 --layers 1 --epochs 2 --unroll 12 --batch-size 16 --lr 0.05"


class Keep(nn.Module):
    """Its state never changes, so only dropout can."""

    def __init__(self, input_size, hidden_size):
        super().__init__()
        self.unused = nn.Parameter(torch.zeros(1))

    def initial_state(self, batch):
        return torch.ones(batch, 50), torch.ones(batch, 50)

    def forward(self, x, state):
        return state


def test_naive_dropout_masks_every_state_afresh_at_each_step():
    torch.manual_seed(0)
    cell = NaiveDropout(Keep(50, 50), 50, 0.25)
    x, state = torch.zeros(4, 200, 50), cell.initial_state(200)
    (h, c), _ = cw.scan(cell, x, state, all_states=True)
    for step in range(4):
        survival = 0.75 ** (step + 1)
        assert (h[step] != 0).float().mean() == pytest.approx(survival, abs=0.02)
        assert (h[step] * c[step] != 0).float().mean() == pytest.approx(survival**2, abs=0.02)
        assert c[step].max() == pytest.approx(1 / survival)
    assert torch.equal(cw.scan(cell.eval(), x, state)[0], torch.ones(4, 200, 50))


@pytest.mark.parametrize("cell", ["lstm", "gru", "lstm-fgr", "indrnn", "sru", nn.LSTMCell])
def test_the_schemes_start_from_the_same_model(animals, cell):
    def start(scheme):
        options = dropout.scheme_options(scheme, resolve(cell), 0.5)
        settings = Settings(
            hidden_size=8, layers=2, auto=False, **options | {"cell": resolve(options["cell"])}
        )
        task = LanguageModel.prepare(Files(animals, None, "utf-8"), settings, set()).task
        torch.manual_seed(0)
        network = task.build_model().eval()
        learned = torch.cat([p.flatten() for p in network.parameters() if p.requires_grad])
        return learned, network.recurrent(torch.ones(3, 2, 8))[0]

    with cw.backend("reference"):
        (weights, outputs), *others = map(start, dropout.SCHEMES)
    for other_weights, other_outputs in others:
        assert torch.equal(other_weights, weights)
        torch.testing.assert_close(other_outputs, outputs)


def test_the_command_compares_resumes_and_refuses_other_settings(cellwright, animals, tmp_path, monkeypatch):
    command = f"experiment dropout {animals} --test {animals} {SMALL}"
    status, table, _ = cellwright(command)
    results = json.loads((tmp_path / "runs/dropout/results.json").read_text())
    assert status == 0 and len(table.splitlines()) == 4
    assert (tmp_path / "runs/dropout/dropout.png").read_bytes().startswith(b"\x89PNG")
    none, zaremba, naive = results["runs"]
    fits = [run["epochs"][-1]["train_perplexity"] for run in (none, zaremba, naive)]
    assert fits == sorted(set(fits))  # the more noise, the worse the fit
    model = cw.load("runs/dropout/lstm-zaremba")
    assert model.settings.dropout == 0.3 and model.perplexity(animals) == zaremba["test_perplexity"]
    moved = shutil.copytree("runs/dropout/lstm-naive", "moved")
    assert cw.load(moved).perplexity(animals) == naive["test_perplexity"]

    monkeypatch.setattr(plots, "render", lambda picture: b"")
    _, printed, progress = cellwright(f"{command} --json")
    assert json.loads(printed) == results and progress.count("nothing is left to train") == 3
    status, _, error = cellwright(f"{command} --dropout 0.5")
    assert status == 1 and "began with --dropout 0.3" in error


def test_the_papers_preset_and_a_diverged_run(animals, tmp_path, monkeypatch):
    monkeypatch.setattr(plots, "render", lambda picture: b"")
    monkeypatch.setattr(NaiveDropout, "forward", lambda self, x, state: tuple(s * torch.nan for s in state))
    with cw.backend("reference"):
        results = dropout.run(animals, tmp_path, paper=True, hidden_size=8, epochs=1, quiet=True)
    assert {"optimizer": "sgd", "dropout": 0.5, "init_scale": 0.05}.items() <= results["settings"].items()
    assert [run["diverged"] for run in results["runs"]] == [False, False, True]
    assert "diverged" in dropout.table(results)[2]["dropout"]


def test_faults_are_found_before_any_training(animals, tmp_path):
    with pytest.raises(InputError, match=r"absent\.txt.*simple-examples\.tgz"):
        dropout.run(animals, tmp_path / "out", test=tmp_path / "absent.txt")
    with pytest.raises(InputError, match="--dropout 0"):
        dropout.run(animals, tmp_path / "out", dropout=0)
    with pytest.raises(InputError, match="--recurrent-dropout"):
        dropout.run(animals, tmp_path / "out", recurrent_dropout=0.1)
    assert not (tmp_path / "out").exists()
