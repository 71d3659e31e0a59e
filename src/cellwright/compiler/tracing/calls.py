"""One call of an ATen operation."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from cellwright.compiler.locks import cached_property
from cellwright.internals import schema_of


class Call:
    def __init__(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> None:
        self.func, self.args, self.kwargs, self.schema = func, args, kwargs, schema_of(func)
        # The same for the in-place form. Another library's `sigmoid` must not pass for PyTorch's.
        name = func.overloadpacket.__name__.rstrip("_")
        self.name: str = name if func.namespace == "aten" else f"{func.namespace}::{name}"
        self.tensors = tensors_in((args, kwargs))
        self.written = tensors_in([self.named[name] for name in self.schema.written])

    def run(self) -> Any:
        return self.func(*self.args, **self.kwargs)

    @cached_property
    def named(self) -> dict[str, Any]:
        """The arguments by name, defaults included."""
        defaults = self.schema.defaults
        return defaults | dict(zip(defaults, self.args, strict=False)) | self.kwargs


def tensors_in(tree: Any) -> list[Tensor]:
    if isinstance(tree, (tuple, list, dict)):
        items = tree.values() if isinstance(tree, dict) else tree
        return [tensor for item in items for tensor in tensors_in(item)]
    return [tree] if isinstance(tree, Tensor) else []


def map_tensors(change: Callable[[Tensor], Any], tree: Any) -> Any:
    if type(tree) is dict:
        return {name: map_tensors(change, item) for name, item in tree.items()}
    if type(tree) in (tuple, list):
        return type(tree)([map_tensors(change, item) for item in tree])
    return change(tree) if isinstance(tree, Tensor) else tree
