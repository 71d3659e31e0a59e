import math

import pytest
import torch

from cellwright.layers import sample_tokens, sampling

pytestmark = pytest.mark.filterwarnings("error::cellwright.SlowCellWarning")


def chain(logits, length, temperature=1.0, top_k=None, seed=0):
    """A Markov chain from token 0, which is itself banned. Row i of `logits` follows token i."""
    return sample_tokens(
        lambda x, state: (x, state),
        lambda token: logits[token],
        logits[:1],
        (),
        length=length,
        banned=torch.arange(len(logits)) == 0,
        temperature=temperature,
        top_k=top_k,
        generator=torch.Generator().manual_seed(seed),
    )


def random_logits(tokens):
    return torch.randn(tokens, tokens, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("tokens", "temperature", "top_k"),
    [(3, 1.0, None), (37, 1.0, None), (37, 2.0, 5), (37, 0.7, 2), (37, 1.5, 36)],
)
def test_transitions_have_the_tempered_distribution_over_the_top_k(tokens, temperature, top_k):
    logits = random_logits(tokens)
    drawn = torch.tensor(chain(logits, 100_000, temperature, top_k))
    counts = (drawn[:-1] * tokens + drawn[1:]).bincount(minlength=tokens**2).view(tokens, tokens)

    allowed = logits.double().index_fill(1, torch.tensor(0), -math.inf)
    allowed[allowed < allowed.topk(top_k or tokens).values[:, -1:]] = -math.inf
    expected = (allowed / temperature).softmax(1) * counts.sum(1, True)
    assert not counts[expected == 0].any()
    # Pearson's statistic, within four deviations of its mean.
    cells = expected > 5
    freedom = int(cells.sum() - cells.any(1).sum())
    statistic = ((counts - expected).square() / expected)[cells].sum()
    assert abs(statistic - freedom) < 4 * math.sqrt(2 * freedom)


@pytest.mark.parametrize("options", [{"temperature": 0}, {"top_k": 1}, {"temperature": 1e-300}])
def test_the_likeliest_token_is_taken(options):
    logits, expected = random_logits(37), [0]
    for _ in range(20):
        expected.append(1 + int(logits[expected[-1], 1:].argmax()))
    assert chain(logits, 20, **options) == expected[1:]


@pytest.mark.parametrize("options", [{"temperature": math.inf}, {"top_k": 10**30}])
def test_extreme_options_allow_every_token(options):
    assert set(chain(random_logits(37), 3000, **options)) == set(range(1, 37))


def test_a_sample_depends_on_its_seed_alone(monkeypatch):
    logits, before = random_logits(37), torch.get_rng_state()
    whole = chain(logits, 50)
    assert whole != chain(logits, 50, seed=1) and whole[:20] == chain(logits, 20)
    monkeypatch.setattr(sampling, "_STEPS_AT_ONCE", 7)
    assert chain(logits, 50) == whole and torch.equal(before, torch.get_rng_state())
