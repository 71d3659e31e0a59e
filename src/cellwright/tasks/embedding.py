"""Word embeddings that may begin from pretrained vectors."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from cellwright.data.vectors import Vectors, read_vectors
from cellwright.errors import require
from cellwright.tasks.settings.base import TextSettings

MOST_FIXED_WORDS = 50_000


def pretrained(
    settings: TextSettings,
    words: Sequence[str],
    most_others: int = MOST_FIXED_WORDS,
    as_token: Callable[[str], str | None] = str,
) -> Vectors | None:
    """The vectors that the settings name, if any. Their size becomes the embedding's."""
    if settings.vectors is None:
        return None
    vectors = read_vectors(Path(settings.vectors), words, most_others, as_token, settings.embedding_size)
    fits = settings.embedding_size in (None, vectors.size)
    require(fits, "embedding_size", settings.embedding_size, f"{vectors.size}, the size of the vectors")
    return vectors


def start_from(weight: Tensor, vectors: np.ndarray) -> None:
    """Copy the rows that are not NaN, and draw the others with the same spread."""
    given = torch.from_numpy(vectors)
    found = ~given[:, 0].isnan()
    weight.detach().normal_(0, float(given[found].square().mean().sqrt()))[found] = given[found]


class WordEmbedding(nn.Module):
    """Numbers below `trained` have rows that learn. The `fixed` ones after them are words that training
    never shows, and which keep their pretrained vectors."""

    def __init__(self, trained: int, fixed: int, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(trained, size) * 0.1)
        self.fixed = nn.Parameter(torch.zeros(fixed, size), requires_grad=False)

    def start_from(self, vectors: Vectors) -> None:
        start_from(self.weight, vectors.known)
        self.fixed.copy_(torch.from_numpy(vectors.others))

    def forward(self, words: Tensor) -> Tensor:
        trained = len(self.weight)
        embedded = functional.embedding(words.clamp(max=trained - 1), self.weight, sparse=True)
        if not len(self.fixed):
            return embedded
        return embedded.where((words < trained).unsqueeze(-1), self.fixed[(words - trained).clamp(min=0)])
