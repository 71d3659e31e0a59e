"""A linear-chain conditional random field: Lafferty, McCallum and Pereira (2001)."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from cellwright.layers.arguments import checked_size
from cellwright.scanning import scan
from cellwright.scanning.checks import checked_lengths

# Added to every probability, so that none underflows. If the higher changes little, the lower is harmless.
_FLOOR, _HIGHER_FLOOR = 1e-35, 1e-28
_BEAM, _MOST_TAGS_WITHOUT_BEAM = 8, 64
_PAIRS_AT_ONCE = 1 << 22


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
        scores, lengths, real = self._checked(scores, lengths)
        transitions, narrow = self.allowed_transitions(), self.num_tags > _MOST_TAGS_WITHOUT_BEAM
        tags, proven = _viterbi(scores, transitions, lengths, narrow)
        if not proven.all():
            tags[:, ~proven] = _viterbi(scores[:, ~proven], transitions, lengths[~proven], False)[0]
        return tags.where(real, 0)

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


class _ForwardStep(nn.Module):
    """Sums over the previous tag as one product of probabilities. The state holds their logarithms."""

    def __init__(self, between: Tensor) -> None:
        super().__init__()
        self.highest = between.detach().amax(0).nan_to_num(neginf=-1e4)
        self.weights = (between - self.highest).exp()

    def forward(self, scores: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        sums, rough = state
        return self._step(scores, sums, _FLOOR), self._step(scores, rough, _HIGHER_FLOOR).detach()

    def _step(self, scores: Tensor, sums: Tensor, floor: float) -> Tensor:
        scale = sums.detach().amax(-1, keepdim=True)
        return ((sums - scale).exp() @ self.weights + floor).log() + self.highest + scale + scores


def _log_partition(scores: Tensor, transitions: Tensor, lengths: Tensor) -> Tensor:
    between, end = transitions[:-1, :-1], transitions[:-1, -1]
    first = scores[0] + transitions[-1, :-1]
    if len(scores) == 1:
        return (first + end).logsumexp(1)
    steps = (lengths - 1).clamp(min=0)
    _, (sums, rough) = scan(_ForwardStep(between), scores[1:], (first, first.detach()), lengths=steps)
    total = (sums + end).logsumexp(1)
    if ((rough.detach() + end.detach()).logsumexp(1) < total + 1).all():
        return total
    # A path fell over 60 nats behind and still won. Only logarithms span that range.
    sums = first
    for step, score in enumerate(scores[1:]):
        pairs = (sums.unsqueeze(2) + between).clamp(min=-1e30)  # a sum of none but -inf has no gradient
        sums = (pairs.logsumexp(1) + score).where((step < steps).unsqueeze(1), sums)
    return (sums + end).logsumexp(1)


def _viterbi(scores: Tensor, transitions: Tensor, lengths: Tensor, narrow: bool) -> tuple[Tensor, Tensor]:
    """The best paths, and whether each is proven best.

    A `narrow` search extends only the leading tags of each step, and bounds what the others could reach. A
    path that attains that bound at every step cannot be beaten.
    """
    between, into = transitions[:-1, :-1].contiguous(), transitions[:-1].T.contiguous()
    highest, edge = between.amax(0), len(between)
    rows_at_once = max(1, _PAIRS_AT_ONCE // between.numel())
    entering = [
        transitions[-1, :-1].expand_as(scores[0])
    ]  # the best path into each tag, before its own score
    leaving = [entering[0] + scores[0]]
    for score in scores[1:]:
        if narrow:
            top, leaders = leaving[-1].topk(_BEAM + 1)
            extended = (between[leaders[:, :-1]] + top[:, :-1, None]).amax(1)
            entering.append(extended.maximum(top[:, -1:] + highest))
        else:
            # With the batch innermost, PyTorch vectorises this whatever the number of tags.
            parts = leaving[-1].T.contiguous().unsqueeze(1).split(rows_at_once, 2)
            entering.append(torch.cat([(part + between.unsqueeze(2)).amax(0) for part in parts], 1).T)
        leaving.append(score + entering[-1])

    # Finding each predecessor again on the way back is far cheaper than keeping one for every tag.
    real = torch.arange(len(scores), device=scores.device).unsqueeze(1) < lengths
    path, attained = [torch.full_like(lengths, edge)], []
    for step in reversed(range(len(scores))):
        best, tag = (leaving[step] + into[path[-1]]).max(1)
        attained.append(best)
        path.append(tag.where(real[step], edge))
    tags = torch.stack(path[:0:-1])
    if not narrow:
        return tags, torch.ones_like(real[0])
    bounds = torch.stack(entering).gather(2, tags.clamp(max=edge - 1).unsqueeze(2)).squeeze(2)
    return tags, ((torch.stack(attained[::-1])[:-1] >= bounds[1:]) | ~real[1:]).all(0)
