"""Whatever a trace bakes in, changing it changes the result."""

import collections
import contextvars
import dataclasses
import functools
import os
import sys
import types

import numpy as np
import pytest
import torch
from cell_checks import plain_loop
from torch import nn

import cellwright as cw

SCALE = 1.0
settings = types.ModuleType("settings")
settings.inner = types.ModuleType("settings.inner")
settings.scale = settings.inner.scale = 1.0


def assert_follows(cell, change):
    torch.manual_seed(0)
    x, h = torch.randn(3, 2, 4), torch.randn(2, 4)
    with cw.backend("cpu"):
        before = cw.scan(cell, x, h)[0]
        change()
        after = cw.scan(cell, x, h)[0]
    assert not torch.allclose(before, after)
    torch.testing.assert_close(after, plain_loop(cell, x, h)[0])


class Scaled(nn.Module):
    """Multiplies by `read(self)`."""

    factor = 1.0

    def __init__(self, read=lambda self: 1.0, held=None):
        super().__init__()
        torch.manual_seed(0)
        self.read, self.held = read, held
        self.linear, self.activation = nn.Linear(4, 4), nn.Tanh()

    def forward(self, x, h):
        return self.activation(x + self.linear(h)) * self.read(self)


@dataclasses.dataclass
class Config:
    scale: float = 1.0


class Slotted:
    __slots__ = ("scale",)

    def __init__(self):
        self.scale = 1.0


class SlottedChild(Slotted):
    __slots__ = ()


class Attributed(dict):
    scale = 1.0


def function():
    pass


function.scale = 1.0


@pytest.mark.parametrize(
    "make",
    [
        Config,
        SlottedChild,
        Attributed,
        lambda: types.SimpleNamespace(scale=1.0),
        lambda: type("Child", (type("Parent", (), {"scale": 1.0}),), {}),
        lambda: settings,
        lambda: function,
    ],
)
def test_attribute_of_a_held_object(make, monkeypatch):
    held = make()
    owner = held.__base__ if isinstance(held, type) else held
    cell = Scaled(lambda self: self.held["deep"][0].scale, {"deep": [held]})
    assert_follows(cell, lambda: monkeypatch.setattr(owner, "scale", 2.0))


@pytest.mark.parametrize(
    "held",
    [
        [1.0],
        {0: 1.0},
        collections.UserDict({0: 1.0}),
        collections.UserList([1.0]),
        collections.ChainMap({0: 1.0}),
        collections.deque([1.0]),
        bytearray([1]),
        np.ones(1),
        torch.ones(1),
    ],
    ids=lambda held: type(held).__name__,
)
def test_item_of_a_held_container(held):
    assert_follows(Scaled(lambda self: self.held[0] * 1.0, held), lambda: held.__setitem__(0, 2))


@pytest.mark.parametrize(
    ("read", "old", "new"),
    [
        (lambda self: self.held, 1.0, 1.0001),
        (lambda self: 2 if self.held is True else 1, 1, True),
        (lambda self: sum([1, 2, 3][self.held]), slice(1), slice(2)),
        (lambda self: self.held(), functools.partial(max, 1, 0), functools.partial(max, 2, 0)),
        (lambda self: self.held(0), {0: 1}.get, {0: 2}.get),
        (lambda self: self.held, torch.ones(1), torch.arange(4.0)),
    ],
)
def test_replaced_attribute(read, old, new):
    cell = Scaled(read, old)
    assert_follows(cell, lambda: setattr(cell, "held", new))


def imports_inside(self):
    from settings import scale

    return scale


@pytest.mark.parametrize(
    ("read", "owner", "name"),
    [
        (lambda self: self.factor, Scaled, "factor"),
        (lambda self: SCALE, sys.modules[__name__], "SCALE"),
        (lambda self: sum(SCALE for _ in range(2)), sys.modules[__name__], "SCALE"),
        (lambda self: settings.scale, settings, "scale"),
        (lambda self: settings.inner.scale, settings.inner, "scale"),
        (lambda self: sum(getattr(settings, "scale", 0) for _ in range(2)), settings, "scale"),
        (imports_inside, settings, "scale"),
    ],
)
def test_class_attribute_or_global(read, owner, name, monkeypatch):
    monkeypatch.setitem(sys.modules, "settings", settings)
    assert_follows(Scaled(read), lambda: monkeypatch.setattr(owner, name, 2.0))


def test_closure():
    scale = 1.0

    def change():
        nonlocal scale
        scale = 2.0

    assert_follows(Scaled(lambda self: scale), change)


def test_environment_variable(monkeypatch):
    cell = Scaled(lambda self: float(os.environ.get("TEST_CELL_SCALE", 1)))
    assert_follows(cell, lambda: monkeypatch.setenv("TEST_CELL_SCALE", "2"))


def test_context_variable():
    scale = contextvars.ContextVar("scale")
    assert_follows(Scaled(lambda self: scale.get(1.0)), lambda: scale.set(2.0))


def test_replaced_method(monkeypatch):
    assert_follows(Scaled(), lambda: monkeypatch.setattr(Scaled, "forward", lambda self, x, h: x - h))


@pytest.mark.parametrize(
    "change",
    [
        lambda cell: cell.eval(),
        lambda cell: setattr(cell, "activation", nn.Softsign()),
        lambda cell: setattr(cell, "linear", nn.Linear(4, 4)),
        lambda cell: setattr(cell.linear, "bias", None),
        lambda cell: setattr(cell.linear, "weight", nn.Parameter(torch.randn(4, 4))),
        lambda cell: setattr(cell.linear.weight, "data", torch.randn(4, 4).t()),
        lambda cell: setattr(cell, "forward", lambda x, h: x * h),
        lambda cell: cell.linear.weight.data.add_(1),
        lambda cell: nn.utils.parametrize.register_parametrization(cell.linear, "weight", nn.Softplus()),
    ],
)
def test_changed_module(change):
    cell = Scaled(lambda self: self.linear.weight.reshape(16)[:4] * (2 if self.training else 1))
    assert_follows(cell, lambda: change(cell))


def test_option_of_a_library_module():
    cell = Scaled()
    cell.activation = nn.LeakyReLU(0.1)
    assert_follows(cell, lambda: setattr(cell.activation, "negative_slope", 0.5))


def test_untied_weights():
    cell = Scaled(lambda self: self.held.weight[0], nn.Linear(4, 4))
    cell.held.weight = cell.linear.weight
    assert_follows(cell, lambda: setattr(cell.held, "weight", nn.Parameter(torch.randn(4, 4))))


def test_parameter_that_becomes_a_plain_tensor():
    cell = Scaled(
        lambda self: 2 if isinstance(self.held[0], nn.Parameter) else 1, [nn.Parameter(torch.ones(1))]
    )
    assert_follows(cell, lambda: cell.held.insert(0, cell.held.pop().data))


def test_attribute_of_a_tensor():
    cell = Scaled(lambda self: getattr(self.linear.weight, "scale", 1))
    assert_follows(cell, lambda: setattr(cell.linear.weight, "scale", 2))


def test_identity_of_a_held_object():
    special = Config()
    cell = Scaled(lambda self: 2 if self.held is special else 1, Config())
    assert_follows(cell, lambda: setattr(cell, "held", special))


def test_attribute_that_pickling_drops():
    class Forgetful(Scaled):
        def __getstate__(self):
            return vars(self) | {"held": 1.0}

    cell = Forgetful(lambda self: self.held, 1.0)
    assert_follows(cell, lambda: setattr(cell, "held", 2.0))


def test_strides_of_a_weight():
    cell = Scaled(lambda self: self.held.clone().fill_diagonal_(0).sum(), torch.arange(8.0).view(2, 4))
    assert_follows(cell, lambda: setattr(cell, "held", torch.arange(8.0).view(4, 2).t()))


def test_module_in_a_closure():
    linear = nn.Linear(4, 4)
    assert_follows(lambda x, h: linear(h).tanh() * x, lambda: linear.weight.data.mul_(2))
