"""Threads, processes and caches, in fresh interpreters where nothing is compiled yet."""

import os
import subprocess
import sys

import pytest

from cellwright.backends import disk_cache

PRELUDE = """
import atexit, gc, multiprocessing, os, sys, threading, time
from concurrent.futures import ThreadPoolExecutor
import torch
import cellwright as cw
atexit.register(gc.freeze)

def check(layer, steps=5, batch=3):
    plain = torch.nn.GRU(layer.input_size, layer.hidden_size)
    plain.load_state_dict(layer.state_dict())
    x = torch.randn(steps, batch, layer.input_size)
    ours, theirs = ((y := m(x)[0], torch.autograd.grad(y.sum(), [*m.parameters()])) for m in (layer, plain))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    return True
"""

EIGHT_THREADS = """
sys.setswitchinterval(1e-5)
layer, together = cw.GRU(4, 9), threading.Barrier(8)

def work(number):
    together.wait()
    return all(check(layer, 1 + number + turn, 1 + turn) and gc.collect(0) >= 0 for turn in range(5))

assert all(ThreadPoolExecutor(8).map(work, range(8)))
"""

WORKERS = """
def compile_all(layers):
    for layer in layers:
        layer(torch.zeros(1, 1, 3))

if __name__ == "__main__":
    layer = cw.GRU(4, 9)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(check, [layer])
    # A fork in the middle of another thread's compilation must not inherit its locks.
    layers = [cw.GRU(3, width) for width in range(20, 200)]  # now, as PyTorch's generator has a lock too
    threading.Thread(target=compile_all, args=[layers], daemon=True).start()
    for width in 5, 6:
        time.sleep(0.2)
        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert pool.apply_async(check, [cw.GRU(4, width)]).get(60)
    os._exit(0)
"""


# Another thread stalls wherever it holds a lock, and the main thread forks just then.
FORK_WHILE_HELD = """
import signal
import llvmlite.binding as llvm
from cellwright.scanning import binding

torch.set_num_threads(1)
check(cw.GRU(4, 9))
inside = threading.Event()

def stall():
    if threading.current_thread().name == "other" and not inside.is_set():
        inside.set()
        time.sleep(0.3)

def fork_during(work, width):
    inside.clear()
    other = threading.Thread(target=work, name="other")
    other.start()
    assert inside.wait(60)
    if not (child := os.fork()):
        signal.alarm(30)
        os._exit(not check(cw.GRU(4, width)))
    assert os.waitpid(child, 0)[1] == 0
    other.join()

zeros, torch.zeros = torch.zeros, lambda *sizes, **options: stall() or zeros(*sizes, **options)
gradients = binding.Bound.__new__(binding.Bound)
gradients.result_shapes, gradients.device = [(1, 1)], "cpu"
fork_during(lambda: gradients.zero_gradients, 5)
llvm.ffi.register_lock_callback(stall, lambda: None)
fork_during(llvm.parse_assembly("").close, 6)  # as a finaliser does
"""


# The pool of threads exists, and nothing has been compiled.
FORK_AFTER_THREADS = """
import signal
torch.set_num_threads(2)
torch.ones(1 << 20).exp()
if not (child := os.fork()):
    signal.alarm(60)
    import cellwright as cw
    layer, x = cw.GRU(64, 96), torch.randn(10, 16, 64)
    with torch.no_grad():
        y = layer(x)[0]
    torch.ones(1 << 20).exp()
    assert torch.get_num_threads() == {threads}
    with cw.backend("reference"):
        os._exit(not torch.allclose(y, layer(x)[0], atol=1e-5))
assert os.waitpid(child, 0)[1] == 0
torch.ones(1 << 20).exp()
assert torch.get_num_threads() == 2
"""

pytestmark = pytest.mark.slow


def start(tmp_path, program, **environment):
    (tmp_path / "program.py").write_text(PRELUDE + program)
    environment = os.environ | {"CELLWRIGHT_CACHE": str(tmp_path / "cache")} | environment
    return subprocess.Popen([sys.executable, "program.py"], cwd=tmp_path, env=environment)


def test_eight_threads_race_to_compile_and_then_share_one_layer(tmp_path):
    assert start(tmp_path, EIGHT_THREADS).wait(120) == 0


@pytest.mark.skipif(sys.platform != "linux", reason="needs a safe fork")
def test_spawned_and_forked_workers(tmp_path):
    assert start(tmp_path, WORKERS).wait(200) == 0


@pytest.mark.skipif(sys.platform != "linux", reason="needs a safe fork")
def test_a_fork_inherits_no_lock_of_another_thread(tmp_path):
    assert start(tmp_path, FORK_WHILE_HELD).wait(200) == 0


@pytest.mark.skipif(sys.platform != "linux", reason="needs a safe fork")
@pytest.mark.parametrize(("first", "threads"), [("import cellwright", 2), ("", 1)])
def test_a_fork_after_the_parent_used_threads(first, threads):
    program = f"import os, torch\n{first}" + FORK_AFTER_THREADS.format(threads=threads)
    subprocess.run([sys.executable, "-c", program], check=True, timeout=200)


def test_two_processes_fill_an_empty_cache_and_then_mend_truncated_files(tmp_path):
    program = "check(cw.GRU(4, 9))"
    assert [process.wait(120) for process in [start(tmp_path, program) for _ in range(2)]] == [0, 0]
    files = {path: path.read_bytes() for path in (tmp_path / "cache").iterdir()}
    for number, (path, content) in enumerate(files.items()):
        path.write_bytes(content[: len(content) * number // len(files)])
    assert start(tmp_path, program).wait(120) == 0
    assert {path: path.read_bytes() for path in (tmp_path / "cache").iterdir()} == files


def test_training_needs_no_writable_home(tmp_path, animals):
    (tmp_path / "home").write_text("a file, under which even the superuser can create nothing")
    program = (
        f"from cellwright.tasks.lm import train; train({str(animals)!r}, 'run', hidden_size=8, max_steps=2)"
    )
    unset = dict.fromkeys(["CELLWRIGHT_CACHE", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "MPLCONFIGDIR"], "")
    assert start(tmp_path, program, HOME=str(tmp_path / "home"), **unset).wait(120) == 0
    assert {path.name for path in tmp_path.iterdir()} == {"home", "program.py", "run"}


def test_the_cache_drops_its_oldest_files_and_no_others(tmp_path, monkeypatch):
    monkeypatch.setenv("CELLWRIGHT_CACHE", str(tmp_path))
    monkeypatch.setattr(disk_cache, "MOST_FILES", 6)
    (tmp_path / ("0" * 64)).write_text("someone else's")
    for number in range(20):
        disk_cache.fetch(str(number), lambda: b"code")
    assert len(list(tmp_path.iterdir())) <= 6
    assert (tmp_path / ("0" * 64)).exists()
