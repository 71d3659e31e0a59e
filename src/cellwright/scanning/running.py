"""The one way through the runtime: prepare a job, choose how it runs, and run it."""

from __future__ import annotations

import torch

from cellwright import internals
from cellwright.backends import is_capturing, upload
from cellwright.scanning.binding import load_backend
from cellwright.scanning.choice import Choice, choose, dynamo_support, is_plain_call, report
from cellwright.scanning.first_run import mismatch
from cellwright.scanning.job import Job, Results
from cellwright.scanning.kernel_calls import run_compiled, widened
from cellwright.scanning.plain_loop import run_loop, watched
from cellwright.scanning.traces import Reach, autocast_dtype


def run(job: Job, segment: int | None = None) -> Results:
    """With `segment`, only that many steps' activations are kept."""
    job = prepared(job)
    return run_chosen(job, *choose(job), segment)


def run_chosen(job: Job, choice: Choice, reach: Reach, segment: int | None = None) -> Results:
    found = choice.found
    if job.steps is not None and job.inputs and not _reads_packed(choice, segment):
        resets = None if job.resets is None else job.pad(job.resets)
        padded = job._replace(inputs=list(map(job.pad, job.inputs)), resets=resets, steps=None)
        results = run_chosen(padded, *choose(padded), segment)
        return results._replace(outputs=list(map(job.unpad, results.outputs)))
    if found is not None:
        blocker = mismatch(job, choice, reach) if choice.latest is None and _can_verify(job) else None
        outcome = blocker or run_compiled(job, choice, reach, segment)
        if isinstance(outcome, Results):
            return outcome
        choice = Choice("reference", "", (outcome,))
    if choice.blockers and torch.compiler.is_dynamo_compiling() and dynamo_support().may_break_graph():
        return dynamo_support().outside_the_graph(_choose_and_run, job, segment)
    results = watched(job, lambda job: run_loop(job, segment, found and found.trace))
    report(job, choice)  # after the loop, so that a mistake in the call is reported as that
    return results


def _choose_and_run(job: Job, segment: int | None) -> Results:
    return run_chosen(job, *choose(job), segment)


def _can_verify(job: Job) -> bool:
    is_traced = torch.compiler.is_compiling() or internals.dispatch_modes() or internals.is_jit_tracing()
    return not (is_traced or is_capturing(job.states[0].device))


def _reads_packed(choice: Choice, segment: int | None) -> bool:
    if choice.found is None or (segment and torch.is_grad_enabled()) or not is_plain_call():
        return False
    trace = choice.found.trace
    ports = *trace.outputs, *(noise.port for noise in trace.noise)
    return load_backend(choice.backend).READS_PACKED and all(port.axis == (0, 1) for port in ports)


def prepared(job: Job) -> Job:
    """The job with its resets in the order of running, and under autocast with float32 tensors."""
    if job.reverse and job.resets is not None:
        # Seen from the other side, an episode starts at the step before the next one's first.
        resets = (job.pad(job.resets) if job.is_packed else job.resets).roll(-1, 0)
        following = torch.arange(1, resets.shape[0] + 1, device=resets.device)[:, None]
        resets = resets & (
            following < (resets.shape[0] if job.lengths is None else upload(job.lengths, resets.device))
        )
        job = job._replace(resets=job.unpad(resets) if job.is_packed else resets)
    if internals.is_any_autocast_enabled() and autocast_dtype(job.states[0].device) is not None:
        job = job._replace(inputs=list(map(widened, job.inputs)), states=list(map(widened, job.states)))
    return job
