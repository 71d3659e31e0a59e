"""Word and character features, bidirectional layers, and a CRF."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from cellwright import layers
from cellwright.data.batching import scoring_batches
from cellwright.data.spelling import Spelled
from cellwright.tasks.embedding import WordEmbedding
from cellwright.tasks.recurrent import recurrent_layers
from cellwright.tasks.settings.tag import Settings
from cellwright.tasks.tag.lexicon import Lexicon, Types
from cellwright.tasks.tag.tagset import Tagset

EMBEDDING_SIZE, CHARACTER_SIZE, FILTER_WIDTHS = 96, 24, (2, 3, 4, 5)
# A longer sentence is tagged in windows, which overlap by a margin on each side.
WINDOW, _MARGIN = 1000, 50
_TOKENS_AT_ONCE, _WORDS_AT_ONCE = 1 << 16, 1024


class Batch(NamedTuple):
    words: Tensor  # (time, batch)
    spelled: Spelled
    states: Tensor
    lengths: Tensor


class Scored(NamedTuple):
    """A batch of windows on a text. Arrays are (time, batch)."""

    scores: Tensor
    lengths: Tensor
    tokens: np.ndarray  # the position of each in the text
    kept: np.ndarray  # false in padding and margins


class Network(nn.Module):
    def __init__(self, settings: Settings, lexicon: Lexicon, tagset: Tagset) -> None:
        super().__init__()
        size, filters = (
            settings.embedding_size or EMBEDDING_SIZE,
            dict.fromkeys(FILTER_WIDTHS, settings.filters),
        )
        self.embedding = WordEmbedding(len(lexicon.words), len(lexicon.fixed), size)
        self.spelling = layers.WordEncoder(
            len(lexicon.alphabet), filters, CHARACTER_SIZE, settings.highway_layers
        )
        self.dropout = layers.Dropout(settings.dropout)
        self.recurrent = recurrent_layers(settings, size + self.spelling.output_size, bidirectional=True)
        self.output = nn.Linear(self.recurrent.output_size, len(tagset.states))
        self.crf = layers.CRF(len(tagset.states), tagset.allowed())

    def forward(self, batch: Batch) -> Tensor:
        """The loss of each sentence."""
        features = self.features(batch.words, batch.spelled)
        return self.crf(self.scores(features, batch.lengths), batch.states, batch.lengths)

    def features(self, words: Tensor, spelled: Spelled) -> Tensor:
        spellings = functional.embedding(spelled.rows, self.spelling(spelled.characters))
        return torch.cat([self.embedding(words), spellings], -1)

    def scores(self, features: Tensor, lengths: Tensor) -> Tensor:
        hidden, _ = self.recurrent(self.dropout(features), lengths=lengths)
        return self.output(self.dropout(hidden))

    def read(self, types: Types, words: np.ndarray, lengths: np.ndarray) -> Iterator[Scored]:
        """Score sentences that lie end to end. `words` are rows of `types`."""
        windows, device = _windows(lengths), self.output.weight.device
        ends = np.cumsum(windows[:, 1] - windows[:, 0])
        for group in np.split(windows, np.flatnonzero(np.diff(ends // _TOKENS_AT_ONCE)) + 1):
            if not len(group):
                continue
            offset = group[0, 0]
            distinct, rows = np.unique(words[offset : group[-1, 1]], return_inverse=True)
            features = self._features(types, distinct)
            for chosen in scoring_batches(group[:, 1] - group[:, 0]):
                start, stop, first_kept, stop_kept = group[chosen].T
                sizes = torch.from_numpy(stop - start).to(device)
                tokens = start + np.arange((stop - start).max())[:, None]
                kept, tokens = (first_kept <= tokens) & (tokens < stop_kept), np.minimum(tokens, stop - 1)
                x = functional.embedding(torch.from_numpy(rows[tokens - offset]).to(device), features)
                yield Scored(self.scores(x, sizes), sizes, tokens, kept)

    def decode(self, scored: Scored, states: np.ndarray) -> None:
        """Put a batch's best states in their places."""
        best = self.crf.decode(scored.scores, scored.lengths).cpu().numpy()
        states[scored.tokens[scored.kept]] = best[scored.kept]

    def _features(self, types: Types, distinct: np.ndarray) -> Tensor:
        device = self.output.weight.device
        spelled = torch.empty(len(distinct), self.spelling.output_size, device=device)
        sizes = np.count_nonzero(types.spellings[distinct], 1)
        for chosen in scoring_batches(sizes, 8 * _WORDS_AT_ONCE):
            characters = types.spellings[distinct[chosen], : sizes[chosen[0]]].astype(np.int64)
            spelled[chosen] = self.spelling(torch.from_numpy(characters).to(device))
        return torch.cat([self.embedding(torch.from_numpy(types.numbers[distinct]).to(device)), spelled], -1)


def _windows(lengths: np.ndarray) -> np.ndarray:
    """A row for each: its start and stop, and those of the part without margins."""
    ends, counts = np.cumsum(lengths), -(-lengths // WINDOW)
    first, last = np.repeat(ends - lengths, counts), np.repeat(ends, counts)
    starts = first + WINDOW * (np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts))
    stops = np.minimum(starts + WINDOW, last)
    return np.stack(
        [np.maximum(starts - _MARGIN, first), np.minimum(stops + _MARGIN, last), starts, stops], 1
    )
