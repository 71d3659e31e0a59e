"""What differs between products in float32, bfloat16 and int8.

All three work on 32-bit words, each holding one, two or four consecutive values along the summed
axis, so packing, tiling and the micro-kernel are the same code. Sums are always 32 bits wide.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from llvmlite import ir

from cellwright.backends.cpu.arithmetic import maximum
from cellwright.backends.cpu.builder import I32, Floats, Function, Int, Pointer
from cellwright.backends.cpu.target import Target


class Precision:
    """float32, and the interface of the others."""

    name = "float32"
    per_word = 1  # values of a row in a word
    per_weight = 1  # elements of the weights, as `prepare` returns them, in a word
    trailer = 0  # words that follow each row's and each column's values

    def words(self, values: Any) -> Any:
        return (values + self.per_word - 1) // self.per_word

    def prepare(self, matrix: torch.Tensor, transposed: bool) -> torch.Tensor:
        """A matrix as `pack` reads it."""
        return matrix

    def along(self, source: Pointer, lanes: int, count: Int) -> Floats:
        """Words from consecutive floats, of which `count` exist."""
        return source.load_first(lanes, count)

    def across(self, row: Callable[[int], Floats]) -> Floats:
        """Words from the same lanes of consecutive rows."""
        return row(0)

    def narrow_row(self, code: Function, target: Pointer, source: Pointer, count: Int, lanes: int) -> None:
        with code.loop(0, self.words(count), lanes) as word:
            start = word * self.per_word
            (target + word).store(self.along(source + start, lanes, count - start))

    def accumulate(self, sums: Floats, a: Floats, b: Floats) -> Floats:
        return a * b + sums

    def finish(self, sums: Floats, row_trailer: Pointer, column_trailer: Pointer, stride: int) -> Floats:
        return sums


class _Bfloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


_BFLOATS = ir.VectorType(_Bfloat(), 32)


class Bfloat16(Precision):
    name = "bfloat16"
    per_word = per_weight = 2

    @staticmethod
    def _pairs(low: Floats, high: Floats) -> Floats:
        code = low.code
        narrow = code.call("llvm.x86.avx512bf16.cvtne2ps2bf16.512", high, low, returns=_BFLOATS)
        return Floats(code, code.ir.bitcast(narrow, low.value.type))

    def along(self, source: Pointer, lanes: int, count: Int) -> Floats:
        return self._pairs(source.load_first(lanes, count), (source + lanes).load_first(lanes, count - lanes))

    def across(self, row: Callable[[int], Floats]) -> Floats:
        even, odd = row(0), row(1)
        mixed = [lane + side * even.lanes for lane in range(even.lanes) for side in (0, 1)]
        return self._pairs(even.shuffle(mixed[: even.lanes], odd), even.shuffle(mixed[even.lanes :], odd))

    def accumulate(self, sums: Floats, a: Floats, b: Floats) -> Floats:
        code = sums.code
        factors = (code.ir.bitcast(factor.value, _BFLOATS) for factor in (a, b))
        return Floats(
            code, code.call("llvm.x86.avx512bf16.dpbf16ps.512", sums, *factors, returns=sums.value.type)
        )


class Int8(Precision):
    """Weights have a scale for each output unit and rows a scale each, found anew for every product.

    The instruction wants unsigned rows, so 128 is added to them, and its effect is taken off at the end.
    """

    name = "int8"
    per_word = 4
    trailer = 2  # the scale; for the weights also 128 times their sum

    def prepare(self, matrix: torch.Tensor, transposed: bool) -> torch.Tensor:
        rows = matrix if transposed else matrix.t()
        scale = rows.abs().amax(1, keepdim=True) / 127
        levels = torch.nn.functional.pad((rows / scale).nan_to_num(0).round(), (0, -rows.shape[1] % 4))
        offset = 128 * levels.sum(1, keepdim=True, dtype=torch.int32)
        values = levels.to(torch.int8).flatten().view(torch.int32).view(len(rows), -1)
        words = torch.cat([values, scale.view(torch.int32), offset], 1)
        return (words if transposed else words.t().contiguous()).view(torch.float32)

    def narrow_row(self, code: Function, target: Pointer, source: Pointer, count: Int, lanes: int) -> None:
        largest = code.variable(code.floats(1e-30, lanes))
        with code.loop(0, count, lanes) as start:
            largest.set(
                maximum(largest.get(), (source + start).load_first(lanes, count - start).intrinsic("fabs"))
            )
        scale = largest.get().fold(maximum) * (1 / 127)
        inverse = (1 / scale).splat(lanes)
        with code.loop(0, count, lanes) as start:
            # The large term rounds to an integer and leaves it in the lowest byte.
            levels = (source + start).load_first(lanes, count - start) * inverse + (1.5 * 2**23 + 128)
            narrow = code.ir.trunc(levels.as_ints().value, ir.VectorType(ir.IntType(8), lanes))
            words = Int(code, code.ir.bitcast(narrow, ir.VectorType(I32, lanes // 4)))
            (target + start // 4).store(words.as_floats())
        (target + self.words(count)).store(scale + (scale - scale))  # NaN, not a wrong sign, from infinity

    def accumulate(self, sums: Floats, a: Floats, b: Floats) -> Floats:
        ints = [value.as_ints() for value in (sums, a, b)]
        name = f"llvm.x86.avx512.vpdpbusd.{sums.lanes * 32}"
        return Int(sums.code, sums.code.call(name, *ints, returns=ints[0].value.type)).as_floats()

    def finish(self, sums: Floats, row_trailer: Pointer, column_trailer: Pointer, stride: int) -> Floats:
        exact = sums.as_ints() - (column_trailer + stride).load(sums.lanes).as_ints()
        return exact.to_floats() * column_trailer.load(sums.lanes) * row_trailer.load(1).splat(sums.lanes)


_PRECISIONS = {precision.name: precision for precision in (Precision(), Bfloat16(), Int8())}


def available_precision(name: str, target: Target) -> Precision:
    """Without instructions for a narrow precision, float32 is both the fastest and the most exact."""
    return _PRECISIONS[name if name in target.precisions else "float32"]
