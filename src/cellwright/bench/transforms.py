"""One case of the `vmap` suite: a layer under torch.func, on kernels and as the plain loop."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, func

from cellwright.bench.problem import Contender, Problem, product_flops
from cellwright.bench.suites import MEMBERS
from cellwright.scanning import backend


def ours(problem: Problem) -> Contender:
    return Contender(_call(problem))


def loop(problem: Problem) -> Contender:
    call = _call(problem)

    def as_a_loop() -> list[Tensor]:
        with backend("reference"):
            return call()

    return Contender(as_a_loop)


def flops(problem: Problem) -> int:
    (steps, batch, *_), work = problem.case.shape, problem.case.work
    rows = steps * batch * (1 if work == "per-sample" else MEMBERS)
    return product_flops(rows, list(problem.weights.values()), work != "ensemble inference")


def _call(problem: Problem) -> Callable[[], list[Tensor]]:
    layer, x, work = problem.layer, problem.x, problem.case.work
    weights = {name: weight.detach() for name, weight in layer.named_parameters()}

    def outputs(weights: dict[str, Tensor], x: Tensor) -> Tensor:
        return func.functional_call(layer, weights, x)[0]

    if work == "per-sample":
        gradients = func.vmap(func.grad(lambda own, x, seed: (outputs(own, x) * seed).sum()), (None, 1, 1))
        return lambda: list(gradients(weights, x, problem.output_gradient).values())

    generator, training = torch.Generator().manual_seed(0), work == "ensemble training"
    members = {
        name: (weight * torch.rand(MEMBERS, *weight.shape, generator=generator)).requires_grad_(training)
        for name, weight in weights.items()
    }
    seeds = problem.output_gradient.expand(MEMBERS, -1, -1, -1)

    def call() -> list[Any]:
        y = func.vmap(outputs, (0, None))(members, x)
        return [y, *(torch.autograd.grad(y, list(members.values()), seeds) if training else ())]

    return call
