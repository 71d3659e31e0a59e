"""The registered operator, torch.compile and torch.export."""

import shutil
import subprocess
import sys
import warnings

import pytest
import torch
from layer_tools import LAYERS, Minimal, assert_matches, seeded, sequence, with_gradients
from torch import nn
from torch.export import Dim
from torch.utils._python_dispatch import TorchDispatchMode

import cellwright as cw
from cellwright.scanning import binding
from cellwright.scanning.torch_compile import operation

SCAN = torch.ops.cellwright.scan.default
pytestmark = pytest.mark.filterwarnings("error::cellwright.SlowCellWarning")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def assert_compiles_right(module, x, program=None, **arguments):
    program = compiled(module) if program is None else program
    actual, expected = (with_gradients(seeded(f, x, **arguments), x, module) for f in (program, module))
    assert_matches(actual, expected)


def operator_arguments(layer, x, **arguments):
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is SCAN:
                self.arguments = args
            return func(*args, **(kwargs or {}))

    with Watch() as watch:
        layer(x, **arguments)
    tensors, *rest = watch.arguments
    return [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in tensors], *rest


@pytest.mark.parametrize("training, lengths", [(True, None), (True, [5, 2, 0]), (False, [5, 2, 0])])
def test_opcheck(training, lengths):
    layer, x = cw.LSTM(4, 6).requires_grad_(training), sequence(5, 3, 4).requires_grad_(training)
    outcomes = torch.library.opcheck(SCAN, operator_arguments(layer, x, lengths=lengths))
    assert set(outcomes.values()) == {"SUCCESS"}


def test_the_operator_checks_its_own_arguments():
    (x, *others), _, *options = operator_arguments(cw.GRU(4, 6), sequence(5, 3, 4))
    for lengths in torch.tensor([6, 1, 1]), torch.tensor([1, 1]), torch.ones(3):
        with pytest.raises(ValueError, match="lengths"):
            SCAN([x, *others], lengths, *options)
    for tensors in [x[..., :3], *others], [x.double(), *others], [x, *others[:-1]]:
        with pytest.raises(ValueError, match="need"):
            SCAN(tensors, None, *options)


class Scanning(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = Minimal(4, 6)

    def forward(self, x, lengths=None, resets=None):
        return cw.scan(self.cell, x, x.new_zeros(x.shape[1], 6), lengths=lengths, resets=resets, reverse=True)


class ScanningItsMethod(Minimal):
    def forward(self, x, lengths=None, resets=None):
        return cw.scan(self.step, x, x.new_zeros(x.shape[1], 6), lengths=lengths, resets=resets)

    def step(self, x, h):
        return Minimal.forward(self, x, h)


MODELS = {
    "LSTM": lambda: cw.LSTM(4, 6, bidirectional=True, proj_size=3, zoneout=0.2, recurrent_dropout=0.2),
    "Recurrent": lambda: cw.Recurrent(Minimal, 4, 6, weight_dropout=0.2),
    "scan": Scanning,
    "method": lambda: ScanningItsMethod(4, 6),
}


@pytest.mark.newest
@pytest.mark.parametrize("name", MODELS)
def test_one_graph_serves_all_times_and_batches(name):
    model = MODELS[name]()
    program = compiled(model, dynamic=True)
    for steps, batch in (5, 3), (9, 2), (50, 7):
        arguments = {"lengths": torch.arange(batch) + steps - batch, "resets": sequence(steps, batch) > 1}
        with cw.backend("cpu"), torch.compiler.set_stance("default" if steps == 5 else "fail_on_recompile"):
            assert_compiles_right(model, sequence(steps, batch, 4), program, **arguments)


@pytest.mark.parametrize("name", [name for name in LAYERS if name not in ("LSTM", "Recurrent")])
def test_every_layer_compiles(name):
    with cw.backend("cpu"):
        assert_compiles_right(LAYERS[name](4, 6), sequence(5, 3, 4))


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
@pytest.mark.slow
def test_inductor():
    layer = cw.LSTM(4, 6, batch_first=True)
    program = compiled(layer, "inductor", dynamic=True)
    for steps in 5, 9:
        assert_compiles_right(layer, sequence(3, steps, 4), program, lengths=torch.tensor([steps, 2, 0]))
    with pytest.raises((RuntimeError, ValueError), match="lengths"):
        program(sequence(3, 5, 4), lengths=torch.tensor([6, 2, 0]))


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_changed_attribute_changes_the_result(dynamic):
    model = Scanning()
    program = compiled(model, dynamic=dynamic)
    for model.cell.gain in 1.0, 0.5, 0.25, 1.0:
        assert_compiles_right(model, sequence(5, 3, 4), program)


def test_equal_models_share_a_graph_and_others_do_not():
    x, (first, equal, other) = sequence(5, 3, 4), (Scanning() for _ in range(3))
    other.cell.gain = 0.5
    assert_compiles_right(first, x)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_compiles_right(equal, x)
    assert_compiles_right(other, x)


def test_train_and_eval_change_the_result():
    class Noisy(Minimal):
        def forward(self, x, h):
            return super().forward(nn.functional.dropout(x, 0.5, self.training), h)

    layer = cw.Recurrent(Noisy, 4, 6, zoneout=0.3)
    program = compiled(layer)
    for training in True, False, True:
        assert_compiles_right(layer.train(training), sequence(5, 3, 4), program)


def test_an_attribute_set_within_the_program_is_seen():
    model, x = Scanning(), sequence(5, 3, 4)

    def halved(x):
        model.cell.gain = 0.5
        return model(x)

    with pytest.warns(cw.SlowCellWarning, match="assigns to what it reads"):
        assert_matches(compiled(halved)(x), halved(x))


def test_a_compiled_program_obeys_a_forced_back_end():
    layer, x = cw.GRU(4, 6, dtype=torch.float64), sequence(3, 2, 4, dtype=torch.float64)
    program = compiled(layer)
    with warnings.catch_warnings(action="ignore", category=cw.SlowCellWarning):
        assert_compiles_right(layer, x, program, lengths=torch.tensor([3, 1]))
    with cw.backend("cpu"), pytest.raises(RuntimeError, match="cannot run"):
        program(x, lengths=torch.tensor([3, 1]))


def test_compile_with_recompute_and_autocast():
    with torch.autocast("cpu"):
        assert_compiles_right(cw.GRU(4, 6, recompute=2), sequence(5, 3, 4))


def test_compile_a_deep_indrnn():
    network = cw.DeepIndRNN(4, 6, 3, connection="residual", norm="sequence")
    with cw.backend("cpu"):
        assert_compiles_right(network, sequence(5, 3, 4), lengths=torch.tensor([5, 4, 2]))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_jit_trace_records_the_operator():
    layer, x = cw.GRU(4, 6), sequence(7, 2, 4)
    assert_matches(torch.jit.trace(layer, torch.randn(5, 3, 4))(x), layer(x))


def exported(model, **options):
    time, batch = Dim("time"), Dim("batch")
    example = {"lengths": torch.tensor([5, 2])}
    return torch.export.export(
        model, (torch.randn(5, 2, 4),), example, dynamic_shapes=({0: time, 1: batch}, {0: batch}), **options
    )


@pytest.mark.parametrize("name, strict", [*((name, False) for name in MODELS), ("LSTM", True)])
def test_an_exported_program_runs_and_trains_at_other_shapes(name, strict):
    model, x, lengths = MODELS[name]().eval(), sequence(11, 3, 4), torch.tensor([7, 11, 0])
    with cw.backend("cpu"):
        program = exported(model, strict=strict).module()
    assert_matches(
        with_gradients(program(x, lengths=lengths), x), with_gradients(model(x, lengths=lengths), x)
    )
    with pytest.raises((RuntimeError, ValueError), match="lengths"):
        program(x, lengths=lengths + 1)


@pytest.mark.newest
def test_a_program_exported_for_inference_can_be_trained():
    layer, x = cw.GRU(4, 6), sequence(5, 2, 4)
    with torch.no_grad():
        program = torch.export.export(layer, (x.clone(),)).module()
    assert_matches(with_gradients(program(x), x, program), with_gradients(layer(x), x, layer))


@pytest.mark.slow
def test_an_exported_program_loads_in_a_fresh_process(tmp_path):
    layer = cw.LSTM(4, 6, 2, bidirectional=True, proj_size=3, recompute=2)
    x, lengths = sequence(11, 3, 4), torch.tensor([7, 11, 0])
    torch.export.save(exported(layer), tmp_path / "layer.pt2")
    torch.save((x, lengths), tmp_path / "input.pt")
    # As a package, whose imports run before Python has set sys.argv[0].
    (tmp_path / "serve").mkdir()
    (tmp_path / "serve/__init__.py").write_text("import cellwright")
    (tmp_path / "serve/__main__.py").write_text(
        "import torch\n"
        "x, lengths = torch.load('input.pt')\n"
        "torch.save(torch.export.load('layer.pt2').module()(x, lengths=lengths), 'output.pt')\n"
    )
    subprocess.run([sys.executable, "-m", "serve"], cwd=tmp_path, check=True)
    assert_matches(torch.load(tmp_path / "output.pt"), layer(x, lengths=lengths))


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_a_wrong_kernel_behind_the_operator_gives_way_to_the_loop(direction, monkeypatch):
    layer, x = cw.GRU(4, 6), sequence(5, 3, 4)
    expected, program = with_gradients(layer(x), x), torch.export.export(layer, (x,)).module()
    checked_runner, warned = binding.checked_runner, []

    def faulty(prepare, *others):
        runner, factor = checked_runner(prepare, *others), 2 if prepare.func.__name__ == direction else 1

        def run(*given):
            results, saved = runner(*given)
            return [factor * result for result in results], saved

        return run

    monkeypatch.setattr(binding, "checked_runner", faulty)
    monkeypatch.setattr(binding, "report_build_failure", warned.append)
    for module, name in (binding, "_bound"), (binding, "_failures"), (operation, "verdicts"):
        monkeypatch.setattr(module, name, binding.Memo())
    assert_matches(with_gradients(program(x), x), expected)
    assert {"forward": "result differs", "backward": "gradient differs"}[direction] in warned[0]
