"""Knows what each tensor of a trace stands for, and where its batch axis is.

What varies from step to step is known by its *storage*: each holds one node, and any tensor on it is a view
of that node with the tensor's own strides. So views need no rules, and a write in place shows in all of them.

Every other tensor is on the prelude's tape. Whether it is one for all sequences or one for each is found
where it meets a varying tensor, from whether it extends along that one's batch axis.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cellwright.compiler import graph
from cellwright.compiler.graph import Node
from cellwright.compiler.tracing.blockers import Blocker, Untraceable, mixes_rows, refusal
from cellwright.compiler.tracing.prelude import NARROW_DTYPES, Slot, Tape
from cellwright.compiler.views import Shape, View, locate
from cellwright.internals import storage_of

aten = torch.ops.aten
EXACT_INTEGERS = 2**24  # float32 holds every integer below this
_MAX_WASTE = 8  # a view of a tensor reads the whole as its operand, unless that is so many times larger


class Axis(NamedTuple):
    """The batch is a factor of dimension `dim`, which is laid out as (anything, batch, inner)."""

    dim: int
    inner: int = 1


class Port(NamedTuple):
    """How a tensor at the edge of a step is laid out. Without an axis, all sequences share it."""

    shape: Shape  # for one sequence
    axis: Axis | None
    dtype: torch.dtype

    @property
    def is_flat(self) -> bool:
        """Whether the tensor is laid out as the kernels' rows are."""
        return self.axis == (0, 1) and self.shape[:-1] == (1,) and self.dtype is torch.float32

    def _factors(self) -> tuple[int, int]:
        """How many elements lie before and after the batch."""
        assert self.axis is not None
        after = self.axis.inner * math.prod(self.shape[self.axis.dim + 1 :])
        return math.prod(self.shape) // after, after

    def to_rows(self, tensor: Tensor, batch: int, leading: int = 0) -> Tensor:
        """As float32, shaped (*leading axes, batch, width)."""
        if self.is_flat:
            return tensor
        front, width = tensor.shape[:leading], math.prod(self.shape)
        if self.axis is None:
            return tensor.float().reshape(*front, 1, width).expand(*front, batch, width)
        before, after = self._factors()
        if before > 1:
            tensor = tensor.reshape(*front, before, batch, after).transpose(-3, -2).flatten(-2)
        elif tensor.dim() != leading + 2 or self.axis != (0, 1):
            tensor = tensor.reshape(*front, batch, width)
        return tensor.float()

    def from_rows(self, rows: Tensor) -> Tensor:
        """Undoes `to_rows`."""
        if self.is_flat:
            return rows
        front, shape = rows.shape[:-2], list(self.shape)
        if self.axis is None:
            return rows.select(-2, 0).reshape([*front, *shape]).to(self.dtype)
        (before, after), dim = self._factors(), self.axis.dim
        shape[dim] *= rows.shape[-2]
        if before > 1:
            rows = rows.unflatten(-1, (before, after)).transpose(-3, -2).reshape(*front, *shape)
        elif len(shape) != 2 or self.axis != (0, 1) or self.shape[0] != 1:
            rows = rows.reshape(*front, *shape)
        return rows.to(self.dtype)


class _Content(NamedTuple):
    node: Node  # one sequence's elements, in the order of memory
    batch_stride: int | None  # None if all sequences share them


class _Origin(NamedTuple):
    """The tensor of the tape that another is a view of."""

    root: Tensor
    detached: bool = False


def layout_of(tensor: Tensor) -> View:
    return View(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))


class Memory:
    def __init__(self, batch: int, input_count: int) -> None:
        self.batch, self.tape = batch, Tape()
        self.input_count = input_count
        self.extra_inputs: list[Port | Tensor] = []  # noise, or what the prelude gives for each sequence
        self.operands: list[Tensor] = []
        self.failures: list[tuple[Node, Blocker]] = []  # flags that the kernel raises, and their meanings
        self.product_dtypes: set[torch.dtype] = set()
        self.trusts_autograd = True  # whether `requires_grad` tells if a gradient passes through a tensor
        self._varying: dict[int, _Content] = {}
        self._uniform: dict[int, Node] = {}  # of the tape's storages, those that merely repeat a few values
        self._owners: dict[int, Tensor] = {}  # for each storage that the step made, a tensor that fills it
        self._origins: dict[int, _Origin] = {}
        self._protected: dict[int, str] = {}
        self._leaves: dict[tuple[Slot, int | None], Node] = {}
        self._ranges: dict[int, Tensor] = {}

    def varies(self, tensor: Tensor) -> bool:
        return storage_of(tensor) in self._varying

    def is_uniform(self, tensor: Tensor) -> bool:
        """Whether this tensor of the tape repeats its values along an axis, which may be the batch's."""
        repeats = any(size > 1 and not stride for size, stride in layout_of(tensor).axes)
        return storage_of(tensor) in self._uniform or (repeats and id(tensor) in self._origins)

    def has_made(self, tensor: Tensor) -> bool:
        return storage_of(tensor) in self._owners

    def one_sequence(self, shape: Sequence[int], axis: Axis | None) -> Shape:
        return tuple([n // self.batch if axis and dim == axis.dim else n for dim, n in enumerate(shape)])

    def axis_of(self, tensors: Sequence[Tensor], rank: int | None = None) -> Axis | None:
        """The batch axis of the first of these that has one, once they are broadcast to `rank`."""
        for tensor in tensors:
            content = self._varying.get(storage_of(tensor))
            if content and content.batch_stride:
                dim, inner = self._split(layout_of(tensor), content.batch_stride)[0]
                return Axis(dim + (0 if rank is None else rank - tensor.dim()), inner)
        return None

    def _split(self, layout: View, inner: int) -> tuple[Axis, View]:
        """Finds the batch in a view of memory laid out as (anything, batch, inner), and takes it out."""
        period, axis, axes = inner * self.batch, None, []
        outer_start, reach = divmod(layout.offset, period)
        offset = outer_start * inner + reach
        for dim, (size, stride) in enumerate(layout.axes):
            if size > 1 and 0 < stride <= inner < size * stride - stride + 1:
                if axis or inner % stride or size % (period // stride):
                    raise mixes_rows()
                axis, reach = Axis(dim, inner // stride), reach + inner - stride
                axes.append((size // self.batch, stride))
            else:
                outer_steps, step = divmod(stride, period)
                reach += (size - 1) * step
                axes.append((size, outer_steps * inner + step))
        if axis is None or reach >= inner:
            raise mixes_rows()
        return axis, View.of(axes, offset)

    def read(self, tensor: Tensor, axis: Axis | None, shape: Sequence[int] | None = None) -> Node:
        """One sequence's part of the tensor, broadcast to `shape`, if the batch lies at `axis` of that."""
        shape = tuple(tensor.shape if shape is None else shape)
        content = self._varying.get(storage_of(tensor))
        if content is None:
            return self._read_from_tape(tensor, axis, shape)
        layout = layout_of(tensor).expand(shape)
        if content.batch_stride:
            found, layout = self._split(layout, content.batch_stride)
            node = graph.view(content.node, layout) if found == axis else None
        else:
            node = self._shared(content.node, layout, axis)
        if node is None:
            raise mixes_rows()
        return graph.apply("detach", node) if self.trusts_autograd and not tensor.requires_grad else node

    def _shared(self, node: Node, layout: View, axis: Axis | None) -> Node | None:
        """One sequence's part of a view of the node, if that is the same for all."""
        if axis is None:
            return graph.view(node, layout)
        (size, stride), dim = layout.axes[axis.dim], axis.dim
        outer = (size // (self.batch * axis.inner), stride * self.batch * axis.inner)
        before, after = [*layout.axes[:dim], outer], [(axis.inner, stride), *layout.axes[dim + 1 :]]
        whole = graph.view(node, View.of([(self.batch, stride * axis.inner), *before, *after], layout.offset))
        if whole.op != "constant" and (whole.op != "view" or whole.attr.strides[0]):
            return None
        return graph.view(whole, View.dense(self.one_sequence(layout.shape, axis)))

    def _read_from_tape(self, tensor: Tensor, axis: Axis | None, shape: Shape) -> Node:
        self.tape.slot_of(tensor)
        root, detached = self._origins.get(id(tensor), _Origin(tensor))
        layout = layout_of(tensor).expand(shape)
        uniform = self._uniform.get(storage_of(tensor))
        node = uniform and self._shared(uniform, layout, axis)
        if node is None and root.is_contiguous():
            layout = layout.shifted(-int(root.storage_offset()))
            if root.numel() <= _MAX_WASTE * layout.compact()[0].size:
                node = self._operand(root, layout, axis)
        if node is None:
            for dim, (size, stride) in enumerate(layout_of(tensor).axes if root.is_contiguous() else ()):
                tensor = (
                    self.tape.call(aten.narrow.default, tensor, dim, 0, 1) if size > 1 > stride else tensor
                )
            dense = self.tape.call(aten.clone.default, tensor, memory_format=torch.contiguous_format)
            node = self._operand(dense, View.dense(dense.shape).expand(shape), axis)
        assert node is not None
        return graph.apply("detach", node) if detached else node

    def _operand(self, root: Tensor, layout: View, axis: Axis | None) -> Node | None:
        """One sequence's part of a view of a dense tensor of the tape, if that can be told."""
        if axis is None or not layout.strides[axis.dim]:
            return self._shared(self._leaf(root, None), layout, axis)
        inner = layout.strides[axis.dim] * axis.inner
        try:
            found, layout = self._split(layout, inner)
            self._split(View.dense(root.shape), inner)
        except Untraceable:
            return None
        return graph.view(self._leaf(root, inner), layout) if found == axis else None

    def _leaf(self, root: Tensor, batch_stride: int | None) -> Node:
        if (key := (self.tape.slot_of(root), batch_stride)) in self._leaves:
            return self._leaves[key]
        call, given = self.tape.call, root
        self.protect(root, "a value that it has already used")
        if root.dtype != torch.float32 and root.dtype not in NARROW_DTYPES:
            given = call(aten.to.dtype, root, torch.float32)
        if batch_stride is None:
            flat = given if given.dim() == 1 else call(aten.reshape.default, given, [-1])
            node = graph.leaf("parameter", self.operand(flat), root.shape)
        else:
            shape, width = (
                self._split(View.dense(root.shape), batch_stride)[1].shape,
                root.numel() // self.batch,
            )
            if width > batch_stride:
                given = call(aten.reshape.default, given, [width // batch_stride, -1, batch_stride])
                given = call(aten.transpose.int, given, 0, 1)
            node = self.extra_input(call(aten.reshape.default, given, [-1, width]), shape)
        self._leaves[key] = self.exact(node, root.dtype)
        return node

    def operand(self, tensor: Tensor) -> int:
        """The number under which the kernel will be given a tensor of the tape."""
        self.tape.slot_of(tensor)
        self.protect(tensor, "a value that it has already used")
        self.operands.append(tensor)
        return len(self.operands) - 1

    def extra_input(self, what: Port | Tensor, shape: Shape) -> Node:
        self.extra_inputs.append(what)
        return graph.leaf("input", self.input_count + len(self.extra_inputs) - 1, shape)

    def positions(self, shape: Shape, dims: Sequence[int]) -> Node:
        """Each element's number among those that differ from it only along `dims`."""
        sizes = [size if dim in dims else 1 for dim, size in enumerate(shape)]
        if (count := math.prod(sizes)) not in self._ranges:
            options = {"dtype": torch.float32, "device": torch.device("cpu")}
            self._ranges[count] = self.tape.call(aten.arange.default, count, **options)
        return graph.view(self._leaf(self._ranges[count], None), View.dense(sizes).expand(shape))

    def require(self, holds: Node, blocker: Blocker) -> None:
        """Where the kernel finds that this does not hold, the plain loop runs in its place."""
        fails = graph.apply("detach", 1 - holds)
        self.failures.append((graph.reduce("max", fails, fails.shape, range(len(fails.shape))), blocker))

    def exact(self, node: Node, dtype: torch.dtype) -> Node:
        """Kernels carry integers as floats, which must neither round them nor miss an overflow."""
        if not dtype.is_floating_point and dtype != torch.bool:
            info = torch.iinfo(dtype)
            low, high = max(info.min, 1 - EXACT_INTEGERS), min(info.max, EXACT_INTEGERS - 1)
            reason = f"an integer in it leaves the range from {low:,} to {high:,}"
            self.require((node >= low) * (node <= high), Blocker(reason, "Keep integers within that range."))
        return node

    def assign(self, tensor: Tensor, node: Node, axis: Axis | None) -> Tensor:
        """Makes the node the content of a tensor that fills a storage of its own."""
        storage = storage_of(tensor)
        self._owners.setdefault(storage, tensor)
        self._varying[storage] = self._content(tensor, node, axis)
        return tensor

    def _content(self, tensor: Tensor, node: Node, axis: Axis | None) -> _Content:
        strides = tensor.stride()
        in_memory = View.dense(self.one_sequence(tensor.shape, axis)).permute(
            sorted(range(tensor.dim()), key=lambda dim: -strides[dim])
        )
        return _Content(graph.view(node, in_memory), axis and strides[axis.dim] * axis.inner)

    def note_made(self, tensor: Tensor, uniform: Node | None = None) -> None:
        """For a new tensor of the tape. With a `uniform` content, it needs no operand of its own."""
        self._owners.setdefault(storage_of(tensor), tensor)
        self._origins.pop(id(tensor), None)
        self._uniform.pop(storage_of(tensor), None)
        if uniform and (uniform.op == "constant" or (uniform.op == "view" and 0 in uniform.attr.strides)):
            self._uniform[storage_of(tensor)] = self._content(tensor, uniform, None).node

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        """For a backward pass, whose writes and checks must leave the forward one as it is."""
        contents, failures = dict(self._varying), len(self.failures)
        yield
        self._varying |= contents
        del self.failures[failures:]

    def adopt(self, tensor: Tensor) -> Tensor:
        """Makes an alias the one that stands for its storage."""
        self._owners[storage_of(tensor)] = tensor
        return tensor

    def note_view(self, view: Tensor, base: Tensor, detaches: bool) -> None:
        root, detached = self._origins.get(id(base), _Origin(base))
        self._origins[id(view)] = _Origin(root, detached or detaches)

    def note_write_on_tape(self, tensor: Tensor) -> None:
        """Its views may now differ from their root in gradient, or in shape."""
        storage, self.tape.mutates = storage_of(tensor), True
        self._uniform.pop(storage, None)
        self._origins = {i: o for i, o in self._origins.items() if storage_of(o.root) != storage}

    def protect(self, tensor: Tensor, description: str) -> None:
        self._protected.setdefault(storage_of(tensor), description)

    def check_writable(self, tensor: Tensor, value_varies: bool) -> None:
        storage = storage_of(tensor)
        if storage not in self._owners:
            raise refusal("it overwrites a parameter or buffer", "Carry the value in the state.")
        used = self._protected.get(storage)
        if used and (not value_varies or used == "its input"):
            raise refusal(f"it overwrites {used}", "Clone it first.")

    def owner_requires_grad(self, tensor: Tensor) -> bool:
        return self._owners[storage_of(tensor)].requires_grad

    def write(self, tensor: Tensor, node: Node, axis: Axis | None) -> None:
        """In place, to a tensor that may be a view of a larger one."""
        storage, layout = storage_of(tensor), layout_of(tensor)
        owner, content = self._owners[storage], self._varying.get(storage)
        batch_stride = axis and layout.strides[axis.dim] * axis.inner
        if content is None or content.batch_stride != batch_stride:
            if content and content.batch_stride:
                raise mixes_rows()
            whole = self._split(layout_of(owner), batch_stride)[0] if batch_stride else None
            content = self._content(owner, self.read(owner, whole), whole)
        old, place = (
            content.node,
            (self._split(layout, batch_stride)[1] if batch_stride else layout).squeezed(),
        )
        if not place.is_injective:
            raise refusal("it writes to a tensor whose elements overlap", "Clone it first.")
        self._varying[storage] = _Content(_overwritten(old, node, place), batch_stride)
        self._protected.pop(storage, None)


def _overwritten(old: Node, new: Node, place: View) -> Node:
    whole = View.dense(old.shape)
    for axis, (size, stride) in enumerate(whole.axes):
        start, count = place.offset // stride, place.size * size // old.size
        box = whole.narrow(axis, start, count)
        if 0 < count <= size - start and box.size == place.size and (inside := locate(box, place)):
            rest = whole.narrow(axis, 0, start), whole.narrow(axis, start + count, size - start - count)
            kept = [(graph.view(old, part), part) for part in rest if part.size]
            return graph.assemble(
                [*kept[: start > 0], (graph.view(new, inside), box), *kept[start > 0 :]], old.shape
            )
    written = graph.assemble([(new, place)], old.shape)
    if place.size == old.size:
        return written
    return graph.where(graph.assemble([(graph.constant(1, place.shape), place)], old.shape), written, old)
