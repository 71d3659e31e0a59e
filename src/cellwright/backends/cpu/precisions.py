"""What differs between products in float32, bfloat16 and int8.

All three work on 32-bit words, each holding one, two or four consecutive values along the summed
axis, so packing, tiling and the micro-kernel are the same code. Sums are always 32 bits wide.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from llvmlite import ir

from cellwright.backends.cpu.builder import I32, I64, Condition, Floats, Function, Int, Pointer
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

    def appendix_floats(self, depth: int, width: int) -> int:
        return 0

    def appendix(self, matrix: torch.Tensor, transposed: bool) -> torch.Tensor:
        """What follows a matrix's panels."""
        return matrix.new_empty(0)

    def row_words(self, depth: Any) -> Any:
        """What `narrow_row` may write."""
        return self.words(depth) + self.trailer

    def along(self, source: Pointer, lanes: int, count: Int) -> Floats:
        """Words from consecutive floats, of which `count` exist."""
        return source.load_first(lanes, count)

    def across(self, row: Callable[[int], Floats]) -> Floats:
        """Words from the same lanes of consecutive rows."""
        return row(0)

    def narrow_row(
        self, code: Function, target: Pointer, source: Pointer, count: Int, lanes: int, appendix: Pointer
    ) -> None:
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

    One scale cannot serve features of very different sizes, so two things come first. Each feature is
    multiplied by the size of its weights, and those are divided by it (as in SmoothQuant, but without
    calibration). What then still stands out in a row is an outlier, and is multiplied in float32 (as in
    LLM.int8).

    The instruction wants unsigned rows, so 128 is added to them, and its effect is taken off at the end.
    """

    name = "int8"
    per_word = 4
    trailer = 2  # the scale; then for weights 128 times their sum, and for rows the number of outliers

    # A scaled feature is about the most that it adds to any sum, and gates respond to sums near 1.
    # An outlier is this many times its row's mean magnitude, with that limit kept within these bounds.
    _OUTLIER_RATIO, _LEAST_LIMIT, _GREATEST_LIMIT = 8, 0.5, 2.0
    _POSITIONS = 4  # words from a row's trailer to its outliers' positions: its last store may overrun by 3

    def prepare(self, matrix: torch.Tensor, transposed: bool) -> torch.Tensor:
        rows = matrix if transposed else matrix.t()
        sizes = _feature_sizes(rows)
        rows = rows / sizes.where(sizes > 0, 1)
        scale = rows.abs().amax(1, keepdim=True) / 127
        levels = torch.nn.functional.pad((rows / scale).nan_to_num(0).round(), (0, -rows.shape[1] % 4))
        offset = 128 * levels.sum(1, keepdim=True, dtype=torch.int32)
        values = levels.to(torch.int8).flatten().view(torch.int32).view(len(rows), -1)
        words = torch.cat([values, scale.view(torch.int32), offset], 1)
        return (words if transposed else words.t().contiguous()).view(torch.float32)

    def appendix_floats(self, depth: int, width: int) -> int:
        return depth + depth * width

    def appendix(self, matrix: torch.Tensor, transposed: bool) -> torch.Tensor:
        """The features' sizes, then each feature's weights in float32."""
        rows = matrix if transposed else matrix.t()
        return torch.cat([_feature_sizes(rows), rows.t().flatten()])

    def row_words(self, depth: Any) -> Any:
        return self.words(depth) + self._POSITIONS + depth

    def narrow_row(
        self, code: Function, target: Pointer, source: Pointer, count: Int, lanes: int, appendix: Pointer
    ) -> None:
        def scaled(start: Int) -> Floats:
            product = code.variable(code.floats(0, lanes))
            with code.either(start + lanes <= count) as (whole, part):
                with whole:
                    product.set((source + start).load(lanes) * (appendix + start).load(lanes))
                with part:
                    value, size = (
                        (at + start).load_masked(lanes, count - start) for at in (source, appendix)
                    )
                    product.set(value * size)
            return product.get()

        trailer, floor = target + self.words(count), code.floats(1e-30, lanes)
        largest, total = code.variable(floor), code.variable(floor)
        with code.loop(0, count, lanes) as start:
            magnitude = scaled(start).intrinsic("fabs")
            largest.set(_larger(largest.get(), magnitude))
            total.set(total.get() + magnitude.at_most(self._GREATEST_LIMIT))
        ratio = self._OUTLIER_RATIO / _as_word(count).as_ints().to_floats()
        limit = total.get().fold(operator.add) * ratio
        limit = limit.at_least(self._LEAST_LIMIT).at_most(self._GREATEST_LIMIT).splat(lanes)

        peak, found = code.variable(largest.get().fold(_larger)), code.variable(code.index(0))
        with code.when(_lane_bits(largest.get() > limit) > 0):
            largest.set(floor)
            with code.loop(0, count, lanes) as start:
                magnitude = scaled(start).intrinsic("fabs")
                largest.set(_larger(largest.get(), (magnitude > limit).select(0, magnitude)))
                bits = code.variable(_lane_bits(magnitude > limit))
                with code.repeat_while(lambda: bits.get() > 0):
                    lane = Int(code, code.ir.cttz(bits.get().value, ir.IntType(1)(1)))
                    (trailer + self._POSITIONS + found.get()).store(_as_word(start + lane))
                    found.set(found.get() + 1)
                    bits.set(bits.get() & (bits.get() - 1))
            peak.set(largest.get().fold(_larger))

        scale = peak.get() * (1 / 127)
        inverse = (1 / scale).splat(lanes)
        with code.loop(0, count, lanes) as start:
            value = scaled(start)
            # The large term rounds to an integer and leaves it in the lowest byte.
            levels = (value.intrinsic("fabs") > limit).select(0, value) * inverse + (1.5 * 2**23 + 128)
            narrow = code.ir.trunc(levels.as_ints().value, ir.VectorType(ir.IntType(8), lanes))
            words = Int(code, code.ir.bitcast(narrow, ir.VectorType(I32, lanes // 4)))
            (target + start // 4).store(words.as_floats())
        trailer.store(scale)
        (trailer + 1).store(_as_word(found.get()))

    def add_outliers(
        self, result: Pointer, row: Pointer, source: Pointer, weights: Pointer, sizes: tuple, lanes: int
    ) -> None:
        """Adds what `narrow_row` left out of `row` to some columns of its result, at most `lanes`.

        `weights` points to the first of those columns among the appendix's weights.
        """
        code, (depth, width, columns) = result.code, sizes
        trailer = row + self.words(depth)
        found = _index_at(trailer + 1)
        with code.when(found > 0):
            total = code.variable(result.load_first(lanes, columns))
            with code.loop(0, found) as number:
                feature = _index_at(trailer + self._POSITIONS + number)
                factor = (source + feature).load(1).splat(lanes)
                total.set(factor * (weights + feature * width).load_first(lanes, columns) + total.get())
            result.store_first(total.get(), columns)

    def accumulate(self, sums: Floats, a: Floats, b: Floats) -> Floats:
        ints = [value.as_ints() for value in (sums, a, b)]
        name = f"llvm.x86.avx512.vpdpbusd.{sums.lanes * 32}"
        return Int(sums.code, sums.code.call(name, *ints, returns=ints[0].value.type)).as_floats()

    def finish(self, sums: Floats, row_trailer: Pointer, column_trailer: Pointer, stride: int) -> Floats:
        exact = sums.as_ints() - (column_trailer + stride).load(sums.lanes).as_ints()
        return exact.to_floats() * column_trailer.load(sums.lanes) * row_trailer.load(1).splat(sums.lanes)


def _larger(a: Floats, b: Floats) -> Floats:
    """Of two magnitudes. As integers they are quicker to compare, and NaN is the largest."""
    return a.as_ints().at_least(b.as_ints()).as_floats()


def _feature_sizes(rows: torch.Tensor) -> torch.Tensor:
    """How large each column's weights are, scaled so that a typical row's largest quotient is 1.

    Rows differ in size too, as those that compute a large state do, so the two are balanced in turn.
    """
    magnitudes = rows.abs().nan_to_num(0, 0)
    row_sizes = torch.ones_like(magnitudes[:, :1])
    for _ in range(4):
        sizes = (magnitudes / row_sizes).nan_to_num(0).mean(0)
        balanced = (magnitudes / sizes).nan_to_num(0)
        row_sizes = balanced.mean(1, keepdim=True)
    peaks = balanced.amax(1)
    return sizes * peaks[peaks > 0].median().nan_to_num(1)


def _lane_bits(flags: Condition) -> Int:
    code = flags.code
    return Int(code, code.ir.zext(code.ir.bitcast(flags.value, ir.IntType(flags.value.type.count)), I64))


def _as_word(index: Int) -> Floats:
    """The bits of a 32-bit integer, for `_index_at` to read."""
    code = index.code
    return Int(code, code.ir.bitcast(code.ir.trunc(index.value, I32), ir.VectorType(I32, 1))).as_floats()


def _index_at(place: Pointer) -> Int:
    code = place.code
    return Int(code, code.ir.zext(code.ir.load(place.value, typ=I32, align=4), I64))


_PRECISIONS = {precision.name: precision for precision in (Precision(), Bfloat16(), Int8())}


def available_precision(name: str, target: Target) -> Precision:
    """Without instructions for a narrow precision, float32 is both the fastest and the most exact."""
    return _PRECISIONS[name if name in target.precisions else "float32"]
