"""A trained language model."""

import functools
import itertools
import math
import numbers
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from cellwright import layers
from cellwright.data.batching import scoring_batches
from cellwright.data.blocks import in_blocks
from cellwright.data.corpus import LINE_END, Corpus, detokenize, tokenize
from cellwright.data.spool import TokenSequences
from cellwright.data.streams import Window
from cellwright.data.text import read_lines
from cellwright.data.vocabulary import UNKNOWN
from cellwright.errors import InputError, RunError, require
from cellwright.interface import ExportOptions, Interface
from cellwright.tasks.lm import preparation
from cellwright.tasks.lm.interface import LanguageInterface
from cellwright.tasks.lm.lexicon import Lexicon, Preprocessing, Reader
from cellwright.tasks.lm.network import Network, perplexity
from cellwright.tasks.lm.unknown import UNKNOWN_CHARACTER, SpellingModel
from cellwright.tasks.model import Earlier, Files, Model, PathLike, Prepared
from cellwright.tasks.recurrent import advance
from cellwright.tasks.settings.lm import Settings
from cellwright.training.options import NOT_NEGATIVE, POSITIVE, SEED, check
from cellwright.training.task import State, to_device

_LINES_AT_ONCE = 4096


class Score(NamedTuple):
    """Of one sentence, read from a fresh state. Its line end counts as a token.

    An unknown token has the probability of <unk> times that of its spelling.
    """

    log_probability: float  # in nats
    tokens: int
    unknown_tokens: int

    @property
    def perplexity(self) -> float:
        return perplexity(-self.log_probability / self.tokens)


class LanguageModel(Model):
    """Scores and continues text."""

    task, settings_type, schema_file = "lm", Settings, "vocabulary.json"
    architecture = (
        *Model.architecture,
        "unit",
        "tied",
        "softmax",
        "spelling",
        "filters",
        "widest_filter",
        "highway_layers",
    )
    network: Network

    def __init__(self, settings: Settings, schema: Any) -> None:
        self.settings, self.lexicon = settings, Lexicon.from_json(schema)
        self.vocabulary, self.network = self.lexicon.vocabulary, Network(settings, self.lexicon)

    @classmethod
    def migrated(cls, version: int, settings: dict[str, Any], schema: Any) -> tuple[dict[str, Any], Any]:
        """A run of format 1 keeps its settings, its sentence scores, and its split."""
        stored = {"tokens": schema} if isinstance(schema, list) else schema
        return settings | {"auto": False}, {
            "characters": None,
            "clusters": None,
            "charges_unknown": False,
            "groups_copies": False,
        } | stored

    @classmethod
    def prepare(
        cls, files: Files, settings: Settings, given: set[str], earlier: Earlier | None = None
    ) -> Prepared:
        return preparation.prepare(files, settings, given, earlier)

    def inherit(self, earlier: Self) -> None:
        """A new token or character begins as the unknown one, and new tokens share its probability."""
        weights, rows = earlier.network.state_dict(), earlier.vocabulary.encode(self.vocabulary.tokens)
        for name in weights.keys() & {"embedding.weight", "untied_weight", "output_bias"}:
            weights[name] = weights[name][rows]
        sharpness = weights.pop("sharpness", torch.ones(()))
        weights |= {"sharpness": sharpness} if self.settings.calibrate else {}
        if self.lexicon.alphabet and earlier.lexicon.alphabet:
            characters = self.lexicon.alphabet.numbers_in(earlier.lexicon.alphabet)
            weights["encoder.embedding.weight"] = weights["encoder.embedding.weight"][characters]
        if self.network.two_level and earlier.network.two_level:
            self.network.two_level.inherit(earlier.network.two_level)
            weights |= self.network.two_level.state_dict(prefix="two_level.")
        else:
            sharing = rows == earlier.vocabulary.unknown
            weights["output_bias"][sharing] -= math.log(sharing.sum())
        self.network.load_state_dict(weights)

    def interface(self, options: ExportOptions) -> Interface:
        return LanguageInterface(self, options)

    def evaluate(self, file: PathLike, *, encoding: str = "utf-8", batch_size: int = 1) -> dict[str, float]:
        """Score every token of a file.

        Returns `loss` (nats a token), `perplexity`, `tokens`, `unknown_tokens` and, for characters,
        `bits_per_character`. A `batch_size` above 1 is faster, but cuts the context that many times.
        """
        check("batch_size", batch_size, POSITIVE)
        corpus = Corpus.read(Path(file), self.settings.unit, encoding)
        scores = self.network.score(
            preparation.scoring_text(corpus, self.lexicon, batch_size), self.settings.unit
        )
        return scores | {"tokens": len(corpus), "unknown_tokens": self.vocabulary.count_unknown(corpus)}

    def perplexity(self, file: PathLike, *, encoding: str = "utf-8") -> float:
        return self.evaluate(file, encoding=encoding)["perplexity"]

    def predict(self, sentences: str | Iterable[str]) -> Any:
        """The `Score` of a sentence, or a list of them for several. Each is scored on its own."""
        if isinstance(sentences, str):
            return self.predict([sentences])[0]
        return list(self._scored(sentences))

    def predict_file(
        self, file: PathLike, *, encoding: str = "utf-8", keep: Iterable[str] = ()
    ) -> Iterator[str]:
        if keep:
            raise InputError(
                "--keep: a language model scores whole lines, which have no columns; "
                "give it the texts alone, and match the scores to them by the column `line`"
            )
        rows = (
            f"{number}\t{score.log_probability:.4f}\t{score.perplexity:.4f}\t{score.tokens}\t{score.unknown_tokens}"
            for number, score in enumerate(self._scored(read_lines(Path(file), encoding)), 1)
        )
        return itertools.chain(["line\tlog_probability\tperplexity\ttokens\tunknown_tokens"], rows)

    def unknown_tokens(self, text: str) -> list[str]:
        """The distinct tokens of `text` that the model reads as <unk>."""
        unknown = [token for token in dict.fromkeys(self._tokens(text)) if token not in self.vocabulary]
        return [] if self.lexicon.alphabet else unknown

    @torch.no_grad()
    def generate(
        self,
        prompt: str = "",
        *,
        length: int = 200,
        temperature: float = 1.0,
        top_k: int | None = None,
        seed: int | None = None,
    ) -> str:
        """The prompt and `length` sampled tokens, none of them <unk>. Temperature 0 takes the likeliest."""
        for name, value in ("length", length), ("top_k", top_k), ("seed", seed):
            is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
            require(is_whole or (value is None and name != "length"), name, value, "a whole number")
        check("length", length, NOT_NEGATIVE)
        check("temperature", temperature, NOT_NEGATIVE)
        check("top_k", 1 if top_k is None else top_k, POSITIVE)
        generator = torch.Generator()
        seed = generator.seed() % 2**63 if seed is None else seed
        check("seed", seed, SEED)
        generator.manual_seed(int(seed))

        tokens = self._tokens(prompt)
        if length:
            drawn = self._sampled([LINE_END, *tokens], length, temperature, top_k, generator)
            tokens += map(self.vocabulary.tokens.__getitem__, drawn)
        return detokenize(tokens, self.settings.unit)

    @torch.no_grad()
    def embed(self, tokens: list[str]) -> torch.Tensor:
        """What the recurrent layers are given for each token."""
        inputs = Reader(self.lexicon, tokens).inputs(np.arange(len(tokens)))
        return self.network.embed(to_device(inputs, self.network.device))

    def tokenize(self, text: str) -> list[str]:
        """What the recurrent layers read when `predict` scores `text`."""
        return [LINE_END, *self._tokens(text.removesuffix(LINE_END))]

    def _tokens(self, text: str) -> list[str]:
        return tokenize(unicodedata.normalize("NFC", text), self.settings.unit)

    def _sampled(
        self,
        prompt: list[str],
        length: int,
        temperature: float,
        top_k: int | None,
        generator: torch.Generator,
    ) -> list[int]:
        network, x = self.network, self.embed(prompt).unsqueeze(1)
        unknown = torch.arange(len(self.vocabulary), device=x.device) == self.vocabulary.unknown
        embed = functools.partial(network.embed_token, self._spellings)
        stack: Any = network.recurrent
        state = advance(stack, x[:-1], ())[1] if len(x) > 1 else tuple(stack.default_state(x))
        options: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "generator": generator}
        try:
            return layers.sample_tokens(
                network.step, embed, x[-1], state, length=length, banned=unknown, **options
            )
        except FloatingPointError as error:
            raise RunError(f"the model cannot continue this text: {error}; train it again") from None

    @functools.cached_property
    def _spellings(self) -> torch.Tensor | None:
        if not self.lexicon.alphabet:
            return None
        return torch.from_numpy(Preprocessing(self.lexicon).read(self.vocabulary.tokens)).long()

    @functools.cached_property
    def _spelling_model(self) -> SpellingModel:
        return SpellingModel([token for token in self.vocabulary.tokens if token not in (UNKNOWN, LINE_END)])

    def _spelling_losses(self, types: list[str], is_unknown: np.ndarray) -> np.ndarray:
        """What each token pays beyond the network's loss."""
        losses = np.zeros(len(types))
        if self.lexicon.charges_unknown and is_unknown.any():
            if self.settings.unit == "char":
                losses[is_unknown] = -UNKNOWN_CHARACTER
            else:
                words = list(itertools.compress(types, is_unknown))
                losses[is_unknown] = -self._spelling_model.log_probabilities(words)
        return losses

    def _scored(self, sentences: Iterable[str]) -> Iterator[Score]:
        for block in in_blocks(sentences, _LINES_AT_ONCE):
            yield from self._score_block(block)

    @torch.no_grad()
    def _score_block(self, sentences: list[str]) -> list[Score]:
        texts = TokenSequences()
        for sentence in sentences:
            texts.add([*self.tokenize(sentence), LINE_END])
        types, lengths = texts.numbering.types(), texts.lengths() - 1
        reader, is_unknown = Reader(self.lexicon, types), np.array([t not in self.vocabulary for t in types])
        losses, unknown = np.zeros(len(texts)), np.zeros(len(texts), int)
        spelling = self._spelling_losses(types, is_unknown)
        for chosen in scoring_batches(lengths, preparation.SCORED_AT_ONCE):
            ids, _ = texts.padded(chosen)
            whole = Window(ids[:-1], ids[1:], np.arange(len(ids) - 1)[:, None] < lengths[chosen])
            unknown[chosen], losses[chosen] = is_unknown[ids].sum(0), spelling[ids].sum(0)
            state: State = ()
            for start in range(0, len(ids) - 1, preparation.SCORED_AT_ONCE):
                batch = reader.batch(
                    Window(*(part[start : start + preparation.SCORED_AT_ONCE] for part in whole))
                )
                inputs, targets, real = to_device(batch, self.network.device)
                each, state = self.network(inputs, targets, state)
                losses[chosen] += each.where(real, 0.0).sum(0).cpu().numpy()
        return list(map(Score, (-losses).tolist(), lengths.tolist(), unknown.tolist()))
