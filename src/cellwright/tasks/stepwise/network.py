"""Two linear models and two recurrent networks, blended as validation finds best."""

import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from cellwright.scanning import scan
from cellwright.tasks.recurrent import advance, recurrent_layers
from cellwright.tasks.settings.supervised import Settings
from cellwright.tasks.targets import Target
from cellwright.training.task import State

LINEAR_MEMBERS, MEMBERS = 2, 4

_TIME_SCALES = 1 / 16, 1 / 2, 4  # of the running averages, in windows
_STEPS_AT_ONCE, _MOST_STEPS_A_SERIES = 1 << 13, 512


class RunningAverages(nn.Module):
    """Exponential moving averages of the first `count` channels, at several time scales.

    A network would need very many updates to learn such slow memories, as of rain in the soil, by itself.
    """

    rates: Tensor

    def __init__(self, count: int, window: int) -> None:
        super().__init__()
        rates = torch.tensor([1 / max(scale * window, 1) for scale in _TIME_SCALES])
        self.count = max(count, 1)  # a table of categories alone gives its first, as a scan needs a state
        self.width = self.count * len(rates)
        self.register_buffer("rates", rates.repeat_interleave(self.count), persistent=False)

    def forward(self, x: Tensor, average: Tensor) -> Tensor:
        return average + self.rates * (x - average)

    def run(
        self, x: Tensor, start: Tensor | None = None, resets: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        x = torch.cat([x[..., : self.count]] * len(_TIME_SCALES), 2)
        return scan(self, x, torch.zeros_like(x[0]) if start is None else start, resets=resets)


class Member(nn.Module):
    """Recurrent layers, and a head that also sees the step's own input."""

    def __init__(self, settings: Settings, width: int, outputs: int) -> None:
        super().__init__()
        self.recurrent, self.dropout = recurrent_layers(settings, width), settings.dropout
        size = self.recurrent.output_size
        self.from_input, self.from_state = nn.Linear(width, size), nn.Linear(size, size, bias=False)
        self.output, self.shortcut = nn.Linear(size, outputs), nn.Linear(width, outputs, bias=False)
        nn.init.zeros_(self.shortcut.weight)
        if settings.cell in ("gru", "lstm"):
            _spread_memories(self.recurrent, settings)

    def forward(self, x: Tensor, state: State, **options: Tensor | None) -> tuple[Tensor, State]:
        hidden, state = advance(functools.partial(self.recurrent, **options), x, state)
        if self.training and self.dropout:  # one mask for a whole window, as its steps are alike
            hidden = hidden * functional.dropout(torch.ones_like(hidden[0]), self.dropout)
        hidden = hidden + (self.from_input(x) + self.from_state(hidden)).relu()
        return (self.output(hidden) + self.shortcut(x)).float(), state


@torch.no_grad()
def _spread_memories(layer: nn.Module, settings: Settings) -> None:
    """A third of the units start with a short memory, and the others with one of up to two windows.

    This follows the chrono initialisation of Tallec and Ollivier (2018).
    """
    for name, bias in layer.named_parameters():
        if name.startswith("bias_ih"):
            first, keeping, *_ = bias.split(settings.hidden_size)
            keeping.uniform_(-0.5, 1).relu_().mul_(math.log(2 * settings.window))
            if settings.cell == "lstm":
                first.copy_(-keeping)


def blended(members: Tensor, shares: Tensor) -> Tensor:
    """From (..., members, outputs) to (..., outputs)."""
    return (members * shares[:, None]).sum(-2)


class Network(nn.Module):
    """Maps features (time, batch, width) to outputs for `target`. No step depends on a later one.

    `steady` learns with a random offset on each sensor that drifts, and so does the second linear model.
    `remembering` learns from the sensors as they are, and from their running averages.
    """

    linear: Tensor  # the weights and then the bias of both linear models
    spreads: Tensor  # the deviations of the running averages
    shares: Tensor  # of the plain linear model, the one fitted under drift, `steady` and `remembering`

    def __init__(self, settings: Settings, width: int, measured: int, target: Target) -> None:
        super().__init__()
        self.target, self.averages = target, RunningAverages(measured, settings.window)
        self.register_buffer("linear", torch.zeros(LINEAR_MEMBERS, width + 1, target.width))
        self.register_buffer("spreads", torch.ones(self.averages.width))
        self.register_buffer("shares", torch.full((MEMBERS,), 1 / MEMBERS))
        self.steady = Member(settings, width, target.width)
        self.remembering = Member(settings, width + self.averages.width, target.width)

    def forward(self, x: Tensor) -> Tensor:
        return blended(self.members(x)[0], self.shares)

    def members(self, x: Tensor, state: State = (), lengths: Tensor | None = None) -> tuple[Tensor, State]:
        """Shaped (time, batch, members, outputs)."""
        recurrent, state = self.recurrent_members(x, x, state, lengths=lengths)
        return torch.stack([*self.linear_members(x), *recurrent], 2), state

    def linear_members(self, x: Tensor) -> list[Tensor]:
        return [x @ weights[:-1] + weights[-1] for weights in self.linear.unbind()]

    def recurrent_members(
        self, x: Tensor, drifted: Tensor, state: State, **options: Tensor | None
    ) -> tuple[Sequence[Tensor], State]:
        """`options` are a layer's `lengths` or `resets`."""
        half = len(state) // 2
        averages, last = self.averages.run(x, state[-1] if state else None, options.get("resets"))
        steady, first = self.steady(drifted, state[:half], **options)
        extended = torch.cat([x, averages / self.spreads], 2)
        remembering, second = self.remembering(extended, state[half:-1], **options)
        return (steady, remembering), (*first, *second, last)

    @torch.no_grad()
    def read(self, x: Tensor, starts: np.ndarray, lengths: np.ndarray) -> Iterator[tuple[Tensor, Tensor]]:
        """Runs over stretches of `x` (rows, width). Yields row numbers and their `members`, in parts."""
        device, order = self.shares.device, np.argsort(-lengths, kind="stable")
        while len(order):
            longest = int(lengths[order[0]])
            chosen = order[: _STEPS_AT_ONCE // min(longest, _MOST_STEPS_A_SERIES)]
            chosen = chosen[2 * lengths[chosen] >= longest]  # so that at most half is padding
            order, state = order[len(chosen) :], State()
            first, counts = torch.from_numpy(starts[chosen]), torch.from_numpy(lengths[chosen])
            for steps in torch.arange(longest)[:, None].split(_STEPS_AT_ONCE // len(chosen)):
                rows, real = first + steps.minimum(counts - 1), steps < counts
                members, state = self.members(x[rows].to(device), state, real.sum(0))
                yield rows[real], members.cpu()[real]

    @torch.no_grad()
    def inherit(self, earlier: "Network") -> None:
        """New classes come after the old ones, and keep their random weights. The linear models are new."""
        self.spreads.copy_(earlier.spreads)
        for own, old in zip(self.parameters(), earlier.parameters(), strict=True):
            own[: len(old)] = old
