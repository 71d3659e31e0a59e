"""The matrix products that every kernel calls, compiled once for a processor and a precision.

The right-hand factor is packed in panels, each a few vectors wide and stored row after row, so that
the one micro-kernel reads it in order while a tile of the result stays in registers. Every routine
takes `member` and `members`, and does only that thread's share.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

from llvmlite import ir

from cellwright.backends.cpu import jit
from cellwright.backends.cpu.builder import Floats, Function, Int, fold_each
from cellwright.backends.cpu.precisions import Int8, Precision
from cellwright.backends.cpu.target import Target
from cellwright.compiler.locks import once

NEAR_FLOATS = 160_000  # what a core's second-level cache can be trusted to hold beside the rows
LINE = 16  # floats in a cache line
DEPTH = 1024  # words of the summed axis in one block, so that a panel's block stays in a near cache
NEXT_PANEL = -1
_STREAMS = 8  # rows of an unpacked matrix that are read side by side
EXPORTS = ("pack", "multiply", "multiply_unpacked", "outer", "sum_rows", "add_partials", "transpose")


def padded(floats: Any) -> Any:
    return (floats + LINE - 1) // LINE * LINE


def appendix_start(depth: Any, width: Any, precision: Precision) -> Any:
    return (precision.words(depth) + precision.trailer) * padded(width)


def packed_floats(depth: int, width: int, precision: Precision) -> int:
    return appendix_start(depth, width, precision) + padded(precision.appendix_floats(depth, width))


def row_stride(depth: Any, precision: Precision) -> Any:
    """Between the narrowed rows that `multiply` keeps in its scratch."""
    return padded(precision.row_words(depth)) | LINE


def multiply_scratch(rows: int, depth: int, precision: Precision) -> int:
    return rows * row_stride(depth, precision) * (precision.per_word > 1) + min(depth, DEPTH) * 4 * LINE


def outer_scratch(rows: int, height: int, precision: Precision) -> int:
    return precision.words(rows) * (4 * LINE + (padded(height) | LINE) * (precision.per_word > 1))


@once
def runtime(target: Target, precision: Precision) -> Any:
    return jit.load(
        f"products {precision.name}", lambda: emit_runtime(target, precision), target, EXPORTS, {}
    )


def emit_runtime(target: Target, precision: Precision) -> ir.Module:
    emitter = _Emitter(target, precision)
    emitter.micro_kernel()
    emitter.tiles()
    emitter.pack_rows()
    emitter.pack_columns()
    emitter.dot_products()
    emitter.scaled_rows()
    for name in EXPORTS:
        getattr(emitter, name)()
    return emitter.module


class _Panel(NamedTuple):
    start: Int  # its first column
    vectors: Int
    first_tile: Int
    end_tile: Int


class _Emitter:
    def __init__(self, target: Target, precision: Precision) -> None:
        self.module, self.precision, self.lanes = ir.Module("products"), precision, target.lanes
        self.tile_rows, self.tile_vectors = target.tile
        self.dot_rows = target.registers // 8

    def micro_kernel(self) -> None:
        """c = a @ b, or c += a @ b, for one tile, in every size up to the largest."""
        lanes, precision = self.lanes, self.precision
        with Function(self.module, "tile", "pipiipiipii", private=True) as code:
            c, c_stride, a, a_row, a_step, b, depth, accumulate, ahead, ahead_step, size = code.args
            for case in code.cases(size, self.tile_rows * self.tile_vectors):
                rows, vectors = case // self.tile_vectors + 1, case % self.tile_vectors + 1
                places = [(row, vector) for row in range(rows) for vector in range(vectors)]
                sums = {place: code.variable(code.floats(0, lanes)) for place in places}
                left, right, wanted = code.variable(a), code.variable(b), code.variable(ahead)
                with code.loop(0, depth):
                    columns = [(right.get() + vector * lanes).load(lanes) for vector in range(vectors)]
                    for row in range(rows):
                        factor = (left.get() + a_row * row).load(1).splat(lanes)
                        for vector, column in enumerate(columns):
                            sums[row, vector].set(
                                precision.accumulate(sums[row, vector].get(), factor, column)
                            )
                    if rows > 2:
                        wanted.get().prefetch()
                        wanted.set(wanted.get() + ahead_step)
                    left.set(left.get() + a_step)
                    right.set(right.get() + vectors * lanes)
                for (row, vector), total in sums.items():
                    trailers = left.get() + a_row * row, right.get() + vector * lanes
                    total.set(precision.finish(total.get(), *trailers, vectors * lanes))
                with code.when(accumulate > 0):
                    for (row, vector), total in sums.items():
                        total.set(total.get() + (c + c_stride * row + vector * lanes).load(lanes))
                for (row, vector), total in sums.items():
                    (c + c_stride * row + vector * lanes).store(total.get())

    def _size(self, rows: Int, vectors: Int) -> Int:
        return (rows - 1) * self.tile_vectors + vectors - 1

    @contextlib.contextmanager
    def _panels(self, code: Function, tiles: Int, width: Int, member: Int, members: Int) -> Iterator[_Panel]:
        """This member's share of the result: a run of tiles, counted down one panel after another."""
        vectors = width.ceil_div(self.lanes)
        panels = vectors.ceil_div(self.tile_vectors)
        first, end = (panels * tiles).share(member, members)
        with code.when(first < end), code.loop(first // tiles, end.ceil_div(tiles)) as panel:
            low, high = vectors * panel // panels, vectors * (panel + 1) // panels
            before = panel * tiles
            yield _Panel(
                low * self.lanes, high - low, (first - before).at_least(0), (end - before).at_most(tiles)
            )

    def tiles(self) -> None:
        """Like `tile`, for a result whose rows end after `width` floats."""
        lanes, stride = self.lanes, self.tile_vectors * self.lanes
        with Function(self.module, "clipped_tile", "pipiipiipiiii", private=True) as code:
            c, c_stride, *factors, accumulate, ahead, ahead_step, rows, vectors, width = code.args
            size = self._size(rows, vectors)
            with code.either(width >= vectors * lanes) as (whole, clipped):
                with whole:
                    code.call("tile", c, c_stride, *factors, accumulate, ahead, ahead_step, size)
                with clipped:
                    spare = code.scratch(self.tile_rows * stride)
                    code.call("tile", spare, stride, *factors, 0, ahead, ahead_step, size)
                    with code.loop(0, rows) as row, code.loop(0, width, lanes) as column:
                        place, left = c + row * c_stride + column, width - column
                        old = place.load_first(lanes, left * accumulate)
                        place.store_first(old + (spare + row * stride + column).load(lanes), left)

    def pack_rows(self) -> None:
        """One panel from a matrix whose rows run along the panel's."""
        lanes, precision = self.lanes, self.precision
        with Function(self.module, "pack_rows", "pipiiii", private=True) as code:
            panel, panel_stride, source, stride, depth, width, vectors = code.args
            with (
                code.loop(0, depth.ceil_div(precision.per_weight)) as word,
                code.loop(0, vectors * lanes, lanes) as column,
            ):

                def row(offset: int) -> Floats:
                    index = word * precision.per_weight + offset
                    count = (index < depth).select(width - column, 0)
                    return (source + index * stride + column).load_first(lanes, count)

                (panel + word * panel_stride + column).store(precision.across(row))

    def pack_columns(self) -> None:
        """One panel from a matrix stored the other way round, by square blocks turned in registers."""
        lanes, precision = self.lanes, self.precision
        with Function(self.module, "pack_columns", "pipiiii", private=True) as code:
            panel, panel_stride, source, stride, depth, width, vectors = code.args
            words = depth.ceil_div(precision.per_weight)
            with code.loop(0, vectors * lanes, lanes) as column, code.loop(0, words, lanes) as word:
                start = word * precision.per_weight
                block = [
                    precision.along(
                        source + (column + i) * stride + start,
                        lanes,
                        (column + i < width).select(depth - start, 0),
                    )
                    for i in range(lanes)
                ]
                for i, row in enumerate(_transposed(block)):
                    with code.when(word + i < words):
                        (panel + (word + i) * panel_stride + column).store(row)

    def pack(self) -> None:
        """Packs a matrix of `depth` by `width`, stored the other way round if `transposed`."""
        with Function(self.module, "pack", "ppiiiiii") as code:
            packed, source, stride, depth, width, transposed, member, members = code.args
            words = depth.ceil_div(self.precision.per_weight)
            with self._panels(code, code.index(1), width, member, members) as (start, vectors, _, _):
                panel = packed + start * words, vectors * self.lanes
                with code.either(transposed > 0) as (turned, straight):
                    with turned:
                        code.call(
                            "pack_columns",
                            *panel,
                            source + start * stride,
                            stride,
                            depth,
                            width - start,
                            vectors,
                        )
                    with straight:
                        code.call("pack_rows", *panel, source + start, stride, depth, width - start, vectors)

    def multiply(self) -> None:
        """c = a @ matrix, or c += that. Up to `room` floats of a row of c may be written.

        The matrix is packed, unless it has a `stride`: then each block is packed just before its use.
        Meanwhile `ahead_floats` from `ahead` on are drawn into the cache, a little at each multiply-add;
        with NEXT_PANEL for that number, the next panel is.
        """
        lanes, precision = self.lanes, self.precision
        with Function(self.module, "multiply", "piipipiiiiipipii") as code:
            c, c_stride, room, a, a_stride, matrix, stride, height, width, depth, accumulate = code.args[:11]
            ahead, ahead_floats, scratch, member, members = code.args[11:]
            wide, wide_stride, appendix = a, a_stride, matrix + appendix_start(depth, width, precision)
            if precision.per_word > 1:
                narrow = row_stride(depth, precision)
                with code.loop(0, height) as row:
                    target = scratch + row * narrow
                    precision.narrow_row(code, target, a + row * a_stride, depth, lanes, appendix)
                a, a_stride, scratch = scratch, narrow, scratch + height * narrow
            words, tiles = precision.words(depth), height.ceil_div(self.tile_rows)
            panel_floats = self.tile_vectors * lanes
            rounds = (tiles * words * width.ceil_div(panel_floats)).at_least(1)
            own = ahead_floats.equals(NEXT_PANEL)
            pace = own.select(words * width, ahead_floats).ceil_div(rounds).at_most(LINE)
            wanted = code.variable(ahead)
            # Scales apply to a whole sum; and one tile has no use for a block that stays near.
            blocks = ((tiles > 1) | (stride > 0)).select(words.ceil_div(DEPTH), 1)
            blocks = code.index(1) if precision.trailer else blocks
            with self._panels(code, tiles, width, member, members) as panel, code.loop(0, blocks) as block:
                low, high = words.share(block, blocks)
                row_floats, count = panel.vectors * lanes, high - low
                with code.when(stride > 0):
                    first = low * precision.per_word
                    source = matrix + first * stride + panel.start, stride
                    sizes = (
                        (high * precision.per_word).at_most(depth) - first,
                        width - panel.start,
                        panel.vectors,
                    )
                    code.call("pack_rows", scratch, row_floats, *source, *sizes)
                b = (stride > 0).select(
                    scratch, matrix + panel.start * (words + precision.trailer) + low * row_floats
                )
                wanted.set(own.select(b + count * row_floats, wanted.get()))
                with code.loop(panel.first_tile, panel.end_tile) as tile:
                    top, bottom = height.share(tile, tiles)
                    result = c + top * c_stride + panel.start, c_stride
                    factors = a + top * a_stride + low, a_stride, 1, b, count
                    adds = (accumulate + block).at_most(1)
                    size = bottom - top, panel.vectors, room - panel.start
                    code.call("clipped_tile", *result, *factors, adds, wanted.get(), pace, *size)
                    wanted.set(wanted.get() + pace * count)
                    if isinstance(precision, Int8):
                        extents = depth, width, (width - panel.start).at_most(row_floats)
                        with code.loop(top, bottom) as row:
                            rows = (
                                c + row * c_stride + panel.start,
                                a + row * a_stride,
                                wide + row * wide_stride,
                            )
                            precision.add_outliers(
                                *rows, appendix + depth + panel.start, extents, panel_floats
                            )

    def dot_products(self) -> None:
        """c = a @ matrix.T, as dot products whose lanes are summed at the end."""
        lanes = self.lanes
        with Function(self.module, "dot_products", "pipipiiii", private=True) as code:
            c, c_stride, a, a_stride, matrix, stride, height, width, depth = code.args
            whole = depth // lanes * lanes

            def tile(top: Int, rows: int, left: Int, columns: int) -> None:
                sources = [a + (top + row) * a_stride for row in range(rows)]
                sources += [matrix + (left + i).at_most(width - 1) * stride for i in range(columns)]
                sums = [code.variable(code.floats(0, lanes)) for _ in range(rows * columns)]

                def add(loaded: list[Floats]) -> None:
                    for total, (x, y) in zip(sums, product(loaded[:rows], loaded[rows:]), strict=True):
                        total.set(x * y + total.get())

                with code.loop(0, whole, lanes) as start:
                    add([(source + start).load(lanes) for source in sources])
                with code.when(whole < depth):
                    add([(source + whole).load_masked(lanes, depth - whole) for source in sources])
                totals = fold_each([total.get() for total in sums], Floats.__add__)
                for row in range(rows):
                    own = totals.shuffle(range(row * columns, (row + 1) * columns))
                    (c + (top + row) * c_stride + left).store_first(own, width - left)

            grouped = height // self.dot_rows * self.dot_rows
            with code.loop(0, width, _STREAMS) as left:
                end = (left + _STREAMS).at_most(width)
                with code.loop(0, grouped, self.dot_rows) as top, code.loop(left, end, 4) as column:
                    tile(top, self.dot_rows, column, 4)
                with code.loop(grouped, height) as top:
                    tile(top, 1, left, _STREAMS)

    def scaled_rows(self) -> None:
        """c = a @ matrix, as a sum of the matrix's rows, which are read in the order of memory."""
        lanes = self.lanes
        with Function(self.module, "scaled_rows", "pipipiiii", private=True) as code:
            c, c_stride, a, a_stride, matrix, stride, height, width, depth = code.args
            whole, grouped = width // lanes * lanes, depth // _STREAMS * _STREAMS
            with code.loop(0, height) as row:
                (c + row * c_stride).clear(width)
            for low, high, count in (code.index(0), grouped, _STREAMS), (grouped, depth, 1):
                with code.loop(low, high, count) as first, code.loop(0, height) as row:
                    factors = [(a + row * a_stride + first + i).load(1).splat(lanes) for i in range(count)]
                    sources = [c + row * c_stride, *(matrix + (first + i) * stride for i in range(count))]
                    with code.loop(0, whole, lanes) as start:
                        loaded = [(source + start).load(lanes) for source in sources]
                        (sources[0] + start).store(_weighted_sum(factors, *loaded))
                    with code.when(whole < width):
                        loaded = [(source + whole).load_masked(lanes, width - whole) for source in sources]
                        (sources[0] + whole).store_first(_weighted_sum(factors, *loaded), width - whole)

    def multiply_unpacked(self) -> None:
        """c = a @ matrix, or a @ matrix.T, in float32. For a few rows, packing is not worthwhile."""
        with Function(self.module, "multiply_unpacked", "pipipiiiiiii") as code:
            c, c_stride, a, a_stride, matrix, stride, height, width, depth = code.args[:9]
            transposed, member, members = code.args[9:]
            first, end = (lines * LINE for lines in width.ceil_div(LINE).share(member, members))
            rows, sizes = (c + first, c_stride, a, a_stride), (height, end.at_most(width) - first, depth)
            with code.when(first < end), code.either(transposed > 0) as (by_columns, by_rows):
                with by_columns:
                    code.call("dot_products", *rows, matrix + first * stride, stride, *sizes)
                with by_rows:
                    code.call("scaled_rows", *rows, matrix + first, stride, *sizes)

    def outer(self) -> None:
        """c = left.T @ right, or c += that, summed over `depth` rows."""
        lanes, precision = self.lanes, self.precision
        with Function(self.module, "outer", "pipipiiiiipii") as code:
            c, c_stride, left, left_stride, right, right_stride = code.args[:6]
            height, width, depth, accumulate, scratch, member, members = code.args[6:]
            words, tiles = precision.words(depth), height.ceil_div(self.tile_rows)
            if precision.per_word > 1:
                narrow, stride = scratch + words * (4 * LINE), padded(height) | LINE
                code.call(
                    "pack_rows", narrow, stride, left, left_stride, depth, height, height.ceil_div(lanes)
                )
                left, left_stride = narrow, stride
            with self._panels(code, tiles, width, member, members) as (start, vectors, first_tile, end_tile):
                columns = width - start
                code.call(
                    "pack_rows",
                    scratch,
                    vectors * lanes,
                    right + start,
                    right_stride,
                    depth,
                    columns,
                    vectors,
                )
                with code.loop(first_tile, end_tile) as tile:
                    top, bottom = height.share(tile, tiles)
                    result = c + top * c_stride + start
                    with code.loop(0, bottom - top) as row:
                        for column in range(0, self.tile_vectors * lanes + 1, LINE):
                            (result + row * c_stride + column).prefetch()
                    factors = left + top, 1, left_stride, scratch, words
                    ahead = left + top + 2 * LINE, left_stride
                    code.call(
                        "clipped_tile",
                        result,
                        c_stride,
                        *factors,
                        accumulate,
                        *ahead,
                        bottom - top,
                        vectors,
                        columns,
                    )

    def transpose(self) -> None:
        """c = a.T, or c += that, by square blocks turned in registers."""
        lanes = self.lanes
        with Function(self.module, "transpose", "pipiiii") as code:
            c, c_stride, a, a_stride, height, width, accumulate = code.args
            with code.loop(0, height, lanes) as top, code.loop(0, width, lanes) as left:
                source, target = a + (top * a_stride + left), c + (left * c_stride + top)
                rows, columns = height - top, width - left
                with code.either((rows >= lanes) & (columns >= lanes) & accumulate.equals(0)) as (
                    whole,
                    part,
                ):
                    with whole:
                        block = [(source + i * a_stride).load(lanes) for i in range(lanes)]
                        for i, row in enumerate(_transposed(block)):
                            (target + i * c_stride).store(row)
                    with part:
                        sources = [source + (rows - 1).at_most(i) * a_stride for i in range(lanes)]
                        for i, row in enumerate(_transposed([s.load_first(lanes, columns) for s in sources])):
                            with code.when(columns > i):
                                place, new = target + i * c_stride, code.variable(row)
                                with code.when(accumulate > 0):
                                    new.set(place.load_first(lanes, rows) + row)
                                place.store_first(new.get(), rows)

    def sum_rows(self) -> None:
        """c = the sum of `depth` rows, or c += that."""
        lanes = 4 * self.lanes
        with Function(self.module, "sum_rows", "ppiiiiii") as code:
            c, rows, stride, width, depth, accumulate, member, members = code.args
            with self._runs(code, width, lanes, member, members) as (start, count):
                total = code.variable(code.floats(0, lanes))
                with code.loop(0, depth) as row:
                    total.set(total.get() + (rows + row * stride + start).load_first(lanes, count))
                (c + start).store_first(
                    total.get() + (c + start).load_first(lanes, count * accumulate), count
                )

    def add_partials(self) -> None:
        """c += each of `count` arrays like it, which lie `stride` apart."""
        with Function(self.module, "add_partials", "ppiiiii") as code:
            c, partials, stride, width, partial_count, member, members = code.args
            with self._runs(code, width, self.lanes, member, members) as (start, count):
                total = code.variable((c + start).load_first(self.lanes, count))
                with code.loop(0, partial_count) as partial:
                    total.set(
                        total.get() + (partials + partial * stride + start).load_first(self.lanes, count)
                    )
                (c + start).store_first(total.get(), count)

    @contextlib.contextmanager
    def _runs(
        self, code: Function, width: Int, lanes: int, member: Int, members: Int
    ) -> Iterator[tuple[Int, Int]]:
        first, end = width.ceil_div(lanes).share(member, members)
        with code.loop(first * lanes, end * lanes, lanes) as start:
            yield start, width - start


def _weighted_sum(factors: list[Floats], total: Floats, *terms: Floats) -> Floats:
    for factor, term in zip(factors, terms, strict=True):
        total = factor * term + total
    return total


def _transposed(rows: list[Floats]) -> list[Floats]:
    """Interleaving the two halves of a square block, log2(n) times over, transposes it."""
    size = len(rows)
    mixed = [lane + side * size for lane in range(size) for side in (0, 1)]
    for _ in range(size.bit_length() - 1):
        pairs = zip(rows[: size // 2], rows[size // 2 :], strict=True)
        rows = [top.shuffle(half, bottom) for top, bottom in pairs for half in (mixed[:size], mixed[size:])]
    return rows
