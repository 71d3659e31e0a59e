"""Applies the rule of an arithmetic operation to the labels of its arguments."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from cellwright.compiler import graph
from cellwright.compiler.graph import Node
from cellwright.compiler.tracing import reductions, rules
from cellwright.compiler.tracing.calls import Call, tensors_in
from cellwright.compiler.tracing.labels import Line
from cellwright.compiler.tracing.shadows import Shadows
from cellwright.compiler.tracing.untraceable import Untraceable

aten = torch.ops.aten


def translate(shadows: Shadows, call: Call, result: Any) -> list[Tensor]:
    """The labels of the operation's leading results."""
    first = tensors_in(result)[0]
    if call.name in reductions.OVER_UNITS:
        return [labels.reshape(first.shape) for labels in _over_units(shadows, call)]
    if call.name not in _TRANSLATIONS:
        raise Untraceable("this operation is not supported")
    labels = _TRANSLATIONS[call.name](shadows, call)
    if first.dtype == torch.bool and call.name in rules.MAY_LEAVE_ZERO_AND_ONE:
        labels = shadows.labels.map(rules.truth, [labels])
    return [labels.reshape(first.shape)]


def _map(shadows: Shadows, rule: Callable[..., Node], *tensors: Tensor) -> Tensor:
    return shadows.labels.map(rule, [shadows.labels_of(tensor) for tensor in tensors])


def _elementwise(shadows: Shadows, call: Call) -> Tensor:
    arguments = call.args, {name: value for name, value in call.kwargs.items() if name != "out"}

    def with_nodes(*nodes: Node) -> Node:
        supply = iter(nodes)
        args, kwargs = tree_map_only(Tensor, lambda _: next(supply), arguments)
        return rules.ELEMENTWISE[call.name](*args, **kwargs)

    return _map(shadows, with_nodes, *tensors_in(arguments))


def _assign_by_mask(shadows: Shadows, call: Call) -> Tensor:
    """`x[mask] = number`."""
    x, (mask, *others), value = call.args[:3]
    if others or call.named["accumulate"] or mask.dtype != torch.bool or mask.shape != x.shape or value.dim():
        raise Untraceable("only a number can be assigned by index, and only through a full mask")
    return _map(shadows, graph.where, mask, value, x)


def _glu(shadows: Shadows, call: Call) -> Tensor:
    halves = shadows.labels_of(call.args[0]).chunk(2, call.named["dim"])
    return shadows.labels.map(lambda a, b: a * rules.sigmoid(b), halves)


def _pad(shadows: Shadows, call: Call) -> Tensor:
    x = call.args[0]
    padded = torch.constant_pad_nd(shadows.labels_of(x), call.named["pad"], -1)
    padding = _map(shadows, lambda _: graph.constant(call.named["value"]), x)
    for dim in range(x.dim()):
        if padded.shape[dim] != x.shape[dim]:
            padding = padding.narrow(dim, 0, 1)
    return torch.where(padded < 0, padding, padded)


def _along_units(shadows: Shadows, call: Call) -> Tensor:
    x, rule = call.args[0], reductions.ALONG_UNITS[call.name]
    return shadows.labels.map_lines(rule, [shadows.labels_of(x)], [call.named["dim"] % x.dim()])


def _over_units(shadows: Shadows, call: Call) -> list[Tensor]:
    x, given = call.args[0], call.named.get("dim")
    dims = sorted(dim % x.dim() for dim in (range(x.dim()) if given in (None, []) else tree_leaves(given)))
    operands = [shadows.labels_of(x)]
    if call.name in ("max", "min"):
        shape = [size if dim in dims else 1 for dim, size in enumerate(x.shape)]
        positions = shadows.tape.call(aten.arange.default, math.prod(shape), device=x.device)
        operands.append(shadows.labels_of(positions).view(shape).expand(x.shape))
    options = {name: call.named[name] for name in ("correction", "ord") if name in call.named}
    return [
        _reduce(shadows, functools.partial(rule, **options), operands, dims)
        for rule in reductions.OVER_UNITS[call.name]
    ]


def _reduce(shadows: Shadows, rule: Callable[..., Node], operands: list[Tensor], dims: list[int]) -> Tensor:
    spread = shadows.labels.map_lines(rule, operands, dims)
    for dim in dims:
        spread = spread.narrow(dim, 0, 1)
    return spread


def _normalise(shadows: Shadows, call: Call) -> Tensor:
    """Layer, RMS and group norm, and batch norm with stored statistics."""
    named, labels = call.named, shadows.labels_of(call.args[0])
    eps = torch.finfo(torch.float32).eps if named["eps"] is None else named["eps"]
    rule = functools.partial(reductions.normalise, eps=eps, centre=call.name != "_fused_rms_norm")
    shape = named.get("normalized_shape") or [-1] + [1] * (labels.dim() - 2)

    def combined(labels: Tensor, rule: Callable[[Node, Node], Node], name: str) -> Tensor:
        if named.get(name) is None:
            return labels
        return shadows.labels.map(rule, [labels, shadows.labels_of(named[name]).reshape(shape)])

    if call.name == "native_batch_norm":
        labels = combined(labels, operator.sub, "running_mean")
        labels = combined(labels, lambda x, variance: x / rules.sqrt(variance + eps), "running_var")
    elif call.name == "native_group_norm":
        grouped = labels.reshape(len(labels), named["group"], -1)
        labels = shadows.labels.map_lines(rule, [grouped], [2]).reshape(labels.shape)
    else:
        labels = shadows.labels.map_lines(rule, [labels], range(labels.dim() - len(shape), labels.dim()))
    return combined(combined(labels, operator.mul, "weight"), operator.add, "bias")


def _cumulative_sum(shadows: Shadows, call: Call) -> Tensor:
    """A product with a triangle of ones."""
    x, dim = call.args[0], call.named["dim"]
    ones = shadows.tape.call(aten.ones.default, [x.shape[dim]] * 2, dtype=torch.float32, device=x.device)
    lines = shadows.labels_of(x).movedim(dim, -1)
    triangle = shadows.tape.call(aten.triu.default, ones)

    def running(rule: Callable[[Node], Node]) -> Tensor:
        terms = shadows.labels.map(rule, [lines]).reshape(-1, x.shape[dim])
        return _times_matrix(shadows, terms, triangle, False).view(lines.shape).movedim(-1, dim)

    # The triangle's zeros would turn an infinity into NaN in the sums before it, so those are counted apart.
    finite = running(lambda v: graph.where(rules.abs_(v) < math.inf, v, 0))
    rising, falling = running(lambda v: 1 - (v < math.inf)), running(lambda v: 1 - (v > -math.inf))
    return shadows.labels.map(
        lambda total, up, down: total + graph.where(up > 0, math.inf, 0) - graph.where(down > 0, math.inf, 0),
        [finite, rising, falling],
    )


def _add_product(shadows: Shadows, call: Call) -> Tensor:
    alpha, beta = call.named["alpha"], call.named["beta"]
    product = _multiply(shadows, *call.args[1:3])
    terms = [product, shadows.labels_of(call.args[0])]
    return shadows.labels.map(lambda p, bias: p * alpha + (bias * beta if beta else 0), terms)


def _multiply(shadows: Shadows, a: Tensor, b: Tensor) -> Tensor:
    if b.dim() == 1 or shadows.varies(a) == shadows.varies(b):
        right = shadows.labels_of(b).unsqueeze(-1) if b.dim() == 1 else shadows.labels_of(b)
        terms = shadows.labels.map(operator.mul, [shadows.labels_of(a).unsqueeze(-1), right.unsqueeze(-3)])
        sums = _reduce(shadows, Line.sum, [terms], [terms.dim() - 2]).squeeze(-2)
        return sums.squeeze(-1) if b.dim() == 1 else sums
    flipped = shadows.varies(b)
    rows, matrix = (shadows.labels_of(b).mT, a) if flipped else (shadows.labels_of(a), b)
    with torch.enable_grad():
        if matrix.dim() == 2:
            labels = _times_matrix(shadows, rows, matrix, flipped)
        else:
            blocks = zip(rows, shadows.tape.call(aten.unbind.int, matrix), strict=True)
            labels = torch.stack([_times_matrix(shadows, part, block, flipped) for part, block in blocks])
    return labels.mT if flipped else labels


def _times_matrix(shadows: Shadows, rows: Tensor, matrix: Tensor, transposed: bool) -> Tensor:
    if matrix.stride(0) == 1 and (matrix.stride(1) != 1 or not transposed):
        matrix, transposed = shadows.tape.transposed(matrix), not transposed
    labels, operand, width = shadows.labels, shadows.operand(matrix), matrix.shape[not transposed]
    result = torch.empty(len(rows), width, dtype=torch.int64)
    for chosen in labels.groups(labels.order(rows)):
        result[chosen] = labels.rows(graph.product(labels.read(rows[chosen]), operand, transposed, width))
    return result


_Translation = Callable[[Shadows, Call], Tensor]
_FAMILIES: Sequence[tuple[Any, _Translation]] = [
    (rules.ELEMENTWISE, _elementwise),
    (reductions.ALONG_UNITS, _along_units),
    (["native_layer_norm", "_fused_rms_norm", "native_group_norm", "native_batch_norm"], _normalise),
    (["mm", "bmm", "mv"], lambda shadows, call: _multiply(shadows, *call.args)),
    (["addmm", "baddbmm", "addmv"], _add_product),
    (["cumsum"], _cumulative_sum),
    (["glu"], _glu),
    (["constant_pad_nd"], _pad),
    (["index_put"], _assign_by_mask),
]
_TRANSLATIONS = {name: translation for names, translation in _FAMILIES for name in names}
