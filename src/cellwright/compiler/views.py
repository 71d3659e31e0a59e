"""Strided views: how the elements of one array are found among those of another."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

Shape = tuple[int, ...]


def squeezed(shape: Iterable[int]) -> Shape:
    return tuple([size for size in shape if size != 1])


class View(NamedTuple):
    """Element `i` lies at `offset + sum(i * strides)`, as in `torch.as_strided`. Strides may be negative."""

    shape: Shape
    strides: Shape
    offset: int = 0

    @staticmethod
    def dense(shape: Sequence[int], offset: int = 0) -> View:
        """Row-major, without gaps."""
        strides, step = [], 1
        for size in reversed(shape):
            strides.append(step)
            step *= size
        return View(tuple(shape), tuple(reversed(strides)), offset)

    @staticmethod
    def of(axes: Iterable[tuple[int, int]], offset: int = 0) -> View:
        """From each axis's size and stride."""
        pairs = list(axes)
        return View(tuple([size for size, _ in pairs]), tuple([stride for _, stride in pairs]), offset)

    @property
    def axes(self) -> list[tuple[int, int]]:
        return list(zip(self.shape, self.strides, strict=True))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bounds(self) -> tuple[int, int]:
        """The first position that it reaches, and the one after the last."""
        reaches = [(size - 1) * stride for size, stride in self.axes]
        return (
            self.offset + sum(reach for reach in reaches if reach < 0),
            self.offset + sum(reach for reach in reaches if reach > 0) + 1,
        )

    @property
    def is_dense(self) -> bool:
        return self.merged().strides in ((), (1,))

    @property
    def is_injective(self) -> bool:
        """Whether no position is reached twice. Axes that interleave count as overlapping."""
        reach = 0
        for stride, size in sorted((abs(stride), size) for size, stride in self.axes if size > 1):
            if stride <= reach:
                return False
            reach += (size - 1) * stride
        return True

    def squeezed(self) -> View:
        return self if 1 not in self.shape else View.of((a for a in self.axes if a[0] != 1), self.offset)

    def merged(self) -> View:
        """The same positions in the same order, with as few axes as can be."""
        axes: list[tuple[int, int]] = []
        for size, stride in self.squeezed().axes:
            if axes and axes[-1][1] == size * stride:
                size *= axes.pop()[0]
            axes.append((size, stride))
        return View.of(axes, self.offset)

    def shifted(self, offset: int) -> View:
        return self._replace(offset=self.offset + offset)

    def narrow(self, axis: int, start: int, size: int) -> View:
        shape = (*self.shape[:axis], size, *self.shape[axis + 1 :])
        return View(shape, self.strides, self.offset + start * self.strides[axis])

    def permute(self, order: Iterable[int]) -> View:
        return View.of(map(self.axes.__getitem__, order), self.offset)

    def flip(self, axis: int) -> View:
        strides = (*self.strides[:axis], -self.strides[axis], *self.strides[axis + 1 :])
        return View(self.shape, strides, self.offset + (self.shape[axis] - 1) * self.strides[axis])

    def expand(self, shape: Sequence[int]) -> View:
        """Broadcast, by PyTorch's rule."""
        strides = [0] * (len(shape) - len(self.shape)) + [s if n != 1 else 0 for n, s in self.axes]
        return View(tuple(shape), tuple(strides), self.offset)

    def compact(self) -> tuple[View, View]:
        """The distinct elements in the order of memory, and the view of those that equals this one."""
        order = sorted((i for i, s in enumerate(self.strides) if s), key=lambda i: -abs(self.strides[i]))
        distinct = self.permute(order)
        strides = dict(zip(order, View.dense(distinct.shape).strides, strict=True))
        return distinct, View(self.shape, tuple([strides.get(i, 0) for i in range(len(self.shape))]))


def compose(outer: View, inner: View) -> View | None:
    """`outer`, taken of the dense copy of `inner`, as one view of what `inner` is taken of."""
    inner = inner.merged()
    return _translate(outer, View.dense(inner.shape), inner)


def locate(view: View, part: View) -> View | None:
    """`view` as a view of the dense copy of `part`, if it lies within. `part` must be injective."""
    part = part.merged()
    if any(stride < 0 for stride in part.strides):
        return View.dense(view.shape) if view.merged() == part else None
    return _translate(view, part, View.dense(part.shape))


def _translate(view: View, source: View, target: View) -> View | None:
    """Finds each element of `view` in `source`, and gives the position that it has in `target`."""
    order = sorted(range(len(source.shape)), key=lambda axis: -source.strides[axis])

    def indices(distance: int) -> list[int] | None:
        found, sign, rest = [0] * len(order), -1 if distance < 0 else 1, abs(distance)
        for axis in order:
            count, rest = divmod(rest, source.strides[axis])
            found[axis] = sign * count
        return None if rest else found

    def position(index: list[int]) -> int:
        return sum(count * stride for count, stride in zip(index, target.strides, strict=True))

    if (first := indices(view.offset - source.offset)) is None:
        return None
    low, high, strides = first[:], first[:], []
    for size, stride in view.axes:
        if (step := indices(stride if size > 1 else 0)) is None:
            return None
        for axis, count in enumerate(step):
            (low if count < 0 else high)[axis] += (size - 1) * count
        strides.append(position(step))
    if any(a < 0 or b >= size for a, b, size in zip(low, high, source.shape, strict=True)):
        return None
    return View(view.shape, tuple(strides), target.offset + position(first))


def are_disjoint(first: View, second: View) -> bool:
    """True only if they share no position: they lie apart, or side by side in rows of one length."""
    (low, high), (other_low, other_high) = first.bounds, second.bounds
    if high <= other_low or other_high <= low:
        return True
    for period in {abs(stride) for stride in (*first.strides, *second.strides) if abs(stride) > 1}:
        (low, high), (other_low, other_high) = (
            View.of((axis for axis in view.axes if axis[1] % period), view.offset % period).bounds
            for view in (first, second)
        )
        within_a_row = min(low, other_low) >= 0 and max(high, other_high) <= period
        if within_a_row and (high <= other_low or other_high <= low):
            return True
    return False
