"""An output layer and its cross-entropy as one compiled step."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from cellwright.scanning.job import Job
from cellwright.scanning.running import run


def _step(cell: None, inputs: Sequence[Tensor], states: Sequence[Tensor]) -> list[Tensor]:
    hidden, target = inputs
    logits = functional.linear(hidden, cell.weight, cell.bias)
    chosen = torch.where(torch.arange(logits.shape[-1]) == target, logits, 0).sum(-1, keepdim=True)
    return [logits.logsumexp(-1, keepdim=True) - chosen]


def linear_cross_entropy(hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor) -> Tensor:
    cell = torch.nn.Module()
    cell.weight, cell.bias = weight, bias
    job = Job(
        cell,
        _step,
        (),
        [hidden[None], targets[None, :, None].to(hidden.dtype)],
        [hidden.new_zeros(len(hidden), 1)],
    )
    return run(job)[1][:, 0]
