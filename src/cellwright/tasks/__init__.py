"""Tasks: each has settings, a network, a loss, its metrics and its predictions."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from cellwright.errors import RunError
from cellwright.tasks.settings.cells import Cell

if TYPE_CHECKING:
    from cellwright.tasks.model import Model
    from cellwright.tasks.settings.base import Settings

__all__ = ["load", "model_class", "settings_class"]

MODELS = {
    "lm": "LanguageModel",
    "tag": "Tagger",
    "classify": "Classifier",
    "regress": "Regressor",
    "forecast": "Forecaster",
}


def model_class(task: str) -> "type[Model]":
    return getattr(importlib.import_module(f"cellwright.tasks.{task}"), MODELS[task])


def settings_class(task: str) -> "type[Settings]":
    """Unlike the model's class, this loads without torch."""
    return importlib.import_module(f"cellwright.tasks.settings.{task}").Settings


def load(run: str | os.PathLike[str], cell: Cell | None = None) -> Any:
    """Open a run folder as a trained model, on the CPU, ready for `predict`.

    No code in the folder is executed, and none that it names. A run trained with a user's own cell needs
    `cell` again: its class, or "FILE.py:CLASS".
    """
    from cellwright.training.run import Run

    folder = Run(run)
    task = str(folder.read_record().get("task"))
    if task not in MODELS:
        raise RunError(f"{run}: holds a model for the unknown task {task!r}; upgrade cellwright")
    return model_class(task).open(folder, cell)
