"""Inference-only snapshots of models, layers and cells, for serving and streaming.

A frozen module keeps its class, since users' code and PyTorch's tools branch on it. Attributes of the
instance redirect its calls. They are partials of the module, and so follow it into copies and pickles.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from cellwright import internals
from cellwright.cells import Cell
from cellwright.internals import has_hooks
from cellwright.layers.arguments import ShapeError
from cellwright.layers.chains import chain_of_stack
from cellwright.layers.convert import NotConvertedWarning, convert
from cellwright.layers.fast_path import engine_of, is_our_forward
from cellwright.layers.packed_weights import forget, packed_weights
from cellwright.layers.snapshots import FROZEN, Module, snapshot_of, thaw
from cellwright.layers.stack import Stack
from cellwright.layers.stock import FAST_PATH, STOCK_CLASSES, is_converted
from cellwright.scanning.api import make_job
from cellwright.scanning.chains import Chained, Chains, Part, aside, chain_of_cell
from cellwright.scanning.choice import is_plain_call
from cellwright.scanning.job import Job, Results, unpack
from cellwright.scanning.memos import are_plain
from cellwright.scanning.reports import backend
from cellwright.scanning.running import run

PRECISIONS = ("float32", "bfloat16", "int8")


def freeze(model: Module, precision: str = "float32") -> Module:
    """A copy of a model, layer or cell in eval mode, with its recurrent weights packed once.

    No gradient flows through what is frozen: our layers, torch.nn's and their subclasses, and cells.

    `precision` is that of their matrix products: float32, bfloat16 or int8. Inputs, states and gates stay
    as they are. A processor without instructions for a narrow precision uses float32.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"freeze takes a torch.nn.Module, not {type(model).__name__}")
    if precision not in PRECISIONS:
        raise ValueError(f"precision must be one of {', '.join(PRECISIONS)}; got {precision!r}")
    snapshot = snapshot_of(model)
    layers = [each for each in snapshot.modules() if isinstance(each, (Stack, *STOCK_CLASSES))]
    within = {module for layer in layers if isinstance(layer, Stack) for module in layer.modules()}
    cells: list[nn.Module] = [
        each for each in snapshot.modules() if isinstance(each, (nn.RNNCellBase, Cell)) and each not in within
    ]
    if not layers and snapshot not in cells and _takes_a_state(snapshot):
        cells.append(snapshot)
    if not layers and not cells:
        message = f"{type(model).__name__} holds no recurrent layer or cell that can be frozen"
        warnings.warn(message, NotConvertedWarning, stacklevel=2)
    for layer in layers:
        _freeze_layer(layer, precision)
    for cell in cells:
        _redirect(cell, precision, _call_cell, _run_cell)
    return snapshot


def FrozenLayer(snapshot: Stack, precision: str) -> Stack:
    """The name under which pickles of versions up to 0.2 ask for a frozen layer."""
    return freeze(snapshot, precision)


def _takes_a_state(module: nn.Module) -> bool:
    if isinstance(module, torch.jit.ScriptModule):
        return False
    try:
        inspect.signature(module.forward).bind("x", "state")
    except (TypeError, ValueError):
        return False
    return True


def _freeze_layer(layer: Any, precision: str) -> None:
    if not isinstance(layer, Stack):
        convert(layer)
    _redirect(layer, precision, _call_layer, _run_layer)
    if isinstance(layer, Stack) or is_converted(layer):
        _pack_layer(layer, precision)  # now, so that no request has to wait


def _redirect(module: nn.Module, precision: str, call: Callable, run_packed: Callable) -> None:
    attributes: dict[str, Any] = {
        "_call_impl": functools.partial(call, module, precision),
        "_run_packed": functools.partial(run_packed, module, precision),
        "train": functools.partial(_stay_in_eval_mode, module),
        "_replicate_for_data_parallel": functools.partial(_replicate, module),
    }
    if not hasattr(module, "precision"):
        attributes["precision"] = str(_first_weight(module).dtype).removeprefix("torch.")
    vars(module).update(attributes, **{FROZEN: tuple(attributes)})
    module.register_load_state_dict_post_hook(forget)


def _first_weight(module: nn.Module) -> Tensor:
    return next(module.parameters(), torch.zeros(()))


def _stay_in_eval_mode(module: Module, mode: bool = True) -> Module:
    return module


def _replicate(module: nn.Module) -> nn.Module:
    """DataParallel's replica runs its own copies of the weights. It lives for one call, so packs nothing."""
    if is_converted(module):
        replica = vars(module)[FAST_PATH].replicate()
    else:
        replica = type(module)._replicate_for_data_parallel(module)
    thaw(replica)
    vars(replica)["_call_impl"] = functools.partial(_call_detached, replica)
    return replica


def _call_detached(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    # A step that calls this module would not compile with `no_grad` around PyTorch's in-place operations.
    return internals.tree_map_only(Tensor, Tensor.detach, type(module)._call_impl(module, *args, **kwargs))


def _part(module: nn.Module, precision: str, index: int, job: Job) -> Part | None:
    """Packs a cell, and tells the module which precision is really in use. None if it cannot be chained."""
    if not (packed := packed_weights(module, precision).cell(index, job.weights).packed(job)):
        return None
    found, frozen = packed
    if "precision" in vars(module)[FROZEN]:
        vars(module)["precision"] = frozen.precision
    is_simple = found.is_flat and len(found.trace.outputs) == 1
    return Part(frozen.kernel, frozen.packed, frozen.stand_ins) if is_simple else None


def _stack_of(layer: Any) -> Stack:
    return engine_of(layer) if is_converted(layer) else layer


def _pack_layer(layer: Any, precision: str) -> None:
    stack = _stack_of(layer)
    x = _first_weight(layer).new_zeros(1, 1, stack.input_size)
    # An imported layer's stored state can fix the batch; its first call then packs.
    with contextlib.suppress(ShapeError), aside(), torch.no_grad(), backend("cpu"):
        for index, job in enumerate(stack.example_jobs(x, None, None, None)):
            _part(layer, precision, index, job)


def _run_layer(layer: nn.Module, precision: str, index: int, job: Job) -> Results:
    with torch.no_grad():
        if not is_plain_call():
            return run(job)
        return packed_weights(layer, precision).cell(index, job.weights).run(job)


def _call_layer(layer: Any, precision: str, /, *args: Any, **kwargs: Any) -> Any:
    x, hx = args if len(args) == 2 and not kwargs else _input_and_state(args, kwargs)
    own = layer.__dict__  # a module's attributes are slow to read
    wrapped = "forward" in own and not is_our_forward(own["forward"])
    hooked = wrapped or own["_forward_hooks"] or own["_forward_pre_hooks"]
    needs_stock_dtypes = FAST_PATH in own and internals.is_any_autocast_enabled()
    if is_plain_call() and not (hooked or needs_stock_dtypes or any(internals.GLOBAL_FORWARD_HOOKS)):
        packed = packed_weights(layer, precision)
        if packed.chains is None:
            packed.chains = Chains(functools.partial(_chain_of_layer, precision))
        if results := packed.chains.run(layer, x, hx, (), own["batch_first"]):
            return results
    with torch.no_grad():
        return type(layer)._call_impl(layer, *args, **kwargs)


def _input_and_state(args: tuple, kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """Both are None if the call gives anything else."""
    if len(args) == 1 and len(kwargs) == ("hx" in kwargs):
        return args[0], kwargs.get("hx")
    given = dict(zip(("input", "hx"), args, strict=False))
    given |= {name: value for name, value in kwargs.items() if value is not None}
    plain = len(args) <= 2 and given.keys() <= {"input", "hx"}
    return (given.get("input"), given.get("hx")) if plain else (None, None)


@torch.no_grad()
def _chain_of_layer(precision: str, layer: Any, x: Tensor, hx: Any) -> Chained | None:
    if is_converted(layer):
        is_plain = vars(layer)[FAST_PATH].replaces_forward
    else:
        is_plain = type(layer).forward is Stack.forward
    part_of = functools.partial(_part, layer, precision)
    return chain_of_stack(_stack_of(layer), x, hx, part_of) if is_plain else None


def _run_cell(cell: nn.Module, precision: str, job: Job) -> Results:
    """What `cw.scan` calls."""
    with torch.no_grad():
        if not is_plain_call() or has_hooks(cell):
            return run(job)
        return packed_weights(cell, precision).cell(0, {}).run(job)


def _call_cell(cell: nn.Module, precision: str, /, *args: Any, **kwargs: Any) -> Any:
    needs_stock_dtypes = internals.is_any_autocast_enabled() and isinstance(cell, nn.RNNCellBase)
    if len(args) == 2 and not kwargs and is_plain_call() and not (has_hooks(cell) or needs_stock_dtypes):
        packed = packed_weights(cell, precision)
        packed.chains = chains = packed.chains or Chains(functools.partial(_chain_of_cell, precision))
        result = chains.run(cell, *args)
        if result is None:
            result = chains.run(cell, *internals.tree_map_only(Tensor, _contiguous, args))
        if result is not None:
            return result
    return _call_detached(cell, *args, **kwargs)


def _contiguous(tensor: Tensor) -> Tensor:
    return tensor.contiguous() if are_plain([tensor]) else tensor


@torch.no_grad()
def _chain_of_cell(precision: str, cell: nn.Module, x: Tensor, state: Any) -> Chained | None:
    job = make_job(cell, x.unsqueeze(0), state)
    is_a_batch = all(tensor.dim() == 2 and len(tensor) == len(x) for tensor in (x, *job.states))
    if not (is_a_batch and (part := _part(cell, precision, 0, job))):
        return None
    container = unpack(cell.forward(x, state), "the cell's result")[0]  # it may not be the one that is given
    return chain_of_cell(part, x, job.states, container)
