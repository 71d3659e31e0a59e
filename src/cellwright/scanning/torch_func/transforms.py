"""Runs scans on kernels under torch.func's `vmap` and reverse-mode transforms (`grad`, `vjp`, `jacrev`).

The step is traced and checked on plain examples of the tensors that the transforms have wrapped. The kernels
then run inside two autograd functions, whose tensors have a leading axis of *members*. A `vmap` joins the
batch if its members share their weights and those weights' gradients, and otherwise adds to that axis.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from cellwright import internals
from cellwright.compiler.tracing import Blocker, Request
from cellwright.compiler.tracing.functions import Substitution
from cellwright.scanning import traces
from cellwright.scanning.arguments import has_values
from cellwright.scanning.binding import Settings, interpreted
from cellwright.scanning.job import Job, Results
from cellwright.scanning.memos import Memo
from cellwright.scanning.torch_func import members
from cellwright.scanning.traces import Found, Outcome, Reach

_outcomes = Memo()


def are_supported() -> bool:
    """Whether kernels can run under all the transforms that are active."""
    is_traced = torch.compiler.is_compiling() or internals.dispatch_modes() or internals.is_jit_tracing()
    # After a graph break, Dynamo skips what runs under a transform, and would resume where that is set aside.
    if is_traced or internals.dynamo_callback():
        return False
    return internals.transforms() <= {"Vmap", "Grad"} and 0 not in internals.vmap_sizes()


class _Examples:
    """For each wrapped tensor, a plain one with the values of its first member."""

    def __init__(self, all_need_gradients: bool = False) -> None:
        self.originals: dict[int, Tensor] = {}  # by the example's id
        self._made: dict[int, Tensor] = {}
        self._all_need_gradients = all_need_gradients

    def of(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._made and internals.is_wrapped(tensor):
            with internals.without_dispatch_modes(), internals.without_function_modes():
                needs_gradient = self._all_need_gradients or internals.gradient_levels(tensor) > 0
                example = internals.first_member(tensor).detach().clone(memory_format=torch.contiguous_format)
                self._made[id(tensor)] = example.requires_grad_(
                    needs_gradient and example.is_floating_point()
                )
            self.originals[id(example)] = tensor
        return self._made.get(id(tensor), tensor)


def find(job: Job, request: Request) -> tuple[Outcome, Reach]:
    """As `traces.find`, under transforms."""

    def key_of(reach: Reach) -> Any:
        return reach.key, tuple(map(internals.is_wrapped, reach.tensors)), job.call, job.options, request

    with internals.without_transforms():
        reach = traces.reach_of(job)
        if traces.is_sealed(job.cell):
            return traces.find(job, reach, request)
        outcome = _outcomes.get(key_of(reach))
        if not outcome or (isinstance(outcome, Found) and not _still_holds(outcome, reach)):
            outcome, reach = _trace(job, request)
            if reach.key is not None:
                _outcomes.keep(key_of(reach), outcome)
    if isinstance(outcome, Found):
        read = [reach.tensors[outcome.sources[index]] for index in outcome.trace.values_read[0].sources]
        if not all(map(has_values, read)):
            return (Blocker("it reads the value of a mapped tensor in Python", "Use `torch.where`."),), reach
    return outcome, reach


def _still_holds(found: Found, reach: Reach) -> bool:
    return not found.trace.values_read[1] or traces.still_holds(
        found, reach._replace(tensors=list(map(_Examples().of, reach.tensors)))
    )


def _trace(job: Job, request: Request) -> tuple[Outcome, Reach]:
    # A mapped tensor's `requires_grad` is always false, so a fingerprint cannot tell which need gradients.
    examples = _Examples(all_need_gradients=True)
    outcome, reach, family = traces.trace_open(job, request, examples.of, examples.originals)
    if not isinstance(outcome, Found):
        return outcome, reach
    trace, places = outcome.trace, outcome.sources
    wrapped = [index for index in trace.prelude.sources if internals.is_wrapped(reach.tensors[places[index]])]
    trace = dataclasses.replace(trace, prelude=dataclasses.replace(trace.prelude, made_dense=tuple(wrapped)))
    return outcome._replace(trace=family.generalised(trace)), reach


@contextlib.contextmanager
def first_member(job: Job, reach: Reach) -> Iterator[tuple[Job, Reach]]:
    """Sets the transforms aside, and gives a job like this one that has only plain tensors."""
    example = _Examples().of

    def call(*arguments: Any) -> Results:
        # A custom function is given the wrapped tensors themselves, and may save them for its backward pass.
        with (
            Substitution(example),
            saved_tensors_hooks(lambda tensor: [example(tensor)], lambda kept: kept[0]),
        ):
            return job.call(*arguments)

    with internals.without_transforms():
        fields = {name: getattr(job, name) for name in ("inputs", "states", "lengths", "resets", "restarts")}
        plain = job._replace(call=call, **internals.tree_map_only(Tensor, example, fields))
        yield plain, reach._replace(tensors=list(map(example, reach.tensors)))


def run_kernels(settings: Settings, tensors: Sequence[Tensor], lengths: Tensor | None) -> list[Tensor]:
    """The outputs and final states. The flags in `settings` are replaced by what the transforms need."""
    levels = [internals.gradient_levels(tensor) if torch.is_grad_enabled() else 0 for tensor in tensors]
    call = _Call(settings._replace(requires_grad=tuple(map(bool, levels))), {}, levels)
    results = _Scan.apply(call, None if lengths is None else lengths[None], *[t[None] for t in tensors])
    return [result.squeeze(0) for result in results]


@dataclasses.dataclass(frozen=True)  # torch.func would look inside a tuple
class _Call:
    settings: Settings
    # By `maps`, a forward pass's flags and its backward pass. The first use frees that; others start anew.
    passes: dict[tuple, tuple[Sequence[bool], members.Backward]]
    levels: Sequence[int]  # for each tensor, how many levels of autograd track it
    maps: tuple[tuple[int, bool], ...] = ()  # for each vmap so far, its size and whether it joined the batch

    @property
    def first_operand(self) -> int:
        return len(self.levels) - len(self.settings.split(self.levels)[0].operand_shapes)


class _Scan(torch.autograd.Function):
    """From the step's inputs, states and operands to its outputs and final states."""

    @staticmethod
    def forward(call: _Call, lengths: Tensor | None, *tensors: Tensor) -> tuple[Tensor, ...]:
        results, backward = members.forward(call.settings, lengths, tensors)
        call.passes[call.maps] = call.settings.requires_grad, backward
        return tuple(
            [result.detach() for result in results]
        )  # autograd forbids writing to a function's views

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Any) -> None:
        ctx.call = inputs[0]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        (lengths, *tensors), flags = ctx.saved_tensors, tuple(ctx.needs_input_grad[2:])
        call = dataclasses.replace(ctx.call, settings=ctx.call.settings._replace(requires_grad=flags))
        if are_supported() and not any(internals.is_batched_gradient(s) for s in seeds if s is not None):
            found = _Gradients.apply(call, lengths, *tensors, *seeds)
        else:
            found = _gradients_by_loop(call, lengths, *tensors, *seeds)
        return None, None, *_spread(found, flags)

    @staticmethod
    def vmap(info: Any, dims: tuple, call: _Call, lengths: Tensor | None, *tensors: Tensor) -> tuple:
        levels, operands = list(map(internals.gradient_levels, tensors)), slice(call.first_operand, None)
        # A `grad` within this vmap has just been unwrapped, and will ask for each member's own gradients.
        differentiated = any(map(operator.gt, call.levels[operands], levels[operands]))
        joins = not differentiated and all(dim is None for dim in dims[2:][operands])
        return _mapped(_Scan, info.batch_size, joins, dims, call, lengths, tensors, levels)


class _Gradients(torch.autograd.Function):
    """From `_Scan`'s tensors and its results' gradients to the gradients that the call's flags ask for."""

    @staticmethod
    def forward(call: _Call, lengths: Tensor | None, *given: Any) -> tuple[Tensor, ...]:
        count, needed = len(call.levels), call.settings.requires_grad
        derived, backward = call.passes.pop(call.maps, ((), None))
        if backward is None or any(map(operator.gt, needed, derived)):
            backward = functools.partial(members.backward_anew, call.settings)
        return tuple(itertools.compress(backward(lengths, given[:count], given[count:]), needed))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Any) -> None:
        ctx.call = inputs[0]
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor) -> tuple[Tensor | None, ...]:
        (lengths, *given), flags = ctx.saved_tensors, ctx.needs_input_grad[2:]
        first_derivative = functools.partial(_gradients_by_loop, ctx.call, lengths)
        return None, None, *_spread(_pull_back(first_derivative, given, flags, seeds), flags)

    @staticmethod
    def vmap(info: Any, dims: tuple, call: _Call, lengths: Tensor | None, *given: Any) -> tuple:
        count = len(call.levels)
        operands = slice(call.first_operand, count)
        joins = all(dim is None for dim in dims[2:][operands]) and not any(
            call.settings.requires_grad[operands]
        )
        if all(dim is None for dim in dims[1 : 2 + count]):  # as in `jacrev`: one forward pass can serve all
            joins = joins and given[0].shape[2] < members.FULL_BATCH
        return _mapped(_Gradients, info.batch_size, joins, dims, call, lengths, given, call.levels)


def _mapped(
    function: Any,
    size: int,
    joins: bool,
    dims: tuple,
    call: _Call,
    lengths: Tensor | None,
    given: Sequence[Any],
    levels: Sequence[int],
) -> tuple:
    """The vmap rule of both functions. If the map `joins` the batch, its members share the operands."""
    operands = range(call.first_operand, len(levels))

    def merged(tensor: Tensor | None, dim: int | None) -> Tensor | None:
        if tensor is None:
            return None
        tensor = tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
        if not joins:
            return tensor.flatten(0, 1)
        return members.joined(tensor) if tensor.is_floating_point() else tensor.transpose(0, 1).flatten(1)

    tensors = [
        tensor if joins and index in operands else merged(tensor, dim)
        for index, (tensor, dim) in enumerate(zip(given, dims[2:], strict=True))
    ]
    call = dataclasses.replace(call, levels=levels, maps=(*call.maps, (size, joins)))
    results = function.apply(call, merged(lengths, dims[1]), *tensors)
    axes = tuple([result.dim() - 2 if joins else 0 for result in results])
    return tuple([r.unflatten(axis, (size, -1)) for r, axis in zip(results, axes, strict=True)]), axes


def _gradients_by_loop(call: _Call, lengths: Tensor | None, *given: Any) -> tuple[Tensor, ...]:
    """What `_Gradients` gives, from PyTorch's own operations, which any transform can go through."""
    count, settings = len(call.levels), call.settings

    def one_member(lengths: Tensor | None, *tensors: Tensor) -> list[Tensor]:
        return interpreted(settings, tensors, lengths, None)

    loop = functools.partial(torch.vmap(one_member, (None if lengths is None else 0, *[0] * count)), lengths)
    return _pull_back(loop, given[:count], settings.requires_grad, given[count:])


def _pull_back(function: Any, arguments: Sequence[Any], flags: Sequence[bool], seeds: Sequence[Any]) -> Any:
    """The gradients of the flagged arguments. A result whose seed is None is left out."""

    def of_flagged(*flagged: Tensor) -> list[Tensor]:
        results = function(*_spread(flagged, flags, arguments))
        return [result for result, seed in zip(results, seeds, strict=True) if seed is not None]

    flagged = [argument for argument, flag in zip(arguments, flags, strict=True) if flag]
    return torch.func.vjp(of_flagged, *flagged)[1]([seed for seed in seeds if seed is not None])


def _spread(values: Sequence[Tensor], flags: Sequence[bool], others: Sequence[Any] = ()) -> list[Any]:
    """The values at the flagged places, and `others`, or None, at the rest."""
    remaining = iter(values)
    return [next(remaining) if flag else others[i] if others else None for i, flag in enumerate(flags)]
