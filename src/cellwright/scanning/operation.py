"""A compiled step as a differentiable PyTorch operation.

`cellwright::scan` is what torch.compile and torch.export see. Eager calls reach the same functions
through an autograd.Function, which spares them the dispatcher's tens of microseconds.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cellwright.backends import reference
from cellwright.compiler.interpret import interpret
from cellwright.compiler.step import Step, parse
from cellwright.scanning.binding import Bound, Call, bind, result_shapes
from cellwright.scanning.checks import check_range, is_symbolic
from cellwright.scanning.programs import derive, load_backend


def run_step(
    step: Step,
    tensors: list[Tensor],
    lengths: Tensor | None,
    reverse: bool,
    backend: str,
    precision: str,
    remember: Callable[[Bound, Sequence[Tensor]], None] | None = None,
) -> list[Tensor]:
    """The outputs, then the final states."""
    # torch.jit.trace insists on the same graph with and without gradients.
    training = torch.is_grad_enabled() and not torch.jit.is_tracing()
    wanted = [tensor.requires_grad for tensor in tensors] if training else []
    call = Call(step.text, reverse, backend, precision, wanted if any(wanted) else [])
    if torch.compiler.is_compiling() or is_symbolic(tensors[0]):
        return torch.ops.cellwright.scan(tensors, lengths, *call)[:-1]
    bound = bind(call, tensors)
    if remember:
        remember(bound, tensors)
    return run_bound(bound, tensors, lengths)


def run_bound(bound: Bound, tensors: Sequence[Tensor], lengths: Tensor | None) -> list[Tensor]:
    if bound.call.wanted:
        return list(_EagerScan.apply(bound, lengths, *tensors))
    return bound.forward(tensors, lengths, None)[0]


def _filled(call: Call, like: Tensor, gradients: Sequence[Tensor | None]) -> list[Tensor]:
    pairs = zip(gradients, result_shapes(parse(call.step), like), strict=True)
    return [like.new_zeros(shape[-1]).expand(shape) if g is None else g for g, shape in pairs]


def _needs_a_graph(gradients: Sequence[Tensor | None]) -> bool:
    """Second derivatives and batched gradients."""
    functorch = torch._C._functorch
    return torch.is_grad_enabled() or any(
        functorch.is_functorch_wrapped_tensor(g) or functorch.is_legacy_batchedtensor(g)
        for g in gradients
        if g is not None
    )


def _backward_with_graph(
    call: Call, tensors: Sequence[Tensor], lengths: Tensor | None, gradients: Sequence[Tensor | None]
) -> list[Any]:
    """Runs the traced step again as a loop of PyTorch operations, and differentiates that."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(tensors[0].device.type, enabled=False):
        # Aliases keep a tensor that is passed twice, or made from another of them, from being counted twice.
        aliases = [tensor.view_as(tensor) for tensor in tensors]
        step, inputs, states, operands = call.split(aliases)
        results = reference.loop(
            lambda x, previous: interpret(step, x, previous, operands),
            inputs,
            states,
            lengths,
            None,
            call.reverse,
            step.shown,
        )
        return gradients_of(results, aliases, gradients, create_graph)


def gradients_of(
    results: Sequence[Tensor], sources: Sequence[Tensor], seeds: Sequence[Tensor | None], create_graph: bool
) -> list[Any]:
    """`torch.autograd.grad`, with None for whatever has no gradient."""
    pairs = [
        (r, seed) for r, seed in zip(results, seeds, strict=True) if r.requires_grad and seed is not None
    ]
    if not pairs:
        return [None] * len(sources)
    (roots, given), wanted = zip(*pairs, strict=True), [source for source in sources if source.requires_grad]
    found = iter(torch.autograd.grad(roots, wanted, given, create_graph=create_graph, allow_unused=True))
    return [next(found) if source.requires_grad else None for source in sources]


class _EagerScan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, bound: Bound, lengths: Tensor | None, *tensors: Tensor) -> tuple[Tensor, ...]:
        results, saved = bound.forward(tensors, lengths, None)
        ctx.bound, ctx.lengths = bound, lengths
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(saved, *tensors)
        ctx.recalled = [
            results[position].clone() for position in bound.recalled
        ]  # the caller may edit theirs
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        (saved, *tensors), bound = ctx.saved_tensors, ctx.bound
        if _needs_a_graph(given):
            return None, None, *_backward_with_graph(bound.call, tensors, ctx.lengths, given)
        if is_symbolic(tensors[0]):  # a mode that began after the forward pass must see it
            gradients = _filled(bound.call, tensors[0], given) + ctx.recalled
            return None, None, *_backward_by_operator(bound.call, tensors, ctx.lengths, saved, gradients)
        gradients = [zero if g is None else g for g, zero in zip(given, bound.zero_gradients, strict=True)]
        return None, None, *bound.backward(tensors, gradients + ctx.recalled, ctx.lengths, saved)


# `wanted` holds flags, as integers because torch.jit.trace cannot record a list of booleans.
_OPTIONS = "str step, bool reverse, str backend, str precision, int[] wanted"
_library = torch.library.Library("cellwright", "DEF")
_library.define(f"scan(Tensor[] tensors, Tensor? lengths, {_OPTIONS}) -> Tensor[]")
_library.define(
    f"scan_backward(Tensor[] tensors, Tensor? lengths, Tensor saved, Tensor[] gradients, {_OPTIONS})"
    " -> Tensor[]"
)


def _blank_saved(call: Call, like: Tensor) -> Tensor:
    """Of a size that follows from shapes alone, and without stray bits: the operator must be reproducible."""
    if not call.wanted:
        return like.new_zeros(0)
    widths = derive(parse(call.step), call.derived())[0].saved_widths
    return like.new_zeros(
        load_backend(call.backend).Training.saved_floats(widths, like.shape[0] * like.shape[1])
    )


def _verified(lengths: Tensor | None, like: Tensor) -> Tensor | None:
    """A saved program reaches the operator without passing the checks of `scan`."""
    if lengths is None:
        return None
    if lengths.dtype != torch.int64 or lengths.shape != like.shape[1:2]:
        got = f"{lengths.dtype} shaped {tuple(lengths.shape)}"
        raise ValueError(f"lengths must be int64, one for each of the {like.shape[1]} sequences; got {got}")
    lengths = lengths.cpu().contiguous()
    check_range(lengths, like.shape[0])
    return lengths


def _scan(tensors: list[Tensor], lengths: Tensor | None, *options: Any) -> list[Tensor]:
    call, like = Call(*options), tensors[0]
    results, saved = bind(call, tensors).forward(tensors, _verified(lengths, like), _blank_saved(call, like))
    return [*results, saved]


def _fake_scan(tensors: list[Tensor], lengths: Tensor | None, *options: Any) -> list[Tensor]:
    call, like = Call(*options), tensors[0]
    return [*map(like.new_empty, result_shapes(parse(call.step), like)), _blank_saved(call, like)]


def _scan_backward(
    tensors: list[Tensor], lengths: Tensor | None, saved: Tensor, gradients: list[Tensor], *options: Any
) -> list[Tensor]:
    call, like = Call(*options), tensors[0]
    if not any(call.wanted):
        raise ValueError("wanted must be as it was for cellwright::scan, and name some tensor")
    found = bind(call, tensors).backward(tensors, gradients, _verified(lengths, like), saved)
    wanted = (
        pair
        for pair, is_wanted in zip(zip(found, tensors, strict=True), call.wanted, strict=True)
        if is_wanted
    )
    return [tensor.new_zeros(tensor.shape) if g is None else g.contiguous() for g, tensor in wanted]


def _fake_scan_backward(
    tensors: list[Tensor], lengths: Any, saved: Tensor, gradients: list[Tensor], *options: Any
) -> list[Tensor]:
    return [
        t.new_empty(t.shape) for t, is_wanted in zip(tensors, Call(*options).wanted, strict=True) if is_wanted
    ]


def _recalled(call: Call, results: Sequence[Tensor]) -> list[Tensor]:
    """The final states that the backward pass starts from, beside the gradients."""
    step = parse(call.step)
    return (
        [results[step.shown + index] for index in derive(step, call.derived())[1].recalled]
        if call.wanted
        else []
    )


def _save(ctx: Any, inputs: tuple, output: list[Tensor]) -> None:
    tensors, lengths, *options = inputs
    ctx.call = Call(*options)
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(output[-1])
    recalled = _recalled(ctx.call, output)
    ctx.count = len(tensors)
    ctx.save_for_backward(lengths, output[-1], *tensors, *(state.detach().clone() for state in recalled))


def _differentiate(ctx: Any, given: list[Tensor | None]) -> tuple:
    lengths, saved, *others = ctx.saved_tensors
    tensors, recalled = others[: ctx.count], others[ctx.count :]
    call, wanted = ctx.call, list(ctx.needs_input_grad[0])
    gradients = _filled(call, tensors[0], given[:-1])
    # One for the lengths and for each option. PyTorch takes an empty `wanted` for a list of tensors.
    no_gradients: list[Any] = [*[None] * len(call), None if call.wanted else []]
    if _needs_a_graph(gradients):
        return _backward_with_graph(call, tensors, lengths, gradients), *no_gradients
    if wanted != list(call.wanted):  # an exported program that is trained otherwise than it was traced
        call = call._replace(wanted=wanted)
        *results, saved = torch.ops.cellwright.scan(tensors, lengths, *call)
        recalled = _recalled(call, results)
    return _backward_by_operator(call, tensors, lengths, saved, gradients + recalled), *no_gradients


def _backward_by_operator(
    call: Call, tensors: list[Tensor], lengths: Tensor | None, saved: Tensor, gradients: list[Tensor]
) -> list[Any]:
    found = iter(torch.ops.cellwright.scan_backward(tensors, lengths, saved, gradients, *call))
    return [next(found) if is_wanted else None for is_wanted in call.wanted]


_library.impl("scan", _scan, "CompositeExplicitAutograd")
_library.impl("scan_backward", _scan_backward, "CompositeExplicitAutograd")
torch.library.register_fake("cellwright::scan", _fake_scan, lib=_library)
torch.library.register_fake("cellwright::scan_backward", _fake_scan_backward, lib=_library)
torch.library.register_autograd("cellwright::scan", _differentiate, setup_context=_save, lib=_library)
