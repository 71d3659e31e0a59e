"""A trained language model."""

import math
import os
import unicodedata
from pathlib import Path
from typing import Self

import torch
from torch.nn import functional

from cellwright import layers
from cellwright.data.corpus import Corpus, detokenize, tokenize
from cellwright.data.streams import Streams
from cellwright.data.vocabulary import Vocabulary
from cellwright.tasks.lm.network import Network, advance
from cellwright.tasks.lm.settings import Settings, require, require_seed
from cellwright.training.run import Run
from cellwright.training.task import State

VOCABULARY_FILE = "vocabulary.json"

_SCORED_AT_ONCE = 1024


def scoring_streams(corpus: Corpus, vocabulary: Vocabulary, count: int) -> Streams:
    unroll = math.ceil(_SCORED_AT_ONCE / count)
    return Streams(vocabulary.encode_corpus(corpus), vocabulary.line_end, count, unroll)


def stored_settings(run: Run) -> Settings:
    with run.reading():
        return Settings(**run.read_record()["settings"])


class LanguageModel:
    """Scores and continues text. `network` is an ordinary module, and may be moved to another device."""

    def __init__(self, network: Network, vocabulary: Vocabulary, settings: Settings) -> None:
        self.network, self.vocabulary, self.settings = network.eval(), vocabulary, settings

    @classmethod
    def open(cls, run: Run) -> Self:
        settings = stored_settings(run)
        with run.reading(VOCABULARY_FILE):
            vocabulary = Vocabulary(run.read_json(VOCABULARY_FILE))
        with run.reading(), torch.random.fork_rng(devices=[]):  # loading leaves the caller's seed alone
            network = Network(settings, len(vocabulary))
        run.load_weights(network)
        return cls(network, vocabulary, settings)

    def evaluate(
        self, file: str | os.PathLike[str], *, encoding: str = "utf-8", batch_size: int = 1
    ) -> dict[str, float]:
        """Score every token of a file.

        Returns `loss` (nats a token), `perplexity`, `tokens`, `unknown_tokens` and, for characters,
        `bits_per_character`. A `batch_size` above 1 is faster, but cuts the context that many times.
        """
        require(batch_size > 0, "batch_size", batch_size, "a number above 0")
        corpus = Corpus.read(Path(file), self.settings.unit, encoding)
        scores = self.network.score(scoring_streams(corpus, self.vocabulary, batch_size), self.settings.unit)
        return scores | {"tokens": len(corpus), "unknown_tokens": self.vocabulary.count_unknown(corpus)}

    def perplexity(self, file: str | os.PathLike[str], *, encoding: str = "utf-8") -> float:
        return self.evaluate(file, encoding=encoding)["perplexity"]

    def unknown_tokens(self, text: str) -> list[str]:
        """The distinct tokens of `text` that the model reads as <unk>."""
        tokens = dict.fromkeys(tokenize(unicodedata.normalize("NFC", text), self.settings.unit))
        return [token for token in tokens if token not in self.vocabulary]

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
        require(length >= 0, "length", length, "0 or more")
        require(0 <= temperature < math.inf, "temperature", temperature, "0 or more")
        require(top_k is None or top_k > 0, "top_k", top_k, "a number above 0")
        generator = torch.Generator()
        seed = generator.seed() % 2**63 if seed is None else seed
        require_seed(seed)
        generator.manual_seed(seed)

        network, vocabulary = self.network, self.vocabulary
        recurrent = layers.freeze(network.recurrent)
        tokens = tokenize(unicodedata.normalize("NFC", prompt), self.settings.unit)
        unread = [vocabulary.line_end, *vocabulary.encode(tokens).tolist()]
        state: State = ()
        for _ in range(length):
            hidden, state = advance(recurrent, network.embedding.weight[unread].unsqueeze(1), state)
            logits = functional.linear(hidden[-1, 0], network.output_weight, network.output_bias).cpu()
            logits[vocabulary.unknown] = -math.inf
            unread = [_sample(logits, temperature, top_k, generator)]
            tokens.append(vocabulary.tokens[unread[0]])
        return detokenize(tokens, self.settings.unit)


def _sample(logits: torch.Tensor, temperature: float, top_k: int | None, generator: torch.Generator) -> int:
    if temperature == 0:
        return int(logits.argmax())
    if top_k is not None and top_k < len(logits):
        best, tokens = logits.topk(top_k)
        return int(tokens[_sample(best, temperature, None, generator)])
    weights = ((logits - logits.max()).double() / temperature).exp()
    return int(torch.multinomial(weights, 1, generator=generator))
