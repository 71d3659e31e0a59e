"""From tagged files to a task."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cellwright.data.batching import hold_out
from cellwright.data.tagged import ColumnFile, Request, SlashFile, Source, open_tagged
from cellwright.errors import InputError
from cellwright.tasks.embedding import pretrained
from cellwright.tasks.model import Earlier, Files, Prepared
from cellwright.tasks.settings.tag import Settings
from cellwright.tasks.tag.lexicon import Lexicon
from cellwright.tasks.tag.placement import TrainingFile, has_numbers
from cellwright.tasks.tag.tagset import Tagset
from cellwright.tasks.tag.task import TaggedText, TaggingTask

LONGEST_PIECE = 250  # of a sentence in training
MOST_TAGS = 3000

_COLUMN_OPTIONS = "word_column", "tag_column", "sentence_column"
_MOST_BATCH_TOKENS, _FEWEST_STEPS_PER_EPOCH, _SMALLEST_BATCH = 1000, 100, 4
_ENOUGH_STEPS, _FEWEST_EPOCHS, _MOST_EPOCHS = 6000, 3, 30


def prepare(files: Files, settings: Settings, given: set[str], earlier: Earlier | None) -> Prepared:
    stored, resuming = (earlier.schema, earlier.resuming) if earlier else ({}, False)
    request = _request(settings, files.encoding)
    if stored and not resuming:  # new data need not be laid out like the earlier run's
        request = request._replace(optional=[name for name in _COLUMN_OPTIONS if name not in given])
    text, source = TaggedText(), open_tagged(files.train, request)
    dropped: dict[str, Any] = dict.fromkeys(source.columns.passed_over)
    settings = replace(settings, **dropped)
    train, columns = text.extend(source.tagged(LONGEST_PIECE)), source.columns
    is_conllu = isinstance(source, ColumnFile) and source.layout.conllu
    names = [columns.name(columns.words), columns.name(columns.tags)]
    trained_on, headings = (
        TrainingFile(is_conllu, columns.width, names, source.tag_names),
        [source.describe_heading()],
    )
    known_tags = Tagset(**stored["tagset"]) if stored else None
    tagset = known_tags if known_tags and resuming else _tagset(source, text, train, known_tags)
    valid = np.arange(0)
    if files.valid:
        other = open_tagged(files.valid, later_request(settings, files.encoding, trained_on, tagset.tags))
        valid = text.extend(other.tagged(LONGEST_PIECE))
        headings.append(other.describe_heading())
        tagset.check_shared(files.valid, _tags_in(text, valid))
    groups = text.fingerprints() if not resuming or stored["groups_copies"] else np.arange(len(text.words))
    is_copy = np.isin(groups[valid], groups[train])
    if not len(valid := valid[~is_copy]):
        if len(train) == 1:
            cure = "put empty lines between sentences, or give --sentence-column or --valid"
            raise InputError(f"{files.train}: has one sentence; {cure}")
        train, valid = hold_out(np.zeros(len(train)), settings.seed, groups[train])
    counts = text.words.counts(without=np.setdiff1d(np.arange(len(text.words)), train))
    shares_text = not len(valid)
    valid = train if shares_text else valid

    lexicon = Lexicon.build(text.words.numbering.types(), counts, settings.min_count, settings.max_vocabulary)
    if stored:
        known = Lexicon(**stored["lexicon"])
        lexicon = known if resuming else known.extended(lexicon)
    if vectors := pretrained(settings, lexicon.words):
        settings = replace(settings, embedding_size=vectors.size)
        lexicon = Lexicon(lexicon.words, vectors.other_words, lexicon.alphabet.characters)
    settings = _fitted(settings, given, len(train), int(counts.sum()))

    notes = [
        f"{len(train):,} training sentences of {counts.sum():,} tokens, {len(valid):,} for validation",
        f"{len(tagset.tags):,} tags",
        tagset.describe(),
        "--tag-names would give the numbers their names" * all(map(str.isdecimal, tagset.tags)),
        f"{is_copy.sum():,} sentences of --valid are in training too, and are left out" * bool(is_copy.any()),
        "all sentences are the same, so validation repeats them" * shares_text,
        vectors.describe() if vectors else "",
        _doubt_first_row(source, text),
        *headings,
    ]
    schema = {
        "lexicon": lexicon.as_json(),
        "tagset": tagset.as_json(),
        "file": trained_on._asdict(),
        "groups_copies": True,
    }
    unused = {"tag_names": "no tag is a number"} if not has_numbers(source, columns.tags) else {}
    if isinstance(source, SlashFile):
        unused |= dict.fromkeys([*_COLUMN_OPTIONS, "header"], "each word is joined to its tag")
    task = TaggingTask(settings, lexicon, tagset, text, (train, valid), counts, vectors)
    summary = f"{columns.schema().describe()}\n{'; '.join(filter(None, notes))}"
    return Prepared(task, settings, stored if resuming else schema, summary, unused=unused)


def _request(settings: Settings, encoding: str) -> Request:
    names = settings.tag_names or []
    return Request(
        encoding,
        settings.word_column,
        settings.tag_column,
        settings.sentence_column,
        tag_names=[name.strip() for name in names[0].split(",")] if len(names) == 1 else names,
        header=settings.header,
        sheet=settings.sheet,
    )


def later_request(
    settings: Settings,
    encoding: str,
    trained_on: TrainingFile,
    tags: Sequence[str],
    optional: Sequence[str] = (),
) -> Request:
    """For a file other than the training file. Its header shows by that one's names."""
    return _request(settings, encoding)._replace(
        tag_names=trained_on.tag_names,
        names_from_file=not all(map(str.isdecimal, tags)),
        header=None if settings.header else settings.header,
        trained_on=trained_on.names,
        optional=[*optional, "sentence_column"],
    )


def _doubt_first_row(source: Source, text: TaggedText) -> str:
    """A header with unusual names can look like any other row."""
    if source.columns.names or source.request.header is False or text.tags.counts()[0] > 1:
        return ""
    first = text.tags.numbering.types()[0][:40]
    return f"only the first row is tagged {first!r}: if it is a header, add --header"


def _tags_in(text: TaggedText, sentences: np.ndarray) -> set[str]:
    names = text.tags.numbering.types()
    return {names[tag] for _, tags, _ in text.blocks(sentences) for tag in np.unique(tags).tolist()}


def _tagset(source: Source, text: TaggedText, sentences: np.ndarray, earlier: Tagset | None) -> Tagset:
    tags, column = text.tags.numbering.types(), f"{source.path}: column {source.columns.require_tags() + 1}"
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
