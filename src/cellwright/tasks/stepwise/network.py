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
_LEAST_SPREAD = 0.05
_STEPS_AT_ONCE, _MOST_STEPS_A_SERIES = 1 << 13, 512


class RunningAverages(nn.Module):
    """Exponential moving averages of the first `count` channels, at several time scales.

    A network would need very many updates to learn such slow memories, as of rain in the soil, by itself.
    """

    rates: Tensor
    spreads: Tensor  # the deviation of each average in training

    def __init__(self, count: int, window: int) -> None:
        super().__init__()
        rates = torch.tensor([1 / max(scale * window, 1) for scale in _TIME_SCALES])
        self.count, self.width = count, count * len(rates)
        self.register_buffer("rates", rates.repeat_interleave(count), persistent=False)
        self.register_buffer("spreads", torch.ones(self.width))

    def forward(self, x: Tensor, last: Tensor | None, resets: Tensor | None) -> tuple[Tensor, Tensor]:
        x = torch.cat([x[..., : self.count]] * len(_TIME_SCALES), 2)
        averages, last = scan(self._step, x, torch.zeros_like(x[0]) if last is None else last, resets=resets)
        return averages / self.spreads, last

    def _step(self, x: Tensor, average: Tensor) -> Tensor:
        return average + self.rates * (x - average)

    def fit(self, x: Tensor, resets: Tensor) -> None:
        self.spreads.copy_(self(x, None, resets)[0].std((0, 1), correction=0) + _LEAST_SPREAD)


class Member(nn.Module):
    """Recurrent layers, and a head that also sees the step's input. The first channels may be `averaged`."""

    def __init__(self, settings: Settings, width: int, outputs: int, averaged: int = 0) -> None:
        super().__init__()
        self.averages = RunningAverages(averaged, settings.window) if averaged else None
        width += averaged * len(_TIME_SCALES)
        self.recurrent, self.dropout = recurrent_layers(settings, width), settings.dropout
        size = self.recurrent.output_size
        self.from_input, self.from_state = nn.Linear(width, size), nn.Linear(size, size, bias=False)
        self.output, self.shortcut = nn.Linear(size, outputs), nn.Linear(width, outputs, bias=False)
        nn.init.zeros_(self.shortcut.weight)
        if settings.cell in ("gru", "lstm"):
            _spread_memories(self.recurrent, settings)

    def forward(self, x: Tensor, state: State = (), **options: Tensor) -> tuple[Tensor, State]:
        """`options` are a layer's `lengths` or `resets`. The running averages come last in the state."""
        own = State()
        if self.averages:
            averages, last = self.averages(x, state[-1] if state else None, options.get("resets"))
            x, state, own = torch.cat([x, averages], 2), state[:-1], (last,)
        hidden, state = advance(functools.partial(self.recurrent, **options), x, state)
        if self.training and self.dropout:  # one mask for a whole window, as its steps are alike
            hidden = hidden * functional.dropout(torch.ones_like(hidden[0]), self.dropout)
        hidden = hidden + (self.from_input(x) + self.from_state(hidden)).relu()
        return (self.output(hidden) + self.shortcut(x)).float(), state + own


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
    shares: Tensor  # of the plain linear model, the one fitted under drift, `steady` and `remembering`

    def __init__(self, settings: Settings, width: int, measured: int, target: Target) -> None:
        super().__init__()
        self.target = target
        self.register_buffer("linear", torch.zeros(LINEAR_MEMBERS, width + 1, target.width))
        self.register_buffer("shares", torch.full((MEMBERS,), 1 / MEMBERS))
        self.steady = Member(settings, width, target.width)
        self.remembering = Member(settings, width, target.width, measured)

    def forward(self, x: Tensor) -> Tensor:
        members = [*self._linear_members(x), self.steady(x)[0], self.remembering(x)[0]]
        return blended(torch.stack(members, 2), self.shares)

    def _linear_members(self, x: Tensor) -> list[Tensor]:
        return [x @ weights[:-1] + weights[-1] for weights in self.linear.unbind()]

    def in_use(self) -> list[Member]:
        """The recurrent members that have a share, the larger first."""
        shares = dict(
            zip((self.steady, self.remembering), self.shares[LINEAR_MEMBERS:].tolist(), strict=True)
        )
        return sorted(filter(shares.get, shares), key=lambda member: -shares[member])

    @torch.no_grad()
    def read(
        self, x: Tensor, starts: np.ndarray, lengths: np.ndarray, wanted: Sequence[Member]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Runs over stretches of `x` (rows, width), and yields some row numbers at a time with their outputs.

        Those are shaped (rows, members, outputs), and are zero for a recurrent member that is not `wanted`.
        """
        device, order = self.shares.device, np.argsort(-lengths, kind="stable")
        while len(order):
            longest = int(lengths[order[0]])
            chosen = order[: _STEPS_AT_ONCE // min(longest, _MOST_STEPS_A_SERIES)]
            chosen = chosen[2 * lengths[chosen] >= longest]  # so that at most half is padding
            order, states = order[len(chosen) :], dict.fromkeys(wanted, State())
            first, counts = torch.from_numpy(starts[chosen]), torch.from_numpy(lengths[chosen])
            for steps in torch.arange(longest)[:, None].split(_STEPS_AT_ONCE // len(chosen)):
                rows, real = first + steps.minimum(counts - 1), steps < counts
                linear = self._linear_members(part := x[rows].to(device))
                outputs = dict.fromkeys((self.steady, self.remembering), torch.zeros_like(linear[0]))
                for member in wanted:
                    outputs[member], states[member] = member(part, states[member], lengths=real.sum(0))
                yield rows[real], torch.stack([*linear, *outputs.values()], 2).cpu()[real]

    @torch.no_grad()
    def inherit(self, earlier: "Network") -> None:
        """New classes come after the old ones, and keep their random weights. The linear models are new."""
        for own, old in (self.steady, earlier.steady), (self.remembering, earlier.remembering):
            for weight, source in zip(own.state_dict().values(), old.state_dict().values(), strict=True):
                weight[: len(source)] = source
