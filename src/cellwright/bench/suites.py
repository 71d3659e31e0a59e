"""What is measured, and against which targets. This module needs no torch."""

import itertools
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

OURS, FASTEST_PEER = "cellwright", "fastest peer"
TORCH_NN, LOOP, OURS_FLOAT32 = "torch.nn", "loop", "ours float32"
ONNX_INT8, CUDNN_LSTM = "onnxruntime int8", "cuDNN LSTM"

STOCK_CELLS = "rnn", "gru", "lstm"
OTHER_CELLS = "peephole", "cifg", "layer-norm", "indrnn", "sru", "user"

Work = Literal["training", "inference", "streaming", "language model", "first call"]


class Shape(NamedTuple):
    steps: int
    batch: int
    input_size: int
    hidden_size: int

    def __str__(self) -> str:
        return ",".join(map(str, self))


CPU_SHAPES = (
    Shape(100, 1, 64, 128),
    Shape(784, 16, 1, 100),
    Shape(100, 32, 128, 128),
    Shape(35, 20, 200, 200),
    Shape(128, 64, 256, 256),
    Shape(35, 20, 650, 650),
)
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


@dataclass(frozen=True)
class Suite:
    title: str
    targets: dict[str, float]  # the geometric mean of the speed-up that we aim for, over each rival
    cells: tuple[str, ...] = STOCK_CELLS
    shapes: tuple[Shape, ...] = CPU_SHAPES
    work: Work = "training"
    precision: str = "float32"
    boundaries: Literal["lengths", "resets"] | None = None

    def cases(self, cells: Sequence[str], shapes: Sequence[Shape], device: str) -> list[Case]:
        """Chosen cells and shapes replace the suite's own, except in the language model."""
        if self.work == "language model":
            cells, shapes = (), ()
        return [
            Case(cell, shape, self.work, self.precision, self.boundaries, device)
            for cell in cells or self.cells
            for shape in shapes or self.shapes
        ]


_FIRST_CALL = Suite(
    "First training step in a fresh process", {}, ("gru", "lstm"), CPU_SHAPES[2:3], work="first call"
)

SUITES = {
    "cpu": {
        "train": Suite("Training step", {FASTEST_PEER: 2}),
        "lengths": Suite("Training step, lengths from T/4 to T", {FASTEST_PEER: 3}, boundaries="lengths"),
        "resets": Suite("Training step with resets", {FASTEST_PEER: 3}, boundaries="resets"),
        "cells": Suite("Training step, other cells", {FASTEST_PEER: 3, LOOP: 4}, OTHER_CELLS),
        "inference": Suite("Inference, frozen", {FASTEST_PEER: 1.5}, work="inference"),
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
            ("lstm",),
            (Shape(20, 20, 200, 200),),
            work="language model",
        ),
        "streaming": Suite(
            "One step a call, frozen, state passed on",
            {FASTEST_PEER: 1},
            ("lstm",),
            CPU_SHAPES[:1],
            "streaming",
        ),
        "compile": _FIRST_CALL,
    },
    "cuda": {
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
