"""Who takes part in a case."""

import importlib

from cellwright.bench.loop_problem import LoopProblem
from cellwright.bench.machine import avx2_is_forced
from cellwright.bench.problem import Contender, Problem, Unavailable
from cellwright.bench.suites import (
    CUDNN_LSTM,
    GENERATED,
    LOOP,
    MAPPED,
    ONNX_INT8,
    OURS,
    OURS_FLOAT32,
    STOCK_CELLS,
    TORCH_NN,
    WITHOUT_ONEDNN,
    Case,
)

_OPTIONAL = "jax", "jaxlib", "onnx", "onnxruntime", "openvino"
# JAX may be quicker if it saves a large state only now and then, or unrolls tiny steps.
_MATRIX_STATES = "selective-scan", "delta-net", "matrix-lstm", "rwkv"
_TINY_STEPS = "filter", "bucket"


def problem_of(case: Case) -> Problem | LoopProblem:
    return LoopProblem(case) if case.work == "loop" else Problem(case)


def entrants(case: Case) -> dict[str, str]:
    """Each contender's builder as "module.function": the modules of optional peers load only if used."""
    if case.work == "language model":
        return {OURS: "language_model.ours", TORCH_NN: "language_model.plain"}
    if case.work in MAPPED:
        return {OURS: "transforms.ours", LOOP: "transforms.loop"}
    if case.work in GENERATED:
        without_onednn = {WITHOUT_ONEDNN: "generation.stock_without_onednn"}
        return {OURS: "generation.ours", TORCH_NN: "generation.stock", **without_onednn}
    if case.work == "step":
        without_onednn = (
            {WITHOUT_ONEDNN: "on_torch.stock_steps_without_onednn"} if case.cell == "lstm" else {}
        )
        return {OURS: "on_torch.converted_steps", TORCH_NN: "on_torch.stock_steps", **without_onednn}
    if case.work == "loop" and case.device == "cuda":  # JAX would take minutes to compile them all
        return {OURS: "loop_problem.ours", LOOP: "loop_problem.loop"}
    if case.work == "loop":
        return {
            OURS: "loop_problem.ours",
            LOOP: "loop_problem.loop",
            "jax": "on_jax.loop",
            "jax checkpoint": "on_jax.checkpointed_loop",
            **({"jax chunked": "on_jax.chunked_loop"} if case.cell in _MATRIX_STATES else {}),
            **({"jax unrolled": "on_jax.unrolled_loop"} if case.cell in _TINY_STEPS else {}),
        }
    stock, streaming = case.cell in STOCK_CELLS, case.work == "streaming"
    autocast = case.work == "training" and case.precision == "bfloat16"
    served = stock and case.work != "training"
    scanned = not streaming and not autocast
    table = [
        (OURS, "on_torch.ours", True),
        (TORCH_NN, "on_torch.padded", stock),
        ("torch.nn packed", "on_torch.packed", stock and case.boundaries == "lengths"),
        ("torch.nn cast", "on_torch.cast_to_bfloat16", stock and autocast),
        ("torch.nn cell", "on_torch.stock_cell", stock and streaming),
        (LOOP, "on_torch.loop", not streaming),
        ("jax", "on_jax.scan", scanned),
        (
            "jax unrolled",
            "on_jax.unrolled_scan",
            scanned and (case.shape.batch == 1 or case.device == "cuda"),
        ),
        ("onnxruntime", "on_onnxruntime.in_float32", served),
        ("onnxruntime 1 thread", "on_onnxruntime.on_one_thread", served and case.shape.batch == 1),
        ("openvino", "on_openvino.in_float32", served),
        ("openvino 1 thread", "on_openvino.on_one_thread", served and case.shape.batch == 1),
        (ONNX_INT8, "on_onnxruntime.in_int8", served and case.precision == "int8"),
        (OURS_FLOAT32, "on_torch.ours_in_float32", autocast),
        (CUDNN_LSTM, "on_torch.plain_lstm", case.device == "cuda" and (not stock or bool(case.boundaries))),
    ]
    return {name: builder for name, builder, takes_part in table if takes_part}


def build(name: str, problem: Problem | LoopProblem) -> Contender:
    module, function = entrants(problem.case)[name].split(".")
    if module in ("on_onnxruntime", "on_openvino") and avx2_is_forced():
        raise Unavailable("it cannot be held to AVX2 throughout")
    try:
        return getattr(importlib.import_module(f"cellwright.bench.{module}"), function)(problem)
    except ModuleNotFoundError as error:
        if error.name not in _OPTIONAL:
            raise
        raise Unavailable(f"missing: {error.name} comes with pip install 'cellwright[bench]'") from error
