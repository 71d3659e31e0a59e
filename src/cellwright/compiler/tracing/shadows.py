"""Knows what each tensor of a trace stands for."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from cellwright.compiler import graph
from cellwright.compiler.graph import Node
from cellwright.compiler.tracing.labels import Labels
from cellwright.compiler.tracing.prelude import Tape
from cellwright.compiler.tracing.untraceable import Untraceable


class Shadows:
    """Tensors that vary with the step have labels; those made of parameters alone are on the tape."""

    def __init__(self, tape: Tape, batch: int) -> None:
        self.tape, self.labels = tape, Labels(batch)
        self.operands: list[Tensor] = []
        self._varying: dict[int, tuple[Tensor, Tensor]] = {}  # id -> (tensor, its labels)
        self._unwritten: set[int] = set()
        self._protected = {storage(tensor): "a parameter or buffer" for tensor in tape.kept}

    def varies(self, tensor: Tensor) -> bool:
        return id(tensor) in self._varying

    def introduce(self, node: Node, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """A stand-in for an input or a state."""
        tensor = torch.zeros(self.labels.batch, *shape, dtype=dtype)
        self.assign(tensor, self.labels.rows(node).view(tensor.shape))
        self.protect(tensor, "its input or its previous state")
        return tensor

    def assign(self, tensor: Tensor, labels: Tensor) -> None:
        """Labels a tensor in memory of its own. Equal strides let the labels take every view that it can."""
        self.alias(tensor, torch.empty_like(tensor, dtype=torch.int64).copy_(labels))

    def alias(self, tensor: Tensor, labels: Tensor) -> None:
        """Labels a view with the same view of its base's labels, so that a write to one shows in both."""
        if tensor.dtype not in (torch.float32, torch.bool):
            raise Untraceable(f"it computes in {tensor.dtype}")
        self._varying[id(tensor)] = tensor, labels

    def labels_of(self, tensor: Tensor) -> Tensor:
        if self.varies(tensor):
            return self._varying[id(tensor)][1]
        vector = tensor
        if tensor.dtype != torch.float32:
            with torch.enable_grad():
                vector = self.tape.call(torch.ops.aten._to_copy.default, tensor, dtype=torch.float32)
        node = graph.leaf("vector", self.operand(vector), vector.numel())
        return self.labels.shared(node).view(tensor.shape)

    def operand(self, tensor: Tensor) -> int:
        """The number under which the kernel will be given a tensor of the tape."""
        self.tape.slot_of(tensor)
        self.protect(tensor, "a value that it has already used")
        self.operands.append(tensor)
        return len(self.operands) - 1

    def protect(self, tensor: Tensor, description: str) -> None:
        self._protected.setdefault(storage(tensor), description)

    def note_empty(self, tensor: Tensor) -> None:
        self._unwritten.add(storage(tensor))

    def check_initialised(self, tensors: Sequence[Tensor]) -> None:
        if any(storage(tensor) in self._unwritten for tensor in tensors):
            raise Untraceable("it reads memory that no PyTorch operation has written, as from a C extension")

    def note_write(self, tensor: Tensor) -> None:
        self._unwritten.discard(storage(tensor))
        if storage(tensor) in self._protected:
            raise Untraceable(f"it overwrites {self._protected[storage(tensor)]}")


def storage(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata
