"""Random cells. CELLWRIGHT_RANDOM_CELLS sets how many."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import random_cells
from cell_checks import COMPILED, is_interpreted

COUNT = int(os.environ.get("CELLWRIGHT_RANDOM_CELLS", 36))
needs_mprotect = pytest.mark.skipif(os.name != "posix", reason="guard pages need mprotect")


def run_python(*arguments):
    return subprocess.run(
        [sys.executable, *arguments], cwd=Path(__file__).parents[1], capture_output=True, text=True
    )


@pytest.mark.parametrize(
    ("seed", "backend"),
    [
        (seed, backend)
        for backend in COMPILED
        for seed in range(COUNT // (3 if is_interpreted(backend) else 1))
    ],
)
def test_random_cell_matches_a_float64_loop(seed, backend):
    if not random_cells.check(seed, backend):
        pytest.skip("PyTorch's float32 loop cannot match float64 on this cell either")


@pytest.mark.parametrize("seed", range(COUNT))
def test_random_step_with_axes_matches_a_float64_loop(seed):
    if not random_cells.check(seed, axes=True):
        pytest.skip("PyTorch's float32 loop cannot match float64 on this step either")


@needs_mprotect
@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--axes"]])
def test_kernels_stay_inside_their_buffers(options):
    finished = run_python("random_cells.py", "1000", "1012", "--guard-pages", *options)
    assert finished.returncode == 0, finished.stdout + finished.stderr


@needs_mprotect
def test_a_guard_page_catches_one_byte_too_many():
    script = (
        "import ctypes, resource, guard_pages; resource.setrlimit(resource.RLIMIT_CORE, (0, 0));"
        "t = guard_pages.guarded([3], True); ctypes.string_at(t.data_ptr(), 12); print('inside', flush=True);"
        "ctypes.string_at(t.data_ptr(), 13)"
    )
    finished = run_python("-c", script)
    assert finished.stdout == "inside\n"
    assert -finished.returncode in (signal.SIGSEGV, signal.SIGBUS)
