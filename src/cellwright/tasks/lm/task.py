"""Language modelling as the training loop sees it."""

from collections.abc import Iterator

import numpy as np
from torch import Tensor, nn

from cellwright.data.vectors import Vectors
from cellwright.tasks.embedding import start_from
from cellwright.tasks.lm.lexicon import Batch, Lexicon, Text
from cellwright.tasks.lm.network import Implementation, Network
from cellwright.tasks.lm.softmax import Sampler
from cellwright.tasks.settings.lm import Settings
from cellwright.training.task import Outcome, State


class LanguageTask:
    item_name = "tokens"

    def __init__(
        self,
        settings: Settings,
        lexicon: Lexicon,
        train: Text,
        valid: Text,
        counts: Tensor,
        vectors: Vectors | None = None,
        implementation: Implementation = "cellwright",
    ) -> None:
        self.settings, self.lexicon, self.implementation = settings, lexicon, implementation
        self.train, self.valid, self.vectors = train, valid, vectors
        self.counts = counts  # of the vocabulary's tokens, in the training text
        self.sampler = Sampler(counts, settings.samples) if settings.samples else None
        self.steps_per_epoch = len(train.streams)
        self.criterion = "loss" if settings.least_gain is None else "perplexity"  # as papers state a gain

    def build_model(self) -> Network:
        network = Network(self.settings, self.lexicon, self.implementation)
        if self.vectors:
            start_from(network.embedding.weight, self.vectors.known)
        if self.settings.auto and self.settings.init_scale is None and network.two_level is None:
            # The first updates need not learn how common each token is.
            logs = (self.counts + 1.0).log()
            network.output_bias.detach().copy_(logs - logs.mean())
        return network

    def batches(self, epoch: int, first: int, share: slice) -> Iterator[Batch | None]:
        places = len(self.train.streams.tokens) if self.settings.random_start else 1
        begin = int(np.random.default_rng([self.settings.seed, epoch]).integers(places))
        return (batch if batch.real.numel() else None for batch in self.train.batches(first, share, begin))

    def outcome(self, model: nn.Module, batch: Batch, state: State) -> Outcome:
        losses, state = model(batch.inputs, batch.targets, state, self.sampler)
        total, streams = losses.where(batch.real, 0.0).sum(), losses.shape[1]
        # Summed over time and averaged over the batch: the scale that published rates and clips assume.
        return Outcome(total / streams, streams, total.item(), int(batch.real.sum()), state)

    def validate(self, model: Network) -> dict[str, float]:
        model.calibrate(self.valid)
        return model.score(self.valid, self.settings.unit)
