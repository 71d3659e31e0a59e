"""What the trained models of all tasks share, and the way from a user's files to one."""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import nn

from cellwright.data.text import digest
from cellwright.errors import Diverged, InputError, RunError, flag
from cellwright.tasks.naive_dropout import stored_cell
from cellwright.tasks.settings import cells
from cellwright.tasks.settings.base import Settings
from cellwright.training.display import note
from cellwright.training.loop import Loop
from cellwright.training.options import POSITIVE, check, declared, refuse_unknown
from cellwright.training.process_group import ProcessGroup
from cellwright.training.run import Run
from cellwright.training.task import Task

PathLike = str | os.PathLike[str]

_CHANGEABLE = "epochs", "patience", "vectors"  # when a run is resumed; a file may move, but not change


class Files(NamedTuple):
    train: Path
    valid: Path | None
    encoding: str


class Prepared(NamedTuple):
    task: Task
    settings: Any  # with whatever was left to the data filled in; preparing with these changes nothing more
    schema: Any  # as JSON, all else that the data decided: vocabulary, labels, scaling
    summary: str  # a line on what was read
    digests: dict[str, str] | None = None  # by role; by default, those of the files' bytes
    unused: Mapping[str, str] = {}  # the options that these files leave without effect, and why


class Model(ABC):
    """`network` is an ordinary module, and may be moved to another device."""

    task: ClassVar[str]
    settings_type: ClassVar[type[Settings]]
    schema_file: ClassVar[str] = "schema.json"

    network: nn.Module

    @abstractmethod
    def __init__(self, settings: Any, schema: Any) -> None:
        """An untrained model."""

    @classmethod
    @abstractmethod
    def prepare(cls, files: Files, settings: Any, given: set[str]) -> Prepared:
        """Read the files. Settings named in `given` were asked for, and must not be fitted to the data."""

    @abstractmethod
    def evaluate(self, file: PathLike, *, encoding: str = "utf-8") -> dict[str, Any]:
        """Scores by name. A value is a number, or a table as {row: {column: number}}."""

    @abstractmethod
    def predict_file(self, file: PathLike, *, encoding: str = "utf-8") -> Iterator[str]:
        """The lines that `cellwright predict` prints."""

    @classmethod
    def open(cls, run: Run, cell: cells.Cell | None = None) -> Self:
        settings = cls._stored_settings(run, run.read_record(), None if cell is None else cells.resolve(cell))
        schema = run.read_task_file(cls.schema_file)
        with run.reading(cls.schema_file):
            model = cls._untrained(settings, schema)
        run.load_weights(model.network)
        return model

    @classmethod
    def train(
        cls,
        file: PathLike,
        out: PathLike,
        *,
        valid: PathLike | None = None,
        preset: str | None = None,
        encoding: str | None = None,
        max_steps: int | None = None,
        resume: bool = False,
        overwrite: bool = False,
        quiet: bool = False,
        device: str | None = None,
        **options: Any,
    ) -> Self:
        """Train on `file` into the run folder `out`, and return the model that is best on validation.

        `options` are fields of the task's `Settings`, and override the preset; `cell` may also be a class.
        Without `valid`, part of `file` is held out. `resume` continues the run in `out`, or begins it if
        there is none. `encoding` is UTF-8 by default, or that of the resumed run. `device` is "cpu" or
        "cuda"; by default a GPU is used if there is one.
        """
        for data in file, "" if valid is None else valid:
            if not isinstance(data, str | os.PathLike):
                raise InputError(f"training reads files, and got a {type(data).__name__}; save it as one")
        if max_steps is not None:
            check("max_steps", max_steps, POSITIVE)
        if resume and overwrite:
            raise InputError("--resume keeps a run and --overwrite discards it: give only one of them")
        options, run, group = cls._checked(options), Run(out), ProcessGroup(device)
        group.by_leader(lambda: run.check_free(resume or overwrite))  # before the slow reading
        record = group.by_leader(lambda: run.read_record() if resume and run.exists() else None)
        if record:
            settings = cls._resumed_settings(run, record, preset, options)
            with run.reading():
                encoding = encoding or record["data"]["train"].get("encoding")
        else:
            settings = cls.settings_type.choose(preset, options)
        given = {*(declared(cls.settings_type) if record else options), *settings.of_preset(preset)}

        files = Files(Path(file), None if valid is None else Path(valid), encoding or "utf-8")
        prepared = cls.prepare(files, settings, given)
        if not record:
            refuse_unused(options, prepared)
        model = cls._untrained(prepared.settings, prepared.schema)  # a faulty cell fails before any writing
        sources = _describe_data(files, prepared)
        if len({json.dumps([role["sha256"] for role in own.values()]) for own in group.gather(sources)}) > 1:
            raise InputError(f"{file}: the processes read different data; give each machine the same files")
        note(prepared.summary, quiet or not group.leads)
        with torch.random.fork_rng(devices=[]), ExitStack() as held:

            def begin() -> None:
                held.enter_context(run.writing(bool(record) or overwrite))
                cls._write_record(run, prepared, sources, resuming=bool(record))

            group.by_leader(begin)
            loop = Loop(prepared.task, prepared.settings, run, quiet, group)
            try:
                loop.train(max_steps)
            except (KeyboardInterrupt, Diverged):
                if group.leads:  # the others may have gone
                    loop.draw_curve()
                raise
            group.by_leader(loop.draw_curve)
            group.by_leader(lambda: run.load_weights(model.network))
        if group.size > 1:
            model.network.load_state_dict(group.by_leader(model.network.state_dict))
        return model

    @classmethod
    def _untrained(cls, settings: Settings, schema: Any) -> Self:
        with torch.random.fork_rng(devices=[]):  # leaves the caller's seed alone
            model = cls(settings, schema)
        model.network.eval()
        return model

    @classmethod
    def _checked(cls, options: dict[str, Any]) -> dict[str, Any]:
        refuse_unknown(options, cls.settings_type, f"train {cls.task}")
        options = {name: _plain(value) for name, value in options.items()}
        cell = options.pop("cell", None)
        return options if cell is None else options | {"cell": cells.resolve(cell)}

    @classmethod
    def _write_record(cls, run: Run, prepared: Prepared, data: dict[str, Any], resuming: bool) -> None:
        if resuming:
            run.check_same_data(data)
            run.check_same_task_file(cls.schema_file, prepared.schema)
            run.checkpoint_to_resume()  # a run that cannot go on keeps its record as it is
        else:
            run.clear(cls.schema_file)
        run.write_record(
            cls.task, asdict(prepared.settings), data, {cls.schema_file: prepared.schema}, resuming
        )

    @classmethod
    def _stored_settings(cls, run: Run, record: dict[str, Any], cell: str | None) -> Settings:
        with run.reading():
            if record["task"] != cls.task:
                raise RunError(f"{run.folder}: holds a run of `train {record['task']}`; change --out")
            stored = cls.settings_type(**record["settings"])
        return replace(stored, cell=stored_cell(run.folder, stored.cell, cell, stored.dropout))

    @classmethod
    def _resumed_settings(
        cls, run: Run, record: dict[str, Any], preset: str | None, options: dict[str, Any]
    ) -> Settings:
        """The run's own settings. Only how long it goes on, and where its files are, may change."""
        stored = cls._stored_settings(run, record, options.get("cell"))
        for name, value in {**stored.of_preset(preset), **options}.items():
            if name not in (*_CHANGEABLE, "cell") and value != getattr(stored, name):
                raise InputError(
                    f"{run.folder}: began with {flag(name)} {getattr(stored, name)}, not {value}; "
                    "resume without the preset and options, or start a new run"
                )
        return replace(stored, **{name: options[name] for name in _CHANGEABLE if name in options})


def _plain(value: Any) -> Any:
    """As JSON can store it."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.item() if isinstance(value, np.generic) else value


def refuse_unused(options: dict[str, Any], prepared: Prepared) -> None:
    for name, reason in {**prepared.settings.unused(), **prepared.unused}.items():
        if options.get(name):  # zero and false ask for nothing
            raise InputError(f"{flag(name)}: has no effect, as {reason}; leave it out")


def _describe_data(files: Files, prepared: Prepared) -> dict[str, Any]:
    paths = {
        "train": files.train,
        "valid": files.valid,
        "vectors": getattr(prepared.settings, "vectors", None),
    }
    data = {
        role: {"path": str(path), "sha256": (prepared.digests or {}).get(role) or digest(Path(path))}
        for role, path in paths.items()
        if path is not None
    }
    data["train"]["encoding"] = files.encoding
    return data
