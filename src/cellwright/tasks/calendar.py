"""The time of day, of the week and of the year, as waves that a network can read."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

MICROSECONDS = 10**6


def cycles(step: float, span: float, fewest: Mapping[int, int], harmonics: int) -> list[list[float]]:
    """Each cycle that `span` holds its `fewest` times, as the periods of its harmonics. All in seconds."""
    return [
        [cycle / harmonic for harmonic in range(1, harmonics + 1) if cycle / harmonic >= 2 * step]
        for cycle, count in fewest.items()
        if 2 * step <= cycle <= span / count
    ]


def waves(times: Tensor, periods: Tensor) -> Tensor:
    """A last axis with a sine and a cosine for each period. Both arguments are in microseconds."""
    turns = times.double()[..., None] / periods
    angles = 2 * math.pi * (turns - turns.floor()).float()
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(-2)
