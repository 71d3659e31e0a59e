"""Traces a step under torch.compile or torch.export, where tensors have no values and sizes may be symbols.

The step runs on real tensors in their place. A symbolic batch size stays so if traces at two sizes agree; any
other size is fixed at the example's.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import types
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cellwright import internals
from cellwright.compiler.generalisation import Family
from cellwright.compiler.tracing import Blocker, Form, Request
from cellwright.compiler.tracing.functions import BatchSize
from cellwright.scanning import traces
from cellwright.scanning.batches import for_both_batches
from cellwright.scanning.job import Job
from cellwright.scanning.traces import Found, Outcome, Reach


def find(job: Job, reach: Reach, request: Request) -> tuple[Outcome, Reach]:
    """As `traces.find`, for any job."""
    if traces.is_sealed(job.cell) or not any(map(internals.is_stand_in, (*job.states, *reach.tensors))):
        return traces.find(job, reach, request)
    return traces.apart(_trace, job, request, torch.is_grad_enabled())


def _trace(job: Job, request: Request, wants_grad: bool) -> tuple[Outcome, Reach]:
    with torch.set_grad_enabled(wants_grad):
        outcome, reach, family = _at_any_batch(job, request) or _trace_at(job, request, _Trial(None, None))
    # What is exported must not depend on what else the process has run.
    if isinstance(outcome, Found) and not torch.compiler.is_exporting():
        outcome = outcome._replace(trace=family.generalised(outcome.trace))
    return outcome, reach


def _at_any_batch(job: Job, request: Request) -> tuple[Outcome, Reach, Family] | None:
    if (batch := _symbolic_batch(request)) is None:
        return None
    (first, reach, family), (second, _, _) = (
        _trace_at(job, request, _Trial(batch, size)) for size in traces.TRIAL_BATCHES
    )
    if (
        isinstance(first, Found)
        and isinstance(second, Found)
        and (both := for_both_batches(first.trace, second.trace))
    ):
        return first._replace(trace=both, any_batch=True), reach, family
    return None


def _symbolic_batch(request: Request) -> Any:
    """Without inputs, a guess: the traces fail or differ if it is wrong."""
    sizes = request.states[0].shape if request.batch is None else [request.batch]
    return next((size for size in sizes if isinstance(size, torch.SymInt)), None)


def _trace_at(job: Job, request: Request, trial: _Trial) -> tuple[Outcome, Reach, Family]:
    inputs, states = (
        tuple([Form(trial.shape(shape), dtype) for shape, dtype in forms])
        for forms in (request.inputs, request.states)
    )
    batch = trial.size or (request.batch and int(request.batch))
    request = request._replace(inputs=inputs, states=states, batch=batch)
    job = job._replace(cell=trial.closure(job.cell))
    marks_batch = trial.size is not None
    outcome, reach, family = traces.trace_open(job, request, trial.tensor, trial.originals, marks_batch)
    tensors = reach.tensors
    if isinstance(outcome, Found):
        read = [tensors[outcome.sources[index]] for index in outcome.trace.values_read[0].sources]
        if any(map(internals.is_stand_in, read)):
            reason = "it reads a tensor's value in Python, which a traced program lacks"
            outcome = (Blocker(reason, "Use `torch.where`."),)
        else:
            trace = outcome.trace
            substituted = [
                i for i in trace.prelude.sources if internals.is_stand_in(tensors[outcome.sources[i]])
            ]
            prelude = dataclasses.replace(trace.prelude, made_dense=tuple(substituted))
            reads_batch = trace.reads_batch or trial.reads_batch
            outcome = outcome._replace(
                trace=dataclasses.replace(trace, prelude=prelude, reads_batch=reads_batch)
            )
    return outcome, reach._replace(key=None), family


@dataclasses.dataclass(slots=True)  # a change to a library's slot is not taken for the step's side effect
class _Marks:
    reads_batch: bool = False


class _Trial:
    """Real tensors and numbers in place of symbolic ones, with `size` for the symbol `batch`."""

    def __init__(self, batch: Any, size: int | None) -> None:
        self._batch, self.size = batch, size
        self.originals: dict[int, Tensor] = {}  # by the substitute's id
        self._made: dict[int, Tensor] = {}
        self._marks = _Marks()

    @property
    def reads_batch(self) -> bool:
        return self._marks.reads_batch

    def _follows_batch(self, number: Any) -> bool:
        from torch.fx.experimental.symbolic_shapes import statically_known_true  # slow to import

        if self.size is None or not isinstance(number, torch.SymInt):
            return False
        if internals.example_of(number) == internals.example_of(self._batch):
            return bool(number == self._batch)  # each argument of an exported program has symbols of its own
        return statically_known_true(number % self._batch == 0)

    def number(self, number: Any) -> int:
        """`int` guards the program on the value that it gives."""
        return int(number // self._batch) * (self.size or 1) if self._follows_batch(number) else int(number)

    def shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(map(self.number, shape))

    def tensor(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._made and internals.is_stand_in(tensor):
            with internals.without_dispatch_modes(), internals.without_function_modes():
                real = torch.ones(self.shape(tensor.shape), dtype=tensor.dtype, device=tensor.device)
                if real.dim() > 1 and real.is_floating_point():  # the step may invert it
                    real.diagonal(0, -2, -1).fill_(2)
                self._made[id(tensor)] = real.requires_grad_(real.is_floating_point())
            self.originals[id(real)] = tensor
        return self._made.get(id(tensor), tensor)

    def closure(self, value: Any, within: tuple[int, ...] = ()) -> Any:
        """A copy of a function that closes over symbols, such as `batch` after `batch, width = h.shape`."""
        if isinstance(value, torch.SymInt):
            number = self.number(value)
            return BatchSize(number, self._marks) if self._follows_batch(value) else number
        if id(value) in within:
            return value
        within = *within, id(value)
        if isinstance(value, functools.partial):
            parts = value.func, value.args, tuple(value.keywords.values())
            if (new := self.closure(parts, within)) is not parts:
                return functools.partial(new[0], *new[1], **dict(zip(value.keywords, new[2], strict=True)))
        elif type(value) in (tuple, list, torch.Size):
            items = [self.closure(item, within) for item in value]
            if any(new is not old for new, old in zip(items, value, strict=True)):
                return type(value)(items)
        elif isinstance(value, types.FunctionType) and value.__closure__:
            cells = tuple([self._variable(cell, within) for cell in value.__closure__])
            if any(new is not old for new, old in zip(cells, value.__closure__, strict=True)):
                copy = types.FunctionType(value.__code__, value.__globals__, None, value.__defaults__, cells)
                copy.__kwdefaults__, copy.__dict__ = value.__kwdefaults__, value.__dict__
                return copy
        return value

    def _variable(self, cell: types.CellType, within: tuple[int, ...]) -> types.CellType:
        with contextlib.suppress(ValueError):  # not yet assigned
            if (new := self.closure(cell.cell_contents, within)) is not cell.cell_contents:
                return types.CellType(new)
        return cell
