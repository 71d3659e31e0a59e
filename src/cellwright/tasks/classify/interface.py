"""From a text or a numeric sequence to its class."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from cellwright.data.spelling import Alphabet
from cellwright.interface import Caller, ExportOptions, Input, Interface
from cellwright.tasks.classify import sequences, texts
from cellwright.tasks.gaps import bridged
from cellwright.tasks.spelling import Speller

if TYPE_CHECKING:
    from cellwright.tasks.classify.model import Classifier


class _ClassInterface(Interface):
    def __init__(self, model: Classifier, options: ExportOptions, **inputs: Input) -> None:
        super().__init__(options, **inputs)
        self.network, self.labels["label"] = model.network, model.classes
        self.metadata = {"kind": model.schema.kind, "classes": model.classes}

    def classify(self, batch: Any) -> dict[str, Tensor]:
        logits = self.network(batch)
        return {"label": logits.argmax(1), "probabilities": logits.softmax(1)}


class TextInterface(_ClassInterface):
    def __init__(self, model: Classifier, coding: texts.TextCoding, options: ExportOptions) -> None:
        speller, tokens = (
            Speller(Alphabet(coding.characters)),
            Input.of_strings(coding.words, 1, texts.UNKNOWN),
        )
        super().__init__(model, options, tokens=tokens, code_points=speller.input)
        self.speller = speller
        self.metadata["tokenizer"] = {"normal_form": "NFKC", "casefold": True, "pattern": texts.TOKEN.pattern}

    def forward(self, caller: Caller, tokens: Tensor, code_points: Tensor) -> dict[str, Tensor]:
        lengths = self.lengths(caller, *tokens.shape)
        return self.classify(texts.TextBatch(tokens, self.speller(code_points), lengths))


class SequenceInterface(_ClassInterface):
    """`SequenceCoding.inputs` with tensors."""

    def __init__(self, model: Classifier, coding: sequences.SequenceCoding, options: ExportOptions) -> None:
        random = np.random.default_rng(0)
        examples = random.normal(coding.means, coding.deviations, (100, coding.channels))
        examples[random.random(examples.shape) < 0.2] = np.nan
        super().__init__(model, options, values=Input(("time", "batch", coding.channels), examples))
        self.scaling = torch.tensor([coding.means, coding.deviations, coding.changes], dtype=torch.float64)
        self.has_gaps, self.stride, self.metadata["channels"] = (
            coding.has_gaps,
            coding.stride,
            coding.channels,
        )

    def forward(self, caller: Caller, values: Tensor) -> dict[str, Tensor]:
        (steps, batch, _), (means, deviations, changes) = values.shape, self.scaling
        times = torch.arange(steps)[:, None]
        values = (values - means).where((times < self.lengths(caller, steps, batch))[..., None], torch.nan)
        missing = values.isnan()
        lengths = ((times + 1) * (~missing).any(2)).amax(0)  # steps of NaN at the end are padding
        values = bridged(values).nan_to_num()
        change = values - values[(times[:, 0] - 1).clamp(min=0)]
        features = torch.cat([values / deviations, change / changes, *[missing] * self.has_gaps], 2)
        features = features.float().clamp(-sequences.MOST_DEVIATIONS, sequences.MOST_DEVIATIONS)

        # A spare group, as torch.export would take a size that is 1 in its example for a constant.
        groups = torch.arange(steps // self.stride + 2)[:, None] * self.stride + torch.arange(self.stride)
        joined = features[groups.clamp(max=steps - 1)].where((groups[..., None] < lengths)[..., None], 0)
        lengths = (lengths + self.stride - 1) // self.stride
        return self.classify(sequences.SequenceBatch(joined.transpose(1, 2).flatten(2), lengths))


def class_interface(model: Classifier, options: ExportOptions) -> Interface:
    if isinstance(coding := model.schema.coding, texts.TextCoding):
        return TextInterface(model, coding, options)
    return SequenceInterface(model, coding, options)
