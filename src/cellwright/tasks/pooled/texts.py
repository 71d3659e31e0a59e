"""From a text to a vector for each of its tokens."""

import math
import re
import unicodedata
from array import array
from collections import Counter
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from cellwright import layers
from cellwright.data.batching import fingerprint
from cellwright.data.spelling import PADDING, Alphabet, Spelled
from cellwright.data.spool import TokenSequences
from cellwright.data.vectors import Vectors
from cellwright.tasks.embedding import WordEmbedding, pretrained
from cellwright.tasks.pooled.coding import MOST_STEPS, Inputs, check_steps
from cellwright.tasks.settings.supervised import Settings
from cellwright.tasks.spelling import Speller

# Thai and Lao, Tibetan and Myanmar, Khmer, kana, and the Chinese characters.
_UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3005-\u30ff\u31f0-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
_LETTER = rf"[^\W{_UNSPACED}]"
# \w leaves out the marks that many scripts write their vowels with.
_MARKS = "".join(c for c in map(chr, range(0x300, 0x2100)) if unicodedata.category(c).startswith("M"))
TOKEN = re.compile(rf"{_LETTER}+(?:[{_MARKS}\u200c\u200d]+{_LETTER}*)*|\S")

UNKNOWN = 0
_EMBEDDING_SIZE = 64
_GRAM = 4  # characters, the marks at a word's ends among them
_MOST_GRAMS = 1 << 14
_MOST_TALLY_WEIGHTS, _WIDEST_TALLY = 1 << 21, 32
_USUAL_LENGTH = 16
_MULTIPLIER, _MODULUS = 1_000_003, 2**31 - 1  # of the hashes; stored runs depend on them


def tokenize(text: str) -> list[str]:
    """Case-folded words, single marks of punctuation, and single characters of scripts without spaces."""
    text = unicodedata.normalize("NFKC", text).casefold()
    if len(text) <= MOST_STEPS:
        return TOKEN.findall(text)
    return [match[0] for match in islice(TOKEN.finditer(text), MOST_STEPS + 1)]


def _as_token(word: str) -> str | None:
    """A word of a file of vectors is of use only if it is one token."""
    tokens = tokenize(word)
    return tokens[0] if len(tokens) == 1 else None


class Texts(TokenSequences):
    def __init__(self) -> None:
        super().__init__()
        self.fingerprints = array("q")

    def put(self, content: str) -> int:
        tokens = tokenize(content)
        check_steps(len(tokens), MOST_STEPS, "tokens")
        self.add(tokens)
        self.fingerprints.append(fingerprint(" ".join(tokens)))
        return len(tokens)


class TextBatch(NamedTuple):
    words: Tensor  # (time, batch)
    spelled: Spelled
    lengths: Tensor


def hash_tables(counts: list[int], outputs: int) -> dict[str, int]:
    """The fields of a TextCoding that suit words with these counts."""
    trained = len(counts) + 1
    tally = min(max(sum(counts), 2 * trained), _MOST_TALLY_WEIGHTS // min(outputs, _WIDEST_TALLY))
    return {"grams": min(4 * trained, _MOST_GRAMS) - 1, "tally": tally, "start": trained}


@dataclass
class TextCoding:
    words: list[str]  # numbered from 1
    counts: list[int]  # of the words seen in training; the others have only a pretrained vector
    characters: str
    grams: int  # hash buckets for runs of characters
    tally: int  # and for words and pairs
    start: int  # the number that stands before a text's first word, in its first pair

    @classmethod
    def fit(
        cls, texts: Texts, held_out: np.ndarray, settings: Settings, outputs: int, earlier: Self | None = None
    ) -> Self:
        """An `earlier` coding keeps the numbers of its trained words and its characters."""
        types, counts = texts.numbering.types(), texts.counts(without=held_out)
        characters, seen = (
            Alphabet.build(types, counts).characters,
            dict(zip(types, counts.tolist(), strict=True)),
        )
        known = dict(zip(earlier.words, earlier.counts, strict=False)) if earlier else {}
        new = (word for word, count in Counter(seen).most_common() if count >= settings.min_count)
        room = max(settings.max_vocabulary - 1 - len(known), 0)
        words = [*known, *islice((word for word in new if word not in known), room)]
        totals = [known.get(word, 0) + seen.get(word, 0) for word in words]
        tables = hash_tables(totals, outputs)
        if not earlier:
            return cls(words, totals, characters, **tables)
        # A table that grows by a whole factor can repeat its rows, so that every hash finds its old one.
        grams, tally = (
            max(tables[name] // (old := getattr(earlier, name)), 1) * old for name in ("grams", "tally")
        )
        words, characters_in_order = (
            list(dict.fromkeys(each)) for each in (words + earlier.words, earlier.characters + characters)
        )
        return cls(words, totals, "".join(characters_in_order), grams, tally, earlier.start)

    def with_vectors(self, settings: Settings) -> tuple["TextCoding", Vectors | None]:
        """With the words that have only a vector in the file that the settings name, if they name one."""
        trained = self.words[: len(self.counts)]
        vectors = pretrained(settings, ["<unk>", *trained], as_token=_as_token)
        return replace(self, words=trained + vectors.other_words) if vectors else self, vectors

    def as_json(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def describe(self) -> str:
        return f"vocabulary of {len(self.counts):,}"

    def store(self) -> Texts:
        return Texts()

    def inputs(self, store: Texts) -> Inputs:
        types = store.numbering.types() or [""]  # padding is the first type
        numbers = np.array([self.numbers.get(token, UNKNOWN) for token in types])
        spellings = self.speller.spell(types)

        def batch(indices: np.ndarray, training: bool) -> TextBatch:
            tokens, lengths = store.padded(indices)
            spelled = Spelled.of(tokens, spellings)
            return TextBatch(torch.from_numpy(numbers[tokens]), spelled, torch.from_numpy(lengths))

        return Inputs(store.lengths(), batch)

    def encoder(self, settings: Settings, outputs: int) -> "TextEncoder":
        return TextEncoder(settings, self, outputs)

    @cached_property
    def numbers(self) -> dict[str, int]:
        return {word: number for number, word in enumerate(self.words, 1)}

    @cached_property
    def speller(self) -> Speller:
        return Speller(Alphabet(self.characters))


class TextEncoder(nn.Module):
    """A word's vector is its own plus those of its runs of four characters, which new words have too.

    Beside the recurrent layers, a tally adds up scores for each word and each pair of neighbours. Runs and
    pairs are hashed into tables, so that their number is bounded.
    """

    mean_weight = 0.0
    hidden_chance: Tensor

    def __init__(self, settings: Settings, coding: TextCoding, outputs: int) -> None:
        super().__init__()
        self.output_size = size = settings.embedding_size or _EMBEDDING_SIZE
        trained, width = len(coding.counts) + 1, min(outputs, _WIDEST_TALLY)
        self.coding = coding
        self.words = WordEmbedding(trained, len(coding.words) + 1 - trained, size)
        deviation = 0.0 if settings.vectors else 0.1  # pretrained vectors start undisturbed
        self.grams = nn.Parameter(torch.randn(coding.grams + 1, size) * deviation)
        self.grams.detach()[0] = 0
        self.tally = nn.Parameter(torch.zeros(coding.tally + 1, width))
        self.widen = nn.Identity() if width == outputs else nn.Linear(width, outputs, bias=False)
        self.dropout = layers.Dropout(settings.dropout)
        rarity = 10 * settings.word_dropout
        chance = (rarity / (rarity + torch.tensor([1.0, *coding.counts]))).clamp(min=settings.word_dropout)
        self.register_buffer("hidden_chance", chance, persistent=False)

    def forward(self, batch: TextBatch) -> tuple[Tensor, Tensor]:
        words = batch.words
        if self.training:
            # A word with only a pretrained vector is hidden as often as one that was seen once.
            chance = self.hidden_chance[words.where(words < len(self.hidden_chance), UNKNOWN)]
            words = words * (torch.rand(words.shape, device=words.device) >= chance)
        x = self.words(words) + functional.embedding(
            batch.spelled.rows, self._spelled(batch.spelled.characters)
        )
        return self.dropout(x), self._tallied(words, batch.lengths)

    def inherit(self, earlier: Self) -> None:
        """A new word starts from the vector that it had: a pretrained one, or that of unknown words."""
        numbers = [UNKNOWN, *(earlier.coding.numbers.get(word, UNKNOWN) for word in self.coding.words)]
        vectors, trained = earlier.words(torch.tensor(numbers)), len(self.words.weight)
        self.words.weight.copy_(vectors[:trained])
        self.words.fixed.copy_(vectors[trained:])
        for own, old in (self.grams, earlier.grams), (self.tally, earlier.tally):
            own[1:, : old.shape[1]] = old[1:].repeat((len(own) - 1) // (len(old) - 1), 1)
        if isinstance(self.widen, nn.Linear):
            widened = earlier.widen(torch.eye(earlier.tally.shape[1])).T
            self.widen.weight[: len(widened), : widened.shape[1]] = widened

    def _spelled(self, characters: Tensor) -> Tensor:
        padded = functional.pad(characters, (0, _GRAM))
        hashed = torch.zeros_like(characters)
        for start in range(_GRAM):
            run = padded[:, start : start - _GRAM]
            hashed = hashed + run * pow(_MULTIPLIER, _GRAM - 1 - start, _MODULUS)
        present = run != PADDING
        present[:, 0] = True  # the only run of a word of one character
        return _bag(hashed % _MODULUS, present, self.grams) * present.sum(1, keepdim=True).rsqrt()

    def _tallied(self, words: Tensor, lengths: Tensor) -> Tensor:
        trained = self.words.weight.shape[0]
        words = words.where(words < trained, UNKNOWN).T
        before = functional.pad(words, (1, 0), value=self.coding.start)[:, :-1]
        present = torch.arange(words.shape[1], device=words.device) < lengths[:, None]
        hashed = torch.cat([words, ((before + 1) * _MULTIPLIER + words) * 7919], 1)
        total = _bag(hashed, present.repeat(1, 2), self.tally)
        return self.widen(total * math.sqrt(_USUAL_LENGTH) * lengths.clamp(min=1).rsqrt()[:, None])


def _bag(hashed: Tensor, present: Tensor, table: Tensor) -> Tensor:
    """For each row of hashes, the sum of the table's entries for those that are present. Entry 0 is zeros."""
    entries = (hashed % (table.shape[0] - 1) + 1) * present
    if torch.compiler.is_exporting():  # a bag would become a loop over the rows
        return (table[entries] * present.unsqueeze(2)).sum(1)
    unlearnt = 0 if torch.is_grad_enabled() else None  # adding it is several times quicker than skipping it
    return functional.embedding_bag(entries, table, mode="sum", sparse=True, padding_idx=unlearnt)
