"""Copies of whole models, whatever their modules hold."""

from __future__ import annotations

import copy
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

Module = TypeVar("Module", bound=nn.Module)

FROZEN = "_frozen_attributes"  # the names of those that `freeze` gave a module


def snapshot_of(model: Module) -> Module:
    """A copy in eval mode that needs no gradients, and is not frozen."""
    with torch.inference_mode(False), _Detaching():
        try:
            snapshot = copy.deepcopy(model)
        except TypeError:
            snapshot = copy.deepcopy(model, _uncopyable(model))
        for module in snapshot.modules():
            thaw(module)
        for parameter in snapshot.parameters():
            parameter.requires_grad = False
        snapshot.eval()
    return snapshot


def thaw(module: nn.Module) -> None:
    """Takes from a copy what `freeze` gave its original."""
    # torch.nn's recurrent layers copy their compiled call too, which runs the original.
    for name in (*vars(module).pop(FROZEN, ()), "_compiled_call_impl"):
        vars(module).pop(name, None)


class _Detaching(TorchFunctionMode):
    """deepcopy refuses computed tensors, such as a pruned weight or a state kept from the last call."""

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **kwargs or {})


def _uncopyable(model: nn.Module) -> dict[int, Any]:
    """By id, attributes such as locks and open files, which the copy must share."""
    known: dict[int, Any] = {id(each): each for each in (*model.modules(), *model.parameters())}
    shared = {}
    for value in [value for module in model.modules() for value in vars(module).values()]:
        try:
            copy.deepcopy(value, dict(known))
        except TypeError:
            shared[id(value)] = value
    return shared
