"""Tagging as the training loop sees it."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import nn

from cellwright.data.batching import fingerprint
from cellwright.data.spelling import Spelled
from cellwright.data.spool import Numbering, TokenSequences
from cellwright.data.vectors import Vectors
from cellwright.tasks.examples import ExampleTask
from cellwright.tasks.settings.tag import Settings
from cellwright.tasks.tag.lexicon import Lexicon, Preprocessing
from cellwright.tasks.tag.network import Batch, Network
from cellwright.tasks.tag.scoring import Tally
from cellwright.tasks.tag.tagset import Tagset
from cellwright.training.task import Outcome, State

_SENTENCES_AT_ONCE = 4096
_RARITY = 10  # a word seen once is dropped with odds of this many times --word-dropout


class TaggedText:
    """Sentences and their tags, which spill to disk."""

    def __init__(self) -> None:
        self.words, self.tags = TokenSequences(), TokenSequences()

    def extend(self, sentences: Iterable[tuple[list[str], list[str]]]) -> np.ndarray:
        """Returns their indices."""
        first = len(self.words)
        for words, tags in sentences:
            self.words.add(words)
            self.tags.add(tags)
        return np.arange(first, len(self.words))

    def fingerprints(self) -> np.ndarray:
        """Equal for sentences that differ at most in their tags and in letter case."""
        folded = Numbering()([word.casefold() for word in self.words.numbering.types()])
        return np.array([fingerprint(folded[self.words[i]].tobytes()) for i in range(len(self.words))])

    def joined(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The words and the tags of some sentences, end to end, and their lengths."""
        words, tags = ([each[index] for index in indices.tolist()] for each in (self.words, self.tags))
        return np.concatenate(words), np.concatenate(tags), np.array([*map(len, words)])

    def blocks(self, indices: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        return (
            self.joined(indices[i : i + _SENTENCES_AT_ONCE])
            for i in range(0, len(indices), _SENTENCES_AT_ONCE)
        )


class TaggingTask(ExampleTask):
    item_name, criterion = "tokens", "error"

    def __init__(
        self,
        settings: Settings,
        lexicon: Lexicon,
        tagset: Tagset,
        text: TaggedText,
        split: tuple[np.ndarray, np.ndarray],
        counts: np.ndarray,
        vectors: Vectors | None,
    ) -> None:
        """`split` is the training and validation sentences, and `counts` is of each type in the former."""
        train, self._valid = split
        super().__init__(settings, train, text.words.lengths()[train])
        self.settings, self.lexicon, self.tagset, self._text, self._vectors = (
            settings,
            lexicon,
            tagset,
            text,
            vectors,
        )
        self._types, self._tags = (
            Preprocessing(lexicon).read(text.words.numbering.types()),
            text.tags.numbering.types(),
        )
        self._encode = tagset.encoder(self._tags)
        seen, odds = np.bincount(self._types.numbers, counts), _RARITY * settings.word_dropout
        self._drop_rates = np.maximum(settings.word_dropout, odds / (odds + np.maximum(seen, 1)))

    def build_model(self) -> Network:
        network = Network(self.settings, self.lexicon, self.tagset)
        if self._vectors:
            network.embedding.start_from(self._vectors)
        return network

    def training_batch(self, indices: np.ndarray) -> Batch:
        types, tags, lengths = self._text.joined(indices)
        words = self._types.numbers[types]
        words[torch.rand(len(words)).numpy() < self._drop_rates[words]] = 0
        # Padding repeats a sentence's last token, which adds no word to spell.
        tokens = np.cumsum(lengths) - lengths + np.minimum(np.arange(lengths.max())[:, None], lengths - 1)
        return Batch(
            torch.from_numpy(words[tokens]),
            Spelled.of(types[tokens], self._types.spellings),
            torch.from_numpy(self._encode(tags, lengths)[tokens]),
            torch.from_numpy(lengths),
        )

    def outcome(self, model: nn.Module, batch: Batch, state: State) -> Outcome:
        total, sentences = model(batch).sum(), len(batch.lengths)
        return Outcome(total / sentences, sentences, total.item(), int(batch.lengths.sum()))

    def validate(self, model: Network) -> dict[str, float]:
        tally, loss, counted = Tally(bool(self.tagset.scheme), self.tagset.outside), 0.0, 0
        for words, tags, lengths in self._text.blocks(self._valid):
            true, predicted = self._encode(tags, lengths), np.zeros(len(words), int)
            for scored in model.read(self._types, words, lengths):
                model.decode(scored, predicted)
                # A sentence with a tag that training never showed has no likelihood, but does count as wrong.
                states = torch.from_numpy(true[scored.tokens]).to(scored.scores.device)
                sizes = scored.lengths * (states >= 0).all(0)
                loss, counted = (
                    loss + model.crf(scored.scores, states, sizes).sum().item(),
                    counted + int(sizes.sum()),
                )
            tally.add(
                [self._tags[tag] for tag in tags.tolist()], self.tagset.write(predicted, lengths), lengths
            )
        scores = {name: score for name, score in tally.scores().items() if name in ("f1", "accuracy")}
        return {"loss": loss / max(counted, 1), **scores, "error": 1 - scores.get("f1", scores["accuracy"])}
