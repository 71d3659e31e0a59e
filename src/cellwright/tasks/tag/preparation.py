"""From tagged files to a task."""

import math
from dataclasses import replace

import numpy as np

from cellwright.data.batching import hold_out
from cellwright.data.columns import ColumnFile
from cellwright.errors import InputError
from cellwright.tasks.embedding import pretrained
from cellwright.tasks.model import Earlier, Files, Prepared
from cellwright.tasks.settings.tag import Settings
from cellwright.tasks.tag.lexicon import Lexicon
from cellwright.tasks.tag.tagset import Tagset
from cellwright.tasks.tag.task import TaggedText, TaggingTask

LONGEST_PIECE = 250  # of a sentence in training
MOST_TAGS = 3000

_MOST_BATCH_TOKENS, _FEWEST_STEPS_PER_EPOCH, _SMALLEST_BATCH = 1000, 100, 4
_ENOUGH_STEPS, _FEWEST_EPOCHS, _MOST_EPOCHS = 6000, 3, 30


def prepare(files: Files, settings: Settings, given: set[str], earlier: Earlier | None) -> Prepared:
    stored, resuming = (earlier.schema, earlier.resuming) if earlier else ({}, False)
    text, columns = TaggedText(), (settings.word_column, settings.tag_column)
    sources = [ColumnFile(path, files.encoding, *columns) for path in (files.train, files.valid) if path]
    train = text.extend(sources[0].tagged(LONGEST_PIECE))
    known_tags = Tagset(**stored["tagset"]) if stored else None
    tagset = known_tags if known_tags and resuming else _tagset(sources[0], text, train, known_tags)
    if files.valid:
        valid = text.extend(sources[1].tagged(LONGEST_PIECE, strict=sources[1].layout.width != 2))
        tagset.check_shared(files.valid, _tags_in(text, valid))
    elif len(train) == 1:
        raise InputError(
            f"{files.train}: has one sentence; put empty lines between sentences, or give --valid"
        )
    else:
        groups = text.fingerprints() if not resuming or stored["groups_copies"] else None
        train, valid = hold_out(np.zeros(len(train)), settings.seed, groups)
    counts, shares_text = text.words.counts(without=valid), not len(valid)
    valid = train if shares_text else valid

    lexicon = Lexicon.build(text.words.numbering.types(), counts, settings.min_count, settings.max_vocabulary)
    if stored:
        known = Lexicon(**stored["lexicon"])
        lexicon = known if resuming else known.extended(lexicon)
    if vectors := pretrained(settings, lexicon.words):
        settings = replace(settings, embedding_size=vectors.size)
        lexicon = Lexicon(lexicon.words, vectors.other_words, lexicon.alphabet.characters)
    settings = _fitted(settings, given, len(train), int(counts.sum()))

    source = sources[0]
    summary = (
        f"{len(train):,} training sentences of {counts.sum():,} tokens, {len(valid):,} for validation; "
        f"words from column {source.word_index() + 1}, "
        f"{len(tagset.tags):,} tags from column {source.tag_index() + 1}"
    )
    notes = [
        tagset.describe(),
        "all sentences are the same, so validation repeats them" * shares_text,
        vectors.describe() if vectors else "",
        _doubt_first_row(source, text),
        *(source.describe_titles() for source in sources),
    ]
    schema = {
        "lexicon": lexicon.as_json(),
        "tagset": tagset.as_json(),
        "file": {"conllu": source.layout.conllu, "columns": source.layout.width},
        "groups_copies": True,
    }
    task = TaggingTask(settings, lexicon, tagset, text, (train, valid), counts, vectors)
    return Prepared(
        task, settings, stored if resuming else schema, "; ".join(filter(None, [summary, *notes]))
    )


def _doubt_first_row(source: ColumnFile, text: TaggedText) -> str:
    """A header with unusual names can look like any other row."""
    if source.layout.names or text.tags.counts()[0] > 1:
        return ""
    return (
        f"only the first row is tagged {text.tags.numbering.types()[0][:40]!r}: "
        "if it is a header, give its names to --word-column and --tag-column"
    )


def _tags_in(text: TaggedText, sentences: np.ndarray) -> set[str]:
    names = text.tags.numbering.types()
    return {names[tag] for _, tags, _ in text.blocks(sentences) for tag in np.unique(tags).tolist()}


def _tagset(source: ColumnFile, text: TaggedText, sentences: np.ndarray, earlier: Tagset | None) -> Tagset:
    tags, column = text.tags.numbering.types(), f"{source.path}: column {source.tag_index() + 1}"
    if len(tags) < 2:
        raise InputError(
            f"{column} holds only the tag {''.join(tags)!r}; give two or more, or check --tag-column"
        )
    if len(tags) > MOST_TAGS:
        raise InputError(
            f"{column} holds {len(tags):,} tags, and the limit is {MOST_TAGS:,}; check --tag-column"
        )
    return Tagset.build(tags, (block[1:] for block in text.blocks(sentences)), earlier)


def _fitted(settings: Settings, given: set[str], sentences: int, tokens: int) -> Settings:
    if "batch_size" not in given:
        # Few or long sentences need smaller batches, or an epoch holds too few updates to learn from.
        fitting = min(sentences // _FEWEST_STEPS_PER_EPOCH, _MOST_BATCH_TOKENS * sentences // tokens)
        settings = replace(settings, batch_size=min(settings.batch_size, max(fitting, _SMALLEST_BATCH)))
    if "epochs" not in given:
        fitting = round(_ENOUGH_STEPS / math.ceil(sentences / settings.batch_size))
        settings = replace(settings, epochs=min(max(fitting, _FEWEST_EPOCHS), _MOST_EPOCHS))
    return settings
