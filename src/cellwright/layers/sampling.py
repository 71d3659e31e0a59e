"""Samples a sequence of tokens in one kernel, which feeds each draw back as the next input."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from cellwright.scanning import scan

_STEPS_AT_ONCE = 1024  # bounds the noise in memory, and the wait for Ctrl-C
_BISECTIONS = 26  # more than the bits of a float32's mantissa
_TEMPERATURES = 1e-30, 1e30  # float32 can divide by these, and any beyond them give the same draws


@torch.no_grad()
def sample_tokens(
    predict: Callable[[Tensor, Any], tuple[Tensor, Any]],
    embed: Callable[[Tensor], Tensor],
    x: Tensor,
    state: Any,
    *,
    length: int,
    banned: Tensor,
    temperature: float,
    top_k: int | None,
    generator: torch.Generator,
) -> list[int]:
    """Continues one sequence from its next input `x`, shaped (1, width).

    Give methods or partials: a closure made within cellwright would be traced anew at each call.

    Args:
        predict: from `(x, state)` to the logits, shaped (1, tokens), and the new state.
        embed: from a token, shaped (1,), to the next `x`.
        banned: for each token, whether it must never be drawn.
        temperature: 0 takes the likeliest token.
        top_k: draw only from this many of the likeliest tokens, and any that tie with the last of them.

    Raises:
        FloatingPointError: if logits are NaN or infinite, so that they give no distribution.
    """
    scale = count = None
    if temperature and top_k != 1:
        scale = torch.tensor(1 / min(max(temperature, _TEMPERATURES[0]), _TEMPERATURES[1]), device=x.device)
        if top_k is not None and top_k < len(banned):
            count = torch.tensor(float(top_k), device=x.device)
    step: Any = _Step(predict, embed, banned, scale, count)
    tokens: list[int] = []
    carried = x, state
    while remaining := length - len(tokens):
        uniform = torch.rand(
            min(remaining, _STEPS_AT_ONCE), 1, sum(_square(len(banned))), generator=generator
        )
        noise = uniform.clamp_(min=1e-30).log_().neg_().to(x.device)
        drawn, carried = scan(step, noise, carried, has_output=True)
        if (drawn < 0).any():
            raise FloatingPointError("its logits are not finite")
        tokens += drawn.flatten().tolist()
    return tokens


class _Step(NamedTuple):
    """The options are tensors, so that one kernel serves all their values."""

    predict: Callable[[Tensor, Any], tuple[Tensor, Any]]
    embed: Callable[[Tensor], Tensor]
    banned: Tensor
    scale: Tensor | None  # of the logits; None takes the likeliest token
    top_k: Tensor | None

    def __call__(self, noise: Tensor, carried: tuple[Tensor, Any]) -> tuple[Tensor, tuple[Tensor, Any]]:
        logits, state = self.predict(*carried)
        logits = logits.masked_fill(self.banned, -math.inf)
        highest = logits.amax(-1, True)  # NaN if any is
        if self.scale is None:
            token = logits.argmax(-1)
        else:
            weights = ((logits - highest) * self.scale).exp()
            if self.top_k is not None:
                weights = weights.masked_fill(logits < _kth_largest(logits, self.top_k), 0)
            token = _draw(weights, noise)
        is_drawn = highest[:, 0].isfinite()
        return token.where(is_drawn, -1), (self.embed(token.where(is_drawn, 0)), state)


def _square(count: int) -> tuple[int, int]:
    """The rows and columns of a near square with room for so many entries. A row fills whole vectors."""
    columns = 16 * math.ceil(math.sqrt(count) / 16)
    return math.ceil(count / columns), columns


def _draw(weights: Tensor, noise: Tensor) -> Tensor:
    """An index with a chance in proportion to its weight: the largest weight over exponential noise.

    With the weights as a square, drawing a row and then an entry takes only 2 sqrt(n) random numbers.
    """
    rows, columns = _square(weights.shape[1])
    of_rows, of_columns = noise.split([rows, columns], 1)
    square = functional.pad(weights, (0, rows * columns - weights.shape[1])).unflatten(1, (rows, columns))
    row = (square.sum(2) / of_rows).argmax(1)
    entries = square.gather(1, row[:, None, None].expand(-1, 1, columns))[:, 0]
    return row * columns + (entries / of_columns).argmax(1)


def _kth_largest(logits: Tensor, k: Tensor) -> Tensor:
    """A bound just under it, found by bisection, since a kernel cannot sort."""
    high = logits.amax(-1, True)
    low = logits.where(logits > -math.inf, high).amin(-1, True)
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        enough = (logits >= middle).to(logits.dtype).sum(-1, True) >= k
        low, high = middle.where(enough, low), high.where(enough, middle)
    return low
