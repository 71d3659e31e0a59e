"""The interfaces of trained models. Each prepares its inputs with tensors, and calls the task's network."""

from collections.abc import Callable
from typing import Any

from cellwright.export.interface import ExportOptions, Interface
from cellwright.export.tasks.classify import class_interface
from cellwright.export.tasks.forecast import ForecastInterface
from cellwright.export.tasks.lm import LanguageInterface
from cellwright.export.tasks.tag import TagInterface

FORMAT = 1  # of the metadata

_INTERFACES: dict[str, Callable[[Any, ExportOptions], Interface]] = {
    "lm": LanguageInterface,
    "tag": TagInterface,
    "classify": class_interface,
    "forecast": ForecastInterface,
}


def task_interface(model: Any, options: ExportOptions) -> Interface:
    interface = _INTERFACES[model.task](model, options)
    interface.metadata = {"format": FORMAT, "task": model.task, **interface.metadata}
    return interface
