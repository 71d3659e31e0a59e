"""Lets several threads share the large sweeps of one row, so that a batch of one uses every core.

Each takes a part of the outermost loop.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from cellwright.backends.cpu.arithmetic import instructions
from cellwright.compiler.graph import REDUCTIONS
from cellwright.compiler.plan import Buffer, Place, Plan, Store, Sweep, Task
from cellwright.compiler.views import View

_MIN_WORK = 100_000  # elements times instructions; less would not pay for the waiting
_MAX_PARTS, _MIN_PART = 16, 16


def is_worth_sharing(plan: Plan, task: Task) -> bool:
    if not isinstance(task, Sweep) or not task.shape or plan.recurrence.resizable or plan.sequences > 1:
        return False
    overlaps = any(store.combine == "add" and not store.place.view.is_injective for store in task.stores)
    return not overlaps and math.prod(task.shape) * body_instructions(task) >= _MIN_WORK


def body_instructions(sweep: Sweep) -> int:
    return instructions("load" if n in sweep.loads else n.op for n in sweep.nodes()) + len(sweep.stores)


def split_reductions(plan: Plan) -> None:
    """A large sweep that reduces over its first axis does so in parts, which a small sweep then combines.

    The parts do not depend on the number of threads, and so neither does the rounding.
    """
    for stage in *plan.replay, *plan.loop:
        stage.tasks = [new for task in stage.tasks for new in _split(plan, task)]


def _split(plan: Plan, task: Task) -> Iterator[Task]:
    yield task
    if not isinstance(task, Sweep) or not is_worth_sharing(plan, task):
        return
    across = [s for s in task.stores if s.combine in REDUCTIONS and not s.place.view.strides[0]]
    extent, *rest = task.shape
    parts = max(
        n for n in range(1, _MAX_PARTS + 1) if n == 1 or (extent % n == 0 and extent >= n * _MIN_PART)
    )
    if not across or parts == 1:
        return

    def in_parts(place: Place) -> Place:
        (_, stride), *others = place.view.axes
        return Place(
            place.buffer,
            View.of([(parts, extent // parts * stride), (extent // parts, stride), *others], place.start),
        )

    task.shape = parts, extent // parts, *rest
    task.loads = {node: in_parts(place) for node, place in task.loads.items()}
    for index, (node, place, combine) in enumerate(stores := task.stores):
        if stores[index] not in across:
            stores[index] = Store(node, in_parts(place), combine)
            continue
        size = place.buffer.width  # a reduction fills its buffer
        plan.temporaries.append(partials := Buffer("step", len(plan.temporaries), parts * size))
        stores[index] = Store(node, Place(partials, View(task.shape, (size, *place.view.strides))), combine)
        total = Store(node, Place(place.buffer, View((parts, size), (0, 1))), combine)
        yield Sweep((parts, size), [total], {node: Place(partials, View.dense((parts, size)))})
