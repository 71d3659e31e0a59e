"""Element-wise ATen operations in terms of the graph's primitives.

Arguments have ATen's order and defaults. At kinks the gradients are PyTorch's.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from cellwright.compiler.graph import Node, Operand, apply, constant, where
from cellwright.compiler.primitives import equal

PRIMITIVES = "abs atan cos erf exp expm1 floor fmod log log1p maximum minimum neg relu sigmoid sin sqrt tanh"
abs_, exp, expm1, log, log1p, sigmoid, sqrt, tanh = (
    functools.partial(apply, op) for op in ("abs", "exp", "expm1", "log", "log1p", "sigmoid", "sqrt", "tanh")
)


def truth(x: Operand) -> Node:
    return 1 - equal(x, 0)


def is_infinite(x: Node) -> Node:
    return equal(abs_(x), math.inf)


def _clamp(x: Node, min: Operand | None = None, max: Operand | None = None) -> Node:
    """From PyTorch 2.14 on, an x that equals a number gets no gradient, and shares it with a tensor."""
    if torch.__version__ < "2.14":
        return _clamp_beyond(x, min, max)
    for bound, reaches, extreme in (min, operator.le, "maximum"), (max, operator.ge, "minimum"):
        if bound is not None:
            x = apply(extreme, x, bound) if isinstance(bound, Node) else where(reaches(x, bound), bound, x)
    return x


def _clamp_beyond(x: Node, min: Operand | None, max: Operand | None) -> Node:
    """An x that equals its bound keeps the whole gradient."""
    for bound, is_beyond in (min, operator.lt), (max, operator.gt):
        if bound is not None:
            x = where(is_beyond(x, bound), bound, x)
        if isinstance(bound, Node):
            x = where(equal(bound, bound), x, bound)  # a NaN bound
    return x


def _logit(x: Node, eps: float | None = None) -> Node:
    p = x if eps is None else _clamp_beyond(x, eps, 1 - eps)
    return log(p / (1 - p))


def _lerp(a: Node, b: Node, weight: Operand) -> Node:
    """From the nearer end, so that weights of 0 and 1 are exact."""
    from_a, from_b = a + (b - a) * weight, b - (b - a) * (1 - weight)
    if isinstance(weight, Node):
        return where(abs_(weight) < 0.5, from_a, from_b)
    return from_a if abs(weight) < 0.5 else from_b


def unrecorded_write(old: Node, new: Node) -> Node:
    """Under no_grad, a write changes the value and leaves the gradient's path as it was."""
    return apply("detach", new) + where(abs_(old) < math.inf, old - apply("detach", old), 0)


def _hardtanh(x: Node, min_val: float = -1, max_val: float = 1) -> Node:
    return where(x <= min_val, min_val, where(x >= max_val, max_val, x))


def _hardsigmoid(x: Node) -> Node:
    return _hardtanh(x + 3, 0, 6) * (1 / 6)


def _elu(x: Node, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Node:
    # The inner selection keeps an overflow in the unused branch out of the gradient.
    return where(x > 0, x * scale, expm1(where(x > 0, 0, x) * input_scale) * (alpha * scale))


def _softplus(x: Node, beta: float = 1, threshold: float = 20) -> Node:
    linear = x * beta > threshold
    return where(linear, x, log1p(exp(where(linear, 0, x * beta))) / beta)


def _log_sigmoid(x: Node) -> Node:
    return apply("minimum", x, 0) - log1p(exp(-abs_(x)))


def _logaddexp(a: Node, b: Node) -> Node:
    return apply("maximum", a, b) + log1p(exp(-abs_(where(equal(a, b), 0, a - b))))


def _gelu(x: Node, approximate: str = "none") -> Node:
    if approximate == "tanh":
        return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + apply("erf", x * math.sqrt(0.5)))


def power(x: Operand, exponent: Operand) -> Node:
    if isinstance(x, Node) and not isinstance(exponent, Node):
        if exponent in (1, 2, 3, 4):
            return functools.reduce(operator.mul, [x] * int(exponent))
        if exponent == 0.5:
            return sqrt(x)
        if exponent in (-0.5, -1, -2):
            return (1 / sqrt(x)) if exponent == -0.5 else power(1 / x, -exponent)
    return apply("pow", x, exponent)


def _divide(a: Operand, b: Operand, rounding_mode: str | None = None) -> Node:
    if rounding_mode != "floor":
        return truncate(apply("div", a, b)) if rounding_mode else apply("div", a, b)
    rest = apply("fmod", a, b)
    whole = apply("round", apply("sub", a, rest) / b) - _signs_differ(rest, b)
    return where(equal(b, 0), apply("detach", apply("div", a, b)), whole)


def _signs_differ(rest: Node, divisor: Operand) -> Node:
    return truth(rest) * (1 - equal(rest < 0, apply("lt", divisor, 0)))


def _remainder(a: Operand, b: Operand) -> Node:
    rest = apply("fmod", a, b)
    return where(_signs_differ(rest, b), rest + b, rest)


def _arctangent(y: Node, x: Node) -> Node:
    """From the smaller quotient, so that the gradient is finite on the axes."""
    steep, half_turn = abs_(y) > abs_(x), where((y < 0) + (1 / apply("detach", y) < 0), -math.pi, math.pi)
    larger = where(steep, y, x)
    angle = apply("atan", where(steep, x, y) / where(equal(larger, 0), 1, larger))
    return where(steep, half_turn * 0.5 - angle, where(x < 0, angle + half_turn, angle))


def _asinh(x: Node) -> Node:
    size = where(x < 0, -x, x)
    result = where(size > 1e9, log(_clamp_beyond(size, 1, None)) + math.log(2), _small_asinh(size))
    return where(x < 0, -result, result)


def _small_asinh(x: Node) -> Node:
    x = _clamp_beyond(x, None, 1e9)
    return log1p(x + x * x / (1 + sqrt(1 + x * x)))


def truncate(x: Node) -> Node:
    return where(x < 0, -apply("floor", -x), apply("floor", x))


def _round(x: Node, decimals: int = 0) -> Node:
    return apply("round", x * 10.0**decimals) / 10.0**decimals


def _nan_to_num(
    x: Node, nan: float | None = None, posinf: float | None = None, neginf: float | None = None
) -> Node:
    largest = 3.4028234663852886e38
    x = where(equal(x, math.inf), largest if posinf is None else posinf, x)
    x = where(equal(x, -math.inf), -largest if neginf is None else neginf, x)
    return where(equal(x, x), x, nan or 0.0)


def _scaled(x: Operand, factor: float) -> Operand:
    return x * factor


ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{op: functools.partial(apply, op) for op in PRIMITIVES.split()},
    "add": lambda a, b, alpha=1: apply("add", a, _scaled(b, alpha)),
    "sub": lambda a, b, alpha=1: apply("sub", a, _scaled(b, alpha)),
    "rsub": lambda a, b, alpha=1: apply("sub", b, _scaled(a, alpha)),
    "mul": lambda a, b: apply("mul", a, b),
    "div": _divide,
    "floor_divide": lambda a, b: _divide(a, b, "floor"),
    "remainder": _remainder,
    "trunc": truncate,
    "frac": lambda x: x - truncate(x),
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / sqrt(x),
    "pow": power,
    "addcmul": lambda x, a, b, value=1: x + a * b * value,
    "addcdiv": lambda x, a, b, value=1: x + a / b * value,
    "lerp": _lerp,
    "exp2": lambda x: exp(x * math.log(2)),
    "log2": lambda x: log(x) * (1 / math.log(2)),
    "log10": lambda x: log(x) * (1 / math.log(10)),
    "logaddexp": _logaddexp,
    "logit": _logit,
    "tan": lambda x: apply("sin", x) / apply("cos", x),
    "sinh": lambda x: (expm1(x) - expm1(-x)) * 0.5,
    "cosh": lambda x: (exp(x) + exp(-x)) * 0.5,
    "atanh": lambda x: (log1p(x) - log1p(-x)) * 0.5,
    "asinh": _asinh,
    "acosh": lambda x: log(x + sqrt(x - 1) * sqrt(x + 1)),
    "asin": lambda x: _arctangent(x, sqrt((1 - x) * (1 + x))),
    "acos": lambda x: _arctangent(sqrt((1 - x) * (1 + x)), x),
    "atan2": _arctangent,
    "ceil": lambda x: -apply("floor", -x),
    "round": _round,
    "sign": lambda x: (x > 0) - (x < 0),
    "sgn": lambda x: (x > 0) - (x < 0),
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "eq": equal,
    "ne": lambda a, b: 1 - equal(a, b),
    "isnan": lambda x: 1 - equal(x, x),
    "isinf": is_infinite,
    "logical_not": lambda x: equal(x, 0),
    "logical_and": lambda a, b: truth(a) * truth(b),
    "logical_or": lambda a, b: apply("maximum", truth(a), truth(b)),
    "logical_xor": lambda a, b: 1 - equal(truth(a), truth(b)),
    "where": where,
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "nan_to_num": _nan_to_num,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, max: _clamp(x, None, max),
    "leaky_relu": lambda x, negative_slope=0.01: where(x > 0, x, x * negative_slope),
    "_prelu_kernel": lambda x, weight: where(x > 0, x, x * weight),
    "threshold": lambda x, threshold, value: where(x <= threshold, value, x),
    "hardtanh": _hardtanh,
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda x: x * _hardsigmoid(x),
    "hardshrink": lambda x, lambd=0.5: where(abs_(x) <= lambd, 0, x),
    "softshrink": lambda x, lambd=0.5: where(abs_(x) <= lambd, 0, where(x > 0, x - lambd, x + lambd)),
    "elu": _elu,
    "celu": lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha),
    "gelu": _gelu,
    "silu": lambda x: x * sigmoid(x),
    "mish": lambda x: x * tanh(_softplus(x)),
    "softplus": _softplus,
    "log_sigmoid_forward": _log_sigmoid,
    "fill": lambda x, value: value if isinstance(value, Node) else constant(value),
    "copy": lambda x, source, non_blocking=False: source,
    "_to_copy": lambda x, **options: x,
    "clone": lambda x, memory_format=None: x,
    "zero": lambda x: constant(0),
}
# For booleans only.
ELEMENTWISE |= {f"bitwise_{op}": ELEMENTWISE[f"logical_{op}"] for op in ("not", "and", "or", "xor")}

# These may give what their result's dtype cannot hold: a boolean other than 0 and 1, or too large an integer.
MAY_LEAVE_THEIR_RANGE = frozenset(
    {"add", "sub", "rsub", "mul", "neg", "abs", "pow", "addcmul", "copy", "_to_copy", "fill", "masked_fill"}
)

# The value that a new tensor is filled with; None where it is the `fill_value` argument.
FILLS: dict[str, float | None] = {
    form.format(name): value
    for name, value in {"zeros": 0.0, "ones": 1.0, "empty": 0.0, "full": None}.items()
    for form in ("{}", "new_{}", "{}_like")
} | {"empty_strided": 0.0, "new_empty_strided": 0.0, "scalar_tensor": None}
