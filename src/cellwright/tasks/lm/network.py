"""Embedding or word encoder, recurrent layers and softmax."""

import math
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from cellwright import layers
from cellwright.data.spelling import Spelled
from cellwright.tasks.lm.lexicon import Lexicon, Text
from cellwright.tasks.lm.softmax import TwoLevelSoftmax
from cellwright.tasks.recurrent import advance, keep_one_bias, recurrent_layers
from cellwright.tasks.settings.lm import Settings
from cellwright.training.task import State, to_device

# "torch" builds a network of stock cells from torch.nn alone, to compare results and speed with.
Implementation = Literal["cellwright", "torch"]

_MOST_FILTERS = 200  # of one width


class Network(nn.Module):
    """Dropout acts on an embedding, between layers and before the softmax; never on the recurrence."""

    def __init__(
        self, settings: Settings, lexicon: Lexicon, implementation: Implementation = "cellwright"
    ) -> None:
        super().__init__()
        tokens, tied = len(lexicon.vocabulary), settings.shares_embedding
        if lexicon.alphabet:
            filters = {
                w: min(w * settings.filters, _MOST_FILTERS) for w in range(1, settings.widest_filter + 1)
            }
            self.encoder = layers.WordEncoder(
                len(lexicon.alphabet), filters, settings.embedding_size or 15, settings.highway_layers
            )
            input_size = self.encoder.output_size
        else:
            input_size = settings.embedding_size or settings.hidden_size
            self.embedding = nn.Embedding(tokens, input_size, sparse=not tied)
        self.dropout: nn.Module
        self.recurrent: nn.Module
        if implementation == "cellwright":
            self.dropout, self._cross_entropy = layers.Dropout(settings.dropout), layers.linear_cross_entropy
            self.recurrent = stack = recurrent_layers(settings, input_size)
            width = stack.output_size
        else:
            self.dropout, self._cross_entropy = nn.Dropout(settings.dropout), _plain_cross_entropy
            width, between = settings.hidden_size, settings.dropout if settings.layers > 1 else 0.0
            self.recurrent = getattr(nn, settings.cell.upper())(
                input_size, width, settings.layers, dropout=between
            )
        self.two_level = (
            TwoLevelSoftmax(width, tokens, lexicon.clusters) if settings.softmax == "two-level" else None
        )
        if self.two_level is None:
            self.untied_weight = (
                None if tied and width == input_size else nn.Parameter(torch.empty(tokens, width))
            )
            self.output_bias = nn.Parameter(torch.zeros(tokens))
        self._initialise(settings)

    @property
    def output_weight(self) -> Tensor:
        return self.embedding.weight if self.untied_weight is None else self.untied_weight

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def embed(self, inputs: Tensor | Spelled) -> Tensor:
        if isinstance(inputs, Spelled):
            return functional.embedding(inputs.rows, self.encoder(inputs.characters))
        return self.dropout(self.embedding(inputs))

    def forward(self, inputs: Tensor | Spelled, targets: Tensor, state: State) -> tuple[Tensor, State]:
        """The loss in nats of each of the (time, batch) targets, and the state after the last step."""
        hidden, state = advance(self.recurrent, self.embed(inputs), state)
        hidden = self.dropout(hidden).flatten(0, 1)
        if self.two_level:
            return self.two_level(hidden, targets.flatten()).view_as(targets), state
        losses = self._cross_entropy(hidden, self.output_weight, self.output_bias, targets.flatten())
        return losses.view_as(targets), state

    def logits(self, hidden: Tensor) -> Tensor:
        """Of every token, given hidden vectors shaped (..., width)."""
        if self.two_level:
            return self.two_level.log_probabilities(hidden)
        return functional.linear(hidden, self.output_weight, self.output_bias)

    def embed_token(self, spellings: Tensor | None, token: Tensor) -> Tensor:
        """`embed` for a kernel's step. A character-aware model needs the `spellings` of its vocabulary."""
        if spellings is None:
            return functional.embedding(token, self.embedding.weight)
        return self.encoder(functional.embedding(token, spellings.to(token.device)))

    def step(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        """The logits of the token that follows the embedded one, and the new state."""
        # Hooks cannot run within a kernel; that of --input-noise acts only in training.
        hidden, state = advance(self.recurrent.forward, x.unsqueeze(0), state)
        return self.logits(hidden[0]), state

    @torch.no_grad()
    def score(self, text: Text, unit: str) -> dict[str, float]:
        """The mean loss over every token of a text, and the usual ways to quote it."""
        total = 0.0
        state: State = ()
        for batch in text.batches():
            inputs, targets, real = to_device(batch, self.device)
            losses, state = self(inputs, targets, state)
            total += losses[real].sum().item()
        loss = total / len(text.streams.tokens)
        scores = {"loss": loss, "perplexity": perplexity(loss)}
        return scores | ({"bits_per_character": loss / math.log(2)} if unit == "char" else {})

    def _initialise(self, settings: Settings) -> None:
        if settings.init_scale is not None:
            for parameter in self.parameters():
                nn.init.uniform_(parameter, -settings.init_scale, settings.init_scale)
        elif self.two_level is None:
            nn.init.uniform_(self.output_weight, -0.1, 0.1)
        keep_one_bias(self.recurrent, settings.cell)


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))  # beyond that, exp overflows


def _plain_cross_entropy(hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor) -> Tensor:
    return functional.cross_entropy(functional.linear(hidden, weight, bias), targets, reduction="none")
