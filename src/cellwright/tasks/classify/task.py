"""Classification as the training loop sees it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.linalg import vector_norm as norm
from torch.nn import functional

from cellwright.data.batching import scoring_batches
from cellwright.tasks.classify.coding import Inputs
from cellwright.tasks.classify.network import Network
from cellwright.tasks.examples import ExampleTask
from cellwright.tasks.settings.classify import Settings
from cellwright.training.task import Outcome, State

UNSEEN = -1  # the target of an example whose label is in no training example

_STEPS_AT_ONCE = 1 << 15
_JUDGED_AT_ONCE = 2048
_FEWEST_JUDGED = 60


class Part(NamedTuple):
    """The training or the validation examples."""

    inputs: Inputs
    targets: np.ndarray  # of all the inputs
    indices: np.ndarray


class ClassifyTask(ExampleTask):
    """The Brier score picks the checkpoint. It moves more smoothly than accuracy, and unlike the loss it is
    bounded, so that a few confident mistakes do not stop a model that is still improving."""

    item_name, criterion = "examples", "brier"

    def __init__(self, settings: Settings, build: Callable[[], Network], train: Part, valid: Part) -> None:
        super().__init__(settings, train.indices, train.inputs.lengths[train.indices])
        self.build_model, self.train, self.valid = build, train, valid
        self._adversarial = settings.adversarial
        # A handful of examples would favour an untrained model that is lucky, so training examples join them.
        shuffled = np.random.default_rng(settings.seed).permutation(train.indices)
        self._extra = train._replace(indices=shuffled[: max(0, _FEWEST_JUDGED - len(valid.indices))])

    def training_batch(self, indices: np.ndarray) -> list[tuple[Any, Tensor]]:
        """In one piece, unless its examples are very long."""
        inputs, targets, _ = self.train
        pieces = (indices[places] for places in scoring_batches(inputs.lengths[indices], _STEPS_AT_ONCE))
        return [(inputs.batch(piece, True), torch.from_numpy(targets[piece])) for piece in pieces]

    def outcome(self, model: Any, batch: list[tuple[Any, Tensor]], state: State) -> Outcome:
        count, total = sum(len(targets) for _, targets in batch), 0.0
        for number, (inputs, targets) in enumerate(batch, 1):
            objective, loss = self._losses(model, inputs, targets)
            total += loss
            if number < len(batch):
                (objective / count).backward()  # which frees this piece's memory for the next
        return Outcome(objective / count, count, total, count)

    def _losses(self, model: Network, inputs: Any, targets: Tensor) -> tuple[Tensor, float]:
        """Summed: the loss to learn from, and the loss on the inputs as they are."""
        x, scores = model.encoder(inputs)

        def losses(x: Tensor) -> Tensor:
            return functional.cross_entropy(model.read(x, inputs.lengths) + scores, targets, reduction="none")

        if not self._adversarial:
            loss = losses(x).sum()
            return loss, loss.item()
        start = x.detach().requires_grad_()
        with _frozen(model.recurrent):
            plain = losses(start)
        (gradient,) = torch.autograd.grad(plain.sum(), start)
        # Miyato, Dai and Goodfellow's (2017) perturbation, in proportion to each example's lead over chance.
        # At full size from the start, it can keep the network from learning anything.
        chance = 1 / model.output.out_features
        lead = ((-plain.detach()).exp() - chance).clamp(min=0) / (1 - chance)
        real = torch.arange(len(x), device=x.device)[:, None] < inputs.lengths
        usual_norm = norm(norm(x.detach(), dim=2) * real, dim=0) / inputs.lengths.clamp(min=1).sqrt()
        factor = self._adversarial * lead * usual_norm / (norm(norm(gradient, dim=2), dim=0) + 1e-12)
        return losses(torch.addcmul(x, gradient, factor[:, None])).sum(), plain.sum().item()

    def validate(self, model: Network) -> dict[str, float]:
        loss, right, brier = _summed_scores(model, self.valid)
        *_, extra = _summed_scores(model, self._extra)
        count = len(self.valid.indices)
        seen = int(np.count_nonzero(self.valid.targets[self.valid.indices] != UNSEEN))
        judged = count + len(self._extra.indices)
        return {"loss": loss / seen, "accuracy": right / count, "brier": (brier + extra) / judged}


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


def _summed_scores(model: Network, part: Part) -> list[float]:
    """Loss, right answers and Brier score. An unseen label is wrong, and has no loss."""
    totals = np.zeros(3)
    for start in range(0, len(part.indices), _JUDGED_AT_ONCE):
        indices = part.indices[start : start + _JUDGED_AT_ONCE]
        logarithms, targets = (
            model.log_probabilities(part.inputs, indices).double().numpy(),
            part.targets[indices],
        )
        true = logarithms[np.arange(len(indices)), targets][targets != UNSEEN]
        brier = np.exp(2 * logarithms).sum() - 2 * np.exp(true).sum() + len(indices)
        totals += -true.sum(), np.sum(logarithms.argmax(1) == targets), brier
    return totals.tolist()
