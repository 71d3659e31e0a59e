"""A trained tagger."""

import itertools
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch

from cellwright import plots
from cellwright.data.blocks import in_blocks
from cellwright.data.delimited import folded
from cellwright.data.sentences import split_sentences, tokenize
from cellwright.data.spool import Numbering
from cellwright.data.table import listed
from cellwright.data.tagged import LONGEST_SENTENCE, ColumnFile, Source, open_tagged
from cellwright.data.text import read_lines
from cellwright.errors import InputError
from cellwright.interface import ExportOptions, Interface
from cellwright.tasks.model import Earlier, Files, Model, PathLike, Prepared
from cellwright.tasks.settings.tag import Settings
from cellwright.tasks.tag import placement, preparation
from cellwright.tasks.tag.interface import TagInterface
from cellwright.tasks.tag.lexicon import Lexicon, Preprocessing
from cellwright.tasks.tag.network import Network
from cellwright.tasks.tag.scoring import Tally
from cellwright.tasks.tag.tagset import Tagset
from cellwright.training.display import note

_TOKENS_AT_ONCE = 60_000


class Tagger(Model):
    """Gives each token of a sentence one of `tags`."""

    task, settings_type = "tag", Settings
    architecture = (*Model.architecture, "filters", "highway_layers")
    network: Network

    def __init__(self, settings: Settings, schema: Any) -> None:
        self.settings, self._trained_on = settings, placement.TrainingFile(**schema["file"])
        self.lexicon, self.tagset = Lexicon(**schema["lexicon"]), Tagset(**schema["tagset"])
        self.tags, self.network = self.tagset.tags, Network(settings, self.lexicon, self.tagset)
        self.preprocessing = Preprocessing(self.lexicon)

    @classmethod
    def migrated(cls, version: int, settings: dict[str, Any], schema: Any) -> tuple[dict[str, Any], Any]:
        """A run of format 1 keeps the split and the criterion that its validation scores are of."""
        return settings, schema | {"tagset": schema["tagset"] | {"outside": None}, "groups_copies": False}

    @classmethod
    def prepare(
        cls, files: Files, settings: Settings, given: set[str], earlier: Earlier | None = None
    ) -> Prepared:
        return preparation.prepare(files, settings, given, earlier)

    @torch.no_grad()
    def inherit(self, earlier: Self) -> None:
        """A new word or character begins as the unknown one, or with the pretrained vector that it had."""
        weights, fresh, old = earlier.network.state_dict(), self.network.state_dict(), earlier.network
        words = torch.from_numpy(earlier.preprocessing.read(self.lexicon.words).numbers)
        fixed = torch.tensor([earlier.lexicon.numbers[word] for word in self.lexicon.fixed], dtype=torch.long)
        weights["embedding.weight"], weights["embedding.fixed"] = old.embedding(words), old.embedding(fixed)
        characters = self.lexicon.alphabet.numbers_in(earlier.lexicon.alphabet)
        weights["spelling.embedding.weight"] = weights["spelling.embedding.weight"][characters]

        _, ours, theirs = np.intersect1d(self.tagset.states, earlier.tagset.states, return_indices=True)
        for name in "output.weight", "output.bias":
            fresh[name][ours] = weights[name][theirs]
            weights[name] = fresh[name]
        ours, theirs = np.append(ours, -1), np.append(theirs, -1)  # the edge of the sentence
        fresh["crf.transitions"][ours[:, None], ours] = old.crf.transitions[theirs[:, None], theirs]
        self.network.load_state_dict(weights | {"crf.transitions": fresh["crf.transitions"]})

    def interface(self, options: ExportOptions) -> Interface:
        return TagInterface(self, options)

    def tokenize(self, text: str) -> list[str]:
        return tokenize(unicodedata.normalize("NFC", text), self.lexicon)

    def predict(self, text: str | Iterable[str | Iterable[str]] | pd.DataFrame) -> Any:
        """Pairs of a token and its tag for a sentence, and a list of such lists for several.

        A sentence is a string or a list of tokens. A list of strings is several sentences if most of them
        hold a space, and else the tokens of one. A DataFrame is read as a table is.
        """
        if isinstance(text, pd.DataFrame):
            source = self._open(text, "utf-8", optional=("word_column", "tag_column"))
            return self.predict([words for words, _ in source.untagged(None, "", self.tokenize)])
        items = [text] if isinstance(text, str) else list(text)
        strings = [item for item in items if isinstance(item, str)]
        are_tokens = len(strings) == len(items) >= 2 * sum(" " in string.strip() for string in strings)
        if are_tokens and not isinstance(text, str):
            return self.predict([strings])[0] if strings else []
        sentences = [self.tokenize(item) if isinstance(item, str) else list(item) for item in items]
        if not all(isinstance(token, str) for tokens in sentences for token in tokens):
            raise TypeError("predict takes a string, a list of tokens, or a list of those")
        tagged = []
        for block in in_blocks(sentences, _TOKENS_AT_ONCE, len):
            tags = iter(self._tag([[unicodedata.normalize("NFC", token) for token in s] for s in block]))
            tagged += [list(zip(tokens, tags, strict=False)) for tokens in block]
        return tagged[0] if isinstance(text, str) else tagged

    def evaluate(
        self, file: PathLike | pd.DataFrame, *, encoding: str = "utf-8", plot: PathLike | None = None
    ) -> dict[str, Any]:
        """`accuracy` and a table by `tag`; for spans, also `f1`, `precision` and `recall`, and by `type`.

        `unknown_tags` counts the tokens whose tag training never showed. `plot` draws the confusions of tags.
        """
        source, tally = self._open(file, encoding), Tally(bool(self.tagset.scheme), self.tagset.outside)
        for block in in_blocks(source.tagged(), _TOKENS_AT_ONCE, lambda sentence: len(sentence[0])):
            sentences, true = [words for words, _ in block], [tag for _, tags in block for tag in tags]
            tally.add(true, self._tag(sentences), np.array([*map(len, sentences)]))
        pairs, known = tally.tags.pairs, set(self.tags)
        self.tagset.check_shared(source.path, {true for true, _ in pairs})
        note(source.describe_heading(), quiet=not source.describe_heading())
        if plot:
            plots.save(tally.tags.draw(), Path(plot))
        unknown = sum(count for (true, _), count in pairs.items() if true not in known)
        return tally.scores() | {"tokens": pairs.total(), "unknown_tags": unknown} | tally.table()

    def predict_file(
        self,
        file: PathLike,
        *,
        encoding: str = "utf-8",
        plain: bool | None = None,
        keep: str | Sequence[str] = (),
    ) -> Iterator[str]:
        """The file with its tags filled in, or running text as a token and its tag on each line.

        `plain` says whether it is running text; by default its first lines decide. Every column is copied to
        the output, so `keep` only makes sure that the file has those.
        """
        if plain and not keep:
            return self._tagged_text(Path(file), read_lines(Path(file), encoding))
        source = self._open(file, encoding, optional=("word_column", "tag_column"))
        if isinstance(source, ColumnFile) and not any(map(str.strip, source.sample)):
            raise InputError(f"{file}: holds no text; give a file that is not empty")
        if plain is None:
            plain = placement.is_running_text(source, self.tags, self._trained_on)
        names = [] if plain else source.columns.names or [str(c + 1) for c in range(source.columns.width)]
        for name in [keep] if isinstance(keep, str) else keep:
            if folded(name) not in map(folded, names):
                has = f"only the columns {listed(names)}" if names else "running text, and no columns"
                raise InputError(f"--keep {name}: {file} has {has}; check the name, or leave the option out")
        if plain and isinstance(source, ColumnFile):
            return self._tagged_text(source.path, source.lines)
        return self._retagged(source)

    @classmethod
    def _checked(cls, options: dict[str, Any]) -> dict[str, Any]:
        numbers = {
            name: str(value)
            for name, value in options.items()
            if name.endswith("_column") and value is not None
        }
        return super()._checked(options | numbers)

    def _open(self, file: PathLike | pd.DataFrame, encoding: str, optional: Sequence[str] = ()) -> Source:
        request = preparation.later_request(self.settings, encoding, self._trained_on, self.tags, optional)
        return open_tagged(file if isinstance(file, pd.DataFrame) else Path(file), request)

    def _retagged(self, source: Source) -> Iterator[str]:
        column = placement.column_for_tags(source, self.tags, self._trained_on)
        are_numbers = placement.has_numbers(source, column)
        numbers = {name: str(number) for number, name in enumerate(source.tag_names) if are_numbers}
        name = (self._trained_on.names[1] or "tags") if source.columns.sentence_a_row else "tag"
        note(source.describe_heading(), quiet=not source.describe_heading())
        sentences = source.untagged(column, name, self.tokenize)
        for block in in_blocks(sentences, _TOKENS_AT_ONCE, lambda sentence: len(sentence[0]) + 1):
            tags = iter(self._tag([words for words, _ in block]))
            tags = (numbers.get(tag, tag) for tag in tags) if numbers else tags
            for words, with_tags in block:
                yield from with_tags(list(itertools.islice(tags, len(words))))

    def _tagged_text(self, path: Path, lines: Iterable[str]) -> Iterator[str]:
        def sentences() -> Iterator[list[str]]:
            for number, line in enumerate(lines, 1):
                for sentence in split_sentences(line, self.lexicon):
                    if len(sentence) > LONGEST_SENTENCE:
                        fault = f"has a sentence of over {LONGEST_SENTENCE:,} tokens"
                        raise InputError(f"{path}, line {number}: {fault}; break the line")
                    yield sentence

        for block in in_blocks(sentences(), _TOKENS_AT_ONCE, len):
            tags = iter(self._tag(block))
            for tokens in block:
                yield from map("{}\t{}".format, tokens, tags)
                yield ""

    @torch.no_grad()
    def _tag(self, sentences: Sequence[list[str]]) -> list[str]:
        """The tags of all the sentences, end to end."""
        numbering, lengths = Numbering(), np.array([len(sentence) for sentence in sentences])
        words = numbering(list(itertools.chain.from_iterable(sentences)))
        states = np.zeros(len(words), int)
        for scored in self.network.read(self.preprocessing.read(numbering.types()), words, lengths):
            self.network.decode(scored, states)
        return self.tagset.write(states, lengths)
