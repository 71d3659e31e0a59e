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
from cellwright.errors import Diverged, ExportError, InputError, RunError, flag
from cellwright.interface import ExportOptions, Interface
from cellwright.tasks.naive_dropout import stored_cell
from cellwright.tasks.settings import cells
from cellwright.tasks.settings.base import Settings
from cellwright.training.display import note
from cellwright.training.loop import Loop
from cellwright.training.options import POSITIVE, as_lists, check, declared, refuse_unknown
from cellwright.training.process_group import ProcessGroup
from cellwright.training.run import BEST, FORMAT_VERSION, LAST, Run
from cellwright.training.task import Task

PathLike = str | os.PathLike[str]

_CHANGEABLE = "epochs", "patience", "vectors"  # when a run is resumed; a file may move, but not change


class Files(NamedTuple):
    train: Path
    valid: Path | None
    encoding: str


class Earlier(NamedTuple):
    """The run that training goes on from, in today's format."""

    settings: Any
    schema: Any
    resuming: bool  # on the same data, which is read by that schema; otherwise new data may extend it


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
    def prepare(
        cls, files: Files, settings: Any, given: set[str], earlier: Earlier | None = None
    ) -> Prepared:
        """Read the files. Settings named in `given` were asked for, and must not be fitted to the data."""

    @abstractmethod
    def evaluate(self, file: PathLike, *, encoding: str = "utf-8") -> dict[str, Any]:
        """Scores by name. A value is a number, or a table as {row: {column: number}}."""

    @abstractmethod
    def predict_file(self, file: PathLike, *, encoding: str = "utf-8") -> Iterator[str]:
        """The lines that `cellwright predict` prints."""

    def interface(self, options: ExportOptions) -> Interface:
        """What its ONNX file takes and returns."""
        raise ExportError(f"a model of {self.task} has no ONNX form")

    @classmethod
    def migrated(cls, version: int, settings: dict[str, Any], schema: Any) -> tuple[dict[str, Any], Any]:
        """A run's settings and schema, as JSON, from an older format version to today's."""
        return settings, schema

    def inherit(self, earlier: Self) -> None:
        """Take an earlier model's weights. A task whose schema can grow matches rows by their names."""
        self.network.load_state_dict(earlier.network.state_dict())

    @classmethod
    def open(cls, run: Run, cell: cells.Cell | None = None) -> Self:
        settings, schema = cls._stored(run, run.read_record(), None if cell is None else cells.resolve(cell))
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
        start_from: PathLike | None = None,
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
        earlier, origin = None, None
        if record:
            stored, schema = group.by_leader(lambda: cls._stored(run, record, options.get("cell")))
            settings = cls._resumed_settings(run, stored, preset, options)
            earlier = None if schema is None else Earlier(stored, schema, True)
            with run.reading():
                encoding = encoding or record["data"]["train"].get("encoding")
        elif start_from is not None:
            source = Run(start_from)
            earlier = Earlier(*cls._stored(source, source.read_record(), options.get("cell")), False)
            origin = cls.open(source, options.get("cell"))
            settings = replace(earlier.settings, **{**earlier.settings.of_preset(preset), **options})
        else:
            settings = cls.settings_type.choose(preset, options)
        given = {*(declared(cls.settings_type) if record else options), *settings.of_preset(preset)}

        files = Files(Path(file), None if valid is None else Path(valid), encoding or "utf-8")
        prepared = cls.prepare(files, settings, given, earlier)
        if not record:
            refuse_unused(options, prepared)
        model = cls._untrained(prepared.settings, prepared.schema)  # a faulty cell fails before any writing
        if origin is not None:
            model.inherit(origin)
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
            if origin is not None:
                for network in loop.learner.model, loop.learner.result:
                    network.load_state_dict(model.network.state_dict())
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
        options = as_lists({name: _plain(value) for name, value in options.items()}, cls.settings_type)
        cell = options.pop("cell", None)
        return options if cell is None else options | {"cell": cells.resolve(cell)}

    @classmethod
    def _write_record(cls, run: Run, prepared: Prepared, data: dict[str, Any], resuming: bool) -> None:
        if resuming:
            run.check_same_data(data)
            run.checkpoint_to_resume()  # a run that cannot go on keeps its record as it is
        if resuming and run.has(cls.schema_file):
            run.amend_record({name: getattr(prepared.settings, name, None) for name in _CHANGEABLE}, data)
        else:
            run.clear(cls.schema_file)
            run.write_record(cls.task, asdict(prepared.settings), data, {cls.schema_file: prepared.schema})

    @classmethod
    def _stored(cls, run: Run, record: dict[str, Any], cell: str | None) -> tuple[Settings, Any]:
        with run.reading():
            if record["task"] != cls.task:
                raise RunError(f"{run.folder}: holds a run of `train {record['task']}`; change --out")
            # A run that was killed as it began has neither a schema nor a checkpoint.
            has_begun = any(map(run.has, (cls.schema_file, LAST, BEST)))
            fields, schema = record["settings"], run.read_task_file(cls.schema_file) if has_begun else None
            if has_begun and record["format_version"] < FORMAT_VERSION:
                fields, schema = cls.migrated(record["format_version"], fields, schema)
            stored = cls.settings_type(**fields)
        return replace(stored, cell=stored_cell(run.folder, stored.cell, cell, stored.dropout)), schema

    @classmethod
    def _resumed_settings(
        cls, run: Run, stored: Settings, preset: str | None, options: dict[str, Any]
    ) -> Settings:
        """The run's own settings. Only how long it goes on, and where its files are, may change."""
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
