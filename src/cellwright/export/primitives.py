"""The compiler's primitives in ONNX operators."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from cellwright.compiler import graph
from cellwright.compiler.graph import Node
from cellwright.compiler.interpret import positions
from cellwright.compiler.views import Shape, View
from cellwright.export.splicing import Writer

FLOAT, INT64, BOOL = ir.DataType.FLOAT, ir.DataType.INT64, ir.DataType.BOOL


class Array(NamedTuple):
    """A node's value, shaped (batch, *shape), or (time, batch, *shape) for all steps at once.

    ONNX broadcasts, so an axis along which the value repeats may have size one. That holds for the batch too.
    """

    value: ir.Value
    shape: Shape
    leading: int = 1  # the number of axes before `shape`
    shared: bool = False  # by all sequences


class ArrayWriter:
    """Writes operations on arrays whose leading axes broadcast to those of `rows`.

    `matrix(operand, transposed)` gives the second factor of a product.
    """

    def __init__(self, write: Writer, rows: Array, matrix: Callable[[int, bool], ir.Value]) -> None:
        self.write, self.rows, self.matrix = write, rows, matrix

    def apply(self, operator: str, array: Array, *inputs: Any, shape: Shape, **attributes: Any) -> Array:
        return array._replace(value=self.write(operator, array.value, *inputs, **attributes), shape=shape)

    def reshape(self, array: Array, shape: Sequence[int]) -> Array:
        if array.shape == tuple(shape):
            return array
        return self.apply("Reshape", array, [*[0] * array.leading, *shape], shape=tuple(shape))

    def expand(self, array: Array, shape: Shape) -> Array:
        return array if array.shape == shape else self.apply("Expand", array, shape, shape=shape)

    def for_each_row(self, array: Array) -> Array:
        if array.leading == self.rows.leading and not array.shared:
            return array
        sizes = self.write("Shape", self.rows.value, end=self.rows.leading)
        if array.shape:
            sizes = self.write("Concat", sizes, array.shape, axis=0)
        return self.rows._replace(value=self.write("Expand", array.value, sizes), shape=array.shape)

    def constant(self, values: np.ndarray) -> Array:
        return Array(self.write.constant(values[None]), values.shape, shared=True)

    def node(self, node: Node, args: Sequence[Array]) -> Array:
        if node.op in ELEMENTWISE:
            shape = np.broadcast_shapes(*[arg.shape for arg in args])
            value = ELEMENTWISE[node.op](self.write, *[arg.value for arg in args])
            return self.rows._replace(value=value, shape=shape)
        whole = [self.expand(arg, of.shape) for arg, of in zip(args, node.args, strict=True)]
        return STRUCTURAL[node.op](self, node, *whole)


def _plain(operator: str, **attributes: Any) -> Callable[..., ir.Value]:
    return lambda write, *args: write(operator, *args, **attributes)


def _comparison(operator: str) -> Callable[..., ir.Value]:
    return lambda write, *args: write("Cast", write(operator, *args), to=FLOAT)


_SAME_NAME = "abs add atan cos div erf exp floor log mul neg pow relu round sigmoid sin sqrt sub tanh"
ELEMENTWISE: dict[str, Callable[..., ir.Value]] = {
    **{op: _plain(op.capitalize()) for op in _SAME_NAME.split()},
    "maximum": _plain("Max"),
    "minimum": _plain("Min"),
    "fmod": _plain("Mod", fmod=1),
    "lt": _comparison("Less"),
    "le": _comparison("LessOrEqual"),
    "eq": _comparison("Equal"),
    "where": lambda write, condition, a, b: write("Where", write("Cast", condition, to=BOOL), a, b),
}


def _constant(arrays: ArrayWriter, node: Node) -> Array:
    return arrays.constant(np.full([1] * len(node.shape), node.attr))


def _view(arrays: ArrayWriter, node: Node, x: Array) -> Array:
    """Picks the distinct elements in the order of memory, then transposes them."""
    distinct, layout = node.attr.compact()
    if box := _box(distinct, node.args[0].size):
        whole, starts, sizes = box
        x = arrays.reshape(x, whole)
        if sizes != whole:
            x = arrays.apply("Slice", x, starts, np.add(starts, sizes), range(-len(whole), 0), shape=sizes)
    else:  # such as a convolution's overlapping windows
        flat, places = arrays.reshape(x, [node.args[0].size]), positions(distinct).int().numpy()
        x = arrays.apply("Gather", flat, places, axis=-1, shape=(distinct.size,))
    strides = [stride for stride in layout.strides if stride]
    order = [sorted(strides, reverse=True).index(stride) for stride in strides]
    if order != sorted(order):
        axes = [*range(x.leading), *(x.leading + axis for axis in order)]
        x = arrays.reshape(x, distinct.shape)
        x = arrays.apply("Transpose", x, perm=axes, shape=distinct.permute(order).shape)
    return arrays.reshape(x, [size if stride else 1 for size, stride in layout.axes])


def _box(view: View, size: int) -> tuple[Shape, Shape, Shape] | None:
    """If the view is a slice of `size` elements in some shape: that shape, the starts and the sizes."""
    view = view.merged()
    if view.strides[-1:] != (1,):
        view = View.of([*view.axes, (1, 1)], view.offset)
    pairs = list(itertools.pairwise([size, *view.strides]))
    if any(inner < 0 or outer % inner for outer, inner in pairs):
        return None
    whole = tuple(outer // inner for outer, inner in pairs)
    starts = tuple(view.offset % outer // inner for outer, inner in pairs)
    return (whole, starts, view.shape) if all(np.add(starts, view.shape) <= whole) else None


def _assemble(arrays: ArrayWriter, node: Node, *args: Array) -> Array:
    placed = sorted(zip(node.attr, args, strict=True), key=lambda pair: pair[0].offset)
    places = [place for place, _ in placed]
    height = _height_of_concatenation(places, node.size)
    outer = [height] if height and height > 1 else []
    parts = [arrays.reshape(x, [*outer, place.size // (height or 1)]) for place, x in placed]
    joined = arrays.write("Concat", *[arrays.for_each_row(x).value for x in parts], axis=-1)
    result = arrays.rows._replace(value=joined, shape=(*outer, sum(x.shape[-1] for x in parts)))
    if height is None:
        index = arrays.constant(np.concatenate([positions(place).int().numpy() for place in places]))
        result = _add_into_zeros(arrays, result, index, node.size)
    return arrays.reshape(result, node.shape)


def _height_of_concatenation(places: Sequence[View], size: int) -> int | None:
    """The number of rows of a matrix that the places fill side by side, if they do."""
    for height in {1, *places[0].merged().shape[:1]}:
        matrix, widths = View.dense((height, size // height)), [place.size // height for place in places]
        starts = itertools.accumulate(widths, initial=0)
        columns = [matrix.narrow(1, *pair).merged() for pair in zip(starts, widths, strict=False)]
        if height * sum(widths) == size and columns == [place.merged() for place in places]:
            return height
    return None


def _add_into_zeros(arrays: ArrayWriter, x: Array, index: Array, size: int) -> Array:
    """Along the first axis of `x.shape`, which gets this size."""
    shape = size, *x.shape[1:]
    zeros = arrays.expand(arrays.for_each_row(arrays.constant(np.zeros([1] * len(shape)))), shape)
    values = [arrays.for_each_row(each).value for each in (arrays.expand(index, x.shape), x)]
    return arrays.apply("ScatterElements", zeros, *values, axis=-len(shape), reduction="add", shape=shape)


def _reduce(arrays: ArrayWriter, node: Node, x: Array) -> Array:
    axes = [x.leading + axis for axis in node.attr]
    return arrays.apply(f"Reduce{node.op.capitalize()}", x, axes, keepdims=0, shape=node.shape)


def _product(arrays: ArrayWriter, node: Node, x: Array) -> Array:
    operand, transposed, height = node.attr
    matrix, outer = arrays.matrix(operand, transposed), [height] if height > 1 else []
    x = arrays.reshape(x, [*outer, math.prod(x.shape) // height])
    return arrays.reshape(arrays.apply("MatMul", x, matrix, shape=(*outer, node.size // height)), node.shape)


def _row_numbers(arrays: ArrayWriter, index: Array, height: int, shape: Sequence[int]) -> Array:
    index = arrays.apply("Cast", arrays.reshape(index, shape), to=INT64, shape=tuple(shape))
    return arrays.apply("Clip", index, 0, height - 1, shape=index.shape)


def _gather(arrays: ArrayWriter, node: Node, table: Array, index: Array) -> Array:
    height, count = node.attr, node.args[1].size
    shape = count, node.size // count
    if table.shared:
        matrix = arrays.write("Reshape", table.value, [height, shape[1]])
        index = _row_numbers(arrays, index, height, [count])
        rows = index._replace(value=arrays.write("Gather", matrix, index.value), shape=shape)
    else:
        table = arrays.for_each_row(arrays.reshape(table, [height, shape[1]]))
        index = arrays.for_each_row(arrays.expand(_row_numbers(arrays, index, height, [count, 1]), shape))
        rows = arrays.apply("GatherElements", table, index.value, axis=-2, shape=shape)
    return arrays.reshape(rows, node.shape)


def _scatter(arrays: ArrayWriter, node: Node, rows: Array, index: Array) -> Array:
    height, count = node.attr, node.args[1].size
    index = _row_numbers(arrays, index, height, [count, 1])
    table = _add_into_zeros(arrays, arrays.reshape(rows, [count, node.size // height]), index, height)
    return arrays.reshape(table, node.shape)


STRUCTURAL: dict[str, Callable[..., Array]] = {
    "constant": _constant,
    "view": _view,
    "assemble": _assemble,
    **dict.fromkeys(graph.REDUCTIONS, _reduce),
    "product": _product,
    "gather": _gather,
    "scatter": _scatter,
}
