"""A linear forecast, and a recurrent network's correction to it."""

import numpy as np
import torch
from torch import nn

from cellwright import layers
from cellwright.tasks.forecast.features import Features
from cellwright.tasks.forecast.linear import Fit, Terms
from cellwright.tasks.forecast.windows import Windows
from cellwright.tasks.recurrent import recurrent_layers
from cellwright.tasks.settings.forecast import Settings


class Network(nn.Module):
    """Maps (window, batch, channels) to (batch, horizon), in units of the target's deviation."""

    linear: torch.Tensor
    core: torch.Tensor  # 1 for each channel that the recurrent layers always read
    reads_all: torch.Tensor  # 1 if they read the others too
    trust: torch.Tensor  # the share of the correction that is used

    def __init__(self, settings: Settings, features: Features, fit: Fit) -> None:
        super().__init__()
        assert settings.window and settings.horizon
        self.fit, self.terms = fit, Terms.of(features, settings.window, settings.horizon)
        self.register_buffer("linear", torch.zeros(self.terms.size, settings.horizon))
        self.register_buffer("core", torch.tensor(features.core).float(), persistent=False)
        self.register_buffer("reads_all", torch.ones(()))
        self.register_buffer("trust", torch.ones(()))
        self.recurrent = recurrent_layers(settings, features.width)
        self.dropout = layers.Dropout(settings.dropout)
        self.head = nn.Linear(self.recurrent.output_size, 2 * settings.horizon)
        for parameter in self.head.parameters():  # forecasts start at the line's, and at the last value
            nn.init.zeros_(parameter)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        linear = self.linear_forecast(x)
        return linear + self.trust * self.corrections(x, linear, self.reads_all).mean(0)

    def linear_forecast(self, x: torch.Tensor) -> torch.Tensor:
        with torch.autocast(x.device.type, enabled=False):  # a level needs more digits than bfloat16 has
            return self.terms.design(x) @ self.linear

    def corrections(self, x: torch.Tensor, linear: torch.Tensor, reads_all: torch.Tensor) -> torch.Tensor:
        """(2, batch, horizon): the line's likely error, and its distance to the network's own forecast.

        The two err differently, so their mean is better than either.
        """
        target, x = x[..., 0], x * self.core.maximum(reads_all)
        spread: torch.Tensor | float = self.fit.spread
        if not self.fit.steady:
            # A drifting series goes where training never was, so each window gets its own centre and scale.
            past = target - target.mean(0)
            scale = ((past.square().mean(0) + self.fit.spread**2) / 2).sqrt()
            x[..., 0], spread = past / scale, scale[:, None]
        outputs, _ = self.recurrent(x)
        error, change = (spread * self.head(self.dropout(outputs[-1])).float()).chunk(2, 1)
        own = target[-1, :, None] + change
        return torch.stack([error * (self.fit.error / self.fit.spread), own - linear])

    def forecast(self, windows: Windows, origins: np.ndarray) -> np.ndarray:
        """(origins, horizon), in the file's units."""
        linear, correction = self.forecast_parts(windows, origins)
        return linear + float(self.trust) * correction

    @torch.no_grad()
    def forecast_parts(
        self, windows: Windows, origins: np.ndarray, corrected: bool = True
    ) -> tuple[np.ndarray, np.ndarray]:
        x = windows.inputs(origins).to(self.linear.device)
        line = self.linear_forecast(x)
        parts = line, self.corrections(x, line, self.reads_all).mean(0) if corrected else line.new_zeros(1)
        linear, correction = (part.cpu().double().numpy() * windows.scale.deviation for part in parts)
        return linear + windows.scale.mean, correction
