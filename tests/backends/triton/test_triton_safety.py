"""What stands between an untried GPU and a wrong result: first-run checks, fall-backs and rounding."""

import warnings
from functools import partial

import pytest
import torch
from cell_catalogue import cell_problem
from cell_checks import DEVICES, assert_close, errors, plain_loop, problem

import cellwright as cw
from cellwright.scanning import choice, comparison

pytest.importorskip("triton")
from cellwright.backends import triton as backend
from cellwright.backends.triton import launching, programs, source, target

DEVICE = DEVICES["triton"]
pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("fresh_programs")]
interpreted = pytest.mark.skipif(DEVICE != "cpu", reason="is about the interpreter")


@pytest.fixture
def edit_kernels(monkeypatch):
    def edit(change):
        kernel_of = launching.kernel_of
        monkeypatch.setattr(launching, "kernel_of", lambda text: kernel_of(change(text)))

    return edit


@pytest.fixture
def in_tf32(monkeypatch):
    monkeypatch.setattr(backend, "variant", lambda _, device: target.target_of("tf32", device))


def caught_while(work):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        work()
    return [str(each.message) for each in caught if each.category is cw.SlowCellWarning]


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("= tl.dot(", "= 0.5 * tl.dot(", "result differs"),
        ("= tl.dot(", "= tl.no_such_function() + tl.dot(", "no_such_function"),
    ],
)
def test_a_faulty_kernel_gives_way_with_one_warning(old, new, reason, edit_kernels, skeletons_run):
    edit_kernels(lambda text: text.replace(old, new))
    made = cell_problem("rnn", steps=2, batch=1)
    made.cell.eval()
    (message,) = caught_while(lambda: [assert_close(made.on("triton"), made.expected()) for _ in range(2)])
    assert reason in message
    assert skeletons_run[0].skeleton == "resident"
    assert {kernels.skeleton for kernels in skeletons_run[-2:]} <= {"per-sequence", "unfused"}


def test_a_wrong_gradient_is_caught(edit_kernels):
    def edit(text):
        is_backward = "tl.load(saved" in text
        return text.replace("= tl.dot(", "= 0.5 * tl.dot(") if is_backward else text

    edit_kernels(edit)
    made = cell_problem("rnn", steps=3, batch=2)
    made.cell.eval()
    (message,) = caught_while(lambda: assert_close(made.on("triton"), made.expected()))
    assert "gradient differs" in message


@pytest.mark.parametrize(
    ("broken", "reason"),
    [("triton", "not installed"), ("capability", "capability 8.0"), ("driver", "libcuda")],
)
def test_a_gpu_without_kernels_is_not_silent(broken, reason, monkeypatch):
    def no_driver(device):
        raise AssertionError("no such library")

    monkeypatch.setattr(choice, "_HAS_TRITON", broken != "triton")
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setattr(
        torch.cuda, "get_device_capability", lambda _: (7, 5) if broken != "driver" else (8, 0)
    )
    monkeypatch.setattr(target, "_shared_bytes", no_driver)
    monkeypatch.setattr(backend, "obstacle", target.obstacle.__wrapped__)
    refusal = choice._unavailable("triton", torch.device("cuda", 0))
    assert refusal.backend == "reference" and reason in refusal.reason
    assert refusal.blockers  # which is what warns


def test_products_follow_the_switch_of_cudnn(monkeypatch):
    for allowed, expected in (True, "tf32"), (False, "float32"):
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", allowed)
        assert [target.on_cuda(each) for each in ("float32", "float16")] == [expected, "float16"]


@pytest.mark.usefixtures("in_tf32", "unchecked_first_run")
@pytest.mark.parametrize("skeleton", ["resident", "stepwise"])
def test_tf32_is_rounded_so_that_no_bias_adds_up(skeleton, start_from):
    start_from(skeleton)
    torch.manual_seed(0)
    cell, steps = cw.cells.IRNNCell(4, 16).eval(), 60
    with torch.no_grad():
        cell.weight_ih.uniform_(0, 1)
    x, start = torch.rand(steps, 2, 4), torch.zeros(2, 16)
    with torch.no_grad():
        with cw.backend("triton"):
            y = cw.scan(cell.to(DEVICE), x.to(DEVICE), start.to(DEVICE))[0].cpu()
        expected = plain_loop(cell.to("cpu", torch.float64), x.double(), start.double())[0]
    # Truncation would lose about 2**-12 of the state at each step, 1% in all.
    assert 1e-5 < errors({"y": y.double()}, {"y": expected})["y"] < 3e-3


@pytest.mark.usefixtures("in_tf32")
def test_only_a_step_with_jumps_is_checked_more_loosely_in_tf32(monkeypatch):
    seen, difference = [], comparison.difference
    monkeypatch.setattr(comparison, "difference", lambda *args: seen.append(args[2]) or difference(*args))
    for name in "rnn", "rnn-relu-no-bias":
        made = cell_problem(name, steps=2, batch=2)
        made.cell.eval()
        assert max(errors(made.on("triton"), made.expected()).values()) < 5e-3
    assert seen == [comparison.TOLERANCE, comparison.TF32_TOLERANCE]


@pytest.mark.usefixtures("unchecked_first_run")
@pytest.mark.parametrize("skeleton", ["stepwise", "unfused"])
def test_graphs_are_recorded_once_and_serve_every_length(skeleton, start_from, monkeypatch):
    class Recorder:
        """Keeps the launches with their arguments, as a CUDA graph does, and runs none until the replay."""

        def record(self, work):
            recorded.append(calls := [])
            with monkeypatch.context() as patch:
                for name in "launch", "multiply":
                    patch.setattr(
                        launching, name, partial(lambda *call: calls.append(call), getattr(launching, name))
                    )
                work()
            return lambda: [function(*args) for function, *args in calls]

    start_from(skeleton)
    recorded, recorder = [], Recorder()
    monkeypatch.setattr(launching, "_MAX_STEPS_PER_GRAPH", 4)
    monkeypatch.setattr(programs, "_recorder", lambda *_: recorder)
    cell = cw.cells.RNNCell(3, 5).eval()
    for steps in 7, 9:
        made = problem(cell, 3, 5, steps=steps, batch=2, lengths=[steps, 3])
        assert_close(made.on("triton"), made.expected())
        assert len(recorded) == 2 * 3  # of 4, 2 and 1 steps, for each pass
        with torch.no_grad():
            cell.weight_hh.neg_()


def test_kernels_are_never_unloaded():
    """A CUDA graph would go on launching them."""
    assert launching.kernel_of.cache_parameters()["maxsize"] is None


def test_the_operators_stay_out_of_inductors_cuda_graphs():
    for operator in torch.ops.cellwright.scan, torch.ops.cellwright.scan_backward:
        assert torch.Tag.cudagraph_unsafe in operator.default.tags


@interpreted
@pytest.mark.parametrize(
    ("body", "hazard"),
    [
        (["tl.load(x + tl.arange(0, 8) + 1)"], "reaches from 1 to 8"),
        (["tl.store(x, tl.program_id(1))"], "another program"),
        (["tl.store(x + tl.program_id(1), 1.0)", "tl.load(x + 1 - tl.program_id(1))"], "another program"),
        (["tl.store(x + tl.program_id(1), 1.0)", "tl.load(x + tl.program_id(1))"], "no barrier"),
        (["tl.store(x + 0 * tl.arange(0, 2), tl.arange(0, 2))"], "different values"),
    ],
)
def test_the_tests_would_notice_a_race_or_a_stray_address(body, hazard):
    from triton_hazards import Hazard

    kernel = source.Source(source.function(["x"], body), ("x",), rows=1, programs=2)
    with pytest.raises(Hazard, match=hazard):
        launching.launch(kernel, 1, {"x": torch.zeros(8)})
