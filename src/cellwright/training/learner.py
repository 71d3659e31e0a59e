"""A model with everything that changes as it learns, and the step that changes it."""

import copy
import math
from typing import Any

import torch

from cellwright.training.optimizer import Optimizer, Tensors
from cellwright.training.process_group import ProcessGroup
from cellwright.training.recipe import Recipe
from cellwright.training.task import State, Task, to_device

# Averaging is a pass over all the weights, and neighbouring steps add little to it.
_AVERAGE_EVERY = 4


class Learner:
    def __init__(self, task: Task, recipe: Recipe, group: ProcessGroup | None = None) -> None:
        self.task, self.recipe, self.group = task, recipe, group or ProcessGroup()
        self.device = self.group.device
        torch.manual_seed(recipe.seed)
        self.model = task.build_model().to(self.device)
        if not self.group.leads:  # the same weights, but other dropout masks
            torch.manual_seed(recipe.seed + self.group.rank)
        # The model that is validated and kept.
        self.result = copy.deepcopy(self.model).requires_grad_(False) if recipe.averaging else self.model
        self.state: State = ()
        self.steps = 0
        self._optimizer = Optimizer(self.model, recipe)

    def start_from(self, weights: Tensors) -> None:
        for network in self.model, self.result:
            network.load_state_dict(weights)

    def step(self, batch: Any, learning_rate: float) -> tuple[float, int]:
        """Learn from one batch, and return its summed loss and its number of items, over all processes.

        If the loss or gradient is not finite, raise before any weight changes.
        """
        own_weight, loss, items = 0, 0.0, 0.0
        if batch is not None:
            narrow = self.recipe.precision == "bfloat16"
            with torch.autocast(self.device.type, torch.bfloat16, narrow):
                outcome = self.task.outcome(self.model, to_device(batch, self.device), self.state)
            outcome.objective.backward()
            self.state = tuple(tensor.detach() for tensor in outcome.state)
            own_weight, loss, items = outcome.averaged_over, outcome.loss, outcome.items
        weight, loss, items = self.group.total(own_weight, loss, items)
        if not math.isfinite(loss):
            raise FloatingPointError(f"the loss is {loss}")
        self.group.join_gradients(self._optimizer.parameters, own_weight / max(weight, 1))
        self._optimizer.step(learning_rate)
        self.steps += 1
        self._update_average()
        return loss, int(items)

    def validate(self) -> dict[str, float]:
        self.result.eval()
        with torch.no_grad():
            scores = self.task.validate(self.result)
        self.model.train()
        if not math.isfinite(scores["loss"]):
            raise FloatingPointError(f"the validation loss is {scores['loss']}")
        return scores

    def snapshot(self) -> dict[str, Tensors]:
        """All that `restore` needs to go on exactly as this learner would. Every process must call it."""
        random = {"cpu": torch.get_rng_state()}
        if (device := self.device).type != "cpu":
            random[device.type] = torch.get_device_module(device).get_rng_state()
        state = {str(i): tensor.cpu() for i, tensor in enumerate(self.state)}
        groups = {
            "weights": self.result.state_dict(),
            "unaveraged": self._unaveraged() if self.recipe.averaging else {},
            "optimizer": self._optimizer.moments(),
        }
        for rank, own in enumerate(self.group.gather({"state": state, "random": random})):
            groups |= {_of_rank(name, rank): tensors for name, tensors in own.items()}
        return groups

    def restore(self, snapshot: dict[str, Tensors], steps: int) -> None:
        device, rank = self.device, self.group.rank
        self.steps = steps
        self.result.load_state_dict(snapshot["weights"])
        if self.recipe.averaging:
            self.model.load_state_dict(snapshot["weights"] | snapshot["unaveraged"])
        self._optimizer.restore(snapshot.get("optimizer", {}))
        if sum(name.startswith("random") for name in snapshot) != self.group.size:
            # Other processes had other shares of each batch, so their carried states are of no use.
            torch.manual_seed((self.recipe.seed + steps * self.group.size + rank) % 2**63)
            return
        state, random = snapshot.get(_of_rank("state", rank), {}), snapshot[_of_rank("random", rank)]
        self.state = tuple(state[str(i)].to(device) for i in range(len(state)))
        torch.set_rng_state(random["cpu"])
        if device.type != "cpu" and device.type in random:
            torch.get_device_module(device).set_rng_state(random[device.type])

    def _unaveraged(self) -> Tensors:
        """Without the parameters that never change, such as pretrained vectors, which can be most of them."""
        fixed = {name for name, parameter in self.model.named_parameters() if not parameter.requires_grad}
        return {name: tensor for name, tensor in self.model.state_dict().items() if name not in fixed}

    @torch.no_grad()
    def _update_average(self) -> None:
        # Early on the average forgets faster, so that the initial weights do not linger in it.
        if self.recipe.averaging and (self.steps % _AVERAGE_EVERY == 0 or self.steps < _AVERAGE_EVERY):
            kept = min(self.recipe.averaging, self.steps / (self.steps + 9)) ** _AVERAGE_EVERY
            for average, current in zip(self.result.parameters(), self.model.parameters(), strict=True):
                if current.requires_grad:
                    average.lerp_(current, 1 - kept)
            for copied, buffer in zip(self.result.buffers(), self.model.buffers(), strict=True):
                copied.copy_(buffer)


def _of_rank(group: str, rank: int) -> str:
    return f"{group}-{rank}" if rank else group
