"""Remembers what earlier calls have worked out."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from cellwright import internals
from cellwright.compiler.tracing.fingerprint import is_plain, layouts

MAX_REMEMBERED = 1024

Guard = Callable[[Sequence[Any]], bool]


class Memo(dict):
    """A dictionary that starts afresh when it is full."""

    def keep(self, key: Hashable, value: Any) -> Any:
        if len(self) >= MAX_REMEMBERED:
            self.clear()
        self[key] = value
        return value


def guard_of(tensors: Sequence[Tensor]) -> Guard:
    """A quick test for tensors of these types and layouts, that need gradients where these do.

    It may also fail for such tensors: for one that is given twice, or on entering inference mode.
    """
    check = internals.tensor_guard(tensors)

    def guard(given: Sequence[Any]) -> bool:
        try:  # a nested tensor would abort the process
            for tensor in given:
                if tensor.is_nested:
                    return False
            return check(*given)
        except (AttributeError, TypeError):  # they are not tensors, or not as many
            return False

    return guard


class LayoutMemo:
    """Keeps a value for each key and layout of plain tensors. A key's latest layout is the quickest found."""

    def __init__(self) -> None:
        self._latest, self._all = Memo(), Memo()

    def get(self, key: Hashable, tensors: Sequence[Any]) -> Any:
        latest = self._latest.get(key)
        if latest and latest[0](tensors):
            return latest[1]
        value = self._all.get((key, _described(tensors)))
        if value is not None:
            self._latest.keep(key, (guard_of(tensors), value))
        return value

    def keep(self, key: Hashable, tensors: Sequence[Any], value: Any) -> Any:
        if description := _described(tensors):
            self._all.keep((key, description), value)
            self._latest.pop(key, None)
        return value

    def clear(self) -> None:
        self._all.clear()
        self._latest.clear()


def are_plain(tensors: Sequence[Any]) -> bool:
    """Whether they are PyTorch's own dense tensors, with memory behind them."""
    try:
        addresses = [
            t.data_ptr() for t in tensors if is_plain(t) and t.layout is torch.strided and not t.is_nested
        ]
    except RuntimeError:  # such as one that has escaped from torch.func
        return False
    return len(addresses) == len(tensors)


def _described(tensors: Sequence[Any]) -> Hashable:
    return are_plain(tensors) and (layouts(tensors), *[tensor.requires_grad for tensor in tensors])
