"""A run folder: JSON and safetensors files, each replaced atomically."""

import codecs
import json
import os
import shlex
import sys
import time
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
import safetensors
import safetensors.torch
import torch

from cellwright.errors import CellError, RunError
from cellwright.version import __version__

FORMAT_VERSION = 2

BEST, LAST, CURVE = "best.safetensors", "last.safetensors", "curve.png"
_RECORD, _METRICS = "run.json", "metrics.jsonl"
_LOCK, _PARTIAL = ".lock", ".partial"
_REPLACE_RETRIES = 100

_SIGNS_OF_DAMAGE = (
    *(OSError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError, AssertionError),
    *(RuntimeError, safetensors.SafetensorError),
)

Groups = dict[str, dict[str, torch.Tensor]]


class Run:
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)

    def exists(self) -> bool:
        return self.has(_RECORD)

    def has(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def check_free(self, replace_run: bool) -> None:
        """Raise unless the folder is new or empty, or holds a run that the user asked to change."""
        if self.exists():
            if not replace_run:
                raise RunError(
                    f"{self.folder}: already holds a run; add --resume or --overwrite, or change --out"
                )
            self.read_record()  # another program's run.json is not ours to replace
        elif self.has(LAST) or self.has(BEST):
            raise RunError(
                f"{self.folder}: has checkpoints but no {_RECORD}; restore a copy, or change --out"
            )
        elif self.folder.is_file() or {path.name for path in self.folder.glob("*")} - {_LOCK, _PARTIAL}:
            raise RunError(f"{self.folder}: exists and is not a run; give --out a new or empty folder")

    @contextmanager
    def writing(self, replace_run: bool) -> Iterator[None]:
        """Create the folder, and keep other trainers out of it."""
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            held = filelock.FileLock(self.folder / _LOCK).acquire(timeout=0)
        except filelock.Timeout:
            raise RunError(
                f"{self.folder}: another process is training here; stop it, or choose another --out"
            ) from None
        with held:
            self.check_free(replace_run)
            yield

    def clear(self, *task_files: str) -> None:
        for name in LAST, BEST, CURVE, _METRICS, *task_files:
            (self.folder / name).unlink(missing_ok=True)

    def write_record(
        self,
        task: str,
        settings: dict[str, Any],
        data: dict[str, Any],
        files: dict[str, Any],
        source: "Run | None",
    ) -> None:
        """`files` are the task's own, as JSON values by name. `source` gave the first weights."""
        record = {
            "format_version": FORMAT_VERSION,
            "task": task,
            "commands": [_command()],
            "versions": {"cellwright": __version__, "torch": torch.__version__},
            "from": source and str(source.folder),
            "settings": settings,
            "data": data,
            "crc32": {name: _json_checksum(value) for name, value in files.items()},
        }
        for name, value in ({_RECORD: record} | files).items():
            self.write_json(name, value)

    def amend_record(self, settings: dict[str, Any], data: dict[str, Any]) -> None:
        """A resumed run keeps its format, since a kill could part a new record from new task files."""
        record = self.read_record()
        with self.reading(_RECORD):
            record["settings"] |= {name: settings[name] for name in settings.keys() & record["settings"]}
            record["commands"].append(_command())
        self.write_json(_RECORD, record | {"data": data})

    def read_record(self) -> dict[str, Any]:
        if not self.exists():
            raise RunError(f"{self.folder}: has no {_RECORD}; give a folder made by `cellwright train --out`")
        with self.reading(_RECORD):
            record = self.read_json(_RECORD)
            if record["format_version"] not in range(1, FORMAT_VERSION + 1):
                raise RunError(
                    f"{self.folder / _RECORD}: has format version {record['format_version']}, and this "
                    f"release reads up to version {FORMAT_VERSION}; upgrade cellwright"
                )
        return record

    def check_same_data(self, data: dict[str, Any], hashed_as_bytes: bool) -> None:
        """`data` maps each role, such as "train", to the `path` and `sha256` of its file."""
        with self.reading(_RECORD):
            stored = self.read_record()["data"]
            for role in stored | data:
                if stored.get(role, {}).get("sha256") != data.get(role, {}).get("sha256"):
                    now, then = (files.get(role, {}).get("path", "no file") for files in (data, stored))
                    raise RunError(
                        f"{self.folder}: the {role} data ({now}) differs from what the run began with "
                        f"({then}); resume with the original data, or start a new run"
                    )
            then, now = (files["train"].get("encoding", "utf-8") for files in (stored, data))
            if hashed_as_bytes and codecs.lookup(then).name != codecs.lookup(now).name:
                raise RunError(f"{self.folder}: began with --encoding {then}, not {now}; resume without it")

    def write_json(self, name: str, value: Any) -> None:
        self.write(name, (json.dumps(value, indent=1) + "\n").encode())

    def read_json(self, name: str) -> Any:
        with self.reading(name):
            return json.loads((self.folder / name).read_bytes())

    def read_task_file(self, name: str) -> Any:
        value, record = self.read_json(name), self.read_record()
        with self.reading():
            expected = record.get("crc32", {}).get(name)  # it is optional
        with self.reading(name):
            if expected not in (None, _json_checksum(value)):
                raise ValueError(f"its checksum is not the one in {_RECORD}")
        return value

    def write_metrics(self, rows: list[dict[str, float]]) -> None:
        self.write(_METRICS, "".join(json.dumps(row) + "\n" for row in rows).encode())

    def write_checkpoint(self, name: str, groups: Groups, notes: dict[str, Any]) -> None:
        named = {f"{group}/{key}": tensor for group in groups for key, tensor in groups[group].items()}
        tensors, text = _apart(named), json.dumps(notes)
        self.write(name, safetensors.torch.save(tensors, {"notes": text, "crc32": _checksum(tensors, text)}))

    def read_checkpoint(self, name: str) -> tuple[Groups, dict[str, Any]]:
        groups: Groups = {}
        with self.reading(name), safetensors.safe_open(self.folder / name, "pt") as file:
            names = file.keys()  # each tensor is cloned, to be off the mapped file
            tensors, about = {key: file.get_tensor(key).clone() for key in names}, file.metadata()
            if about.get("crc32") not in (None, _checksum(tensors, about["notes"])):  # it is optional
                raise ValueError("its checksum is wrong")
            for full_key, tensor in tensors.items():
                group, key = full_key.split("/")
                groups.setdefault(group, {})[key] = tensor
            return groups, json.loads(about["notes"])

    def checkpoint_to_resume(self) -> tuple[Groups, dict[str, Any]] | None:
        """None if training has yet to begin. Raise if going on would replace the results of later steps."""
        results = " and ".join(filter(self.has, (BEST, _METRICS)))
        if not self.has(LAST):
            if results:
                raise RunError(
                    f"{self.folder / LAST}: is missing, and starting again would replace {results}; "
                    "restore a copy, or change --out"
                )
            return None
        groups, notes = self.read_checkpoint(LAST)
        self.best_row()  # a damaged file is named now, not after an epoch
        with self.reading(LAST):
            validations = len(notes["history"])
        # A kill between a validation and its checkpoint leaves one more line, which is then made again.
        if self.has(_METRICS) and len((self.folder / _METRICS).read_bytes().splitlines()) > validations + 1:
            raise RunError(
                f"{self.folder / LAST}: is older than {_METRICS}, whose later lines would be lost; "
                "restore the newest checkpoint, or rename that log to go on from this one"
            )
        return groups, notes

    def best_row(self) -> dict[str, float] | None:
        """The line of the metrics log that belongs to the best checkpoint."""
        if not self.has(BEST):
            return None
        with self.reading(BEST), safetensors.safe_open(self.folder / BEST, "pt") as file:
            return json.loads(file.metadata()["notes"])

    def load_weights(self, model: torch.nn.Module) -> None:
        """Load the best weights, or the latest if training stopped before its first validation."""
        name = BEST if self.has(BEST) else LAST
        if not self.has(name):
            raise RunError(f"{self.folder}: has no checkpoint yet; continue its training with --resume")
        with self.reading(name):
            weights = self.read_checkpoint(name)[0]["weights"]
        try:
            model.load_state_dict(weights)
        except RuntimeError as error:
            raise RunError(
                f"{self.folder / name}: does not fit the model ({_cause(error)}); "
                "give the cell that the run was trained with, and keep the run's files together"
            ) from error

    @contextmanager
    def reading(self, name: str = _RECORD) -> Iterator[None]:
        """Blame the named file for whatever goes wrong while its content is put to use."""
        try:
            yield
        except CellError:
            raise
        except _SIGNS_OF_DAMAGE as error:
            raise RunError(
                f"{self.folder / name}: is missing or damaged ({_cause(error)}); "
                "restore a copy, or train again"
            ) from error

    def write(self, name: str, content: bytes) -> None:
        partial = self.folder / _PARTIAL
        try:
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            _replace(partial, self.folder / name)
        except OSError as error:
            raise RunError(
                f"{self.folder / name}: cannot be written ({error.strerror}); earlier checkpoints are "
                "intact, so make room and continue with --resume"
            ) from error
        finally:
            partial.unlink(missing_ok=True)


def _command() -> str:
    return shlex.join([Path(sys.argv[0]).name, *sys.argv[1:]])


def _cause(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:200]


def _replace(source: Path, target: Path) -> None:
    """Windows refuses while another process, such as `evaluate` or a virus scanner, has either file open."""
    for _ in range(_REPLACE_RETRIES if sys.platform == "win32" else 0):
        try:
            source.replace(target)
            return
        except PermissionError:
            time.sleep(0.1)
    source.replace(target)


def _apart(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """safetensors refuses tensors that share storage, such as tied weights, so those are copied."""
    sharers = Counter(tensor.untyped_storage().data_ptr() for tensor in tensors.values())
    return {
        key: tensor.to("cpu", copy=sharers[tensor.untyped_storage().data_ptr()] > 1).contiguous()
        for key, tensor in tensors.items()
    }


def _json_checksum(value: Any) -> int:
    return zlib.crc32(json.dumps(value).encode())


def _checksum(tensors: dict[str, torch.Tensor], notes: str) -> str:
    """safetensors checks only its header, and a flipped bit in a weight would go unnoticed."""
    checksum = zlib.crc32(notes.encode())
    for key in sorted(tensors):
        checksum = zlib.crc32(tensors[key].detach().reshape(-1).view(torch.uint8).numpy().data, checksum)
    return str(checksum)
