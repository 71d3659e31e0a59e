"""Triton's real compiler, for three generations of GPU, through the stand-in driver of `triton_builds.py`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from loop_catalogue import LOOPS

pytest.importorskip("triton")

pytestmark = [pytest.mark.slow, pytest.mark.subprocess]
TESTS = Path(__file__).parents[2]
SHARED_KIB = {80: 163, 86: 99, 90: 227}

# The skeleton of the forward pass. Each kind of loop is built for one of the GPUs, at the benchmark's sizes.
CASES = {
    80: {
        "selective-scan::tf32": "per-sequence",
        "rwkv::tf32": "per-sequence",
        "conv-lstm-1d::tf32": "unfused",
        "greedy-decoder::tf32": "stepwise",
        "viterbi::tf32": "per-sequence",
        "filter::tf32": "per-sequence",
        "sru-no-bias:1024:tf32": "element-wise",
        "every-primitive:40:float32": "per-sequence",
        "lstm-vanilla:32:float32": "resident",
        "lstm-cifg:128:bfloat16": "resident",
        "lstm-np:256:tf32": "stepwise",
    },
    86: {
        "matrix-lstm::tf32": "per-sequence",
        "dot-attention::tf32": "stepwise",
        "spiking::tf32": "stepwise",
        "runge-kutta::tf32": "resident",
        "liquid::tf32": "per-sequence",
        "stepped-gru::tf32": "stepwise",
        "many-gates:256,12:tf32": "stepwise",
        "slstm-heads:256,4:tf32": "stepwise",
        "lstm-vanilla:64:tf32": "resident",
        "lstm-np:1024:float16": "stepwise",
    },
    90: {
        "delta-net::tf32": "per-sequence",
        "additive-attention::tf32": "stepwise",
        "conv-lstm-2d::tf32": "unfused",
        "forward-algorithm::tf32": "per-sequence",
        "kalman::tf32": "per-sequence",
        "bucket::tf32": "element-wise",
        "slstm-heads:512,8:tf32": "stepwise",
        "lstm-np:64:tf32": "resident",
        "lstm-layer-norm:256:tf32": "stepwise",
        "lstm-vanilla:1024:tf32": "stepwise",
    },
}


def run(tmp_path, *arguments):
    paths = os.pathsep.join([str(TESTS), *sys.path])
    changed = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path), "PYTHONPATH": paths}
    finished = subprocess.run(
        [sys.executable, *map(str, arguments)], env=os.environ | changed, capture_output=True, text=True
    )
    assert finished.returncode == 0, finished.stderr
    return dict(map(json.loads, finished.stdout.splitlines())), finished.stderr


def test_the_cases_have_every_kind_of_loop():
    assert {case.partition(":")[0] for cases in CASES.values() for case in cases} >= set(LOOPS)


@pytest.mark.parametrize("capability", CASES)
def test_kernels_compile_fit_and_use_tensor_cores(capability, tmp_path):
    built, warned = run(tmp_path, TESTS / "triton_builds.py", capability, *CASES[capability])
    assert "cannot build" not in warned
    assert {case: passes[0]["skeleton"] for case, passes in built.items()} == CASES[capability]
    for case, passes in built.items():
        assert len(passes) >= 2, case
        for each in passes:
            assert each["shared"] <= SHARED_KIB[capability] * 1024, case
            if each["skeleton"] in ("resident", "stepwise"):  # an unfused product is cuBLAS's
                assert each["tensor_cores"] == (not case.endswith("float32")), case
            if "lstm" in case:
                assert each["spilled"] <= 256, case


def test_a_kernel_that_does_not_fit_gives_way(tmp_path):
    program = """
import triton_builds
from cellwright.backends.triton.target import Target
triton_builds.SHARED_BYTES[86] = 16 * 1024
triton_builds.Target = lambda precision, _: Target(precision, 99 * 1024)
triton_builds.main(86, ["rnn:64:tf32"])
"""
    built, warned = run(tmp_path, "-c", program)
    (passes,) = built.values()
    assert passes[0] == {"skeleton": "resident"} and passes[1]["skeleton"] == "per-sequence"
    assert warned.count("runs slower ones") == 1 and "shared memory" in warned


def test_a_compiler_that_aborts_leaves_the_process_alive(tmp_path):
    program = """
import triton_builds
from cellwright.backends.triton import compiling, launching
compiling.MAY_ABORT, kernel_of = True, launching.kernel_of
ABORT = "import os, sys\\nif 'torch' not in sys.modules: os.abort()\\n"  # only in the child
launching.kernel_of = lambda text: kernel_of(text + ABORT * ("tl.dot" in text))
triton_builds.main(90, ["rnn:32:tf32"])
"""
    built, warned = run(tmp_path, "-c", program)
    (passes,) = built.values()
    assert [each["skeleton"] for each in passes] == ["resident", "per-sequence"] * 2
    assert warned.count("runs slower ones") == 1 and "aborts" in warned


def test_every_kind_of_loop_traces_and_runs_on_a_second_device():
    finished = subprocess.run(
        [sys.executable, TESTS / "second_device.py", "loops"], capture_output=True, text=True
    )
    assert finished.returncode == 0, finished.stderr
    assert set(finished.stdout.split()) >= set(LOOPS)
