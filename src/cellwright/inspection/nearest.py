"""A language model's nearest words."""

import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional

from cellwright import plots
from cellwright.errors import InputError
from cellwright.tasks.lm import LanguageModel
from cellwright.tasks.lm.lexicon import Preprocessing
from cellwright.training.options import between, check

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_WORDS = 50
_WORDS_AT_ONCE = 4096


@dataclass(frozen=True)
class Neighbours:
    """`nearest[word][stage]` maps the nearest other words of the vocabulary to their cosine similarity."""

    nearest: dict[str, dict[str, dict[str, float]]]
    unseen: list[str]

    def rows(self) -> list[dict[str, Any]]:
        return [
            {"word": self._marked(word)} | {stage: ", ".join(near) for stage, near in stages.items()}
            for word, stages in self.nearest.items()
        ]

    def as_json(self) -> dict[str, Any]:
        return {"nearest": self.nearest, "unseen": self.unseen}

    def figure(self) -> "Figure":
        stages = next(iter(self.nearest.values()))
        count = len(next(iter(stages.values())))
        figure = plots.figure(1 + 3.5 * len(stages), 0.7 + (0.25 + 0.2 * count) * len(self.nearest))
        grid = figure.subplots(len(self.nearest), len(stages), sharex=True, squeeze=False)
        for row, (word, stages) in zip(grid, self.nearest.items(), strict=True):
            for number, (axes, near) in enumerate(zip(row, stages.values(), strict=True)):
                axes.barh(range(len(near)), list(near.values()), color=f"C{number}", alpha=0.7)
                axes.set_yticks(range(len(near)), map(plots.label, near))
                axes.set(xlim=(0, 1), ylim=(len(near) - 0.5, -0.5))
            row[0].set_ylabel(
                plots.label(self._marked(word)), rotation=0, ha="right", va="center", weight="bold"
            )
        for top, bottom, stage in zip(grid[0], grid[-1], stages, strict=True):
            top.set_title(stage)
            bottom.set_xlabel("cosine similarity")
        figure.align_ylabels()
        return figure

    def _marked(self, word: str) -> str:
        return word + " (unseen)" * (word in self.unseen)


@torch.no_grad()
def neighbours(model: LanguageModel, words: str | Sequence[str], count: int = 5) -> Neighbours:
    """Before and after the highway of a character-aware model, which also reads unseen spellings.

    Any other language model has one stage, its embedding.
    """
    if not isinstance(model, LanguageModel):
        raise InputError("only language models have neighbours; give a run of `train lm`")
    words = [unicodedata.normalize("NFC", word) for word in ([words] if isinstance(words, str) else words)]
    if not 1 <= len(words) <= MOST_WORDS:
        raise InputError(f"{len(words)} words; give from 1 to {MOST_WORDS}")
    check("count", count, between(1, 30))
    vocabulary, alphabet = model.vocabulary, model.lexicon.alphabet
    unseen = [word for word in words if word not in vocabulary]
    if unseen and alphabet is None:
        raise InputError(
            f"{unseen[0]!r} is not in the vocabulary; only a model trained with --spelling reads it"
        )

    def pooled(words: list[str]) -> Tensor:
        assert alphabet
        return model.network.encoder.pool(
            torch.from_numpy(Preprocessing(model.lexicon).read(words)).long().to(model.network.device)
        )

    stages = (
        {"before the highway": pooled, "after the highway": model.embed}
        if alphabet
        else {"embedding": model.embed}
    )
    candidates = vocabulary.tokens[2:]  # without <unk> and the line end
    nearest: dict[str, Any] = {word: {} for word in words}
    for stage, encode in stages.items():
        for word, similarities in zip(words, _similarities(encode, words, candidates), strict=True):
            values, places = similarities.topk(min(count + 1, len(candidates)))
            found = [
                (candidates[i], value) for i, value in zip(places.tolist(), values.tolist(), strict=True)
            ]
            nearest[word][stage] = dict([pair for pair in found if pair[0] != word][:count])
    return Neighbours(nearest, unseen)


def _similarities(encode: Callable[[list[str]], Tensor], words: list[str], candidates: list[str]) -> Tensor:
    asked = functional.normalize(encode(words))
    blocks = (
        candidates[start : start + _WORDS_AT_ONCE] for start in range(0, len(candidates), _WORDS_AT_ONCE)
    )
    return torch.cat([asked @ functional.normalize(encode(block)).T for block in blocks], 1)
