"""The compiled programs of this process, by step."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Hashable
from typing import Any

from torch.utils._python_dispatch import _disable_current_modes

from cellwright.backends.failures import building
from cellwright.compiler import differentiate
from cellwright.compiler.locks import once
from cellwright.compiler.step import Step

derive = functools.lru_cache(maxsize=256)(differentiate.training)


@once
def load_backend(name: str) -> Any:
    """Back ends load on first use, as their compilers are slow to import."""
    if name not in ("cpu", "triton"):
        raise ValueError(f"there is no compiled back end named {name!r}")
    # Under torch.compile, a tensor made on import would be a fake one.
    with _disable_current_modes(), building(key=name):
        return importlib.import_module(f"cellwright.backends.{name}")


@functools.lru_cache(maxsize=256)
def program(step: Step, backend: str, variant: Hashable, wanted: tuple[bool, ...] | None) -> Any:
    """The back end's `Training` for these gradients, or its `Inference` when `wanted` is None."""
    loops: tuple
    if wanted is None:
        kind, loops = "Inference", (differentiate.inference(step),)
    else:
        kind, loops = "Training", derive(step, wanted)
    with building(key=(step, backend, variant, wanted)):
        return getattr(load_backend(backend), kind)(*loops, variant)
