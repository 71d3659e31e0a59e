"""A model with everything that changes as it learns, and the step that changes it."""

import copy
import math
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import send_to_device
from torch import nn

from cellwright.training.recipe import Recipe
from cellwright.training.task import Outcome, State, Task

Tensors = dict[str, torch.Tensor]

# Averaging is a pass over all the weights, and neighbouring steps add little to it.
_AVERAGE_EVERY = 4


class Learner:
    def __init__(self, task: Task, recipe: Recipe, device: str | None = None) -> None:
        """Without a `device`, Accelerate picks one: a GPU if there is any."""
        self.task, self.recipe = task, recipe
        self.accelerator = Accelerator(mixed_precision="no", device_placement=False)
        self.device = torch.device(device or self.accelerator.device)
        torch.manual_seed(recipe.seed)
        self.model = task.build_model().to(self.device)
        # The model that is validated and kept.
        self.result = copy.deepcopy(self.model).requires_grad_(False) if recipe.averaging else self.model
        self.state: State = ()
        self.steps = 0
        self._parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self._prepared_model, self._optimizer = self.accelerator.prepare(
            self.model, _build_optimizer(self._parameters, recipe)
        )

    def step(self, batch: Any, learning_rate: float) -> Outcome:
        """Learn from one batch. If the loss or gradient is not finite, raise before any weight changes."""
        batch = send_to_device(batch, self.device)
        outcome = self.task.outcome(self._prepared_model, batch, self.state)
        self.accelerator.backward(outcome.objective)
        gradients = self._gradient_values()
        norm = math.sqrt(sum(torch.dot(gradient, gradient) for gradient in gradients))
        for name, value in ("loss", outcome.loss), ("gradient norm", norm):
            if not math.isfinite(value):
                raise FloatingPointError(f"the {name} is {value}")
        if norm > self.recipe.clip:
            if self.recipe.optimizer == "sgd":
                learning_rate *= self.recipe.clip / norm  # the same update, without a pass over the gradients
            else:
                nn.utils.clip_grads_with_norm_(self._parameters, self.recipe.clip, torch.tensor(norm))
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate
        self._optimizer.step()
        for parameter in self._parameters:
            parameter.grad = None
        self.state = tuple(tensor.detach() for tensor in outcome.state)
        self.steps += 1
        self._update_average()
        return outcome

    def validate(self) -> dict[str, float]:
        self.result.eval()
        with torch.no_grad():
            scores = self.task.validate(self.result)
        self.model.train()
        if not math.isfinite(scores["loss"]):
            raise FloatingPointError(f"the validation loss is {scores['loss']}")
        return scores

    def snapshot(self) -> dict[str, Tensors]:
        """All that `restore` needs to go on exactly as this learner would."""
        moments = self._optimizer.state_dict()["state"]
        random = {"cpu": torch.get_rng_state()}
        if (device := self.device).type != "cpu":
            random[device.type] = torch.get_device_module(device).get_rng_state()
        return {
            "weights": self.result.state_dict(),
            "unaveraged": self.model.state_dict() if self.recipe.averaging else {},
            "optimizer": {f"{i}.{name}": value for i in moments for name, value in moments[i].items()},
            "state": {str(i): tensor for i, tensor in enumerate(self.state)},
            "random": random,
        }

    def restore(self, snapshot: dict[str, Tensors], steps: int) -> None:
        device = self.device
        self.steps = steps
        self.result.load_state_dict(snapshot["weights"])
        if self.recipe.averaging:
            self.model.load_state_dict(snapshot["unaveraged"])
        moments: dict[int, Tensors] = {}
        for key, value in snapshot.get("optimizer", {}).items():
            index, name = key.split(".")
            moments.setdefault(int(index), {})[name] = value
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": moments})
        state = snapshot.get("state", {})
        self.state = tuple(state[str(i)].to(device) for i in range(len(state)))
        torch.set_rng_state(snapshot["random"]["cpu"])
        if device.type != "cpu" and device.type in snapshot["random"]:
            torch.get_device_module(device).set_rng_state(snapshot["random"][device.type])

    def _gradient_values(self) -> list[torch.Tensor]:
        """Each gradient as a flat vector; of a sparse one, only the rows that the batch touched."""
        values = []
        for parameter in self._parameters:
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.coalesce()
                values.append(parameter.grad.values().flatten())
            elif parameter.grad is not None:
                values.append(parameter.grad.flatten())
        return values

    @torch.no_grad()
    def _update_average(self) -> None:
        # Early on the average forgets faster, so that the initial weights do not linger in it.
        if self.recipe.averaging and (self.steps % _AVERAGE_EVERY == 0 or self.steps < _AVERAGE_EVERY):
            kept = min(self.recipe.averaging, self.steps / (self.steps + 9)) ** _AVERAGE_EVERY
            for average, current in zip(self.result.parameters(), self.model.parameters(), strict=True):
                average.lerp_(current, 1 - kept)


def _build_optimizer(parameters: list[nn.Parameter], recipe: Recipe) -> torch.optim.Optimizer:
    if recipe.optimizer == "sgd":
        return torch.optim.SGD(parameters, recipe.learning_rate)
    groups = [
        {"params": [p for p in parameters if p.ndim > 1], "weight_decay": recipe.weight_decay},
        {"params": [p for p in parameters if p.ndim <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, recipe.learning_rate, fused=True)
