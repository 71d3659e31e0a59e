"""Dropout and other random draws inside a cell."""

import math

import pytest
import torch
from cell_checks import BACKENDS, DEVICES
from torch import nn
from torch.nn import functional as F

import cellwright as cw

pytestmark = pytest.mark.parametrize("backend", BACKENDS)


class Dropped(nn.Module):
    def __init__(self, rate=0.25):
        super().__init__()
        self.dropout = nn.Dropout(rate)

    def forward(self, x, state):
        return self.dropout(x), self.dropout(x)


def run(cell, backend, x=None):
    """Two states, each at every step."""
    x = torch.ones(40, 30, 50) if x is None else x
    x = x.to(DEVICES[backend])
    with cw.backend(backend):
        return [state.cpu() for state in cw.scan(cell, x, (x[0] * 0, x[0] * 0), all_states=True)[0]]


def test_dropout_keeps_the_right_share_independently(backend):
    torch.manual_seed(0)
    first, second = run(Dropped(), backend)
    torch.testing.assert_close(first.unique(), torch.tensor([0, 4 / 3]))
    kept = first > 0
    assert kept.float().mean() == pytest.approx(0.75, abs=0.01)
    for other in second > 0, kept.roll(1, 0), kept.roll(1, 1), kept.roll(1, 2):
        assert (kept & other).float().mean() == pytest.approx(0.75**2, abs=0.01)


def test_the_gradient_uses_the_same_mask(backend):
    torch.manual_seed(0)
    x = (torch.rand(6, 5, 19) + 1).requires_grad_()
    first, second = run(Dropped(), backend, x)
    (first + 3 * second).sum().backward()
    torch.testing.assert_close(x.grad, (first + 3 * second).detach() / x.detach())


def test_the_seed_decides_the_masks_even_on_the_call_that_traces(backend):
    cell, x = Dropped(0.31), torch.ones(3, 4, 50)
    torch.manual_seed(5)
    first, following = run(cell, backend, x)[0], run(cell, backend, x)[0]
    torch.manual_seed(5)
    assert torch.equal(run(cell, backend, x)[0], first)
    assert not torch.equal(following, first)


def test_dropout_is_off_in_eval_and_total_at_rate_one(backend):
    cell, x = Dropped(), torch.ones(3, 4, 50)
    assert run(cell, backend, x)[0].eq(0).any()
    assert run(cell.eval(), backend, x)[0].eq(1).all()
    assert run(Dropped(1.0), backend, x)[0].eq(0).all()


@pytest.mark.parametrize(
    ("draw", "mean", "deviation"),
    [
        (torch.rand_like, 0.5, math.sqrt(1 / 12)),
        (torch.randn_like, 0, 1),
        (lambda x: torch.randn(x.shape, device=x.device) * 2, 0, 2),
        (lambda x: torch.empty_like(x).uniform_(-1, 3), 1, 4 * math.sqrt(1 / 12)),
        (lambda x: x.new_empty(x.shape).normal_(2, 0.5), 2, 0.5),
        (lambda x: torch.empty_like(x).exponential_(2), 0.5, 0.5),
        (lambda x: torch.bernoulli(x * 0.1), 0.1, 0.3),
        (lambda x: F.dropout(x * 1, 0.5, inplace=True), 1, 1),
    ],
)
def test_distributions(draw, mean, deviation, backend):
    torch.manual_seed(0)
    drawn = run(lambda x, state: (draw(x), x), backend)[0]
    assert drawn.mean() == pytest.approx(mean, abs=0.02 * deviation)
    assert drawn.std() == pytest.approx(deviation, rel=0.02)


@pytest.mark.parametrize(("classes", "draws"), [(5, 8), (70, 2)])
def test_many_draws_with_replacement(classes, draws, backend):
    torch.manual_seed(0)
    weights = torch.zeros(20, 40, classes, device=DEVICES[backend])
    weights[..., 1], weights[..., 3] = 1, 3
    with cw.backend(backend):
        drawn = cw.scan(
            lambda x, h: (torch.multinomial(x, draws, True), h), weights, weights[0], has_output=True
        )[0]
    assert drawn.unique().tolist() == [1, 3]
    assert drawn.eq(3).float().mean().item() == pytest.approx(0.75, abs=0.03)
