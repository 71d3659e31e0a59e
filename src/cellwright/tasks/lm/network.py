"""Embedding or word encoder, recurrent layers and softmax."""

import functools
import itertools
import math
from typing import Literal, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from cellwright import layers
from cellwright.data.spelling import Spelled
from cellwright.tasks.lm.lexicon import Lexicon, Text
from cellwright.tasks.lm.softmax import Sampler, TwoLevelSoftmax
from cellwright.tasks.recurrent import advance, keep_one_bias, recurrent_layers
from cellwright.tasks.settings.lm import Settings
from cellwright.training.task import State, to_device

# "torch" builds a network of stock cells from torch.nn alone, to compare results and speed with.
Implementation = Literal["cellwright", "torch"]

_MOST_FILTERS = 200  # of one width
_SHARPNESSES, _CALIBRATING_BATCHES = (0.8, 0.95, 1.1), 8


class Network(nn.Module):
    """`dropout` acts on an embedding, between layers and before the softmax."""

    sharpness: Tensor | None  # multiplies the softmax's input, except in training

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
            self.embedding = nn.Embedding(tokens, input_size, sparse=bool(settings.samples) or not tied)
        self.settings = settings
        self.recurrent: nn.Module
        dropout: type[nn.Module]
        if implementation == "cellwright":
            dropout, self._cross_entropy = layers.Dropout, layers.linear_cross_entropy
            self.recurrent = stack = recurrent_layers(settings, input_size)
            width = stack.output_size
        else:
            dropout, self._cross_entropy = nn.Dropout, _plain_cross_entropy
            width, between = settings.hidden_size, settings.dropout if settings.layers > 1 else 0.0
            self.recurrent = getattr(nn, settings.cell.upper())(
                input_size, width, settings.layers, dropout=between
            )
        self.dropout = dropout(settings.dropout)
        self.input_dropout = (
            self.dropout if settings.input_dropout is None else dropout(settings.input_dropout)
        )
        self.two_level = (
            TwoLevelSoftmax(width, tokens, lexicon.clusters) if settings.softmax == "two-level" else None
        )
        if self.two_level is None:
            self.untied_weight = (
                None if tied and width == input_size else nn.Parameter(torch.empty(tokens, width))
            )
            self.output_bias = nn.Parameter(torch.zeros(tokens))
        self.register_buffer("sharpness", torch.ones(()) if settings.calibrate else None)
        self._initialise(settings)

    @property
    def output_weight(self) -> Tensor:
        return self.embedding.weight if self.untied_weight is None else self.untied_weight

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def rate_factors(self) -> dict[Tensor, float]:
        return {} if self.settings.spelling else {self.embedding.weight: self.settings.embedding_rate}

    def embed(self, inputs: Tensor | Spelled) -> Tensor:
        if isinstance(inputs, Spelled):
            encoded = functional.embedding(inputs.rows, self.encoder(inputs.characters))
            return self._drop_words(encoded, inputs.rows)
        return self._drop(self.input_dropout, self._drop_words(self.embedding(inputs), inputs))

    def forward(
        self, inputs: Tensor | Spelled, targets: Tensor, state: State, sampler: Sampler | None = None
    ) -> tuple[Tensor, State]:
        """The loss in nats of each of the (time, batch) targets, and the state after the last step."""
        outputs, state = advance(self.recurrent, self.embed(inputs), state)
        weights = self.settings.activation_penalty, self.settings.change_penalty
        if self.training and outputs.requires_grad and any(weights):
            outputs.register_hook(functools.partial(_with_penalties, outputs.detach(), *weights))
        hidden = self._sharpened(self._drop(self.dropout, outputs))
        return self._losses(hidden.flatten(0, 1), targets.flatten(), sampler).view_as(targets), state

    def logits(self, hidden: Tensor) -> Tensor:
        """Of every token, given hidden vectors shaped (..., width)."""
        hidden = self._sharpened(hidden)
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

    @torch.no_grad()
    def calibrate(self, text: Text) -> None:
        """A model is too sure of itself on unseen text. Fit a parabola to its loss at three sharpnesses."""
        if self.sharpness is None:
            return
        totals = np.zeros(len(_SHARPNESSES))
        state: State = ()
        for batch in itertools.islice(text.batches(), _CALIBRATING_BATCHES):
            inputs, targets, real = to_device(batch, self.device)
            outputs, state = advance(self.recurrent, self.embed(inputs), state)
            totals += [
                self._losses(each * outputs[real], targets[real]).sum().item() for each in _SHARPNESSES
            ]
        tried = np.arange(70, 111) / 100
        parabola = np.vander(tried, 3) @ np.linalg.solve(np.vander(_SHARPNESSES), totals)
        self.sharpness.fill_(tried[parabola.argmin()])

    def _sharpened(self, hidden: Tensor) -> Tensor:
        return hidden if self.training or self.sharpness is None else hidden * self.sharpness

    def _losses(self, hidden: Tensor, targets: Tensor, sampler: Sampler | None = None) -> Tensor:
        if self.two_level:
            return self.two_level(hidden, targets)
        weight, bias = self.output_weight, cast(Tensor, self.output_bias)
        if sampler:
            tokens, offsets, targets = sampler.draw(targets)
            weight, bias = functional.embedding(tokens, weight, sparse=True), bias[tokens] + offsets
        return self._cross_entropy(hidden, weight, bias, targets)

    def _drop(self, dropout: nn.Module, x: Tensor) -> Tensor:
        locked = self.training and self.settings.locked_dropout
        return x * dropout(torch.ones_like(x[:1])) if locked else dropout(x)

    def _drop_words(self, x: Tensor, words: Tensor) -> Tensor:
        """Every occurrence of a dropped word is zero (Gal and Ghahramani, 2016)."""
        if not (self.training and self.settings.word_dropout):
            return x
        distinct, places = words.unique(return_inverse=True)
        return x * functional.dropout(x.new_ones(len(distinct), 1), self.settings.word_dropout)[places]

    def _initialise(self, settings: Settings) -> None:
        if settings.init_scale is not None:
            for parameter in self.parameters():
                nn.init.uniform_(parameter, -settings.init_scale, settings.init_scale)
        elif self.two_level is None:
            nn.init.uniform_(self.output_weight, -0.1, 0.1)
        keep_one_bias(self.recurrent, settings.cell)


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))  # beyond that, exp overflows


def _with_penalties(outputs: Tensor, of_size: float, of_change: float, gradient: Tensor) -> Tensor:
    """Adds the gradient of Merity et al.'s (2017) activation regularisation, in a third of autograd's time.

    The penalties are the squares of the outputs and of their changes: like the loss, summed over time only.
    """
    scale, changes = 2 / outputs[0].numel(), outputs.diff(dim=0)
    gradient = gradient.add(outputs, alpha=scale * of_size)
    gradient[1:].add_(changes, alpha=scale * of_change)
    gradient[:-1].sub_(changes, alpha=scale * of_change)
    return gradient


def _plain_cross_entropy(hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor) -> Tensor:
    return functional.cross_entropy(functional.linear(hidden, weight, bias), targets, reduction="none")
