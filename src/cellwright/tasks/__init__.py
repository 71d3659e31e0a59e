"""Tasks: each has a model, a loss, its metrics and its predictions."""

import os

from cellwright.tasks.lm import LanguageModel
from cellwright.training.errors import RunError
from cellwright.training.run import Run

__all__ = ["load"]

_OPENERS = {"lm": LanguageModel.open}


def load(run: str | os.PathLike[str]) -> LanguageModel:
    """Open a run folder as a trained model with its vocabulary, on the CPU. No code in it is executed."""
    folder = Run(run)
    task = str(folder.read_record().get("task"))
    if task not in _OPENERS:
        raise RunError(f"{run}: holds a model for the unknown task {task!r}; upgrade cellwright")
    return _OPENERS[task](folder)
