"""Compiled code kept between processes. The cache is optional: any failure of it only costs a compilation."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path

MOST_FILES = 8192  # then the older half goes
_OUR_NAME = re.compile("[0-9a-f]{64}")


def fetch(key: str, build: Callable[[], bytes]) -> bytes:
    """The bytes stored under `key`, built and stored first if they are missing or damaged."""
    if (folder := _folder()) is None:
        return build()
    name = hashlib.sha256(key.encode()).hexdigest()
    with contextlib.suppress(OSError):
        stored = (folder / name).read_bytes()
        if stored == _sealed(name, stored[32:]):
            return stored[32:]
    content = build()
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as staging:
            Path(staging, name).write_bytes(_sealed(name, content))
            Path(staging, name).replace(folder / name)
        _trim(folder)
    return content


def _sealed(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest() + content


def _trim(folder: Path) -> None:
    """Only files named as ours are touched, since the user chooses the folder."""
    names = list(filter(_OUR_NAME.fullmatch, os.listdir(folder)))
    if len(names) > MOST_FILES:
        oldest_first = sorted((folder / name for name in names), key=os.path.getmtime)
        for path in oldest_first[: len(names) - MOST_FILES // 2]:
            if (stored := path.read_bytes()) == _sealed(path.name, stored[32:]):
                path.unlink()


def _folder() -> Path | None:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    if chosen := os.environ.get("CELLWRIGHT_CACHE"):
        return Path(chosen)
    # Without a home, "~" would name a folder in the working directory, where anyone may have left code.
    return Path(caches, "cellwright") if os.path.isabs(caches) else None
