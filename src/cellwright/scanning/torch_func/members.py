"""Runs a step's kernels for the members of a vmap. Every tensor is plain, and has a leading axis of members.

Members with weights of their own have a launch each. Those that share weights, but need their own gradients
of them, share one launch of a rewritten step.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cellwright.compiler import graph
from cellwright.compiler.graph import Node
from cellwright.compiler.step import Step, parse
from cellwright.scanning import comparison
from cellwright.scanning.binding import Bound, Settings, bind, verdicts

# From this many sequences on, a launch uses its weights well enough that a larger batch would gain little.
FULL_BATCH = 8

# From (lengths, tensors, the results' gradients) to a gradient for each tensor whose flag is set, else None.
Backward = Callable[[Tensor | None, Sequence[Tensor], Sequence[Any]], list[Any]]


def forward(settings: Settings, lengths: Tensor | None, tensors: Sequence[Tensor]) -> tuple[list, Backward]:
    """The outputs and final states, and their backward pass."""
    if not any(settings.requires_grad):
        settings = settings._replace(requires_grad=())
    step, _, _, operands = settings.split(tensors)
    flags, (count, _, batch, _) = tuple(settings.split(settings.requires_grad)[3]), tensors[0].shape
    can_share = any(flags) and count > 1 and batch < FULL_BATCH and _are_shared(operands)
    if can_share and (probed := _probed(step, flags)):
        return _forward_together(probed, settings, lengths, tensors)
    return _forward_apart(settings, lengths, tensors)


def backward_anew(settings: Settings, lengths: Tensor | None, tensors: Sequence[Tensor], seeds: Any) -> list:
    """A `Backward` that runs the forward pass again: only once, if the members differ only in `seeds`."""

    def passes() -> Iterator[_Pass]:
        for index, (own_lengths, own) in enumerate(_members(lengths, tensors)):
            if not (index and _are_shared([lengths, *tensors])):
                saved = _launch(bind(settings, own), own_lengths, own)[1]
            yield saved

    return _backward_apart(passes(), lengths, tensors, seeds)


def joined(tensor: Tensor) -> Tensor:
    """(members, ..., batch, width) as (..., members * batch, width)."""
    return tensor.movedim(0, -3).flatten(-3, -2)


class _Pass(NamedTuple):
    """What a forward launch leaves for the backward one."""

    bound: Bound
    activations: Tensor
    recalled: list[Tensor]

    def backward(self, lengths: Tensor | None, tensors: Sequence[Tensor], seeds: Sequence[Any]) -> list[Any]:
        bound = self.bound
        seeds = [zero if s is None else s for s, zero in zip(seeds, bound.zero_gradients, strict=True)]
        found = bound.backward(tensors, seeds + self.recalled, lengths, self.activations)
        return [
            None if not flag else torch.zeros_like(tensor) if gradient is None else gradient
            for tensor, gradient, flag in zip(tensors, found, bound.settings.requires_grad, strict=True)
        ]


def _launch(bound: Bound, lengths: Tensor | None, tensors: Sequence[Tensor]) -> tuple[list[Tensor], _Pass]:
    results, activations = bound.forward(tensors, lengths, None)
    recalled = [results[i].clone() for i in bound.recalled] if bound.settings.requires_grad else []
    return results, _Pass(bound, activations, recalled)


def _members(lengths: Tensor | None, tensors: Sequence[Any]) -> list[tuple[Tensor | None, list[Any]]]:
    count = len(tensors[0])
    columns: Any = [[None] * count if each is None else each.unbind() for each in (lengths, *tensors)]
    return [(own_lengths, own) for own_lengths, *own in zip(*columns, strict=True)]


def _are_shared(tensors: Sequence[Tensor | None]) -> bool:
    return all(tensor is None or tensor.stride(0) == 0 for tensor in tensors)


def _stacked(members: Sequence[Sequence[Any]]) -> list[Any]:
    return [
        None if each[0] is None else each[0][None] if len(each) == 1 else torch.stack(each)
        for each in zip(*members, strict=True)
    ]


def _forward_apart(settings: Settings, lengths: Tensor | None, tensors: Any) -> tuple[list, Backward]:
    members = _members(lengths, tensors)
    bound = bind(settings, members[0][1])
    results, passes = zip(*[_launch(bound, *member) for member in members], strict=True)
    return _stacked(results), functools.partial(_backward_apart, passes)


def _backward_apart(passes: Iterable[_Pass], lengths: Tensor | None, tensors: Any, seeds: Any) -> list[Any]:
    pairs, count = zip(passes, _members(lengths, [*tensors, *seeds]), strict=True), len(tensors)
    return _stacked(
        [each.backward(own_lengths, own[:count], own[count:]) for each, (own_lengths, own) in pairs]
    )


class _Probed(NamedTuple):
    """A step whose operands' gradients can be had for each sequence.

    Each of the `vectors` has become a fixed input. Each of the `products` has a *probe* added to it, an input
    of zeros, and its rows are a further output. The matrix's gradient is those rows times the probe's.
    """

    step: Step
    vectors: list[int]
    products: list[Node]


@functools.lru_cache(maxsize=1024)
def _probed(step: Step, flags: tuple[bool, ...]) -> _Probed | None:
    """None if a table would be copied for each sequence, or a custom derivative holds a product."""
    products = [node for node in step.nodes if node.op == "product" and flags[node.attr[0]]]
    tables = [graph.source(node.args[0])[0] for node in step.nodes if node.op == "gather"]
    if any(table.op == "parameter" and flags[table.attr] for table in tables):
        return None
    if any(node.op == "cotangent" for node in graph.ordered(products)):
        return None
    vectors = list(dict.fromkeys(n.attr for n in step.nodes if n.op == "parameter" and flags[n.attr]))
    first_vector = len(step.input_shapes)
    first_probe = first_vector + len(vectors)

    def rule(node: Node, args: list[Node]) -> Node | None:
        if node.op == "parameter" and flags[node.attr]:
            return graph.leaf("input", first_vector + vectors.index(node.attr), node.shape)
        if node in products:
            return graph.rebuild(node, args) + graph.leaf(
                "input", first_probe + products.index(node), node.shape
            )
        return None

    rows = [graph.apply("detach", product.args[0]) for product in products]
    rewritten = step.with_roots(
        graph.rewrite([*step.updates, *step.outputs, *rows], rule),
        input_shapes=(
            *step.input_shapes,
            *[step.operand_shapes[i] for i in vectors],
            *[p.shape for p in products],
        ),
        fixed_inputs=(*step.fixed_inputs, *range(first_vector, first_probe)),
    )
    return _Probed(parse(rewritten.text), vectors, products)


def _forward_together(
    probed: _Probed, settings: Settings, lengths: Tensor | None, tensors: Sequence[Tensor]
) -> tuple[list, Backward]:
    step, inputs, states, operands = settings.split(tensors)
    _, of_inputs, of_states, of_operands = settings.split(settings.requires_grad)
    (count, steps, batch, _), outputs = tensors[0].shape, len(step.outputs)
    added = [operands[index][0].expand(count * batch, -1) for index in probed.vectors]
    added += [tensors[0].new_zeros(each.size).expand(steps, count * batch, -1) for each in probed.products]
    given = [*map(joined, inputs), *added, *map(joined, states), *[operand[0] for operand in operands]]
    flags = *of_inputs, *[True] * len(added), *of_states, *[False] * len(operands)
    bound = bind(settings._replace(step=probed.step.text, requires_grad=flags), given)
    all_lengths = None if lengths is None else lengths.flatten()
    results, saved = _launch(bound, all_lengths, given)
    rows = [results.pop(outputs) for _ in probed.products]

    def apart(tensor: Any) -> Any:
        return None if tensor is None else tensor.unflatten(-2, (count, batch)).movedim(-3, 0)

    def backward(lengths: Tensor | None, tensors: Sequence[Tensor], seeds: Sequence[Any]) -> list[Any]:
        own_seeds = [None if seed is None else joined(seed) for seed in seeds]
        own_seeds[outputs:outputs] = [None] * len(rows)
        found = list(map(apart, saved.backward(all_lengths, given, own_seeds)))
        of_added = [found.pop(len(inputs)) for _ in added]
        first = len(inputs) + len(states)
        found[first:] = _operand_gradients(probed, operands, of_operands, list(map(apart, rows)), of_added)
        if _is_checked(bound, settings, lengths, tensors, seeds, found):
            return found
        return backward_anew(settings, lengths, tensors, seeds)

    return list(map(apart, results)), backward


def _operand_gradients(
    probed: _Probed,
    operands: Sequence[Tensor],
    flags: Sequence[bool],
    rows: list[Tensor],
    of_added: list[Tensor],
) -> list[Any]:
    found = {index: gradient.sum(1) for index, gradient in zip(probed.vectors, of_added, strict=False)}
    for product, left, right in zip(probed.products, rows, of_added[len(probed.vectors) :], strict=True):
        index, transposed, height = product.attr
        left, right = (each.reshape(len(each), -1, each.shape[-1] // height) for each in (left, right))
        with torch.autocast(left.device.type, enabled=False):
            share = right.mT @ left if transposed else left.mT @ right
        found[index] = found[index].add_(share) if index in found else share
    return [
        found[index] if index in found else operand.new_zeros(operand.shape) if flag else None
        for index, (operand, flag) in enumerate(zip(operands, flags, strict=True))
    ]


def _is_checked(
    bound: Bound, settings: Settings, lengths: Tensor | None, tensors: Any, seeds: Any, found: Sequence[Any]
) -> bool:
    """The first member's gradients must once have agreed with those of the step's own kernels."""
    key = bound.settings, bound.device
    if key not in verdicts:
        first: Any = [None if each is None else each[:1] for each in (lengths, *tensors, *seeds)]
        expected = backward_anew(settings, first[0], first[1 : 1 + len(tensors)], first[1 + len(tensors) :])
        ours, theirs = (
            {"result": [], "gradient": [g[0] for g in each if g is not None]} for each in (found, expected)
        )
        narrow = settings.precision != "float32"
        if comparison.difference(
            ours, theirs, comparison.NARROW_TOLERANCE if narrow else comparison.TOLERANCE
        ):
            return False
        verdicts.keep(key, None)
    return True
