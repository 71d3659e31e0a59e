"""An experiment's output folder: the settings that it began with, its results, its plots and its runs."""

import os
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

import filelock

from cellwright import plots
from cellwright.errors import RunError, flag
from cellwright.training.run import Run
from cellwright.version import __version__

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT_VERSION = 1
# What a record means by its silence, where that is not today's default.
_BEFORE_THEY_WERE_OPTIONS: dict[str, Any] = {"optimizer": "adamw", "chrono": False}

RECORD, RESULTS = "experiment.json", "results.json"
_LOCK, _PARTIAL = ".lock", ".partial"
# The settings that hold a digest of a file.
_FILES = {
    "data": "data",
    "train": "training data",
    "valid": "validation data",
    "test": "test data",
    "vectors": "vectors",
}


class Folder:
    """Several processes may share one. `run` reads and writes its files."""

    def __init__(self, path: str | os.PathLike[str], experiment: str) -> None:
        self.run, self.experiment = Run(path), experiment
        self.path = self.run.folder
        self.lock = filelock.FileLock(self.path / _LOCK)  # reentrant

    def begin(self, settings: Mapping[str, Any], given: Collection[str] = ()) -> dict[str, Any]:
        """Make the folder, or check that it began with these settings, and return those that it stores.

        They are JSON values by option. An option that is newer than the folder counts only if it is `given`.
        """
        names = {path.name for path in self.path.glob("*")}
        if self.path.is_file() or (RECORD not in names and names - {_LOCK, _PARTIAL}):
            raise RunError(f"{self.path}: exists and is no experiment's; give --out a new or empty folder")
        self.path.mkdir(parents=True, exist_ok=True)
        if RECORD not in names:  # a run in progress may hold the lock for long
            record = {"experiment": self.experiment, "cellwright": __version__, "settings": settings}
            with self.lock:
                if not self.run.has(RECORD):
                    self.run.write_json(RECORD, {"format_version": FORMAT_VERSION, **record})
        began = self.settings()
        stored = _BEFORE_THEY_WERE_OPTIONS | began
        for name, value in settings.items():
            if (name in stored or name in given) and _listed(stored.get(name)) != _listed(value):
                change = f"{flag(name)} {stored.get(name)}, not {value}"
                other = f"other {_FILES[name]}" if name in _FILES else change
                raise RunError(f"{self.path}: began with {other}; give the same to resume, or change --out")
        return began

    def settings(self) -> dict[str, Any]:
        with self.run.reading(RECORD):
            record = self.run.read_json(RECORD)
            if record["format_version"] != FORMAT_VERSION:
                raise RunError(f"{self.path / RECORD}: has a format that is too new; upgrade cellwright")
            if record["experiment"] != self.experiment:
                raise RunError(f"{self.path}: belongs to `experiment {record['experiment']}`; change --out")
            return dict(record["settings"])

    def finish(self, results: Mapping[str, Any], pictures: Mapping[str, "Figure"] | None = None) -> None:
        """Write results.json, and each picture as NAME.png."""
        drawn = {f"{name}.png": plots.render(picture) for name, picture in (pictures or {}).items()}
        with self.lock:
            self.run.write_json(RESULTS, results)
            for name, content in drawn.items():
                self.run.write(name, content)


def _listed(value: Any) -> list[Any]:
    """A repeatable option is the same with one value alone as with a list of it."""
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]
