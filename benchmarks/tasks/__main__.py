"""Times `train` and `predict` of each task beside the same model in plain PyTorch.

python -m benchmarks.tasks DATA_FOLDER [MODULE ...] [--save benchmarks/results.json]

Each module here with a function `cases(data, scratch)` is run. That yields a name and two functions: ours,
and the plain one.
"""

import argparse
import importlib
import pkgutil
import tempfile
import time
from pathlib import Path

from benchmarks.tasks import bilstm
from cellwright.bench import machine, results_file

# The first turn also compiles, so there are two at least. Quick cases get more.
FEWEST_TURNS, MOST_TURNS, ENOUGH_SECONDS = 2, 5, 4


def seconds(contender, packed):
    bilstm.packed, started = packed, time.perf_counter()
    contender()
    return time.perf_counter() - started


def best_times(contenders):
    """They take turns, so that a busy machine slows all alike."""
    turns = []
    while len(turns) < FEWEST_TURNS or (len(turns) < MOST_TURNS and sum(map(sum, turns)) < ENOUGH_SECONDS):
        turns.append({name: seconds(*contender) for name, contender in contenders.items()}.values())
    return dict(zip(contenders, map(min, zip(*turns, strict=True)), strict=True))


def results(module, data):
    with tempfile.TemporaryDirectory() as scratch:
        for name, ours, plain in module.cases(data, Path(scratch)):
            contenders = {"ours": (ours, True), "plain": (plain, True)}
            if hasattr(module, "bilstm"):
                contenders["unpacked"] = plain, False
            times = best_times(contenders)
            others = (f"{key} {time / times['ours']:5.2f}x" for key, time in list(times.items())[1:])
            print(f"{name:60}{times['ours']:8.3f} s", *others, sep="   ", flush=True)
            yield {"call": name} | times


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("modules", nargs="*")
    parser.add_argument("--save", type=Path, help="replace these modules' results in this file")
    options = parser.parse_args()
    every = [
        each.name for each in pkgutil.iter_modules([str(Path(__file__).parent)]) if each.name != "__main__"
    ]
    for name in options.modules or every:
        module = importlib.import_module(f"benchmarks.tasks.{name}")
        if hasattr(module, "cases"):
            entry = {"results": list(results(module, options.data)), "machine": machine.describe("cpu")}
            if options.save:
                results_file.update(options.save, {f"task {name}": entry})


main()
