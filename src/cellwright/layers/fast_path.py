"""What `convert` attaches to one of torch.nn's layers. The layer keeps its class and all of its state."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode

from cellwright.layers.builtin import BuiltIn
from cellwright.layers.named import GRU, LSTM, RNN
from cellwright.layers.stock import FAST_PATH, STOCK_CLASSES, is_exporting_to_onnx
from cellwright.layers.stock_dtypes import with_stock_dtypes
from cellwright.scanning.choice import COMPILED_DTYPES, forced, is_transformed
from cellwright.scanning.job import shallow_copy

_STRUCTURE = "mode", "input_size", "hidden_size", "num_layers", "bias", "bidirectional", "proj_size"
_settings_of = operator.attrgetter(*_STRUCTURE, "batch_first", "dropout", "training")
_OPERATORS = {"LSTM": torch.lstm, "GRU": torch.gru, "RNN_TANH": torch.rnn_tanh, "RNN_RELU": torch.rnn_relu}
# The methods of torch.nn's forward pass. A subclass that overrides one must still have it called.
_FORWARD_METHODS = "forward", "check_forward_args", "check_input", "check_hidden_size", "permute_hidden"


def attach(layer: Any) -> None:
    """Raises TypeError or ValueError, and changes nothing, if the layer is not built as torch.nn builds it."""
    path = FastPath(layer)
    path.refresh()
    vars(layer).update(path.attributes())
    if type(layer) in STOCK_CLASSES and not hasattr(layer, "output_size"):
        layer.output_size = path.engine.output_size


def engine_of(layer: nn.Module) -> BuiltIn:
    """The cellwright layer that runs a converted layer's calls, with its weights and settings of the moment.

    It has none of the layer's hooks, and does not do what a subclass's `forward` adds. Do not change it.
    """
    return layer.__dict__[FAST_PATH].refresh()


class FastPath:
    """Runs a converted layer's calls."""

    engine: Any = None

    def __init__(self, layer: Any) -> None:
        kind = type(layer)
        stock = next(each for each in STOCK_CLASSES if issubclass(kind, each))
        self.layer = layer
        self.replaces_forward = all(getattr(kind, name) is getattr(stock, name) for name in _FORWARD_METHODS)
        self._built_from: tuple[tuple, Sequence[Tensor], Any] = (), (), None

    def attributes(self) -> dict[str, Any]:
        """The layer's new attributes. They refer to this layer, so a copy of it must get its own."""
        forward = _disguised(
            _forward if self.replaces_forward else _subclass_forward, type(self.layer).forward
        )
        own = {
            FAST_PATH: self,
            "forward": MethodType(forward, self.layer),
            "__reduce_ex__": self._reduce,
            "_replicate_for_data_parallel": self._replicate,
        }
        if type(self.layer) in STOCK_CLASSES and not hasattr(self.layer, "cell"):
            own["cell"] = self.cell
        return own

    def cell(self, index: int) -> Any:
        return self.refresh().cell(index)

    def subclass_forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or _is_observed():
            return self._original(*args, **kwargs)
        with _Redirection(self):
            return self._original(*args, **kwargs)

    def _original(self, /, *args: Any, **kwargs: Any) -> Any:
        return type(self.layer).forward(self.layer, *args, **kwargs)

    def forward(self, input: Any, hx: Any, lengths: Any, resets: Any) -> Any:
        if lengths is not None or resets is not None:
            return self._run(self.refresh(), input, hx, lengths, resets)
        return self._try(input, hx) or self._original(input, hx)

    def _try(self, input: Any, hx: Any, weights: Sequence[Tensor] | None = None) -> Any:
        """The result of a call that torch.nn could run too, or None if torch.nn should."""
        x = input.data if isinstance(input, PackedSequence) else input
        if not isinstance(x, Tensor) or not (self._is_worthwhile(x, x is input) or forced()):
            return None
        try:
            return self._run(self.refresh(weights), input, hx, None, None)
        except (TypeError, ValueError):
            return None  # torch.nn takes a few more forms of call, and raises the errors that callers expect

    def _is_worthwhile(self, x: Tensor, padded: bool) -> bool:
        if torch.compiler.is_compiling():
            if not torch.compiler.is_exporting():
                return True
            from torch.fx.experimental.symbolic_shapes import has_static_value  # slow to import

            # torch.nn's operator keeps an exported program portable, but fixes its number of steps.
            steps = x.shape[1 if self.layer.batch_first and x.dim() == 3 else 0]
            return padded and not has_static_value(steps) and not is_exporting_to_onnx()
        if _is_observed():
            return False
        return (x.dtype in COMPILED_DTYPES and (x.is_cpu or x.is_cuda)) or is_transformed()

    def _run(self, engine: BuiltIn, input: Any, hx: Any, lengths: Any, resets: Any) -> Any:
        result = engine.forward(input, hx, lengths=lengths, resets=resets)
        return with_stock_dtypes(result, engine, input, hx) if torch._C._is_any_autocast_enabled() else result

    def refresh(self, weights: Sequence[Tensor] | None = None) -> BuiltIn:
        """The engine for the layer as it is now. An engine never changes, so threads may share it."""
        layer = self.layer
        if torch.compiler.is_compiling():  # nothing may be kept of the stand-ins for the weights
            return _configured(self.engine, layer, [getattr(layer, n) for n in layer._flat_weights_names])
        if weights is None:
            weights = _weights_of(layer)
        settings = _settings_of(layer)
        old_settings, old_weights, engine = self._built_from
        if settings != old_settings or not all(map(operator.is_, weights, old_weights)):
            engine = _configured(_blank_engine(*settings[: len(_STRUCTURE)]), layer, weights)
            self._built_from, self.engine = (settings, tuple(weights), engine), engine
        return engine

    def without_own(self, state: dict[str, Any]) -> dict[str, Any]:
        """A layer's `state` without `attributes`, but with any that something has since replaced."""

        def is_own(value: Any) -> bool:
            if not isinstance(value, MethodType):
                return value is self
            return value.__self__ is self or getattr(value.__func__, "__code__", None) in _OUR_CODE

        return {name: value for name, value in state.items() if not is_own(value)}

    def _reduce(self, protocol: int) -> tuple:
        make, arguments, state, *rest = *type(self.layer).__reduce_ex__(self.layer, protocol), None
        if not isinstance(state, dict):
            return make, arguments, state, *rest[:-1]
        return _remade, (make, arguments, self.engine_structure()), self.without_own(state), *rest[:-1]

    def engine_structure(self) -> tuple:
        return _settings_of(self.layer)[: len(_STRUCTURE)]

    def _replicate(self) -> nn.Module:
        replica = type(self.layer)._replicate_for_data_parallel(self.layer)
        replica.__dict__ = self.without_own(replica.__dict__)
        _attach_copy(replica, self.engine_structure())
        return replica

    def __reduce__(self) -> tuple:
        return _path_of, (self.layer, self.engine_structure())


# These two use no globals, as `_disguised` gives them another module's.
def _forward(self: Any, input: Any, hx: Any = None, *, lengths: Any = None, resets: Any = None) -> Any:
    return self.__cellwright__.forward(input, hx, lengths, resets)


def _subclass_forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    return self.__cellwright__.subclass_forward(*args, **kwargs)


_OUR_CODE = _forward.__code__, _subclass_forward.__code__


@functools.lru_cache(256)
def _disguised(ours: Any, original: Any) -> Any:
    """`ours` with the name, source and globals of `original`, so that TorchScript compiles the latter."""
    inner = inspect.unwrap(original)
    scope = getattr(inner, "__globals__", {})
    if getattr(inner, "__closure__", None):
        scope = {**scope, **inspect.getclosurevars(inner).nonlocals}
    function: Any = FunctionType(ours.__code__, scope, argdefs=ours.__defaults__)
    function.__kwdefaults__ = ours.__kwdefaults__
    functools.update_wrapper(function, original)
    if ours is _forward:
        function.__signature__ = inspect.signature(ours)
    return function


def _path_of(layer: Any, structure: tuple) -> FastPath:
    """The layer may still be empty, as while it is unpickled."""
    if FAST_PATH in vars(layer):
        return vars(layer)[FAST_PATH]
    path = FastPath(layer)
    path.engine = _blank_engine(*structure)
    return path


def _attach_copy(layer: Any, structure: tuple) -> None:
    for name, value in _path_of(layer, structure).attributes().items():
        vars(layer).setdefault(name, value)


def _remade(make: Callable[..., Any], arguments: tuple, structure: tuple) -> nn.Module:
    layer = make(*arguments)
    _attach_copy(layer, structure)
    return layer


def _is_observed() -> bool:
    """Whether a tracer, a FLOP counter or the like is at work: it knows torch.nn's operators, and not ours."""
    return bool(
        torch._C._is_tracing()
        or torch._C._len_torch_dispatch_stack()
        or _global_forward_hooks
        or _global_forward_pre_hooks
    )


def _weights_of(layer: Any) -> list[Tensor]:
    """The tensors that torch.nn would use. Its own check for new ones is a tenth of a small call."""
    if not all(map(operator.is_, map(layer._parameters.get, layer._flat_weights_names), layer._flat_weights)):
        layer._update_flat_weights()
    return layer._flat_weights


@functools.lru_cache(256)
def _blank_engine(
    mode: str, input_size: int, hidden_size: int, num_layers: int, bias: bool, both: bool, proj_size: int
) -> BuiltIn:
    sizes = input_size, hidden_size, num_layers
    options: dict[str, Any] = {"bias": bias, "bidirectional": both, "device": "meta"}
    if mode == "LSTM":
        return LSTM(*sizes, proj_size=proj_size, **options)
    if mode == "GRU":
        return GRU(*sizes, **options)
    return RNN(*sizes, nonlinearity=mode.removeprefix("RNN_").lower(), **options)


def _configured(engine: Any, layer: Any, weights: Sequence[Tensor]) -> BuiltIn:
    return shallow_copy(
        engine,
        _parameters=dict(zip(engine._parameters, weights, strict=True)),
        batch_first=layer.batch_first,
        dropout=layer.dropout,
        training=layer.training,
    )


class _Redirection(TorchFunctionMode):
    """While a subclass's own `forward` runs, takes over the operator that torch.nn's ends in."""

    def __init__(self, path: FastPath) -> None:
        super().__init__()
        self.path = path

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if func is _OPERATORS[self.path.layer.mode] and not kwargs and (result := self._redirected(*args)):
            output, finals = result
            output = output.data if isinstance(output, PackedSequence) else output
            return (output, *finals) if isinstance(finals, tuple) else (output, finals)
        return func(*args, **kwargs or {})

    def _redirected(self, input: Any, *others: Any) -> Any:
        layer = self.path.layer
        expected = [layer.bias, layer.num_layers, layer.dropout, layer.training, layer.bidirectional]
        if isinstance(others[2], (list, tuple)):  # the weights come one place later, after the batch sizes
            input, others = PackedSequence(input, others[0]), others[1:]
        else:
            expected.append(layer.batch_first)
        hx, weights, *settings = others
        same_shapes = [w.shape for w in weights] == [w.shape for w in layer._flat_weights]
        return self.path._try(input, hx, weights) if settings == expected and same_shapes else None
