"""A trial trains one network, in a folder of its own within an experiment's."""

import math
import os
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import filelock
import torch
from torch import nn

from cellwright.errors import Diverged, RunError
from cellwright.experiments.entrants import class_of, identity, name_of
from cellwright.experiments.folder import RECORD, Folder
from cellwright.tasks.settings import cells
from cellwright.training.display import note
from cellwright.training.loop import Loop
from cellwright.training.process_group import ProcessGroup
from cellwright.training.progress import Row
from cellwright.training.recipe import Recipe
from cellwright.training.run import BEST
from cellwright.training.task import Task

Result = dict[str, Any]

_RESULT = "result.json"
_LONG_WAIT = 30  # seconds; validations that are closer together are not all printed


class TrialTask(Task, Protocol):
    def test(self, model: nn.Module) -> dict[str, float]:
        """Scores on data that has steered nothing."""

    def verdict(self, history: list[Row]) -> str | None:
        """Why training ends after these validations, if it does."""


class Trial:
    def __init__(self, path: str | os.PathLike[str], experiment: str) -> None:
        self.folder = Folder(path, f"{experiment} trial")
        self.run, self.name = self.folder.run, self.folder.path.name

    def check(self, cell: str, settings: Mapping[str, Any]) -> None:
        """Raise if the trial has begun with other settings."""
        if self.run.has(RECORD):
            self._begin(cell, settings)

    def _begin(self, cell: str, settings: Mapping[str, Any]) -> None:
        self.folder.begin({"cell": identity(cell), **settings})

    def train(
        self,
        cell: str,
        settings: Mapping[str, Any],
        task: TrialTask,
        recipe: Recipe,
        group: ProcessGroup,
        quiet: bool,
    ) -> Result:
        """Begin, resume, or just return the stored result."""
        self._begin(cell, settings)
        try:
            held = self.folder.lock.acquire(timeout=0)
        except filelock.Timeout:
            raise RunError(f"{self.run.folder}: another process is training here; wait for it") from None
        with held:
            if not self.run.has(_RESULT):
                found = self._train(task, recipe, group, quiet)
                self.run.write_json(_RESULT, {"trial": self.name, "cell": name_of(cell), **settings, **found})
        return self.run.read_json(_RESULT)

    def _train(self, task: TrialTask, recipe: Recipe, group: ProcessGroup, quiet: bool) -> Result:
        loop = Loop(task, recipe, self.run, quiet=True, group=group)
        history, model = loop.progress.history, loop.learner.result

        def until(row: Row) -> bool:
            if len(history) % max(1, recipe.epochs // 10) == 0 or row["seconds"] >= _LONG_WAIT * len(history):
                score = f"{task.criterion} {row[f'valid_{task.criterion}']:.4g}"
                note(f"{self.name}: step {row['step']}/{planned}, validation {score}", quiet)
            return task.verdict(history) is not None

        planned = recipe.epochs * task.steps_per_epoch
        try:
            loop.train(until=until)
            status = task.verdict(history) or "finished"
        except Diverged:
            status = "diverged"
        note(f"{self.name}: {status} at step {loop.progress.step}", quiet)
        result = {
            "status": status,
            "parameters": sum(p.numel() for p in loop.learner.model.parameters() if p.requires_grad),
        }
        result |= {"steps_taken": loop.progress.step, "seconds": loop.progress.total_seconds}
        result |= {"cpu_seconds": loop.progress.cpu_seconds, "best": None, "test": None, "history": history}
        if history:
            self.run.load_weights(model)
            with torch.no_grad():
                scores = task.test(model.eval())
            result["best"] = loop.progress.best(task.criterion)
            result["test"] = {name: score if math.isfinite(score) else None for name, score in scores.items()}
        return result

    def open(self, build: Callable[[str, dict[str, Any]], nn.Module], cell: cells.Cell | None) -> Any:
        """The best network, in eval mode. `build` makes one from the cell and the stored settings."""
        if not self.run.has(RECORD) or not self.run.has(BEST):
            raise RunError(
                f"{self.run.folder}: holds no trained network; give a trial's folder, within --out"
            )
        stored = self.folder.settings()
        own, given = str(stored.get("cell")), None if cell is None else cells.resolve(cell)
        chosen = cells.named_again(self.run.folder, own, given, lambda cell: class_of(name_of(cell)))
        with self.run.reading(RECORD), torch.random.fork_rng(devices=[]):
            network = build(chosen, stored)
        self.run.load_weights(network)
        return network.eval()


def finished_trials(folder: Folder) -> list[Result]:
    """Those of earlier commands too."""
    paths = sorted(folder.path.glob(f"*/{_RESULT}"))
    return [Trial(path.parent, folder.experiment).run.read_json(_RESULT) for path in paths]
