"""A linear-chain conditional random field: Lafferty, McCallum and Pereira (2001)."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from cellwright import internals
from cellwright.layers.arguments import checked_size
from cellwright.scanning import scan
from cellwright.scanning.arguments import checked_lengths

_LEAST_ACCURATE_SUM = 1e-30  # of probabilities in float32: a smaller one may have lost terms to underflow


class CRF(nn.Module):
    """Scores a sequence of tags as the sum of each step's score for its tag, and of learned transitions.

    Scores are (time, batch, num_tags), tags are (time, batch), and padding past `lengths` is never read.

    Args:
        allowed: booleans (num_tags + 1, num_tags + 1), true where the column's tag may follow the row's.
            As in `transitions`, the last row is the start of a sequence and the last column is its end.

    Example:
        >>> crf, scores = CRF(5), torch.randn(9, 2, 5)
        >>> loss = crf(scores, torch.randint(5, (9, 2)), lengths=[9, 4]).mean()
        >>> tags = crf.decode(scores, lengths=[9, 4])
    """

    forbidden: Tensor

    def __init__(self, num_tags: int, allowed: Any = None) -> None:
        super().__init__()
        self.num_tags = checked_size("num_tags", num_tags)
        shape = num_tags + 1, num_tags + 1
        allowed = torch.ones(shape) if allowed is None else torch.as_tensor(allowed)
        if allowed.shape != shape:
            raise ValueError(f"allowed must be shaped {shape}; got {tuple(allowed.shape)}")
        self.transitions = nn.Parameter(torch.zeros(shape))
        self.register_buffer("forbidden", allowed.logical_not(), persistent=False)

    def forward(self, scores: Tensor, tags: Tensor, lengths: Any = None) -> Tensor:
        """The negative log-likelihood of each sequence's tags, which is infinite if they are not allowed."""
        scores, lengths, real = self._checked(scores, lengths)
        if tags.shape != real.shape:
            raise ValueError(f"tags must be shaped {tuple(real.shape)}; got {tuple(tags.shape)}")
        transitions, edge = self.allowed_transitions(), self.num_tags
        # Relative to the given tags' scores, the sums stay small and so keep their precision.
        scores = scores - scores.gather(2, tags.where(real, 0).unsqueeze(2))
        path = functional.pad(tags.where(real, edge), (0, 0, 1, 1), value=edge)
        steps = transitions.flatten().gather(0, (path[:-1] * (edge + 1) + path[1:]).flatten())
        given = steps.view(path[1:].shape).where(functional.pad(real, (0, 0, 1, 0), value=True), 0).sum(0)
        with torch.autocast(scores.device.type, enabled=False):
            return (_log_partition(scores, transitions, lengths) - given).where(lengths > 0, 0)

    @torch.no_grad()
    def decode(self, scores: Tensor, lengths: Any = None) -> Tensor:
        """The best allowed tags of each sequence, and zeros past its length."""
        scores, lengths, _ = self._checked(scores, lengths)
        with torch.autocast(scores.device.type, enabled=False):
            return _viterbi(scores, self.allowed_transitions(), lengths)

    def allowed_transitions(self) -> Tensor:
        """`transitions` in float32 or wider, with minus infinity where they are not allowed."""
        wide = torch.promote_types(self.transitions.dtype, torch.float32)
        return self.transitions.to(wide).masked_fill(self.forbidden, -math.inf)

    def _checked(self, scores: Tensor, lengths: Any) -> tuple[Tensor, Tensor, Tensor]:
        if scores.dim() != 3 or scores.shape[2] != self.num_tags or not len(scores):
            raise ValueError(f"scores must be (time > 0, batch, {self.num_tags}); got {tuple(scores.shape)}")
        steps, batch, _ = scores.shape
        lengths = checked_lengths(lengths, steps, batch)
        lengths = (torch.full((batch,), steps) if lengths is None else lengths).to(scores.device)
        real = torch.arange(steps, device=scores.device).unsqueeze(1) < lengths
        wide = torch.promote_types(self.transitions.dtype, torch.float32)
        return scores.to(wide).where(real.unsqueeze(2), 0), lengths, real

    def extra_repr(self) -> str:
        return str(self.num_tags)


def _log_partition(scores: Tensor, transitions: Tensor, lengths: Tensor) -> Tensor:
    """The forward algorithm. Its state, alpha, is the logarithm of the sum over the paths to each tag."""
    start, between, end = transitions[-1, :-1], transitions[:-1, :-1], transitions[:-1, -1]
    first, steps = start + scores[0], (lengths - 1).clamp(min=0)
    underflow, alpha = scan(
        partial(_product_step, between), scores[1:], first, has_output=True, lengths=steps
    )
    if internals.is_transformed():  # a vmap takes one branch for all its members
        underflow = internals.unwrapped(underflow)
    if underflow.any():
        _, alpha = scan(partial(_exact_step, between), scores[1:], first, lengths=steps)
    return (alpha + end).logsumexp(1)


def _exact_step(between: Tensor, score: Tensor, alpha: Tensor) -> Tensor:
    pairs = (alpha[:, :, None] + between).clamp(min=-1e30)  # a sum of none but -inf has no gradient
    return pairs.logsumexp(1) + score


def _product_step(between: Tensor, score: Tensor, alpha: Tensor) -> tuple[Tensor, Tensor]:
    """The same as a matrix product, with an exponential for each tag and not for each pair of tags.

    It outputs whether a sum may have underflowed.
    """
    scale, highest = alpha.detach().amax(-1, keepdim=True), between.detach().amax(0).nan_to_num(neginf=0)
    sums = (alpha - scale).exp() @ (between - highest).exp()
    return sums.amin(-1) < _LEAST_ACCURATE_SUM, sums.log() + scale + highest + score


def _viterbi(scores: Tensor, transitions: Tensor, lengths: Tensor) -> Tensor:
    """Finding each predecessor again on the way back is far cheaper than keeping one for every tag."""
    _, batch, edge = scores.shape
    start, end = transitions[-1, :-1].expand(batch, -1), lengths.new_full((batch,), edge)
    best, _ = scan(partial(_extend, transitions[:-1, :-1]), scores, start, has_output=True, lengths=lengths)
    return scan(partial(_predecessor, transitions[:-1].T), best, end, lengths=lengths, reverse=True)[0]


def _extend(between: Tensor, score: Tensor, entering: Tensor) -> tuple[Tensor, Tensor]:
    """Outputs the score of the best path to each tag. The state lacks the tag's own score."""
    best = entering + score
    return best, (best[:, :, None] + between).amax(1)


def _predecessor(into: Tensor, best: Tensor, following: Tensor) -> Tensor:
    return (best + into[following]).argmax(-1)
