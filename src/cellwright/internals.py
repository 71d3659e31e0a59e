"""The private names of PyTorch and llvmlite that cellwright relies on.

A release may drop any of them. `MISSING` then names it, its stand-in gives the cautious answer, and scans run
as plain loops: that costs speed, never a result.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

MISSING: list[str] = []
_Function = TypeVar("_Function", bound=Callable)


def find(path: str, stand_in: Any = None) -> Any:
    """`path` is "module:attribute.attribute"."""
    try:
        return find_now(path)
    except LookupError:
        MISSING.append(path.replace(":", "."))
        return stand_in


def find_shortcut(path: str, stand_in: Any = None) -> Any:
    """As `find`, for a name that only saves microseconds: kernels still run without it."""
    try:
        return find_now(path)
    except LookupError:
        return stand_in


def find_now(path: str) -> Any:
    """As `find`, for a name that only some calls need, or that is slow to import. Raises LookupError."""
    module, _, names = path.partition(":")
    try:
        return functools.reduce(getattr, filter(None, names.split(".")), importlib.import_module(module))
    except (ImportError, AttributeError) as error:
        raise LookupError(f"this release lacks {path.replace(':', '.')}") from error


def _yes(*_: Any) -> bool:
    return True


def _no(*_: Any) -> bool:
    return False


def _map_containers(kind: type, change: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return type(tree)({key: _map_containers(kind, change, item) for key, item in tree.items()})
    if isinstance(tree, (tuple, list)):
        items = [_map_containers(kind, change, item) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    return change(tree) if isinstance(tree, kind) else tree


TorchDispatchMode = find("torch.utils._python_dispatch:TorchDispatchMode", object)
without_dispatch_modes = find("torch.utils._python_dispatch:_disable_current_modes", contextlib.nullcontext)
without_function_modes = find("torch._C:DisableTorchFunction", contextlib.nullcontext)
without_function_subclasses = find("torch._C:DisableTorchFunctionSubclass", contextlib.nullcontext)
tree_map_only = find("torch.utils._pytree:tree_map_only", _map_containers)
tree_flatten_with_path = find("torch.utils._pytree:tree_flatten_with_path")
tree_leaves_with_path = find("torch.utils._pytree:tree_leaves_with_path")
tree_unflatten = find("torch.utils._pytree:tree_unflatten")
dispatch_modes = find("torch._C:_len_torch_dispatch_stack", _yes)
is_jit_tracing = find("torch._C:_is_tracing", torch.jit.is_tracing)
is_any_autocast_enabled = find("torch._C:_is_any_autocast_enabled", _yes)
is_zero_tensor = find("torch:Tensor._is_zerotensor", _yes)
assert_async = find("torch:_assert_async", lambda condition, message: None)
OPERATOR_TYPES = find("torch._ops:OperatorBase", type), find("torch._ops:OpOverloadPacket", type)
MODULE_CALL = find("torch.nn:Module._call_impl.__code__")

UNPATCHED_ADDMM = find("torch._C:_VariableFunctions.addmm", torch.addmm)
EXTENSION_FILE = find("torch._C:__file__", torch.__file__)
DYNAMO_BUILDER = "torch._dynamo.variables.builder"
TENSOR_METHODS_MODULE = Tensor.split.__module__
plain_attention = find("torch:ops.aten._scaled_dot_product_attention_math")
safe_softmax = find("torch:ops.aten._safe_softmax")
assert_operator = find("torch:ops.aten._assert_async.msg")

_transforms_are_active = find("torch._C:_are_functorch_transforms_active", _yes)
_is_wrapped = find("torch._C:_functorch.is_functorch_wrapped_tensor", _no)
is_batched_gradient = find("torch._C:_functorch.is_legacy_batchedtensor", _yes)
_unwrap = find("torch._C:_functorch.get_unwrapped")
_mapped_dim = find("torch._C:_functorch.maybe_get_bdim")
_transform_stack = find("torch._C:_functorch.get_interpreter_stack")
_as_vmap = find("torch._C:_functorch.CVmapInterpreterPtr")
dynamo_callback = find("torch._C:_dynamo.eval_frame.get_eval_frame_callback", _yes)
_clear_transforms = find("torch._functorch.pyfunctorch:temporarily_clear_interpreter_stack")
_why_hooks_are_off = find("torch._C:_autograd._saved_tensors_hooks_get_disabled_error_message")
_hooks_on = find("torch._C:_autograd._saved_tensors_hooks_enable")
_hooks_off = find("torch._C:_autograd._saved_tensors_hooks_disable")
_include_key = find("torch._C:_SetExcludeDispatchKeyGuard")
_has_forward_levels = find("torch.autograd.forward_ad:_current_level") is not None
_TensorGuards = find_shortcut("torch._C:_dynamo.guards.TensorGuards")
empty_on_cpu = find_shortcut(  # twice as quick, as it bypasses the dispatcher
    "torch._C:_dynamo.guards._empty_strided_cpu",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cpu"),
)
# The address of a C function from a tensor's Python object to its `data_ptr`, which Inductor's kernels call.
DATA_PTR_FUNCTION = find_shortcut("torch._C:_dynamo.guards._torchinductor_pyobject_tensor_data_ptr", 0)
_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
_GLOBAL_HOOKS = [find(f"torch.nn.modules.module:_global{name}", {0: None}) for name in _HOOKS]
GLOBAL_FORWARD_HOOKS = _GLOBAL_HOOKS[:2]
MODULE_TABLES = "_parameters", "_buffers", "_modules"
RNN_CACHES = "_flat_weights", "_flat_weight_refs"  # which torch.nn's recurrent layers refresh as they run
MODULE_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}
find("torch:ops.aten.add.Tensor._schema")
find("torch:UntypedStorage._cdata")
find("torch.autograd:Function._backward_cls._forward_cls")


def is_transformed() -> bool:
    """Whether this call is inside a torch.func transform or a forward-mode derivative."""
    return (
        _transforms_are_active() or not _has_forward_levels or torch.autograd.forward_ad._current_level >= 0
    )


def is_wrapped(tensor: Tensor) -> bool:
    """Whether a torch.func transform, or a batched backward pass, has wrapped the tensor."""
    return _is_wrapped(tensor) or is_batched_gradient(tensor)


def unwrapped(tensor: Tensor) -> Tensor:
    while _is_wrapped(tensor):
        tensor = _unwrap(tensor)
    return tensor


def transforms() -> set[str]:
    """The kinds of those that are active: Vmap, Grad, Jvp or Functionalize."""
    kinds = {level.key().name for level in _transform_stack() or ()}
    return kinds | {"Jvp"} if torch.autograd.forward_ad._current_level >= 0 else kinds


def vmap_sizes() -> list[int]:
    return [_as_vmap(level).batchSize() for level in _transform_stack() or () if level.key().name == "Vmap"]


@contextlib.contextmanager
def without_transforms() -> Iterator[None]:
    """Also allows hooks on saved tensors, which `grad` forbids."""
    message = _why_hooks_are_off()
    _hooks_on()
    try:
        with _clear_transforms():
            yield
    finally:
        if message is not None:
            _hooks_off(message)


def gradient_levels(tensor: Tensor) -> int:
    """How many levels of autograd track the tensor: one for each `grad` around it, and PyTorch's own."""
    return tensor.requires_grad + (gradient_levels(_unwrap(tensor)) if _is_wrapped(tensor) else 0)


def first_member(tensor: Tensor) -> Tensor:
    """The plain tensor that a wrapped one is at index 0 of every vmap. It needs `without_transforms`."""
    if not _is_wrapped(tensor):
        return tensor
    inner, dim = first_member(_unwrap(tensor)), _mapped_dim(tensor)
    return inner if dim < 0 else inner.select(dim, 0)


def is_stand_in(tensor: Tensor) -> bool:
    """Whether it is one of the tensors without values on which PyTorch traces programs."""
    return type(tensor).__module__.startswith("torch._subclasses")


def storage_of(tensor: Tensor) -> int:
    """Equal for tensors that share memory, even if they are empty."""
    return tensor.untyped_storage()._cdata


def tensor_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Dynamo's native test of its arguments' types, shapes, strides, `requires_grad` and dispatch keys."""
    if _TensorGuards is None:
        return _no
    return _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def example_of(size: torch.SymInt) -> int | None:
    """Its value in the call that is being traced. Unlike `int`, this does not tie the program to that."""
    return getattr(size.node, "hint", None)


def version_of(tensor: Tensor) -> Hashable:
    """It changes when the tensor is written in place."""
    try:
        return tensor._version
    except AttributeError:
        return object()


def function_of(context: Any) -> Any:
    """The custom autograd function whose call has this context."""
    return context._forward_cls


def accumulation_hooks(tensor: Tensor) -> Collection[Any]:
    return (getattr(tensor, "_post_accumulate_grad_hooks", None) or {}).values()


def llvm_locks() -> list[Any]:
    """Every call into LLVM holds them, even those of finalisers, which run on any thread at any time."""
    lock = find("llvmlite.binding:ffi.lib._lock")
    return [] if lock is None else [lock]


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


def forget_plans(scripted: Any) -> None:
    """Of a TorchScript function or module. Once it has run, it would keep to its fused plans."""
    is_module = isinstance(scripted, torch.jit.ScriptModule)
    for each in map(scripted._c._get_method, scripted._c._method_names()) if is_module else [scripted]:
        each._debug_flush_compilation_cache()


def out_of_place(func: Any) -> Any:
    """The operation that returns what this one writes to its first argument, if there is one."""
    name = func.overloadpacket.__name__
    packet = getattr(torch.ops.aten, name[:-1], None) if name.endswith("_") else None
    return getattr(packet, func._overloadname, None)


def decomposition_of(operator: Any) -> Any:
    """PyTorch's own definition of an ATen operation in terms of others, if it has one."""
    if operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
        return operator.decompose
    with contextlib.suppress(ImportError, AttributeError):
        return importlib.import_module("torch._decomp").decomposition_table.get(operator)
    return None


def assume_constant_result(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without its slow import."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def dynamo_frame() -> Any:
    """The frame that Dynamo is reading. Its `output` is the program so far."""
    return find_now("torch._dynamo.symbolic_convert:InstructionTranslator.current_tx")().output.current_tx


def dynamo_variable(value: Any, source: Any = None) -> Any:
    return find_now("torch._dynamo.variables:VariableTracker.build")(dynamo_frame(), value, source)


def dynamo_globals(variables: dict[str, Any]) -> Any:
    """Dynamo's variable for the globals of a function."""
    name = dynamo_frame().output.install_global_by_id("___step_globals", variables)
    return dynamo_variable(variables, find_now("torch._dynamo.source:GlobalSource")(name))


def dynamo_admitting_rnns() -> contextlib.AbstractContextManager:
    """Dynamo otherwise refuses even to read an attribute of torch.nn's recurrent layers."""
    return find_now("torch._dynamo:config.patch")(allow_rnn=True)


def dynamo_kind(variable: Any) -> set[str]:
    """The names of a Dynamo variable's classes."""
    return {kind.__name__ for kind in type(variable).__mro__}


def add_dynamo_guard(
    what: str, read: Callable[..., Hashable], expected: Hashable, sources: Sequence[Any]
) -> None:
    """The program is used only while `read`, given a call's values at `sources`, gives `expected`."""
    helpers = find_now("torch._dynamo.guards:_get_closure_vars")
    add_lambda = find_now("torch._dynamo.guards:GuardBuilder.add_python_lambda_leaf_guard_to_root")
    names = [source.name() if callable(source.name) else source.name for source in sources]

    def add(builder: Any, _: Any) -> None:
        condition = f"read({', '.join(map(builder.arg_ref, names))}) == expected"
        add_lambda(
            builder, [condition], [f"{what} changed"], {**helpers(), "read": read, "expected": expected}
        )

    guard = find_now("torch._dynamo.source:GlobalStateSource")().make_guard(add)
    find_now("torch._dynamo.guards:install_guard")(guard)
