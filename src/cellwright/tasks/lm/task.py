"""Language modelling as the training loop sees it."""

from collections.abc import Iterator

from torch import nn

from cellwright.data.streams import Streams, Window
from cellwright.tasks.lm.network import Implementation, Network
from cellwright.tasks.lm.settings import Settings
from cellwright.training.task import Outcome, State


class LanguageTask:
    item_name = "tokens"

    def __init__(
        self,
        settings: Settings,
        vocabulary_size: int,
        train: Streams,
        valid: Streams,
        implementation: Implementation = "cellwright",
    ) -> None:
        self.settings, self.vocabulary_size, self.implementation = settings, vocabulary_size, implementation
        self.train, self.valid = train, valid
        self.steps_per_epoch = len(train)

    def build_model(self) -> Network:
        return Network(self.settings, self.vocabulary_size, self.implementation)

    def batches(self, epoch: int, first: int) -> Iterator[Window]:
        return self.train.windows(first)

    def outcome(self, model: nn.Module, batch: Window, state: State) -> Outcome:
        losses, state = model(batch.inputs, batch.targets, state)
        total = losses.where(batch.real, 0.0).sum()
        # Summed over time and averaged over the batch: the scale that published rates and clips assume.
        return Outcome(total / losses.shape[1], total.item(), int(batch.real.sum()), state)

    def validate(self, model: Network) -> dict[str, float]:
        return model.score(self.valid, self.settings.unit)
