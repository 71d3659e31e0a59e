"""Reaches torch.nn's forward pass within a subclass's own, where `super()` passes over the instance."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode

from cellwright.layers.stock import STOCK_CLASSES

_OPERATORS = {"LSTM": torch.lstm, "GRU": torch.gru, "RNN_TANH": torch.rnn_tanh, "RNN_RELU": torch.rnn_relu}
_WAYS_TO_OPERATOR = frozenset({"forward", "lstm", "gru", "rnn_tanh", "rnn_relu"})


class Redirection(TorchFunctionMode):
    """Offers the layer's operator calls to `run(input, hx, weights)`, which declines with None."""

    def __init__(self, layer: Any, run: Callable[..., Any]) -> None:
        super().__init__()
        self.layer, self.run = layer, run

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if func is _OPERATORS[self.layer.mode] and not kwargs and (result := self._redirected(*args)):
            output, finals = result
            output = output.data if isinstance(output, PackedSequence) else output
            return (output, *finals) if isinstance(finals, tuple) else (output, finals)
        return func(*args, **kwargs or {})

    def _redirected(self, input: Any, *others: Any) -> Any:
        layer = self.layer
        expected = [layer.bias, layer.num_layers, layer.dropout, layer.training, layer.bidirectional]
        if isinstance(others[2], (list, tuple)):  # the weights come one place later, after the batch sizes
            input, others = PackedSequence(input, others[0]), others[1:]
        else:
            expected.append(layer.batch_first)
        hx, weights, *settings = others
        if settings != expected or [w.shape for w in weights] != [w.shape for w in layer._flat_weights]:
            return None
        return self.run(input, hx, weights)


def has_own_equations(kind: Any) -> bool:
    """Whether a subclass has a `forward`, and none of its code names torch.nn's or the operator behind it."""
    if any(kind.forward is stock.forward for stock in STOCK_CLASSES):
        return False
    bases = [base for base in kind.__mro__ if not base.__module__.startswith("torch.nn.")]
    methods = [inspect.unwrap(m) for base in bases for m in vars(base).values() if inspect.isfunction(m)]
    codes = [method.__code__ for method in methods if inspect.isfunction(method)]
    return _WAYS_TO_OPERATOR.isdisjoint(name for code in codes for name in _names_in(code))


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
