"""The algebra of strided views, against the positions that each one lists."""

import itertools
import random

import pytest

from cellwright.compiler.views import View, are_disjoint, compose, locate


def positions(view):
    indices = itertools.product(*map(range, view.shape))
    return [view.offset + sum(i * s for i, s in zip(index, view.strides, strict=True)) for index in indices]


def random_view(rng, size):
    """Of an array of `size` elements: reshaped, then sliced, permuted and flipped."""
    shape = []
    while size > 1:
        shape.append(rng.choice([n for n in range(2, size + 1) if size % n == 0]))
        size //= shape[-1]
    view = View.dense(shape)
    for axis, extent in enumerate(shape):
        if rng.random() < 0.4:
            start = rng.randrange(extent)
            view = view.narrow(axis, start, rng.randint(1, extent - start))
        view = view.flip(axis) if rng.random() < 0.15 else view
    return view.permute(rng.sample(range(len(shape)), len(shape))) if rng.random() < 0.5 else view


@pytest.fixture
def pairs():
    rng = random.Random(0)
    return [(random_view(rng, 48), random_view(rng, 48), rng) for _ in range(1000)]


def test_merging_and_bounds_keep_the_positions(pairs):
    for view, _, _ in pairs:
        listed = positions(view)
        assert positions(view.merged()) == listed
        assert view.bounds == (min(listed), max(listed) + 1)


def test_a_view_of_a_view_picks_the_same_elements(pairs):
    nested = [(random_view(rng, inner.size), inner) for inner, _, rng in pairs]
    composed = [(outer, inner, both) for outer, inner in nested if (both := compose(outer, inner))]
    assert len(composed) > len(pairs) / 2
    for outer, inner, both in composed:
        assert positions(both) == [positions(inner)[place] for place in positions(outer)]


def test_a_view_is_located_only_within_a_part_that_holds_it(pairs):
    found = [(view, part, inside) for view, part, _ in pairs if (inside := locate(view, part))]
    assert len(found) > len(pairs) / 5
    for view, part, inside in found:
        assert [positions(part)[place] for place in positions(inside)] == positions(view)


def test_views_that_are_called_disjoint_are(pairs):
    disjoint = [(first, second) for first, second, _ in pairs if are_disjoint(first, second)]
    assert len(disjoint) > 50
    for first, second in disjoint:
        assert set(positions(first)).isdisjoint(positions(second))


def test_overlapping_windows_are_not_injective():
    assert View((4, 3), (3, 1)).is_injective
    assert not View((4, 3), (2, 1)).is_injective
    assert not View((4, 3), (0, 1)).is_injective
