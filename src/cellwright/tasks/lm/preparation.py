"""From text files to a task."""

import math
from dataclasses import replace

from cellwright.data.corpus import Corpus
from cellwright.data.spelling import Alphabet
from cellwright.data.streams import Streams
from cellwright.data.vocabulary import Vocabulary
from cellwright.errors import InputError
from cellwright.tasks.embedding import pretrained
from cellwright.tasks.lm.lexicon import Lexicon, Reader, Text
from cellwright.tasks.lm.task import LanguageTask
from cellwright.tasks.model import Files, Prepared
from cellwright.tasks.settings.lm import Settings

_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.1, 100_000
_FEWEST_STEPS_PER_EPOCH, _SMALLEST_BATCH = 100, 4
_SHORTEST_VALIDATION_STREAM = 2000
_LARGEST_FULL_SOFTMAX = 50_000
SCORED_AT_ONCE = 1024


def scoring_text(corpus: Corpus, lexicon: Lexicon, count: int) -> Text:
    return Text(Streams(corpus.ids, count, math.ceil(SCORED_AT_ONCE / count)), Reader(lexicon, corpus.types))


def prepare(files: Files, settings: Settings, given: set[str]) -> Prepared:
    train, valid, digests = _read(files, settings)
    counts = train.counts()
    vocabulary = Vocabulary.build(train.types, counts, settings.min_count, settings.max_vocabulary)
    if len(vocabulary) <= 2:
        raise InputError(
            f"{files.train}: no token occurs {settings.min_count} times; "
            "give more text, a lower --min-count, or --unit char"
        )
    lexicon = Lexicon(vocabulary, Alphabet.build(train.types, counts) if settings.spelling else None)
    if vectors := pretrained(settings, vocabulary.tokens, most_others=0):
        settings = replace(settings, embedding_size=vectors.size)
    if "batch_size" not in given:
        # A short text needs smaller batches, or its epochs hold too few updates to learn from.
        fitting = len(train) // (settings.unroll * _FEWEST_STEPS_PER_EPOCH)
        settings = replace(settings, batch_size=min(settings.batch_size, max(fitting, _SMALLEST_BATCH)))
    if "softmax" not in given:
        large = len(vocabulary) > _LARGEST_FULL_SOFTMAX and not ("tied" in given and settings.tied)
        settings = replace(settings, softmax="two-level" if large else "full")

    valid_count = min(settings.batch_size, 1 + len(valid) // _SHORTEST_VALIDATION_STREAM)
    text = Text(Streams(train.ids, settings.batch_size, settings.unroll), Reader(lexicon, train.types))
    task = LanguageTask(settings, lexicon, text, scoring_text(valid, lexicon, valid_count), vectors)
    summary = _describe(train, valid, vocabulary, settings) + (f"; {vectors.describe()}" if vectors else "")
    return Prepared(task, settings, lexicon.as_json(), summary, digests)


def _read(files: Files, settings: Settings) -> tuple[Corpus, Corpus, dict[str, str]]:
    text = Corpus.read(files.train, settings.unit, files.encoding)
    if files.valid is not None:
        valid = Corpus.read(files.valid, settings.unit, files.encoding)
        return text, valid, {"train": text.sha256, "valid": valid.sha256}
    held_out = min(int(len(text) * _HELD_OUT_SHARE), _MOST_HELD_OUT)
    if held_out == 0:
        raise InputError(
            f"{files.train}: {len(text)} tokens are too few to hold some out; give more, or --valid"
        )
    return *text.split(len(text) - held_out), {"train": text.sha256}


def _describe(train: Corpus, valid: Corpus, vocabulary: Vocabulary, settings: Settings) -> str:
    unknown = vocabulary.count_unknown(valid) / len(valid)
    advice = "; --unit char may suit this text better" if settings.unit == "word" and unknown > 0.25 else ""
    return (
        f"{len(train):,} training tokens, vocabulary of {len(vocabulary):,}; "
        f"{len(valid):,} validation tokens, {unknown:.1%} of them unknown{advice}"
    )
