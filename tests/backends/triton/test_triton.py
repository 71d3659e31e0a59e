"""The Triton back end as a user meets it. The suites of cells and operations run on it too."""

import pytest
import torch
from cell_catalogue import cell_problem
from cell_checks import DEVICES, errors
from layer_tools import assert_matches

import cellwright as cw

pytest.importorskip("triton")

DEVICE = DEVICES["triton"]
pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("skeleton", ["resident", "stepwise", "unfused"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 4e-3), (torch.bfloat16, 3e-2)])
def test_autocast_narrows_only_the_products(dtype, tolerance, skeleton, start_from):
    start_from(skeleton)
    problem = cell_problem("lstm-vanilla", steps=3)
    with torch.autocast(DEVICE, dtype):
        actual = problem.on("triton")
    assert 1e-5 < max(errors(actual, problem.expected()).values()) < tolerance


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
