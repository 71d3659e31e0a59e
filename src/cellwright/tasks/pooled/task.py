"""Examples with one answer each, as the training loop sees them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.linalg import vector_norm as norm

from cellwright.data.batching import scoring_batches
from cellwright.tasks.examples import ExampleTask
from cellwright.tasks.pooled.coding import Inputs
from cellwright.tasks.pooled.network import Network
from cellwright.tasks.settings.supervised import Settings
from cellwright.training.task import Outcome, State

_STEPS_AT_ONCE = 1 << 15
_JUDGED_AT_ONCE = 2048
_FEWEST_JUDGED = {"brier": 60, "scaled_mse": 5}  # by criterion; a number tells far more than a label


class Part(NamedTuple):
    """The training or the validation examples."""

    inputs: Inputs
    truth: np.ndarray  # of all the inputs
    indices: np.ndarray

    def blocks(self, network: Network) -> Iterator[tuple[Tensor, np.ndarray]]:
        for start in range(0, len(self.indices), _JUDGED_AT_ONCE):
            indices = self.indices[start : start + _JUDGED_AT_ONCE]
            yield network.outputs(self.inputs, indices), self.truth[indices]


class PooledTask(ExampleTask):
    item_name = "examples"

    def __init__(
        self, settings: Settings, build: Callable[[], Network], criterion: str, train: Part, valid: Part
    ) -> None:
        super().__init__(settings, train.indices, train.inputs.lengths[train.indices])
        self.build_model, self.criterion, self.train, self.valid = build, criterion, train, valid
        self._adversarial = settings.adversarial
        # A handful of examples would favour an untrained model that is lucky, so training examples join them.
        shuffled = np.random.default_rng(settings.seed).permutation(train.indices)
        self._extra = train._replace(
            indices=shuffled[: max(0, _FEWEST_JUDGED[criterion] - len(valid.indices))]
        )

    def training_batch(self, indices: np.ndarray) -> list[tuple[Any, Tensor]]:
        """In one piece, unless its examples are very long."""
        inputs, truth, _ = self.train
        pieces = (indices[places] for places in scoring_batches(inputs.lengths[indices], _STEPS_AT_ONCE))
        return [(inputs.batch(piece, True), torch.from_numpy(truth[piece])) for piece in pieces]

    def outcome(self, model: Any, batch: list[tuple[Any, Tensor]], state: State) -> Outcome:
        count, total = sum(len(truth) for _, truth in batch), 0.0
        for number, (inputs, truth) in enumerate(batch, 1):
            objective, loss = self._losses(model, inputs, truth)
            total += loss
            if number < len(batch):
                (objective / count).backward()  # which frees this piece's memory for the next
        return Outcome(objective / count, count, total, count)

    def _losses(self, model: Network, inputs: Any, truth: Tensor) -> tuple[Tensor, float]:
        """Summed: the loss to learn from, and the loss on the inputs as they are."""
        (x, scores), target = model.encoder(inputs), model.target

        def outputs(x: Tensor) -> Tensor:
            return model.read(x, inputs.lengths) + scores

        if not self._adversarial:
            loss = target.losses(outputs(x), truth).sum()
            return loss, loss.item()
        start = x.detach().requires_grad_()
        with _frozen(model.recurrent):
            plain = outputs(start)
        loss = target.losses(plain, truth).sum()
        (gradient,) = torch.autograd.grad(loss, start)
        # Miyato, Dai and Goodfellow's (2017) perturbation, in proportion to the skill on each example.
        # At full size from the start, it can keep the network from learning anything.
        real = torch.arange(len(x), device=x.device)[:, None] < inputs.lengths
        usual_norm = norm(norm(x.detach(), dim=2) * real, dim=0) / inputs.lengths.clamp(min=1).sqrt()
        size = self._adversarial * target.skill(plain.detach(), truth) * usual_norm
        factor = size / (norm(norm(gradient, dim=2), dim=0) + 1e-12)
        return target.losses(outputs(torch.addcmul(x, gradient, factor[:, None])), truth).sum(), loss.item()

    def validate(self, model: Network) -> dict[str, float]:
        return model.target.validate(self.valid.blocks(model), self._extra.blocks(model))


@contextmanager
def _frozen(module: nn.Module) -> Iterator[None]:
    """Spares the kernels the gradients of the weights."""
    trained = [
        parameter.requires_grad_(False) for parameter in module.parameters() if parameter.requires_grad
    ]
    try:
        yield
    finally:
        for parameter in trained:
            parameter.requires_grad_()
