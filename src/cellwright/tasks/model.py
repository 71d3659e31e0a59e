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
from cellwright.training.task import Adapts, Task

PathLike = str | os.PathLike[str]

_CHANGEABLE = "epochs", "patience", "vectors"  # when a run is resumed; a file may move, but not change
_NOT_INHERITED = "epochs", "patience", "batch_size", "vectors", "sheet"  # by --from: they suited other data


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
    # The settings that give the weights their shape or meaning, and so cannot change with --from.
    architecture: ClassVar[tuple[str, ...]] = ("layers", "hidden_size", "embedding_size")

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
        settings, schema = cls._stored(
            run, *cls._read_run(run), None if cell is None else cells.resolve(cell)
        )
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
        there is none. `start_from` names a run whose weights and settings the new one begins with.
        `encoding` is UTF-8 by default, or that of the resumed run. `device` is "cpu" or "cuda"; by default
        a GPU is used if there is one.
        """
        for data in file, "" if valid is None else valid:
            if not isinstance(data, str | os.PathLike):
                raise InputError(f"training reads files, and got a {type(data).__name__}; save it as one")
        if max_steps is not None:
            check("max_steps", max_steps, POSITIVE)
        if resume and overwrite:
            raise InputError("--resume keeps a run and --overwrite discards it: give only one of them")
        options, run, group = cls._checked(options), Run(out), ProcessGroup(device)
        source = None if start_from is None else Run(start_from)
        if source and source.folder.resolve() == run.folder.resolve():
            raise InputError(f"--out {out}: would replace the run that --from reads; give a new folder")
        group.by_leader(lambda: run.check_free(resume or overwrite))  # before the slow reading
        record, schema = group.by_leader(lambda: cls._to_resume(run, source) if resume else (None, None))
        earlier, origin = None, None
        if record:
            stored, schema = cls._stored(run, record, schema, options.get("cell"))
            settings = cls._resumed_settings(run, stored, preset, options)
            earlier = None if schema is None else Earlier(stored, schema, True)
            with run.reading():
                encoding = encoding or record["data"]["train"].get("encoding")
        elif source:
            earlier, origin = cls._open_origin(source, options.get("cell"), group)
            settings = cls._inherited_settings(source, earlier.settings, preset, options)
        else:
            settings = cls.settings_type.choose(preset, options)
        given = {*(declared(cls.settings_type) if record else options), *settings.of_preset(preset)}

        files = Files(Path(file), None if valid is None else Path(valid), encoding or "utf-8")
        prepared = cls.prepare(files, settings, given, earlier)
        if not record:
            refuse_unused(options, prepared)
        model = cls._untrained(prepared.settings, prepared.schema)  # a faulty cell fails before any writing
        if earlier and origin:
            model._start_from(origin, prepared, earlier.settings, given)
        sources = _describe_data(files, prepared)
        if len({json.dumps([role["sha256"] for role in own.values()]) for own in group.gather(sources)}) > 1:
            raise InputError(f"{file}: the processes read different data; give each machine the same files")
        note(prepared.summary, quiet or not group.leads)
        with torch.random.fork_rng(devices=[]), ExitStack() as held:

            def begin() -> None:
                held.enter_context(run.writing(resume or overwrite))
                cls._write_record(run, prepared, sources, source, resuming=bool(record))

            group.by_leader(begin)
            loop = Loop(prepared.task, prepared.settings, run, quiet, group)
            if origin is not None:
                loop.learner.start_from(model.network.state_dict())
            try:
                loop.train(max_steps)
                loop.refit()
            except (KeyboardInterrupt, Diverged):
                if group.leads:  # the others may have gone
                    loop.draw_curve()
                raise
            group.by_leader(loop.draw_curve)
            group.by_leader(lambda: run.load_weights(model.network))
        model._share_weights(group)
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
    def _write_record(
        cls, run: Run, prepared: Prepared, data: dict[str, Any], source: Run | None, resuming: bool
    ) -> None:
        if resuming:
            run.check_same_data(data, hashed_as_bytes=prepared.digests is None)
            run.checkpoint_to_resume()  # a run that cannot go on keeps its record as it is
        if resuming and run.has(cls.schema_file):
            run.amend_record({name: getattr(prepared.settings, name, None) for name in _CHANGEABLE}, data)
        else:
            run.clear(cls.schema_file)
            files = {cls.schema_file: prepared.schema}
            run.write_record(cls.task, asdict(prepared.settings), data, files, source)

    @classmethod
    def _read_run(cls, run: Run, cure: str = "give a run of this task") -> tuple[dict[str, Any], Any]:
        """Its record and schema, as stored. A run that was killed as it began has no schema."""
        record = run.read_record()
        with run.reading():
            if record["task"] != cls.task:
                raise RunError(f"{run.folder}: holds a run of `train {record['task']}`; {cure}")
        has_begun = any(map(run.has, (cls.schema_file, LAST, BEST)))
        return record, run.read_task_file(cls.schema_file) if has_begun else None

    @classmethod
    def _stored(cls, run: Run, record: dict[str, Any], schema: Any, cell: str | None) -> tuple[Settings, Any]:
        """Its settings and schema in today's format."""
        with run.reading():
            fields = record["settings"]
            if schema is not None and record["format_version"] < FORMAT_VERSION:
                fields, schema = cls.migrated(record["format_version"], fields, schema)
            stored = cls.settings_type(**fields)
        return replace(stored, cell=stored_cell(run.folder, stored.cell, cell, stored.dropout)), schema

    @classmethod
    def _to_resume(cls, run: Run, source: Run | None) -> tuple[dict[str, Any] | None, Any]:
        """As `_read_run`, or two Nones if the run is to be begun."""
        if not run.exists():
            return None, None
        record, schema = cls._read_run(run, "change --out")
        if source and not record.get("from"):
            raise RunError(f"{run.folder}: did not begin from another run; leave out --from, or change --out")
        if record.get("from") and not run.has(LAST) and run.checkpoint_to_resume() is None:
            if source is None:
                raise RunError(f"{run.folder}: has no checkpoint yet; repeat its command, with --from")
            return None, None
        return record, schema

    @classmethod
    def _open_origin(cls, source: Run, cell: str | None, group: ProcessGroup) -> tuple[Earlier, Self]:
        """The run that --from names, and its model. Only the first process needs its folder."""
        record, schema = group.by_leader(
            lambda: cls._read_run(source, f"give --from one of `train {cls.task}`")
        )
        settings, schema = cls._stored(source, record, schema, cell)
        with source.reading(cls.schema_file):
            model = cls._untrained(settings, schema)
        group.by_leader(lambda: source.load_weights(model.network))
        model._share_weights(group)
        return Earlier(settings, schema, False), model

    def _share_weights(self, group: ProcessGroup) -> None:
        if group.size > 1:
            self.network.load_state_dict(group.by_leader(self.network.state_dict))

    def _start_from(self, origin: Self, prepared: Prepared, stored: Settings, given: set[str]) -> None:
        """What is not inherited begins as in any run with this seed."""
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(prepared.settings.seed)
            self.network.load_state_dict(prepared.task.build_model().state_dict())
            try:
                self.inherit(origin)
            except RuntimeError as error:  # PyTorch's word for weights of another shape
                changed = [
                    name for name in given if getattr(prepared.settings, name) != getattr(stored, name)
                ]
                cure = (
                    f"check {', '.join(map(flag, sorted(changed)))}" if changed else "give data of its kind"
                )
                raise InputError(f"--from: that run's weights do not fit this model; {cure}") from error
            if isinstance(prepared.task, Adapts):
                prepared.task.adapt(self.network)

    @classmethod
    def _inherited_settings(
        cls, source: Run, stored: Settings, preset: str | None, options: dict[str, Any]
    ) -> Settings:
        asked = {**stored.of_preset(preset), **options}
        asked.pop("cell", None)  # `stored` has it
        if asked.get("vectors"):
            raise InputError(
                f"--vectors: has no effect, as {source.folder} gives the embedding; leave it out"
            )
        for name in cls.architecture:
            if name in asked and asked[name] != (value := getattr(stored, name)):
                own = f"the default {flag(name)}" if value is None else f"{flag(name)} {value}"
                raise InputError(
                    f"{flag(name)} {asked[name]}: the network comes from {source.folder}, which has {own}; "
                    "leave out the option, or --from"
                )
        fields = declared(cls.settings_type)
        return replace(
            stored, **{name: fields[name].default for name in _NOT_INHERITED if name in fields} | asked
        )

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
