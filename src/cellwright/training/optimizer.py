"""Clipping and the update."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import nn
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from cellwright.training.recipe import Recipe

Tensors = dict[str, torch.Tensor]

_SGD: dict[str, Any] = {"weight_decay": 0.0, "dampening": 0.0, "maximize": False}
_ADAM: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False, "maximize": False}
_MUON_MOMENTUM, _MUON_LEAST_SIDE = 0.9, 16
_NEWTON_SCHULZ = [(3.4445, -4.775, 2.0315)] * 5  # Jordan et al. (2024)


class Optimizer:
    """Takes sparse gradients, such as an embedding's, with any of the recipe's optimisers.

    A model may have a method `rate_factors()`, which maps some parameters to multiples of the learning rate.
    Muon takes the matrices of its module `recurrent`, and leaves embeddings, outputs and vectors to AdamW.

    It calls torch.optim's functions, since the classes import Dynamo, which takes longer than a short run.
    """

    def __init__(self, model: nn.Module, recipe: Recipe) -> None:
        self.parameters, self._recipe = [p for p in model.parameters() if p.requires_grad], recipe
        self._memoryless = recipe.optimizer == "sgd" and not recipe.momentum
        # Kept between steps: clearing a few rows is far quicker than faulting in a table of zeros.
        self._zeros: dict[nn.Parameter, torch.Tensor] = {}
        self._moments: dict[nn.Parameter, Tensors] = defaultdict(dict)
        recurrent = getattr(model, "recurrent", model).parameters() if recipe.optimizer == "muon" else ()
        self._for_muon = {p for p in recurrent if p.ndim == 2 and min(p.shape) >= _MUON_LEAST_SIDE}
        factors: dict[nn.Parameter, float] = getattr(model, "rate_factors", dict)()
        by_kind: dict[tuple[bool, float], list[nn.Parameter]] = defaultdict(list)
        for parameter in self.parameters:
            by_kind[parameter.ndim <= 1, factors.get(parameter, 1.0)].append(parameter)
        self._groups = sorted(by_kind.items())
        self._as_stored = [parameter for _, members in self._groups for parameter in members]

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        """Use up the gradients. If one is not finite, raise before any weight changes."""
        gradients = self._gradient_values()
        norm = math.sqrt(sum(torch.dot(flat, flat) for flat in map(torch.flatten, gradients)))
        if not math.isfinite(norm):
            raise FloatingPointError(f"the gradient norm is {norm}")
        scale = self._recipe.clip / max(norm, self._recipe.clip)
        if self._memoryless:
            learning_rate *= scale  # the same update, without a pass over the gradients
        elif scale < 1:
            for gradient in gradients:
                gradient.mul_(scale)
        touched = {} if self._memoryless else self._spread_sparse_gradients()
        for (is_vector, factor), members in self._groups:
            parameters, rate = [p for p in members if p.grad is not None], learning_rate * factor
            if self._recipe.optimizer == "sgd":
                self._sgd(parameters, rate)
            else:
                decay = 0.0 if is_vector else self._recipe.weight_decay
                self._muon([p for p in parameters if p in self._for_muon], rate, decay)
                self._adamw([p for p in parameters if p not in self._for_muon], rate, decay)
        for parameter, rows in touched.items():
            if self._recipe.optimizer == "sgd":  # with `foreach`, it adds the momentum to every row in place
                self._zeros[parameter].zero_()
            else:
                self._zeros[parameter].index_fill_(0, rows, 0)
        for parameter in self.parameters:
            parameter.grad = None

    def moments(self) -> Tensors:
        numbered = enumerate(self._moments[parameter] for parameter in self._as_stored)
        return {f"{number}.{name}": value for number, own in numbered for name, value in own.items()}

    def restore(self, moments: Tensors) -> None:
        for key, value in moments.items():
            number, name = key.split(".")
            parameter = self._as_stored[int(number)]
            self._moments[parameter][name] = value.to(parameter.device, copy=True)

    def _sgd(self, parameters: list[Any], rate: float) -> None:
        momentum, gradients = self._recipe.momentum, [parameter.grad for parameter in parameters]
        buffers = self._moment("momentum_buffer", parameters) if momentum else [None] * len(parameters)
        sparse = any(gradient.is_sparse for gradient in gradients)
        sgd(parameters, gradients, buffers, sparse, lr=rate, momentum=momentum, nesterov=momentum > 0, **_SGD)

    def _adamw(self, parameters: list[Any], rate: float, decay: float) -> None:
        gradients = [parameter.grad for parameter in parameters]
        means, squares, steps = (self._moment(name, parameters) for name in ("exp_avg", "exp_avg_sq", "step"))
        adamw(
            parameters, gradients, means, squares, [], steps, lr=rate, weight_decay=decay, fused=True, **_ADAM
        )

    def _muon(self, parameters: list[Any], rate: float, decay: float) -> None:
        """Nesterov momentum, made orthogonal, and scaled so that AdamW's rates suit it (Liu et al., 2025)."""
        for parameter, mean in zip(parameters, self._moment("momentum_buffer", parameters), strict=True):
            ahead = parameter.grad.lerp(mean.lerp_(parameter.grad, 1 - _MUON_MOMENTUM), _MUON_MOMENTUM)
            update = _orthogonalised(ahead.to(getattr(torch, self._recipe.precision)))
            parameter.mul_(1 - rate * decay).sub_(update, alpha=0.2 * math.sqrt(max(parameter.shape)) * rate)

    def _moment(self, name: str, parameters: list[nn.Parameter]) -> list[Any]:
        """Each begins at zero."""
        for parameter in parameters:
            if name not in (own := self._moments[parameter]):
                own[name] = parameter.new_zeros(()) if name == "step" else torch.zeros_like(parameter)
        return [self._moments[parameter][name] for parameter in parameters]

    def _gradient_values(self) -> list[torch.Tensor]:
        """Of a sparse gradient, only the rows that the batch touched."""
        values = []
        for parameter in self.parameters:
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.coalesce()
                values.append(parameter.grad.values())
            elif parameter.grad is not None:
                values.append(parameter.grad)
        return values

    def _spread_sparse_gradients(self) -> dict[nn.Parameter, torch.Tensor]:
        touched = {}
        for parameter in self.parameters:
            if (sparse := parameter.grad) is not None and sparse.is_sparse:
                if parameter not in self._zeros:
                    self._zeros[parameter] = torch.zeros_like(parameter)
                touched[parameter] = rows = sparse.indices()[0]
                parameter.grad = self._zeros[parameter].index_copy_(0, rows, sparse.values())
        return touched


def _orthogonalised(matrix: torch.Tensor) -> torch.Tensor:
    """With all singular values near 1. torch.optim's is always in bfloat16, which many CPUs only emulate."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonalised(matrix.T).T
    matrix = matrix / matrix.norm().clamp(min=1e-12)
    for a, b, c in _NEWTON_SCHULZ:
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=b, alpha=c), matrix, beta=a)
    return matrix
