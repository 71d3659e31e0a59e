"""Each operation of the cell language against PyTorch's, in value and gradient."""

import math
import re

import pytest
import torch
from cell_checks import COMPILED, DEVICES, assert_close, is_interpreted, problem
from torch import nn
from torch.nn import functional as F

import cellwright as cw
from cellwright.compiler.tracing import reductions, rules
from cellwright.compiler.tracing.calls import Call

pytestmark = pytest.mark.parametrize("backend", COMPILED)

NAN, INF = math.nan, math.inf
KINKS = [0.0, -0.0, 0.5, -0.5, 1.0, -1.0, 1.5, 2.0, 2.5, -2.5, 3.0, -3.0, 6.0, 20.0]
ORDINARY = [1e-6, -1e-3, 0.13, -0.37, 0.81, -1.7, 2.2, 4.9, -5.3, 11.0, -17.0, 30.0, -60.0, 100.0, -100.0]
POINTS = torch.tensor([*KINKS, *ORDINARY, INF, -INF, NAN])

# Expressions in x, or in x and y, that act on each unit alone.
ELEMENTWISE = """
    x.abs(); x.atan(); x.cos(); x.sin(); x.tan(); x.erf(); x.exp(); x.expm1(); x.exp2(); x.log(); x.log1p();
    x.log2(); x.log10(); x.sqrt(); x.rsqrt(); x.reciprocal(); x.square(); -x; x.sinh(); x.cosh(); x.atanh();
    x.floor(); x.ceil(); x.round(); x.round(decimals=1); x.trunc(); x.frac(); x.sign(); x.sgn();
    x.asinh(); x.acosh(); x.asin(); x.acos(); x.nan_to_num(1, 2, 3).atan2(y.nan_to_num(1, 2, 3).sin() + 0.1);
    x % y; x.data // y.data; x.nan_to_num(0, 0, 0).long() * 3 // 2 % 5;
    x.logit(); x.logit(0.01); x.nan_to_num(); x.nan_to_num(1, 2, 3); x.isnan(); x.isinf(); x.isfinite();
    x ** 1.5; x ** -0.25; x ** 2.75; x ** -3;
    x ** 0; x ** 3; x ** 5; x ** 0.5; x ** -1; x ** -2; x ** -0.5; x ** 1.7; 2 ** x; 3 - x; 3 / x; x % 2;
    x.fmod(-2); x.data // 2; x.div(2, rounding_mode="trunc"); x.bool(); x.detach() * x; x.data * x;
    x.clamp(-1, 2); x.clamp(min=0); x.clamp_min(0); x.clamp_max(1); x.clamp(2, 1); x.clone().zero_() + x;
    x.tanh(); x.sigmoid(); x.relu(); F.relu6(x); F.leaky_relu(x, 0.2); F.rrelu(x); F.elu(x, 0.7); F.selu(x);
    F.celu(x, 0.7); F.gelu(x); F.gelu(x, approximate="tanh"); F.silu(x); F.mish(x); F.softplus(x);
    F.softplus(x, 2, 6); F.softsign(x); F.logsigmoid(x); F.tanhshrink(x); F.hardtanh(x); F.hardsigmoid(x);
    F.hardswish(x); F.hardshrink(x); F.softshrink(x); F.threshold(x, 0.5, -2);
    F.prelu(x, x.new_full([1], 0.25)); F.silu(x * 1, inplace=True); F.rrelu(x * 1, inplace=True);
    x + y; x.add(y, alpha=2); x.sub(y, alpha=2); x * y; x / y; x ** y; x.addcmul(x, y, value=2);
    x.addcdiv(x, y, value=2); x.lerp(y, 0.3); x.lerp(y, 0.8);
    x.lerp(y.sin(), y.sigmoid()); x.maximum(y); x.minimum(y); x.logaddexp(y);
    x.clamp(min=y); x.clamp(max=y); torch.where(x > 1, x, y); torch.where(x > y, 1.0, x);
    x.masked_fill(y > 0, 2); x.clone().index_put_((y > 0,), x.new_ones(())); x.clone().copy_(y);
    x.clone().fill_(3) * y; x < y; x <= y; x > y; x >= y; x == y; x != y; ~(x > y); (x > 0) & (y > 0);
    (x > 0) | (y > 0); (x > 0) ^ (y > 0); (x > 0) + (y > 0); x.logical_and(y); x.logical_or(y);
    x.logical_xor(y); x.logical_not(); (x > 0).masked_fill(y > 0, 5)
"""
# Expressions in rows x and y of 12 units, with w of (12, 12) and v of (12,).
ACROSS_UNITS = """
    x.softmax(1); F.softmin(x, 1); x.log_softmax(1); x.sum(1); x.mean(-1); x.amax(1); x.amin(1);
    x.max(1).values; x.min(1)[0]; x.logsumexp(1); x.var(1); x.std(1, unbiased=False); x.norm(dim=1);
    x.norm(1, dim=1); x.norm(3, dim=1); x.norm(math.inf, dim=1); torch.stack(torch.var_mean(x.tanh(), 1), 1);
    torch.stack(torch.std_mean(x.tanh(), 1), 1); (x > 1).any(1); (x > -1).all(1);
    F.normalize(x); F.glu(x);
    F.cosine_similarity(x, y); F.layer_norm(x, [12], v, w[0]); F.rms_norm(x, [12], v, 1e-5);
    F.group_norm(x, 3, v, w[0]); F.batch_norm(x, v.detach(), v.detach().exp(), v, w[0]); x.cumsum(1);
    x.view(-1, 3, 4).softmax(1); x.view(-1, 3, 4).softmax(2); x.view(-1, 3, 4).amax(1);
    x.view(-1, 3, 4).max(1).values; x.view(-1, 3, 4).max(2).values; x.view(-1, 2, 3, 2).mean((1, 3));
    x.view(-1, 3, 4).cumsum(1); torch.cat([x, y], 1).amax(1); x.t().max(0).values; x.flip(1); x.roll(5, 1);
    x.repeat(1, 2); x.repeat_interleave(2, 1); x.view(-1, 3, 4).transpose(1, 2); x.unfold(1, 4, 2);
    x.narrow(1, 2, 5); x[:, ::2]; x[:, 3]; x.view(-1, 3, 4).diagonal(0, 1, 2); F.pad(x, (2, -1), value=3.0);
    torch.stack([x, y], 2); torch.stack([x, y]).sum(0); x.tensor_split([2, 7], 1)[1];
    torch.cat([x, y]).tanh().chunk(2)[1]; x @ w; w.mm(x.T).T; x @ v; torch.addmv(y[:, 0], x, v);
    torch.addmm(y, x, w, beta=0.5, alpha=2); torch.addmm(y, x, w, beta=0); x.view(-1, 3, 4) @ w[:4, :5];
    torch.einsum("bi,ji->bj", x, w); torch.einsum("bi,bi->b", x, y); x.view(-1, 3, 4) @ y.view(-1, 4, 3);
    torch.baddbmm(v[:2], x.view(-1, 3, 4).transpose(0, 1), w[:2].view(3, 4, 2)).transpose(0, 1);
    x @ w.detach() + x @ w; x @ torch.linalg.matrix_exp(w); x * v[torch.arange(12).flip(0)];
    x * (v > 0).expand_as(x); x + v.repeat(x.shape[0], 1); x * torch.tensor([2.0] * 12); x * x.new_ones(12);
    x.argmax(1); x.argmin(1); x.max(1).indices; x.view(-1, 3, 4).min(1).indices;
    torch.ops.aten._safe_softmax(x, 1);
    torch.cat([x, x.new_ones(x.shape[0], 1)], 1); torch.cat([x, y], 1)[:, :17] * torch.ones(17)
"""
# Expressions in finite rows x and y of 12 units, with i: three integers from 0 to 3 for each row.
WITH_AXES = """
    x.prod(1); x.view(-1, 3, 4).prod(2); x.cumprod(1); x.logcumsumexp(1);
    x.repeat(1, 7).cumsum(1); (1 + x / 9).repeat(1, 6).cumprod(1); x.repeat(1, 90).logcumsumexp(1);
    x.clone().index_add_(1, torch.tensor([5, 1, 5]), y[:, :3]); x.topk(3).values;
    x.topk(2, largest=False)[1];
    x.view(-1, 3, 4).tril(); x.view(-1, 3, 4).triu(1); x.diag_embed(); x.view(-1, 3, 4).flip(1, 2);
    F.embedding(i, w); F.embedding(i, w, 2); w[i]; w[i, i.flip(1)]; w[:, i].transpose(0, 1); v[i - 4];
    x.gather(1, i);
    x.view(-1, 4, 3).gather(1, i[..., None].expand(-1, -1, 3)); x.view(-1, 3, 4).gather(2, i[..., None]);
    x[torch.arange(len(x)), i[:, 0]]; x.view(-1, 4, 3)[torch.arange(len(x))[:, None], i]; x[:, [3, 0, 3]];
    x.index_select(1, torch.tensor([5, 1])); w.index_select(0, i[:, 0]); x[:, torch.arange(12) % 3 == 0];
    F.one_hot(i, 4); x.scatter(1, i, 2.0); x.scatter(1, i[:, :1], y[:, :1]); x.scatter_add(1, i, y[:, :3]);
    x.take_along_dim(i, 1);
    x.index_put((torch.arange(len(x)), i[:, 0]), y[:, 0]); torch.zeros_like(x).scatter_(1, i, 1.0) * y;
    F.conv1d(x.view(-1, 2, 6), w[:3, :6].view(3, 2, 3), v[:3], padding="same", dilation=2);
    F.conv1d(x.view(-1, 4, 3), w[:4, :2].view(4, 1, 2), groups=4);
    F.conv1d(x[:, None], w[:2, None, :3], stride=2);
    F.conv2d(x.view(-1, 1, 3, 4), w[:2, :6].view(2, 1, 3, 2), padding=(1, 0), stride=(2, 1));
    F.conv2d(x.view(-1, 2, 3, 2), w[:4, :4].view(4, 1, 2, 2), v[:4], groups=2);
    F.conv_transpose2d(x.view(-1, 2, 3, 2), w[:2].view(2, 2, 3, 2), v[:2], 2, (1, 0), 1);
    F.avg_pool2d(x.view(-1, 1, 3, 4), 2, 1, 1);
    F.avg_pool2d(x.view(-1, 1, 3, 4), 2, 1, 1, count_include_pad=False);
    F.max_pool2d(x.view(-1, 1, 3, 4), 2, 1, 1); F.max_pool1d(x[:, None], 3);
    F.pad(x[:, None], (2, 1), "reflect");
    F.pad(x[:, None], (2, 1), "circular"); F.pad(x[:, None], (2, 1), "replicate");
    F.interpolate(x.view(-1, 1, 3, 4), scale_factor=2); F.instance_norm(x.view(-1, 2, 6));
    F.scaled_dot_product_attention(x.view(-1, 2, 2, 3), *[y.view(-1, 2, 2, 3)] * 2, is_causal=True);
    F.mse_loss(x, y, reduction="none"); F.cross_entropy(x, i[:, 0], reduction="none");
    F.bilinear(x, y, w[None]);
    torch.xlogy(x, y.abs()); x.hypot(y); x.view(-1, 4, 3).cross(y.view(-1, 4, 3), dim=2); x.diff();
    square(x).inverse(); torch.linalg.solve(square(x), y[:, :3]);
    torch.linalg.solve(square(x), y.view(-1, 3, 4));
    torch.linalg.solve(w[:3, :3], y.view(-1, 4, 3), left=False); square(x).det(); square(x).slogdet()[1];
    x[:, :9].view(-1, 3, 3).det(); torch.linalg.cholesky(square(x));
    torch.linalg.cholesky(square(x), upper=True);
    torch.cholesky_solve(y.view(-1, 3, 4), torch.linalg.cholesky(square(x))); square(x).logdet();
    torch.linalg.solve_triangular(square(x), y.view(-1, 3, 4), upper=True); square(x).matrix_power(3);
    torch.distributions.Normal(x, y.exp()).log_prob(y); torch.distributions.Categorical(logits=x).entropy();
    torch.distributions.MultivariateNormal(x[:, :3], square(y)).log_prob(y[:, :3]);
    torch.distributions.Bernoulli(logits=x).log_prob((y > 0).to(x.dtype))
"""


def listed(text):
    return [expression.strip() for expression in text.split(";")]


def evaluate(expression, **tensors):
    return eval(expression, {"torch": torch, "F": F, "math": math, **tensors})


def positive_definite(x):
    factor = x.view(-1, 3, 4)
    return factor @ factor.mT + torch.eye(3, dtype=x.dtype, device=x.device)


class Expression(nn.Module):
    def __init__(self, expression):
        super().__init__()
        self.expression = expression
        self.w, self.v = nn.Parameter(torch.randn(12, 12) / 3), nn.Parameter(torch.randn(12))

    def forward(self, inputs, state):
        x, y = inputs
        i = (
            (y[:, :3].detach().sin().nan_to_num() * 2 + 2).clamp(max=3).long()
            if re.search(r"\bi\b", self.expression)
            else None
        )
        result = evaluate(self.expression, x=x, y=y, w=self.w, v=self.v, i=i, square=positive_definite)
        return result.to(x.dtype).reshape(x.shape[0], -1)


def one_step(cell, x, y, backend):
    """The cell's result and the gradients of x and y, from a back end or, with None, from PyTorch."""
    device = DEVICES.get(backend, "cpu")
    x, y = (tensor.detach().to(device).requires_grad_() for tensor in (x, y))
    result = cell.to(device)((x, y), None)
    if backend:
        with cw.backend(backend):
            result = cw.scan(cell, (x[None], y[None]), torch.zeros_like(result))[1]
    gradients = [torch.zeros_like(x)] * 2
    if result.requires_grad:
        weights = torch.linspace(1, 2, result.shape[1], device=device).expand_as(result)
        gradients = torch.autograd.grad(result, (x, y), weights, allow_unused=True, materialize_grads=True)
    return [tensor.detach().cpu() for tensor in (result, *gradients)]


def mismatches(actual, expected, *arguments):
    wrong = ~torch.isclose(actual, expected, rtol=1e-4, atol=1e-6, equal_nan=True)
    return torch.stack([*arguments, actual, expected], -1)[wrong].tolist()


@pytest.mark.parametrize("expression", listed(ELEMENTWISE))
def test_elementwise_at_kinks_and_infinities(expression, backend):
    x, y = torch.meshgrid(POINTS, POINTS, indexing="xy")
    if "y" not in expression:
        x, y = x[:1], y[:1]
    cell = Expression(expression)
    actual, expected = one_step(cell, x, y, backend), one_step(cell, x, y, None)
    assert not mismatches(actual[0], expected[0], x, y)
    # Where PyTorch's own gradient overflows or is NaN, it is an accident of the formula that it uses.
    for ours, theirs in zip(actual[1:], expected[1:], strict=True):
        defined = x.isfinite() & y.isfinite() & theirs.isfinite() & expected[0].isfinite()
        assert not mismatches(ours[defined], theirs[defined], x[defined], y[defined])


@pytest.mark.parametrize(
    "expression",
    listed("x.tanh(); x.sigmoid(); x.relu(); x.exp(); x.log(); x.sqrt(); x.abs(); x * y; x.maximum(y)"),
)
def test_gradients_carry_nan_and_infinity_as_in_pytorch(expression, backend):
    x, y = torch.meshgrid(*[torch.tensor([NAN, INF, -INF, 0.0, 1.0, -1.0])] * 2, indexing="xy")
    cell = Expression(expression)
    for ours, theirs in zip(one_step(cell, x, y, backend), one_step(cell, x, y, None), strict=True):
        assert not mismatches(ours, theirs, x, y)


@pytest.mark.parametrize("expression", listed(ACROSS_UNITS))
def test_across_units(expression, backend):
    torch.manual_seed(0)
    cell = Expression(expression)
    x, y = torch.randn(2, 7, 12)
    made = problem(cell, (12, 12), cell((x, y), None).shape[1], steps=2)
    assert_close(made.on(backend), made.expected())

    # Ties share a gradient as in PyTorch, and a row with NaN or infinity spoils no other.
    x[0], x[1], y[1] = 0, x[1].round(), y[1].round()
    x[2, 0], x[3, 5], x[4, 5] = NAN, INF, -INF
    actual, expected = one_step(cell, x, y, backend), one_step(cell, x, y, None)
    finite = [0, 1, 5, 6]
    for ours, theirs in zip(actual, expected, strict=True):
        torch.testing.assert_close(ours[finite], theirs[finite], rtol=1e-4, atol=1e-5)
    assert not mismatches(actual[0], expected[0])


@pytest.mark.parametrize("expression", listed(WITH_AXES))
def test_operations_with_axes(expression, backend):
    torch.manual_seed(0)
    cell = Expression(expression)
    width = cell(torch.randn(2, 7, 12), None).shape[1]
    for batch in (5,) if is_interpreted(backend) else (5, 1, 3):
        made = problem(cell, (12, 12), width, steps=2, batch=batch)
        assert_close(made.on(backend), made.expected())


def test_every_rule_has_an_expression(backend):
    seen = set()

    class Spy(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.add(Call(func, args, {}).name)
            return func(*args, **(kwargs or {}))

    with Spy():
        for expression in listed(ELEMENTWISE) + listed(ACROSS_UNITS):
            Expression(expression)(torch.rand(2, 3, 12), None)
    assert {*rules.ELEMENTWISE, *reductions.ALONG_AXES, *reductions.OVER_AXES} - seen == set()


@pytest.mark.parametrize(
    ("function", "low", "high"),
    [
        ("exp", -87, 88),
        ("expm1", -20, 88),
        ("tanh", -12, 12),
        ("sigmoid", -87, 20),
        ("log", 1e-37, 1e38),
        ("log1p", -0.999, 1e38),
        ("sqrt", 1e-37, 1e38),
        ("erf", -5, 5),
        ("atan", -1e6, 1e6),
        ("sin", -1e4, 1e4),
        ("cos", -1e4, 1e4),
    ],
)
def test_functions_are_within_four_float32_units(function, low, high, backend):
    sizes = torch.logspace(-30, 38, 20_000)
    x = torch.cat([torch.linspace(low, high, 40_000), torch.linspace(-3, 3, 20_000), sizes, -sizes])
    x = x.clamp(low, high).view(5, -1)[:, :: 10 if is_interpreted(backend) else 1]  # for its pace
    actual = one_step(Expression(f"x.{function}()"), x, x, backend)[0]
    exact = getattr(x.double(), function)()
    size = exact.abs().float()
    units = (actual - exact).abs() / (size.nextafter(torch.tensor(INF)) - size)
    assert units.max() <= 4, f"at {x.flatten()[units.argmax()]}"
