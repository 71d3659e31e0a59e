"""Every cell on every back end against a float64 loop: outputs, states and all gradients."""

import functools

import pytest
import torch
from cell_catalogue import CELLS, cell_problem
from cell_checks import BACKENDS, assert_close, ragged

STEPS, BATCH = 6, 7


@functools.lru_cache(maxsize=1)
def solved(name, call):
    torch.manual_seed(1)
    options = {} if "plain" in call else {**ragged(STEPS, BATCH), "all_states": True}
    problem = cell_problem(name, steps=STEPS, batch=BATCH, reverse="reverse" in call, **options)
    return problem, problem.expected()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("call", ["plain", "plain-reverse", "ragged", "ragged-reverse"])
@pytest.mark.parametrize("name", CELLS)
def test_matches_a_float64_loop(name, call, backend):
    problem, expected = solved(name, call)
    assert_close(problem.on(backend), expected)
