"""One case of the `loops` suite, and its contenders in PyTorch."""

import torch
from torch import Tensor

from cellwright import scanning
from cellwright.bench.loops import LOOPS, Scan
from cellwright.bench.problem import Contender
from cellwright.bench.python_loop import python_scan, sorted_leaves
from cellwright.bench.suites import Case


class LoopProblem:
    """Every float result is given a gradient, and every float argument and weight requires one."""

    def __init__(self, case: Case) -> None:
        torch.manual_seed(0)
        self.case, self.model = case, LOOPS[case.cell](**dict(case.sizes))
        drawn = self.model.inputs(case.shape.steps, case.shape.batch)
        self.arguments = [each.to(case.device) if isinstance(each, Tensor) else each for each in drawn]
        self.model.to(case.device)
        self.weights = dict(self.model.named_parameters())
        self.inputs = {
            place: argument.requires_grad_()
            for place, argument in enumerate(self.arguments)
            if isinstance(argument, Tensor) and argument.is_floating_point()
        }
        with torch.no_grad():
            results = sorted_leaves(self.model(python_scan, *self.arguments))
        self.output_gradients = [torch.randn(r.shape).to(r.device) for r in results if r.is_floating_point()]


def ours(problem: LoopProblem) -> Contender:
    return _training(problem, scanning.scan)


def loop(problem: LoopProblem) -> Contender:
    return _training(problem, python_scan)


def _training(problem: LoopProblem, scan: Scan) -> Contender:
    sources = [*problem.inputs.values(), *problem.weights.values()]

    def call() -> list[Tensor]:
        results = sorted_leaves(problem.model(scan, *problem.arguments))
        floats = [each for each in results if each.is_floating_point()]
        gradients = torch.autograd.grad(floats, sources, problem.output_gradients, materialize_grads=True)
        if results[0].is_cuda:
            torch.cuda.synchronize()
        return [*results, *gradients]

    return Contender(call)
