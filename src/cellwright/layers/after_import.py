"""Runs code once another package's module is loaded, without importing that package."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Action = Callable[[ModuleType], None]


def after_import(name: str, action: Action) -> None:
    if name in sys.modules:
        action(sys.modules[name])
        return
    _finder.waiting[name] = action
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


class _Finder:
    """Finds nothing itself: it asks the other finders, and adds the action to their loader."""

    def __init__(self) -> None:
        self.waiting: dict[str, Action] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if (action := self.waiting.pop(name, None)) is None:
            return None
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.waiting[name] = action  # a search need not lead to an import
        if spec is None or not hasattr(spec.loader, "exec_module"):
            return spec
        load = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            load(module)
            if module.__name__ == name:  # a bundled program has one loader for all modules
                action(module)

        spec.loader.exec_module = exec_module
        return spec


_finder = _Finder()
