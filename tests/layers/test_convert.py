"""Whatever worked before `convert` works after it."""

import copy
import functools
import importlib
import inspect
import io
import pickle
import subprocess
import sys
import warnings
from unittest import mock

import onnxruntime
import pytest
import torch
from layer_tools import assert_matches, leaves, saved_bytes, seeded, sequence, with_gradients
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.flop_counter import FlopCounterMode

import cellwright as cw
from cellwright.layers.builtin import BuiltIn
from cellwright.layers.convert import as_stack
from cellwright.layers.stack import Stack

KINDS = [nn.RNN, nn.LSTM, nn.GRU]
pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning",
    "ignore::FutureWarning",
    "ignore::torch.jit.TracerWarning",
    "ignore:LSTM with projections",
    "ignore:The tensor attributes",
    "ignore:Exporting a model to ONNX with a batch_size",
    "ignore:.*quantize_per_tensor",
)


@pytest.fixture
def scans(monkeypatch):
    """Grows by one each time that a cell runs on our side, and not on torch.nn's."""
    seen, run = [], Stack._run
    monkeypatch.setattr(BuiltIn, "run_chained", lambda *_: None)  # chains have tests of their own
    monkeypatch.setattr(Stack, "_run", lambda *args: seen.append(args[1]) or run(*args))
    return seen


class Encoder(nn.Module):
    def __init__(self, kind=nn.LSTM, **options):
        super().__init__()
        self.rnn, self.head = kind(4, 6, **options), nn.Linear(6, 2)

    def forward(self, x):
        state = self.rnn(x)[1]
        return self.head((state[0] if isinstance(self.rnn, nn.LSTM) else state)[-1])


class Scriptable(Encoder):
    def forward(self, x):
        return self.head(self.rnn(x)[0])


class Packing(Encoder):
    def forward(self, x, lengths):
        y, state = self.rnn(pack_padded_sequence(x, lengths, enforce_sorted=False))
        return pad_packed_sequence(y)[0], state


def pair(make, *args, **options):
    """A converted model, and its equal that is not."""
    return cw.convert(seeded(make, *args, **options)), seeded(make, *args, **options)


def assert_same(converted, original, x):
    assert_matches(*(with_gradients(seeded(model, x), model) for model in (converted, original)))


@pytest.mark.parametrize("kind", KINDS)
def test_a_layer_stays_the_same_object_of_the_same_class(kind, scans):
    model, original = seeded(Encoder, kind), seeded(Encoder, kind)
    layer = model.rnn
    assert cw.convert(cw.convert(model)).rnn is layer
    assert type(layer) is kind
    assert repr(model) == repr(original)
    assert [isinstance(layer, ours) for ours in (cw.RNN, cw.LSTM, cw.GRU)] == [kind is k for k in KINDS]
    assert not isinstance(original.rnn, (cw.RNN, cw.LSTM, cw.GRU))
    assert_same(model, original, sequence(5, 3, 4))
    assert scans


def test_a_converted_layer_has_what_ours_have():
    converted, ours, x = cw.convert(seeded(nn.GRU, 4, 6)), seeded(cw.GRU, 4, 6), sequence(5, 3, 4)
    call = {"lengths": [5, 2, 0], "resets": sequence(5, 3) > 0.5}
    for layer in converted, as_stack(converted):
        assert_matches(layer(x, **call), ours(x, **call), 0)
    assert_matches(cw.scan(converted.cell(0), x, torch.zeros(3, 6))[0], ours(x)[0])
    assert cw.explain(converted, x).backend == "cpu"
    assert converted.output_size == 6
    assert list(inspect.signature(converted.forward).parameters) == ["input", "hx", "lengths", "resets"]


def replica_of(layer):
    """As `torch.nn.parallel.replicate` makes one."""
    replica = layer._replicate_for_data_parallel()
    for name, parameter in layer.named_parameters():
        setattr(replica, name, parameter * 2)
    return replica


def reloaded(layer):
    torch.save(layer, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, replica_of, reloaded, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_copy_is_converted_and_independent(duplicate, scans):
    layers, x = pair(nn.LSTM, 4, 6, 2, dropout=0.5), sequence(5, 3, 4)
    copies = [duplicate(layer).eval() for layer in layers]
    assert_matches(copies[0](x), copies[1](x))
    assert scans
    assert_matches(seeded(layers[0], x), seeded(layers[1], x))


@pytest.mark.parametrize("early", [False, True])
def test_a_parametrized_layer_can_be_copied(early, scans):
    def make(convert):
        layer = seeded(nn.GRU, 4, 6)
        return convert(parametrizations.weight_norm(convert(layer) if early else layer, "weight_hh_l0"))

    x, copies = sequence(5, 3, 4), []
    with torch.no_grad():
        for layer in make(cw.convert), make(lambda layer: layer):
            layer(x)
            copies.append(copy.deepcopy(layer))
            copies[-1].bias_hh_l0.add_(1)
    assert_same(*copies, x)
    assert len(scans) == 2


def drop_weights(layer):
    raw = layer._parameters.pop("weight_hh_l0")
    layer.raw = raw
    layer.register_forward_pre_hook(
        lambda module, _: setattr(module, "weight_hh_l0", nn.functional.dropout(module.raw, 0.5))
    )


def relu(layer):
    layer.mode = "RNN_RELU"


CHANGES = {
    "weight_drop": drop_weights,
    "mode": relu,
    "batch_first": lambda layer: setattr(layer, "batch_first", True),
    "dropout": lambda layer: setattr(layer, "dropout", 0.5),
    "unrelated": lambda layer: setattr(layer, "weight_dropout", 0.5),
    "flat_weights": lambda layer: setattr(layer, "_flat_weights", [2 * w for w in layer._flat_weights]),
    "new_weight": lambda layer: setattr(layer, "bias_ih_l0", nn.Parameter(torch.ones(6))),
    "pruning": lambda layer: prune.l1_unstructured(layer, "weight_hh_l0", 0.5),
    "assigned": lambda m: m.load_state_dict({k: -v for k, v in m.state_dict().items()}, assign=True),
}


@pytest.mark.parametrize("change", CHANGES)
def test_later_changes_take_effect(change, scans):
    layers, x = pair(nn.RNN, 4, 6, 2), sequence(5, 3, 4)
    for layer in layers:
        layer(x)
        CHANGES[change](layer)
    assert_same(*layers, x)
    assert len(scans) == 4


def test_functional_call_leaves_no_trace():
    (converted, original), other, x = pair(nn.GRU, 4, 6), nn.GRU(4, 6), sequence(5, 3, 4)
    assert_matches(torch.func.functional_call(converted, dict(other.named_parameters()), x), other(x))
    assert_same(converted, original, x)


def test_functional_call_with_weights_that_were_replaced():
    (converted, original), x = pair(nn.GRU, 4, 6), sequence(5, 3, 4)
    earlier = dict(converted.named_parameters())
    converted.load_state_dict(nn.GRU(4, 6).state_dict(), assign=True)
    converted(x)
    assert_matches(torch.func.functional_call(converted, earlier, x), original(x))


class Initialised(nn.LSTM):
    def reset_parameters(self):
        super().reset_parameters()
        nn.init.ones_(self.bias_ih_l0)


class Residual(nn.LSTM):
    def forward(self, x, scale=2):
        y, (h, c) = super().forward(x)
        return leaves(y)[0] * scale, h + c


class Named(nn.GRU):
    def forward(self, x):
        return nn.GRU.forward(self, x)[1].flip(0)


class Rewritten(nn.RNN):
    def forward(self, x):
        return x @ self.weight_ih_l0.T


class Permuting(nn.RNN):
    def permute_hidden(self, hx, permutation):
        return -super().permute_hidden(hx, permutation)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("kind", [Initialised, Residual, Named, Permuting])
def test_subclasses_are_converted(kind, packed, scans):
    converted, original = pair(kind, 4, 6, 2, batch_first=True, bidirectional=True, dropout=0.5)
    x = sequence(3, 5, 4).detach()
    x = pack_padded_sequence(x, [2, 5, 3], True, enforce_sorted=False) if packed else x
    assert type(converted) is kind
    assert_same(reloaded(converted), original, x)
    assert len(scans) == 4


class Rebuilt(nn.GRU):
    def __reduce__(self):
        return seeded, (Rebuilt, 4, 6)


def test_a_subclass_may_pickle_in_its_own_way(scans):
    converted, original = pair(Rebuilt, 4, 6)
    assert_same(reloaded(converted), original, sequence(5, 3, 4))
    assert scans


def test_a_wrapped_forward_survives_copying(scans):
    converted, original = pair(nn.GRU, 4, 6)
    converted.inner_forward = converted.forward
    converted.forward = functools.partial(through_inner_forward, converted)
    twin = copy.deepcopy(converted)
    nn.init.zeros_(converted.weight_hh_l0)
    assert_same(twin, original, sequence(5, 3, 4))
    assert scans


def through_inner_forward(layer, x):
    return layer.inner_forward(x)


def test_a_tensor_subclass_keeps_its_type():
    class Tagged(torch.Tensor):
        pass

    assert type(cw.convert(nn.GRU(4, 6))(sequence(5, 3, 4).as_subclass(Tagged))[0]) is Tagged


def test_a_class_given_later_takes_effect(scans):
    layers = pair(nn.LSTM, 4, 6)
    for layer in layers:
        layer.__class__ = Residual
    assert_same(*layers, sequence(5, 3, 4))
    assert scans


def test_convert_says_what_it_left_and_why():
    patched = nn.GRU(4, 6)
    patched.forward = lambda x: x
    model = nn.ModuleDict(
        {
            "stepped": nn.LSTMCell(4, 6),
            "scripted": torch.jit.script(Scriptable()),
            "inlined": torch.jit.freeze(torch.jit.script(Scriptable().eval())),
            "exported": torch.export.export(Scriptable(), (sequence(5, 3, 4),)).module(),
            "quantised": torch.ao.quantization.quantize_dynamic(Encoder()),
            "patched": patched,
            "rewritten": Rewritten(4, 6),
            "fine": nn.GRU(4, 6),
            "ours": cw.Recurrent(nn.GRUCell, 4, 6),
        }
    )
    with pytest.warns(cw.NotConvertedWarning) as caught:
        cw.convert(model)
    (message,) = (str(warning.message) for warning in caught)
    for expected in "stepped (LSTMCell): a cell", "scripted.rnn (LSTM)", "TorchScript", "quantised.rnn":
        assert expected in message
    assert [name for name in model if name not in message] == ["fine", "ours"]


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_dynamic_quantisation(kind):
    converted, original = map(torch.ao.quantization.quantize_dynamic, pair(Encoder, kind))
    assert type(converted.rnn) is type(original.rnn) is not kind
    x = sequence(5, 3, 4).detach()
    assert_matches(converted.rnn(x), original.rnn(x), 0)


@pytest.mark.parametrize("kind", [nn.LSTM, cw.LSTM])
def test_static_quantisation_takes_a_plain_layer(kind):
    layer, x = cw.convert(kind(4, 6)).eval(), sequence(5, 3, 4)
    observed = torch.ao.nn.quantizable.LSTM.from_float(layer, torch.ao.quantization.default_qconfig)
    assert_matches(observed(x), layer(x))


@pytest.mark.parametrize("kind", KINDS)
def test_scripting(kind, scans):
    (converted, original), x = pair(Scriptable, kind), sequence(5, 3, 4)
    torch.jit.save(torch.jit.script(converted), file := io.BytesIO())
    assert_matches(torch.jit.load(io.BytesIO(file.getvalue()))(x), original(x), 0)
    assert_matches(converted(x), original(x))
    assert scans


@pytest.mark.parametrize("kind", [nn.LSTM, cw.LSTM])
def test_symbolic_tracing(kind, scans):
    traced = torch.fx.symbolic_trace(cw.convert(seeded(Encoder, kind)))
    assert_same(traced, seeded(Encoder), sequence(5, 3, 4))
    assert scans


@pytest.mark.parametrize(("kind", "options"), [(nn.LSTM, {}), (cw.GRU, {}), (cw.LSTM, {"variant": "cifg"})])
def test_a_trace_of_packed_input_takes_other_sizes(kind, options):
    model = cw.convert(Packing(kind, bidirectional=True, **options))
    traced = torch.jit.trace(model, (sequence(5, 3, 4), torch.tensor([2, 5, 3])))
    for lengths in [7, 1], [1, 4, 2, 4, 3]:
        call = sequence(max(lengths), len(lengths), 4), torch.tensor(lengths)
        assert_matches(traced(*call), model(*call))


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("kind", [nn.LSTM, cw.LSTM])
def test_onnx_export(kind, dynamo, tmp_path):
    model, x, path = cw.convert(Encoder(kind)).eval(), sequence(5, 3, 4).detach(), tmp_path / "model.onnx"
    torch.onnx.export(model, (x,), path, dynamo=dynamo, input_names=["x"], verbose=False)
    (y,) = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
    assert_matches(torch.from_numpy(y), model(x))


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("kind", [nn.LSTM, cw.LSTM])
def test_onnx_export_of_a_bare_layer_with_dynamic_axes(kind, dynamo, tmp_path):
    layer, x, path = cw.convert(kind(4, 6)).eval(), sequence(5, 3, 4).detach(), tmp_path / "layer.onnx"
    axes = {"input_names": ["x"], "dynamic_axes": {"x": {1: "batch"}}}
    torch.onnx.export(layer, (x,), path, dynamo=dynamo, verbose=False, **axes)
    results = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
    assert_matches(list(map(torch.from_numpy, results)), layer(x))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_needs_our_operator_only_for_dynamic_time(strict):
    (converted, original), x = pair(Encoder), sequence(5, 3, 4).detach()
    assert "cellwright" not in torch.export.export(converted, (x,), strict=strict).graph_module.code
    program = torch.export.export(
        converted,
        (x,),
        dynamic_shapes=(
            {
                0: torch.export.Dim("t"),
            },
        ),
        strict=strict,
    )
    assert_matches(program.module()(sequence(7, 3, 4)), original(sequence(7, 3, 4)))
    assert_same(converted, original, x)


@pytest.mark.parametrize("make", [Encoder, lambda: nn.GRU(4, 6, 2, dropout=1.0)])
def test_compiling_gives_one_graph(make):
    torch._dynamo.reset()
    (converted, original), x = pair(make), sequence(5, 3, 4)
    compiled = torch.compile(converted, fullgraph=True, backend="aot_eager")
    assert_same(compiled, original, x)
    assert_same(compiled.eval(), original.eval(), x)


@pytest.mark.filterwarnings("ignore:Dynamo detected a call to a `functools.lru_cache`")
@pytest.mark.parametrize("change", ["mode", "flat_weights", "weight_drop"])
def test_compiling_sees_later_changes(change):
    torch._dynamo.reset()
    layers = pair(nn.RNN, 4, 6)
    for layer in layers:
        CHANGES[change](layer)
    assert_same(torch.compile(layers[0], backend="eager"), layers[1], sequence(5, 3, 4))


def test_packed_batches_do_not_compile_anew(scans):
    torch._dynamo.reset()
    (converted, original), graphs = pair(Packing), []
    compiled = torch.compile(converted, backend=lambda graph, _: graphs.append(graph) or graph)
    for lengths in [2, 5, 3], [5, 1, 1]:
        call = sequence(5, 3, 4), torch.tensor(lengths)
        assert_matches(compiled(*call), original(*call))
    assert len(scans) == 2
    assert not any("cellwright" in graph.code for graph in graphs)


def test_compiling_a_subclass():
    converted, original = pair(Residual, 4, 6)
    assert_same(torch.compile(converted, backend="aot_eager"), original, sequence(5, 3, 4))


@pytest.mark.slow
def test_dynamo_is_imported_late_and_still_refuses_layers_that_are_not_ours():
    program = """
import sys, torch, cellwright as cw
layer, x = cw.convert(torch.nn.GRU(2, 3)), torch.ones(4, 1, 2)
assert "torch._dynamo" not in sys.modules
torch.compile(layer, fullgraph=True, backend="eager")(x)
try:
    torch.compile(torch.nn.GRU(2, 3), fullgraph=True, backend="eager")(x)
except torch._dynamo.exc.Unsupported:
    print("refused")
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "refused"


@pytest.mark.parametrize("kind", [nn.GRU, Named])
def test_flop_counting(kind):
    counts = []
    for layer in pair(kind, 4, 6):
        with FlopCounterMode(display=False) as counter:
            leaves(layer(sequence(5, 3, 4)))[0].sum().backward()
        counts.append(counter.get_flop_counts())
    assert counts[0] == counts[1] != {}


@pytest.mark.parametrize("kind", [nn.LSTM, cw.LSTM])
def test_a_counter_that_wraps_products_sees_no_trial_steps(kind, monkeypatch):
    layer, calls = cw.convert(kind(3, 13)), []  # sizes of its own, so that the cell has no trace yet
    for name in "mm", "addmm":
        product = getattr(torch, name)
        monkeypatch.setattr(torch, name, lambda *args, product=product: calls.append(args) or product(*args))
    assert layer(sequence(5, 2, 3))[0].shape == (5, 2, 13)
    assert not calls


def test_a_counters_table_of_classes_gains_ours(tmp_path, monkeypatch):
    (tmp_path / "thop").mkdir()
    (tmp_path / "thop" / "__init__.py").touch()
    (tmp_path / "thop" / "profile.py").write_text("import torch\nregister_hooks = {torch.nn.GRU: len}")
    monkeypatch.syspath_prepend(tmp_path)
    with mock.patch.dict(sys.modules):
        for name in "thop", "thop.profile":
            sys.modules.pop(name, None)
        assert importlib.import_module("thop.profile").register_hooks == {nn.GRU: len, cw.GRU: len}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_dtypes_under_autocast(kind, packed, dtype, scans):
    x = sequence(5, 3, 4).to(dtype)
    x = pack_padded_sequence(x, [5, 3, 2]) if packed else x
    layers = pair(kind, 4, 6)
    with torch.autocast("cpu", torch.bfloat16):
        try:
            expected = leaves(layers[1](x, layers[1](x)[1]))
        except RuntimeError:
            pytest.skip("torch.nn cannot run this in bfloat16 on this processor")
        results = leaves(layers[0](x, layers[0](x)[1]))
    assert [result.dtype for result in results] == [result.dtype for result in expected]
    assert_matches(results, expected, 4 * torch.finfo(torch.bfloat16).eps)
    assert scans


def test_a_packed_batch_that_is_mostly_padding_keeps_no_more_memory():
    x = pack_padded_sequence(sequence(100, 40, 4), [100] + [1] * 39)
    converted, original = (saved_bytes(functools.partial(layer, x)) for layer in pair(nn.LSTM, 4, 32))
    assert converted <= original


def test_mistakes_raise_what_they_raised():
    x = sequence(5, 3, 4)
    for call in (x[..., :3],), (x.double(),), (x, torch.zeros(1, 2, 6)), (x[None],), ([1.0],):
        errors = []
        for layer in pair(nn.GRU, 4, 6):
            with pytest.raises((RuntimeError, ValueError, AttributeError)) as caught:
                layer(*call)
            errors.append(repr(caught.value))
        assert errors[0] == errors[1]


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_transposed_input_may_be_refilled_before_the_backward_pass(kind, batch_first):
    found = []
    for layer in pair(kind, 4, 6, batch_first=batch_first):
        x = sequence(3, 5, 4).detach()
        results = layer(x if batch_first else x.transpose(0, 1))
        x.numpy()[:] = 7
        found.append(with_gradients(results, layer))
    assert_matches(*found)


@pytest.mark.parametrize("name", ["RNN", "LSTM", "GRU"])
def test_our_layers_are_instances_of_torchs(name):
    ours, x = getattr(cw, name)(4, 6, 2), sequence(5, 3, 4)
    assert isinstance(ours, getattr(nn, name))
    assert_matches(getattr(nn, name).forward(ours, x), ours(x))


@pytest.mark.parametrize(
    "options", [{"variant": "vanilla"}, {"layer_norm": True}, {"zoneout": 0.3}, {"merge": "sum"}]
)
def test_no_tool_takes_a_variant_for_a_plain_layer(options, tmp_path):
    model, x = Scriptable(cw.LSTM, **options).eval(), sequence(5, 3, 4).detach()
    with warnings.catch_warnings(action="error"):
        cw.convert(model)
    assert_matches(torch.ao.quantization.quantize_dynamic(model, {nn.LSTM})(x), model(x), 0)
    assert_matches(torch.fx.symbolic_trace(model)(x), model(x), 0)
    with pytest.raises(TypeError, match="cannot quantise"):
        torch.ao.nn.quantizable.LSTM.from_float(model.rnn, torch.ao.quantization.default_qconfig)
    with pytest.raises(RuntimeError, match="cannot compile"):
        torch.jit.script(model)
    with pytest.raises(AttributeError, match="_flat_weights"):
        nn.LSTM.forward(model.rnn, x)
    with pytest.raises(RuntimeError, match="cellwright::scan"):
        torch.onnx.export(model, (x,), tmp_path / "model.onnx", dynamo=False)


@pytest.mark.parametrize("speed_up", [cw.convert, cw.freeze])
@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU])
def test_a_batch_first_output_can_be_detached_in_place(kind, speed_up):
    layer, x = seeded(kind, 4, 6, batch_first=True), sequence(3, 5, 4)
    expected = layer(x)[0].detach_()
    found = speed_up(layer)(x)[0].detach_()
    assert_matches(found, expected)
    assert found.stride() == expected.stride()
