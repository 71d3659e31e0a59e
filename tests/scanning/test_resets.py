"""`resets` go to a cell's `initial_state`."""

import copy

import pytest
import torch
from layer_tools import assert_matches, seeded, sequence, with_gradients
from torch import nn

import cellwright as cw

LENGTHS = [7, 4, 0, 6]
RESETS = torch.zeros(7, 4, dtype=torch.bool)
RESETS[[0, 3, 4, 2, 5, 5], [0, 0, 0, 1, 1, 3]] = True


class Logarithmic(nn.Module):
    """Its second state is positive, and a zero there would give NaN."""

    def __init__(self, input_size, hidden_size):
        super().__init__()
        self.linear = nn.Linear(input_size + hidden_size, hidden_size)
        self.start = nn.Parameter(torch.randn(hidden_size))

    def initial_state(self, batch):
        return self.start.expand(batch, -1), self.start[:1].exp().expand(batch, 1)

    def forward(self, x, state):
        h = torch.tanh(self.linear(torch.cat([x, state[0]], -1)) * state[1].log())
        return h, state[1] + h.square().mean(-1, keepdim=True)


def by_episode(cell, x, state, reverse):
    """Each episode as a loop of its own, in float64."""
    y, finals = x.new_zeros(*x.shape[:2], 5), []
    for row, length in enumerate(LENGTHS):
        current = tuple(each[row : row + 1] for each in state)
        for t in reversed(range(length)) if reverse else range(length):
            if (first := t + reverse) < length and RESETS[first, row]:
                current = cell.initial_state(1)
            current = cell(x[t, row : row + 1], current)
            y[t, row] = current[0][0]
        finals.append(current)
    return y, tuple(map(torch.cat, zip(*finals, strict=True)))


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("reverse", [False, True])
def test_scan_restarts_from_the_initial_state(backend, reverse):
    cell, x, state = seeded(Logarithmic, 3, 5), sequence(7, 4, 3), (sequence(4, 5), sequence(4, 1).exp())
    exact = copy.deepcopy(cell).double()
    expected = by_episode(exact, x.double(), [each.double() for each in state], reverse)
    with cw.backend(backend):
        found = cw.scan(cell, x, state, lengths=LENGTHS, resets=RESETS, reverse=reverse)
    assert_matches(with_gradients(found, x, state, cell), with_gradients(expected, x, state, exact))


@pytest.mark.parametrize("way", ["eager", "recompute", "compile", "export", "frozen"])
def test_a_layer_restarts_from_the_initial_state(way):
    recompute = 3 if way == "recompute" else None
    layer = seeded(cw.Recurrent, Logarithmic, 3, 5, bidirectional=True, recompute=recompute)
    x, exact = sequence(7, 4, 3), copy.deepcopy(layer).double()
    outputs, finals = zip(
        *(by_episode(c, x.double(), c.initial_state(4), back) for back, c in enumerate(exact.cells)),
        strict=True,
    )
    expected = torch.cat(outputs, -1), tuple(map(torch.stack, zip(*finals, strict=True)))
    run, arguments = layer, {"lengths": torch.tensor(LENGTHS), "resets": RESETS}
    if way == "compile":
        run = torch.compile(layer, fullgraph=True, backend="aot_eager")
    elif way == "export":
        run = torch.export.export(layer, (x,), arguments).module()
    if way == "frozen":
        assert_matches(cw.freeze(layer)(x, **arguments), expected)
    else:
        assert_matches(with_gradients(run(x, **arguments), x, layer), with_gradients(expected, x, exact))


def test_a_built_in_cell_and_its_subclass_under_torch_compile():
    class Ones(cw.cells.GRUCell):
        def initial_state(self, batch):
            return torch.ones(batch, 5)

    @torch.compile(fullgraph=True, backend="eager")
    def run(cell, x, h):
        return cw.scan(cell, x, h, resets=torch.ones(1, 4, dtype=torch.bool))[1]

    x = sequence(1, 4, 3)
    for cell in cw.cells.GRUCell(3, 5), Ones(3, 5):
        assert_matches(run(cell, x, sequence(4, 5)), cell(x[0], cell.initial_state(4)))


def test_an_initial_state_of_another_form_is_named():
    cell, x, h = nn.GRUCell(3, 5), sequence(7, 4, 3), torch.zeros(4, 5)
    for cell.initial_state in torch.ones(5), lambda batch: torch.ones(batch, 2):
        with pytest.raises((TypeError, ValueError), match="initial_state"):
            cw.scan(cell, x, h, resets=RESETS)
