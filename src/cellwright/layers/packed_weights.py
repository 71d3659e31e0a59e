"""The packed weights of frozen modules. They are kept apart, out of a module's copies and pickles."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from cellwright import internals
from cellwright.scanning.chains import Chains
from cellwright.scanning.frozen import FrozenCell

_by_module: dict[int, PackedWeights | None] = {}


class PackedWeights:
    """What was packed from a module's tensors as they were at one time. It must not refer to the module."""

    def __init__(self, module: nn.Module, precision: str) -> None:
        self.precision = precision
        self.chains: Chains | None = None
        self._cells: dict[int, tuple[FrozenCell, dict[str, Tensor]]] = {}
        self._watched: list[tuple[Any, str, Tensor, int, Any]] = []
        self._kept: list[Tensor] = []  # so that no new tensor gets one of their addresses
        self._registered: set[int] = set()
        for table in [table for each in module.modules() for table in (each._parameters, each._buffers)]:
            for name, tensor in table.items():
                if tensor is not None and tensor.layout is torch.strided:
                    self._watch(table, name, tensor)

    def _watch(self, table: Any, name: str, tensor: Tensor) -> None:
        if tensor.is_inference():  # it has no version counter
            with torch.inference_mode(False):
                twin = tensor.detach().clone()
                tensor = table[name] = nn.Parameter(twin, False) if isinstance(tensor, nn.Parameter) else twin
        self._watched.append((table, name, tensor, tensor.data_ptr(), internals.version_of(tensor)))
        self._kept.append(tensor.detach())
        self._registered.add(id(tensor))

    def cell(self, index: int, weights: Mapping[str, Tensor]) -> FrozenCell:
        """A hook or a subclass may compute `weights` anew for each call, so those are compared by value."""
        cell, old = self._cells.get(index, (None, {}))
        if cell is None or not all(new is old[n] or torch.equal(new, old[n]) for n, new in weights.items()):
            kept = {name: w if id(w) in self._registered else w.clone() for name, w in weights.items()}
            cell = FrozenCell(self.precision)
            self._cells[index] = cell, kept
        return cell


def packed_weights(module: nn.Module, precision: str) -> PackedWeights:
    """Starts afresh once any of the module's tensors has been replaced, moved or edited in place."""
    if packed := _by_module.get(id(module)):
        try:
            for table, name, tensor, address, version in packed._watched:
                replaced = table[name] is not tensor
                if replaced or internals.version_of(tensor) != version or tensor.data_ptr() != address:
                    break
            else:
                return packed
        except (KeyError, RuntimeError):  # it is gone, or has become an inference tensor
            pass
    if id(module) not in _by_module:
        weakref.finalize(module, _by_module.pop, id(module), None)
    packed = _by_module[id(module)] = PackedWeights(module, precision)
    return packed


def forget(module: nn.Module, *_: Any) -> None:
    """A hook for `load_state_dict`, which a module may carry out through `.data`, unseen by versions."""
    if id(module) in _by_module:
        _by_module[id(module)] = None
