"""A trace serves the batch sizes between two that gave alike traces, and no others."""

import pytest
import torch
from torch import nn

import cellwright as cw
from cellwright.scanning import traces

pytestmark = pytest.mark.filterwarnings("ignore::cellwright.SlowCellWarning")


@pytest.fixture
def traced(monkeypatch):
    """The batch size of each trace."""
    batches, trace = [], traces.trace

    def counting(step, root, scope, request, *rest):
        batches.append(request.states[0].shape[0])
        return trace(step, root, scope, request, *rest)

    monkeypatch.setattr(traces, "trace", counting)
    return batches


def assert_right_at(step, batches):
    torch.manual_seed(0)
    for batch in batches:
        x, h = torch.randn(3, batch, 6), torch.randn(batch, 6)
        torch.testing.assert_close(cw.scan(step, x, h)[1], step(x[2], step(x[1], step(x[0], h))))


def test_sizes_in_between_are_not_traced(traced):
    cell = nn.GRUCell(6, 6)

    def step(x, h):
        return cell(x, h + torch.ones_like(h).cumsum(1)) / x.size(1)

    assert_right_at(step, [4, 9, 5, 1, 6, 8, 12, 10, 3, 7])
    assert traced == [4, 9, 1, 12, 3]


def test_a_loop_without_input_finds_its_batch_in_the_state(traced):
    highway = cw.Highway(7)
    (layer,) = highway.layers
    for batch in 3, 20, 7, 14:
        y = torch.randn(batch, 7)
        torch.testing.assert_close(highway(y), layer(None, y))
    assert traced == [3, 20]


STEPS = {
    "equality": lambda x, h: (x + h).tanh() * (2 if x.shape[0] == 5 else 1),
    "parity": lambda x, h: (x + h).tanh() * (2 if len(x) & 1 else 1),
    "table": lambda x, h: (x + h).tanh() * {5: 3}.get(h.size(0), 1),
    "elements": lambda x, h: (x + h).tanh() * {30: 3}.get(h.nelement(), 1),
    "slice": lambda x, h: torch.cat([x[:8] + h[:8], x[8:] - h[8:]]),
}


@pytest.mark.parametrize("name", STEPS)
def test_a_step_that_depends_on_the_batch_size_stays_right(name):
    assert_right_at(STEPS[name], [4, 8, 5, 7, 10, 9])


@pytest.mark.filterwarnings("error::cellwright.SlowCellWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torch_jit_trace_keeps_the_kernels_and_a_free_batch():
    highway, y = cw.Highway(7), torch.randn(5, 7)
    program = torch.jit.trace(highway, torch.randn(3, 7))
    assert "cellwright::scan" in str(program.inlined_graph)
    torch.testing.assert_close(program(y), highway.layers[0](None, y))
