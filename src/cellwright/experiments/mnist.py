"""Images read pixel by pixel, in order or permuted (Le et al. 2015; Li et al. 2018)."""

import hashlib
import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from cellwright.data.idx import Images, read_images
from cellwright.errors import InputError, require
from cellwright.experiments import trials
from cellwright.experiments.entrants import name_of, resolved
from cellwright.experiments.figures import draw_mnist
from cellwright.experiments.folder import Folder
from cellwright.experiments.last_step import LastStep, published_layers, scored_in_batches
from cellwright.experiments.settings.trials import MnistSettings
from cellwright.layers import DeepIndRNN
from cellwright.layers.deep_indrnn.norm import SequenceNorm
from cellwright.tasks.settings.cells import Cell
from cellwright.training.process_group import ProcessGroup, refuse_torchrun
from cellwright.training.progress import Row
from cellwright.training.recipe import Recipe
from cellwright.training.task import Outcome, State

CELLS = "irnn", "lstm", "indrnn"

# The rates of each optimiser: for the cells named, and for any other.
_RATES = {
    "adamw": ({"irnn": 5e-5, "indrnn": 2e-3}, 1e-3),
    "muon": ({"irnn": 4e-3}, 3e-3),
    "sgd": ({"irnn": 1e-8}, 1e-2),  # Le et al.'s
}
_PAPER_RATES = {"irnn": 1e-5, "indrnn": 2e-4}
_EPOCHS, _OTHER_EPOCHS = {"irnn": 48, "indrnn": 4}, 9
_LEAST_VALIDATIONS = 10
_RENEWING_IMAGES = 512
_PAPER_PATIENCE = 100  # epochs


def run(
    data: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    cells: Cell | Iterable[Cell] = CELLS,
    paper: bool = False,
    device: str | None = None,
    quiet: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Train each cell on the IDX files in the folder `data`, and return what `out`/results.json then holds.

    `options` are fields of `MnistSettings`. The same call resumes; one with other cells adds to the results.
    """
    refuse_torchrun("experiment mnist")
    settings, group = MnistSettings.choose(paper, options), ProcessGroup(device)
    train, test = _read(Path(data))
    most = len(train.labels) - settings.batch_size
    expected = f"fewer, to leave a batch of the {len(train.labels):,} training images"
    require(settings.held_out <= most, "held_out", settings.held_out, expected)
    folder = Folder(out or default_folder(settings.permuted), "mnist")
    planned = []
    for cell in resolved(cells):
        task = Pixels(cell, _completed(settings, cell), train, test)
        record = asdict(task.settings) | task.shape._asdict()
        trial = trials.Trial(folder.path / name_of(cell), "mnist")
        task.build_model()  # a faulty cell fails before any training
        planned.append((trial, cell, record, task))
    if options.get("dropout") and all(task.settings.layers == 1 for *_, task in planned):
        raise InputError(f"--dropout {settings.dropout}: acts between layers; give --layers 2 or more")
    folder.begin({"permuted": settings.permuted, "data": _digest(train, test)})
    for trial, cell, record, _ in planned:
        trial.check(cell, record)
    for trial, cell, record, task in planned:
        trial.train(cell, record, task, task.recipe(), group, quiet)
    with folder.lock:
        results: dict[str, Any] = {
            "experiment": "mnist",
            "permuted": settings.permuted,
            "trials": trials.finished_trials(folder),
        }
        results["summary"] = [_summary(trial) for trial in results["trials"]]
        folder.finish(results, {"mnist": draw_mnist(results)})
    return results


def default_folder(permuted: bool) -> Path:
    return Path("runs", "permuted-mnist" if permuted else "mnist")


def load(trial: str | os.PathLike[str], cell: Cell | None = None) -> LastStep:
    """The network in a trial's folder, such as runs/mnist/indrnn. It maps `as_sequences` to logits."""

    def build(cell: str, stored: dict[str, Any]) -> LastStep:
        shape = Shape(*(stored[name] for name in Shape._fields))
        settings = MnistSettings(**{name: stored[name] for name in ("hidden_size", "layers", "dropout")})
        return _network(cell, shape, settings)

    return trials.Trial(trial, "mnist").open(build, cell)


def as_sequences(pixels: np.ndarray, permuted: bool = False) -> Tensor:
    """Bytes shaped (images, rows, columns) as values from 0 to 1, shaped (time, images, 1)."""
    steps = pixels.reshape(len(pixels), -1).T
    if permuted:  # the legacy generator, whose stream NumPy has frozen
        steps = steps[np.random.RandomState(0).permutation(len(steps))]
    return torch.from_numpy(np.ascontiguousarray(steps[..., None] / np.float32(255)))


class Shape(NamedTuple):
    length: int
    classes: int
    training_images: int


class Pixels:
    item_name, criterion = "images", "error"

    def __init__(self, cell: str, settings: MnistSettings, train: Images, test: Images) -> None:
        self.cell, self.settings, self._train, self._test = cell, settings, train, test
        order = np.random.default_rng(settings.seed).permutation(len(train.labels))
        self.held_out, self._kept = np.split(order, [settings.held_out])
        self.shape = Shape(train.pixels[0].size, int(train.labels.max()) + 1, len(self._kept))
        # The loop's epoch is the stretch between two validations, which a short run needs within one pass.
        self._steps_per_pass = len(self._kept) // settings.batch_size
        assert settings.epochs
        steps = math.ceil(settings.epochs * self._steps_per_pass)
        self.steps_per_epoch = math.ceil(steps / max(_LEAST_VALIDATIONS, math.ceil(settings.epochs)))
        self._validations = math.ceil(steps / self.steps_per_epoch)

    def recipe(self) -> Recipe:
        settings = self.settings
        assert settings.learning_rate and settings.optimizer
        recipe = Recipe(
            epochs=self._validations,
            patience=None,
            optimizer=settings.optimizer,
            learning_rate=settings.learning_rate,
            clip=1.0,
            schedule="linear",
            averaging=0,  # batch norm's statistics would not fit the averaged weights
            precision=settings.precision,
            seed=settings.seed,
        )
        if settings.schedule == "linear":
            return recipe
        plateau = _PAPER_PATIENCE * self._steps_per_pass
        return replace(recipe, schedule="steps", decay=5, plateau_steps=plateau, weight_decay=1e-4)

    def build_model(self) -> LastStep:
        return _network(self.cell, self.shape, self.settings)

    def batches(self, epoch: int, first: int, share: slice) -> Iterator[tuple[Tensor, Tensor]]:
        size, order = self.settings.batch_size, None
        for step in range(epoch * self.steps_per_epoch + first, (epoch + 1) * self.steps_per_epoch):
            passes, place = divmod(step, self._steps_per_pass)
            if order is None or place == 0:
                order = np.random.default_rng([self.settings.seed, passes]).permutation(self._kept)
            yield self._examples(self._train, order[place * size : (place + 1) * size][share])

    def outcome(self, model: nn.Module, batch: tuple[Tensor, Tensor], state: State) -> Outcome:
        x, labels = batch
        loss = cross_entropy(model(x).float(), labels)
        return Outcome(loss, len(labels), loss.item() * len(labels), len(labels))

    def validate(self, model: LastStep) -> dict[str, float]:
        self._renew_statistics(model)
        return self._scores(model, self._train, self.held_out)

    def test(self, model: Any) -> dict[str, float]:
        return self._scores(model, self._test, np.arange(len(self._test.labels)))

    def verdict(self, history: list[Row]) -> None:
        return None

    def _renew_statistics(self, model: LastStep) -> None:
        """Batch norm's running statistics trail the weights, and a long memory adds up their error."""
        norms = {norm: norm.momentum for norm in model.modules() if isinstance(norm, SequenceNorm)}
        if not norms:
            return
        x, device = (
            self._examples(self._train, self._kept[:_RENEWING_IMAGES])[0],
            next(model.parameters()).device,
        )
        for count, batch in enumerate(x.split(self.settings.batch_size, 1), 1):
            for norm in norms:
                norm.train().momentum = 1 / count  # a plain mean over the batches
            model(batch.to(device))
        for norm, momentum in norms.items():
            norm.eval().momentum = momentum

    def _examples(self, images: Images, chosen: np.ndarray) -> tuple[Tensor, Tensor]:
        labels = torch.from_numpy(images.labels[chosen]).long()
        return as_sequences(images.pixels[chosen], self.settings.permuted), labels

    def _scores(self, model: LastStep, images: Images, chosen: np.ndarray) -> dict[str, float]:
        x, labels = self._examples(images, chosen)
        logits = scored_in_batches(model, x)
        accuracy = (logits.argmax(-1) == labels).sum().item() / len(labels)
        return {"loss": cross_entropy(logits, labels).item(), "accuracy": accuracy, "error": 1 - accuracy}


def _network(cell: str, shape: Shape, settings: MnistSettings) -> LastStep:
    width, layers, dropout = settings.hidden_size, settings.layers or 1, settings.dropout
    recurrent: nn.Module
    if cell == "indrnn":
        recurrent = DeepIndRNN(
            1, width, layers, norm="sequence", dropout=dropout, max_steps=shape.length, max_gain=5
        )
    else:
        between = dropout if layers > 1 else 0
        recurrent = published_layers(cell, (1, width, layers), shape.length, settings.chrono, dropout=between)
    return LastStep(
        recurrent, nn.Linear(recurrent.output_size, shape.classes), shape.length, settings.optimizer == "muon"
    )


def _completed(settings: MnistSettings, cell: str) -> MnistSettings:
    optimizer = settings.optimizer or ("adamw" if cell == "indrnn" else "muon")
    rates, other_rate = _RATES[optimizer]
    rates = rates | (_PAPER_RATES if (settings.schedule, optimizer) == ("paper", "adamw") else {})
    return replace(
        settings,
        layers=settings.layers or (6 if cell == "indrnn" else 1),
        epochs=settings.epochs or _EPOCHS.get(cell, _OTHER_EPOCHS),
        optimizer=optimizer,
        learning_rate=settings.learning_rate or rates.get(cell, other_rate),
    )


def _read(data: Path) -> tuple[Images, Images]:
    train, test = read_images(data, "train"), read_images(data, "t10k")
    if train.pixels.shape[1:] != test.pixels.shape[1:] or test.labels.max() > train.labels.max():
        raise InputError(
            f"{data}: the test images differ from the training images in size or in their classes; "
            "give four files of one data set"
        )
    return train, test


def _digest(*parts: Images) -> str:
    digest = hashlib.sha256()
    for array in (array for part in parts for array in part):
        digest.update(array.data)
    return f"sha256:{digest.hexdigest()[:16]}"


def _summary(trial: trials.Result) -> dict[str, Any]:
    return {name: trial[name] for name in ("cell", "layers", "parameters", "learning_rate", "status")} | {
        "epochs": trial["steps_taken"] * trial["batch_size"] / trial["training_images"],
        "seconds": trial["seconds"],
        "cpu_seconds": trial["cpu_seconds"],
        "valid_accuracy": trial["best"] and trial["best"]["valid_accuracy"],
        "test_accuracy": trial["test"] and trial["test"]["accuracy"],
    }
