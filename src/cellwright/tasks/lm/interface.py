"""From tokens to the log-probabilities of the next one."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import Tensor

from cellwright.data.corpus import LINE_END, WORD_OR_LINE_END
from cellwright.interface import Caller, ExportOptions, Interface, call_recurrent
from cellwright.tasks.lm.lexicon import Preprocessing

if TYPE_CHECKING:
    from cellwright.tasks.lm.model import LanguageModel


class LanguageInterface(Interface):
    def __init__(self, model: LanguageModel, options: ExportOptions) -> None:
        vocabulary, preprocessing = model.vocabulary, Preprocessing(model.lexicon)
        super().__init__(options, **preprocessing.inputs())
        self.preprocessing = preprocessing
        self.network: Any = model.network
        pattern = WORD_OR_LINE_END.pattern if model.settings.unit == "word" else "(?s)."
        self.metadata = {
            "tokenizer": {"normal_form": "NFC", "casefold": False, "pattern": pattern},
            "vocabulary": vocabulary.tokens,
            "unknown": vocabulary.unknown,
            "line_end": LINE_END,
        }

    def forward(self, caller: Caller, **inputs: Tensor) -> dict[str, Tensor]:
        x = self.network.embed(self.preprocessing(*inputs.values()))
        hidden, finals = call_recurrent(self, self.network.recurrent, caller, x)
        return {"log_probabilities": self.network.logits(hidden).log_softmax(-1), **finals}
