"""Which examples go together. Each function returns their indices."""

import hashlib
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


def fingerprint(content: str | bytes) -> int:
    """A 64-bit hash, the same in every process, by which copies of an example are found."""
    data = content.encode(errors="replace") if isinstance(content, str) else content
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), signed=True)


def hold_out(
    classes: np.ndarray, seed: int, groups: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Training and validation examples, given the class of each; pass zeros where there are no classes.

    A random tenth is held out, about 10,000 at most, evenly over the classes. Examples that are equal in
    `groups`, such as copies with one `fingerprint`, stay on one side. Every class keeps an example to train
    on, so validation is empty if no class has two groups.
    """
    count = len(classes)
    _, firsts, groups, sizes = np.unique(
        np.arange(count) if groups is None else groups,
        return_index=True,
        return_inverse=True,
        return_counts=True,
    )
    order = np.random.default_rng(seed).permutation(count)
    order = order[np.argsort(classes[order], kind="stable")]
    is_spare = np.ones(len(sizes), bool)
    is_spare[groups[order[np.unique(classes[order], return_index=True)[1]]]] = False
    # One text that fills much of a file, such as the empty one, would be most of the validation part.
    is_small = sizes <= max(count * _HELD_OUT_SHARE / 2, 1)
    if (is_spare & is_small).any():
        is_spare &= is_small
    spare = groups[order[is_spare[groups[order]] & (firsts[groups[order]] == order)]]
    share = min(_HELD_OUT_SHARE, _MOST_HELD_OUT / max(count, 1))
    chosen = min(math.ceil(len(sizes) * share), _MOST_HELD_OUT, len(spare))
    held = np.isin(groups, spare[((np.arange(chosen) + 0.5) * len(spare) / max(chosen, 1)).astype(int)])
    return np.flatnonzero(~held), np.flatnonzero(held)
