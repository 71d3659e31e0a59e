"""Swaps torch.nn's recurrent layers for ours."""

from __future__ import annotations

import warnings
import weakref
from typing import Any, TypeVar

from torch import nn

from cellwright.layers.arguments import stock_arguments
from cellwright.layers.named import GRU, LSTM, RNN

Model = TypeVar("Model", bound=nn.Module)

_REPLACEMENTS: dict[type, Any] = {nn.RNN: RNN, nn.LSTM: LSTM, nn.GRU: GRU}
_MODULE_STATE = frozenset(vars(nn.Module()))


def convert(model: Model) -> Model:
    """Replaces every torch.nn RNN, LSTM and GRU in `model`, and returns it (or its replacement).

    Parameters are shared, so an existing optimiser keeps working. Hooks and parametrizations carry over.
    """
    return _converted(model, {})


def _converted(module: Any, done: dict[nn.Module, nn.Module]) -> Any:
    if module not in done:
        kind = nn.utils.parametrize.type_before_parametrizations(module)
        done[module] = _replacement(module, kind) if kind in _REPLACEMENTS else module
        if isinstance(module, nn.RNNBase) and kind not in _REPLACEMENTS:
            warnings.warn(
                f"{kind.__name__} is left as it is: a subclass may compute something else", stacklevel=3
            )
        for name, child in module._modules.items():
            if child is not None:
                module._modules[name] = _converted(child, done)
    return done[module]


def _replacement(old: Any, kind: type) -> nn.Module:
    new = _REPLACEMENTS[kind](**stock_arguments(old, kind), device="meta")
    new.dropout = old.dropout
    # Taking over the module's own tables brings parameters, buffers, hooks and the training flag.
    own = vars(kind(1, 1, device="meta")).keys() - _MODULE_STATE
    own.add("_compiled_call_impl")  # it would call the old layer
    vars(new).update({name: value for name, value in vars(old).items() if name not in own})
    for hook in new._load_state_dict_pre_hooks.values():
        if hook.with_module:
            hook.module = weakref.ref(new)
    if nn.utils.parametrize.is_parametrized(old):
        nn.utils.parametrize._inject_new_class(new)
        for name in old.parametrizations:
            nn.utils.parametrize._inject_property(new, name)
    return new
