"""An encoder, recurrent layers in both directions, pooling over time, and a score for each class."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from cellwright import layers
from cellwright.data.batching import scoring_batches
from cellwright.tasks.classify.coding import Coding, Inputs
from cellwright.tasks.recurrent import recurrent_layers
from cellwright.tasks.settings.classify import Settings
from cellwright.training.task import to_device


class Network(nn.Module):
    def __init__(self, settings: Settings, coding: Coding, classes: int) -> None:
        super().__init__()
        self.encoder = coding.encoder(settings, classes)
        self.recurrent = recurrent_layers(settings, self.encoder.output_size, bidirectional=True)
        self.dropout = layers.Dropout(settings.dropout)
        self.output = nn.Linear(self.recurrent.output_size, classes)

    def forward(self, batch: Any) -> Tensor:
        """Logits, shaped (batch, classes)."""
        x, scores = self.encoder(batch)
        return self.read(x, batch.lengths) + scores

    def read(self, x: Tensor, lengths: Tensor) -> Tensor:
        hidden, _ = self.recurrent(x, lengths=lengths)
        # Padding is zero, so a maximum that is held at zero or above does not depend on it.
        pooled = _maximum_over_time(hidden).relu()
        if self.encoder.mean_weight:
            pooled = pooled + hidden.sum(0) * (self.encoder.mean_weight / lengths[:, None])
        return self.output(self.dropout(pooled)).float()

    @torch.no_grad()
    def log_probabilities(self, inputs: Inputs, indices: np.ndarray) -> Tensor:
        result = torch.empty(len(indices), self.output.out_features)
        for places in scoring_batches(inputs.lengths[indices]):
            batch = to_device(inputs.batch(indices[places], False), self.output.weight.device)
            result[places] = self(batch).log_softmax(1).cpu()
        return result


def _maximum_over_time(hidden: Tensor) -> Tensor:
    if not (hidden.requires_grad and hidden.is_cpu):
        return hidden.amax(0)
    # As an image with its channels last: PyTorch's one vectorised maximum that remembers where it was.
    return functional.max_pool2d(hidden[None].permute(0, 3, 1, 2), (len(hidden), 1))[0, :, 0].T
