"""Embedding, recurrent layers and softmax."""

import math
from typing import Literal

import torch
from torch import nn
from torch.nn import functional

from cellwright import layers
from cellwright.data.streams import Streams
from cellwright.tasks.lm.settings import Settings
from cellwright.training.task import State

# "torch" builds the same network from torch.nn alone, to compare results and speed with.
Implementation = Literal["cellwright", "torch"]


class Network(nn.Module):
    """Dropout acts on the embedding, between layers and before the softmax; never on the recurrence."""

    def __init__(
        self, settings: Settings, vocabulary_size: int, implementation: Implementation = "cellwright"
    ) -> None:
        super().__init__()
        width, embedding_size = settings.hidden_size, settings.embedding_size or settings.hidden_size
        tied = settings.tied and embedding_size == width
        library = layers if implementation == "cellwright" else nn
        self._cross_entropy = layers.linear_cross_entropy if library is layers else _plain_cross_entropy
        # A sparse gradient lets SGD touch only the batch's rows.
        sparse = settings.optimizer == "sgd" and not tied
        self.embedding = nn.Embedding(vocabulary_size, embedding_size, sparse=sparse)
        self.dropout = nn.Dropout(settings.dropout)
        self.recurrent = getattr(library, settings.cell.upper())(
            embedding_size, width, settings.layers, dropout=settings.dropout if settings.layers > 1 else 0.0
        )
        self.untied_weight = None if tied else nn.Parameter(torch.empty(vocabulary_size, width))
        self.output_bias = nn.Parameter(torch.zeros(vocabulary_size))
        self._initialise(settings)

    @property
    def output_weight(self) -> torch.Tensor:
        return self.embedding.weight if self.untied_weight is None else self.untied_weight

    def forward(
        self, inputs: torch.Tensor, targets: torch.Tensor, state: State
    ) -> tuple[torch.Tensor, State]:
        """The loss in nats of each of the (time, batch) targets, and the state after the last step."""
        hidden, state = advance(self.recurrent, self.dropout(self.embedding(inputs)), state)
        hidden = self.dropout(hidden).flatten(0, 1)
        losses = self._cross_entropy(hidden, self.output_weight, self.output_bias, targets.flatten())
        return losses.view_as(targets), state

    @torch.no_grad()
    def score(self, streams: Streams, unit: str) -> dict[str, float]:
        """The mean loss over every token of a text, and the usual ways to quote it."""
        total = 0.0
        state: State = ()
        for window in streams.windows():
            inputs, targets, real = (tensor.to(self.output_bias.device) for tensor in window)
            losses, state = self(inputs, targets, state)
            total += losses[real].sum().item()
        loss = total / len(streams.tokens)
        scores = {"loss": loss, "perplexity": math.exp(min(loss, 700))}  # beyond that, exp overflows
        return scores | ({"bits_per_character": loss / math.log(2)} if unit == "char" else {})

    def _initialise(self, settings: Settings) -> None:
        if settings.init_scale is None:
            nn.init.uniform_(self.output_weight, -0.1, 0.1)
        else:
            for parameter in self.parameters():
                nn.init.uniform_(parameter, -settings.init_scale, settings.init_scale)
        # torch.nn's two biases only ever act as a sum, which would learn at twice the rate and count twice
        # in the clipped norm. The equations have one. (A GRU's second bias is a parameter in its own right.)
        if settings.cell != "gru":
            for name, parameter in self.recurrent.named_parameters():
                if name.startswith("bias_hh"):
                    parameter.requires_grad_(False).zero_()


def advance(layer: nn.Module, x: torch.Tensor, state: State) -> tuple[torch.Tensor, State]:
    """Call a recurrent layer with its state as a tuple, whatever the cell. An empty tuple means zeros."""
    outputs, final = layer(x, state[0] if len(state) == 1 else state or None)
    return outputs, final if isinstance(final, tuple) else (final,)


def _plain_cross_entropy(
    hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, targets: torch.Tensor
) -> torch.Tensor:
    return functional.cross_entropy(functional.linear(hidden, weight, bias), targets, reduction="none")
