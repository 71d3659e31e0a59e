"""The private names of PyTorch that cellwright relies on.

A release may drop any of them. `MISSING` then names it, its stand-in gives the cautious answer, and scans run
as plain loops: that costs speed, never a result.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

MISSING: list[str] = []


def find(path: str, stand_in: Any = None) -> Any:
    """`path` is "module:attribute.attribute"."""
    module, _, names = path.partition(":")
    try:
        return functools.reduce(getattr, names.split("."), importlib.import_module(module))
    except (ImportError, AttributeError):
        MISSING.append(path.replace(":", "."))
        return stand_in


def _yes(*_: Any) -> bool:
    return True


def _no(*_: Any) -> bool:
    return False


TorchDispatchMode = find("torch.utils._python_dispatch:TorchDispatchMode", object)
without_dispatch_modes = find("torch.utils._python_dispatch:_disable_current_modes", contextlib.nullcontext)
without_function_modes = find("torch._C:DisableTorchFunction", contextlib.nullcontext)
without_function_subclasses = find("torch._C:DisableTorchFunctionSubclass", contextlib.nullcontext)
tree_map_only = find("torch.utils._pytree:tree_map_only")
dispatch_modes = find("torch._C:_len_torch_dispatch_stack", _yes)
is_jit_tracing = find("torch._C:_is_tracing", torch.jit.is_tracing)
is_any_autocast_enabled = find("torch._C:_is_any_autocast_enabled", _yes)
is_zero_tensor = find("torch:Tensor._is_zerotensor", _yes)
assert_async = find("torch:_assert_async", lambda condition, message: None)
OPERATOR_TYPES = find("torch._ops:OperatorBase", type), find("torch._ops:OpOverloadPacket", type)
MODULE_CALL = find("torch.nn:Module._call_impl.__code__")

_transforms_are_active = find("torch._C:_are_functorch_transforms_active", _yes)
_is_wrapped = find("torch._C:_functorch.is_functorch_wrapped_tensor", _no)
_is_batched = find("torch._C:_functorch.is_legacy_batchedtensor", _yes)
_unwrap = find("torch._C:_functorch.get_unwrapped")
_include_key = find("torch._C:_SetExcludeDispatchKeyGuard")
_has_forward_levels = find("torch.autograd.forward_ad:_current_level") is not None
_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
_GLOBAL_HOOKS = [find(f"torch.nn.modules.module:_global{name}", {0: None}) for name in _HOOKS]
MODULE_TABLES = "_parameters", "_buffers", "_modules"
MODULE_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}
find("torch:ops.aten.add.Tensor._schema")
find("torch:UntypedStorage._cdata")


def is_transformed() -> bool:
    """Whether this call is inside a torch.func transform or a forward-mode derivative."""
    return (
        _transforms_are_active() or not _has_forward_levels or torch.autograd.forward_ad._current_level >= 0
    )


def is_wrapped(tensor: Tensor) -> bool:
    """Whether a torch.func transform, or a batched backward pass, has wrapped the tensor."""
    return _is_wrapped(tensor) or _is_batched(tensor)


def unwrapped(tensor: Tensor) -> Tensor:
    while _is_wrapped(tensor):
        tensor = _unwrap(tensor)
    return tensor


def is_stand_in(tensor: Tensor) -> bool:
    """Whether it is one of the tensors without values on which PyTorch traces programs."""
    return type(tensor).__module__.startswith("torch._subclasses")


def storage_of(tensor: Tensor) -> int:
    """Equal for tensors that share memory, even if they are empty."""
    return tensor.untyped_storage()._cdata


def has_hooks(module: nn.Module) -> bool:
    own = module.__dict__
    return bool(own[_HOOKS[0]] or own[_HOOKS[1]] or own[_HOOKS[2]] or own[_HOOKS[3]] or any(_GLOBAL_HOOKS))


@contextlib.contextmanager
def autograd_within_an_operator() -> Iterator[None]:
    """The dispatcher switches autograd off around an operator's implementation."""
    keys = torch._C.DispatchKey
    with _include_key(keys.AutogradFunctionality, False), _include_key(keys.ADInplaceOrView, False):
        yield


class Schema(NamedTuple):
    defaults: dict[str, Any]  # of every argument, in order
    written: tuple[str, ...]
    returns_tensors: bool


@functools.cache
def schema_of(operator: Any) -> Schema:
    arguments, results = operator._schema.arguments, operator._schema.returns
    return Schema(
        {argument.name: argument.default_value for argument in arguments},
        tuple(a.name for a in arguments if a.alias_info and a.alias_info.is_write),
        any("Tensor" in str(result.type) for result in results),
    )


def decomposition_of(operator: Any) -> Any:
    """PyTorch's own definition of an ATen operation in terms of others, if it has one."""
    if operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
        return operator.decompose
    with contextlib.suppress(ImportError, AttributeError):
        return importlib.import_module("torch._decomp").decomposition_table.get(operator)
    return None
