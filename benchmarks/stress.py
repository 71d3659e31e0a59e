"""An LSTM's training step under hard conditions, beside torch.nn's.

python benchmarks/stress.py [RESULTS_FILE]
"""

import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch

import cellwright as cw
from cellwright.bench import machine, results_file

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


def disturbances():
    for shape in (100, 1, 64, 128), (100, 32, 128, 128), (35, 20, 650, 650):
        row = {"T, batch, input, hidden": ", ".join(map(str, shape))}
        for name, library in LIBRARIES.items():
            layer = library.LSTM(*shape[2:])
            step_seconds(layer, shape, seconds=0)
            alone, vanishing = step_seconds(layer, shape), step_seconds(layer, shape, gradient=1e-38)
            row[f"{name} beside a busy process"] = f"{beside_a_busy_process(layer, shape) / alone:.1f}"
            row[f"{name} with denormal gradients"] = f"{vanishing / alone:.1f}"
        yield row


def long_sequences():
    for steps in 1_000, 10_000, 100_000:
        shape, x = (steps, 4, 16, 64), torch.randn(steps, 4, 16)
        seconds = step_seconds(cw.LSTM(16, 64), shape)
        saved = [saved_megabytes(cw.LSTM(16, 64, recompute=segment), x) for segment in (None, 100)]
        yield {
            "Steps": f"{steps:,}",
            "Microseconds a step": f"{seconds / steps * 1e6:.1f}",
            "MB saved for the backward pass": f"{saved[0]:.1f}",
            "With `recompute=100`": f"{saved[1]:.1f}",
        }


def main():
    for name, rows in ("disturbances", disturbances), ("long sequences", long_sequences):
        results = list(rows())
        print(name, *results, sep="\n")
        if sys.argv[1:]:
            entry = {"machine": machine.describe("cpu"), "results": results}
            results_file.update(Path(sys.argv[1]), {name: entry})


if __name__ == "__main__":
    main()
