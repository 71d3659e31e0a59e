"""Every cell on every back end against a float64 loop: outputs, states and all gradients."""

import functools

import pytest
import torch
from cell_catalogue import CELLS, cell_problem
from cell_checks import BACKENDS, DEVICES, assert_close, is_interpreted, ragged

import cellwright as cw

STEPS, BATCH = 6, 7


@functools.lru_cache(maxsize=1)
def solved(name, call):
    torch.manual_seed(1)
    options = {} if call == "plain" else {**ragged(STEPS, BATCH), "all_states": True}
    problem = cell_problem(name, steps=STEPS, batch=BATCH, reverse="reverse" in call, **options)
    return problem, problem.expected()


@pytest.mark.parametrize(
    ("call", "backend"),
    [
        (call, backend)
        for call in ("plain", "ragged", "ragged-reverse")
        for backend in BACKENDS
        if call != "ragged" or not is_interpreted(backend)
    ],
)
@pytest.mark.parametrize("name", CELLS)
def test_matches_a_float64_loop(name, call, backend):
    problem, expected = solved(name, call)
    assert_close(problem.on(backend), expected)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_value_that_is_only_looked_at_cannot_spoil_gradients(backend):
    def cell(x, state):
        h = state[0] + x
        return h, h.square().sum(1, keepdim=True).sqrt()  # its slope at zero is infinite

    x = torch.zeros(3, 2, 4, device=DEVICES[backend], requires_grad=True)
    with cw.backend(backend):
        (h, _), _ = cw.scan(cell, x, (x.new_zeros(2, 4), x.new_zeros(2, 1)), all_states=True)
    h.sum().backward()
    assert x.grad[:, 0, 0].tolist() == [3, 2, 1]
