"""A scan that has no stock operator: its trace, and its place in the program that torch.export records."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import onnx_ir as ir

from cellwright.compiler.step import Step
from cellwright.errors import ExportError
from cellwright.export.axes import Extent
from cellwright.export.operators import operator_for
from cellwright.export.primitives import INT64
from cellwright.export.scans import write_scan
from cellwright.export.splicing import Splices, Writer
from cellwright.scanning import backend
from cellwright.scanning.binding import result_shapes
from cellwright.scanning.choice import choose
from cellwright.scanning.job import Job, Results
from cellwright.scanning.kernel_calls import from_kernels, kernel_arguments, step_of
from cellwright.scanning.plain_loop import Run
from cellwright.scanning.traces import Found, Reach


def splice_scan(splices: Splices, job: Job) -> Results:
    """The Scan takes and gives the tensors that a kernel would."""
    found, reach = _traced(job)
    trace, step = found.trace, step_of(job, found.trace)
    tensors = kernel_arguments(job, found, reach)
    failures = [failure.reason for failure in trace.failures]
    rows = splices.add(
        functools.partial(_write_checked_scan, step, job.reverse, failures),
        tensors if job.lengths is None else [*tensors, job.lengths],
        result_shapes(step, tensors[0].shape[:2], tensors[0].shape[1]),
    )
    results = from_kernels(job, found, reach, rows)
    assert isinstance(results, Results)  # stand-ins report no failure
    return results


def as_loop(job: Job, run: Run) -> Results:
    """The watcher that changes nothing."""
    return run(job)


def extent_of(job: Job) -> Extent:
    steps, batch = job.size()
    if batch is not None and operator_for(job):
        return Extent(steps, batch)
    trace = _traced(job)[0].trace
    sizes = trace.step.input_shapes, trace.step.state_widths, trace.step.output_widths
    # A step that mixes its sequences takes them as one, so their number is built in.
    return Extent(steps, 1 if trace.mixing else batch or trace.batch, (sizes, trace.step.operand_shapes))


def _traced(job: Job) -> tuple[Found, Reach]:
    with backend("cpu"):
        choice, reach = choose(job)
    if choice.found is None:
        name = getattr(job.cell, "__name__", type(job.cell).__name__)
        raise ExportError(f"only a cell that compiles can be exported, and {name} does not: {choice.reason}")
    return choice.found, reach


def _write_checked_scan(
    step: Step, reverse: bool, failures: Sequence[str], write: Writer, values: list[ir.Value]
) -> list[ir.Value]:
    """If anything can fail, the last state is positive for the sequences in which it has."""
    results = write_scan(step, reverse, write, values)
    if not failures:
        return results
    failed = write("Cast", write("ReduceMax", results[-1], keepdims=0), to=INT64)
    zero = write.assertion(failed, f"in a scan, {'; or '.join(dict.fromkeys(failures))}")
    # Each result must depend on the assertion, or that would be pruned. A Reshape copies nothing.
    return [write("Reshape", each, write("Add", write("Shape", each), zero)) for each in results]
