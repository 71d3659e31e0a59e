"""The weights and data of one case, which every contender is given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from cellwright import layers
from cellwright.bench.suites import Case
from cellwright.layers.stack import Stack

_RESETS_PER_SEQUENCE = 3


class Unavailable(Exception):
    """A peer cannot take part. The message says why."""


@dataclass(frozen=True)
class Contender:
    call: Callable[[], Any]  # all that is timed
    read: Callable[[Any], Sequence[Any]] = list  # a call's result as arrays: the output, then any gradients
    precision: str = "float32"
    is_peer: bool = True  # otherwise a baseline: reported, but never the fastest peer
    same_work: bool = True


class MinimalGatedUnit(nn.Module):
    """A user's cell: the library knows nothing of it."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.gate = nn.Linear(input_size + hidden_size, hidden_size)
        self.candidate = nn.Linear(input_size + hidden_size, hidden_size)

    def forward(self, x: Tensor, h: Tensor) -> Tensor:
        f = torch.sigmoid(self.gate(torch.cat([x, h], -1)))
        return (1 - f) * h + f * torch.tanh(self.candidate(torch.cat([x, f * h], -1)))


_LAYERS: dict[str, Callable[..., Stack]] = {
    "rnn": layers.RNN,
    "gru": layers.GRU,
    "lstm": layers.LSTM,
    "peephole": partial(layers.LSTM, variant="vanilla"),
    "cifg": partial(layers.LSTM, variant="cifg"),
    "layer-norm": partial(layers.LSTM, layer_norm=True),
    "indrnn": layers.IndRNN,
    "sru": layers.SRU,
    "user": partial(layers.Recurrent, MinimalGatedUnit),
}


class Problem:
    def __init__(self, case: Case) -> None:
        steps, batch, input_size, hidden_size = case.shape
        torch.manual_seed(0)
        self.case, self.training = case, case.work == "training"
        self.layer = _LAYERS[case.cell](input_size, hidden_size, **dict(case.sizes)).to(case.device)
        self.weights = {
            name.removesuffix("_l0").removeprefix("cells.0."): parameter
            for name, parameter in self.layer.named_parameters()
        }
        if "gain_hh" in self.weights:
            # At a gain of one the layer-norm LSTM is chaotic, and no two implementations agree for long.
            nn.init.uniform_(self.weights["gain_hh"], 0.1, 0.3)
        self.x = torch.randn(steps, batch, input_size, device=case.device, requires_grad=self.training)
        self.output_gradient = torch.randn(steps, batch, hidden_size, device=case.device)
        self.lengths = self.resets = None
        if case.boundaries == "lengths":
            # Evenly spread in a random order, and one sequence fills the tensor, as in any padded batch.
            self.lengths = (
                torch.linspace(steps, max(steps // 4, 1), batch).round().long()[torch.randperm(batch)]
            )
        if case.boundaries == "resets":
            self.resets = torch.rand(steps, batch, device=case.device) < _RESETS_PER_SEQUENCE / steps

    def flops(self) -> int:
        """Those of matrix products alone, padding left out. A backward pass has two for each forward one."""
        steps, batch = self.case.shape[:2]
        rows = steps * batch if self.lengths is None else int(self.lengths.sum())
        return product_flops(rows, list(self.weights.values()), self.training)

    def is_real(self) -> Tensor:
        """Shaped (time, batch, 1): false on padding."""
        assert self.lengths is not None
        return (torch.arange(len(self.x))[:, None] < self.lengths)[..., None].to(self.x.device)


def product_flops(rows: int, weights: Sequence[Tensor], training: bool) -> int:
    return 2 * rows * sum(weight.numel() for weight in weights if weight.dim() == 2) * (3 if training else 1)
