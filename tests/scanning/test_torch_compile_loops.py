"""Steps of every kind under torch.compile and torch.export: one operator call, and never a stale one."""

import functools
import shutil
import subprocess
import sys
import types
import warnings
from typing import NamedTuple

import pytest
import torch
from layer_tools import assert_matches, seeded, sequence, with_gradients
from loop_catalogue import LOOPS, Spike, python_scan, sorted_leaves
from torch import nn
from torch.export import Dim

import cellwright as cw

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings(
        "error::cellwright.SlowCellWarning", "ignore:The tensor attributes .*_flat_weights"
    ),
]
QUICK = "additive-attention", "spiking", "greedy-decoder"
NAMES = [pytest.param(name, marks=pytest.mark.newest if name in QUICK else ()) for name in LOOPS]
# They call `len` on a tensor, which fixes its size in any program that is exported without `strict`.
WITH_LEN = "selective-scan", "greedy-decoder", "filter", "stepped-gru"
GAIN, BIAS = 1.0, torch.ones(4)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class Scanning(nn.Module):
    def __init__(self, loop):
        super().__init__()
        self.loop = loop

    def forward(self, *arguments):
        return self.loop(cw.scan, *arguments)


def operator_calls(graph):
    return sum(str(node.target).startswith("cellwright.scan") for node in graph.graph.nodes)


def compiled(function, fullgraph=True, **options):
    """The program, and a list that gets the number of operator calls in each of its graphs."""
    calls = []

    def backend(graph, examples):
        calls.append(operator_calls(graph))
        return torch._dynamo.lookup_backend("aot_eager")(graph, examples)

    return torch.compile(function, fullgraph=fullgraph, backend=backend, **options), calls


def assert_equals_its_loop(program, loop, arguments, parameters=None):
    floats = [
        each.requires_grad_() for each in arguments if torch.is_tensor(each) and each.is_floating_point()
    ]
    own = dict(loop.named_parameters(prefix="loop"))
    ours, theirs = (
        with_gradients(
            [each.float() for each in sorted_leaves(results)], floats, [held[name] for name in own]
        )
        for results, held in [(program(*arguments), parameters or own), (loop(python_scan, *arguments), own)]
    )
    assert_matches(ours, theirs)


@pytest.mark.parametrize("name", NAMES)
def test_a_loop_compiles_to_one_graph_for_all_times_and_batches(name):
    loop = seeded(LOOPS[name])
    program, calls = compiled(Scanning(loop), dynamic=True)
    for steps, batch in (8, 9), (11, 10):  # PyTorch would tie a size to any other that equals it
        assert_equals_its_loop(program, loop, loop.inputs(steps, batch))
    assert calls == [1 + (name == "viterbi")]


def exported(loop, strict, fixed_batch=False):
    example, other = loop.inputs(6, 9), loop.inputs(8, 9 if fixed_batch else 10)
    shapes = [
        {dim: Dim.DYNAMIC for dim in range(a.dim()) if a.shape[dim] != b.shape[dim]}
        if torch.is_tensor(a)
        else None
        for a, b in zip(example, other, strict=True)
    ]
    return torch.export.export(Scanning(loop), tuple(example), dynamic_shapes=(tuple(shapes),), strict=strict)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_a_loop_exports_and_trains_at_other_shapes(name, strict):
    loop, fixed_batch = seeded(LOOPS[name]), name in WITH_LEN and not strict
    program = exported(loop, strict, fixed_batch)
    assert operator_calls(program) == 1 + (name == "viterbi")
    arguments, module = (
        loop.inputs(6 if name == "greedy-decoder" else 8, 9 if fixed_batch else 4),
        program.module(),
    )
    assert_equals_its_loop(module, loop, arguments, dict(module.named_parameters()))


def test_an_exported_closure_loads_in_a_fresh_process(tmp_path):
    loop = LOOPS["additive-attention"]()
    torch.export.save(exported(loop, strict=False), tmp_path / "loop.pt2")
    torch.save(arguments := loop.inputs(4, 2), tmp_path / "input.pt")
    script = (
        "import cellwright, torch\n"
        "torch.save(torch.export.load('loop.pt2').module()(*torch.load('input.pt')), 'output.pt')"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert_matches(torch.load(tmp_path / "output.pt"), loop(python_scan, *arguments))


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
def test_a_closure_under_inductor():
    loop = seeded(LOOPS["additive-attention"])
    program = torch.compile(Scanning(loop), fullgraph=True)
    tokens, *others = loop.inputs(5, 3)
    assert_equals_its_loop(program, loop, [tokens, *others])
    with pytest.raises(RuntimeError, match="range"):
        program(tokens + 30, *others)


@pytest.mark.parametrize("dynamic", [None, True])
def test_the_source_length_may_change(dynamic):
    loop = seeded(LOOPS["additive-attention"])
    program, calls = compiled(Scanning(loop), dynamic=dynamic)
    for loop.source in 7, 4, 7:
        assert_equals_its_loop(program, loop, loop.inputs(5, 3))
    assert set(calls) == {1}


def test_many_source_lengths_need_few_graphs_where_the_graph_may_break():
    loop = seeded(LOOPS["additive-attention"])
    program = compiled(Scanning(loop), fullgraph=False)[0]
    for loop.source in range(4, 16):
        with torch.compiler.set_stance("default" if loop.source < 8 else "fail_on_recompile"):
            assert_equals_its_loop(program, loop, loop.inputs(5, 3))


@pytest.mark.parametrize("how", ["compile", "export"])
def test_an_index_out_of_range_raises(how):
    loop = LOOPS["additive-attention"]()
    program = compiled(Scanning(loop))[0] if how == "compile" else exported(loop, strict=False).module()
    tokens, *others = loop.inputs(5, 3)
    for tokens[2, 1] in 30, -1:
        with pytest.raises(RuntimeError, match="range"):
            program(tokens, *others)


class Pair(NamedTuple):
    h: torch.Tensor
    count: torch.Tensor


def mixed(x, h, gain, bias=0.0):
    return torch.tanh(x + gain * h + bias)


def with_a_partial(x, w):
    return cw.scan(functools.partial(mixed, gain=w.sin(), bias=0.5), x, x[0])


def with_defaults_and_helpers(x, w):
    held = {"gains": [w, 2 * w], "power": 2}

    def helper(h, depth):
        return helper(h * held["gains"][depth], depth - 1) if depth >= 0 else h.tanh() ** held["power"]

    return cw.scan(lambda x, h, shift=x[1], *, depth=1: helper(h, depth) + x + shift, x, x[0])


def with_sizes(x, w):
    _, batch, width = x.shape
    memory = x[:2].transpose(0, 1)

    def step(x, h):
        halves = h.view(batch * 2, width // 2).softmax(-1).view(batch, width)
        return halves * x + (memory.reshape(batch * 2, width) * w).sin().view(batch, 2, width).sum(1)

    return cw.scan(step, x, x[0])


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h, gain):
        ctx.save_for_backward(h, gain)
        return h * gain

    @staticmethod
    def backward(ctx, gradient):
        h, gain = ctx.saved_tensors
        return gradient * gain.sign(), gradient * h


def with_a_custom_function(x, w):
    return cw.scan(lambda x, h: Scale.apply(h, w) / 2 + Spike.apply(x + h, 3.0), x, x[0])


def with_every_option(x, w):
    def step(x, state):
        h = torch.tanh(x["a"][:, None] * w + state.h * x["b"][0][:, None, None])
        return {"y": h.sum(1), "n": state.count.float()}, Pair(h, state.count + 1)

    lengths = (x[:, :, 0] > -1).sum(0)
    options = {"lengths": lengths, "resets": x[..., 1].t() > 1, "reverse": True, "batch_first": True}
    inputs, start = {"a": x.transpose(0, 1), "b": [x[..., 2].t()]}, Pair(x[:2].transpose(0, 1), lengths)
    outputs, state = cw.scan(step, inputs, start, has_output=True, **options)
    return outputs, state.h, state.count.float()


def with_layers_first(x, w):
    return cw.scan(lambda _, h: (h * w).sin().flip(0), None, torch.stack([x[0], x[1]]), steps=x.shape[0])


def with_noise(x, w):
    return cw.scan(lambda x, h: nn.functional.dropout(h, 0.5) * w + x * torch.randn_like(x), x, x[0])


def with_an_inverse(x, w):
    matrix = w.exp().diag() + 0.1
    return cw.scan(lambda x, h: torch.tanh(x + h @ torch.linalg.inv(matrix)), x, x[0])


def with_globals(x, w):
    return cw.scan(lambda x, h: mixed(x, h, GAIN * w, BIAS), x, x[0])


CALLS = [
    *(with_a_partial, with_defaults_and_helpers, with_sizes, with_a_custom_function, with_every_option),
    *(with_noise, with_an_inverse, with_globals),
]


@pytest.mark.parametrize("how", ["compile", "export"])
@pytest.mark.parametrize("call", CALLS)
def test_each_form_of_call_is_one_operator(call, how):
    x, w = sequence(5, 3, 4), sequence(4)
    if how == "compile":
        program, calls = compiled(call, dynamic=True)
    else:
        module = Scanning(lambda _, *arguments: call(*arguments))
        shapes = (({0: Dim.DYNAMIC, 1: Dim.DYNAMIC}, None),)
        found = torch.export.export(module, (x, w), dynamic_shapes=shapes)
        program, calls = found.module(), [operator_calls(found)]
    for x in sequence(5, 3, 4), sequence(7, 6, 4):
        assert_matches(*(with_gradients(seeded(f, x, w), x, w) for f in (program, call)))
    assert calls == [1]


def test_a_loop_without_inputs_whose_batch_is_not_first():
    program, calls = compiled(with_layers_first, dynamic=True)
    for x in sequence(5, 3, 4), sequence(7, 6, 4):
        assert_matches(program(x, sequence(4)), with_layers_first(x, sequence(4)))
    assert set(calls) == {1}


def test_a_custom_function_of_a_weight_keeps_its_gradient():
    def call(x, w):
        return cw.scan(lambda x, h: torch.tanh(x + h * Spike.apply(w, 2.0)), x, x[0])

    (program, calls), x, w = compiled(call), sequence(5, 3, 4), sequence(4)
    assert_matches(*(with_gradients(f(x, w), x, w) for f in (program, call)))
    assert calls == [1]


def test_recompute_with_a_closure():
    def call(x, memory):
        return cw.scan(lambda x, h: torch.tanh(x + h * memory), x, x[0], recompute=2)

    (program, calls), x, memory = compiled(call), sequence(5, 3, 4), sequence(3, 4)
    assert_matches(*(with_gradients(f(x, memory), x, memory) for f in (program, call)))
    assert len(calls) == 1


@pytest.mark.newest
@pytest.mark.parametrize("dynamic", [None, True])
def test_whatever_a_closure_reads_is_guarded(dynamic, monkeypatch):
    settings, x = (
        types.SimpleNamespace(gains=[1.0], table={"w": torch.ones(4)}, squash=torch.tanh),
        sequence(5, 3, 4),
    )

    def call(x, scale):
        def step(x, h):
            return settings.squash(scale * x + settings.gains[0] * GAIN * h * settings.table["w"] + BIAS)

        return cw.scan(step, x, x[0])

    program, scale = compiled(call, dynamic=dynamic)[0], [1.0]
    for change in [
        lambda: None,
        lambda: scale.__setitem__(0, 0.5),
        lambda: settings.gains.__setitem__(0, 0.5),
        lambda: settings.table.update(w=torch.randn(4)),
        lambda: setattr(settings, "squash", torch.sin),
        lambda: monkeypatch.setitem(globals(), "GAIN", 0.25),
        lambda: monkeypatch.setitem(globals(), "BIAS", torch.randn(4)),
    ]:
        change()
        assert_matches(program(x, scale[0]), call(x, scale[0]))


def test_a_closure_that_is_passed_in_is_read_anew():
    def step_with(memory, gain):
        return lambda x, h: torch.tanh(x + gain * h * memory)

    program, calls = compiled(lambda step, x: cw.scan(step, x, x[0]))
    for gain in 1.0, 1.0, 0.5:
        step, x = step_with(torch.randn(3, 4), gain), sequence(5, 3, 4)
        assert_matches(program(step, x), python_scan(step, x, x[0]))
    assert calls == [1, 1]


def test_tensors_that_were_one_may_become_two():
    first, second = (types.SimpleNamespace(w=BIAS) for _ in range(2))

    def call(x):
        return cw.scan(lambda x, h: torch.tanh(x * first.w + h * second.w), x, x[0])

    program, x = compiled(call)[0], sequence(5, 3, 4)
    for second.w in BIAS, torch.randn(4):
        assert_matches(program(x), call(x))


def test_a_branch_on_the_batch_size_is_not_generalised():
    def call(x):
        batch = x.shape[1]
        return cw.scan(lambda x, h: torch.tanh(x + h) if batch == 6 else x * h, x, x[0])

    program = compiled(call, dynamic=True)[0]
    for x in sequence(5, 3, 4), sequence(5, 6, 4):
        assert_matches(program(x), call(x))


class Awkward(nn.Module):
    """Each method is a scan that a compiled program cannot hold as one operator."""

    def __init__(self):
        super().__init__()
        self.gain, self.gains, self.last = torch.tensor(0.5), [1.0], None

    def scratch(self, x):
        def step(x, h):
            self.last = x + h
            return self.last.tanh()

        return cw.scan(step, x, x[0]), self.last

    def value(self, x):
        return cw.scan(lambda x, h: x + h if self.gain > 0 else x - h, x, x[0])

    def rare_branch(self, x):
        return cw.scan(lambda x, h: x if (h > 3).any() else x.abs() + h, x, x[0])

    def assigned_attribute(self, x):
        self.last = x.mean(0)
        return cw.scan(lambda x, h: torch.tanh(x + h * self.last), x, x[0])

    def assigned_item(self, x):
        self.gains[0] = 0.25
        results = cw.scan(lambda x, h: x + h * self.gains[0], x, x[0])
        self.gains[0] = 1.0
        return results

    def assigned_global(self, x):
        global GAIN
        GAIN = 0.25
        results = cw.scan(lambda x, h: x + h * GAIN, x, x[0])
        GAIN = 1.0
        return results


@pytest.mark.parametrize(
    "name, fullgraph",
    [
        *((name, False) for name in ("scratch", "value", "rare_branch", "assigned_attribute")),
        *((name, True) for name in ("scratch", "assigned_attribute", "assigned_item", "assigned_global")),
    ],
)
def test_what_cannot_be_one_operator_still_runs_right(name, fullgraph):
    model = Awkward()
    warnings.simplefilter("ignore", cw.SlowCellWarning)
    program = compiled(call := getattr(model, name), fullgraph)[0]
    for x in sequence(5, 3, 4), 3 * sequence(5, 3, 4):
        assert_matches(*(with_gradients(f(x), x) for f in (program, call)))
        model.gain.neg_()
