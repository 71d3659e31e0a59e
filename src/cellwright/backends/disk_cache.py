"""Compiled code kept between processes. The cache is optional: any failure of it only costs a compilation."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path


def fetch(key: str, build: Callable[[], bytes]) -> bytes:
    """The bytes stored under `key`, built and stored first if they are missing or damaged."""
    folder = _folder()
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
    return content


def _sealed(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest() + content


def _folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("CELLWRIGHT_CACHE") or Path(caches, "cellwright"))
