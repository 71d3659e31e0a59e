"""Softmaxes that cost less than the full one."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from cellwright import layers


class Sampler:
    """The tokens of a sampled softmax (Jean et al., 2015): the batch's own, and about `samples` drawn.

    A drawn token stands for 1 / its chance of them, so the softmax's denominator is estimated without bias.
    """

    def __init__(self, counts: Tensor, samples: int) -> None:
        weights = (counts + 1.0).sqrt()
        falling = weights.sort(descending=True).values
        # The commonest tokens are certain, and the others share the rest of the samples by their weights.
        scale = ((samples - torch.arange(len(counts))) / falling.flip(0).cumsum(0).flip(0)).max()
        self.chances = (scale * weights).clamp(max=1).float()

    def draw(self, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The tokens, what is added to the logit of each, and the targets' places among them."""
        chances = self.chances.to(targets.device).index_fill(0, targets, 1.0)
        tokens = (torch.rand_like(chances) < chances).nonzero()[:, 0]
        return tokens, -chances[tokens].log(), torch.searchsorted(tokens, targets)


def cluster_count(tokens: int) -> int:
    return math.isqrt(tokens - 1) + 1


class TwoLevelSoftmax(nn.Module):
    """p(token) = p(its cluster) * p(token given the cluster).

    Tokens are dealt in turn to ceil(sqrt(V)) clusters. A target then costs 2 sqrt(V) logits, not V.
    """

    def __init__(self, width: int, tokens: int, clusters: int | None = None) -> None:
        super().__init__()
        self.tokens, self.count = tokens, clusters or cluster_count(tokens)
        self.clusters = nn.Linear(width, self.count)
        self.weight = nn.Parameter(
            torch.empty(self.count, -(-tokens // self.count), width).uniform_(-0.1, 0.1)
        )
        self.bias = nn.Parameter(torch.zeros(self.weight.shape[:2]))

    def forward(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """The loss in nats of each row."""
        cluster, place = targets % self.count, targets // self.count
        order = cluster.argsort(stable=True)
        groups = hidden.index_select(0, order).split(cluster.bincount(minlength=self.count).tolist())
        products = [
            rows @ weight.T for rows, weight in zip(groups, self.weight.unbind(), strict=True) if len(rows)
        ]
        logits = torch.cat(products).index_select(0, order.argsort()) + self._bias().index_select(0, cluster)
        of_cluster = layers.linear_cross_entropy(hidden, self.clusters.weight, self.clusters.bias, cluster)
        return of_cluster + functional.cross_entropy(logits, place, reduction="none")

    def log_probabilities(self, hidden: Tensor) -> Tensor:
        """Of every token, given hidden vectors shaped (..., width)."""
        products = functional.linear(hidden, self.weight.flatten(0, 1)).unflatten(-1, self.bias.shape)
        within = (products + self._bias()).log_softmax(-1)
        return (within.mT + self.clusters(hidden).log_softmax(-1).unsqueeze(-2)).flatten(-2)[
            ..., : self.tokens
        ]

    @torch.no_grad()
    def inherit(self, earlier: "TwoLevelSoftmax") -> None:
        """It has our clusters and our first tokens. A new token begins like its cluster's rarest."""
        self.clusters.load_state_dict(earlier.clusters.state_dict())
        tokens = torch.arange(self.tokens)
        cluster, place = tokens % self.count, tokens // self.count
        earlier_place = torch.minimum(place, (earlier.tokens - 1 - cluster) // self.count)
        self.weight[cluster, place] = earlier.weight[cluster, earlier_place]
        self.bias[cluster, place] = earlier.bias[cluster, earlier_place]

    def _bias(self) -> Tensor:
        """Minus infinity at the last places, which hold no token."""
        numbers = torch.arange(self.bias.numel(), device=self.bias.device).view(-1, self.count).T
        return self.bias.masked_fill(numbers >= self.tokens, -math.inf)
