"""Kernels for narrow steps, for large states, and for rows that threads share, against a float64 loop."""

import pytest
import torch
from cell_checks import assert_close, problem, ragged
from guard_pages import guard_pages
from layer_tools import assert_matches, sequence, twins, with_gradients
from loop_catalogue import LOOPS, both_ways, solve
from torch.nn.utils.rnn import pack_padded_sequence

import cellwright as cw
from cellwright.backends.cpu import jit, kernel, narrow
from cellwright.backends.cpu.division import Shares
from cellwright.backends.cpu.layout import Layout
from cellwright.backends.cpu.lowering import lower
from cellwright.backends.cpu.precisions import Precision
from cellwright.backends.cpu.target import NEON


@pytest.fixture
def plans(monkeypatch):
    """Those of the kernels that are launched."""
    launched, launch = [], kernel.PreparedCall.launch
    monkeypatch.setattr(
        kernel.PreparedCall,
        "launch",
        lambda call, *rest: (launched.append(call.kernel.layout.plan), launch(call, *rest)),
    )
    return launched


class Oscillator(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.wide = torch.nn.Parameter(torch.randn(2, 5) / 2)

    def forward(self, x, h):
        return (h @ self.wide[:, 1:3] + x * self.wide[:, 4]).sin()  # a matrix with gaps between its rows


class Memory(torch.nn.Module):
    """A small state beside a matrix, and a product on the way to both."""

    def __init__(self):
        super().__init__()
        self.mix, self.decay = torch.nn.Linear(40, 40), torch.nn.Parameter(torch.rand(40, 40))

    def forward(self, x, state):
        key = self.mix(x + state[0]).tanh()
        matrix = state[1].view(-1, 40, 40) * self.decay + key[:, :, None] * x[:, None]
        return (matrix @ key[..., None])[..., 0].tanh() / 4, matrix.flatten(1)


@pytest.mark.parametrize("batch", [1, 2, 7, 16, 17, 50])
@pytest.mark.parametrize("options", [{}, {"reverse": True}, ragged], ids=["plain", "reverse", "ragged"])
def test_a_narrow_step_has_a_sequence_in_each_lane(batch, options, plans):
    torch.manual_seed(0)
    steps = 300 if batch == 2 else 9  # several chunks
    options = {**options(steps, batch), "reverse": batch % 2 == 0} if callable(options) else options
    made = problem(Oscillator(), 1, 2, steps, batch, **options)
    with guard_pages(batch % 2 == 1) as place:
        assert_close(made.on("cpu", place=place), made.expected())
    assert plans and all(plan.sequences > 1 for plan in plans)


def test_a_narrow_layer_reads_a_packed_batch(plans):
    ours, theirs = twins("GRU", 1, 2, bidirectional=True)
    x = sequence(9, 37, 1)

    def packed(layer):
        y, h = layer(pack_padded_sequence(x, torch.arange(37) % 9 + 1, enforce_sorted=False))
        return with_gradients((y.data, h), x, layer)

    assert_matches(packed(ours), packed(theirs))
    assert plans and all(plan.sequences > 1 for plan in plans)


def test_an_idle_lane_keeps_its_nan_out_of_the_gradients():
    gain, x = torch.tensor([0.5], requires_grad=True), torch.ones(4, 3, 1)
    x[2:, 0] = torch.nan
    cw.scan(lambda x, h: gain * (x * h).log().exp(), x, x[0], lengths=[2, 4, 4])[1].sum().backward()
    assert gain.grad.item() == pytest.approx(2 * 0.5 + 2 * 4 * 0.5**3)


def test_narrow_kernels_for_neon_compile(plans):
    problem(Oscillator(), 1, 2).on("cpu")
    for loop in {plan.recurrence for plan in plans if not plan.recurrence.accumulated}:
        program = lower(Layout(narrow.plan_narrow(loop, NEON.lanes), Precision(), NEON.lanes))
        assert jit.machine_code(kernel.emit_kernel(program, NEON), NEON).startswith(b"\x7fELF")


@pytest.mark.parametrize(("steps", "reverse"), [(1, False), (31, True), (32, False), (70, True)])
def test_large_states_are_replayed(steps, reverse, plans):
    torch.manual_seed(0)
    made = problem(Memory(), 40, (40, 1600), steps, 3, reverse=reverse, **ragged(steps, 3))
    with guard_pages(True) as place:
        assert_close(made.on("cpu", place=place), made.expected())
    assert {plan.interval for plan in plans if plan.replay} == {31}


@pytest.mark.parametrize(("name", "sizes"), [("selective-scan", (512, 16)), ("conv-lstm-2d", (16, 20, 20))])
def test_threads_share_one_sequence_and_change_no_bit(name, sizes, monkeypatch):
    torch.manual_seed(0)
    model, found = LOOPS[name](*sizes), []
    arguments = model.inputs(3, 1)
    for members in 1, 3:
        shares = Shares(1, 1, members, members)
        monkeypatch.setattr(kernel.PreparedCall, "divided", lambda call, _=None, s=shares: call._laid_out(s))
        found.append(solve(model, arguments, cw.scan))
    assert all(torch.equal(found[0][name], found[1][name]) for name in found[0])
    assert_close(*both_ways(model, 3, 1))


@pytest.mark.parametrize("shape", [(8, 9), (16, 16), (33, 20), (48, 300), (19, 263)])
def test_transposed_accesses_stay_inside_their_buffers(shape):
    class Turning(torch.nn.Module):
        def forward(self, x, h):
            both = (x.view(-1, *shape).mT + h.view(-1, *shape[::-1])).tanh()
            return (both - both.mean(1, True)).mT.flatten(1)

    torch.manual_seed(0)
    made = problem(Turning(), shape[0] * shape[1], shape[0] * shape[1], 3, 2)
    for at_end in True, False:
        with guard_pages(at_end) as place:
            assert_close(made.on("cpu", place=place), made.expected())
