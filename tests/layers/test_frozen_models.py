"""`cw.freeze` on whole models and cells, and a frozen layer as a drop-in."""

import copy
import functools
import gc
import pickle
import threading
import weakref

import pytest
import torch
from layer_tools import Branching, Minimal, assert_matches, leaves, seeded, sequence
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import cellwright as cw

X = sequence(6, 3, 8).detach()


class Doubling(nn.GRU):
    def forward(self, x, scale=2):
        return scale * super().forward(x)[0]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.stock, self.converted = nn.LSTM(8, 12, 2, proj_size=8, dropout=0.5), cw.convert(nn.RNN(8, 8))
        self.subclass, self.ours, self.cell = Doubling(8, 8), cw.SRU(8, 8), nn.GRUCell(8, 8)
        self.aliases = [self.stock]

    def forward(self, x):
        self.aliases[0].flatten_parameters()
        y, state = self.aliases[0](x)
        h = state[0][-1] if type(self.stock) is nn.LSTM else state[1][-1]
        self.kept = (h,)
        return self.cell(self.ours(self.subclass(self.converted(y)[0]))[0][-1], h)


def is_narrowed(found, expected):
    """Whether int8 kernels computed `found`. It must be nearly right in any case."""
    assert_matches(found, expected, 3e-2)
    return bool((found - expected).abs().max() > 1e-5)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_a_whole_model_is_copied_and_every_layer_frozen():
    model = seeded(Model)
    model(X)  # it now holds a computed tensor, which deepcopy refuses, as it does a lock
    model.lock, before = threading.Lock(), set(vars(model.stock))
    frozen, narrow = cw.freeze(model), cw.freeze(model, "int8")
    assert model.training and model.stock.weight_hh_l0.requires_grad and set(vars(model.stock)) == before
    assert frozen.aliases[0] is frozen.stock is not model.stock
    assert list(frozen.state_dict()) == list(model.state_dict())
    assert_matches(frozen.train()(X), model.eval()(X))
    has_int8 = narrow.stock.precision == "int8"
    for name in "stock", "converted", "subclass", "ours":
        assert is_narrowed(getattr(narrow, name)(X)[0], getattr(model, name)(X)[0]) == has_int8, name
    assert is_narrowed(narrow.cell(X[0], X[1]), model.cell(X[0], X[1])) == has_int8


@pytest.mark.parametrize("library", [nn, cw])
def test_a_frozen_layer_is_a_drop_in(library):
    layer = seeded(library.LSTM, 8, 12, bidirectional=True)
    frozen = cw.freeze(layer)
    frozen.flatten_parameters()
    assert type(frozen) is type(layer) and isinstance(frozen, nn.LSTM)
    assert (frozen.proj_size, frozen.mode, frozen.bias) == (0, "LSTM", True)
    assert_matches(frozen.all_weights, layer.all_weights, 0)
    packed = pack_padded_sequence(X, [2, 6, 3], enforce_sorted=False)
    assert_matches(frozen(packed), layer(packed))
    assert not frozen(sequence(6, 3, 8))[0].requires_grad


def _copy_in_place(frozen, other):
    for old, new in zip(frozen.parameters(), other.parameters(), strict=True):
        old.copy_(new.detach())


def _load_in_inference_mode(frozen, other):
    with torch.inference_mode():
        frozen.load_state_dict({name: w.clone() for name, w in other.state_dict().items()}, assign=True)


def _round(frozen, other):
    for each in frozen, other:
        each.load_state_dict(other.state_dict())
    call(frozen)
    for each in frozen, other:
        nn.Sequential(each).bfloat16().float()


CHANGES = {
    "load": lambda frozen, other: nn.Sequential(frozen).load_state_dict(nn.Sequential(other).state_dict()),
    "assign": lambda frozen, other: frozen.load_state_dict(other.state_dict(), assign=True),
    "in place": _copy_in_place,
    "inference mode": _load_in_inference_mode,
    "to": _round,
}
MAKERS = {
    "stock": lambda: nn.GRU(8, 8),
    "ours": lambda: cw.LSTM(8, 8, bidirectional=True),
    "recurrent": lambda: cw.Recurrent(Minimal, 8, 8),
    "parametrized": lambda: nn.utils.parametrizations.weight_norm(nn.LSTM(8, 8), "weight_hh_l0"),
    "cell": lambda: Minimal(8, 8),
}


def call(module):
    return [module(X[0], X[1]), cw.scan(module, X, X[1])] if isinstance(module, Minimal) else module(X)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("kind", MAKERS)
def test_new_weights_are_packed_again(kind, change):
    frozen, other = cw.freeze(seeded(MAKERS[kind])), MAKERS[kind]()
    call(frozen)
    CHANGES[change](frozen, other)
    assert_matches(call(frozen), call(other))


@pytest.mark.parametrize("kind", [nn.RNN, cw.RNN])
def test_an_assigned_weight_may_share_the_memory_of_the_old_one(kind):
    layer = seeded(kind, 8, 8)
    frozen = cw.freeze(layer)
    for _ in range(2):  # the second new weight has the version of the first too
        for each in layer, frozen:
            each.weight_hh_l0 = nn.Parameter(each.weight_hh_l0.data.t())
        assert_matches(frozen(X), layer(X))


@pytest.mark.parametrize("calls_before", [0, 1])
@pytest.mark.parametrize("kind", ["stock", "ours"])
def test_a_wrapper_of_forward_runs(kind, calls_before):
    layer = seeded(MAKERS[kind])
    frozen = cw.freeze(layer)
    for _ in range(calls_before):
        frozen(X)
    forward = frozen.forward
    frozen.forward = lambda x: forward(2 * x)
    assert_matches(frozen(X), layer(2 * X))


@pytest.mark.parametrize("kind", [kind for kind in MAKERS if kind != "parametrized"])
def test_copies_are_frozen_and_independent(kind):
    frozen = cw.freeze(seeded(MAKERS[kind]), "int8")
    expected = call(frozen)
    copies = copy.deepcopy(frozen), pickle.loads(pickle.dumps(frozen)), cw.freeze(frozen, "int8")
    frozen.load_state_dict(MAKERS[kind]().state_dict())
    for each in copies:
        assert_matches(call(each), expected, 0)
    gone = weakref.ref(frozen)
    del frozen
    gc.collect()
    assert gone() is None


@pytest.mark.parametrize("library", [nn, cw])
def test_other_dtypes_and_torch_compile(library):
    layer = seeded(library.GRU, 8, 8)
    frozen = cw.freeze(layer)
    assert_matches(torch.compile(frozen, fullgraph=True, backend="eager")(X), layer(X))
    assert_matches(frozen.to(torch.float64)(X.double()), layer.double()(X.double()), 1e-12)


def test_a_subclass_that_makes_its_weights_from_its_arguments():
    class Scaled(nn.GRU):
        def forward(self, x, scale):
            self._flat_weights = [scale * weight for weight in self.parameters()]
            return super().forward(x)

    layer = seeded(Scaled, 8, 8)
    frozen = cw.freeze(layer)
    for scale in 1.0, 2.0:
        assert_matches(frozen(X, scale), layer(X, scale))


class Wrapping(nn.Module):
    """A user's cell around one of torch.nn's. It returns a list, whatever it is given."""

    def __init__(self, input_size, hidden_size):
        super().__init__()
        self.inner = nn.LSTMCell(input_size, hidden_size)

    def forward(self, x, state):
        return list(self.inner(x.tanh(), tuple(state)))


@pytest.mark.filterwarnings("error::cellwright.SlowCellWarning")
@pytest.mark.parametrize("make", [nn.LSTMCell, cw.cells.LSTMCell, Wrapping])
def test_a_cell_by_hand_and_in_a_scan(make):
    cell, state = seeded(make, 8, 8), (X[0], X[1])
    frozen, narrow = cw.freeze(cell), cw.freeze(cell, "int8")
    found, expected = frozen(X[2], state), cell(X[2], state)
    assert type(frozen) is make and type(found) is type(expected)
    assert_matches(found, expected)
    assert is_narrowed(narrow(X[2], state)[0], expected[0]) == (narrow.precision == "int8")
    for options in {}, {"all_states": True, "reverse": True, "lengths": [6, 0, 2], "resets": X[..., 0] > 0}:
        with cw.backend("reference"):
            expected = cw.scan(cell, X, state, **options)
        assert_matches(cw.scan(frozen, X, state, **options), expected)
        assert_matches(cw.scan(lambda x, s: frozen(x, s), X, state, **options), expected)
    assert is_narrowed(cw.scan(narrow, X, state)[0], cw.scan(cell, X, state)[0]) == (
        narrow.precision == "int8"
    )


class Batchwise(Minimal):
    def __init__(self, input_size, hidden_size, change):
        super().__init__(input_size, hidden_size)
        self.change = change
        self.register_buffer("scale", torch.rand(hidden_size) / 4)

    def forward(self, x, state):
        return self.change(super().forward(x, state), self.scale)


BATCHWISE = {
    "number": lambda h, scale: h / len(h),
    "weight": lambda h, scale: h * (scale * len(h)),
    "sum": lambda h, scale: h * scale.expand(len(h), -1).sum(0),
    "mixing": lambda h, scale: h - h.mean(0),
}


@pytest.mark.parametrize("change", BATCHWISE)
def test_a_cell_that_depends_on_the_batch(change):
    make = functools.partial(Batchwise, change=BATCHWISE[change])
    cell, layer = seeded(make, 8, 8), seeded(cw.Recurrent, make, 8, 8)
    frozen_cell, frozen_layer = cw.freeze(cell), cw.freeze(layer)
    for batch in 3, 5, 7, 5:
        x = sequence(2, batch, 8).detach()
        with cw.backend("reference"):
            expected = cell(*x), cw.scan(cell, x, x[0]), layer(x)
        assert_matches([frozen_cell(*x), cw.scan(frozen_cell, x, x[0]), frozen_layer(x)], expected)


def test_calls_of_a_cell_that_no_kernel_takes():
    cell, slow = seeded(nn.GRUCell, 8, 8), Branching(8, 8)
    for arguments in (X[0],), (X[0], None), (X[0, 0], X[1, 0]), (X[:, 0], X[:, 1]):
        assert_matches(cw.freeze(cell)(*arguments), cell(*arguments))
    assert_matches(cw.freeze(slow)(X[0], X[1]), slow(X[0], X[1]))
    with pytest.raises(RuntimeError, match="input_size"):
        cw.freeze(cell)(X[0, :, :5], X[1])


def test_a_deep_indrnn():
    network = seeded(cw.DeepIndRNN, 8, 8, 2).eval()
    assert_matches(cw.freeze(network)(X), network(X))


def test_a_model_with_nothing_to_freeze_says_so():
    with pytest.warns(UserWarning, match="Linear holds no recurrent layer"):
        cw.freeze(nn.Linear(3, 5))


@pytest.mark.parametrize("kind", ["stock", "ours", "cell"])
def test_a_replica_for_data_parallel_runs_its_own_weights(kind):
    make = (lambda: nn.GRUCell(8, 8)) if kind == "cell" else MAKERS[kind]
    frozen, other = copy.deepcopy(cw.freeze(seeded(make))), make()
    x = sequence(6, 3, 8)[0]
    before = frozen(x)
    replica = frozen._replicate_for_data_parallel()
    for name, weight in other.named_parameters():  # as `torch.nn.parallel.replicate` does between GPUs
        setattr(replica, name, weight.detach())
    assert_matches(replica(x), other(x))
    assert not replica(x)[0].requires_grad
    assert_matches(frozen(x), before, 0)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_frozen_stock_layer_keeps_its_dtypes_under_autocast(kind):
    layer = seeded(kind, 8, 8)
    frozen = cw.freeze(layer)
    with torch.autocast("cpu"), torch.no_grad():
        assert [each.dtype for each in leaves(frozen(X))] == [each.dtype for each in leaves(layer(X))]


@pytest.mark.parametrize("batch", [1, 3])
def test_a_frozen_cell_follows_a_tensor_that_is_set_for_each_request(batch):
    class Decoder(nn.GRUCell):
        def forward(self, x, h):
            return super().forward(x + self.context, h)

    decoder = Decoder(4, 4)
    frozen = cw.freeze(decoder)
    for _ in range(3):
        x, h, decoder.context = torch.randn(3, batch, 4)
        frozen.context = decoder.context
        torch.testing.assert_close(frozen(x, h), decoder(x, h).detach())
        torch.testing.assert_close(cw.scan(frozen, x[None], h)[1], decoder(x, h).detach())
