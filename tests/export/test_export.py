"""Layers as ONNX files, run in onnxruntime."""

import functools
import itertools
import subprocess
import sys

import numpy as np
import pytest
import torch
from cell_catalogue import CELLS, cell_problem
from layer_tools import Branching, Minimal, assert_matches, leaves
from onnx_tools import quick_exporter  # noqa: F401
from random_cells import random_problem
from torch import nn

import cellwright as cw
from cellwright.compiler import graph, primitives
from cellwright.compiler.interpret import interpret
from cellwright.compiler.step import Step
from cellwright.compiler.views import View
from cellwright.scanning.api import make_job
from cellwright.scanning.choice import choose
from cellwright.scanning.job import pack
from cellwright.scanning.kernel_calls import from_kernels, kernel_arguments, step_of
from cellwright.scanning.running import prepared

onnx = pytest.importorskip("onnx")
ir = pytest.importorskip("onnx_ir")
pytest.importorskip("onnxscript")

from cellwright.export import scans  # noqa: E402
from cellwright.export.checking import session_of  # noqa: E402
from cellwright.export.operators import operator_of  # noqa: E402
from cellwright.export.primitives import ELEMENTWISE  # noqa: E402
from cellwright.export.splicing import Writer  # noqa: E402


def run(session, **inputs):
    return list(map(torch.from_numpy, session.run(None, {k: v.detach().numpy() for k, v in inputs.items()})))


def exported(layer, folder, **options):
    """A session, and the file's recurrent operators."""
    cw.export_onnx(layer, path := folder / "layer.onnx", **options)
    operators = [n.op_type for n in onnx.load(path).graph.node if n.op_type in ("RNN", "GRU", "LSTM", "Scan")]
    return session_of(path.read_bytes()), operators


def shaken(layer):
    """Away from zeros, ones and identities, which hide mistakes."""
    for tensor in itertools.chain(layer.parameters(), layer.buffers()):
        if tensor.is_floating_point():
            tensor.detach().add_(0.1 * torch.randn_like(tensor))
    return layer


class Remembering(Minimal):
    """Has two states of different widths, and learns where they start."""

    def __init__(self, input_size, hidden_size):
        super().__init__(input_size, hidden_size)
        self.start = nn.Parameter(torch.randn(hidden_size))

    def initial_state(self, batch):
        return self.start.expand(batch, -1), torch.ones(batch, 1)

    def forward(self, x, state):
        h = super().forward(x, state[0]) * state[1]
        return h, h.mean(-1, keepdim=True).cos()


class Associating(nn.Module):
    """A matrix state, and an output apart from it."""

    def __init__(self, input_size, hidden_size):
        super().__init__()
        self.key, self.value = nn.Linear(input_size, 3), nn.Linear(input_size, hidden_size)

    def initial_state(self, batch):
        return torch.ones(batch, 3, self.value.out_features)

    def forward(self, x, memory):
        memory = 0.8 * memory + self.key(x)[..., None] * self.value(x)[:, None]
        return memory.tanh().sum(1), memory


def one_of_each():
    """Directions that no one node can hold, two that one can, and cells without a bias."""
    kinds = iter([nn.GRUCell, cw.cells.IRNNCell, cw.cells.GRUCell, nn.GRUCell, nn.RNNCell, Minimal])
    options = iter([{}, {}, {"reset_after": False, "bias": False}, {}, {"bias": False}, {}])
    return cw.Recurrent(
        lambda *sizes: next(kinds)(*sizes, **next(options)), 4, 6, 3, bidirectional=True, merge="sum"
    )


LAYERS = {
    "peepholes": (lambda: cw.LSTM(4, 6, 2, variant="vanilla", bidirectional=True, dropout=0.5), ["LSTM"] * 2),
    "frozen cifg": (lambda: cw.LSTM(4, 6, variant="cifg", batch_first=True), ["LSTM"]),
    "mixed": (one_of_each, ["GRU", "RNN", "GRU", "GRU", "RNN", "Scan"]),
    "projected": (lambda: cw.LSTM(4, 6, proj_size=3, layer_norm=True, zoneout=(0.2, 0.4)), ["Scan"]),
    "own cell": (lambda: cw.Recurrent(Remembering, 4, 6, bidirectional=True, merge="product"), ["Scan"] * 2),
    "matrix": (lambda: cw.Recurrent(Associating, 4, 6, 2, has_output=True), ["Scan"] * 2),
    "sru": (lambda: cw.SRU(4, 6), ["Scan"]),
    "deep": (lambda: cw.DeepIndRNN(4, 3, 2, kernel_size=3), ["Scan"] * 2),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYERS)
def test_a_file_serves_other_shapes_ragged_batches_and_streams(name, tmp_path):
    torch.manual_seed(0)
    make, expected_operators = LAYERS[name]
    layer = shaken(make())
    session, operators = exported(cw.freeze(layer, "int8") if "frozen" in name else layer, tmp_path)
    assert operators == expected_operators
    assert layer.training and all(parameter.requires_grad for parameter in layer.parameters())
    x_input, *states, lengths_input = (each.name for each in session.get_inputs())
    assert (x_input, lengths_input, session.get_outputs()[0].name) == ("x", "lengths", "y")

    x, lengths, time = torch.randn(13, 4, 4, *[5, 2] * (name == "deep")), torch.tensor([7, 13, 0, 1]), 0
    padded = x.clone()
    padded[torch.arange(13)[:, None] >= lengths] = torch.nan
    if layer.batch_first:
        x, padded, time = x.transpose(0, 1), padded.transpose(0, 1), 1
    with torch.no_grad(), cw.backend("reference"):
        whole = layer.eval()(x)
        ragged = layer(x, whole[1], lengths=lengths)
    assert_matches(run(session, x=x), whole)
    given = dict(zip(states, leaves(whole[1]), strict=True))
    assert_matches(run(session, x=padded, lengths=lengths, **given), ragged)
    if not getattr(layer, "bidirectional", False):
        chunks, finals = [], []
        for chunk in x.split([1, 7, 5], time):
            y, *finals = run(session, x=chunk, **dict(zip(states, finals, strict=False)))
            chunks.append(y)
        assert_matches([torch.cat(chunks, time), finals], whole)
    for wrong in 14, -1:
        with pytest.raises(Exception, match="lengths must lie between 0 and the number of steps"):
            run(session, x=x, lengths=torch.tensor([7, wrong, 0, 1]))


def test_a_file_with_resets_and_no_optional_inputs_from_a_float64_layer(tmp_path):
    layer = cw.GRU(4, 6, bidirectional=True, dtype=torch.float64)
    session, _ = exported(layer, tmp_path, states=False, resets=True, optional=False)
    assert [(each.name, each.type, each.shape) for each in session.get_inputs()] == [
        ("x", "tensor(float)", ["time", "batch", 4]),
        ("resets", "tensor(bool)", ["time", "batch"]),
        ("lengths", "tensor(int64)", ["batch"]),
    ]
    x, arguments = (
        torch.randn(9, 3, 4),
        {"resets": torch.rand(9, 3) < 0.3, "lengths": torch.tensor([9, 4, 0])},
    )
    assert_matches(run(session, x=x, **arguments), layer(x.double(), **arguments))
    assert b"cellwright/" not in (tmp_path / "layer.onnx").read_bytes()  # no path of this machine


def test_resets_go_to_the_initial_state(tmp_path):
    layer = cw.Recurrent(Remembering, 4, 6)
    session, _ = exported(layer, tmp_path, states=False, lengths=False, resets=True)
    x, resets = torch.randn(9, 3, 4), (torch.arange(9) == 4)[:, None].repeat(1, 3)
    assert_matches(run(session, x=x, resets=resets)[0][4:], layer(x[4:])[0])


def test_cifg_is_right_in_a_runtime_that_ignores_input_forget(tmp_path):
    from onnx.reference import ReferenceEvaluator

    layer, x = shaken(cw.LSTM(4, 6, variant="cifg")), torch.randn(9, 3, 4)
    session, _ = exported(layer, tmp_path, states=False, lengths=False)
    evaluated = ReferenceEvaluator(str(tmp_path / "layer.onnx")).run(["y"], {"x": x.numpy()})
    assert_matches([run(session, x=x)[0], torch.from_numpy(evaluated[0])], [layer(x)[0]] * 2)


def test_a_cell_that_is_random_in_eval_mode_stays_random(tmp_path):
    class Noisy(Minimal):
        def forward(self, x, h):
            return torch.bernoulli(torch.full_like(h, 0.25)) + 0 * super().forward(x + torch.randn_like(x), h)

    session, _ = exported(cw.Recurrent(Noisy, 2, 50), tmp_path, states=False, lengths=False)
    assert run(session, x=torch.zeros(20, 10, 2))[0].mean() == pytest.approx(0.25, abs=0.03)


def test_a_mismatch_is_reported_and_the_old_file_stays(tmp_path, monkeypatch):
    monkeypatch.setitem(ELEMENTWISE, "sigmoid", ELEMENTWISE["tanh"])
    (path := tmp_path / "layer.onnx").write_text("old")
    with pytest.raises(cw.ExportError, match=r"given x \(11, 3, 4\), onnxruntime's y holds"):
        cw.export_onnx(cw.MinGRU(4, 6), path, states=False, lengths=False)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_what_cannot_be_exported_is_refused_by_name(tmp_path):
    with pytest.raises(cw.ExportError, match="Branching does not"):
        cw.export_onnx(cw.Recurrent(Branching, 4, 6), tmp_path / "layer.onnx")
    with pytest.raises(TypeError, match="needs an example of its arguments"):
        cw.export_onnx(nn.Sequential(nn.LSTM(4, 6)), tmp_path / "layer.onnx")
    with pytest.raises(cw.ExportError, match="2 GiB at most"):
        cw.export_onnx(cw.RNN(4, 30_000, device="meta"), tmp_path / "layer.onnx")
    with pytest.raises(FileNotFoundError, match="No such folder"):
        cw.export_onnx(cw.GRU(4, 6), tmp_path / "missing/layer.onnx")
    assert not list(tmp_path.iterdir())


def test_a_cell_that_may_have_other_equations_gets_no_stock_operator():
    hooked = nn.GRUCell(4, 6)
    hooked.register_forward_hook(lambda cell, inputs, h: 2 * h)
    variants = [cw.cells.LSTMCell(4, 6, variant=name) for name in ("nig", "niaf", "fgr")]
    assert not any(map(operator_of, [hooked, type("Own", (nn.GRUCell,), {})(4, 6), *variants]))


def test_without_the_extra_a_message_says_how_to_install_it():
    program = "import sys; sys.modules['onnx'] = None; from cellwright.export import *; import_onnx('a.onnx')"
    command = [sys.executable, "-c", f"import sys; sys.argv = ['cellwright']; {program}"]  # and so no torch
    assert "pip install 'cellwright[onnx]'" in subprocess.run(command, capture_output=True, text=True).stderr


def scanned(step, tensors, reverse=False):
    """The step's Scan alone, which spares each case torch.onnx's second."""
    inputs = [ir.val(f"in{i}", ir.tensor(t.detach().numpy()).dtype, t.shape) for i, t in enumerate(tensors)]
    writer = Writer(main := ir.Graph(inputs, [], nodes=[], opset_imports={"": 18}, name="main"))
    main.outputs.extend(scans.write_scan(step, reverse, writer, inputs))
    main.extend(writer.nodes)
    session = session_of(ir.to_proto(ir.Model(main, ir_version=10)).SerializeToString())
    return run(session, **{value.name: tensor for value, tensor in zip(inputs, tensors, strict=True)})


PROBLEMS = {
    name: functools.partial(cell_problem, name, reverse=number % 2, lengths=[3, 5, 0] if number % 3 else None)
    for number, name in enumerate(CELLS)
} | {f"random-{seed}": lambda seed=seed: random_problem(seed)[0] for seed in range(4)}


@pytest.mark.parametrize("name", PROBLEMS)
@torch.no_grad()
def test_the_scan_of_every_cell_equals_the_plain_loop(name):
    made = PROBLEMS[name]()
    options = {"lengths": None, "resets": None, "reverse": False, "all_states": False} | made.options
    job = prepared(make_job(made.cell, made.x, made.state, **options))
    choice, reach = choose(job)
    trace = choice.found.trace
    values = kernel_arguments(job, choice.found, reach) + [job.lengths] * (job.lengths is not None)
    results = from_kernels(job, choice.found, reach, scanned(step_of(job, trace), values, job.reverse))
    with cw.backend("reference"):
        expected = cw.scan(made.cell, made.x, made.state, **options)
    assert_matches([pack(results.structure, results.outputs), results.states], expected)


def test_every_elementwise_primitive_agrees_with_pytorch_at_awkward_values():
    values = [0, 1e-9, -1e-6, 0.5, -1, 1.5, 2.5, -3, 30, np.inf, -np.inf, np.nan]
    a, b = torch.cartesian_prod(*[torch.tensor(values)] * 2).T.reshape(2, 1, 1, -1)
    x, y = (graph.leaf("input", index, a.shape[2:]) for index in range(2))
    updates = {op: graph.apply(op, *(x < y, x, y)[-p.arity :]) for op, p in primitives.ELEMENTWISE.items()}
    step, states = Step((x.shape,) * 2, (), tuple(updates.values()), ()), [a[0]] * len(updates)
    actual, expected = scanned(step, [a, b, *states]), interpret(step, [a[0], b[0]], states, [])[1]
    for op, got, want in zip(updates, actual, expected, strict=True):
        slack = 1e-7 if op == "sigmoid" else 0  # onnxruntime's is accurate only beside 1
        torch.testing.assert_close(got, want, rtol=1e-5, atol=slack, equal_nan=True, msg=op)


def structural_nodes(x, index):
    """Of a node shaped (4, 6), and three row numbers."""
    whole = View.dense((4, 6))
    views = [
        *(whole.narrow(1, 2, 3), whole.permute([1, 0]), whole.flip(0), View((3, 2, 3), (6, 1, 1), 2)),
        *(View((2, 5, 3), (1, 0, 6), 7), View((3,), (7,), 1), View((), (), 9), View((4,), (0,), 3)),
    ]
    left, top = graph.view(x, whole.narrow(1, 0, 2)), graph.view(x, whole.narrow(0, 0, 3))
    return [
        *(graph.view(x, view) for view in views),
        graph.concat([x, graph.constant(2, [4]), left], (4, 9), 1),
        graph.assemble([(left, whole.narrow(1, 3, 2)), (top, whole.narrow(0, 1, 3))], (4, 6)),
        *(graph.reduce(op, x, (4, 6), axes) for op in graph.REDUCTIONS for axes in ([0], [0, 1])),
        graph.reduce("sum", graph.view(x, views[4]), (2, 5, 3), [1]),
        *(graph.product(x, 1, False, 6, 4), graph.product(x, 1, True, 4, 6)),
        *(graph.gather(x, index, 4), graph.scatter(top, index, 5), graph.surrogate(x * 2, [(x, x)])),
    ]


@pytest.mark.parametrize("of_index", ["parameter", "fixed", "input", "state"])
def test_every_other_primitive_agrees_with_the_interpreter_wherever_it_is_computed(of_index):
    def leaves_of(number, shape):
        inputs = {
            "input": graph.leaf("input", number, shape),
            "fixed": graph.leaf("input", 2 + number, shape),
        }
        return inputs | {
            "parameter": graph.leaf("parameter", 2 * number, shape),
            "state": graph.leaf("state", number, shape),
        }

    tables, indices = leaves_of(0, (4, 6)), leaves_of(1, (3,))
    outputs = tuple(node for x in tables.values() for node in structural_nodes(x, indices[of_index]))
    updates = tables["state"], indices["state"]
    step = Step(((4, 6), (3,)) * 2, ((24,), (6, 4), (3,)), updates, outputs, (2, 3))
    only_in_gradients = {"saved", "cotangent"}
    assert {node.op for node in step.nodes} >= primitives.STRUCTURAL.keys() - only_in_gradients

    def draw(*leading):
        return [torch.randn(*leading, 24), torch.randint(-1, 6, (*leading, 3)).float()]

    inputs, fixed, states, operands = draw(2, 5), draw(5), draw(5), draw()
    operands.insert(1, torch.randn(6, 4))
    expected = interpret(step, [x[1] for x in inputs] + fixed, states, operands)[0]
    actual = scanned(step, [*inputs, *fixed, *states, *operands])[: len(outputs)]
    torch.testing.assert_close([y[1] for y in actual], expected)
