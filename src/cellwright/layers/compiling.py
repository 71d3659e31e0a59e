"""Lets torch.compile read our layers, though it refuses every instance of torch.nn's recurrent classes.

Its switch, `allow_rnn`, would also change how it treats layers that are not ours. So the switch is on only
while it takes in one of ours. Dynamo takes seconds to import, so this waits until something else imports it.
"""

from __future__ import annotations

import functools
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any

from torch import nn

_BUILDER = "torch._dynamo.variables.builder"


def admit_to_dynamo(is_ours: Callable[[nn.Module], bool]) -> None:
    if _BUILDER in sys.modules:
        _admit(is_ours, sys.modules[_BUILDER])
    else:
        sys.meta_path.insert(0, _AfterImport(functools.partial(_admit, is_ours)))


def _admit(is_ours: Callable[[nn.Module], bool], builder: Any) -> None:
    original = getattr(getattr(builder, "VariableBuilder", None), "wrap_module", None)
    if original is None:  # another PyTorch: at worst, our layers break the graph as torch.nn's do
        return

    @functools.wraps(original)
    def wrap_module(self: Any, value: nn.Module) -> Any:
        if not is_ours(value):
            return original(self, value)
        with builder.config.patch(allow_rnn=True):
            return original(self, value)

    builder.VariableBuilder.wrap_module = wrap_module


class _AfterImport:
    """An import finder that calls `action` with Dynamo's builder, once that has been loaded as usual."""

    def __init__(self, action: Callable[[Any], None]) -> None:
        self.action, self.pending = action, True

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != _BUILDER or not self.pending:
            return None
        self.pending = False
        spec: Any = importlib.util.find_spec(name)
        if spec is not None:
            load = spec.loader.exec_module

            def exec_module(module: Any) -> None:
                load(module)
                if module.__name__ == _BUILDER:  # a bundled program has one loader for all modules
                    self.action(module)

            spec.loader.exec_module = exec_module
        return spec
