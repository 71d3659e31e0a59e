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
from torch.nn.utils.rnn import PackedSequence

from cellwright import internals
from cellwright.internals import is_transformed
from cellwright.layers.builtin import BuiltIn
from cellwright.layers.forms import time_major
from cellwright.layers.named import GRU, LSTM, RNN
from cellwright.layers.stock import FAST_PATH, STOCK_CLASSES, are_products_wrapped, is_exporting_to_onnx
from cellwright.layers.stock_dtypes import with_stock_dtypes
from cellwright.layers.subclasses import Redirection
from cellwright.scanning.choice import COMPILED_DTYPES, forced
from cellwright.scanning.job import shallow_copy

_STRUCTURE = "mode", "input_size", "hidden_size", "num_layers", "bias", "bidirectional", "proj_size"
_settings_of = operator.attrgetter(*_STRUCTURE, "batch_first", "dropout", "training")
_PLAIN_TENSORS = Tensor, nn.Parameter  # kernels would drop a subclass's type
_OWN_NAMES = FAST_PATH, "forward", "cell", "__reduce_ex__", "_replicate_for_data_parallel"
_STOCK_FORWARDS = tuple(kind.forward for kind in STOCK_CLASSES)
# What those call. A subclass that overrides one must still have it called.
_HELPERS = "check_forward_args", "check_input", "check_hidden_size", "permute_hidden"


def attach(layer: Any) -> None:
    """Raises TypeError or ValueError, and changes nothing, unless the layer is built as torch.nn's are."""
    path = FastPath(layer, _structure_of(layer))
    if list(path.engine._parameters) != layer._flat_weights_names:
        raise ValueError("its list of weights differs")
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

    def __init__(self, layer: Any, structure: tuple) -> None:
        """The layer may still be empty, as while it is unpickled."""
        kind = type(layer)
        stock = next(each for each in STOCK_CLASSES if issubclass(kind, each))
        self.layer, self.structure, self.engine = layer, structure, _blank_engine(*structure)
        self._has_stock_helpers = all(getattr(kind, name) is getattr(stock, name) for name in _HELPERS)
        self._built_from: tuple[tuple, Sequence[Tensor], Any] = (), (), None

    @property
    def replaces_forward(self) -> bool:
        """Whether the layer's forward pass is torch.nn's. Its class may have changed since the last call."""
        return self._has_stock_helpers and type(self.layer).forward in _STOCK_FORWARDS

    def attributes(self) -> dict[str, Any]:
        """The layer's new attributes. They refer to this layer, so a copy of it must get its own."""
        own = {
            FAST_PATH: self,
            "forward": MethodType(_disguised(type(self.layer).forward), self.layer),
            "__reduce_ex__": self._reduce,
            "_replicate_for_data_parallel": self.replicate,
        }
        if type(self.layer) in STOCK_CLASSES and not hasattr(self.layer, "cell"):
            own["cell"] = self.cell
        return own

    def cell(self, index: int) -> Any:
        return self.refresh().cell(index)

    def forward(self, input: Any, hx: Any = None, lengths: Any = None, resets: Any = None) -> Any:
        if isinstance(input, PackedSequence) and _is_in_torch_compile():
            # One graph break, as with torch.nn: reading the lengths would compile anew for each batch.
            return torch.compiler.disable(self.forward)(input, hx, lengths, resets)
        if lengths is not None or resets is not None:
            return self._run(self.refresh(), input, hx, lengths, resets)
        return self._try(input, hx) or type(self.layer).forward(self.layer, input, hx)

    def subclass_forward(self, /, *args: Any, **kwargs: Any) -> Any:
        # `export_onnx` forces a back end, and must see the scans.
        exporting_scans = torch.compiler.is_exporting() and forced()
        if (torch.compiler.is_compiling() or _is_observed()) and not exporting_scans:
            return type(self.layer).forward(self.layer, *args, **kwargs)
        with Redirection(self.layer, self._try):
            return type(self.layer).forward(self.layer, *args, **kwargs)

    def _try(self, input: Any, hx: Any, weights: Sequence[Tensor] | None = None) -> Any:
        """The result of a call that torch.nn could run too, or None if torch.nn should."""
        x = input.data if isinstance(input, PackedSequence) else input
        if not isinstance(x, Tensor) or not (self._is_worthwhile(input, x) or forced()):
            return None
        try:
            return self._run(self.refresh(weights), input, hx, None, None)
        except (TypeError, ValueError):
            return None  # torch.nn takes a few more forms of call, and raises the errors that callers expect

    def _is_worthwhile(self, input: Any, x: Tensor) -> bool:
        if x.dtype not in COMPILED_DTYPES or not (x.is_cpu or x.is_cuda):
            return is_transformed()  # our plain loop is slower than torch.nn, but works under torch.func
        if not torch.compiler.is_compiling():
            return type(x) in _PLAIN_TENSORS and not _is_observed()
        if not torch.compiler.is_exporting():
            return True
        from torch.fx.experimental.symbolic_shapes import has_static_value  # slow to import

        # torch.nn's operator keeps an exported program portable, but fixes its number of steps.
        steps = x.shape[1 if self.layer.batch_first and x.dim() == 3 else 0]
        return x is input and not has_static_value(steps) and not is_exporting_to_onnx()

    def _run(self, engine: BuiltIn, input: Any, hx: Any, lengths: Any, resets: Any) -> Any:
        if type(input) is Tensor and input.is_cpu:  # spares a small call the hand-overs to other libraries
            if lengths is resets is None and (result := engine.run_chained(input, hx)):
                return result
            batch = time_major(input, lengths, resets, engine.input_size, engine.batch_first)
            result = engine.run_cells(batch, hx)
        else:
            result = engine.forward(input, hx, lengths=lengths, resets=resets)
        if engine.batch_first and engine.mode != "LSTM" and isinstance(result[0], Tensor):
            result = result[0].clone(), result[1]  # torch.nn's is no view here, and `detach_` refuses one
        return with_stock_dtypes(result, engine, input, hx) if internals.is_any_autocast_enabled() else result

    def refresh(self, weights: Sequence[Tensor] | None = None) -> BuiltIn:
        """The engine for the layer as it is now. An engine never changes, so threads may share it."""
        layer = self.layer
        if torch.compiler.is_compiling():  # nothing may be kept of the stand-ins for the weights
            structure = _structure_of(layer)
            blank = self.engine if structure == self.structure else _blank_engine(*structure)
            return _configured(blank, layer, _traced_weights(layer))
        settings, (old_settings, old_weights, engine) = _settings_of(layer), self._built_from
        if weights is None:
            # torch.nn's own check for new weights would be a tenth of a small call.
            registered = tuple(map(layer._parameters.get, layer._flat_weights_names))
            if (
                settings == old_settings
                and all(map(operator.is_, registered, old_weights))
                and all(map(operator.is_, registered, layer._flat_weights))
            ):
                return engine
            layer._update_flat_weights()
            weights = layer._flat_weights
        if settings != old_settings or not all(map(operator.is_, weights, old_weights)):
            structure = _structure_of(layer)
            engine = _configured(_blank_engine(*structure), layer, weights)
            self._built_from = settings, tuple(weights), engine
            self.structure, self.engine = structure, _blank_engine(*structure)
        return engine

    def without_own(self, state: dict[str, Any]) -> dict[str, Any]:
        """A layer's `state` without `attributes`, but with any that something has since replaced."""

        def is_own(value: Any) -> bool:
            if not isinstance(value, MethodType):
                return value is self
            return value.__self__ is self or is_our_forward(value)

        # A wrapper of `forward` keeps ours under another name, and needs it still.
        return {name: value for name, value in state.items() if name not in _OWN_NAMES or not is_own(value)}

    def _reduce(self, protocol: int) -> tuple:
        """Stands in for the layer's `__reduce_ex__`, which pickling and both kinds of copy use."""
        kind: Any = type(self.layer)
        make, arguments, *rest = kind.__reduce_ex__(self.layer, protocol)
        if rest and isinstance(rest[0], dict):
            rest[0] = self.without_own(rest[0])
        return _remade, (make, arguments, self.structure), *rest

    def replicate(self) -> nn.Module:
        replica = type(self.layer)._replicate_for_data_parallel(self.layer)
        replica.__dict__ = self.without_own(replica.__dict__)
        return _attached_to_copy(replica, self.structure)

    def __reduce__(self) -> tuple:
        return FastPath, (self.layer, self.structure)


def _remade(make: Callable[..., Any], arguments: tuple, structure: tuple) -> nn.Module:
    """Pickles name this function."""
    return _attached_to_copy(make(*arguments), structure)


def _attached_to_copy(layer: nn.Module, structure: tuple) -> nn.Module:
    for name, value in FastPath(layer, structure).attributes().items():
        vars(layer).setdefault(name, value)
    return layer


def _forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    # Uses no globals, as `_disguised` gives it another module's.
    path = self.__cellwright__
    return (path.forward if path.replaces_forward else path.subclass_forward)(*args, **kwargs)


def is_our_forward(forward: Any) -> bool:
    """Whether it is the one that `convert` gives a layer, and not a wrapper of that."""
    return type(forward) is MethodType and getattr(forward.__func__, "__code__", None) is _forward.__code__


@functools.lru_cache(256)
def _disguised(original: Any) -> Any:
    """`_forward` with the name, source and globals of `original`, which TorchScript then compiles."""
    inner = inspect.unwrap(original)
    scope = getattr(inner, "__globals__", {})
    if getattr(inner, "__closure__", None):
        scope = {**scope, **inspect.getclosurevars(inner).nonlocals}
    function: Any = functools.update_wrapper(FunctionType(_forward.__code__, scope), original)
    if original in _STOCK_FORWARDS:
        function.__signature__ = inspect.signature(FastPath.forward)
    return function


def _is_observed() -> bool:
    """Whether a tracer or a FLOP counter is at work: they know torch.nn's operators, and not ours."""
    return bool(
        internals.is_jit_tracing()
        or internals.dispatch_modes()
        or are_products_wrapped()
        or any(internals.GLOBAL_FORWARD_HOOKS)
    )


def _is_in_torch_compile() -> bool:
    return torch.compiler.is_dynamo_compiling() and not torch.compiler.is_exporting()


def _structure_of(layer: Any) -> tuple:
    return tuple([getattr(layer, name) for name in _STRUCTURE])


def _traced_weights(layer: Any) -> Sequence[Tensor]:
    """The tensors that torch.nn would use, found without changing the layer. Some code sets its list."""
    weights = [getattr(layer, name) for name in layer._flat_weights_names]
    if torch.compiler.is_exporting() or all(
        a is b for a, b in zip(weights, layer._flat_weights, strict=True)
    ):
        return weights
    return weights if layer._weights_have_changed() else layer._flat_weights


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
        _run_packed=getattr(layer, "_run_packed", None),
    )
