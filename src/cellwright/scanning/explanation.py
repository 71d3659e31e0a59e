"""Describes which back end would run some jobs, why, and with what code."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from cellwright.backends.failures import BuildError
from cellwright.compiler.schedule import schedule
from cellwright.compiler.tracing import Blocker
from cellwright.scanning.binding import derive, load_backend, program
from cellwright.scanning.choice import choose
from cellwright.scanning.job import Job
from cellwright.scanning.kernel_calls import precision_of, step_of
from cellwright.scanning.running import prepared


@dataclass(frozen=True)
class Explanation:
    """Printed, it shows the plans and the generated code.

    `blockers` are all the reasons that a step does not compile, each with its `file`, `line` and `remedy`.
    """

    backend: str
    reason: str
    blockers: tuple[Blocker, ...] = field(default=(), repr=False)
    plan: str = field(default="", repr=False)
    code: str = field(default="", repr=False)

    def __str__(self) -> str:
        heading = f"back end: {self.backend}, because {self.reason}"
        return "\n\n".join(filter(None, [heading, self.plan, self.code]))


def explain_jobs(jobs: Sequence[Job]) -> Explanation:
    """Explains the first job that does not compile; if all do, the first."""
    choices = [choose(prepared(job))[0] for job in jobs]
    choice = next((choice for choice in choices if choice.found is None), choices[0])
    if choice.found is None:
        return Explanation(choice.backend, choice.reason, choice.blockers)
    job, trace, backend = jobs[0], choice.found.trace, load_backend(choice.backend)
    step = step_of(job, trace)
    floats = {index for index, x in enumerate(job.inputs) if x.is_floating_point()}
    of_inputs = [index in floats or index in step.fixed_inputs for index in range(len(step.input_widths))]
    requires_grad = *of_inputs, *[True] * len(step.operand_shapes)
    try:
        variant = backend.variant(precision_of(trace), job.states[0].device)
        program(step, choice.backend, variant, requires_grad).build(job.size()[1] or trace.batch)
    except BuildError as error:
        return Explanation("reference", f"its kernels cannot be built: {error}")
    named = list(zip(("forward", "backward"), derive(step, requires_grad), strict=True))
    plan = "\n\n".join(f"{name} plan\n{schedule(loop)}" for name, loop in named)
    code = "\n\n".join(f"{name} code\n{backend.listing(loop, variant)}" for name, loop in named)
    return Explanation(choice.backend, choice.reason, (), plan, code)
