"""Writes Triton source: lines, loops, addresses and products, which all the skeletons share.

A value has an axis for the program's rows, then one for each axis of its sweep, of size one where it is
broadcast. A kernel defines `t` and `b` for its rows, `present` for those within the batch and `active` for
those within their length. With one row to a program, these are scalars.
"""

from __future__ import annotations

import contextlib
import itertools
from collections import ChainMap
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from cellwright.backends.triton.target import Target
from cellwright.compiler.plan import Buffer, Place, Plan, Product

MIN_DOT = 16  # the side of a tensor core's tile
_COUNTS = ("steps", "batch", "reverse", "offset")  # not specialised on, so that a new length never compiles


class Source(NamedTuple):
    """A function named `kernel`. Its grid is rows by `programs`, and `sizes` are its last arguments."""

    text: str
    parameters: tuple[str, ...]
    rows: int  # in each program
    programs: int = 1
    warps: int = 4
    sizes: tuple[int, ...] = ()
    fuses_additions: bool = True
    fills_registers: bool = False

    @property
    def options(self) -> dict[str, int]:
        options = {"num_warps": self.warps, "enable_fp_fusion": self.fuses_additions}
        if not torch.version.hip:
            options["enable_reflect_ftz"] = False  # or `log(x + 1e-38)` would take the denormal for zero
            if self.fills_registers:  # unless it is told so, ptxas can spill nearly all of a large kernel
                options["maxnreg"] = 255
        return options


class Axis(NamedTuple):
    """Expressions for a tile's indices along one axis, and for which of them exist, unless all do."""

    indices: str
    exist: str = ""


def all_of(conditions: Iterable[str]) -> str:
    return " & ".join(filter(None, conditions))


def subscript(kept: Iterable[bool]) -> str:
    """Inserts an axis of size one wherever `kept` is false."""
    flags = list(kept)
    return "" if all(flags) else f"[{', '.join(':' if flag else 'None' for flag in flags)}]"


def matrix_name(product: Product) -> str:
    """Of the matrix laid out as (summed axis, result) in the products' dtype."""
    return f"matrix{product.operand}{'_t' * product.transposed}"


def is_number(parameter: str) -> bool:
    return parameter in _COUNTS or parameter.endswith("_stride")


def element_type(parameter: str, target: Target) -> str:
    if parameter.startswith("matrix"):
        return str(target.dtype).removeprefix("torch.")
    return "int64" if parameter in ("lengths", "table") else "float32"


def function(parameters: Sequence[str], body: list[str], sizes: int = 0) -> str:
    names = [*parameters, *(f"size{number}" for number in range(sizes))]
    fixed = [name for name in parameters if name in _COUNTS]
    head = [f"@triton.jit(do_not_specialize={fixed})", f"def kernel({', '.join(names)}):"]
    return "\n".join(head + [f"    {line}" for line in body]) + "\n"


class Writer:
    def __init__(self, plan: Plan, target: Target, rows: int) -> None:
        self.plan, self.target, self.rows = plan, target, rows
        self.lines: list[str] = []
        self.parameters = dict.fromkeys(["steps", "batch", "reverse", "lengths"])
        self.sizes: dict[int, str] = {}
        self.fuses_additions = True
        self._scopes: ChainMap[str, str] = ChainMap()  # for each open block, the expressions named in it
        self._numbers = itertools.count()

    def line(self, text: str) -> None:
        self.lines.append("    " * (len(self._scopes.maps) - 1) + text)

    def let(self, expression: str) -> str:
        name = f"v{next(self._numbers)}"
        self.line(f"{name} = {expression}")
        return name

    def once(self, expression: str) -> str:
        """Names an index or a mask, which cannot change within a block, only the first time."""
        if not expression or expression.isidentifier():
            return expression
        if expression not in self._scopes:
            self._scopes[expression] = self.let(expression)
        return self._scopes[expression]

    def parameter(self, name: str) -> str:
        self.parameters[name] = None
        return name

    def size(self, number: int) -> str:
        """Sizes that change from call to call are arguments, so that their plans share kernels."""
        if not self.plan.recurrence.resizable or number in (0, 1):
            return str(number)
        return self.sizes.setdefault(number, f"size{len(self.sizes)}")

    @contextlib.contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.line(f"{head}:")
        self._scopes = self._scopes.new_child()
        yield
        self._scopes = self._scopes.parents

    @contextlib.contextmanager
    def loop(self, start: object, stop: object, step: object = 1, stages: int = 1) -> Iterator[str]:
        """With several `stages`, loads are issued that many turns ahead."""
        counter = f"i{next(self._numbers)}"
        if self.target.interpreted:  # its `range` fails on run-time bounds under NumPy 2.4
            self.line(f"{counter} = tl.program_id(0) * 0 + {start}")
            with self.block(f"while {counter} < {stop}"):
                yield counter
                self.line(f"{counter} += {step}")
        else:
            with self.block(f"for {counter} in tl.range({start}, {stop}, {step}, num_stages={stages})"):
                yield counter

    def own_rows(self) -> str:
        first = "tl.program_id(0).to(tl.int64)"
        return first if self.rows == 1 else f"{first} * {self.rows} + tl.arange(0, {self.rows})"

    def find_sequences(self, numbers: str, present: str = "b < batch") -> None:
        self.line(f"b = {numbers}")
        self.line(f"present = {present}")
        self.line("length = tl.load(lengths + b, mask=present, other=0)")

    def find_step(self, done: str) -> None:
        self.line(f"t = tl.where(reverse != 0, steps - 1 - {done}, {done}).to(tl.int64)")
        self.line("active = t < length")

    def by_row(self, expression: str, rank: int) -> str:
        return self.once(expression + ("" if self.rows == 1 else subscript([True, *[False] * rank])))

    def axis(self, position: int, rank: int, tile: int, size: int, first: str = "", reach: int = 0) -> Axis:
        """A tile that begins at `first`. All the tiles of the axis together `reach` so far."""
        indices = f"tl.arange(0, {tile}){subscript(each == position for each in range(-1, rank))}"
        indices = self.once(f"{first} + {indices}" if first else indices)
        is_exact = size == (reach or tile) and not self.plan.recurrence.resizable
        return Axis(indices, "" if is_exact else self.once(f"{indices} < {self.size(size)}"))

    def _row_start(self, buffer: Buffer, plane: str) -> str:
        if buffer.space == "input":
            step, row = (self.parameter(f"{buffer}_{axis}_stride") for axis in ("step", "row"))
            return f"t * {step} + b * {row}"
        number = {"step": "b", "state": f"{plane} * batch + b"}.get(buffer.space, "t * batch + b")
        return f"{self.once(number)} * {self.size(buffer.width)}"

    def address(self, place: Place, axes: Sequence[Axis], plane: str = "0") -> str:
        """States have two planes, so that one can be written while the other is read."""
        terms = [self.parameter(str(place.buffer))]
        if place.buffer.space != "parameter":
            terms.append(self.by_row(self.once(self._row_start(place.buffer, plane)), len(axes)))
        along = [
            axis.indices if stride == 1 else self.once(f"{axis.indices} * {self.size(stride)}")
            for axis, stride in zip(axes, place.view.strides, strict=True)
            if stride
        ]
        along = along or [self.once(f"tl.zeros({(1,) * (1 + len(axes))}, tl.int32)")]
        return " + ".join([*terms, *[self.size(place.start)] * bool(place.start), *along])

    def mask(self, rows: str, place: Place, axes: Sequence[Axis]) -> str:
        reached = [axis.exist for axis, stride in zip(axes, place.view.strides, strict=True) if stride]
        return self.once(all_of([rows and self.by_row(rows, len(axes)), *reached]))

    def load(self, place: Place, axes: Sequence[Axis], plane: str = "0", shift: str = "") -> str:
        rows = {"parameter": "", "state": "present"}.get(place.buffer.space, "active")
        mask = self.mask(rows, place, axes)
        options = f", mask={mask}, other=0.0" if mask else ""
        return self.let(f"tl.load({self.address(place, axes, plane)}{shift}{options})")

    def store(
        self, place: Place, axes: Sequence[Axis], value: str, plane: str = "0", shift: str = ""
    ) -> None:
        """Padding becomes zero, so that the large products outside the loop can run over it."""
        if place.buffer.space != "state":
            value = f"tl.where({self.by_row('active', len(axes))}, {value}, 0.0)"
        address = self.address(place, axes, plane) + shift
        self.line(f"tl.store({address}, {value}, mask={self.mask('present', place, axes)})")

    def load_matrix(self, product: Product, summed: Axis, result: Axis, corner: tuple[int, int]) -> str:
        """Both axes are those of flat sweeps, and count from the `corner` of the matrix."""
        width = self.plan.sizes(product)[1]
        start = f"{self.parameter(matrix_name(product))} + {self.size(corner[0] * width + corner[1])}"
        address = f"{start} + tl.trans({summed.indices}).to(tl.int64) * {self.size(width)} + {result.indices}"
        mask = all_of([summed.exist and f"tl.trans({summed.exist})", result.exist])
        return self.let(f"tl.load({address}{f', mask={mask}, other=0.0' if mask else ''})")

    def factor(self, rows: str) -> str:
        """A product's left factor, in the products' precision."""
        if self.target.precision == "tf32":
            return self.let(f"round_to_tf32({rows})")
        return self.let(f"{rows}.to(tl.{element_type('matrix', self.target)})")

    def add_product(self, total: str, factor: str, matrix: str) -> None:
        if self.target.interpreted:  # its bfloat16 product is wrong
            factor, matrix = f"{factor}.to(tl.float32)", f"{matrix}.to(tl.float32)"
        precision = "ieee" if self.target.precision == "float32" else "tf32"
        self.line(f'{total} = tl.dot({factor}, {matrix}, {total}, input_precision="{precision}")')

    def source(self, programs: int = 1, warps: int = 4) -> Source:
        parameters, sizes = tuple(self.parameters), tuple(self.sizes)
        return Source(
            function(parameters, self.lines, len(sizes)),
            parameters,
            self.rows,
            programs,
            warps,
            sizes,
            self.fuses_additions,
        )
