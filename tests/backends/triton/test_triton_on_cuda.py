"""What only a GPU can show: many programs at once, real sizes, streams and CUDA graphs."""

from dataclasses import replace

import pytest
import torch
from cell_catalogue import cell_problem
from cell_checks import assert_close, errors, ragged
from layer_tools import assert_matches

import cellwright as cw
from cellwright.bench import contenders, measuring
from cellwright.bench.suites import OURS, SUITES, Shape

pytest.importorskip("triton")

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]
# Those of `make gpu`, whose benchmark then finds its kernels compiled.
SHAPES = [Shape(256, 16, 64, 64), Shape(256, 64, 256, 256), Shape(1024, 64, 1024, 1024)]
LOOPS = SUITES["cuda"]["loops"].cases((), (), "cuda")
CELLS = [
    case
    for name in ("resets", "cells", "elementwise")
    for case in SUITES["cuda"][name].cases((), SHAPES, "cuda")
]


def label(case):
    return f"{case.cell}-{case.shape}"


@pytest.mark.parametrize("case", LOOPS, ids=label)
def test_loops_at_real_sizes_match_the_pytorch_loop(case):
    # Over a long sequence, even float32's rounding could flip a spike.
    problem = contenders.problem_of(replace(case, shape=case.shape._replace(steps=min(case.shape.steps, 19))))
    with cw.backend("triton"):
        found = contenders.build(OURS, problem).call()
    assert measuring.difference(found, contenders.build("loop", problem).call()) < 1e-3


@pytest.mark.parametrize("case", LOOPS + CELLS, ids=label)
def test_the_defaults_pass_their_first_run_and_repeat_their_results(case, monkeypatch):
    """A race would show as a difference between runs, beyond the rounding of atomic additions."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    call = contenders.build(OURS, contenders.problem_of(case)).call
    with cw.backend("triton"):
        first = call()
        assert max(measuring.difference(call(), first) for _ in range(3)) < 1e-3


@pytest.mark.parametrize("name", ["indrnn", "lstm-vanilla", "lstm-layer-norm"])
@pytest.mark.parametrize("width", [64, 520])
def test_many_programs_on_a_side_stream(name, width):
    torch.manual_seed(0)
    problem = cell_problem(name, units=width, steps=20, batch=37, **ragged(20, 37))
    expected = problem.expected()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(2):
            assert_close(problem.on("triton"), expected)


def test_the_switch_of_cudnn_takes_effect_at_once(monkeypatch):
    problem = cell_problem("lstm-vanilla", units=64)
    assert_close(problem.on("triton"), problem.expected())
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    assert 1e-5 < max(errors(problem.on("triton"), problem.expected()).values()) < 1e-2


@pytest.mark.parametrize(("variant", "width"), [("vanilla", 32), ("vanilla", 256), ("np", 32)])
def test_lengths_inside_a_users_cuda_graph(variant, width):
    layer, lengths = cw.LSTM(8, width, 2, bidirectional=True, variant=variant).cuda(), [5, 2, 2, 0]
    x, graph, stream = torch.randn(5, 4, 8, device="cuda"), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.no_grad():
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            layer(x, lengths=lengths)
        with torch.cuda.graph(graph):
            y = layer(x, lengths=lengths)[0]
        x.normal_()
        graph.replay()
        with cw.backend("reference"):
            assert_matches(y, layer(x, lengths=lengths)[0])


def test_reduce_overhead():
    layer = cw.LSTM(8, 256, variant="vanilla").cuda()
    compiled = torch.compile(lambda x: layer(x.sin())[0].square().sum(), mode="reduce-overhead")
    for _ in range(4):
        x = torch.randn(20, 4, 8, device="cuda")
        expected = torch.autograd.grad(layer(x.sin())[0].square().sum(), list(layer.parameters()))
        assert_matches(torch.autograd.grad(compiled(x), list(layer.parameters())), expected)


def test_training_on_a_gpu(animals, tmp_path):
    from cellwright.tasks.lm import train

    model = train(animals, tmp_path / "run", device="cuda", hidden_size=32, epochs=5, quiet=True)
    assert model.perplexity(animals) < 3
