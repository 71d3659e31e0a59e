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

from benchmarks.tasks import bilstm

TURNS = 3


def seconds(contender, packed):
    bilstm.packed, started = packed, time.perf_counter()
    contender()
    return time.perf_counter() - started


data, *tasks = sys.argv[1:]
print(f"{'':44}{'cellwright':>11}{'plain':>18}{'plain, unpacked':>18}")
for task in tasks or ["lm", "tag", "classify", "forecast"]:
    module = importlib.import_module(f"benchmarks.tasks.{task}")
    with tempfile.TemporaryDirectory() as scratch:
        for name, ours, plain in module.cases(Path(data), Path(scratch)):
            contenders = [(ours, True), (plain, True), (plain, False)][
                : 3 if hasattr(module, "bilstm") else 2
            ]
            # In turns, so that a busy machine slows all alike.
            turns = [[seconds(*contender) for contender in contenders] for _ in range(TURNS)]
            own, *others = map(statistics.median, zip(*turns, strict=True))
            print(
                f"{name:44}{own:9.2f} s",
                *(f"{other:7.2f} s{other / own:7.2f}x" for other in others),
                flush=True,
            )
