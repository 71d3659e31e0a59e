"""Words read by their spelling: Kim, Jernite, Sontag and Rush (2016)."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from cellwright.layers.arguments import ShapeError, checked_size
from cellwright.scanning import scan


class Highway(nn.Module):
    """Layers of z = t * relu(Hy + b) + (1 - t) * y, with the gate t = sigmoid(Ty + c + gate_bias).

    A negative `gate_bias` makes each layer begin by carrying its input. Inputs are (..., size).
    """

    def __init__(self, size: int, num_layers: int = 1, gate_bias: float = -2.0) -> None:
        super().__init__()
        self.size, self.gate_bias = checked_size("size", size), gate_bias
        self.layers = nn.ModuleList(_HighwayLayer(size, gate_bias) for _ in range(num_layers))

    def forward(self, y: Tensor) -> Tensor:
        if y.shape[-1] != self.size:
            raise ShapeError(f"the input must be {self.size} wide; got the shape {tuple(y.shape)}")
        # A scan of one step, for the sake of its fused kernel.
        rows = y.reshape(-1, self.size)
        for layer in self.layers:
            _, rows = scan(layer, None, rows, steps=1)
        return rows.reshape(y.shape)


class _HighwayLayer(nn.Module):
    def __init__(self, size: int, gate_bias: float) -> None:
        super().__init__()
        self.transform, self.gate, self.gate_bias = nn.Linear(size, size), nn.Linear(size, size), gate_bias

    def forward(self, _: None, y: Tensor) -> Tensor:
        t = torch.sigmoid(self.gate(y) + self.gate_bias)
        return t * torch.relu(self.transform(y)) + (1 - t) * y


class WordEncoder(nn.Module):
    """Character embeddings, convolutions of several widths, the maximum over positions, and a highway.

    Takes character numbers shaped (..., positions), with 0 as padding after each word, and returns
    (..., output_size). A word is read as if endless padding followed it, so its vector does not depend on
    the rest of the batch.

    Args:
        characters: the size of the alphabet, padding included.
        filters: the number of filters of each width.

    Example:
        >>> encoder = WordEncoder(30, {2: 16, 3: 32})
        >>> vectors = encoder(torch.tensor([[5, 9, 4, 0], [7, 2, 8, 3]]))
    """

    def __init__(
        self, characters: int, filters: Mapping[int, int], embedding_size: int = 15, highway_layers: int = 1
    ) -> None:
        super().__init__()
        self.output_size, self._widest = checked_size("filters", sum(filters.values())), max(filters)
        self.embedding = nn.Embedding(characters, embedding_size, padding_idx=0)
        self.filters = _Filters(embedding_size, filters)
        self.highway = Highway(self.output_size, highway_layers)

    def forward(self, characters: Tensor) -> Tensor:
        return self.highway(self.pool(characters))

    def pool(self, characters: Tensor) -> Tensor:
        """The vectors before the highway."""
        words = characters.reshape(-1, characters.shape[-1]).T
        padded = functional.pad(words, (0, 0, 0, self._widest - 1))
        embedded = self.embedding(padded) * (padded != 0).unsqueeze(-1)
        windows = embedded.unfold(0, self._widest, 1)
        zeros = embedded.new_zeros(words.shape[1], self.output_size)  # what a window of padding scores
        # Lengths only save work. Without them, one word can be read within another scan's step.
        lengths = None if words.shape[1] == 1 else (words != 0).sum(0)
        # One segment: recomputing so wide a state would save little memory on words, and cost 40% in time.
        _, strongest = scan(
            self.filters, windows, zeros, has_output=True, lengths=lengths, recompute=sys.maxsize
        )
        bias = torch.cat([convolution.bias for convolution in self.filters.convolutions])
        return torch.tanh(strongest + bias).reshape(*characters.shape[:-1], self.output_size)


class _Filters(nn.Module):
    """The maximum as a recurrence, so that padding costs nothing and no position's scores are stored."""

    def __init__(self, embedding_size: int, filters: Mapping[int, int]) -> None:
        super().__init__()
        convolutions = [nn.Conv1d(embedding_size, count, width) for width, count in filters.items()]
        self.convolutions: Any = nn.ModuleList(convolutions)

    def forward(self, window: Tensor, strongest: Tensor) -> tuple[None, Tensor]:
        """`window` is shaped (words, embedding, width of the widest filter)."""
        weights = [convolution.weight for convolution in self.convolutions]
        weight = torch.cat([functional.pad(w, (0, window.shape[2] - w.shape[2])) for w in weights])
        return None, torch.maximum(strongest, functional.linear(window.flatten(1), weight.flatten(1)))
