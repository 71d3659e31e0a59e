"""The interfaces of trained models. Each prepares its inputs with tensors, and calls the task's network."""

import importlib
from typing import Any

from cellwright.export.interface import Interface, Wishes

FORMAT = 1  # of the metadata


def task_interface(model: Any, wishes: Wishes) -> Interface:
    interface = importlib.import_module(f"{__name__}.{model.task}").interface(model, wishes)
    interface.metadata = {"format": FORMAT, "task": model.task, **interface.metadata}
    return interface
