"""From words to tags."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor

from cellwright.data import sentences
from cellwright.interface import Caller, ExportOptions, Interface
from cellwright.tasks.tag.tagset import Writer

if TYPE_CHECKING:
    from cellwright.tasks.tag.model import Tagger


class TagInterface(Interface):
    def __init__(self, model: Tagger, options: ExportOptions) -> None:
        super().__init__(options, **model.preprocessing.inputs())
        self.preprocessing, self.network, self.writer = (
            model.preprocessing,
            model.network,
            Writer(model.tagset),
        )
        self.labels["tags"] = self.writer.labels
        self.metadata = {
            "tokenizer": {"normal_form": "NFC", **sentences.rules(), "known": model.lexicon.words[1:]},
            "tags": model.tagset.tags,
            "states": model.tagset.states,
        }

    def forward(self, caller: Caller, **inputs: Tensor) -> dict[str, Tensor]:
        network, lengths = self.network, self.lengths(caller, *inputs["words"].shape)
        scores = network.scores(network.features(*self.preprocessing(**inputs)), lengths)
        return {"tags": self.writer(network.crf.decode(scores, lengths), lengths), "scores": scores}
