"""A thin layer over llvmlite, so that an emitter reads like the kernel that it emits."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, Self, TypeVar

from llvmlite import ir

I32, I64, FLOAT, POINTER, VOID = (
    ir.IntType(32),
    ir.IntType(64),
    ir.FloatType(),
    ir.PointerType(),
    ir.VoidType(),
)


class Value:
    """An LLVM value that remembers the function being written."""

    def __init__(self, code: Function, value: Any) -> None:
        self.code, self.value = code, value

    def _like(self, other: Value | float) -> Any:
        if isinstance(other, Value):
            return other.value
        return ir.Constant(self.value.type, int(other) if isinstance(other, int) else other)

    def _binary(self, name: str, other: Value | float, **options: Any) -> Self:
        return type(self)(self.code, getattr(self.code.ir, name)(self.value, self._like(other), **options))

    def same(self, other: Self | float) -> Self:
        """A number as a value of this type."""
        return type(self)(self.code, self._like(other))


class Condition(Value):
    def __and__(self, other: Condition) -> Condition:
        return self._binary("and_", other)

    def __or__(self, other: Condition) -> Condition:
        return self._binary("or_", other)

    def __invert__(self) -> Condition:
        return Condition(self.code, self.code.ir.not_(self.value))

    def select(self, chosen: V | float, otherwise: V | float) -> V:
        model: Any = chosen if isinstance(chosen, Value) else otherwise
        return type(model)(
            self.code, self.code.ir.select(self.value, model._like(chosen), model._like(otherwise))
        )


V = TypeVar("V", bound=Value)


class Number(Value):
    """What integers and floats share."""

    _OPS: tuple[str, str, str]

    def _compare(self, op: str, other: Self | float) -> Condition:
        raise NotImplementedError

    def __add__(self, other: Self | float) -> Self:
        return self._binary(self._OPS[0], other)

    def __sub__(self, other: Self | float) -> Self:
        return self._binary(self._OPS[1], other)

    def __mul__(self, other: Self | float) -> Self:
        return self._binary(self._OPS[2], other)

    def __radd__(self, other: float) -> Self:
        return self + other

    def __rmul__(self, other: float) -> Self:
        return self * other

    def __rsub__(self, other: float) -> Self:
        return self.same(other) - self

    def __lt__(self, other: Self | float) -> Condition:
        return self._compare("<", other)

    def __le__(self, other: Self | float) -> Condition:
        return self._compare("<=", other)

    def __gt__(self, other: Self | float) -> Condition:
        return self._compare(">", other)

    def __ge__(self, other: Self | float) -> Condition:
        return self._compare(">=", other)

    def equals(self, other: Self | float) -> Condition:
        return self._compare("==", other)

    def at_most(self, limit: Self | float) -> Self:
        """NaN stays NaN."""
        return (self > limit).select(limit, self)

    def at_least(self, limit: Self | float) -> Self:
        return (self < limit).select(limit, self)


class Int(Number):
    """A 64-bit index, or a vector of 32-bit integers. Indices are never negative where they are divided."""

    _OPS = "add", "sub", "mul"

    def _compare(self, op: str, other: Int | float) -> Condition:
        return Condition(self.code, self.code.ir.icmp_signed(op, self.value, self._like(other)))

    def __floordiv__(self, other: Int | int) -> Int:
        return self._binary("udiv", other)

    def __mod__(self, other: Int | int) -> Int:
        return self._binary("urem", other)

    def __and__(self, other: Int | int) -> Int:
        return self._binary("and_", other)

    def __or__(self, other: Int | int) -> Int:
        return self._binary("or_", other)

    def __lshift__(self, bits: int) -> Int:
        return self._binary("shl", bits)

    def __rshift__(self, bits: int) -> Int:
        return self._binary("ashr", bits)

    def ceil_div(self, other: Int | int) -> Int:
        return (self + other - 1) // other

    def share(self, part: Int, parts: Int) -> tuple[Int, Int]:
        """The start and end of one of `parts` nearly equal ranges; the longer ones come first."""
        size, extra = self // parts, self % parts
        return part * size + part.at_most(extra), (part + 1) * size + (part + 1).at_most(extra)

    def as_floats(self) -> Floats:
        """The same bits."""
        return Floats(
            self.code, self.code.ir.bitcast(self.value, ir.VectorType(FLOAT, self.value.type.count))
        )

    def to_floats(self) -> Floats:
        return Floats(self.code, self.code.ir.sitofp(self.value, ir.VectorType(FLOAT, self.value.type.count)))


class Floats(Number):
    """A vector of floats. Products and sums may fuse, but nothing is reordered: NaN and infinity survive."""

    _OPS = "fadd", "fsub", "fmul"
    condition: Condition | None = None  # if it is 1 where this holds, and 0 elsewhere

    @property
    def lanes(self) -> int:
        return self.value.type.count

    @property
    def number(self) -> Any:
        """What every lane holds, if it is a constant; else None."""
        return float(self.value.constant[0].constant) if isinstance(self.value, ir.Constant) else None

    def _binary(self, name: str, other: Value | float, **options: Any) -> Self:
        return super()._binary(name, other, flags=["contract"])

    def _compare(self, op: str, other: Floats | float) -> Condition:
        return Condition(self.code, self.code.ir.fcmp_ordered(op, self.value, self._like(other)))

    def __truediv__(self, other: Floats | float) -> Floats:
        return self._binary("fdiv", other)

    def __rtruediv__(self, other: float) -> Floats:
        return self.same(other) / self

    def __neg__(self) -> Floats:
        return Floats(self.code, self.code.ir.fneg(self.value))

    def is_nan(self) -> Condition:
        return Condition(self.code, self.code.ir.fcmp_unordered("uno", self.value, self.value))

    def intrinsic(self, name: str, *others: Floats | float) -> Floats:
        kind = self.value.type
        full_name = f"llvm.{name}.v{kind.count}{kind.element.intrinsic_name}"
        return Floats(
            self.code, self.code.call(full_name, self.value, *map(self._like, others), returns=kind)
        )

    def converted(self, element: Any) -> Floats:
        convert = self.code.ir.fptrunc if element == FLOAT else self.code.ir.fpext
        return Floats(self.code, convert(self.value, ir.VectorType(element, self.lanes)))

    def as_ints(self) -> Int:
        """The same bits."""
        return Int(self.code, self.code.ir.bitcast(self.value, ir.VectorType(I32, self.lanes)))

    def shuffle(self, lanes: Sequence[int], other: Floats | float = 0.0) -> Floats:
        """Lanes by number; those of `other` follow this vector's."""
        mask = ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes))
        return Floats(self.code, self.code.ir.shuffle_vector(self.value, self._like(other), mask))

    def splat(self, lanes: int) -> Floats:
        return self.shuffle([0] * lanes)

    def resized(self, lanes: int, padding: float = 0.0) -> Floats:
        return (
            self if lanes == self.lanes else self.shuffle([min(i, self.lanes) for i in range(lanes)], padding)
        )

    def fold(self, combine: Callable[[Floats, Floats], Floats]) -> Floats:
        """Combines the lanes, a power of two in number, into one."""
        if self.lanes == 1:
            return self
        half = self.lanes // 2
        return combine(self.shuffle(range(half)), self.shuffle(range(half, self.lanes))).fold(combine)


def fold_each(vectors: list[Floats], combine: Callable[[Floats, Floats], Floats]) -> Floats:
    """One vector that holds the `fold` of each, from a tree that combines neighbouring lanes."""

    def joined_in_pairs(vectors: list[Floats]) -> list[Floats]:
        pairs = zip(vectors[::2], vectors[1::2], strict=False)
        return [low.shuffle(range(2 * low.lanes), high) for low, high in pairs] or vectors

    for _ in range(vectors[0].lanes.bit_length() - 1):
        pairs = joined_in_pairs(vectors)
        vectors = [combine(v.shuffle(range(0, v.lanes, 2)), v.shuffle(range(1, v.lanes, 2))) for v in pairs]
    while len(vectors) > 1:
        vectors = joined_in_pairs(vectors)
    return vectors[0]


class Pointer(Value):
    """An address. Offsets count floats and are 64-bit."""

    def __add__(self, floats: Int | int) -> Pointer:
        offset = self.code.index(floats).value
        return Pointer(self.code, self.code.ir.gep(self.value, [offset], source_etype=FLOAT))

    def is_set(self) -> Condition:
        return Condition(self.code, self.code.ir.icmp_unsigned("!=", self.value, ir.Constant(POINTER, None)))

    def index_at(self, position: Int | int) -> Int:
        """Reads from an array of 64-bit integers."""
        return Int(self.code, self.code.ir.load((self + position * 2).value, typ=I64, align=8))

    def pointer_at(self, position: Int | int) -> Pointer:
        return Pointer(self.code, self.code.ir.load((self + position * 2).value, typ=POINTER, align=8))

    def load(self, lanes: int) -> Floats:
        return Floats(self.code, self.code.ir.load(self.value, typ=ir.VectorType(FLOAT, lanes), align=4))

    def store(self, floats: Floats) -> None:
        self.code.ir.store(floats.value, self.value, align=4)

    def _lane_places(self, lanes: int, count: Int | int, stride: Int | int) -> list[Pointer]:
        """With a `count` that is not yet known, the lanes past it repeat the last one's place."""
        if isinstance(count, Int):
            return [self + (count - 1).at_most(lane) * stride for lane in range(lanes)]
        return [self + stride * lane for lane in range(count)]

    def load_strided(self, lanes: int, count: Int | int, stride: Int | int) -> Floats:
        vector = self.code.floats(0.0, lanes).value
        for lane, place in enumerate(self._lane_places(lanes, count, stride)):
            number = self.code.ir.load(place.value, typ=FLOAT, align=4)
            vector = self.code.ir.insert_element(vector, number, I32(lane))
        return Floats(self.code, vector)

    def store_strided(self, floats: Floats, count: Int | int, stride: Int | int) -> None:
        for lane, place in reversed(list(enumerate(self._lane_places(floats.lanes, count, stride)))):
            self.code.ir.store(self.code.ir.extract_element(floats.value, I32(lane)), place.value, align=4)

    def clear(self, floats: Int | int) -> None:
        self.code.call("llvm.memset.p0.i64", self, ir.IntType(8)(0), 4 * floats, ir.IntType(1)(0))

    def copy_from(self, source: Pointer, floats: Int | int) -> None:
        self.code.call("llvm.memcpy.p0.p0.i64", self, source, 4 * floats, ir.IntType(1)(0))

    def load_first(self, lanes: int, count: Int) -> Floats:
        """Touches only the first `count` lanes, which may be none; the others are zero."""
        result = self.code.variable(self.code.floats(0.0, lanes))
        with self.code.either(count >= lanes) as (whole, part):
            with whole:
                result.set(self.load(lanes))
            with part:
                result.set(self.load_masked(lanes, count))
        return result.get()

    def load_masked(self, lanes: int, count: Int) -> Floats:
        """As `load_first`, without a branch for a whole vector."""
        zero = self.code.floats(0.0, lanes).value
        args = self.value, I32(4), self.code.first_lanes(lanes, count).value, zero
        return Floats(self.code, self.code.call(f"llvm.masked.load.v{lanes}f32.p0", *args, returns=zero.type))

    def store_first(self, floats: Floats, count: Int) -> None:
        with self.code.either(count >= floats.lanes) as (whole, part):
            with whole:
                self.store(floats)
            with part:
                args = floats.value, self.value, I32(4), self.code.first_lanes(floats.lanes, count).value
                self.code.call(f"llvm.masked.store.v{floats.lanes}f32.p0", *args)

    def prefetch(self, to_write: bool = False) -> None:
        """Asks for the line in the second-level cache. Any address is safe."""
        self.code.call("llvm.prefetch.p0", self.value, I32(int(to_write)), I32(2), I32(1))


class Variable(Generic[V]):
    """A stack slot, which LLVM turns into a register."""

    def __init__(self, initial: V) -> None:
        self.model = initial
        self.slot = initial.code.stack(initial.value.type)
        self.set(initial)

    def get(self) -> V:
        return type(self.model)(
            self.model.code, self.model.code.ir.load(self.slot, typ=self.model.value.type)
        )

    def set(self, value: V) -> None:
        self.model.code.ir.store(value.value, self.slot)


class Function:
    """A function being written. `signature` has a letter for each argument: p for pointer, i for index."""

    def __init__(
        self, module: ir.Module, name: str, signature: str, *, returns: Any = VOID, private: bool = False
    ) -> None:
        kind = ir.FunctionType(returns, [POINTER if letter == "p" else I64 for letter in signature])
        self.function = ir.Function(module, kind, name)
        self.function.attributes.add("nounwind")
        self.function.attributes.add("noinline")
        if private:
            self.function.linkage = "internal"
        self.entry = ir.IRBuilder(self.function.append_basic_block("entry"))
        self.ir = ir.IRBuilder(self.function.append_basic_block("start"))
        self.entry.position_before(self.entry.branch(self.ir.block))
        self.args: list[Any] = [(Pointer if a.type == POINTER else Int)(self, a) for a in self.function.args]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if not self.ir.block.is_terminated:
            self.ir.ret_void()

    def read_fields(self, record: Any, addresses: int) -> Any:
        """A named tuple of the 64-bit words at the first argument. The first few are addresses."""
        words = self.args[0]
        return record(
            *((words.pointer_at if i < addresses else words.index_at)(i) for i in range(len(record._fields)))
        )

    def index(self, value: Int | int) -> Int:
        return value if isinstance(value, Int) else Int(self, I64(int(value)))

    def floats(self, value: float, lanes: int) -> Floats:
        return Floats(self, ir.Constant(ir.VectorType(FLOAT, lanes), value))

    def first_lanes(self, lanes: int, count: Int) -> Condition:
        limit = self.ir.trunc(count.at_most(lanes).at_least(0).value, I32)
        limits = Int(self, self.ir.bitcast(limit, ir.VectorType(I32, 1))).as_floats().splat(lanes)
        return limits.as_ints() > Int(self, ir.Constant(ir.VectorType(I32, lanes), list(range(lanes))))

    def stack(self, kind: Any) -> Any:
        slot = self.entry.alloca(kind)
        slot.type, slot.align = POINTER, 64
        return slot

    def scratch(self, floats: int) -> Pointer:
        return Pointer(self, self.stack(ir.ArrayType(FLOAT, floats)))

    def variable(self, initial: V) -> Variable[V]:
        return Variable(initial)

    def call(self, name: str, *args: Any, returns: Any = VOID) -> Any:
        """Calls a function by name, declaring it if this module does not have it."""
        values = [a.value if isinstance(a, Value) else I64(int(a)) if isinstance(a, int) else a for a in args]
        module = self.function.module
        if name not in module.globals:
            ir.Function(module, ir.FunctionType(returns, [value.type for value in values]), name)
        return self.ir.call(module.globals[name], values)

    def call_address(self, address: Pointer, *args: Value) -> None:
        kind = ir.FunctionType(VOID, [arg.value.type for arg in args])
        self.ir.call(
            self.ir.inttoptr(self.ir.ptrtoint(address.value, I64), kind.as_pointer()), [a.value for a in args]
        )

    def when(self, condition: Condition) -> Any:
        return self.ir.if_then(condition.value)

    def either(self, condition: Condition) -> Any:
        return self.ir.if_else(condition.value)

    @contextlib.contextmanager
    def repeat_while(self, condition: Callable[[], Condition]) -> Iterator[None]:
        test, body, done = (self.function.append_basic_block(name) for name in ("test", "body", "done"))
        self.ir.branch(test)
        self.ir.position_at_end(test)
        self.ir.cbranch(condition().value, body, done)
        self.ir.position_at_end(body)
        yield
        self.ir.branch(test)
        self.ir.position_at_end(done)

    @contextlib.contextmanager
    def loop(self, start: Int | int, stop: Int | int, step: Int | int = 1) -> Iterator[Int]:
        counter = self.variable(self.index(start))
        with self.repeat_while(lambda: counter.get() < stop):
            current = counter.get()
            yield current
            counter.set(current + step)

    def cases(self, key: Int, count: int) -> Iterator[int]:
        """A switch over 0 to `count`: the loop's body is written once for each case."""
        done = self.function.append_basic_block("done")
        switch = self.ir.switch(key.value, done)
        for case in range(count):
            self.ir.position_at_end(self.function.append_basic_block("case"))
            switch.add_case(I64(case), self.ir.block)
            yield case
            self.ir.branch(done)
        self.ir.position_at_end(done)
