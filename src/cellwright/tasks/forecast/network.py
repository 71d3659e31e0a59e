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
    trust: torch.Tensor  # the share of the correction that is used outside training

    def __init__(self, settings: Settings, features: Features, fit: Fit) -> None:
        super().__init__()
        assert settings.window and settings.horizon
        self.fit, self.terms = fit, Terms.of(features, settings.window, settings.horizon)
        self.register_buffer("linear", torch.zeros(self.terms.size, settings.horizon))
        self.register_buffer("trust", torch.ones(()))
        self.recurrent = recurrent_layers(settings, features.width)
        self.dropout = layers.Dropout(settings.dropout)
        self.head = nn.Linear(self.recurrent.output_size, settings.horizon)
        for parameter in self.head.parameters():  # training starts from the linear forecast
            nn.init.zeros_(parameter)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        forecast, correction = self.parts(x)
        return forecast + (correction if self.training else self.trust * correction)

    def parts(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        with torch.autocast(x.device.type, enabled=False):  # a level needs more digits than bfloat16 has
            forecast = self.terms.design(x) @ self.linear
        unit: torch.Tensor | float = self.fit.error
        if not self.fit.steady:
            # A drifting series goes where training never was, so each window gets its own centre and scale.
            past = x[..., 0] - x[..., 0].mean(0)
            spread = ((past.square().mean(0) + self.fit.spread**2) / 2).sqrt()
            x = x.select_scatter(past / spread, 2, 0)
            unit = spread[:, None] * (self.fit.error / self.fit.spread)
        outputs, _ = self.recurrent(x)
        return forecast, unit * self.head(self.dropout(outputs[-1])).float()

    def forecast(self, windows: Windows, origins: np.ndarray) -> np.ndarray:
        """(origins, horizon), in the file's units."""
        linear, correction = self.forecast_parts(windows, origins)
        return linear + float(self.trust) * correction

    @torch.no_grad()
    def forecast_parts(self, windows: Windows, origins: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        parts = self.parts(windows.inputs(origins).to(self.linear.device))
        linear, correction = (part.cpu().double().numpy() * windows.scale.deviation for part in parts)
        return linear + windows.scale.mean, correction
