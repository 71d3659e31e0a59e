"""From text files to a task."""

import math
from dataclasses import replace

import numpy as np
import torch

from cellwright.data.corpus import Corpus
from cellwright.data.passages import Split, hold_out_end
from cellwright.data.spelling import Alphabet
from cellwright.data.streams import Streams
from cellwright.data.vocabulary import UNKNOWN, Vocabulary
from cellwright.errors import InputError
from cellwright.tasks.embedding import pretrained
from cellwright.tasks.lm.lexicon import Lexicon, Reader, Text
from cellwright.tasks.lm.scaling import scaled
from cellwright.tasks.lm.softmax import cluster_count
from cellwright.tasks.lm.task import LanguageTask
from cellwright.tasks.model import Earlier, Files, Prepared
from cellwright.tasks.settings.lm import Settings

_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.1, 100_000
_SHORTEST_VALIDATION_STREAM = 2000
_LARGEST_FULL_SOFTMAX = 50_000
SCORED_AT_ONCE = 1024


def scoring_text(corpus: Corpus, lexicon: Lexicon, count: int) -> Text:
    return Text(Streams(corpus.ids, count, math.ceil(SCORED_AT_ONCE / count)), Reader(lexicon, corpus.types))


def prepare(files: Files, settings: Settings, given: set[str], earlier: Earlier | None) -> Prepared:
    resumed = earlier.schema if earlier and earlier.resuming else None
    (train, valid, shares_text), digests = _read(files, settings, not resumed or resumed["groups_copies"])
    if resumed:
        lexicon = Lexicon.from_json(resumed)
    else:
        if settings.auto and not earlier and "min_count" not in given and _has_closed_vocabulary(train):
            settings = replace(settings, min_count=1)
        lexicon = _lexicon(train, settings, earlier and Lexicon.from_json(earlier.schema))
    vocabulary = lexicon.vocabulary
    if len(vocabulary) <= 2:
        raise InputError(
            f"{files.train}: no token occurs {settings.min_count} times; "
            "give more text, a lower --min-count, or --unit char"
        )
    if vectors := pretrained(settings, vocabulary.tokens, most_others=0):
        settings = replace(settings, embedding_size=vectors.size)
    if "softmax" not in given and not earlier:
        large = len(vocabulary) > _LARGEST_FULL_SOFTMAX and not ("tied" in given and settings.tied)
        settings = replace(settings, softmax="two-level" if large else "full")
    settings = scaled(settings, len(train), len(vocabulary), given, inherited=earlier is not None)

    valid_count = min(settings.batch_size, 1 + len(valid) // _SHORTEST_VALIDATION_STREAM)
    text = Text(Streams(train.ids, settings.batch_size, settings.unroll), Reader(lexicon, train.types))
    counts = torch.from_numpy(np.bincount(vocabulary.encode(train.types), train.counts(), len(vocabulary)))
    task = LanguageTask(settings, lexicon, text, scoring_text(valid, lexicon, valid_count), counts, vectors)
    notes = [
        _describe(train, valid, vocabulary, settings),
        vectors.describe() if vectors else "",
        "too few lines differ to hold some out, so validation repeats the training text" * shares_text,
    ]
    schema = resumed or lexicon.as_json() | {"groups_copies": True}
    return Prepared(task, settings, schema, "; ".join(filter(None, notes)), digests)


def _has_closed_vocabulary(train: Corpus) -> bool:
    """Whether <unk> stands for the rare words already, so that the few left would teach nothing about it."""
    counts = train.counts()
    return UNKNOWN in train.types and counts[train.types.index(UNKNOWN)] > 100 * np.sum(counts == 1)


def _lexicon(train: Corpus, settings: Settings, earlier: Lexicon | None) -> Lexicon:
    counts = train.counts()
    vocabulary = Vocabulary.build(train.types, counts, settings.min_count, settings.max_vocabulary)
    alphabet = Alphabet.build(train.types, counts) if settings.spelling else None
    if earlier is None:
        return Lexicon(vocabulary, alphabet)
    # Known tokens keep their numbers, and so their places in a two-level softmax.
    tokens = dict.fromkeys([*earlier.vocabulary.tokens, *vocabulary.tokens])
    clusters = earlier.clusters or cluster_count(len(earlier.vocabulary))
    alphabet = alphabet and earlier.alphabet and alphabet.joined(earlier.alphabet)
    return Lexicon(Vocabulary(list(tokens)), alphabet, clusters if settings.softmax == "two-level" else None)


def _read(files: Files, settings: Settings, groups_copies: bool) -> tuple[Split, dict[str, str]]:
    text = Corpus.read(files.train, settings.unit, files.encoding)
    if files.valid is not None:
        valid = Corpus.read(files.valid, settings.unit, files.encoding)
        return Split(text, valid), {"train": text.sha256, "valid": valid.sha256}
    held_out = min(int(len(text) * _HELD_OUT_SHARE), _MOST_HELD_OUT)
    if held_out == 0:
        raise InputError(
            f"{files.train}: {len(text)} tokens are too few to hold some out; give more, or --valid"
        )
    if groups_copies:
        return hold_out_end(text, held_out, settings.unit), {"train": text.sha256}
    return Split(*text.split(len(text) - held_out)), {"train": text.sha256}


def _describe(train: Corpus, valid: Corpus, vocabulary: Vocabulary, settings: Settings) -> str:
    unknown = vocabulary.count_unknown(valid) / len(valid)
    advice = "; --unit char may suit this text better" if settings.unit == "word" and unknown > 0.25 else ""
    return (
        f"{len(train):,} training tokens, vocabulary of {len(vocabulary):,}; "
        f"{len(valid):,} validation tokens, {unknown:.1%} of them unknown{advice}"
    )
