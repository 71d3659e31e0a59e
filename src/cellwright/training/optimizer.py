"""Clipping and the update."""

import math
from typing import Any

import torch
from torch import nn

from cellwright.training.recipe import Recipe

Tensors = dict[str, torch.Tensor]


class Optimizer:
    """Takes sparse gradients, such as an embedding's, with any of the recipe's optimisers.

    A model may have a method `rate_factors()`, which maps some parameters to multiples of the learning rate.
    """

    def __init__(self, model: nn.Module, recipe: Recipe) -> None:
        self.parameters, self._clip = [p for p in model.parameters() if p.requires_grad], recipe.clip
        self._memoryless = recipe.optimizer == "sgd" and not recipe.momentum
        # Kept between steps: clearing a few rows is far quicker than faulting in a table of zeros.
        self._zeros: dict[nn.Parameter, torch.Tensor] = {}
        self._optimizer: torch.optim.Optimizer
        factors: dict[nn.Parameter, float] = getattr(model, "rate_factors", dict)()
        by_kind: dict[tuple[bool, float], list[nn.Parameter]] = {}
        for parameter in self.parameters:
            by_kind.setdefault((parameter.ndim <= 1, factors.get(parameter, 1.0)), []).append(parameter)
        decay = recipe.weight_decay if recipe.optimizer == "adamw" else 0.0
        groups = [
            {"params": members, "weight_decay": 0.0 if is_vector else decay, "factor": factor}
            for (is_vector, factor), members in sorted(by_kind.items())
        ]
        if recipe.optimizer == "sgd":
            self._optimizer = torch.optim.SGD(groups, momentum=recipe.momentum, nesterov=recipe.momentum > 0)
        else:
            self._optimizer = torch.optim.AdamW(groups, fused=True)

    def step(self, learning_rate: float) -> None:
        """Use up the gradients. If one is not finite, raise before any weight changes."""
        gradients = self._gradient_values()
        norm = math.sqrt(sum(torch.dot(flat, flat) for flat in map(torch.flatten, gradients)))
        if not math.isfinite(norm):
            raise FloatingPointError(f"the gradient norm is {norm}")
        scale = self._clip / max(norm, self._clip)
        if self._memoryless:
            learning_rate *= scale  # the same update, without a pass over the gradients
        elif scale < 1:
            for gradient in gradients:
                gradient.mul_(scale)
        touched = {} if self._memoryless else self._spread_sparse_gradients()
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate * group["factor"]
        self._optimizer.step()
        for parameter, rows in touched.items():
            self._zeros[parameter].index_fill_(0, rows, 0)
        for parameter in self.parameters:
            parameter.grad = None

    def moments(self) -> Tensors:
        state = self._optimizer.state_dict()["state"]
        return {f"{i}.{name}": value for i in state for name, value in state[i].items()}

    def restore(self, moments: Tensors) -> None:
        state: dict[int, Any] = {}
        for key, value in moments.items():
            index, name = key.split(".")
            state.setdefault(int(index), {})[name] = value
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": state})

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
