"""A custom autograd function keeps its backward pass, however it is written and called."""

import functools

import pytest
import torch
from cell_checks import Reversed
from torch import nn

import cellwright as cw

pytestmark = pytest.mark.newest  # releases of PyTorch differ in what a trace can see of `apply`


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, slope=2.0):
        ctx.save_for_backward(x)
        ctx.slope = slope
        return (x > 0).to(x.dtype)

    @staticmethod
    def backward(ctx, gradient):
        return gradient / (1 + ctx.slope * ctx.saved_tensors[0].abs()) ** 2


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(x, gain):
        return x * gain

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs, output)

    @staticmethod
    def backward(ctx, gradient):
        x, gain, output = ctx.saved_tensors
        return gradient * gain.cos(), gradient * (x + output)


class Decorated(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx, *both):
        return Reversed.apply(both[0]).sin(), both[1]

    @staticmethod
    def backward(ctx, first, second):
        return second * 2, first * 3


bound, partial = Spike.apply, functools.partial(Spike.apply)
CHANGES = {
    "plain": lambda y, gain: Spike.apply(y) * gain,
    "bound": lambda y, gain: bound(y) * gain,
    "partial": lambda y, gain: partial(y) * gain,
    "partial at the end": lambda y, gain: partial(y * gain),
    "mapped": lambda y, gain: torch.cat([*map(bound, y.chunk(2, -1))], -1) * gain,
    "setup_context": lambda y, gain: Scaled.apply(y, gain),
    "returns its argument": lambda y, gain: Reversed.apply(y) * gain + y * y,
    "of a weight": lambda y, gain: y * Spike.apply(gain) + Reversed.apply(gain),
    "decorated and nested": lambda y, gain: torch.mul(*Decorated.apply(y, y * gain)),
}


class Model(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.change, self.gain = change, nn.Parameter(torch.randn(4))

    def step(self, x, h):
        return self.change(x + h / 2, self.gain)

    def forward(self, x):
        return cw.scan(self.step, x, torch.zeros_like(x[0]))[0]


def assert_equals_the_loop(name, transform):
    torch.manual_seed(0)
    model, x = Model(CHANGES[name]), torch.randn(3, 2, 4, requires_grad=True)
    with cw.backend("cpu"):
        ours = transform(model, x)(x)
    h = torch.zeros(2, 4)
    theirs = torch.stack([h := model.step(each, h) for each in x])
    results = [(y, torch.autograd.grad(y.sin().sum(), [x, model.gain])) for y in (ours, theirs)]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("name", CHANGES)
def test_gradients_are_the_loops(name):
    assert_equals_the_loop(name, lambda model, x: model)


@pytest.mark.parametrize("name", ["plain", "setup_context"])
def test_gradients_are_the_loops_in_an_exported_program(name):
    assert_equals_the_loop(name, lambda model, x: torch.export.export(model, (x,)).module())


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sign()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-3, 3)


def rounded_in_place(y):
    gate = y.sigmoid()
    gate.data.round_()
    return gate


def gradients_both_ways(model, x):
    h = torch.zeros_like(x[0])
    both = model(x), torch.stack([h := model.step(each, h) for each in x])
    return [torch.autograd.grad(y.sum(), model.gain) for y in both]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda y, gain: y + Clipped.apply(gain), "not linear"),
        (lambda y, gain: rounded_in_place(y * gain), "backward pass needs"),
    ],
)
def test_gradients_that_a_kernel_would_get_wrong_are_left_to_the_loop(change, reason):
    with pytest.warns(cw.SlowCellWarning, match=reason):
        torch.testing.assert_close(*gradients_both_ways(Model(change), torch.randn(30, 2, 4)))


def force(y, gain):
    return (y * gain).sin() * y.tanh() + gain


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_that_has_already_run_keeps_its_gradient():
    scripted, x = torch.jit.script(force), torch.randn(30, 2, 4)
    model = Model(lambda y, gain: y + gain + 0.005 * scripted(y, gain))
    for _ in range(3):
        scripted(x[0].clone().requires_grad_(), model.gain).sum().backward()
    with cw.backend("cpu"):
        torch.testing.assert_close(*gradients_both_ways(model, x))
