"""From a text to a vector for each of its tokens."""

import math
import re
import unicodedata
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from cellwright import layers
from cellwright.data.spelling import PADDING, Alphabet, Spelled
from cellwright.data.spool import TokenSequences
from cellwright.data.vectors import Vectors
from cellwright.tasks.classify.coding import MOST_STEPS, Inputs, check_steps
from cellwright.tasks.embedding import WordEmbedding, pretrained
from cellwright.tasks.settings.classify import Settings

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
    def put(self, content: str, place: str) -> int:
        tokens = tokenize(content)
        check_steps(len(tokens), MOST_STEPS, "tokens", place)
        self.add(tokens)
        return len(tokens)


class TextBatch(NamedTuple):
    words: Tensor  # (time, batch)
    spelled: Spelled
    lengths: Tensor


@dataclass
class TextCoding:
    words: list[str]  # numbered from 1
    counts: list[int]  # of the words seen in training; the others have only a pretrained vector
    characters: str

    @classmethod
    def fit(cls, texts: Texts, held_out: np.ndarray, settings: Settings) -> tuple[Self, Vectors | None]:
        types, counts = texts.numbering.types(), texts.counts(without=held_out)
        kept = min(np.count_nonzero(counts >= settings.min_count), settings.max_vocabulary - 1)
        order = np.argsort(-counts, kind="stable")[:kept]
        words = [types[number] for number in order]
        if vectors := pretrained(settings, ["<unk>", *words], as_token=_as_token):
            words += vectors.other_words
        return cls(words, counts[order].tolist(), Alphabet.build(types, counts).characters), vectors

    def as_json(self) -> dict[str, Any]:
        return {"words": self.words, "counts": self.counts, "characters": self.characters}

    def store(self) -> Texts:
        return Texts()

    def inputs(self, store: Texts) -> Inputs:
        types = store.numbering.types() or [""]  # padding is the first type
        numbers = np.array([self._numbers.get(token, UNKNOWN) for token in types])
        spellings = self._alphabet.spell(types)

        def batch(indices: np.ndarray, training: bool) -> TextBatch:
            tokens, lengths = store.padded(indices)
            spelled = Spelled.of(tokens, spellings)
            return TextBatch(torch.from_numpy(numbers[tokens]), spelled, torch.from_numpy(lengths))

        return Inputs(store.lengths(), batch)

    def encoder(self, settings: Settings, classes: int) -> "TextEncoder":
        return TextEncoder(settings, self, classes)

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {word: number for number, word in enumerate(self.words, 1)}

    @cached_property
    def _alphabet(self) -> Alphabet:
        return Alphabet(self.characters)


class TextEncoder(nn.Module):
    """A word's vector is its own plus those of its runs of four characters, which new words have too.

    Beside the recurrent layers, a tally adds up scores for each word and each pair of neighbours. Runs and
    pairs are hashed into tables, so that their number is bounded.
    """

    mean_weight = 0.0
    hidden_chance: Tensor

    def __init__(self, settings: Settings, coding: TextCoding, classes: int) -> None:
        super().__init__()
        self.output_size = size = settings.embedding_size or _EMBEDDING_SIZE
        trained, width = len(coding.counts) + 1, min(classes, _WIDEST_TALLY)
        self.words = WordEmbedding(trained, len(coding.words) + 1 - trained, size)
        deviation = 0.0 if settings.vectors else 0.1  # pretrained vectors start undisturbed
        self.grams = nn.Parameter(torch.randn(min(4 * trained, _MOST_GRAMS), size) * deviation)
        self.grams.detach()[0] = 0
        entries = min(max(sum(coding.counts), 2 * trained), _MOST_TALLY_WEIGHTS // width)
        self.tally = nn.Parameter(torch.zeros(entries + 1, width))
        self.widen = nn.Identity() if width == classes else nn.Linear(width, classes, bias=False)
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
        before = functional.pad(words, (1, 0), value=trained)[:, :-1]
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
