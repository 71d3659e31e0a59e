"""ATen operations that combine units, in terms of the graph's primitives."""

from __future__ import annotations

import math
from collections.abc import Callable

from cellwright.compiler.graph import Node, apply, where
from cellwright.compiler.tracing.labels import Line
from cellwright.compiler.tracing.rules import abs_, equal, exp, is_infinite, log, power, sqrt, truth
from cellwright.compiler.tracing.untraceable import Untraceable


def _amax(line: Line, x: Node) -> Node:
    """Equal maxima share the gradient."""
    largest = line.max(x)
    winners = equal(x, largest)
    mean = line.sum(where(winners, x, 0) / line.sum(winners))
    # The mean carries the gradient, but may be rounded.
    return where(is_infinite(largest), mean, largest + (mean - apply("detach", mean)))


def _first_max(line: Line, x: Node, position: Node) -> Node:
    """The first of equal maxima gets the whole gradient, and NaN beats every number."""
    losers = equal(x, x) - equal(x, line.max(x))
    first = -line.max(where(losers, -math.inf, -position))
    return line.sum(where(equal(position, first), x, 0))


def _softmax(line: Line, x: Node) -> Node:
    weights = exp(x - line.max(x))
    return weights * (1 / line.sum(weights))


def _log_softmax(line: Line, x: Node) -> Node:
    shifted = x - line.max(x)
    return shifted - log(line.sum(exp(shifted)))


def _logsumexp(line: Line, x: Node) -> Node:
    largest = line.max(x)
    shift = where(is_infinite(largest), 0, largest)
    return log(line.sum(exp(x - shift))) + shift


def _mean(line: Line, x: Node, correction: float | None = None) -> Node:
    return line.mean(x)


def _variance(line: Line, x: Node, correction: float | None = None) -> Node:
    centred = x - line.mean(x)
    return line.sum(centred * centred) / max(line.size - (1 if correction is None else correction), 0)


def _deviation(line: Line, x: Node, correction: float | None = None) -> Node:
    return _root(_variance(line, x, correction))


def _root(square: Node, exponent: float = 0.5) -> Node:
    """PyTorch's norms and deviations have a zero gradient at zero."""
    return where(equal(square, 0), 0, power(where(equal(square, 0), 1, square), exponent))


def _norm(line: Line, x: Node, ord: float = 2) -> Node:
    if ord == math.inf:
        return _amax(line, abs_(x))
    if ord < 1:
        raise Untraceable(f"a norm of order {ord} is not supported")
    return _root(line.sum(x * x if ord == 2 else power(abs_(x), ord)), 1 / ord)


def normalise(line: Line, x: Node, eps: float, centre: bool) -> Node:
    """Layer norm when `centre`, else RMS norm, without gain or shift."""
    x = x - line.mean(x) if centre else x
    return x * (1 / sqrt(line.mean(x * x) + eps))


# (line, x): the result has x's shape.
ALONG_UNITS: dict[str, Callable[..., Node]] = {
    "_softmax": _softmax,
    "_log_softmax": _log_softmax,
}

# (line, x, **options) for each result, which loses the reduced axes.
OVER_UNITS: dict[str, list[Callable[..., Node]]] = {
    "sum": [Line.sum],
    "mean": [_mean],
    "amax": [_amax],
    "amin": [lambda line, x: -_amax(line, -x)],
    "max": [_first_max],
    "min": [lambda line, x, position: -_first_max(line, -x, position)],
    "any": [lambda line, x: line.max(truth(x))],
    "all": [lambda line, x: 1 - line.max(equal(x, 0))],
    "logsumexp": [_logsumexp],
    "var": [_variance],
    "std": [_deviation],
    "var_mean": [_variance, _mean],
    "std_mean": [_deviation, _mean],
    "linalg_vector_norm": [_norm],
}
