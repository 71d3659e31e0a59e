"""What is particular to the Triton back end. The suites of cells and operations run on it too."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import random_cells
import torch
from cell_catalogue import cell_problem
from cell_checks import DEVICES, assert_close, errors, ragged
from layer_tools import assert_matches

import cellwright as cw
from cellwright.scanning import binding, programs

triton = pytest.importorskip("triton")
from cellwright.backends.triton import launching  # noqa: E402
from cellwright.backends.triton import programs as kernels  # noqa: E402

DEVICE = DEVICES["triton"]
gpu = pytest.mark.gpu
needs_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="needs a CUDA device")


@pytest.fixture
def fresh_programs():
    def forget():
        programs.program.cache_clear()
        binding._bound.clear()

    forget()
    yield
    forget()


@pytest.fixture
def stepwise_only(monkeypatch, fresh_programs):
    monkeypatch.setattr(kernels, "ONE_LAUNCH", {})


@gpu
@pytest.mark.parametrize(
    ("name", "width", "skeleton"),
    [
        ("indrnn", 300, "element-wise"),
        ("sru-projected", 300, "element-wise"),
        ("mingru", 300, "element-wise"),
        ("lstm-vanilla", 64, "resident"),
        ("lstm-layer-norm", 20, "resident"),
        ("gru", 130, "stepwise"),
    ],
)
def test_the_plan_chooses_the_skeleton(name, width, skeleton):
    problem = cell_problem(name, units=width, steps=2, batch=17, lengths=torch.arange(17) % 3)
    assert_close(problem.on("triton"), problem.expected())
    state = torch.utils._pytree.tree_map(lambda tensor: tensor.to(DEVICE), problem.state)
    with cw.backend("triton"):
        explanation = cw.explain(problem.cell.to(DEVICE), problem.x.to(DEVICE), state)
    assert explanation.backend == "triton"
    assert explanation.code.count(f"# {skeleton} skeleton") == 2


@gpu
@pytest.mark.parametrize(
    "name", ["rnn", "lstm-cifg", "lstm-everything", "gru-reset-before", "slstm-heads", "sru-projected"]
)
def test_stepwise_skeleton_runs_any_plan(name, stepwise_only):
    torch.manual_seed(0)
    problem = cell_problem(name, steps=3, batch=3, reverse=True, all_states=True, **ragged(3, 3))
    assert_close(problem.on("triton"), problem.expected())


@gpu
@pytest.mark.parametrize("seed", range(100, 108))
def test_stepwise_skeleton_runs_random_cells(seed, stepwise_only):
    if not random_cells.check(seed, "triton"):
        pytest.skip("PyTorch's float32 loop cannot match float64 on this cell either")


@gpu
def test_steps_beyond_one_graph_and_calls_that_share_it(stepwise_only):
    for steps in 35, 16, 1:
        problem = cell_problem("rnn", units=3, steps=steps, batch=1)
        assert_close(problem.on("triton"), problem.expected())


def test_a_replayed_graph_takes_new_arguments_and_stops_at_the_last_step(stepwise_only, monkeypatch):
    """A stand-in for the CUDA graph repeats exactly the launches that a capture would record."""

    class Recorded:
        def __init__(self, stepper):
            self.replay = lambda: stepper._launch(launching._STEPS_PER_GRAPH)

    run = launching.Stepper.run
    monkeypatch.setattr(launching.Stepper, "_capture", lambda stepper: Recorded(stepper))
    monkeypatch.setattr(launching.Stepper, "run", lambda stepper, named, replay: run(stepper, named, True))
    for steps in 17, 3:
        problem = cell_problem("rnn", units=3, steps=steps, batch=1, reverse=True)
        assert_close(problem.on("triton"), problem.expected())


@gpu
def test_a_kernel_that_does_not_fit_gives_way_to_the_next_skeleton(monkeypatch, fresh_programs):
    launch, refused = kernels.launch, []

    def small_device(source, rows, named):
        if "tl.dot" in source.text:
            refused.append(source)
            raise triton.runtime.errors.OutOfResources(2, 1, "shared memory")
        launch(source, rows, named)

    monkeypatch.setattr(kernels, "launch", small_device)
    problem = cell_problem("gru", steps=2)
    for _ in range(2):
        assert_close(problem.on("triton"), problem.expected())
    assert len(refused) == 3  # forward, backward and inference are each tried once


@gpu
@pytest.mark.parametrize("skeleton", ["resident", "stepwise"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 4e-3), (torch.bfloat16, 3e-2)])
def test_autocast_narrows_only_the_products(dtype, tolerance, skeleton, request):
    if skeleton == "stepwise":
        request.getfixturevalue("stepwise_only")
    problem = cell_problem("lstm-vanilla", steps=3)
    with torch.autocast(DEVICE, dtype):
        actual = problem.on("triton")
    assert 1e-5 < max(errors(actual, problem.expected()).values()) < tolerance


@gpu
def test_layers_with_options_match_the_reference():
    torch.manual_seed(0)
    options = {"num_layers": 2, "bidirectional": True, "batch_first": True, "recurrent_dropout": 0.3}
    layer, results = cw.GRU(3, 5, **options).to(DEVICE), []
    x = torch.randn(2, 3, 3, device=DEVICE)
    x[1, 1:] = torch.nan
    for backend in "triton", "reference":
        torch.manual_seed(1)
        with cw.backend(backend):
            y, h = layer(x, lengths=[3, 1])
        results.append([y, h, *torch.autograd.grad(y.sum() + h.square().sum(), list(layer.parameters()))])
    assert_matches(*results)


@gpu
def test_the_operator_runs_it_under_compile():
    layer, x = cw.MinGRU(3, 5).to(DEVICE), torch.randn(4, 2, 3, device=DEVICE, requires_grad=True)
    results = []
    for run in layer, torch.compile(layer, fullgraph=True, backend="aot_eager"):
        with cw.backend("triton"):
            y = run(x)[0]
        results.append([y, *torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])])
    assert_matches(*results)


def test_cpu_tensors_need_the_interpreter(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with cw.backend("triton"), pytest.raises(RuntimeError, match="TRITON_INTERPRET=1"):
        cw.GRU(3, 5)(torch.randn(2, 1, 3))


def test_explain_says_why_a_device_is_slow(monkeypatch):
    from cellwright.scanning import choice

    explanation = cw.explain(cw.SRU(3, 5, device="meta"), torch.empty(2, 1, 3, device="meta"))
    assert (explanation.backend, explanation.reason) == ("reference", "there are no kernels for meta devices")
    monkeypatch.setattr(choice, "_HAS_TRITON", False)
    assert choice._unavailable("triton", torch.device("cuda")) == "Triton is not installed"


@pytest.mark.parametrize(
    ("capability", "cases"),
    [
        (80, {"sru-no-bias:1024:float32": "element-wise", "lstm-vanilla:32:float32": "resident"}),
        (
            80,
            {"gru:128:float16": "resident", "lstm-np:256:tf32": "stepwise", "gru:1024:bfloat16": "stepwise"},
        ),
        (90, {"indrnn:32:float32": "element-wise", "lstm-layer-norm:32:bfloat16": "resident"}),
        (90, {"lstm-np:64:tf32": "resident", "lstm-cifg:128:bfloat16": "resident"}),
        (90, {"lstm-layer-norm:512:float16": "stepwise", "lstm-np:1024:float32": "stepwise"}),
    ],
)
def test_skeletons_compile_within_shared_memory(capability, cases, tmp_path):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, Path(__file__).with_name("triton_builds.py"), str(capability), *cases]
    finished = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    built = dict(map(json.loads, finished.stdout.splitlines()))
    assert {case: [name for name, _ in loops] for case, loops in built.items()} == {
        case: [skeleton] * 2 for case, skeleton in cases.items()
    }
    limit = {80: 163, 90: 227}[capability] * 1024
    assert max(size for loops in built.values() for _, size in loops) <= limit


@gpu
@needs_cuda
@pytest.mark.parametrize("name", ["indrnn", "lstm-vanilla", "lstm-layer-norm"])
@pytest.mark.parametrize("width", [64, 520])
def test_many_programs_on_a_side_stream(name, width):
    torch.manual_seed(0)
    problem = cell_problem(name, units=width, steps=20, batch=37, **ragged(20, 37))
    expected = problem.expected()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(2):
            assert_close(problem.on("triton"), expected)


@gpu
@needs_cuda
def test_tf32_follows_pytorchs_switch(monkeypatch):
    problem = cell_problem("lstm-vanilla", units=64)
    assert_close(problem.on("triton"), problem.expected())
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    assert 1e-5 < max(errors(problem.on("triton"), problem.expected()).values()) < 1e-2


@gpu
@needs_cuda
def test_training_on_a_gpu(animals, tmp_path):
    from cellwright.tasks.lm import train

    model = train(animals, tmp_path / "run", device="cuda", hidden_size=32, epochs=5, quiet=True)
    assert model.perplexity(animals) < 3
