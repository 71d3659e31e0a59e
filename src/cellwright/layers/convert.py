"""Makes torch.nn's recurrent layers run on our kernels."""

from __future__ import annotations

import warnings
from typing import Any, TypeVar

import torch
from torch import nn

from cellwright.layers.fast_path import attach, engine_of
from cellwright.layers.stack import Stack
from cellwright.layers.stock import FAST_PATH, STOCK_CLASSES, is_converted
from cellwright.layers.subclasses import has_own_equations
from cellwright.scanning.job import shallow_copy

Model = TypeVar("Model", bound=nn.Module)

_LAYER_NAMES = "RNN", "LSTM", "GRU"
_CELL_NAMES = "RNNCell", "LSTMCell", "GRUCell"


class NotConvertedWarning(UserWarning):
    """`convert` left a recurrent module as it was. It gives the same results, at the same speed."""


def convert(model: Model) -> Model:
    """Makes every torch.nn RNN, LSTM and GRU in `model` run on fused kernels, in place. Returns `model`.

    Each layer stays the same object, of the same class. One warning lists what was left alone, and why.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"convert takes a torch.nn.Module, not {type(model).__name__}")
    left: dict[str, list[str]] = {}
    ours: set[nn.Module] = set()
    for name, module in model.named_modules():
        if isinstance(module, Stack):
            ours.update(module.modules())
        if module in ours or is_converted(module):
            continue
        if reason := _obstacle(module) or (isinstance(module, STOCK_CLASSES) and _attached(module)):
            left.setdefault(reason, []).append(f"{name or 'the model'} ({_class_name(module)})")
    if left:
        lines = [f"  {', '.join(names)}: {reason}" for reason, names in left.items()]
        warnings.warn("\n".join(["convert left these as they are:", *lines]), NotConvertedWarning, 2)
    return model


def _attached(layer: Any) -> str | None:
    """Converts the layer, or says why not."""
    try:
        attach(layer)
    except (TypeError, ValueError) as error:
        return f"its weights or settings are not those of torch.nn's layer ({error})"
    return None


def _class_name(module: nn.Module) -> str:
    return getattr(module, "original_name", type(module).__name__)


def _obstacle(module: Any) -> str | None:
    """Why a recurrent module cannot be converted."""
    if isinstance(module, torch.jit.ScriptModule):
        recurrent = _class_name(module) in _LAYER_NAMES + _CELL_NAMES or _calls_recurrence(module)
        return "TorchScript runs no Python; convert the model that it was made from" if recurrent else None
    if isinstance(module, nn.RNNCellBase):
        return "a cell takes one step, and the loop is in your code; give the loop's body to cw.scan"
    if isinstance(module, STOCK_CLASSES):
        if "forward" in vars(module):
            return "something else has replaced its forward; convert first"
        own = has_own_equations(type(module))
        return "its forward never calls torch.nn's; give its step to cw.scan" if own else None
    if isinstance(module, nn.RNNBase):
        return "it is not an RNN, LSTM or GRU, so its equations are unknown"
    if type(module).__module__.startswith("torch.ao.") and _class_name(module) in _LAYER_NAMES + _CELL_NAMES:
        return "it is quantised; for int8 kernels, give the float model to cw.freeze"
    if isinstance(module, torch.fx.GraphModule) and _calls_recurrence(module):
        return "its graph calls PyTorch's operator itself; convert the model that it was made from"
    return None


def _calls_recurrence(module: Any) -> bool:
    """For a graph in which the layer is no longer a module, as after `torch.jit.freeze` or `torch.export`."""
    graph = str(getattr(module, "graph", "")).replace("aten.", "aten::")
    return any(f"aten::{name}" in graph for name in ("lstm", "gru", "rnn_tanh", "rnn_relu"))


def as_stack(layer: nn.Module) -> Any:
    """A converted layer as a `Stack` that shares its parameters, hooks and parametrizations.

    Any other module is returned as it is, and so is a subclass with a forward pass of its own.
    """
    if not is_converted(layer) or not vars(layer)[FAST_PATH].replaces_forward:
        return layer
    engine, path = engine_of(layer), vars(layer)[FAST_PATH]
    state = path.without_own(vars(layer))
    stock_only = "_flat_weights", "_flat_weights_names", "_flat_weight_refs", "_all_weights"
    own = {*stock_only, "_compiled_call_impl", *vars(engine).keys() - vars(nn.Module()).keys()}
    stack = shallow_copy(engine, **{name: value for name, value in state.items() if name not in own})
    if nn.utils.parametrize.is_parametrized(layer):
        nn.utils.parametrize._inject_new_class(stack)
        for name in stack.parametrizations:
            nn.utils.parametrize._inject_property(stack, name)
    return stack
