"""Resets to a cell's `initial_state`, as a selection around the step that back ends need not know of."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cellwright.scanning.job import Job, unpack


def with_restarts(job: Job) -> Job:
    """The job with its resets going to the cell's `initial_state`, if it has one."""
    initial_state = getattr(job.cell, "initial_state", None)
    if job.resets is None or initial_state is None or getattr(initial_state, "gives_zeros", False):
        return job
    if not callable(initial_state):
        raise TypeError("resets go to the cell's initial_state, which must be a method that takes the batch")
    starts = unpack(initial_state(job.states[0].shape[0]), "initial_state's result")[1]
    got, expected = ([tuple(tensor.shape) for tensor in group] for group in (starts, job.states))
    if got != expected:
        raise ValueError(f"resets go to initial_state, which must return the shapes {expected}; got {got}")
    return job._replace(restarts=[start.to(state) for start, state in zip(starts, job.states, strict=True)])


def restarts_as_inputs(job: Job) -> Job:
    """An equal job without resets: they and the restarts are further inputs of its step."""
    if job.resets is None or job.restarts is None:
        return job
    starts = [start.expand(job.resets.shape[0], -1, -1) for start in job.restarts]
    inputs, options = [*job.inputs, job.resets[..., None], *starts], (job.call, job.options)
    return job._replace(call=_restarting, options=options, inputs=inputs, resets=None, restarts=None)


def _restarting(
    cell: Any, inputs: Sequence[Tensor], states: Sequence[Tensor], call: Any, options: tuple
) -> list[Tensor]:
    count = len(inputs) - len(states) - 1
    reset, *starts = inputs[count:]
    states = [torch.where(reset, start, state) for start, state in zip(starts, states, strict=True)]
    return call(cell, inputs[:count], states, *options)
