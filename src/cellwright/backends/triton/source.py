"""Writes Triton source: what the three skeletons share.

Every value is two-dimensional: (rows, units), or (rows, 1) for one number a row. A kernel defines `t` and
`b` for its rows, `present` for those within the batch and `active` for those within their length.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from cellwright.backends.triton.target import Target
from cellwright.compiler.graph import REDUCTIONS, Node
from cellwright.compiler.plan import Buffer, Place, Plan, Product, Sweep

MIN_DOT = 16  # tl.dot takes no smaller axis

_EXPRESSIONS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "tl.div_rn({}, {})",  # `/` is approximate, which `floor` and `%` would magnify
    "neg": "-{}",
    "detach": "{}",
    "broadcast": "{}",
    **{op: f"tl.{op}({{}})" for op in ("abs", "floor", "exp", "log", "erf", "sin", "cos")},
    **{op: f"{op}({{}})" for op in ("expm1", "log1p", "tanh", "atan")},
    "sqrt": "tl.sqrt_rn({})",
    "relu": "tl.where({0} < 0, 0.0, {0})",
    "sigmoid": "1 / (1 + tl.exp(-{}))",
    "round": "round_to_even({})",
    "pow": "power({}, {})",
    "maximum": "maximum({}, {})",
    "minimum": "-maximum(-{}, -{})",
    "lt": "({} < {}).to(tl.float32)",
    "le": "({} <= {}).to(tl.float32)",
    "eq": "({} == {}).to(tl.float32)",
    "where": "tl.where({} != 0, {}, {})",
}
# How two partial results combine, and the value that changes nothing.
_PARTIALS = {"sum": ("{} + {}", "0.0"), "max": ("maximum({}, {})", 'float("-inf")')}


class Source(NamedTuple):
    """A function named `kernel`. Its grid is rows by `programs`."""

    text: str
    parameters: tuple[str, ...]
    rows: int  # in each program
    programs: int = 1
    warps: int = 4
    fills_registers: bool = False

    @property
    def options(self) -> dict[str, int]:
        """Unless told that it may use every register, ptxas can spill nearly all of a large kernel."""
        registers = {"maxnreg": 255} if self.fills_registers and not torch.version.hip else {}
        return {"num_warps": self.warps, **registers}


class Units(NamedTuple):
    """Some of a sweep's units, from `start` on: expressions for their numbers and for which of them exist."""

    numbers: str = "0"
    exist: str = ""
    start: int = 0

    def and_(self, rows: str) -> str:
        return f"{rows} & {self.exist}" if self.exist else rows


ONE = Units()


def power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()


def name_of(buffer: Buffer) -> str:
    return f"{buffer.space}{buffer.index}"


def matrix_name(product: Product) -> str:
    """Of the matrix laid out as (summed axis, result) in the products' dtype."""
    return f"matrix{product.operand}{'_t' * product.transposed}"


def reductions_of(sweep: Sweep) -> list[Node]:
    return [node for node in sweep.nodes() if node.op in REDUCTIONS and node not in sweep.loads]


def is_number(parameter: str) -> bool:
    return parameter in ("steps", "batch", "reverse", "offset") or parameter.endswith("_stride")


def element_type(parameter: str, target: Target) -> str:
    if parameter.startswith("matrix"):
        return str(target.dtype).removeprefix("torch.")
    return "int64" if parameter in ("lengths", "table") else "float32"


def function(parameters: tuple[str, ...], body: list[str]) -> str:
    """Sizes are not specialised on, so that a new length never compiles again."""
    fixed = [name for name in parameters if name in ("steps", "batch", "reverse", "offset")]
    head = [f"@triton.jit(do_not_specialize={fixed})", f"def kernel({', '.join(parameters)}):"]
    return "\n".join(head + [f"    {line}" for line in body]) + "\n"


class Writer:
    def __init__(self, plan: Plan, target: Target, rows: int) -> None:
        self.plan, self.target, self.rows = plan, target, rows
        self.lines: list[str] = []
        self.parameters = dict.fromkeys(["steps", "batch", "reverse", "lengths"])
        self._depth, self._numbers = 0, itertools.count()

    def line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text)

    def let(self, expression: str) -> str:
        name = f"v{next(self._numbers)}"
        self.line(f"{name} = {expression}")
        return name

    def parameter(self, name: str) -> str:
        self.parameters[name] = None
        return name

    @contextlib.contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.line(f"{head}:")
        self._depth += 1
        yield
        self._depth -= 1

    @contextlib.contextmanager
    def loop(self, start: object, stop: object, step: object = 1, stages: int | None = None) -> Iterator[str]:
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
        return f"tl.program_id(0).to(tl.int64) * {self.rows} + tl.arange(0, {self.rows})[:, None]"

    def find_sequences(self, numbers: str, present: str = "b < batch") -> None:
        self.line(f"b = {numbers}")
        self.line(f"present = {present}")
        self.line("length = tl.load(lengths + b, mask=present, other=0)")

    def find_step(self, done: str) -> None:
        self.line(f"t = tl.where(reverse != 0, steps - 1 - {done}, {done}).to(tl.int64)")
        self.line("active = t < length")

    def address(self, place: Place, units: Units, plane: str = "0") -> str:
        """States have two planes, so that one can be written while the other is read."""
        buffer, column = place.buffer, f"({place.start + units.start} + {units.numbers})"
        name = self.parameter(name_of(buffer))
        if buffer.space == "input":
            strides = self.parameter(f"{name}_step_stride"), self.parameter(f"{name}_row_stride")
            return f"{name} + t * {strides[0]} + b * {strides[1]} + {column}"
        if buffer.space == "vector":
            return f"{name} + tl.zeros((1, 1), tl.int32) + {column}"
        row = {"step": "b", "state": f"({plane} * batch + b)"}.get(buffer.space, "(t * batch + b)")
        return f"{name} + {row} * {buffer.width} + {column}"

    def load(self, place: Place, units: Units, plane: str = "0") -> str:
        rows = {"vector": "", "state": "present"}.get(place.buffer.space, "active")
        mask = units.and_(rows) if rows else units.exist
        options = f", mask={mask}, other=0.0" if mask else ""
        return self.let(f"tl.load({self.address(place, units, plane)}{options})")

    def store(self, place: Place, units: Units, value: str, plane: str = "0") -> None:
        """Padding becomes zero, so that the large products outside the loop can run over it."""
        if place.buffer.space != "state":
            value = f"tl.where(active, {value}, 0.0)"
        self.line(f"tl.store({self.address(place, units, plane)}, {value}, mask={units.and_('present')})")

    def evaluate(
        self, sweep: Sweep, wide: bool, values: dict[Node, str], load: Callable[[Place], str]
    ) -> None:
        """Adds to `values` the sweep's wide nodes, or else its numbers but for its own reductions."""
        for node in sweep.nodes():
            if (node.width > 1) != wide:
                continue
            if node in sweep.loads:
                values[node] = load(sweep.loads[node])
            elif node.op == "constant":
                values[node] = self.let(f'tl.full((1, 1), float("{node.attr}"), tl.float32)')
            elif node.op not in REDUCTIONS:
                values[node] = self.let(_EXPRESSIONS[node.op].format(*(values[arg] for arg in node.args)))

    def start_reductions(self, sweep: Sweep, values: dict[Node, str]) -> None:
        for node in reductions_of(sweep):
            values[node] = self.let(f"tl.full(({self.rows}, 1), {_PARTIALS[node.op][1]}, tl.float32)")

    def reduce(self, sweep: Sweep, units: Units, values: dict[Node, str]) -> None:
        for node in reductions_of(sweep):
            combine, neutral = _PARTIALS[node.op]
            part = f"row_{node.op}(tl.where({units.and_('active')}, {values[node.args[0]]}, {neutral}))"
            self.line(f"{values[node]} = {combine.format(values[node], part)}")

    def load_matrix(self, product: Product, summed: Units, result: Units) -> str:
        rows = f"({summed.start} + tl.trans({summed.numbers}).to(tl.int64)) * {self.plan.sizes(product)[1]}"
        address = f"{self.parameter(matrix_name(product))} + {rows} + ({result.start} + {result.numbers})"
        return self.let(f"tl.load({address}, mask=tl.trans({summed.exist}) & {result.exist}, other=0.0)")

    def add_product(self, total: str, rows: str, matrix: str) -> None:
        rows = f"{rows}.to(tl.{element_type('matrix', self.target)})"
        if self.target.interpreted:  # its bfloat16 product is wrong
            rows, matrix = f"{rows}.to(tl.float32)", f"{matrix}.to(tl.float32)"
        precision = "ieee" if self.target.precision == "float32" else "tf32"
        self.line(f'{total} = tl.dot({rows}, {matrix}, {total}, input_precision="{precision}")')

    def source(self, programs: int = 1, warps: int = 4) -> Source:
        parameters = tuple(self.parameters)
        return Source(function(parameters, self.lines), parameters, self.rows, programs, warps)
