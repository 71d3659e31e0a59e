"""Divides a sequence's work among programs that never wait for each other: by heads, or by channels.

An axis that the recurrence does not sum over can be divided. A sum that only leaves the loop, such as
the gradient of an input that all channels share, is written in parts and completed after the loop.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from cellwright.backends.triton.alignment import passed_on
from cellwright.backends.triton.tasks import (
    Block,
    Indexed,
    Tiling,
    copying,
    new_buffer,
    places,
    power_of_two,
    reduced,
)
from cellwright.compiler.plan import Buffer, Place, Plan, Sweep
from cellwright.compiler.views import View

_MIN_RUN = 16  # floats that lie side by side in a tile: two sectors of a cache line

Label = tuple[int, int]  # axes that are the same across sweeps are named by one of them: (sweep, axis)


class Division(NamedTuple):
    loop: list[Tiling]
    after: list[Sweep]
    programs: int  # for each sequence


def divide(plan: Plan, sweeps: Sequence[Sweep], wanted: int, limit: int) -> Division | None:
    """Into tiles of `wanted` floats where that is free. None unless all come within `limit`."""
    if (labels := _labels(sweeps)) is None:
        return None
    whole = {
        label: power_of_two(size)
        for sweep, own in zip(sweeps, labels, strict=True)
        for label, size in zip(own, sweep.shape, strict=True)
    }
    summed = {
        own[axis] for s, own in zip(sweeps, labels, strict=True) for st in s.stores for axis in reduced(st)
    }
    divisible = {
        label
        for label in whole
        if all(own.count(label) < 2 for own in labels) and _put_off(sweeps, labels, {label}) is not None
    }
    tiles = dict(whole)
    for own in sorted(labels, key=lambda own: -math.prod(map(whole.__getitem__, own))):
        for label in sorted(own, key=summed.__contains__):
            least, goal = _MIN_RUN if label == own[-1] else 1, limit // 2 if label in summed else wanted
            while (
                label in divisible and tiles[label] > least and math.prod(map(tiles.__getitem__, own)) > goal
            ):
                tiles[label] //= 2
        if math.prod(map(tiles.__getitem__, own)) > limit:
            return None
    divided = {label for label in tiles if tiles[label] < whole[label]}
    blocks, programs = _blocks(sweeps, labels, {label: tiles[label] for label in sorted(divided)})
    late = _put_off(sweeps, labels, divided) or []
    loop = [
        Tiling(
            sweep,
            tuple([tiles[label] for label in own]),
            {axis: blocks[label] for axis, label in enumerate(own) if label in divided},
        )
        for position, (sweep, own) in enumerate(zip(sweeps, labels, strict=True))
        if position not in late
    ]
    after = [sweep for tiling in loop for sweep in _complete_sums(plan, tiling)] + [sweeps[i] for i in late]
    for place in (place for sweep in after for place in places(sweep)):
        place.buffer.space = "chunk" if place.buffer.space == "step" else place.buffer.space
    return Division(loop, after, programs)


def _labels(sweeps: Sequence[Sweep]) -> list[list[Label]] | None:
    """For each sweep's axes. None if some value is not read just as it was written."""
    if any(isinstance(s, Indexed) or any(store.combine == "add" for store in s.stores) for s in sweeps):
        return None
    parent: dict[Label, Label] = {}

    def root(label: Label) -> Label:
        while label in parent:
            label = parent[label]
        return label

    def signature(position: int, place: Place) -> tuple[tuple, list[Label]]:
        axes = sorted((stride, size, axis) for axis, (size, stride) in enumerate(place.view.axes) if stride)
        return (place.buffer, place.start, *(each[:2] for each in axes)), [(position, a[2]) for a in axes]

    written = dict(signature(i, store.place) for i, sweep in enumerate(sweeps) for store in sweep.stores)
    passed = passed_on(sweeps)
    for position, sweep in enumerate(sweeps):
        for key, own in (signature(position, place) for place in sweep.reads() if place.buffer in passed):
            if key not in written:
                return None
            for pair in zip(own, written[key], strict=True):
                first, second = map(root, pair)
                if first != second:
                    parent[first] = second
    return [[root((i, axis)) for axis in range(len(sweep.shape))] for i, sweep in enumerate(sweeps)]


def _put_off(sweeps: Sequence[Sweep], labels: list[list[Label]], divided: set[Label]) -> list[int] | None:
    """The sweeps that must wait for sums over these axes. None if the recurrence itself would."""
    incomplete: set[Buffer] = set()
    late = []
    for position, (sweep, own) in enumerate(zip(sweeps, labels, strict=True)):
        waits = any(place.buffer in incomplete for place in sweep.reads())
        if waits and any(place.buffer.space == "state" for place in places(sweep)):
            return None
        late += [position] * waits
        for store in sweep.stores:
            if waits or any(own[axis] in divided for axis in reduced(store)):
                incomplete.add(store.place.buffer)
    return late


def _blocks(
    sweeps: Sequence[Sweep], labels: list[list[Label]], tiles: dict[Label, int]
) -> tuple[dict[Label, Block], int]:
    """Axes that meet in no sweep share a dimension of the grid."""
    dimensions: defaultdict[int, list[Label]] = defaultdict(list)
    for label in tiles:
        met = {other for own in labels if label in own for other in own}
        free = (number for number, group in dimensions.items() if met.isdisjoint(group))
        dimensions[next(free, len(dimensions))].append(label)
    blocks, programs = dict[Label, Block](), 1
    for group in dimensions.values():
        count = max(-(-sweeps[position].shape[axis] // tiles[position, axis]) for position, axis in group)
        blocks |= dict.fromkeys(group, Block(programs, count))
        programs *= count
    return blocks, programs


def _complete_sums(plan: Plan, tiling: Tiling) -> list[Sweep]:
    """Redirects each reduction over divided axes to a buffer with a part for each block."""
    completions = []
    for number, store in enumerate(tiling.sweep.stores):
        if counts := [tiling.blocks[axis].total for axis in reduced(store) if axis in tiling.blocks]:
            whole = store.place.buffer
            shape = math.prod(counts), whole.width
            parts = new_buffer(plan, "chunk", math.prod(shape))
            tiling.sweep.stores[number] = store._replace(place=Place(parts, store.place.view))
            source, target = View.dense(shape).squeezed(), View(shape, (0, 1)).squeezed()
            completions.append(copying(Place(parts, source), Place(whole, target), store.combine))
    return completions
