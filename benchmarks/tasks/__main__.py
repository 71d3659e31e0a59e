"""Times `train` and `predict` of each task beside the same model in plain PyTorch.

python -m benchmarks.tasks DATA_FOLDER [TASK ...]

A task's module has `cases(data, scratch)`, which yields a name and two functions: ours, and the plain one.
"""

import importlib
import statistics
import sys
import tempfile
import time
from pathlib import Path

TURNS = 3

data, *tasks = sys.argv[1:]
print(f"{'':44}{'cellwright':>11}{'plain':>10}")
for task in tasks or ["lm", "tag", "classify", "forecast"]:
    with tempfile.TemporaryDirectory() as scratch:
        for name, *contenders in importlib.import_module(f"benchmarks.tasks.{task}").cases(
            Path(data), Path(scratch)
        ):
            seconds = [], []
            for _ in range(TURNS):  # in turns, so that a busy machine slows both
                for contender, times in zip(contenders, seconds, strict=True):
                    started = time.perf_counter()
                    contender()
                    times.append(time.perf_counter() - started)
            ours, plain = map(statistics.median, seconds)
            print(f"{name:44}{ours:9.2f} s{plain:8.2f} s{plain / ours:7.2f}x", flush=True)
