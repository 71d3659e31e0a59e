"""The graph's element-wise primitives on vectors, within a few units in the last place of float32."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable

import numpy as np
from llvmlite import ir

from cellwright.backends.cpu.builder import FLOAT, Condition, Floats

_LN2 = math.log(2)
_LN2_HIGH = float(np.float32(_LN2))
# Adding this rounds to an integer and leaves it, with float32's exponent bias, in the low bits.
_ROUNDER = 1.5 * 2**23 + 127


def _polynomial(
    function: Callable[[float], float], low: float, high: float, degree: int
) -> Callable[[Floats], Floats]:
    """The Chebyshev interpolant of `function`, which is close to the best polynomial of its degree."""

    @functools.cache
    def coefficients() -> list[float]:
        fit = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, domain=[low, high])
        return fit.convert(kind=np.polynomial.Polynomial).coef.astype(float).tolist()

    def evaluate(x: Floats) -> Floats:
        *lower, highest = coefficients()
        return functools.reduce(lambda total, c: total * x + c, reversed(lower), x.same(highest))

    return evaluate


def _of_square(function: Callable[[float], float]) -> Callable[[float], float]:
    """For an odd function f, the g with f(x) = x g(x * x)."""
    return lambda square: function(math.sqrt(square)) / math.sqrt(square)


_EXP_TAIL = _polynomial(
    lambda r: sum(r**n / math.factorial(n + 2) for n in range(12)), -_LN2 / 2, _LN2 / 2, 4
)
_LOG_SERIES = _polynomial(_of_square(lambda s: 2 * math.atanh(s)), 0, 0.03, 3)
_ERF_SERIES = _polynomial(_of_square(math.erf), 0, 1, 6)
_LOG_ERFC = _polynomial(lambda x: math.log(math.erfc(x + 1)), 0, 3, 8)
_ATAN_SERIES = _polynomial(_of_square(math.atan), 0, 1, 9)
_SIN_SERIES = _polynomial(_of_square(math.sin), 0, (math.pi / 2) ** 2, 5)


def _split_exp(
    x: Floats, *, rounder: Floats | float = _ROUNDER, exact: bool = False
) -> tuple[Floats, Floats]:
    """A power of two and a small q with exp(x) = power * (1 + q), for x from -88 to 88.3."""
    rounded = x * (1 / _LN2) + rounder
    doublings = rounded - rounder
    rest = x - doublings * _LN2_HIGH
    if exact:
        rest -= doublings * (_LN2 - _LN2_HIGH)
    return (rounded.as_ints() << 23).as_floats(), rest + rest * rest * _EXP_TAIL(rest)


def exp(x: Floats) -> Floats:
    if x.lanes == 16:  # so this is AVX-512, which can scale by any power of two
        x = x.at_least(-104).at_most(89)
        doublings = (x * (1 / _LN2) + _ROUNDER) - _ROUNDER
        rest = x - doublings * _LN2_HIGH - doublings * (_LN2 - _LN2_HIGH)
        near_one = ((_EXP_TAIL(rest) * rest + 1) * rest + 1).value
        options = near_one, ir.IntType(16)(-1), ir.IntType(32)(4)  # all lanes, in the usual rounding mode
        name = "llvm.x86.avx512.mask.scalef.ps.512"
        return Floats(x.code, x.code.call(name, near_one, doublings.value, *options, returns=near_one.type))
    # Halving the power for large x lets it overflow only where the result does.
    large = x > 0
    rounder = large.select(x.same(_ROUNDER - 1), _ROUNDER)
    power, q = _split_exp(x.at_least(-88).at_most(89), rounder=rounder, exact=True)
    return (power * q + power) * large.select(x.same(2), 1)


def _bounded_expm1(x: Floats) -> Floats:
    power, q = _split_exp(x)
    return power * q + (power - 1)


def expm1(x: Floats) -> Floats:
    return (x > 18).select(exp(x), _bounded_expm1(x.at_least(-18).at_most(18)))


def tanh(x: Floats) -> Floats:
    grown = _bounded_expm1((x + x).at_least(-19).at_most(19))
    return grown / (grown + 2)


def sigmoid(x: Floats) -> Floats:
    power, q = _split_exp((-x).at_least(-88).at_most(88.3), exact=True)
    return 1 / (power * q + (power + 1))


def log(x: Floats) -> Floats:
    root_half = int(np.float32(math.sqrt(0.5)).view(np.int32))
    denormal = x < 2.0**-126
    shifted = denormal.select(x * 2.0**24, x).as_ints() - root_half
    mantissa = ((shifted & 0x7FFFFF) + root_half).as_floats()
    ratio = (mantissa - 1) / (mantissa + 1)
    doublings = (shifted >> 23).to_floats() - denormal.select(x.same(24), 0)
    result = doublings * _LN2 + ratio * _LOG_SERIES(ratio * ratio)
    special = x.equals(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(result, special)


def log1p(x: Floats) -> Floats:
    rounded = x + 1
    return (rounded.equals(1) | x.equals(math.inf)).select(x, log(rounded) * (x / (rounded - 1)))


def erf(x: Floats) -> Floats:
    size = x.intrinsic("fabs")
    far = 1 - exp(_LOG_ERFC(size.at_most(4) - 1))
    return (size < 1).select(x * _ERF_SERIES(x * x), far.intrinsic("copysign", x))


def atan(x: Floats) -> Floats:
    size = x.intrinsic("fabs")
    small = (size > 1).select(1 / size, size)
    angle = small * _ATAN_SERIES(small * small)
    return (size > 1).select(math.pi / 2 - angle, angle).intrinsic("copysign", x)


def _is_whole(x: Floats) -> Condition:
    return x.intrinsic("floor").equals(x)


def _sine(x: Floats, half_turns_ahead: float) -> Floats:
    wide = x.converted(ir.DoubleType())  # float32 cannot subtract a large multiple of pi exactly
    turns = (wide * (1 / math.pi) + half_turns_ahead).intrinsic("roundeven")
    multiple = turns - half_turns_ahead
    rest = wide - multiple * math.pi - multiple * math.sin(math.pi)  # sin(pi) is what math.pi lacks of pi
    angle = _is_whole(turns * 0.5).select(rest, -rest).converted(FLOAT).at_least(-1.6).at_most(1.6)
    return angle * _SIN_SERIES(angle * angle)


def _by_roots(x: Floats, quarters: int) -> Floats:
    """x to so many quarters, for x that is not negative."""
    (whole, rest), root = divmod(abs(quarters), 4), x.intrinsic("sqrt")
    factors = [x] * whole + [root] * (rest // 2) + [root.intrinsic("sqrt")] * (rest % 2)
    product = functools.reduce(operator.mul, factors, x.same(1.0))
    return 1 / product if quarters < 0 else product


def power(x: Floats, y: Floats) -> Floats:
    size, known = x.intrinsic("fabs"), y.number
    is_simple = known is not None and abs(known) <= 6 and (4 * known).is_integer()
    size = _by_roots(size, int(4 * known)) if is_simple else exp(y * log(size))
    size = (x.equals(-1) & _is_whole(y)).select(1, size)
    signed = _is_whole(y * 0.5).select(size, size.intrinsic("copysign", x))
    fractional = ((x < 0) & (x > -math.inf)).select(math.nan, size)
    return (y.equals(0) | x.equals(1)).select(1, _is_whole(y).select(signed, fractional))


def fmod(a: Floats, b: Floats) -> Floats:
    """Exact for quotients up to 2**82, as a fused multiply-add in float64 loses nothing of a remainder."""
    rest, divisor = (x.intrinsic("fabs").converted(ir.DoubleType()) for x in (a, b))
    for _ in range(2):
        rest = (-(rest / divisor).intrinsic("floor")).intrinsic("fma", divisor, rest)
    rest = (rest < 0).select(rest + divisor, rest).converted(FLOAT).intrinsic("copysign", a)
    return (a.intrinsic("fabs") < b.intrinsic("fabs")).select(a, rest)


def maximum(a: Floats, b: Floats) -> Floats:
    return b.is_nan().select(b, a.at_least(b))


def _flag(condition: Condition, like: Floats) -> Floats:
    """It remembers its condition, which LLVM would compare anew."""
    flag = condition.select(like.same(1), 0)
    flag.condition = condition
    return flag


def _equal(a: Floats, b: Floats) -> Floats:
    return _flag(~a.condition if a.condition and b.number == 0 else a.equals(b), a)


def _where(flag: Floats, a: Floats, b: Floats) -> Floats:
    return (flag.condition or ~flag.equals(0)).select(a, b)


PRIMITIVES: dict[str, Callable[..., Floats]] = {
    "add": operator.add,
    "sub": lambda a, b: _flag(~b.condition, a) if b.condition and a.number == 1 else a - b,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "fmod": fmod,
    "abs": lambda x: x.intrinsic("fabs"),
    "relu": lambda x: x.at_least(0),
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "floor": lambda x: x.intrinsic("floor"),
    "round": lambda x: x.intrinsic("roundeven"),
    "exp": exp,
    "expm1": expm1,
    "log": log,
    "log1p": log1p,
    "tanh": tanh,
    "sigmoid": sigmoid,
    "erf": erf,
    "atan": atan,
    "sin": lambda x: _sine(x, 0),
    "cos": lambda x: _sine(x, 0.5),
    "pow": power,
    "maximum": maximum,
    "minimum": lambda a, b: b.is_nan().select(b, a.at_most(b)),
    "lt": lambda a, b: _flag(a < b, a),
    "le": lambda a, b: _flag(a <= b, a),
    "eq": _equal,
    "where": _where,
}

_INSTRUCTIONS = {
    **dict.fromkeys(["exp", "tanh", "sigmoid", "atan"], 18),
    **dict.fromkeys(["expm1", "log", "log1p", "erf", "sin", "cos", "fmod"], 35),
    **dict.fromkeys(["maximum", "minimum", "div", "sqrt"], 3),
    "pow": 70,
    "constant": 0,
}


def instructions(ops: Iterable[str]) -> int:
    """Roughly how many these operations take, for one vector."""
    return sum(_INSTRUCTIONS.get(op, 1) for op in ops)


# How two partial results combine, and the value that changes nothing.
REDUCTIONS: dict[str, tuple[Callable[[Floats, Floats], Floats], float]] = {
    "sum": (operator.add, 0.0),
    "max": (maximum, -math.inf),
}
