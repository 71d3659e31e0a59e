"""Hands stock RNN, LSTM and GRU calls on CUDA to cuDNN, so that a drop-in is never slower than torch.nn."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from cellwright.internals import is_transformed
from cellwright.layers.arguments import stock_arguments
from cellwright.layers.stack import Stack
from cellwright.scanning.choice import forced
from cellwright.scanning.compiled import widened
from cellwright.scanning.job import pack, shallow_copy, unpack
from cellwright.scanning.programs import gradients_by_running
from cellwright.scanning.reports import backend
from cellwright.scanning.traces import autocast_dtype

PRESENT = torch.backends.cudnn.is_available()
MAX_STEPS = 65_535

_twins: weakref.WeakKeyDictionary[nn.Module, tuple[nn.RNNBase, list[int]]] = weakref.WeakKeyDictionary()


def takes(layer: Any, input: Any, lengths: Any, resets: Any) -> bool:
    """Whether this call goes to cuDNN. Raises if that was forced and cannot be."""
    wanted = forced()
    if wanted not in (None, "cudnn") or not (wanted or PRESENT):
        return False
    refusal = _refusal(layer, input, lengths, resets)
    if refusal and wanted:
        raise RuntimeError(f"the cudnn back end cannot run {type(layer).__name__}: {refusal}")
    return not refusal


def _refusal(layer: Any, input: Any, lengths: Any, resets: Any) -> str | None:
    x = input.data if isinstance(input, PackedSequence) else input
    if torch.compiler.is_compiling() or not isinstance(x, Tensor) or not accepts(x):
        return "it needs an eager call on a CUDA tensor of a dtype that it supports"
    if not layer.has_stock_equations() or layer.recompute:
        return "it has only torch.nn's equations and options"
    if lengths is not None or resets is not None or is_transformed():
        return "it has no lengths, resets or torch.func transforms"
    if autocast_dtype(x.device) == torch.bfloat16:
        return "it would compute in float16 under bfloat16 autocast"
    if x.numel() == 0 or x.dim() < 2 or _steps(input, layer.batch_first) > MAX_STEPS:
        return f"it takes from 1 to {MAX_STEPS:,} steps"
    return None


def accepts(x: Tensor) -> bool:
    return x.is_cuda and torch.backends.cudnn.is_acceptable(x)


def _steps(input: Any, batch_first: bool) -> int:
    if isinstance(input, PackedSequence):
        return len(input.batch_sizes)
    return input.shape[1 if batch_first and input.dim() == 3 else 0]


def run(layer: Any, input: Any, hx: Any) -> tuple[Any, Any]:
    """The layer has checked the call."""
    packed = isinstance(input, PackedSequence)
    container, states = (None, []) if hx is None else unpack(hx, "hx")
    weights = [weight for cell in layer.all_weights for weight in cell]
    sources = [input.data if packed else input, *states, *weights]
    differentiable = torch.is_grad_enabled() and any(source.requires_grad for source in sources)
    dropout = layer.dropout if layer.training and layer.num_layers > 1 else 0.0

    def compute(forward: Callable, x: Tensor, *given: Tensor) -> list[Tensor]:
        y, finals = forward(
            PackedSequence(x, *input[1:]) if packed else x, pack(container, given) if given else None
        )
        return [y.data if packed else y, *unpack(finals, "the final state")[1]]

    def compute_as_a_loop(*tensors: Tensor) -> list[Tensor]:
        if dropout:
            raise RuntimeError(
                'cuDNN hides its dropout masks: take second derivatives under cw.backend("triton")'
            )
        tensors = tuple(map(widened, tensors))
        own = dict(zip(twin._flat_weights_names, tensors[1 + len(states) :], strict=True))
        plain = shallow_copy(layer, _parameters=own, training=False)
        with backend("reference"):
            return compute(lambda *call: Stack.forward(plain, *call), *tensors[: 1 + len(states)])

    twin = _twin(layer, weights)
    # cuDNN keeps nothing for a backward pass in eval mode, so eval is training without dropout.
    twin.training, twin.dropout = differentiable or dropout > 0, dropout
    twin.batch_first = layer.batch_first
    results = compute(twin, *sources[: 1 + len(states)])
    if differentiable:
        results = _TwiceDifferentiable.apply(compute_as_a_loop, len(results), *results, *sources)
    y, *finals = map(widened, results) if autocast_dtype(sources[0].device) else results
    return PackedSequence(y, *input[1:]) if packed else y, finals[0] if len(finals) == 1 else tuple(finals)


def _twin(layer: Any, weights: Sequence[Tensor]) -> nn.RNNBase:
    """torch.nn's layer on the same weights. Making one moves them into one block, as cuDNN wants."""
    twin, addresses = _twins.get(layer, (None, []))
    same = twin is not None and all(a is b for a, b in zip(twin._flat_weights, weights, strict=True))
    if twin is None or not same or addresses != [weight.data_ptr() for weight in weights]:
        twin = _new_twin(layer, weights)
        _twins[layer] = twin, [weight.data_ptr() for weight in weights]
    return twin


def share_twin(old: nn.Module, new: nn.Module) -> None:
    """A new twin would move the weights again, which spoils a backward pass that is still to come."""
    if old in _twins:
        _twins[new] = _twins[old]


def _new_twin(layer: Any, weights: Sequence[Tensor]) -> nn.RNNBase:
    kind = layer.stock_class()
    twin = kind(**stock_arguments(layer, kind), device="meta")
    twin._parameters.update(zip(twin._flat_weights_names, weights, strict=True))
    twin._init_flat_weights()
    return twin


class _TwiceDifferentiable(torch.autograd.Function):
    """Passes cuDNN's results and their gradients through, unless the gradients need a graph themselves."""

    @staticmethod
    def forward(
        ctx: Any, again: Callable[..., list[Tensor]], count: int, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.again = again
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors[count:])
        return tuple(result.detach() for result in tensors[:count])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        if not torch.is_grad_enabled():
            return None, None, *gradients, *[None] * (len(ctx.needs_input_grad) - 2 - len(gradients))
        return (
            None,
            None,
            *[None] * len(gradients),
            *gradients_by_running(ctx.again, ctx.saved_tensors, gradients),
        )
