"""Introduces our layers to the tools that judge a module by its class alone, and offer no other way in.

Nothing here changes how a tool treats a layer that is not ours.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from torch import nn

from cellwright import internals
from cellwright.layers.after_import import after_import
from cellwright.layers.stock import FAST_PATH, StockBase, is_converted

# The FLOP counters' tables from a class to its formula.
_FLOP_TABLES = {"ptflops.pytorch_ops": "MODULES_MAPPING", "thop.profile": "register_hooks"}


def introduce(stock_classes: Mapping[type, type]) -> None:
    """`stock_classes` gives torch.nn's class for each of ours."""
    after_import(internals.DYNAMO_BUILDER, _admit_to_dynamo)
    after_import("torch.ao.nn.quantizable.modules.rnn", _keep_variants_from_quantiser)
    for module, table in _FLOP_TABLES.items():
        after_import(module, functools.partial(_add_formulas, stock_classes, table))


def _add_formulas(stock_classes: Mapping[type, type], table: str, module: Any) -> None:
    formulas = getattr(module, table, {})
    for ours, stock in stock_classes.items():
        if stock in formulas:
            formulas.setdefault(ours, formulas[stock])


def _keep_variants_from_quantiser(module: Any) -> None:
    """It takes any instance of nn.LSTM, and would copy only the weights that a plain one has."""
    original = module.LSTM.from_float.__func__

    @functools.wraps(original)
    def from_float(cls: type, other: Any, *args: Any, **kwargs: Any) -> Any:
        layer: Any = other
        if isinstance(other, StockBase) and not is_converted(other) and not layer.has_stock_equations():
            raise TypeError(f"torch.ao cannot quantise {other}, which is not torch.nn's LSTM; use cw.freeze")
        return original(cls, other, *args, **kwargs)

    module.LSTM.from_float = classmethod(from_float)


def _admit_to_dynamo(builder: Any) -> None:
    """torch.compile refuses every instance of torch.nn's recurrent classes, unless `allow_rnn` is set.

    That would also make it unroll torch.nn's own layers, so it is set only while one of ours is taken in.
    """
    original = getattr(getattr(builder, "VariableBuilder", None), "wrap_module", None)
    if original is None:  # another PyTorch: at worst, our layers break the graph as torch.nn's do
        return

    @functools.wraps(original)
    def wrap_module(self: Any, value: nn.Module) -> Any:
        if not _has_our_forward(value):
            return original(self, value)
        with builder.config.patch(allow_rnn=True):
            return original(self, value)

    builder.VariableBuilder.wrap_module = wrap_module


def _has_our_forward(module: nn.Module) -> bool:
    return vars(module)[FAST_PATH].replaces_forward if is_converted(module) else isinstance(module, StockBase)
