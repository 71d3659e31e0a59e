"""Train a denoiser on whole signals, then freeze it and run it on samples as they arrive."""

import torch
from torch import nn

import cellwright as cw


def signals(steps, count):
    """Noisy sine waves and the clean ones, shaped (steps, count, 1)."""
    speed, start = 0.05 + 0.1 * torch.rand(count, 1), 7 * torch.rand(count, 1)
    phase = torch.arange(steps)[:, None, None] * speed + start
    return phase.sin() + 0.5 * torch.randn(steps, count, 1), phase.sin()


torch.manual_seed(0)
layer, head = cw.LSTM(1, 32), nn.Linear(32, 1)
optimizer = torch.optim.Adam([*layer.parameters(), *head.parameters()], 0.01)
for _ in range(150):
    noisy, clean = signals(100, 16)
    optimizer.zero_grad()
    (head(layer(noisy)[0]) - clean).square().mean().backward()
    optimizer.step()

frozen, state, estimates = cw.freeze(layer), None, []
noisy, clean = signals(2000, 1)
with torch.no_grad():
    for sample in noisy.split(1):  # chunks of any length give the same result
        output, state = frozen(sample, state)
        estimates.append(head(output))

left = (torch.cat(estimates) - clean).square().mean() / (noisy - clean).square().mean()
print(f"share of the noise removed {1 - left:.2f}")
