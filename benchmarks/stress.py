"""An LSTM's training step under hard conditions, beside torch.nn's.

python benchmarks/stress.py
"""

import statistics
import subprocess
import sys
import time

import torch

import cellwright as cw

LIBRARIES = {"cellwright": cw, "torch.nn": torch.nn}


def step_seconds(layer, shape, gradient=1.0, seconds=1.0):
    """The mean, since on a busy machine a few slow calls are most of the time."""
    x = torch.randn(shape[:3], requires_grad=True)
    of_output = torch.randn(*shape[:2], shape[3]) * gradient
    times = []
    while len(times) < 3 or sum(times[1:]) < seconds:
        start = time.perf_counter()
        torch.autograd.grad(layer(x)[0], [x, *layer.parameters()], of_output)
        times.append(time.perf_counter() - start)
    return statistics.mean(times[1:])


def beside_a_busy_process(layer, shape):
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            return step_seconds(layer, shape)
        finally:
            busy.kill()


def saved_megabytes(layer, x):
    sizes = {}

    def note(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        kept = layer(x)
    del kept
    return sum(sizes.values()) / 1e6


def main():
    print("ms alone; slowdown beside a busy process; slowdown with denormal gradients")
    for shape in (100, 1, 64, 128), (100, 32, 128, 128), (35, 20, 650, 650):
        for name, library in LIBRARIES.items():
            layer = library.LSTM(*shape[2:])
            step_seconds(layer, shape, seconds=0)
            alone, vanishing = step_seconds(layer, shape), step_seconds(layer, shape, gradient=1e-38)
            busy = beside_a_busy_process(layer, shape)
            print(f"{shape!s:22}{name:12}{alone * 1e3:8.2f}{busy / alone:8.2f}x{vanishing / alone:8.2f}x")
    print("steps; microseconds a step; MB saved; MB saved with recompute=100 (batch 4, input 16, hidden 64)")
    for steps in 1_000, 10_000, 100_000:
        shape, x = (steps, 4, 16, 64), torch.randn(steps, 4, 16)
        seconds = step_seconds(cw.LSTM(16, 64), shape)
        saved = [saved_megabytes(cw.LSTM(16, 64, recompute=segment), x) for segment in (None, 100)]
        print(f"{steps:8}{seconds / steps * 1e6:8.2f}{saved[0]:8.1f}{saved[1]:8.1f}")


if __name__ == "__main__":
    main()
