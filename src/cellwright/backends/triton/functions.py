"""The primitives that Triton's language lacks. libdevice has them, but the interpreter cannot run that."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def small_expm1(x: tl.tensor) -> tl.tensor:
    """For x from -1 to 1."""
    tail = 1 / 720 + x * (1 / 5040 + x * (1 / 40320 + x * (1 / 362880 + x * (1 / 3628800))))
    return x + x * x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * tail))))


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    half = small_expm1(x * 0.5)
    return tl.where(tl.abs(x) < 1, small_expm1(x), tl.where(tl.abs(x) < 2, half * (half + 2), tl.exp(x) - 1))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    negative = -2 * tl.abs(x)
    shrunk = tl.where(negative > -1, small_expm1(negative), tl.exp(negative) - 1)
    return tl.where(x < 0, shrunk, -shrunk) / (shrunk + 2)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    rounded = x + 1
    return tl.where(
        (rounded == 1) | (x > 1e30), tl.where(x > 1, tl.log(x), x), tl.log(rounded) * (x / (rounded - 1))
    )


@triton.jit
def atan(x: tl.tensor) -> tl.tensor:
    size = tl.abs(x)
    small = tl.where(size > 1, 1 / size, size)
    # Halving the angle twice leaves it where a short series is exact.
    small /= 1 + tl.sqrt(1 + small * small)
    small /= 1 + tl.sqrt(1 + small * small)
    square = small * small
    angle = 4 * small * (1 - square * (1 / 3 - square * (1 / 5 - square * (1 / 7 - square * (1 / 9)))))
    angle = tl.where(size > 1, 1.5707963267948966 - angle, angle)
    return tl.where(x < 0, -angle, angle)


@triton.jit
def is_even(x: tl.tensor) -> tl.tensor:
    return tl.floor(x * 0.5) * 2 == x


@triton.jit
def round_to_even(x: tl.tensor) -> tl.tensor:
    below = tl.floor(x)
    rest = x - below
    return tl.where((rest > 0.5) | ((rest == 0.5) & ~is_even(below)), below + 1, below)


@triton.jit
def power(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    whole = tl.floor(y) == y
    size = tl.where((x == -1) & whole, 1.0, tl.exp(y * tl.log(tl.abs(x))))
    signed = tl.where((x.to(tl.int32, bitcast=True) < 0) & ~is_even(y), -size, size)
    fractional = tl.where((x < 0) & (x > float("-inf")), float("nan"), size)
    return tl.where((y == 0) | (x == 1), 1.0, tl.where(whole, signed, fractional))


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where((a < b) | (b != b), b, a)


@triton.jit
def fmod(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Compiled, `%` goes through a rounded quotient, and is not exact."""
    return x % y if INTERPRETED else libdevice.fmod(x, y)


@triton.jit
def max_along(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    return tl.max(x, axis) + tl.sum(tl.where(x != x, x, 0.0), axis)  # tl.max alone drops NaN


@triton.jit
def row_number(index: tl.tensor, height: tl.tensor) -> tl.tensor:
    """Not even NaN can lead outside the table."""
    return tl.minimum(tl.where(index > 0, tl.minimum(index, 1e18), 0.0).to(tl.int64), height - 1)


@triton.jit
def round_to_tf32(x: tl.tensor) -> tl.tensor:
    """A tensor core would truncate, and over a long sequence that bias adds up."""
    rounded = (x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
    return tl.where(x == x, rounded.to(tl.float32, bitcast=True), x)
