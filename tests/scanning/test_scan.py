"""The call: ranks, dtypes, nestings, closures and options, on kernels and on the plain loop alike."""

import collections
import gc
import multiprocessing
import weakref

import pytest
import torch
from cell_checks import assert_close, plain_loop
from layer_tools import assert_matches, with_gradients
from loop_catalogue import LOOPS, AdditiveAttention, DotAttention, SelectiveScan, both_ways, python_scan
from torch import nn
from torch.distributions import Categorical, Normal
from torch.nn.utils.rnn import pack_padded_sequence

import cellwright as cw
from cellwright.backends.cpu import jit
from cellwright.scanning import kernel_calls

pytestmark = pytest.mark.filterwarnings("error::cellwright.SlowCellWarning")
on_both = pytest.mark.parametrize("backend", ["cpu", "reference"])


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def compilations(monkeypatch):
    """Grows with each kernel that is built or loaded."""
    loads, load = [], jit.load
    monkeypatch.setattr(jit, "load", lambda *arguments: loads.append(1) or load(*arguments))
    return loads


@pytest.mark.parametrize("name", LOOPS)
@pytest.mark.newest
def test_every_kind_of_loop_matches_a_float64_loop(name):
    model = LOOPS[name]()
    for batch in 3, 2, 4, 1:  # some equal a number of heads or layers, or a width
        assert_close(*both_ways(model, batch=batch))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("selective-scan", (512, 16)),
        ("delta-net", (4, 64)),
        ("matrix-lstm", (4, 64)),
        ("rwkv", (8, 64)),
        ("additive-attention", (256, 50, 5000)),
        ("dot-attention", (256, 50)),
        ("conv-lstm-2d", (32, 32, 32)),
        ("spiking", (512,)),
        ("greedy-decoder", (256, 5000)),
        ("forward-algorithm", (100,)),
        ("viterbi", (100,)),
        ("kalman", (8, 8)),
        ("liquid", (64,)),
    ],
)
def test_real_sizes(name, sizes):
    assert_close(*both_ways(LOOPS[name](*sizes), steps=4, batch=8))


@on_both
def test_any_nesting_and_dtype_comes_back_as_it_was_given(backend):
    Pair = collections.namedtuple("Pair", "seen count")

    def step(x, state):
        (seen, count), total = state["flags"], state["sums"][0]
        assert x[1]["mask"] is None
        new = Pair(seen | x[0], count + x[0].to(torch.int32)), [total + x[1]["value"]]
        return {"any": seen, "none": None}, {"sums": new[1], "flags": new[0]}

    flags, values = torch.rand(5, 3) < 0.4, torch.randn(5, 3, 2, 2).bfloat16()
    start = {
        "flags": Pair(flags[0] & False, torch.zeros(3, dtype=torch.int32)),
        "sums": [torch.zeros(3, 2, 2)],
    }
    with cw.backend(backend):
        outputs, final = cw.scan(step, [flags, {"value": values, "mask": None}], start, has_output=True)
    assert list(final) == ["flags", "sums"] and type(final["flags"]) is Pair and type(final["sums"]) is list
    torch.testing.assert_close(final["flags"], Pair(flags.any(0), flags.sum(0, dtype=torch.int32)))
    torch.testing.assert_close(final["sums"][0], values.float().sum(0))
    torch.testing.assert_close(outputs["any"][1:], flags.cumsum(0)[:-1] > 0)
    assert outputs["none"] is None


@on_both
def test_without_has_output_the_output_is_the_first_leaf_of_the_state(backend):
    start = {"z": torch.zeros(2), "a": torch.ones(2)}
    with cw.backend(backend):
        outputs, _ = cw.scan(lambda _, s: {"a": s["a"] * 2, "z": s["z"] + 1}, None, start, steps=3)
    assert outputs.tolist() == [[1, 1], [2, 2], [3, 3]]


@on_both
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("batch", [2, 5])
def test_options_with_a_closure_and_a_state_whose_batch_is_second(backend, reverse, batch):
    lstm, x = nn.LSTM(3, batch, 2), torch.randn(batch, 6, 3, requires_grad=True)
    gate, h = torch.randn(batch, batch, requires_grad=True), torch.randn(2, batch, batch, requires_grad=True)
    lengths, resets = torch.tensor([4, 6, 0, 1, 6])[:batch], torch.rand(batch, 6) < 0.3

    def step(x, state, rows=slice(None)):
        y, state = lstm(x[None], state)
        return y[0] * gate[rows], state

    class ByRow:
        def for_row(self, row):
            def batch_first(x, state):
                y, state = step(x, tuple(each.transpose(0, 1) for each in state), slice(row, row + 1))
                return y, tuple(each.transpose(0, 1) for each in state)

            return batch_first

    options = {"has_output": True, "lengths": lengths, "reverse": reverse}
    y, finals = plain_loop(ByRow(), x.transpose(0, 1), (h.transpose(0, 1),) * 2, resets=resets.T, **options)
    expected = with_gradients(
        [y.transpose(0, 1), *(each.transpose(0, 1) for each in finals)], x, gate, h, lstm
    )
    for recompute in None, 2:
        with cw.backend(backend):
            results = cw.scan(
                step, x, (h, h), resets=resets, batch_first=True, recompute=recompute, **options
            )
            assert_matches(with_gradients(results, x, gate, h, lstm), expected)


@pytest.mark.parametrize("use", ["gate * h", "gate[0] * h", "h @ gate", "gate.T * h", "gate[:, :1] * h"])
def test_a_held_tensor_has_a_batch_axis_only_if_it_is_used_so(use):
    gate, x = torch.randn(4, 4, requires_grad=True), torch.randn(5, 4, 4)

    def step(x, h):
        return torch.tanh(x + eval(use, {"gate": gate, "h": h}))

    assert_matches(*(with_gradients(scan(step, x, x[0]), gate) for scan in (cw.scan, python_scan)))


@on_both
def test_a_state_may_have_a_part_that_all_sequences_share(backend):
    x, start = torch.randn(5, 3, 2), (torch.zeros(3, 2), torch.tensor(0.0, requires_grad=True))

    def step(x, state):
        return (state[0] * state[1] + x) / (state[1] + 1), state[1] + 1

    with cw.backend(backend):
        assert_matches(*(with_gradients(scan(step, x, start), start[1]) for scan in (cw.scan, python_scan)))
        with pytest.raises(ValueError, match="batch axis"):
            cw.scan(step, x, start, lengths=[1, 2, 3])


@on_both
def test_no_steps_give_empty_outputs(backend):
    y, h = cw.scan(lambda _, h: (h.sum(1), h + 1), None, torch.ones(2, 3), steps=0, has_output=True)
    assert y.shape == (0, 2) and h.eq(1).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, h: cw.scan(torch.add, None, h), "steps"),
        (lambda x, h: cw.scan(torch.add, x, h, steps=4), "steps is 4"),
        (lambda x, h: cw.scan(torch.add, x, {"h": h, "n": 3}), "not int"),
        (lambda x, h: cw.scan(torch.add, x, h, has_output=True), r"returns \(output, state\)"),
        (lambda x, h: cw.scan(lambda x, h: (x, h), x, h), "has_output=True"),
        (lambda x, h: cw.scan(lambda x, s: {"b": s["a"]}, x, {"a": h}), "keys"),
    ],
)
def test_a_mistake_in_the_call_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(torch.ones(5, 3, 4), torch.ones(3, 4))


@pytest.mark.parametrize("index", [4, -5, 2**40])
@pytest.mark.parametrize(
    "read",
    [
        "nn.functional.embedding(i, table)",
        "table[i]",
        "h.gather(1, i[:, None]) * h",
        "h[[0, 1, 2], i, None] * h",
    ],
)
def test_an_index_out_of_range_raises(read, index):
    table, indices = torch.randn(4, 4), torch.tensor([[0, 1, 2]] * 6)

    def step(i, h):
        return h + eval(read, {"nn": nn, "table": table, "i": i, "h": h})

    indices[4, 1] = index
    assert cw.scan(step, indices, table[:3], lengths=[6, 4, 6])[0].isfinite().all()  # padding is never read
    with pytest.raises((IndexError, RuntimeError), match=r"out of (range|bounds)"):
        cw.scan(step, indices, table[:3])


def test_categorical_draws_are_fed_back_with_the_right_frequencies():
    transitions = torch.tensor([[0.1, 0.6, 0.3], [0.5, 0.0, 0.5], [0.2, 0.2, 0.6]])
    for draw in lambda p: Categorical(p).sample(), lambda p: torch.multinomial(p, 1)[:, 0]:
        chain = cw.scan(
            lambda _, s, draw=draw: draw(transitions[s]), None, torch.zeros(200, dtype=torch.int64), steps=300
        )[0]
        counts = torch.bincount((chain[:-1] * 3 + chain[1:]).flatten(), minlength=9).view(3, 3)
        torch.testing.assert_close(counts / counts.sum(1, keepdim=True), transitions, atol=0.015, rtol=0)
        assert counts[1, 1] == 0


def test_normal_draws_are_fed_back_and_pass_gradients():
    scale = torch.full((50,), 2.0, requires_grad=True)
    walk = cw.scan(lambda _, h: Normal(h, scale).rsample(), None, torch.zeros(40, 50), steps=30)[0]
    assert walk.detach().diff(dim=0).std() == pytest.approx(2, rel=0.02)
    torch.testing.assert_close(
        torch.autograd.grad(walk[-1].sum(), scale)[0], walk[-1].sum(0).detach() / 2, atol=1e-4, rtol=1e-4
    )
    with pytest.raises(ValueError, match="scale"):  # any use of torch.compile turns the default off
        cw.scan(
            lambda x, h: Normal(h, x, validate_args=True).sample(), -torch.ones(3, 2, 1), torch.zeros(2, 1)
        )


@pytest.mark.parametrize("kind", [AdditiveAttention, DotAttention])
def test_a_changing_source_length_or_batch_stops_compiling(kind, compilations):
    model = kind(width=20)
    for number, model.source in enumerate([9, 11, 33, 5, 16, 48, 23]):
        assert_close(*both_ways(model, batch=3 + number))
        if number == 1:
            compilations.clear()
    assert not compilations


def test_a_changing_number_compiles_once_more_and_an_unread_one_never(compilations):
    class Annealed(nn.Module):
        gain, updates = 0.9, 0

        def forward(self, x, h):
            return torch.tanh(x + self.gain * h) / (1 + self.gain)

    cell, x = Annealed(), torch.randn(5, 3, 7)
    for cell.updates in range(6):
        cell.gain *= 0.9
        assert_matches(cw.scan(cell, x, x[0]), python_scan(cell, x, x[0]))
        if cell.updates == 1:
            compilations.clear()
    assert not compilations


def test_a_value_that_no_guard_can_see_is_read_at_each_call():
    temperature, x = multiprocessing.Value("d", 1.0), torch.randn(5, 3, 4)
    for temperature.value in 1.0, 0.5, 0.25:
        assert_matches(
            *(
                scan(lambda x, h: (x + h).div(temperature.value).softmax(1), x, x[0])
                for scan in (cw.scan, python_scan)
            )
        )


def test_a_tensor_that_is_read_in_python_is_watched():
    flag, x = torch.tensor(1), torch.randn(5, 3, 4)
    for _ in range(3):
        assert_matches(
            *(
                scan(lambda x, h: x + h if flag == 1 else x * flag.item(), x, x[0])  # noqa: B023
                for scan in (cw.scan, python_scan)
            )
        )
        flag += 1


def test_a_patched_function_of_pytorch_is_noticed(monkeypatch):
    def step(x, h):
        return torch.tanh(x + h)

    x = torch.randn(5, 3, 4)
    cw.scan(step, x, x[0])
    monkeypatch.setattr(torch, "tanh", torch.sin)
    assert_matches(cw.scan(step, x, x[0]), python_scan(step, x, x[0]))


def test_code_that_never_runs_is_not_looked_at():
    import matplotlib.pyplot as plt
    import pandas

    class Plotting(nn.GRUCell):
        def __init__(self):
            super().__init__(4, 4)
            self.history = [list(range(50)) for _ in range(1000)]

        def show(self):
            plt.plot(pandas.DataFrame(self.history))

    cell, x = Plotting(), torch.randn(5, 3, 4)
    assert_matches(cw.scan(lambda x, h: cell(x, h), x, x[0]), python_scan(cell, x, x[0]))


def test_a_scratch_attribute_ends_as_the_loop_leaves_it():
    class Neuron(nn.Module):
        def forward(self, x, h):
            self.spikes, self.width = torch.sigmoid(4 * (h + x)), x.shape[1]
            return h + x - self.spikes

    ours, theirs, x = Neuron(), Neuron(), torch.randn(5, 3, 4, requires_grad=True)
    for _ in range(3):
        results = [
            (scan(cell, x, x[0]), cell.spikes) for scan, cell in ((cw.scan, ours), (python_scan, theirs))
        ]
        assert_matches(*(with_gradients(each, x) for each in results))
    assert ours.width == 4


def test_autocast_switched_off_within_a_step_is_obeyed():
    rotation = torch.linalg.qr(torch.randn(32, 32))[0]

    def step(_, h):
        with torch.autocast("cpu", enabled=False):
            return h @ rotation

    with torch.autocast("cpu"):
        assert_matches(
            *(scan(step, None, torch.eye(32)[:3], steps=2000) for scan in (cw.scan, python_scan)), 1e-3
        )


@pytest.mark.parametrize(
    ("expression", "x"),
    [
        ("x + torch.finfo(x.dtype).eps", torch.zeros(2, 3, 4, dtype=torch.bfloat16)),
        ("x * 2 if int(x.shape[0]) == 1 else x", torch.ones(2, 1, 4)),
        ("x / (x.norm(dim=-1, keepdim=True) + 1e-38) * 1e-3", torch.zeros(2, 3, 4)),
        ("(x + 1e-39).log() * x", torch.zeros(2, 3, 4)),
        ("x % 7.3", torch.linspace(-1e9, 1e9, 24).view(2, 3, 4)),
        ("x.fmod(7.3)", torch.logspace(-3, 24, 24).view(2, 3, 4)),
        ("(x.abs() + 1e-12) ** -2", torch.zeros(2, 3, 4)),
        (
            "torch.clamp(x, x.roll(1, 1), torch.tensor(1.0)).prod(1, keepdim=True) * x",
            torch.linspace(-2, 2, 24).view(2, 3, 4),
        ),
    ],
)
def test_numbers_at_the_edges(expression, x):
    x = x.clone().requires_grad_()
    results = [
        scan(lambda x, h: eval(expression, {"torch": torch, "x": x}), x, x[0].detach())
        for scan in (cw.scan, python_scan)
    ]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y, _ in results))


def test_a_wrong_kernel_gives_way_to_the_loop(monkeypatch, tmp_path):
    from cellwright.backends.cpu import arithmetic

    monkeypatch.setenv("CELLWRIGHT_CACHE", str(tmp_path))
    x = torch.randn(5, 3, 13, requires_grad=True)
    for primitive, what, step in (
        ("atan", "result", lambda x, h: (x + h).atan()),
        ("cos", "gradient", lambda x, h: (x - h).sin()),
    ):
        monkeypatch.setitem(arithmetic.PRIMITIVES, primitive, arithmetic.tanh)
        with pytest.warns(cw.SlowCellWarning, match=f"{what} differs from the plain loop"):
            assert_matches(*(with_gradients(scan(step, x, x[0]), x) for scan in (cw.scan, python_scan)))


def test_second_derivatives_pass_through_lookups_and_custom_functions():
    for name in "additive-attention", "spiking", "conv-lstm-1d":
        model, found = LOOPS[name](), []
        arguments, weights = model.inputs(3, 2), list(model.parameters())
        for scan in cw.scan, python_scan:
            first = torch.autograd.grad(
                model(scan, *arguments)[1].__getitem__(-1).square().sum(),
                weights,
                create_graph=True,
                materialize_grads=True,
            )
            found.append(
                [
                    first,
                    torch.autograd.grad(
                        sum(each.square().sum() for each in first), weights, materialize_grads=True
                    ),
                ]
            )
        assert_matches(*found)


def test_large_states_are_computed_again_rather_than_saved(monkeypatch):
    monkeypatch.setattr(kernel_calls, "_MAX_SAVED_FLOATS", 1000)
    monkeypatch.setattr(kernel_calls, "_SEGMENT_FLOATS", 1000)
    model, saved = SelectiveScan(64, 32), []
    assert_close(*both_ways(model, steps=17))
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved.append(tensor.numel()) or tensor, lambda t: t
    ):
        model(cw.scan, *model.inputs(100, 3))
    assert sum(saved) < 100 * 3 * 64 * 32 / 3


def test_a_layer_of_cells_with_matrix_states_and_outputs():
    class Memory(nn.Module):
        def __init__(self, input_size, hidden_size):
            super().__init__()
            self.project, self.start = (
                nn.Linear(input_size, 3 * hidden_size),
                nn.Parameter(torch.eye(hidden_size)),
            )

        def initial_state(self, batch):
            return self.start.expand(batch, -1, -1)

        def forward(self, x, memory):
            q, k, v = self.project(x).tanh().chunk(3, -1)
            memory = 0.9 * memory + k[:, :, None] * v[:, None]
            return (q[:, None] @ memory)[:, 0, :3], memory

    layer, x = cw.Recurrent(Memory, 4, 5, 2, bidirectional=True, has_output=True), torch.randn(6, 3, 4)
    y, memory = x, []
    for ahead, back in zip(layer.cells[::2], layer.cells[1::2], strict=True):
        first = python_scan(ahead, y, ahead.initial_state(3), has_output=True)
        second = python_scan(back, y.flip(0), back.initial_state(3), has_output=True)
        y, memory = torch.cat([first[0], second[0].flip(0)], -1), [*memory, first[1], second[1]]
    assert layer.output_size == 6
    assert_matches(with_gradients(layer(x), layer), with_gradients((y, torch.stack(memory)), layer))
    assert_matches(cw.freeze(layer)(x), layer(x))
    packed = pack_padded_sequence(x, [2, 6, 3], enforce_sorted=False)
    assert_matches(layer(packed, torch.stack(memory))[1], layer(x, torch.stack(memory), lengths=[2, 6, 3])[1])


def test_resets_go_to_the_initial_state_of_a_methods_owner():
    class Cell(nn.Module):
        def initial_state(self, batch):
            return torch.full((batch, 1), 5.0)

        def step(self, x, h):
            return h + x

    resets = torch.tensor([[False], [True], [False]])
    outputs = cw.scan(Cell().step, torch.ones(3, 1, 1), torch.zeros(1, 1), resets=resets)[0]
    assert outputs.flatten().tolist() == [1, 6, 7]


def test_a_packed_batch_is_never_padded():
    lengths, sizes = [300] + [2] * 99, []
    packed = pack_padded_sequence(torch.randn(300, 100, 8), lengths)
    layer = cw.LSTM(8, 8, 2, bidirectional=True, recurrent_dropout=0.1, zoneout=0.1)
    torch.no_grad()(layer)(packed)

    class Sizes(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    with Sizes(), torch.no_grad():
        layer(packed)
    assert max(sizes) == sum(lengths) * 16


def test_a_closure_compiles_in_inference_mode():
    model = LOOPS["additive-attention"]()
    with torch.inference_mode(), cw.backend("cpu"):
        arguments = model.inputs(4, 3)
        assert_matches(model(cw.scan, *arguments), model(python_scan, *arguments))


def test_a_trace_keeps_no_tensor_of_the_call_alive():
    memory = torch.randn(3, 11, 4, requires_grad=True)
    cw.scan(
        lambda x, h, m=memory: (m * h[:, None]).tanh().sum(1) + x, torch.randn(2, 3, 4), torch.zeros(3, 4)
    )
    alive = weakref.ref(memory)
    del memory
    gc.collect()
    assert alive() is None


def test_what_only_an_unused_output_needs_gets_no_gradient():
    inner, head, x = nn.Linear(4, 4), nn.Linear(4, 2), torch.randn(5, 3, 4)

    def step(x, h):
        return head(h), (inner(h) + x).tanh()

    cw.scan(step, x, x[0], has_output=True)[1].sum().backward()
    assert inner.weight.grad.any() and head.weight.grad is None and head.bias.grad is None


def test_a_compiled_first_call_may_have_only_empty_sequences():
    gain, x = torch.randn(5, 5), torch.randn(3, 2, 5)

    def run(x):
        return cw.scan(lambda x, h: (h @ gain + x).softmax(-1) / 7, x, x[0], lengths=torch.tensor([0, 0]))[1]

    assert torch.equal(torch.compile(run, backend="aot_eager", fullgraph=True)(x), x[0])
