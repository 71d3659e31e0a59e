"""Hands stock RNN, LSTM and GRU calls on CUDA to cuDNN, so that a drop-in is never slower than torch.nn."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from cellwright.internals import is_transformed
from cellwright.layers.arguments import stock_arguments
from cellwright.layers.forms import Batch
from cellwright.layers.stack import Stack
from cellwright.scanning.binding import gradients_by_running
from cellwright.scanning.choice import forced
from cellwright.scanning.job import pack, shallow_copy, unpack
from cellwright.scanning.kernel_calls import widened
from cellwright.scanning.reports import backend
from cellwright.scanning.running import upload
from cellwright.scanning.traces import autocast_dtype

PRESENT = torch.backends.cudnn.is_available()
MAX_STEPS = 65_535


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
    if resets is not None or is_transformed():
        return "it has no resets or torch.func transforms"
    if lengths is not None and x is not input:
        return "a PackedSequence has its own lengths"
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
    states = [state.contiguous() for state in states]  # cuDNN refuses any other, such as an expanded one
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

    if _is_one_block(weights):
        twin = _twin(layer, weights)
    else:  # a call must not move the layer's own, as that would leave their aliases behind
        twin = _twin(layer, [weight.clone() for weight in weights])
        twin.flatten_parameters()
    # cuDNN keeps nothing for a backward pass in eval mode, so eval is training without dropout.
    twin.training, twin.dropout = differentiable or dropout > 0, dropout
    results = compute(twin.forward, *sources[: 1 + len(states)])
    if differentiable:
        results = _TwiceDifferentiable.apply(compute_as_a_loop, len(results), *results, *sources)
    y, *finals = map(widened, results) if autocast_dtype(sources[0].device) else results
    return PackedSequence(y, *input[1:]) if packed else y, finals[0] if len(finals) == 1 else tuple(finals)


def run_padded(layer: Any, batch: Batch, hx: Any) -> tuple[Any, Any]:
    """Packs a batch with lengths. `pack_padded_sequence` would wait for the device."""
    x, lengths = batch.x, batch.lengths
    assert lengths is not None
    (steps, size, _), has_empty = x.shape, not lengths.all()
    counts = (lengths.clamp(min=1) > torch.arange(max(1, int(lengths.max())), device="cpu")[:, None]).sum(1)
    lengths = upload(lengths, x.device)
    # cuDNN takes no empty sequence, so such a one gets a step of zeros, whose results are dropped.
    descending, order = lengths.clamp(min=1).sort(descending=True, stable=True)
    is_padding = torch.arange(steps, device=x.device)[:, None] >= descending
    rows = is_padding.flatten().byte().argsort(stable=True)[: int(counts.sum())]
    places, is_empty = rows - rows % size + order[rows % size], lengths[:, None] == 0
    data = (x.masked_fill(is_empty, 0) if has_empty else x).flatten(0, 1).index_select(0, places)

    container, starts = (None, []) if hx is None else unpack(hx, "hx")
    starts = [start if batch.batched else start.unsqueeze(1) for start in starts]
    packed = PackedSequence(data, counts, order, order.argsort())
    result, final = run(layer, packed, pack(container, starts) if starts else None)
    y = result.data.new_zeros(steps * size, result.data.shape[1]).index_copy(0, places, result.data)
    y, (container, finals) = y.unflatten(0, (steps, size)), unpack(final, "the final state")
    if has_empty:
        y = y.masked_fill(is_empty, 0)
        finals = [torch.where(is_empty, starts[i] if starts else 0, each) for i, each in enumerate(finals)]
    return batch.restore(y), pack(container, [each if batch.batched else each.squeeze(1) for each in finals])


def flatten(layer: Any) -> None:
    """Moves a stock layer's weights into one block, in which cuDNN can read them without a copy."""
    weights = [layer._parameters.get(name) for names in layer._names for name in names.values()]
    is_taken = PRESENT and all(type(weight) is nn.Parameter and accepts(weight) for weight in weights)
    if is_taken and layer.has_stock_equations() and not _is_one_block(weights):
        _twin(layer, weights).flatten_parameters()


def _is_one_block(weights: Sequence[Tensor]) -> bool:
    return all(weight.untyped_storage() is weights[0].untyped_storage() for weight in weights)


def _twin(layer: Any, weights: Sequence[Tensor]) -> nn.RNNBase:
    """torch.nn's layer on these weights."""
    kind = layer.stock_class()
    blank = _blank(kind, **stock_arguments(layer, kind))
    named = dict(zip(blank._flat_weights_names, weights, strict=True))
    unwatched = [None] * len(weights)  # or it would take them for new weights, and move them
    return shallow_copy(blank, _parameters=named, _flat_weights=list(weights), _flat_weight_refs=unwatched)


@functools.lru_cache(256)
def _blank(kind: type[nn.RNNBase], **arguments: Any) -> nn.RNNBase:
    return kind(**arguments, device="meta")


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
