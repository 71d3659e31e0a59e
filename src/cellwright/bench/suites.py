"""What is measured, and against which targets. This module needs no torch."""

import itertools
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, get_args

OURS, FASTEST_PEER = "cellwright", "fastest peer"
TORCH_NN, LOOP, OURS_FLOAT32 = "torch.nn", "loop", "ours float32"
ONNX_INT8, CUDNN_LSTM = "onnxruntime int8", "cuDNN LSTM"
WITHOUT_ONEDNN = "torch.nn no oneDNN"

STOCK_CELLS = "rnn", "gru", "lstm"
OTHER_CELLS = "peephole", "cifg", "layer-norm", "indrnn", "sru", "user"

Mapped = Literal["ensemble inference", "ensemble training", "per-sample"]
Generated = Literal["characters", "words"]
Work = Literal[
    "training", "inference", "streaming", "step", "language model", "first call", "loop", Mapped, Generated
]
MAPPED, GENERATED = get_args(Mapped), get_args(Generated)
MEMBERS = 16  # of an ensemble
STEPWISE = "streaming", "step"  # one call of the layer for each step, and times are for one step


class Shape(NamedTuple):
    steps: int
    batch: int
    input_size: int = 0  # a loop has neither; its case names its sizes
    hidden_size: int = 0

    def __str__(self) -> str:
        return ",".join(str(size) for size in self if size)


CPU_SHAPES = (
    Shape(100, 1, 64, 128),
    Shape(784, 16, 1, 100),
    Shape(100, 32, 128, 128),
    Shape(35, 20, 200, 200),
    Shape(128, 64, 256, 256),
    Shape(35, 20, 650, 650),
)
STEP_SHAPES = Shape(100, 1, 24, 24), CPU_SHAPES[0], Shape(50, 1, 256, 256), Shape(20, 1, 640, 640)
CUDA_SHAPES = tuple(
    Shape(steps, batch, width, width)
    for steps, batch, width in itertools.product((256, 1024), (16, 64), (64, 256, 1024))
)


@dataclass(frozen=True)
class Case:
    cell: str
    shape: Shape
    work: Work = "training"
    precision: str = "float32"
    boundaries: Literal["lengths", "resets"] | None = None
    device: str = "cpu"
    sizes: tuple[tuple[str, int], ...] = ()  # any others, by name

    @property
    def name(self) -> str:
        if self.work in MAPPED + GENERATED:
            return f"{self.cell} {self.work}"
        layers = dict(self.sizes).get("num_layers", 1)
        return f"{self.cell} x{layers}" if layers > 1 else self.cell


@dataclass(frozen=True)
class Suite:
    title: str
    targets: dict[str, float]  # the geometric mean of the speed-up that we aim for, over each rival
    cells: tuple[str, ...] = STOCK_CELLS
    shapes: tuple[Shape, ...] = CPU_SHAPES
    work: Work = "training"
    precision: str = "float32"
    boundaries: Literal["lengths", "resets"] | None = None
    fixed: tuple[Case, ...] = ()  # in place of every cell at every shape
    sizes: tuple[tuple[tuple[str, int], ...], ...] = ((),)  # each gives a case of every cell and shape

    def cases(self, cells: Sequence[str], shapes: Sequence[Shape], device: str) -> list[Case]:
        """Chosen cells and shapes replace the suite's own, or else pick among its fixed cases."""
        if self.fixed:
            return [replace(case, device=device) for case in self.fixed if not cells or case.cell in cells]
        return [
            Case(cell, shape, self.work, self.precision, self.boundaries, device, sizes)
            for cell in cells or self.cells
            if cell not in LOOP_NAMES
            for sizes in self.sizes
            for shape in shapes or self.shapes
        ]


def _loop(name: str, steps: int, batch: int, **sizes: int) -> Case:
    return Case(name, Shape(steps, batch), "loop", sizes=tuple(sizes.items()))


_LOOPS = (
    _loop("selective-scan", 256, 8, width=256, memory=16),
    _loop("delta-net", 128, 4, heads=4, width=64),
    _loop("matrix-lstm", 128, 4, heads=4, width=64),
    _loop("rwkv", 128, 4, heads=4, width=64),
    _loop("additive-attention", 30, 32, width=256, source=30, words=1000),
    _loop("dot-attention", 30, 32, width=256, source=30),
    _loop("conv-lstm-2d", 10, 4, channels=32, height=32, width=32),
    _loop("conv-lstm-1d", 50, 8, channels=16, length=64),
    _loop("spiking", 100, 32, width=256),
    _loop("greedy-decoder", 30, 32, width=256, words=1000),
    _loop("forward-algorithm", 50, 32, states=100),
    _loop("viterbi", 50, 32, states=100),
    _loop("kalman", 200, 32, states=4, observed=2),
    _loop("runge-kutta", 100, 32, width=32),
    _loop("liquid", 32, 32, width=32),
    _loop("filter", 2048, 16, order=4),
    _loop("bucket", 730, 100),
    _loop("stepped-gru", 96, 32, width=64),
)
LOOP_NAMES = tuple(case.cell for case in _LOOPS)

_FIRST_CALL = Suite(
    "First training step in a fresh process", {}, ("gru", "lstm"), CPU_SHAPES[2:3], work="first call"
)

SUITES = {
    "cpu": {
        "loops": Suite("Training step, each kind of loop", {FASTEST_PEER: 3, LOOP: 15}, fixed=_LOOPS),
        "train": Suite("Training step", {FASTEST_PEER: 2.4}),
        "lengths": Suite("Training step, lengths from T/4 to T", {FASTEST_PEER: 3}, boundaries="lengths"),
        "resets": Suite("Training step with resets", {FASTEST_PEER: 3}, boundaries="resets"),
        "cells": Suite("Training step, other cells", {FASTEST_PEER: 3, LOOP: 4}, OTHER_CELLS),
        "inference": Suite("Inference, frozen", {FASTEST_PEER: 1.9}, work="inference"),
        "bfloat16": Suite(
            "Inference, frozen to bfloat16, beside float32 peers",
            {FASTEST_PEER: 2.5},
            work="inference",
            precision="bfloat16",
        ),
        "int8": Suite(
            "Inference, frozen to int8, beside float32 peers",
            {FASTEST_PEER: 2.5, ONNX_INT8: 1},
            work="inference",
            precision="int8",
        ),
        "autocast": Suite(
            "Training step under bfloat16 autocast",
            {FASTEST_PEER: 1, OURS_FLOAT32: 1.5},
            shapes=CPU_SHAPES[-2:],
            precision="bfloat16",
        ),
        "lm": Suite(
            "Whole training step of the language model zaremba-small",
            {FASTEST_PEER: 2},
            fixed=(Case("lstm", Shape(20, 20, 200, 200), "language model"),),
        ),
        "streaming": Suite(
            "One step a call, frozen, state passed on",
            {FASTEST_PEER: 1.5},
            shapes=STEP_SHAPES,
            work="streaming",
        ),
        "step": Suite(
            "One step a call of a converted torch.nn layer, state passed on",
            {TORCH_NN: 2, FASTEST_PEER: 2},
            shapes=STEP_SHAPES,
            work="step",
            sizes=tuple((("num_layers", layers),) for layers in (1, 2, 3)),
        ),
        "vmap": Suite(
            f"Under torch.func: ensembles of {MEMBERS} on one batch, and per-sample gradients",
            {LOOP: 5},
            fixed=tuple(
                Case(cell, shape, work)
                for work in MAPPED
                for cell in ("lstm", "user")
                for shape in (Shape(100, 8, 32, 64), CPU_SHAPES[2])
            ),
        ),
        "generate": Suite(
            "Sampling 200 tokens from a language model, of 65 characters or 10,000 words",
            {FASTEST_PEER: 3},
            fixed=(
                Case("lstm", Shape(200, 1, 64, 256), "characters", sizes=(("num_layers", 2),)),
                Case("lstm", Shape(200, 1, 256, 256), "words"),
            ),
        ),
        "compile": _FIRST_CALL,
    },
    "cuda": {
        "loops": Suite("Training step, each kind of loop", {LOOP: 10}, fixed=_LOOPS),
        "train": Suite("Training step", {TORCH_NN: 1}, ("gru", "lstm"), CUDA_SHAPES),
        "resets": Suite(
            "Training step with resets",
            {LOOP: 10, "jax": 2, CUDNN_LSTM: 1 / 1.5},
            ("lstm",),
            CUDA_SHAPES,
            boundaries="resets",
        ),
        "cells": Suite(
            "Training step, other cells",
            {LOOP: 10, "jax": 2, CUDNN_LSTM: 1 / 1.5},
            ("peephole", "cifg", "layer-norm", "user"),
            CUDA_SHAPES,
        ),
        "elementwise": Suite(
            "Training step, element-wise recurrences", {CUDNN_LSTM: 10}, ("indrnn", "sru"), CUDA_SHAPES[6:]
        ),
        "compile": _FIRST_CALL,
    },
}


def random_shapes(count: int, seed: int) -> list[Shape]:
    """Log-uniform sizes, so most widths fill no whole number of vectors. None outweighs the fixed shapes."""
    draw = random.Random(seed)
    limit = max(map(_size, CPU_SHAPES))
    shapes: list[Shape] = []
    while len(shapes) < count:
        ranges = (10, 1000), (1, 128), (4, 512), (16, 768)
        shape = Shape(*(round(math.exp(draw.uniform(math.log(low), math.log(high)))) for low, high in ranges))
        if _size(shape) <= limit:
            shapes.append(shape)
    return shapes


def _size(shape: Shape) -> int:
    return shape.steps * shape.batch * shape.hidden_size * (shape.input_size + shape.hidden_size)
