"""An encoder, recurrent layers in both directions, pooling over time, and a linear layer."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from cellwright import layers
from cellwright.data.batching import scoring_batches
from cellwright.tasks.pooled.coding import Coding, Inputs
from cellwright.tasks.pooled.texts import TextEncoder
from cellwright.tasks.recurrent import recurrent_layers
from cellwright.tasks.settings.supervised import Settings
from cellwright.tasks.targets import SeveralLabels, Target
from cellwright.training.task import to_device


class Network(nn.Module):
    def __init__(self, settings: Settings, coding: Coding, target: Target) -> None:
        super().__init__()
        self.target = target
        self.encoder = coding.encoder(settings, target.width)
        self.recurrent = recurrent_layers(settings, self.encoder.output_size, bidirectional=True)
        self.dropout = layers.Dropout(settings.dropout)
        self.output = nn.Linear(self.recurrent.output_size, target.width)

    def forward(self, batch: Any) -> Tensor:
        """Shaped (batch, width), for `target` to interpret."""
        x, scores = self.encoder(batch)
        return self.read(x, batch.lengths) + scores

    def rate_factors(self) -> dict[nn.Parameter, float]:
        """With several labels, a tally at the full rate overfits before the recurrent layers have learnt."""
        is_slowed = isinstance(self.target, SeveralLabels) and isinstance(self.encoder, TextEncoder)
        return {self.encoder.tally: 0.25} if is_slowed else {}

    def read(self, x: Tensor, lengths: Tensor) -> Tensor:
        hidden, _ = self.recurrent(x, lengths=lengths)
        # Padding is zero, so a maximum that is held at zero or above does not depend on it.
        pooled = _maximum_over_time(hidden).relu()
        if self.encoder.mean_weight:
            pooled = pooled + hidden.sum(0) * (self.encoder.mean_weight / lengths[:, None])
        return self.output(self.dropout(pooled)).float()

    @torch.no_grad()
    def outputs(self, inputs: Inputs, indices: np.ndarray) -> Tensor:
        result = torch.empty(len(indices), self.output.out_features)
        for places in scoring_batches(inputs.lengths[indices]):
            batch = to_device(inputs.batch(indices[places], False), self.output.weight.device)
            result[places] = self(batch).cpu()
        return result

    @torch.no_grad()
    def inherit(self, earlier: "Network") -> None:
        """The outputs for new classes start at zero."""
        self.encoder.inherit(earlier.encoder)
        self.recurrent.load_state_dict(earlier.recurrent.state_dict())
        for own, old in zip(self.output.parameters(), earlier.output.parameters(), strict=True):
            own.zero_()[: len(old)] = old


def _maximum_over_time(hidden: Tensor) -> Tensor:
    if not (hidden.requires_grad and hidden.is_cpu):
        return hidden.amax(0)
    # As an image with its channels last: PyTorch's one vectorised maximum that remembers where it was.
    return functional.max_pool2d(hidden[None].permute(0, 3, 1, 2), (len(hidden), 1))[0, :, 0].T
