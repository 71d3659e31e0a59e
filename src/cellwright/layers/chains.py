"""Describes all the layers and directions of a stack as one chain of kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from cellwright.layers.forms import time_major
from cellwright.layers.stack import Stack
from cellwright.scanning.chains import Chained, Part, blank, linked, stand_in
from cellwright.scanning.job import Job, pack, unpack


def chain_of_stack(
    stack: Stack,
    x: Tensor,
    hx: Any,
    part_of: Callable[[int, Job], Part | None],
    weights: Sequence[Tensor] = (),
) -> Chained | None:
    """`weights` are the stand-ins that the parts have among their operands."""
    jobs = stack.example_jobs(x, hx, None, None)
    parts = [part for index, job in enumerate(jobs) if (part := part_of(index, job))]
    if len(parts) < len(jobs) or (stack.bidirectional and stack.merge != "concat"):
        return None
    container, states = (None, []) if hx is None else unpack(hx, "hx")
    x, states = stand_in(x), list(map(stand_in, states))
    batch = time_major(x, None, None, stack.input_size, stack.batch_first)
    given = stack._given_states(pack(container, states) if states else None, batch)
    skipped, (steps, size, _) = stack._outputs_only, batch.x.shape
    finals = [blank(len(jobs), size, width) for width in stack.state_widths]
    last, *spare = (blank(steps, size, stack.output_size) for _ in range(3))
    rows = [batch.x, *(spare[layer % 2] for layer in range(stack.num_layers - 1)), last]

    stages: list[list[Any]] = [[] for _ in range(stack.num_layers)]
    for index, (job, part) in enumerate(zip(jobs, parts, strict=True)):
        layer, direction = divmod(index, stack.directions)
        starts = list(job.states)
        starts[skipped : skipped + len(given)] = [state[index] for state in given]
        if any(not start.is_meta and start.any() for start in starts):  # it may be another at each call
            return None
        starts = [start if start.is_meta else start.new_zeros(start.shape) for start in starts]
        y = rows[layer + 1].chunk(stack.directions, -1)[direction]
        stages[layer].append((part, job.reverse, [rows[layer], *starts], [y, *(f[index] for f in finals)]))
    results = [batch.restore(last), *(f if batch.batched else f.squeeze(1) for f in finals[skipped:])]
    return Chained(linked(stages, [x, *states, *weights], results), None if skipped else stack._container)
