"""`cellwright::scan`, the operator that torch.compile and torch.export see."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cellwright import internals
from cellwright.backends import LARGE_BATCH, is_capturing
from cellwright.backends.failures import BuildError
from cellwright.compiler.step import parse
from cellwright.compiler.tracing.trace import within_a_step
from cellwright.scanning import comparison
from cellwright.scanning.arguments import check_range
from cellwright.scanning.binding import (
    Bound,
    Settings,
    backward_with_graph,
    bind,
    derive,
    interpreted,
    load_backend,
    needs_a_graph,
    result_shapes,
    verdicts,
)


def filled(settings: Settings, like: Tensor, gradients: Sequence[Tensor | None]) -> list[Tensor]:
    pairs = zip(gradients, result_shapes(parse(settings.step), like.shape[:2], like.shape[1]), strict=True)
    return [like.new_zeros(shape[-1]).expand(shape) if g is None else g for g, shape in pairs]


# `wanted` is `Settings.requires_grad`, as integers because torch.jit.trace cannot record a list of booleans.
_OPTIONS = "str step, bool reverse, str backend, str precision, int[] wanted"
_library = torch.library.Library("cellwright", "DEF")
# The GPU's kernels keep memory and CUDA graphs of their own, which must stay out of Inductor's graphs.
_TAGS = (torch.Tag.cudagraph_unsafe,)
_library.define(f"scan(Tensor[] tensors, Tensor? lengths, {_OPTIONS}) -> Tensor[]", tags=_TAGS)
_library.define(
    f"scan_backward(Tensor[] tensors, Tensor? lengths, Tensor saved, Tensor[] gradients, {_OPTIONS})"
    " -> Tensor[]",
    tags=_TAGS,
)


def _blank_saved(settings: Settings, like: Tensor) -> Tensor:
    """Of a size that follows from shapes alone, and without stray bits: the operator must be reproducible."""
    if not settings.requires_grad:
        return like.new_zeros(0)
    forward = derive(parse(settings.step), settings.derived())[0]
    try:
        backend = load_backend(settings.backend)
    except BuildError:  # the plain loop saves nothing
        return like.new_zeros(0)
    return like.new_zeros(backend.saved_floats(forward, like.shape[0], like.shape[1]))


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
    settings, like = Settings(*options), tensors[0]
    bound, lengths = bind(settings, tensors), _verified(lengths, like)
    key = (
        *settings[:-1],
        tuple(settings.requires_grad),
        like.device,
        bound.variant,
        like.shape[1] >= LARGE_BATCH,
    )
    if key not in verdicts and not is_capturing(like.device):
        _check_first_run(bound, tensors, lengths)
        verdicts.keep(key, None)
    results, saved = bound.forward(tensors, lengths, _blank_saved(settings, like))
    return [*results, saved]


def _check_first_run(bound: Bound, tensors: list[Tensor], lengths: Tensor | None) -> None:
    """A program no longer has the user's step, so its kernels are checked against the step's graph."""
    with within_a_step(), internals.autograd_within_an_operator():
        compare = functools.partial(_difference, bound.settings, tensors, lengths)
        difference = comparison.lasting_difference(compare, bound.fall_back)
    if difference:
        bound.distrust(f"a kernel's {difference} differs from the plain loop's; please report this")


def _difference(
    settings: Settings, tensors: list[Tensor], lengths: Tensor | None, attempt: int
) -> str | None:
    step, generator = parse(settings.step), torch.Generator(tensors[0].device).manual_seed(attempt)
    chosen, lengths = comparison.trial_steps(tensors[0].shape[0], lengths)
    leaves, flags = [], settings.requires_grad or [False] * len(tensors)
    for index, (tensor, flag) in enumerate(zip(tensors, flags, strict=True)):
        if index < len(step.input_widths) and index not in step.fixed_inputs:
            tensor = tensor.detach()[chosen]
        # Integers travel as floats, and only they and other whole numbers must stay as they are.
        own = tensor.detach().clone()
        own = comparison.moved(own, generator).where(own != own.round(), own) if attempt else own
        leaves.append(own.requires_grad_(bool(flag)))
    with torch.enable_grad():
        theirs = interpreted(settings, leaves, lengths, None)
    expected = comparison.with_gradients(theirs, leaves, attempt)
    with torch.no_grad():
        bound = bind(settings, leaves)
        ours, saved = bound.forward(leaves, lengths, None)
        actual: dict[str, list[Tensor]] = {"result": ours, "gradient": []}
        if settings.requires_grad:
            seeds = [
                comparison.pattern(each, attempt + i) * each.requires_grad for i, each in enumerate(theirs)
            ]
            found = bound.backward(leaves, [*seeds, *_recalled(settings, ours)], lengths, saved)
            actual["gradient"] = _required(settings, leaves, found)
    is_narrow = settings.precision != "float32"
    return comparison.difference(actual, expected, comparison.tolerance_of(step, is_narrow, bound.variant))


def _fake_scan(tensors: list[Tensor], lengths: Tensor | None, *options: Any) -> list[Tensor]:
    settings, like = Settings(*options), tensors[0]
    return [
        *map(like.new_empty, result_shapes(parse(settings.step), like.shape[:2], like.shape[1])),
        _blank_saved(settings, like),
    ]


def _scan_backward(
    tensors: list[Tensor], lengths: Tensor | None, saved: Tensor, gradients: list[Tensor], *options: Any
) -> list[Tensor]:
    settings, like = Settings(*options), tensors[0]
    if not any(settings.requires_grad):
        raise ValueError("wanted must be as it was for cellwright::scan, and name some tensor")
    found = bind(settings, tensors).backward(tensors, gradients, _verified(lengths, like), saved)
    return _required(settings, tensors, found)


def _required(settings: Settings, tensors: list[Tensor], gradients: list[Tensor | None]) -> list[Tensor]:
    pairs = itertools.compress(zip(gradients, tensors, strict=True), settings.requires_grad)
    return [tensor.new_zeros(tensor.shape) if g is None else g.contiguous() for g, tensor in pairs]


def _fake_scan_backward(
    tensors: list[Tensor], lengths: Any, saved: Tensor, gradients: list[Tensor], *options: Any
) -> list[Tensor]:
    return [
        t.new_empty(t.shape)
        for t, is_wanted in zip(tensors, Settings(*options).requires_grad, strict=True)
        if is_wanted
    ]


def _recalled(settings: Settings, results: Sequence[Tensor]) -> list[Tensor]:
    """The final states that the backward pass starts from, beside the gradients."""
    step = parse(settings.step)
    return (
        [results[len(step.outputs) + index] for index in derive(step, settings.derived())[1].recalled]
        if settings.requires_grad
        else []
    )


def _save(ctx: Any, inputs: tuple, output: list[Tensor]) -> None:
    tensors, lengths, *options = inputs
    ctx.settings = Settings(*options)
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(output[-1])
    recalled = _recalled(ctx.settings, output)
    ctx.count = len(tensors)
    ctx.save_for_backward(lengths, output[-1], *tensors, *(state.detach().clone() for state in recalled))


def _differentiate(ctx: Any, given: list[Tensor | None]) -> tuple:
    lengths, saved, *others = ctx.saved_tensors
    tensors, recalled = others[: ctx.count], others[ctx.count :]
    settings, wanted = ctx.settings, list(ctx.needs_input_grad[0])
    gradients = filled(settings, tensors[0], given[:-1])
    # One for the lengths and for each option. PyTorch takes an empty `wanted` for a list of tensors.
    no_gradients: list[Any] = [*[None] * len(settings), None if settings.requires_grad else []]
    if needs_a_graph(gradients):
        return backward_with_graph(settings, tensors, lengths, gradients), *no_gradients
    if wanted != list(
        settings.requires_grad
    ):  # an exported program that is trained otherwise than it was traced
        settings = settings._replace(requires_grad=wanted)
        *results, saved = torch.ops.cellwright.scan(tensors, lengths, *settings)
        recalled = _recalled(settings, results)
    return backward_by_operator(settings, tensors, lengths, saved, gradients + recalled), *no_gradients


def backward_by_operator(
    settings: Settings, tensors: list[Tensor], lengths: Tensor | None, saved: Tensor, gradients: list[Tensor]
) -> list[Any]:
    found = iter(torch.ops.cellwright.scan_backward(tensors, lengths, saved, gradients, *settings))
    return [next(found) if is_wanted else None for is_wanted in settings.requires_grad]


_library.impl("scan", _scan, "CompositeExplicitAutograd")
_library.impl("scan_backward", _scan_backward, "CompositeExplicitAutograd")
torch.library.register_fake("cellwright::scan", _fake_scan, lib=_library)
torch.library.register_fake("cellwright::scan_backward", _fake_scan_backward, lib=_library)
torch.library.register_autograd("cellwright::scan", _differentiate, setup_context=_save, lib=_library)
