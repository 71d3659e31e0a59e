"""Tells which back end would run a call, why, and with what code."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from torch import nn

from cellwright.compiler.schedule import schedule
from cellwright.layers.forms import time_major
from cellwright.layers.stack import Stack
from cellwright.scanning.api import make_job
from cellwright.scanning.choice import Choice, choose
from cellwright.scanning.job import Job, pack, unpack
from cellwright.scanning.programs import derive, load_backend
from cellwright.scanning.running import precision_of, prepared


@dataclass(frozen=True)
class Explanation:
    """Printed, it shows the plans and the generated code."""

    backend: str
    reason: str
    plan: str = field(default="", repr=False)
    code: str = field(default="", repr=False)

    def __str__(self) -> str:
        return "\n\n".join(
            filter(None, [f"back end: {self.backend}, because {self.reason}", self.plan, self.code])
        )


def explain(
    layer_or_cell: Any, x: Any, state: Any = None, *, lengths: Any = None, resets: Any = None
) -> Explanation:
    """Explains `layer(x, state)` or `scan(cell, x, state)`. For a stack, the plan is that of its first cell."""
    if isinstance(layer_or_cell, Stack):
        jobs = _jobs_of_layer(layer_or_cell, x, state, lengths, resets)
    elif isinstance(layer_or_cell, nn.RNNBase):
        raise TypeError("this is one of torch.nn's layers; explain cw.convert(layer)")
    else:
        state = _zero_state(layer_or_cell, unpack(x, "x")[1][0]) if state is None else state
        jobs = [make_job(layer_or_cell, x, state, lengths, resets, False, False)]
    jobs = list(map(prepared, jobs))
    choices = list(map(choose, jobs))
    slowest = next((choice for choice in choices if choice.backend == "reference"), choices[0])
    return _explanation(slowest, jobs[0])


def _jobs_of_layer(layer: Stack, x: Any, state: Any, lengths: Any, resets: Any) -> list[Job]:
    batch = time_major(x, lengths, resets, layer.input_size, layer.batch_first)
    given, deeper = (
        layer._given_states(state, batch),
        batch.x.new_zeros(()).expand(*batch.x.shape[:2], layer.output_size),
    )
    count = layer.num_layers * layer.directions
    return [
        layer.job(index, batch.x if index < layer.directions else deeper, batch, given)
        for index in range(count)
    ]


def _zero_state(cell: Any, x: Any) -> Any:
    if hasattr(cell, "initial_state"):
        return cell.initial_state(x.shape[1])
    if hasattr(cell, "hidden_size"):
        zeros = x.new_zeros(x.shape[1], cell.hidden_size)
        return pack(tuple if isinstance(cell, nn.LSTMCell) else None, [zeros, zeros])
    # The width of a lone state is that of one of the cell's weights.
    for width in sorted({size for parameter in cell.parameters() for size in parameter.shape}, reverse=True):
        zeros = x.new_zeros(x.shape[1], width)
        try:
            if cell(x[0], zeros).shape == zeros.shape:
                return zeros
        except (RuntimeError, TypeError, ValueError, AttributeError):
            continue
    raise ValueError("state must be given: this cell has no initial_state(batch) or hidden_size")


def _explanation(choice: Choice, job: Job) -> Explanation:
    if choice.trace is None:
        return Explanation(choice.backend, choice.reason)
    step, backend = choice.trace.step, load_backend(choice.backend)
    given = len(job.inputs)
    wanted = (
        *[True] * given,
        *[False] * (len(step.input_widths) - given),
        *[True] * len(step.operand_shapes),
    )
    loops = dict(zip(("forward", "backward"), derive(step, wanted), strict=True))
    variant = backend.variant(precision_of(job), job.states[0].device)
    plan = "\n\n".join(f"{name} plan\n{schedule(loop)}" for name, loop in loops.items())
    code = "\n\n".join(f"{name} code\n{backend.listing(loop, variant)}" for name, loop in loops.items())
    return Explanation(choice.backend, choice.reason, plan, code)
