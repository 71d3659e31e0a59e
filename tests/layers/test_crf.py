"""The CRF against brute force, and against a float64 loop where paths are too many to list."""

import itertools
import math

import pytest
import torch

import cellwright as cw
from cellwright.data.spans import Marks, allowed_transitions

pytestmark = pytest.mark.filterwarnings("error::cellwright.SlowCellWarning")

STATES = ["O", "B-X", "I-X", "E-X", "S-X"]


def random_crf(states, spread=1.0, constrained=True):
    torch.manual_seed(0)
    crf = cw.CRF(len(states), allowed_transitions(Marks.of(states, {})) if constrained else None)
    crf.transitions.detach().normal_(0, spread)
    return crf


def every_path(crf, scores):
    """All tag sequences for one sentence, and their scores in float64."""
    steps, edge = scores.shape
    paths = torch.tensor([*itertools.product(range(edge), repeat=steps)])
    edged = torch.nn.functional.pad(paths, (1, 1), value=edge)
    transitions = crf.transitions.double().masked_fill(crf.forbidden, -math.inf)
    between = transitions[edged[:, :-1], edged[:, 1:]].sum(1)
    return paths, between + scores.double()[range(steps), paths].sum(1)


@pytest.mark.parametrize("constrained", [True, False])
@pytest.mark.parametrize(("spread", "transition_spread"), [(1, 1), (15, 3), (300, 1), (1, 100)])
def test_loss_gradients_and_best_path_match_brute_force(constrained, spread, transition_spread):
    crf, lengths = random_crf(STATES, transition_spread, constrained), [5, 1, 3, 2, 5, 4]
    scores = (spread * torch.randn(5, 6, 5)).requires_grad_()
    tags, best, expected = torch.zeros(5, 6, dtype=int), torch.zeros(5, 6, dtype=int), []
    for column, length in enumerate(lengths):
        paths, totals = every_path(crf, scores[:length, column])
        chosen = torch.multinomial(totals.isfinite().float(), 1)[0]
        tags[:length, column], best[:length, column] = paths[chosen], paths[totals.argmax()]
        expected.append(totals.logsumexp(0) - totals[chosen])
    losses, expected = crf(scores, tags, lengths), torch.stack(expected).float()

    torch.testing.assert_close(losses, expected, atol=1e-4, rtol=1e-5)
    gradients = (torch.autograd.grad(each.sum(), (scores, crf.transitions)) for each in (losses, expected))
    torch.testing.assert_close(*gradients, atol=5e-4, rtol=0)
    assert torch.equal(crf.decode(scores, lengths), best)


def test_a_path_that_wins_from_far_behind_is_counted():
    crf, scores = random_crf(STATES, 0), torch.zeros(2, 1, 5)
    scores[0, 0, 1], scores[1, 0, 3] = -200, 250
    assert crf(scores, torch.zeros(2, 1, dtype=int)).item() == pytest.approx(50)


def test_padding_is_never_read_and_an_empty_sequence_costs_nothing():
    crf, lengths = random_crf(STATES), torch.tensor([4, 2, 0])
    padding = torch.arange(4)[:, None] >= lengths
    clean, tags = torch.randn(4, 3, 5), torch.zeros(4, 3, dtype=int)
    dirty = clean.masked_fill(padding[..., None], math.nan).requires_grad_()
    losses = crf(dirty, tags.masked_fill(padding, -100), lengths)
    losses.sum().backward()
    assert torch.equal(losses, crf(clean, tags, lengths)) and losses[2] == 0
    assert dirty.grad.isfinite().all() and not dirty.grad[padding].any()
    assert crf.transitions.grad.isfinite().all()
    assert torch.equal(crf.decode(dirty, lengths), crf.decode(clean, lengths))


def test_a_single_step_and_forbidden_tags():
    crf, scores = random_crf(STATES), torch.randn(1, 2, 5)
    losses = crf(scores, torch.tensor([[4, 2]]))
    assert losses[0].item() == pytest.approx(-every_path(crf, scores[:, 0])[1].log_softmax(0)[4].item(), 1e-5)
    assert losses[1] == math.inf


def test_a_batch_without_sequences_decodes_to_nothing():
    assert cw.CRF(3).decode(torch.zeros(4, 0, 3)).shape == (4, 0)


def test_autocast_leaves_it_in_float32():
    crf, scores, tags = random_crf(STATES), torch.randn(6, 2, 5).bfloat16(), torch.zeros(6, 2, dtype=int)
    with torch.autocast("cpu", torch.bfloat16):
        narrow = crf(scores, tags)
    assert torch.equal(narrow, crf(scores.float(), tags))


@pytest.mark.parametrize(("types", "steps", "spread"), [(1, 1500, 3), (60, 12, 0.3), (60, 12, 8)])
def test_long_sentences_and_hundreds_of_tags_match_a_loop(types, steps, spread):
    crf = random_crf(["O", *(f"{letter}-{kind}" for letter in "BIES" for kind in range(types))], 0.5)
    scores = spread * torch.randn(steps, 4, crf.num_tags)
    transitions = crf.allowed_transitions().detach().double()
    total = best = scores[0] + transitions[-1, :-1]
    for score in scores[1:]:
        total = (total[..., None] + transitions[:-1, :-1]).logsumexp(1) + score
        best = (best[..., None] + transitions[:-1, :-1]).amax(1) + score
    expected = (total + transitions[:-1, -1]).logsumexp(1) - (best + transitions[:-1, -1]).amax(1)
    torch.testing.assert_close(crf(scores, crf.decode(scores)), expected.float(), atol=1e-4, rtol=1e-5)


def test_wrong_shapes_name_the_argument():
    crf, scores = cw.CRF(3), torch.zeros(4, 2, 3)
    for name, call in {
        "allowed": lambda: cw.CRF(3, torch.ones(3, 3)),
        "scores": lambda: crf.decode(scores[..., :2]),
        "tags": lambda: crf(scores, torch.zeros(2, 4, dtype=int)),
        "lengths": lambda: crf.decode(scores, [5, 1]),
    }.items():
        with pytest.raises(ValueError, match=name):
            call()
