"""One call of an ATen operation."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from cellwright.compiler.locks import cached_property


@dataclass(frozen=True)
class Call:
    func: Any
    args: tuple
    kwargs: dict[str, Any]

    def run(self) -> Any:
        return self.func(*self.args, **self.kwargs)

    @property
    def name(self) -> str:
        """The same for the in-place form. Another library's `sigmoid` must not pass for PyTorch's."""
        name = self.func.overloadpacket.__name__.rstrip("_")
        return name if self.func.namespace == "aten" else f"{self.func.namespace}::{name}"

    @cached_property
    def named(self) -> dict[str, Any]:
        """The arguments by name, defaults included."""
        defaults = {argument.name: argument.default_value for argument in self.func._schema.arguments}
        return defaults | dict(zip(defaults, self.args, strict=False)) | self.kwargs

    @cached_property
    def tensors(self) -> list[Tensor]:
        return tensors_in((self.args, self.kwargs))

    @cached_property
    def written(self) -> list[Tensor]:
        arguments = self.func._schema.arguments
        return tensors_in([self.named[a.name] for a in arguments if a.alias_info and a.alias_info.is_write])


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
