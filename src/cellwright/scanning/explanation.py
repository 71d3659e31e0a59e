"""Describes which back end would run some jobs, why, and with what code."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from cellwright.backends.failures import BuildError
from cellwright.compiler.schedule import schedule
from cellwright.scanning.choice import choose
from cellwright.scanning.job import Job
from cellwright.scanning.programs import derive, load_backend, program
from cellwright.scanning.running import precision_of, prepared


@dataclass(frozen=True)
class Explanation:
    """Printed, it shows the plans and the generated code."""

    backend: str
    reason: str
    plan: str = field(default="", repr=False)
    code: str = field(default="", repr=False)

    def __str__(self) -> str:
        heading = f"back end: {self.backend}, because {self.reason}"
        return "\n\n".join(filter(None, [heading, self.plan, self.code]))


def explain_jobs(jobs: Sequence[Job]) -> Explanation:
    """Explains the first job that does not compile; if all do, the first."""
    job = prepared(jobs[0])
    choices = [choose(prepared(each)) for each in jobs]
    choice = next((choice for choice in choices if choice.trace is None), choices[0])
    if choice.trace is None:
        return Explanation(choice.backend, choice.reason)
    step, backend = choice.trace.step, load_backend(choice.backend)
    of_inputs = [index < len(job.inputs) for index in range(len(step.input_widths))]
    wanted = (*of_inputs, *[True] * len(step.operand_shapes))
    loops = dict(zip(("forward", "backward"), derive(step, wanted), strict=True))
    try:
        variant = backend.variant(precision_of(job), job.states[0].device)
        program(step, choice.backend, variant, wanted)
    except BuildError as error:
        return Explanation("reference", f"its kernels cannot be built: {error}")
    plan = "\n\n".join(f"{name} plan\n{schedule(loop)}" for name, loop in loops.items())
    code = "\n\n".join(f"{name} code\n{backend.listing(loop, variant)}" for name, loop in loops.items())
    return Explanation(choice.backend, choice.reason, plan, code)
