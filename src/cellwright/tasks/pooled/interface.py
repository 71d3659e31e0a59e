"""The ONNX form: from a text or a numeric sequence to its answer."""

import numpy as np
from torch import Tensor

from cellwright.data.labelled.tables import TEXT_SEPARATOR
from cellwright.interface import Caller, ExportOptions, Input, Interface
from cellwright.tasks.pooled import sequences, texts
from cellwright.tasks.pooled.network import Network
from cellwright.tasks.pooled.schema import Schema


class _PooledInterface(Interface):
    def __init__(self, network: Network, schema: Schema, options: ExportOptions, **inputs: Input) -> None:
        super().__init__(options, **inputs)
        self.network, self.metadata = network, {"kind": schema.kind, **network.target.metadata()}
        self.labels |= network.target.strings()


class TextInterface(_PooledInterface):
    def __init__(self, network: Network, schema: Schema, options: ExportOptions) -> None:
        coding = schema.coding
        assert isinstance(coding, texts.TextCoding)
        speller = coding.speller
        tokens = Input.of_strings(coding.words, 1, texts.UNKNOWN)
        super().__init__(network, schema, options, tokens=tokens, code_points=speller.input)
        self.speller = speller
        self.metadata["tokenizer"] = {"normal_form": "NFKC", "casefold": True, "pattern": texts.TOKEN.pattern}
        if schema.table and len(columns := schema.table.named("text")) > 1:
            self.metadata |= {"texts": columns, "text_separator": TEXT_SEPARATOR}

    def forward(self, caller: Caller, tokens: Tensor, code_points: Tensor) -> dict[str, Tensor]:
        batch = texts.TextBatch(tokens, self.speller(code_points), self.lengths(caller, *tokens.shape))
        return self.network.target(self.network(batch))


class SequenceInterface(_PooledInterface):
    def __init__(self, network: Network, schema: Schema, options: ExportOptions) -> None:
        coding = schema.coding
        assert isinstance(coding, sequences.SequenceCoding)
        random = np.random.default_rng(0)
        examples = random.normal(coding.means, coding.deviations, (100, coding.channels))
        examples[random.random(examples.shape) < 0.2] = np.nan
        super().__init__(network, schema, options, values=Input(("time", "batch", coding.channels), examples))
        self.preprocessing, self.metadata["channels"] = sequences.Preprocessing(coding), coding.channels

    def forward(self, caller: Caller, values: Tensor) -> dict[str, Tensor]:
        batch = self.preprocessing(values, self.lengths(caller, *values.shape[:2]))
        return self.network.target(self.network(batch))
