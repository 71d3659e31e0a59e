"""Measures one case: builds the contenders, checks that they agree, and times them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from cellwright.bench import contenders, first_call, machine, transforms
from cellwright.bench.loop_problem import LoopProblem
from cellwright.bench.problem import Contender, Problem, Unavailable
from cellwright.bench.suites import FASTEST_PEER, GENERATED, MAPPED, OURS, STEPWISE, Case
from cellwright.bench.timing import Timing, interleave

TOLERANCES = {"float32": 1e-3, "tf32": 1e-2, "bfloat16": 5e-2, "int8": 1e-1}


@dataclass
class Result:
    case: Case
    seconds: dict[str, Timing] = field(default_factory=dict)
    fastest_peer: str | None = None
    speedups: dict[str, float] = field(default_factory=dict)  # a rival's time over ours
    differences: dict[str, float] = field(default_factory=dict)  # of a rival's results from ours, relative
    precision_used: str | None = None
    gflops: float | None = None
    share_of_peak: float | None = None
    peak_bytes: dict[str, int] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)


def measure(case: Case, seconds: float) -> Result:
    result = Result(case)
    if case.work == "first call":
        result.seconds = {name: Timing.of([time]) for name, time in first_call.seconds(case).items()}
        return result
    problem = contenders.problem_of(case)
    agreeing = _agreeing_contenders(problem, result)
    if not agreeing:
        return result
    peers = [name for name, contender in agreeing.items() if contender.is_peer and name != OURS]
    times = interleave({name: contender.call for name, contender in agreeing.items()}, peers, seconds)
    steps_per_call = case.shape.steps if case.work in STEPWISE else 1
    result.seconds = {name: timing.per(steps_per_call) for name, timing in times.items()}
    ours = result.seconds[OURS].median
    result.speedups = {name: result.seconds[name].median / ours for name in times if name != OURS}
    if peers:
        result.fastest_peer = min(peers, key=result.speedups.__getitem__)
        result.speedups[FASTEST_PEER] = result.speedups[result.fastest_peer]
    result.precision_used = agreeing[OURS].precision
    if isinstance(problem, Problem):
        result.gflops = _flops(problem) / steps_per_call / ours / 1e9
    return result


def difference(found: Sequence[Any], expected: Sequence[Any]) -> float:
    """The largest error of any array, relative to that array's norm; infinite for NaN or another shape."""
    worst = 0.0 if len(found) == len(expected) else math.inf
    for pair in zip(found, expected, strict=False):
        a, b = (torch.as_tensor(array).detach().float().cpu() for array in pair)
        error = float((a - b).norm() / b.norm().clamp(min=1e-30)) if a.shape == b.shape else math.inf
        worst = max(worst, math.inf if math.isnan(error) else error)
    return worst


def _agreeing_contenders(problem: Problem | LoopProblem, result: Result) -> dict[str, Contender]:
    """Ours, and the rivals that give the same result. What became of the others is noted in `result`."""
    agreeing: dict[str, Contender] = {}
    for name in contenders.entrants(problem.case):
        try:
            contender = contenders.build(name, problem)
            arrays = contender.read(contender.call())
        except (Unavailable, RuntimeError) as error:
            reason = str(error).partition("\n")[0].partition(". ")[0]
            if name == OURS:
                result.failures.append(f"{OURS} failed: {reason}")
                break
            result.left_out[name] = reason
            continue
        if name == OURS:
            expected = arrays
        elif contender.same_work:
            distance = difference(arrays, expected)
            tolerance = max(TOLERANCES[contender.precision], TOLERANCES[agreeing[OURS].precision])
            if problem.case.device == "cuda" and distance > TOLERANCES["tf32"]:
                distance = _difference_without_tf32(name, problem)
            elif problem.case.device == "cuda":
                tolerance = TOLERANCES["tf32"]
            if distance > tolerance:
                result.failures.append(f"{name} differs from {OURS} by {distance:.1e}, and is not counted")
                continue
            result.differences[name] = distance
        agreeing[name] = contender
    return agreeing


def _difference_without_tf32(name: str, problem: Problem | LoopProblem) -> float:
    """Rounding to TF32 can flip a spike or an arg-max, and with it all that follows."""
    with machine.without_tf32():
        rival, ours = (contenders.build(each, problem) for each in (name, OURS))
        return difference(rival.read(rival.call()), ours.read(ours.call()))


def _flops(problem: Problem) -> int:
    if problem.case.work in MAPPED:
        return transforms.flops(problem)
    if problem.case.work not in ("language model", *GENERATED):
        return problem.flops()
    from cellwright.bench import generation, language_model

    return generation.flops(problem) if problem.case.work in GENERATED else language_model.flops()
