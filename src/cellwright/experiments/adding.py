"""The adding problem: two of many numbers are marked, and the answer at the end is their sum."""

import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cellwright.errors import require
from cellwright.experiments import trials
from cellwright.experiments.entrants import name_of, resolved
from cellwright.experiments.figures import draw_adding
from cellwright.experiments.folder import Folder
from cellwright.experiments.last_step import LastStep, published_layers, scored_in_batches
from cellwright.experiments.settings.trials import AddingSettings
from cellwright.tasks.settings.cells import Cell
from cellwright.training.options import POSITIVE, between, check
from cellwright.training.process_group import ProcessGroup, refuse_torchrun
from cellwright.training.progress import Row
from cellwright.training.recipe import Recipe
from cellwright.training.task import Outcome, State

CELLS = "rnn", "relu", "irnn", "lstm", "indrnn"
LENGTHS, PAPER_LENGTHS = (20, 100), (100, 500, 1000, 5000)
RATES, PAPER_RATES = (5e-3, 5e-4, 5e-5), (2e-4, 2e-3, 1e-5)

_VALID_SEQUENCES, _TEST_SEQUENCES, _DRAWN_TOGETHER = 500, 2000, 250
_TRAINING, _VALIDATION, _TEST = range(3)  # separate streams of random numbers
_LONGEST = 100_000
_STEPS_BETWEEN_VALIDATIONS = 100
_SOME_LEARNING = 0.9  # of a constant answer's error
_PAPER_STEPS_PER_DECADE = 20_000


def run(
    out: str | os.PathLike[str] = "runs/adding",
    *,
    cells: Cell | Iterable[Cell] = CELLS,
    lengths: Iterable[int] | None = None,
    learning_rates: Iterable[float] | None = None,
    paper: bool = False,
    device: str | None = None,
    quiet: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Train each cell at each length, at one rate after another until it solves the problem.

    Returns what `out`/results.json then holds. `options` are fields of `AddingSettings`. The same call
    resumes; one with other cells, lengths or rates adds to the results.
    """
    refuse_torchrun("experiment adding")
    settings, group = AddingSettings.choose(paper, options), ProcessGroup(device)
    lengths = sorted(set(lengths or (PAPER_LENGTHS if paper else LENGTHS)))
    rates = list(dict.fromkeys(learning_rates or (PAPER_RATES if paper else RATES)))
    for length in lengths:
        require(isinstance(length, int), "length", length, "a whole number")
        check("length", length, between(2, _LONGEST))
    for rate in rates:
        check("learning_rate", rate, POSITIVE)
    folder = Folder(out, "adding")
    plan = {cell: [Adding(cell, length, settings) for length in lengths] for cell in resolved(cells)}
    for tasks in plan.values():  # a faulty cell or a clash of settings fails before any training
        tasks[0].build_model()
        for task in tasks:
            for rate in rates:
                _trial(folder, task, rate).check(task.cell, task.record(rate))
    folder.begin({})
    for tasks in plan.values():
        order = rates
        for task in tasks:
            if solving := _search(folder, task, order, group, quiet):
                order = sorted(rates, key=lambda rate: rate != solving)  # it may suit the next length too
            elif settings.give_up:
                break
    with folder.lock:
        found = trials.finished_trials(folder)
        results = {"experiment": "adding", "summary": _summary(found), "trials": found}
        folder.finish(results, {"adding": draw_adding(results)})
    return results


def load(trial: str | os.PathLike[str], cell: Cell | None = None) -> LastStep:
    """The network in a trial's folder. It maps `examples` to sums, shaped (count, 1)."""

    def build(cell: str, stored: dict[str, Any]) -> LastStep:
        return _network(cell, stored["length"], stored["hidden_size"], stored["layers"])

    return trials.Trial(trial, "adding").open(build, cell)


def examples(length: int, count: int, seed: int | list[int] = 0) -> tuple[Tensor, Tensor]:
    """Inputs shaped (length, count, 2), a value and a marker at each step, and the `count` sums.

    Values are uniform from 0 to 1. One step in each half of a sequence is marked.
    """
    random, x = np.random.default_rng(seed), np.zeros((length, count, 2), np.float32)
    x[..., 0] = random.random((length, count), np.float32)
    marked = random.integers([[0], [length // 2]], [[length // 2], [length]], (2, count)), np.arange(count)
    x[*marked, 1] = 1
    return torch.from_numpy(x), torch.from_numpy(x[*marked, 0].sum(0))


class Adding:
    """Every batch is fresh. The loop's epoch is the stretch between two validations."""

    item_name, criterion = "sequences", "loss"

    def __init__(self, cell: str, length: int, settings: AddingSettings) -> None:
        self.cell, self.length, self._layers = cell, length, settings.layers or (2 if cell == "indrnn" else 1)
        self.settings = replace(settings, layers=self._layers)
        self._validations = math.ceil(settings.steps / _STEPS_BETWEEN_VALIDATIONS)
        self.steps_per_epoch = settings.steps // self._validations

    def record(self, rate: float) -> dict[str, Any]:
        return {"length": self.length, "learning_rate": rate} | asdict(self.settings)

    def recipe(self, rate: float) -> Recipe:
        recipe = Recipe(
            epochs=self._validations,
            patience=None,
            learning_rate=rate,
            clip=1.0,
            schedule="linear",
            averaging=0.99,
            precision=self.settings.precision,
            seed=self.settings.seed,
        )
        if self.settings.schedule == "linear":
            return recipe
        decay = 10 ** (self.steps_per_epoch / _PAPER_STEPS_PER_DECADE)
        return replace(recipe, schedule="steps", decay=decay, decay_after=1)

    def build_model(self) -> LastStep:
        return _network(self.cell, self.length, self.settings.hidden_size, self._layers)

    def batches(self, epoch: int, first: int, share: slice) -> Iterator[tuple[Tensor, Tensor]]:
        for step in range(first, self.steps_per_epoch):
            seed = [self.settings.seed, _TRAINING, epoch, step]
            x, sums = examples(self.length, self.settings.batch_size, seed)
            yield x[:, share], sums[share]

    def outcome(self, model: nn.Module, batch: tuple[Tensor, Tensor], state: State) -> Outcome:
        x, sums = batch
        loss = (model(x)[:, 0] - sums).square().mean()
        return Outcome(loss, len(sums), loss.item() * len(sums), len(sums))

    def validate(self, model: LastStep) -> dict[str, float]:
        return self._scores(model, _VALIDATION, _VALID_SEQUENCES)

    def test(self, model: Any) -> dict[str, float]:
        return self._scores(model, _TEST, _TEST_SEQUENCES)

    def verdict(self, history: list[Row]) -> str | None:
        last = history[-1]
        # With a margin, or the first lucky validation would end the trial just above the target.
        if last["valid_loss"] + 2 * last["valid_standard_error"] < self.settings.target:
            return "solved"
        if len(history) == self._validations:
            return "unsolved"
        learning = any(row["valid_loss"] < _SOME_LEARNING * row["valid_constant_loss"] for row in history)
        hopeless = self.settings.give_up and 2 * len(history) >= self._validations and not learning
        return "hopeless" if hopeless else None

    def _scores(self, model: LastStep, stream: int, count: int) -> dict[str, float]:
        answers, targets = [], []
        for first in range(0, count, _DRAWN_TOGETHER):
            x, sums = examples(self.length, _DRAWN_TOGETHER, [self.settings.seed, stream, first])
            answers.append(scored_in_batches(model, x)[:, 0])
            targets.append(sums)
        sums = torch.cat(targets).double()
        errors = (torch.cat(answers) - sums).square()
        return {
            "loss": errors.mean().item(),
            "standard_error": errors.std().item() / math.sqrt(count),
            "constant_loss": (sums - 1).square().mean().item(),
        }


def _network(cell: str, length: int, width: int, layers: int) -> LastStep:
    recurrent = published_layers(cell, (2, width, layers), length)
    return LastStep(recurrent, nn.Linear(recurrent.output_size, 1), length)


def _trial(folder: Folder, task: Adding, rate: float) -> trials.Trial:
    return trials.Trial(folder.path / f"{name_of(task.cell)}-T{task.length}-lr{rate:g}", "adding")


def _search(
    folder: Folder, task: Adding, rates: list[float], group: ProcessGroup, quiet: bool
) -> float | None:
    """The first rate that solves the task."""
    for rate in rates:
        result = _trial(folder, task, rate).train(
            task.cell, task.record(rate), task, task.recipe(rate), group, quiet
        )
        if result["status"] == "solved":
            return rate
    return None


def _summary(found: list[trials.Result]) -> list[dict[str, Any]]:
    """For each length and cell, the trial that is best on validation."""
    groups: dict[tuple[int, str], list[trials.Result]] = {}
    for trial in found:
        groups.setdefault((trial["length"], trial["cell"]), []).append(trial)
    rows = []
    for _, group in sorted(groups.items()):
        best = min(group, key=_rank)
        rows.append(
            {name: best[name] for name in ("length", "cell", "status")}
            | {"test_mse": best["test"] and best["test"]["loss"], "learning_rate": best["learning_rate"]}
            | {"rates_tried": len(group), "steps": best["steps_taken"], "budget": best["steps"]}
            | {name: best[name] for name in ("seconds", "cpu_seconds", "trial")}
        )
    return rows


def _rank(trial: trials.Result) -> tuple[bool, float]:
    return trial["status"] != "solved", trial["best"]["valid_loss"] if trial["best"] else math.inf
