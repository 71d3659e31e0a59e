"""ATen operations in terms of the graph's primitives. Arguments have ATen's order and defaults."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from cellwright.compiler.graph import Node, Operand, apply, constant, where
from cellwright.compiler.tracing.labels import Line
from cellwright.compiler.tracing.untraceable import Untraceable

PRIMITIVES = "abs atan cos erf exp expm1 floor log log1p maximum minimum neg sigmoid sin sqrt tanh"
abs_, exp, expm1, log, log1p, sigmoid, sqrt, tanh = (
    functools.partial(apply, op) for op in ("abs", "exp", "expm1", "log", "log1p", "sigmoid", "sqrt", "tanh")
)


def _equal(a: Operand, b: Operand) -> Node:
    return apply("eq", a, b)


def _truth(x: Operand) -> Node:
    return 1 - _equal(x, 0)


def _clamp(x: Node, min: Operand | None = None, max: Operand | None = None) -> Node:
    x = x if min is None else where(x < min, min, x)
    return x if max is None else where(x > max, max, x)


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
    return apply("maximum", a, b) + log1p(exp(-abs_(where(_equal(a, b), 0, a - b))))


def _gelu(x: Node, approximate: str = "none") -> Node:
    if approximate == "tanh":
        return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + apply("erf", x * math.sqrt(0.5)))


def _power(x: Operand, exponent: Operand) -> Node:
    if isinstance(x, Node) and not isinstance(exponent, Node):
        if exponent in (1, 2, 3, 4):
            return functools.reduce(operator.mul, [x] * int(exponent))
        if exponent == 0.5:
            return sqrt(x)
        if exponent in (-0.5, -1, -2):
            return 1 / _power(x, -exponent)
    return apply("pow", x, exponent)


def _divide(a: Node, b: Operand, rounding_mode: str | None = None) -> Node:
    if rounding_mode:
        raise Untraceable("a rounded division is not supported")
    return apply("div", a, b)


def _round(x: Node, decimals: int = 0) -> Node:
    return apply("round", x * 10.0**decimals) / 10.0**decimals


def _nan_to_num(
    x: Node, nan: float | None = None, posinf: float | None = None, neginf: float | None = None
) -> Node:
    largest = 3.4028234663852886e38
    x = where(_equal(x, math.inf), largest if posinf is None else posinf, x)
    x = where(_equal(x, -math.inf), -largest if neginf is None else neginf, x)
    return where(_equal(x, x), x, nan or 0.0)


def _scaled(x: Operand, factor: float) -> Operand:
    return x * factor


ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{op: functools.partial(apply, op) for op in PRIMITIVES.split()},
    "add": lambda a, b, alpha=1: apply("add", a, _scaled(b, alpha)),
    "sub": lambda a, b, alpha=1: apply("sub", a, _scaled(b, alpha)),
    "rsub": lambda a, b, alpha=1: apply("sub", b, _scaled(a, alpha)),
    "mul": lambda a, b: apply("mul", a, b),
    "div": _divide,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / sqrt(x),
    "pow": _power,
    "addcmul": lambda x, a, b, value=1: x + a * b * value,
    "addcdiv": lambda x, a, b, value=1: x + a / b * value,
    "lerp": lambda a, b, weight: a + (b - a) * weight,
    "exp2": lambda x: exp(x * math.log(2)),
    "log2": lambda x: log(x) * (1 / math.log(2)),
    "log10": lambda x: log(x) * (1 / math.log(10)),
    "logaddexp": _logaddexp,
    "logit": lambda x, eps=None: (lambda p: log(p / (1 - p)))(x if eps is None else _clamp(x, eps, 1 - eps)),
    "tan": lambda x: apply("sin", x) / apply("cos", x),
    "sinh": lambda x: (expm1(x) - expm1(-x)) * 0.5,
    "cosh": lambda x: (exp(x) + exp(-x)) * 0.5,
    "atanh": lambda x: (log1p(x) - log1p(-x)) * 0.5,
    "ceil": lambda x: -apply("floor", -x),
    "round": _round,
    "sign": lambda x: (x > 0) - (x < 0),
    "sgn": lambda x: (x > 0) - (x < 0),
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "eq": _equal,
    "ne": lambda a, b: 1 - _equal(a, b),
    "isnan": lambda x: 1 - _equal(x, x),
    "isinf": lambda x: _equal(abs_(x), math.inf),
    "logical_not": lambda x: _equal(x, 0),
    "logical_and": lambda a, b: _truth(a) * _truth(b),
    "logical_or": lambda a, b: apply("maximum", _truth(a), _truth(b)),
    "logical_xor": lambda a, b: 1 - _equal(_truth(a), _truth(b)),
    "where": where,
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "nan_to_num": _nan_to_num,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, max: _clamp(x, None, max),
    "relu": lambda x: where(x <= 0, 0, x),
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
    "zero": lambda x: constant(0),
}
# Only booleans reach these: integer tensors are refused before any rule runs.
ELEMENTWISE |= {f"bitwise_{op}": ELEMENTWISE[f"logical_{op}"] for op in ("not", "and", "or", "xor")}


def to_boolean(x: Node) -> Node:
    return _truth(x)


def _largest(line: Line, x: Node) -> Node:
    return apply("detach", line.max(x))


def _softmax(line: Line, x: Node) -> Node:
    weights = exp(x - _largest(line, x))
    return weights * (1 / line.sum(weights))


def _log_softmax(line: Line, x: Node) -> Node:
    shifted = x - _largest(line, x)
    return shifted - log(line.sum(exp(shifted)))


def _logsumexp(line: Line, x: Node) -> Node:
    largest = _largest(line, x)
    shift = where(_equal(abs_(largest), math.inf), 0, largest)
    return log(line.sum(exp(x - shift))) + shift


def _variance(line: Line, x: Node, correction: float | None = None) -> Node:
    centred = x - line.mean(x)
    return line.sum(centred * centred) / max(line.size - (1 if correction is None else correction), 0)


def _root(square: Node, exponent: float = 0.5) -> Node:
    """PyTorch's norms and deviations have a zero gradient at zero."""
    return where(_equal(square, 0), 0, _power(where(_equal(square, 0), 1, square), exponent))


def _norm(line: Line, x: Node, ord: float = 2) -> Node:
    if ord == math.inf:
        return line.max(abs_(x))
    if ord < 1:
        raise Untraceable(f"a norm of order {ord} is not supported")
    return _root(line.sum(x * x if ord == 2 else _power(abs_(x), ord)), 1 / ord)


def normalise(line: Line, x: Node, eps: float, centre: bool) -> Node:
    """Layer norm when `centre`, else RMS norm, without gain or shift."""
    x = x - line.mean(x) if centre else x
    return x * (1 / sqrt(line.mean(x * x) + eps))


# (line, x, **options): the result has x's shape.
ALONG_UNITS: dict[str, Callable[..., Node]] = {
    "_softmax": _softmax,
    "_log_softmax": _log_softmax,
}

# (line, x, **options): the result loses the reduced axes.
OVER_UNITS: dict[str, Callable[..., Node]] = {
    "sum": Line.sum,
    "mean": Line.mean,
    "amax": Line.max,
    "amin": lambda line, x: -line.max(-x),
    "logsumexp": _logsumexp,
    "var": _variance,
    "std": lambda line, x, correction=None: _root(_variance(line, x, correction)),
    "linalg_vector_norm": _norm,
}

# Operations that only move elements about.
MOVES = frozenset(
    ["alias", "cat", "chunk", "clone", "expand", "flip", "narrow", "permute", "repeat", "roll", "select", "slice", "split", "split_with_sizes", "squeeze", "stack", "t", "transpose", "unbind", "unfold", "unsafe_split", "unsafe_split_with_sizes", "unsqueeze", "view", "_reshape_alias", "_unsafe_view"]
)

# The value that a new tensor is filled with; None where it is the `fill_value` argument.
FILLS: dict[str, float | None] = {
    form.format(name): value
    for name, value in {"zeros": 0.0, "ones": 1.0, "empty": math.nan, "full": None}.items()
    for form in ("{}", "new_{}", "{}_like")
}
