"""A run folder: JSON and safetensors files, each replaced atomically."""

import json
import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
import safetensors
import safetensors.torch
import torch

from cellwright.errors import RunError
from cellwright.version import __version__

FORMAT_VERSION = 1

BEST, LAST, CURVE = "best.safetensors", "last.safetensors", "curve.png"
_RECORD, _METRICS = "run.json", "metrics.jsonl"
_LOCK, _PARTIAL = ".lock", ".partial"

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

    def write_record(self, task: str, settings: dict[str, Any], data: dict[str, Any], resumed: bool) -> None:
        earlier_commands = self.read_record()["commands"] if resumed else []
        record = {
            "format_version": FORMAT_VERSION,
            "task": task,
            "commands": [*earlier_commands, shlex.join([Path(sys.argv[0]).name, *sys.argv[1:]])],
            "versions": {"cellwright": __version__, "torch": torch.__version__},
            "settings": settings,
            "data": data,
        }
        self.write_json(_RECORD, record)

    def read_record(self) -> dict[str, Any]:
        if not self.exists():
            raise RunError(f"{self.folder}: has no {_RECORD}; give a folder made by `cellwright train --out`")
        with self.reading(_RECORD):
            record = self.read_json(_RECORD)
            if record["format_version"] != FORMAT_VERSION:
                raise RunError(
                    f"{self.folder / _RECORD}: has format version {record['format_version']}, and this "
                    f"release reads version {FORMAT_VERSION}; upgrade cellwright"
                )
        return record

    def check_same_data(self, data: dict[str, Any]) -> None:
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

    def write_json(self, name: str, value: Any) -> None:
        self.write(name, (json.dumps(value, indent=1) + "\n").encode())

    def read_json(self, name: str) -> Any:
        with self.reading(name):
            return json.loads((self.folder / name).read_bytes())

    def write_metrics(self, rows: list[dict[str, float]]) -> None:
        self.write(_METRICS, "".join(json.dumps(row) + "\n" for row in rows).encode())

    def write_checkpoint(self, name: str, groups: Groups, notes: dict[str, Any]) -> None:
        tensors = {
            # safetensors refuses views that share storage, so those are copied.
            f"{group}/{key}": tensor.to("cpu", copy=tensor._base is not None).contiguous()
            for group, members in groups.items()
            for key, tensor in members.items()
        }
        self.write(name, safetensors.torch.save(tensors, {"notes": json.dumps(notes)}))

    def read_checkpoint(self, name: str) -> tuple[Groups, dict[str, Any]]:
        groups: Groups = {}
        with self.reading(name), safetensors.safe_open(self.folder / name, "pt") as file:
            for full_key in file.keys():  # noqa: SIM118 (not a mapping)
                group, key = full_key.split("/")
                groups.setdefault(group, {})[key] = file.get_tensor(full_key).clone()  # off the mapped file
            return groups, json.loads(file.metadata()["notes"])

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
            model.load_state_dict(self.read_checkpoint(name)[0]["weights"])

    @contextmanager
    def reading(self, name: str = _RECORD) -> Iterator[None]:
        """Blame the named file for whatever goes wrong while its content is put to use."""
        try:
            yield
        except (OSError, ValueError, KeyError, TypeError, RuntimeError, safetensors.SafetensorError) as error:
            cause = " ".join(f"{type(error).__name__}: {error}".split())[:200]
            raise RunError(
                f"{self.folder / name}: is missing or damaged ({cause}); restore a copy, or train again"
            ) from error

    def write(self, name: str, content: bytes) -> None:
        partial = self.folder / _PARTIAL
        try:
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self.folder / name)
        except OSError as error:
            raise RunError(
                f"{self.folder / name}: cannot be written ({error.strerror}); earlier checkpoints are "
                "intact, so make room and continue with --resume"
            ) from error
        finally:
            partial.unlink(missing_ok=True)
