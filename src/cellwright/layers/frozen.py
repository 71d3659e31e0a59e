"""Inference-only snapshots of models, layers and cells, for serving and streaming.

A frozen module keeps its class, since users' code and PyTorch's tools branch on it. Attributes of the
instance redirect its calls. They are partials of the module, and so follow it into copies and pickles.
"""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks
from torch.utils._pytree import tree_map_only

from cellwright.cells import Cell
from cellwright.layers.arguments import ShapeError
from cellwright.layers.convert import NotConvertedWarning, convert
from cellwright.layers.fast_path import engine_of
from cellwright.layers.packed_weights import PackedWeights, forget, packed_weights
from cellwright.layers.snapshots import FROZEN, Module, snapshot_of, thaw
from cellwright.layers.stack import Stack
from cellwright.layers.stock import FAST_PATH, STOCK_CLASSES, is_converted
from cellwright.scanning import has_hooks
from cellwright.scanning.api import make_job
from cellwright.scanning.choice import is_plain_call
from cellwright.scanning.forcing import backend
from cellwright.scanning.job import Job, pack, unpack
from cellwright.scanning.programs import load_backend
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
        _chain_of_layer(layer, packed_weights(layer, precision))  # now, so that no request has to wait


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
    return tree_map_only(Tensor, Tensor.detach, type(module)._call_impl(module, *args, **kwargs))


def _pack(module: nn.Module, packed: PackedWeights, index: int, job: Job) -> Any:
    """The job's trace and its packed form, or None. Tells the module which precision is really in use."""
    found = packed.cell(index, job.weights).packed(job)
    if found and "precision" in vars(module)[FROZEN]:
        vars(module)["precision"] = found[1].precision
    return found


def _chain(found: Sequence[Any], dtype: torch.dtype, stacked: bool = True) -> Any:
    if dtype == torch.float32 and all(each and not each[0].noise for each in found):
        return load_backend("cpu").Chain([frozen for _, frozen in found], stacked)
    return None


def _run_layer(layer: nn.Module, precision: str, index: int, job: Job) -> list[Tensor]:
    with torch.no_grad():
        if not is_plain_call():
            return run(job)
        return packed_weights(layer, precision).cell(index, job.weights).run(job)


def _call_layer(layer: Any, precision: str, /, *args: Any, **kwargs: Any) -> Any:
    # A streaming step takes a few microseconds, so its plain form has a short way of its own.
    x, hx = args if len(args) == 2 and not kwargs else _input_and_state(args, kwargs)
    own = layer.__dict__  # a module's attributes are slow to read
    hooked = own["_forward_hooks"] or own["_forward_pre_hooks"]
    hooked = hooked or _global_forward_hooks or _global_forward_pre_hooks
    needs_stock_dtypes = FAST_PATH in own and torch._C._is_any_autocast_enabled()
    if is_plain_call() and not (hooked or needs_stock_dtypes):
        chains = (packed := packed_weights(layer, precision)).chains
        if short := chains[None] if chains else _chain_of_layer(layer, packed):
            chain, container, starts_at_zero = short
            if (type(hx) is container and (container is Tensor or hx)) or (hx is None and starts_at_zero):
                # One step of one sequence reads the same either way round.
                swap = own["batch_first"] and type(x) is Tensor and x.dim() == 3
                swap = swap and x.numel() != own["input_size"]
                states = (hx,) if type(hx) is Tensor else hx or ()
                if results := chain.run(x.transpose(0, 1) if swap else x, states):
                    y, finals = results
                    y = y.transpose(0, 1).detach() if swap else y  # no view, which `detach_` refuses
                    if container is Tensor:
                        return y, finals[0]
                    return y, tuple(finals) if container is tuple else pack(container, finals)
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


def _chain_of_layer(layer: Any, packed: PackedWeights) -> tuple[Any, type, bool] | None:
    """Packs each cell. Returns any short way, its states' container, and whether they start at zero."""
    stack: Stack
    if is_converted(layer):
        stack, own_forward = engine_of(layer), not vars(layer)[FAST_PATH].replaces_forward
    elif isinstance(layer, Stack):
        stack, own_forward = layer, type(layer).forward is not Stack.forward or "forward" in vars(layer)
    else:
        return None
    like = _first_weight(layer)
    with (
        torch.autocast("cpu", enabled=False),
        torch.no_grad(),
        torch.random.fork_rng(devices=[]),
        backend("cpu"),
    ):
        try:
            jobs = stack.example_jobs(like.new_zeros(1, 1, stack.input_size), None, None, None)
        except ShapeError:  # an imported layer's stored state can fix the batch; its first call then packs
            packed.chains[None] = None
            return None
        found = [_pack(layer, packed, index, job) for index, job in enumerate(jobs)]
    # A hook may yet compute other weights.
    simple = not (own_forward or layer._forward_pre_hooks or stack.bidirectional or stack._outputs_only)
    short = None
    if simple and (chain := _chain(found, like.dtype)):
        short = (
            chain,
            stack._container or Tensor,
            not any(state.any() for job in jobs for state in job.states),
        )
    packed.chains[None] = short
    return short


def _run_cell(cell: nn.Module, precision: str, job: Job) -> list[Tensor]:
    """What `cw.scan` calls."""
    with torch.no_grad():
        if not is_plain_call() or has_hooks(cell):
            return run(job)
        return packed_weights(cell, precision).cell(0, {}).run(job)


def _call_cell(cell: nn.Module, precision: str, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 2 and not kwargs and is_plain_call() and not has_hooks(cell):
        result = _step(cell, packed_weights(cell, precision), *args)
        if result is not None:
            return result
    return _call_detached(cell, *args, **kwargs)


def _step(cell: nn.Module, packed: PackedWeights, x: Any, state: Any) -> Any:
    """The new state, or None unless this is a step of a batch that a packed kernel can take."""
    states = state if isinstance(state, (tuple, list)) else (state,)
    widths = []
    for tensor in (x, *states):
        if type(tensor) is not Tensor or tensor.dim() != 2:
            return None
        widths.append(tensor.shape[1])
    if (key := (type(state), *widths)) not in packed.chains:
        same_batch = all(each.shape[0] == x.shape[0] for each in states)
        plain = all(t.dtype is torch.float32 and t.is_cpu and t.numel() for t in (x, *states))
        if not (states and same_batch and plain):
            return None
        packed.chains[key] = _chain_of_cell(cell, packed, x, state)
    if (short := packed.chains[key]) is None:
        return None
    chain, container = short
    results = chain.run(x.contiguous(), [each.contiguous() for each in states])
    return results and pack(container, results[1])


def _chain_of_cell(cell: nn.Module, packed: PackedWeights, x: Tensor, state: Any) -> tuple | None:
    """The short way, and the container that the cell returns, which may not be the one that it is given."""
    job = make_job(cell, x.unsqueeze(0), state, None, None, False, False)
    if chain := _chain([_pack(cell, packed, 0, job)], x.dtype, stacked=False):
        return chain, unpack(cell.forward(x, state), "the cell's result")[0]
    return None
