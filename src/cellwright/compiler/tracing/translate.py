"""The ATen operations that become nodes directly. Each gives a node for each result, and their batch axis."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cellwright.compiler import graph
from cellwright.compiler.graph import Node
from cellwright.compiler.tracing import reductions, rules
from cellwright.compiler.tracing.blockers import Blocker, mixes_rows, unsupported
from cellwright.compiler.tracing.calls import Call, map_tensors, tensors_in
from cellwright.compiler.tracing.memory import EXACT_INTEGERS, Axis, Memory
from cellwright.compiler.tracing.reductions import Line
from cellwright.compiler.views import View, squeezed

aten = torch.ops.aten
Translated = tuple[list[Node], Axis | None]
# With more heads, or smaller ones, a loop nest is quicker to compile or to run than a product for each.
_MAX_HEADS, _MIN_HEAD_FLOATS = 16, 128


def _elementwise(memory: Memory, call: Call, result: Tensor) -> Translated:
    arguments = call.args, {name: value for name, value in call.kwargs.items() if name != "out"}
    tensors, is_integer = tensors_in(arguments), not result.dtype.is_floating_point
    if call.name.startswith("bitwise") and result.dtype != torch.bool:
        raise unsupported("bit arithmetic on integers")
    if not any(tensor.is_floating_point() for tensor in (*tensors, result)) and any(
        isinstance(number, int) and abs(number) >= EXACT_INTEGERS for number in call.args
    ):
        raise unsupported(f"an integer of {EXACT_INTEGERS:,} or more")
    axis = memory.axis_of(tensors, result.dim())
    args, kwargs = map_tensors(lambda tensor: memory.read(tensor, axis, result.shape), arguments)
    node = rules.ELEMENTWISE[call.name](*args, **kwargs)
    node = graph.broadcast(node, squeezed(memory.one_sequence(result.shape, axis)))
    if result.dtype == torch.bool:
        node = rules.truth(node) if call.name in rules.MAY_LEAVE_THEIR_RANGE else node
    elif is_integer and call.name in ("div", "floor_divide", "remainder", "fmod"):
        memory.require(rules.truth(args[1]), Blocker("it divides an integer by zero"))
    elif is_integer and call.name in rules.MAY_LEAVE_THEIR_RANGE:
        whole = graph.apply("round", node) if call.name == "pow" else rules.truncate(node)
        node = memory.exact(whole if call.name not in ("add", "sub", "mul") else node, result.dtype)
    return [node], axis


def _line(memory: Memory, x: Tensor, dims: Any) -> tuple[Line, Node, Axis | None]:
    dims = range(x.dim()) if dims in (None, []) else [dims] if isinstance(dims, int) else dims
    dims, axis = sorted(dim % x.dim() for dim in dims) if x.dim() else [], memory.axis_of([x])
    if axis and axis.dim in dims:
        raise mixes_rows()
    return Line(memory, memory.one_sequence(x.shape, axis), dims), memory.read(x, axis), axis


def _along_axes(memory: Memory, call: Call, result: Tensor) -> Translated:
    line, x, axis = _line(memory, call.args[0], call.named["dim"])
    return [reductions.ALONG_AXES[call.name](line, x)], axis


def _over_axes(memory: Memory, call: Call, result: Tensor) -> Translated:
    line, x, axis = _line(memory, call.args[0], call.named.get("dim"))
    options = {name: call.named[name] for name in ("correction", "ord") if name in call.named}
    # Over a whole tensor, `max` shares its gradient as `amax` does.
    name = f"a{call.name}" if call.name in ("max", "min") and "dim" not in call.named else call.name
    nodes = [line.once(rule(line, x, **options)) for rule in reductions.OVER_AXES[name]]
    if axis and result.dim() < len(line.shape):
        axis = axis._replace(dim=axis.dim - sum(dim < axis.dim for dim in line.dims))
    return [memory.exact(nodes[0], result.dtype)] if name == "sum" else nodes, axis


def _normalise(memory: Memory, call: Call, result: Tensor) -> Translated:
    """Layer and RMS norm."""
    named = call.named
    line, x, axis = _line(memory, call.args[0], [-1 - dim for dim in range(len(named["normalized_shape"]))])
    eps = torch.finfo(result.dtype).eps if named["eps"] is None else named["eps"]
    x = reductions.normalise(line, x, eps, centre=call.name == "native_layer_norm")
    for name, op in ("weight", "mul"), ("bias", "add"):
        if named.get(name) is not None:
            x = graph.apply(op, x, memory.read(named[name], axis, result.shape))
    return [x], axis


def _concatenate(memory: Memory, call: Call, result: Tensor) -> Translated:
    parts, dim = [part for part in call.args[0] if part.numel()], call.named["dim"] % result.dim()
    axis = memory.axis_of(parts)
    # Along the batch's own dimension, as in `cat([x, y]).tanh().chunk(2)`, each part must hold whole batches.
    if axis and any(part.shape[axis.dim] % (memory.batch * axis.inner) for part in parts):
        raise mixes_rows()
    nodes = [memory.read(part, axis) for part in parts]
    return [graph.concat(nodes, memory.one_sequence(result.shape, axis), dim)], axis


def _flip(memory: Memory, call: Call, result: Tensor) -> Translated:
    line, x, axis = _line(memory, call.args[0], call.args[1])
    layout = View.dense(line.shape)
    for dim in line.dims if call.args[1] else ():
        layout = layout.flip(dim)
    return [graph.view(x, layout)], axis


def _pad(memory: Memory, call: Call, result: Tensor) -> Translated:
    x, amounts, value = call.args[0], call.named["pad"], call.named["value"]
    axis = memory.axis_of([x])
    shape = memory.one_sequence(result.shape, axis)
    source, place = View.dense(memory.one_sequence(x.shape, axis)), View.dense(shape)
    for dim, front, back in zip(reversed(range(x.dim())), amounts[::2], amounts[1::2], strict=False):
        if axis and axis.dim == dim and (front or back):
            raise mixes_rows()
        kept = source.shape[dim] + min(front, 0) + min(back, 0)
        source, place = source.narrow(dim, max(-front, 0), kept), place.narrow(dim, max(front, 0), kept)
    value = bool(value) if result.dtype == torch.bool else value
    if source.size <= 0:
        return [graph.constant(value, shape)], axis
    padded = graph.assemble([(graph.view(memory.read(x, axis), source), place)], shape)
    if value:
        padded = graph.where(graph.assemble([(graph.constant(1, place.shape), place)], shape), padded, value)
    return [padded], axis


def _multiply(memory: Memory, call: Call, result: Tensor) -> Translated:
    """`mm` and `bmm`, with or without a term added."""
    a, b = call.args[-2:]
    if memory.varies(a) or memory.varies(b):
        node, axis = _matrix_product(memory, a, b)
    else:  # only the added term varies
        axis = memory.axis_of(call.args[:1], result.dim())
        node = memory.read(memory.tape.call(aten.matmul.default, a, b), axis)
    if len(call.args) == 3:
        node = graph.reshape(node, memory.one_sequence(result.shape, axis)) * call.named["alpha"]
        beta = call.named["beta"]
        node = node + memory.read(call.args[0], axis, result.shape) * beta if beta else node
    return [node], axis


def _matrix_product(memory: Memory, a: Tensor, b: Tensor) -> tuple[Node, Axis | None]:
    left, right, rank = memory.axis_of([a]), memory.axis_of([b]), a.dim()
    axis = left or right
    if (left and left.dim == rank - 1) or (right and right.dim == rank - 2):
        raise mixes_rows()
    if left and right and (left != right or left.dim != rank - 3):
        raise mixes_rows()
    by_head = axis if axis and axis.dim == rank - 3 else None
    *_, height, depth = first = memory.one_sequence(a.shape, by_head or left)
    *_, width = memory.one_sequence(b.shape, by_head or right)
    heads = math.prod(first[:-2])

    if memory.varies(a) != memory.varies(b):
        flipped = memory.varies(b)
        if matrices := _shared_matrices(memory, a if flipped else b, by_head, heads):
            memory.product_dtypes.add(a.dtype)
            rows = memory.read(b if flipped else a, axis)
            layout = View.dense((heads, depth, width)).permute((0, 2, 1))
            layout = layout if flipped else View.dense((heads, height, depth))
            results = [
                _times_matrix(memory, graph.view(rows, layout.narrow(0, head, 1)), matrix, flipped)
                for head, matrix in enumerate(matrices)
            ]
            joined = graph.concat(results, (heads, width, height) if flipped else (heads, height, width))
            turn = View.dense((heads, width, height)).permute((0, 2, 1))
            return graph.view(joined, turn) if flipped else joined, axis

    shape = heads, height, depth, width
    factors = (
        graph.view(memory.read(a, by_head or left), View.dense((heads, height, depth, 1)).expand(shape)),
        graph.view(memory.read(b, by_head or right), View.dense((heads, 1, depth, width)).expand(shape)),
    )
    return graph.reduce("sum", factors[0] * factors[1], shape, [2]), axis


def _shared_matrices(memory: Memory, tensor: Tensor, axis: Axis | None, heads: int) -> Sequence[Tensor]:
    """A matrix for each head, if all sequences share them and they are worth a product each."""
    if tensor.dim() == 2:
        return [tensor]
    if heads > _MAX_HEADS or math.prod(tensor.shape[1:]) < _MIN_HEAD_FLOATS or 1 in tensor.shape[1:]:
        return []
    if axis is None:
        return memory.tape.call(aten.unbind.int, tensor)
    if memory.read(tensor, axis).level is not graph.Level.PARAMETER:
        return []
    starts = [head // axis.inner * axis.inner * memory.batch + head % axis.inner for head in range(heads)]
    return [memory.tape.call(aten.select.int, tensor, 0, start) for start in starts]


def _times_matrix(memory: Memory, rows: Node, matrix: Tensor, transposed: bool) -> Node:
    if matrix.stride(0) == 1 and (matrix.stride(1) != 1 or not transposed):
        matrix, transposed = memory.tape.transposed(matrix), not transposed
    if not matrix.is_floating_point():
        raise unsupported("a product of integers")
    depth, width = matrix.shape[:: -1 if transposed else 1]
    return graph.product(rows, memory.operand(matrix), transposed, depth, width)


def _lookup(memory: Memory, call: Call, result: Tensor) -> Translated:
    """`gather` and `scatter_add` in the form that `decompositions.py` gives them: whole rows of a table
    shaped (groups, rows, width), by an index that is the same along the last dimension.
    """
    table, _, index, *added = call.args
    index = index[..., :1] if memory.varies(index) else memory.tape.call(aten.narrow.default, index, 2, 0, 1)
    axis = memory.axis_of([table, index, *added])
    dim = axis and axis.dim
    if dim == 1 and (added or memory.axis_of([table])):
        raise mixes_rows()
    of_table, of_index = (None if dim == 1 else axis), (None if dim == 2 else axis)
    groups, rows, _ = memory.one_sequence(table.shape, of_table)
    if groups * rows > EXACT_INTEGERS:
        raise unsupported(f"a table of over {EXACT_INTEGERS:,} rows")
    numbers, shape = memory.read(index, of_index), memory.one_sequence(index.shape, of_index)
    memory.require((numbers >= 0) * (numbers < rows), Blocker("an index is out of range"))
    if groups > 1:
        numbers += memory.positions(shape, [0]) * rows
    values = memory.read(table, of_table)
    if not added:
        node = graph.gather(values, numbers, groups * rows)
        return [graph.reshape(node, memory.one_sequence(result.shape, axis))], axis
    sums = graph.scatter(memory.read(added[0], axis), numbers, groups * rows)
    return [memory.exact(values + graph.reshape(sums, values.shape), result.dtype)], axis


def is_row_lookup(call: Call) -> bool:
    table, dim, index = call.args[:3]
    if (table.dim(), dim) != (3, 1) or table.shape[::2] != index.shape[::2]:
        return False
    return (index.shape[2] == 1 or not index.stride(2)) and all(
        t.shape == index.shape for t in call.args[3:4]
    )


_Translation = Callable[[Memory, Call, Tensor], Translated]
_FAMILIES: Sequence[tuple[Any, _Translation]] = [
    (reductions.OVER_AXES, _over_axes),
    (rules.ELEMENTWISE, _elementwise),
    (reductions.ALONG_AXES, _along_axes),
    (["native_layer_norm", "_fused_rms_norm"], _normalise),
    (["mm", "bmm", "addmm", "baddbmm"], _multiply),
    (["cat"], _concatenate),
    (["flip"], _flip),
    (["constant_pad_nd"], _pad),
    (["gather", "scatter_add"], _lookup),
]
_TRANSLATIONS = {name: translation for names, translation in _FAMILIES for name in names}


def translation_of(call: Call) -> _Translation | None:
    if call.name in ("gather", "scatter_add") and not is_row_lookup(call):
        return None
    if call.name in ("max", "min", "where") and len(call.tensors) == (1 if call.name == "where" else 2):
        return None  # other operations under the same names
    return _TRANSLATIONS.get(call.name)
