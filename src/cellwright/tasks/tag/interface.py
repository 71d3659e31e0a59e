"""From words to tags."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional

from cellwright.data import sentences
from cellwright.data.spans import BEGIN, END, SCHEMES, SINGLE
from cellwright.interface import Caller, ExportOptions, Input, Interface
from cellwright.tasks.spelling import Speller

if TYPE_CHECKING:
    from cellwright.tasks.tag.model import Tagger

_AT_SEAMS = {"IOB1": "B", "IOE1": "E"}  # the letter that these schemes keep for spans of a type that touch


class TagInterface(Interface):
    def __init__(self, model: Tagger, options: ExportOptions) -> None:
        lexicon, tagset = model.lexicon, model.tagset
        speller, words = Speller(lexicon.alphabet), Input.of_strings([*lexicon.words, *lexicon.fixed], 0, 0)
        # Only a pretrained vector's word can have capitals.
        cased = {word: number for word, number in (words.numbers or {}).items() if word != word.lower()}
        as_written = words._replace(numbers=cased)
        super().__init__(options, words=as_written, lower_words=words, code_points=speller.input)
        self.network, self.speller, self.seam = model.network, speller, _AT_SEAMS.get(tagset.scheme or "")

        types: dict[str, int] = {}
        places, kinds = tagset.marks(tagset.states, types)
        self.places, self.kinds = torch.from_numpy(places), torch.from_numpy(kinds)
        self.labels["tags"] = tagset.states
        if tagset.scheme:
            names, letters = [list(types)[kind] for kind in kinds], [*SCHEMES[tagset.scheme], ""]
            tags = [tagset.spell(letters[place], name) for place, name in zip(places, names, strict=True)]
            self.labels["tags"] = tags + [tagset.spell(self.seam, name) for name in names if self.seam]
        self.metadata = {
            "tokenizer": {"normal_form": "NFC", **sentences.rules(), "known": lexicon.words[1:]},
            "tags": tagset.tags,
            "states": tagset.states,
        }

    def forward(
        self, caller: Caller, words: Tensor, lower_words: Tensor, code_points: Tensor
    ) -> dict[str, Tensor]:
        network, lengths = self.network, self.lengths(caller, *words.shape)
        features = network.features(lower_words.where(lower_words > 0, words), self.speller(code_points))
        scores = network.scores(features, lengths)
        tags, real = network.crf.decode(scores, lengths), torch.arange(words.shape[0])[:, None] < lengths
        if self.seam:
            tags = tags + len(self.places) * self._seams(tags, real)
        return {"tags": tags.where(real, -1), "scores": scores}

    def _seams(self, states: Tensor, real: Tensor) -> Tensor:
        """Where the scheme marks that two spans touch: the second's first token, or the first's last."""
        places, kinds = self.places[states], self.kinds[states]
        opens = kinds.where(real & ((places == BEGIN) | (places == SINGLE)), -1)
        closes = kinds.where((places == END) | (places == SINGLE), -2)
        if self.seam == "B":
            return opens == functional.pad(closes, (0, 0, 1, 0), value=-2)[:-1]
        return closes == functional.pad(opens, (0, 0, 0, 1), value=-1)[1:]
