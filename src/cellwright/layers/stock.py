"""Makes RNN, LSTM and GRU instances of torch.nn's classes, which are called stock here."""

from __future__ import annotations

import abc
from typing import Any

import torch
from torch import Tensor, nn

from cellwright import internals

STOCK_CLASSES = nn.RNN, nn.LSTM, nn.GRU
# Where a converted layer keeps its fast path. TorchScript passes over names that start like this.
FAST_PATH = "__cellwright__"


def is_converted(module: Any) -> bool:
    return isinstance(module, nn.RNNBase) and FAST_PATH in module.__dict__


def are_products_wrapped() -> bool:
    """ptflops counts by replacing PyTorch's functions, and would count our trial steps of the cell too."""
    return torch.addmm is not internals.UNPATCHED_ADDMM


@internals.assume_constant_result  # Dynamo would otherwise take `is_in_onnx_export` to be false
def is_exporting_to_onnx() -> bool:
    return (torch.jit.is_tracing() or torch.compiler.is_exporting()) and torch.onnx.is_in_onnx_export()


class _CountsConverted(abc.ABCMeta):
    """A converted nn.LSTM keeps its class, and is an instance of `cw.LSTM` all the same."""

    def __instancecheck__(cls, instance: Any) -> bool:
        if is_converted(instance):
            return isinstance(instance.__dict__[FAST_PATH].engine, cls)
        return type.__instancecheck__(cls, instance)


class StockBase(nn.RNNBase, metaclass=_CountsConverted):
    """Stands between `BuiltIn` and torch.nn's class, and skips the latter's list of its weights.

    The list is made when it is asked for, and only for torch.nn's equations: a tool that would run a
    variant's weights as a plain layer's then fails, and does not give other results.
    """

    def __init__(self) -> None:
        super(nn.RNNBase, self).__init__()

    def __setattr__(self, name: str, value: Any) -> None:
        super(nn.RNNBase, self).__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return super(nn.RNNBase, self).__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super(nn.RNNBase, self).__setstate__(state)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        return super(nn.RNNBase, self)._apply(fn, recurse)

    def _replicate_for_data_parallel(self) -> Any:
        return super(nn.RNNBase, self)._replicate_for_data_parallel()

    def _init_flat_weights(self) -> None:
        """There is no stored list to refresh."""

    _update_flat_weights = _init_flat_weights

    @property
    def _all_weights(self: Any) -> list[list[str]]:  # type: ignore[override]
        if not self.has_stock_equations():
            raise AttributeError("only a layer with torch.nn's equations has its list of weights")
        return [list(names.values()) for names in self._names]

    @property
    def _flat_weights_names(self) -> list[str]:  # type: ignore[override]
        return [name for names in self._all_weights for name in names]

    @property
    def _flat_weights(self) -> list[Tensor]:  # type: ignore[override]
        return [getattr(self, name) for name in self._flat_weights_names]

    def __prepare_scriptable__(self) -> nn.Module:
        raise RuntimeError(
            f"torch.jit.script cannot compile cellwright's {type(self).__name__}; "
            "use torch.export, or build torch.nn's layer and cw.convert it"
        )
