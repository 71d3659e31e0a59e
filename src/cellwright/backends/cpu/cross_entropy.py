"""An output layer and its cross-entropy, a block of classes at a time.

Each thread has its own classes. A block's logits lie class by class, with the examples along the
vectors: the large weight matrix is then never packed, and no thread waits for another.
"""

from __future__ import annotations

import contextlib
import functools
from array import array
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from torch import Tensor

from cellwright.backends.cpu import jit, memory, products, threads
from cellwright.backends.cpu.arithmetic import exp
from cellwright.backends.cpu.builder import Floats, Function, Int, Pointer
from cellwright.backends.cpu.precisions import Precision
from cellwright.backends.cpu.products import LINE, padded
from cellwright.backends.cpu.programs import Variant
from cellwright.backends.cpu.target import Target

_BLOCK = 120  # classes
_MAX_CHUNK = 448  # examples
_MAX_KEPT_LOGITS = 1 << 26  # beyond this the backward pass computes them again
_LOWEST = -3e38  # finite, so that classes whose bias is minus infinity give no NaN


class _Arguments(NamedTuple):
    entry: Any
    hidden: Any
    weight: Any
    bias: Any
    targets: Any
    logits: Any  # without the bias, by chunk and then class; null if they are not kept
    scratch: Any
    # Forward: each thread's largest logit and sum of exponentials, and the target's logit.
    # Backward: the log of the softmax's denominator, and the gradient of the loss.
    first: Any
    second: Any
    chosen: Any
    of_hidden: Any  # one sum for each thread
    of_weight: Any
    of_bias: Any
    examples: Any
    width: Any
    classes: Any
    chunk: Any
    parts: Any
    part_floats: Any


def _regions(chunk: Any, width: Any) -> dict[str, Any]:
    """Offsets in a thread's scratch, as numbers or as kernel values."""
    block, packed = _BLOCK * (chunk | LINE), chunk * padded(width)
    return {"block": 0, "turned": block, "straight": block + packed, "products": block + 2 * packed}


class CrossEntropy:
    """`tensors` are hidden, weight, bias and the int64 targets: contiguous, rightly shaped and not empty."""

    def __init__(self, variant: Variant) -> None:
        self.target, self.precision = variant
        threads.runtime(self.target)  # so that a launch has nothing left to build
        imports = {name: products.runtime(*variant)[name] for name in products.EXPORTS}
        emit = functools.partial(emit_module, *variant)
        self.library = jit.load(
            f"cross-entropy {self.precision.name}", emit, self.target, ["forward", "backward"], imports
        )

    def forward(self, tensors: tuple[Tensor, ...], keep: bool) -> tuple[Tensor, Tensor, Tensor | None]:
        """The targets' logits, the log of each softmax's denominator, and the logits if they are kept."""
        (examples, _), classes = tensors[0].shape, len(tensors[1])
        chunk, parts = self._divide(tensors)
        floats = -(-examples // chunk) * classes * (chunk | LINE)
        logits = memory.borrow(floats) if keep and floats <= _MAX_KEPT_LOGITS else None
        largest, total = (memory.allocate(parts, padded(examples)).fill_(value) for value in (_LOWEST, 0))
        chosen = memory.allocate(examples).zero_()
        self._launch("forward", tensors, logits, parts, [largest, total, chosen, None, None, None])
        return chosen, torch.logsumexp(total.log_().add_(largest), 0)[:examples], logits

    def backward(
        self, tensors: tuple[Tensor, ...], log_total: Tensor, logits: Tensor | None, gradient: Tensor
    ) -> list[Tensor]:
        """The gradients of hidden, weight and bias."""
        hidden, weight, bias, _ = tensors
        parts = self._divide(tensors)[1]
        results = [
            memory.allocate(parts, *hidden.shape),
            memory.allocate(*weight.shape),
            torch.zeros_like(bias),
        ]
        self._launch("backward", tensors, logits, parts, [log_total, gradient, None, *results])
        return [results[0].sum(0), *results[1:]]

    @staticmethod
    def _divide(tensors: tuple[Tensor, ...]) -> tuple[int, int]:
        examples = len(tensors[0])
        chunks = -(-examples // _MAX_CHUNK)
        return padded(-(-examples // chunks)), min(threads.available(), -(-len(tensors[1]) // 24))

    def _launch(
        self, name: str, tensors: tuple[Tensor, ...], logits: Tensor | None, parts: int, others: list
    ) -> None:
        (examples, width), classes, chunk = tensors[0].shape, len(tensors[1]), self._divide(tensors)[0]
        narrowed = products.multiply_scratch(_BLOCK, max(width, chunk), self.precision)
        floats = _regions(chunk, width)["products"] + max(
            narrowed, products.outer_scratch(_BLOCK, chunk, self.precision)
        )
        scratch = memory.scratch(parts * floats)
        addresses = [0 if t is None else t.data_ptr() for t in (*tensors, logits, scratch, *others)]
        arguments = array(
            "q", [self.library[name], *addresses, examples, width, classes, chunk, parts, floats]
        )
        threads.launch(threads.Entry(self.library[name]), arguments.buffer_info()[0], parts, self.target)


def emit_module(target: Target, precision: Precision) -> ir.Module:
    module = ir.Module("cross-entropy")
    for name in "forward", "backward":
        with Function(module, name, "pii") as code, threads.flushing_denormals(code, target):
            getattr(_Emitter(code, target.lanes), name)()
    return module


class _Emitter:
    def __init__(self, code: Function, lanes: int) -> None:
        self.code, self.lanes = code, lanes
        self.given = code.read_fields(_Arguments, addresses=_Arguments._fields.index("examples"))
        self.stride = self.given.chunk | LINE

    @contextlib.contextmanager
    def _chunks(self) -> Iterator[None]:
        code, given, (_, thread, thread_count) = self.code, self.given, self.code.args
        with (
            code.loop(thread, given.parts, thread_count) as self.part,
            code.loop(0, given.examples, given.chunk) as self.start,
        ):
            own = given.scratch + self.part * given.part_floats
            self.scratch = {name: own + offset for name, offset in _regions(given.chunk, given.width).items()}
            self.count = (given.examples - self.start).at_most(given.chunk)
            self.hidden = given.hidden + self.start * given.width
            yield

    @contextlib.contextmanager
    def _blocks(self) -> Iterator[Int]:
        """Yields how many classes this thread has done of the chunk."""
        given = self.given
        low, high = given.classes.share(self.part, given.parts)
        with self.code.loop(low, high, _BLOCK) as self.first_class:
            self.size = (high - self.first_class).at_most(_BLOCK)
            self.weight = given.weight + self.first_class * given.width
            kept = given.logits + (self.start // given.chunk * given.classes + self.first_class) * self.stride
            self.logits = given.logits.is_set().select(kept, self.scratch["block"])
            self.next_logits = (
                self.logits + _BLOCK * self.stride,
                given.logits.is_set().select(_BLOCK * self.stride, 0),
            )
            yield self.first_class - low

    def _pack_turned(self) -> None:
        width = self.given.width
        self.code.call("pack", self.scratch["turned"], self.hidden, width, width, self.count, 1, 0, 1)

    def _compute_logits(self) -> None:
        width = self.given.width
        factors = self.logits, self.stride, self.stride, self.weight, width, self.scratch["turned"], 0
        self.code.call(
            "multiply",
            *factors,
            self.size,
            self.count,
            width,
            0,
            *self.next_logits,
            self.scratch["products"],
            0,
            1,
        )

    def _logit(self, row: Int, example: Int, lanes: int) -> Floats:
        bias = (self.given.bias + self.first_class + row).load(1).splat(lanes)
        return (self.logits + row * self.stride + example).load(lanes) + bias

    @contextlib.contextmanager
    def _targets(self) -> Iterator[tuple[Int, Int]]:
        """The block's rows and the chunk's examples where the class is the target."""
        with self.code.loop(0, self.count) as example:
            row = self.given.targets.index_at(self.start + example) - self.first_class
            with self.code.when((row >= 0) & (row < self.size)):
                yield row, example

    def forward(self) -> None:
        code, given, lanes = self.code, self.given, self.lanes
        with self._chunks():
            self._pack_turned()
            with self._blocks():
                self._compute_logits()
                with self._targets() as (row, example):
                    (given.chosen + self.start + example).store(self._logit(row, example, 1))
                with code.loop(0, self.count, lanes) as example:
                    place = self.part * padded(given.examples) + self.start + example
                    before = (given.first + place).load(lanes)
                    largest = code.variable(before)
                    with code.loop(0, self.size) as row:
                        largest.set(largest.get().at_least(self._logit(row, example, lanes)))
                    total = code.variable(code.floats(0, lanes))
                    with code.loop(0, self.size) as row:
                        total.set(total.get() + exp(self._logit(row, example, lanes) - largest.get()))
                    (given.first + place).store(largest.get())
                    earlier = (given.second + place).load(lanes) * exp(before - largest.get())
                    (given.second + place).store(earlier + total.get())

    def backward(self) -> None:
        code, given, width = self.code, self.given, self.given.width
        with self._chunks():
            block, straight, spare = (self.scratch[name] for name in ("block", "straight", "products"))
            code.call("pack", straight, self.hidden, width, self.count, width, 0, 0, 1)
            with code.when(~given.logits.is_set()):
                self._pack_turned()
            with self._blocks() as done:
                with code.when(~given.logits.is_set()):
                    self._compute_logits()
                self._differentiate(block)
                result = given.of_weight + self.first_class * width, width, width
                sizes = self.size, width, self.count, self.start.at_most(1)
                code.call(
                    "multiply",
                    *result,
                    block,
                    self.stride,
                    straight,
                    0,
                    *sizes,
                    *self.next_logits,
                    spare,
                    0,
                    1,
                )
                of_hidden = given.of_hidden + (self.part * given.examples + self.start) * width
                sizes = self.count, width, self.size, done.at_most(1)
                code.call(
                    "outer", of_hidden, width, block, self.stride, self.weight, width, *sizes, spare, 0, 1
                )

    def _differentiate(self, block: Pointer) -> None:
        """Writes the gradient of the block's logits, and adds its rows to the bias's."""
        code, given, lanes = self.code, self.given, self.lanes
        log_total, gradient, of_bias = (
            given.first + self.start,
            given.second + self.start,
            given.of_bias + self.first_class,
        )
        with code.loop(0, self.size) as row:
            total = code.variable(code.floats(0, lanes))
            with code.loop(0, self.count, lanes) as example:
                left = self.count - example
                share = exp(
                    (
                        self._logit(row, example, lanes) - (log_total + example).load_first(lanes, left)
                    ).at_most(0)
                )
                share *= (gradient + example).load_first(lanes, left)
                (block + row * self.stride + example).store(share)
                total.set(total.get() + share)
            (of_bias + row).store((of_bias + row).load(1) + total.get().fold(Floats.__add__))
        with self._targets() as (row, example):
            for place in block + row * self.stride + example, of_bias + row:
                place.store(place.load(1) - (gradient + example).load(1))
