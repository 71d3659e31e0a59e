"""From tokens to the log-probabilities of the next one."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import Tensor

from cellwright.data.corpus import LINE_END, WORD_OR_LINE_END
from cellwright.interface import Caller, ExportOptions, Input, Interface, call_recurrent
from cellwright.tasks.spelling import Speller

if TYPE_CHECKING:
    from cellwright.tasks.lm.model import LanguageModel


class LanguageInterface(Interface):
    def __init__(self, model: LanguageModel, options: ExportOptions) -> None:
        super().__init__(options)
        vocabulary, alphabet = model.lexicon
        self.network: Any = model.network
        if alphabet:
            self.speller = Speller(alphabet)
            self.inputs["code_points"] = self.speller.input
        else:
            self.inputs["tokens"] = Input.of_strings(vocabulary.tokens, 0, vocabulary.unknown)
        pattern = WORD_OR_LINE_END.pattern if model.settings.unit == "word" else "(?s)."
        self.metadata = {
            "tokenizer": {"normal_form": "NFC", "casefold": False, "pattern": pattern},
            "vocabulary": vocabulary.tokens,
            "unknown": vocabulary.unknown,
            "line_end": LINE_END,
        }

    def forward(self, caller: Caller, **inputs: Tensor) -> dict[str, Tensor]:
        x = self.network.embed(
            inputs["tokens"] if "tokens" in inputs else self.speller(inputs["code_points"])
        )
        hidden, finals = call_recurrent(self, self.network.recurrent, caller, x)
        return {"log_probabilities": self.network.logits(hidden).log_softmax(-1), **finals}
