"""Which skeleton a loop gets, and that each one matches a float64 loop."""

import pytest
import random_cells
import torch
from cell_catalogue import cell_problem
from cell_checks import DEVICES, assert_close, ragged
from loop_catalogue import LOOPS, SMALL_SIZES, both_ways

import cellwright as cw
from cellwright.compiler import graph, primitives

pytest.importorskip("triton")
from cellwright.backends.triton import division, persistent, stepwise, sweeps
from cellwright.backends.triton.target import Target

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("unchecked_first_run", "fresh_programs")]
DEVICE = DEVICES["triton"]
slow = pytest.mark.slow

# Of the forward pass, at the small sizes.
SKELETONS = {
    "selective-scan": "per-sequence",
    "delta-net": "per-sequence",
    "matrix-lstm": "per-sequence",
    "rwkv": "per-sequence",
    "additive-attention": "resident",
    "dot-attention": "resident",
    "conv-lstm-2d": "per-sequence",
    "conv-lstm-1d": "per-sequence",
    "spiking": "resident",
    "greedy-decoder": "resident",
    "forward-algorithm": "per-sequence",
    "viterbi": "per-sequence",
    "kalman": "per-sequence",
    "runge-kutta": "resident",
    "liquid": "per-sequence",
    "filter": "per-sequence",
    "bucket": "element-wise",
    "stepped-gru": "resident",
}


def check(name, *sizes, steps=3, batch=2):
    torch.manual_seed(0)
    assert_close(*both_ways(LOOPS[name](*sizes), steps, batch, "triton"))


def test_each_back_end_covers_each_primitive():
    from cellwright.backends.cpu import arithmetic

    for expressions, reductions in (
        (sweeps.EXPRESSIONS, sweeps.REDUCTIONS),
        (
            arithmetic.PRIMITIVES,
            arithmetic.REDUCTIONS,
        ),
    ):
        assert set(expressions) == set(primitives.ELEMENTWISE) - {"detach"}  # which no plan holds
        assert set(reductions) == graph.REDUCTIONS
    planned = {
        "constant",
        "view",
        "assemble",
        "product",
        "gather",
        "scatter",
        *graph.LEAVES,
        *graph.REDUCTIONS,
    }
    assert set(primitives.STRUCTURAL) == planned | {"cotangent", "surrogate"}  # nor these


@pytest.mark.parametrize("name", LOOPS)
def test_every_kind_of_loop(name, skeletons_run):
    check(name, *SMALL_SIZES.get(name, ()))
    assert SKELETONS.get(name) in (skeletons_run[0].skeleton, None)


@slow
@pytest.mark.parametrize("name", LOOPS)
def test_every_kind_of_loop_step_by_step_in_small_tiles(name, start_from, monkeypatch):
    start_from("stepwise")
    monkeypatch.setattr(stepwise, "_TILE", 128 if "conv" in name else 16)
    monkeypatch.setattr(stepwise, "_MAX_UNDIVIDED", 32)
    check(name, *SMALL_SIZES.get(name, ()), steps=2)


@pytest.mark.parametrize(
    ("name", "sizes", "programs"),
    [("selective-scan", (11, 3), [6, 6]), ("delta-net", (3, 3), [3, 6]), ("matrix-lstm", (2, 6), [6, 2])],
)
def test_programs_divide_heads_and_channels_and_never_wait(name, sizes, programs, skeletons_run, monkeypatch):
    monkeypatch.setattr(persistent, "_REDUCING_TILE", 16)
    monkeypatch.setattr(persistent, "_MAX_TILE", 64 if name == "matrix-lstm" else 16)
    monkeypatch.setattr(division, "_MIN_RUN", 2)
    check(name, *sizes, steps=2, batch=1)
    assert [kernels.loop.programs for kernels in skeletons_run] == programs
    assert not any("barrier" in kernels.loop.text for kernels in skeletons_run)


@pytest.mark.parametrize("name", ["viterbi", "forward-algorithm"])
def test_a_sweep_too_large_for_registers_is_looped(name, skeletons_run, monkeypatch):
    monkeypatch.setattr(persistent, "_MAX_TILE", 16)
    check(name, 7, steps=2)
    assert skeletons_run[0].skeleton == "per-sequence" and "barrier" in skeletons_run[0].loop.text


@pytest.mark.parametrize(("padding", "runs_ahead"), [(0, True), (1, False)])
def test_loads_run_ahead_only_of_a_loop_that_adds_to_no_memory(padding, runs_ahead, monkeypatch):
    """The interpreter has no such loads, so this reads the code for a GPU."""

    def step(x, h):
        h = torch.tanh(x + h)
        return torch.nn.functional.pad(h, (padding, padding)), h  # zeros, to which `h` is added

    monkeypatch.setattr("cellwright.backends.triton.variant", lambda *_: Target("float32", 1 << 16))
    x = torch.zeros(2, 2, 8, device=DEVICE)
    with cw.backend("triton"):
        forward, _ = cw.explain(step, x, x[0], has_output=True).code.split("backward code")
    assert ("num_stages=4" in forward) == runs_ahead


@pytest.mark.parametrize(
    ("name", "width", "skeleton"),
    [
        ("indrnn", 300, "element-wise"),
        pytest.param("sru-projected", 300, "element-wise", marks=slow),
        pytest.param("mingru", 300, "element-wise", marks=slow),
        ("lstm-vanilla", 64, "resident"),
        ("lstm-layer-norm", 20, "resident"),
        ("gru", 130, "stepwise"),
    ],
)
def test_the_plan_chooses_the_skeleton(name, width, skeleton):
    batch = 3 if skeleton == "element-wise" else 17
    problem = cell_problem(name, units=width, steps=2, batch=batch, lengths=torch.arange(batch) % 3)
    assert_close(problem.on("triton"), problem.expected())
    state = torch.utils._pytree.tree_map(lambda tensor: tensor.to(DEVICE), problem.state)
    with cw.backend("triton"):
        explanation = cw.explain(problem.cell.to(DEVICE), problem.x.to(DEVICE), state)
    assert explanation.backend == "triton"
    assert explanation.code.count(f"# {skeleton} skeleton") == 2


@pytest.mark.parametrize(
    ("name", "skeleton"),
    [
        *[(name, "stepwise") for name in ("rnn", "lstm-cifg", "gru-reset-before")],
        *[pytest.param(name, "stepwise", marks=slow) for name in ("lstm-everything", "slstm-heads")],
        *[(name, "unfused") for name in ("gru-reset-before", "sru-projected")],
        ("gru-reset-before", "per-sequence"),
    ],
)
def test_slower_skeletons_with_lengths_and_resets(name, skeleton, start_from):
    start_from(skeleton)
    torch.manual_seed(0)
    problem = cell_problem(name, steps=3, batch=3, reverse=True, all_states=True, **ragged(3, 3))
    assert_close(problem.on("triton"), problem.expected())


@slow
@pytest.mark.parametrize("skeleton", ["element-wise", "stepwise"])
@pytest.mark.parametrize(("seed", "axes"), [(seed, seed % 2 == 0) for seed in range(100, 106)])
def test_random_steps(seed, axes, skeleton, start_from):
    start_from(skeleton)
    if not random_cells.check(seed, "triton", axes=axes):
        pytest.skip("PyTorch's float32 loop cannot match float64 on this step either")


@pytest.mark.parametrize("skeleton", ["resident", "stepwise"])
def test_source_lengths_share_kernels(skeleton, start_from, skeletons_run):
    start_from(skeleton)
    model, texts = LOOPS["additive-attention"](6, words=17), []
    for model.source in 9, 10, 11, 13:
        assert_close(*both_ways(model, 1, 1, "triton"))
        loop = skeletons_run[-1].loop
        texts.append([launch.text for launch in getattr(loop, "launches", [loop])])
    assert texts[-1] == texts[-2]
