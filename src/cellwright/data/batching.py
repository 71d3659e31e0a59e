"""Which examples go together. Each function returns their indices."""

import math
from collections.abc import Iterator

import numpy as np

_BATCHES_SORTED_TOGETHER = 20
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.1, 10_000


def shuffled_batches(lengths: np.ndarray, batch_size: int, seed: int, epoch: int) -> list[np.ndarray]:
    """ceil(examples / batch_size) batches, in random order, each of examples of similar length."""
    random = np.random.default_rng([seed, epoch])
    order, pool = random.permutation(len(lengths)), batch_size * _BATCHES_SORTED_TOGETHER
    for start in range(0, len(order), pool):
        chosen = order[start : start + pool]
        chosen[:] = chosen[np.argsort(lengths[chosen], kind="stable")]
    starts = random.permutation(math.ceil(len(order) / batch_size)) * batch_size
    return [order[start : start + batch_size] for start in starts]


def scoring_batches(lengths: np.ndarray, most_steps: int = 4096) -> Iterator[np.ndarray]:
    """Longest first. Padding included, a batch has at most `most_steps` steps, or else one example."""
    order = np.argsort(-lengths, kind="stable")
    while len(order):
        size = max(1, most_steps // max(1, lengths[order[0]]))
        yield order[:size]
        order = order[size:]


def hold_out(classes: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Training and validation examples, given the class of each; pass zeros where there are no classes.

    A random tenth is held out, at most 10,000, evenly over the classes. Every class keeps an example to
    train on, so validation is empty only if no class has two.
    """
    order = np.random.default_rng(seed).permutation(len(classes))
    order = order[np.argsort(classes[order], kind="stable")]
    spare = order[1:][classes[order[1:]] == classes[order[:-1]]]
    count = min(math.ceil(len(classes) * _HELD_OUT_SHARE), _MOST_HELD_OUT, len(spare))
    held = np.zeros(len(classes), bool)
    held[spare[((np.arange(count) + 0.5) * len(spare) / max(count, 1)).astype(int)]] = True
    return np.flatnonzero(~held), np.flatnonzero(held)
