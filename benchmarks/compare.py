"""Our speed in this checkout beside that in another, on the stock cases of `cellwright bench`.

python benchmarks/compare.py OTHER_CHECKOUT [SUITE ...] [--cell NAME] [--shape T,B,INPUT,HIDDEN]

Each checkout runs in a process of its own. They take turns on every case, so that drift treats them alike.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

HERE = Path(__file__).resolve().parents[1]
STOCK_SUITES = (
    "train",
    "lengths",
    "resets",
    "cells",
    "inference",
    "bfloat16",
    "int8",
    "autocast",
    "lm",
    "streaming",
)
TURN_SECONDS = 0.02
TURNS, MOST_TURNS = 3, 9  # a case that seems slower gets more, and all of them count
NOTABLE = 1.05


def serve():
    """Answers a line with a case by building it, and an empty line by timing it."""
    from cellwright.bench import contenders, problem, suites, timing

    print(suites.__file__, flush=True)
    for line in sys.stdin:
        if line.strip():
            cell, shape, *rest = json.loads(line)
            case = suites.Case(cell, suites.Shape(*shape), *rest)
            call = contenders.build(suites.OURS, problem.Problem(case)).call
            call()
            seconds = 0
        else:
            seconds = statistics.median(timing._turn(call, TURN_SECONDS))
        timing._wait_for_idle_threads()
        print(seconds, flush=True)


def start(checkout):
    environment = os.environ | {"PYTHONPATH": str(checkout / "src")}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, __file__, "--serve"], env=environment, **pipes)


def ask(workers, line=""):
    for worker in workers:
        print(line, file=worker.stdin, flush=True)
    return [float(worker.stdout.readline() or sys.exit("a checkout failed")) for worker in workers]


def measure(case, ours, other):
    """The median ratio of our time to the other's, and the two median times."""
    ask([ours, other], json.dumps([case.cell, case.shape, case.work, case.precision, case.boundaries]))
    turns, ratio = [], 1
    while len(turns) < (MOST_TURNS if ratio > NOTABLE else TURNS):
        order = (ours, other) if len(turns) % 2 else (other, ours)
        seconds = {worker: ask([worker])[0] for worker in order}
        turns.append((seconds[ours], seconds[other]))
        ratio = statistics.median(a / b for a, b in turns)
    return ratio, *map(statistics.median, zip(*turns, strict=True))


def main():
    from cellwright.bench.suites import SUITES, Shape

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("other", type=Path)
    parser.add_argument("suites", nargs="*", help=f"among {', '.join(STOCK_SUITES)}; all by default")
    parser.add_argument("--cell", action="append", default=[])
    parser.add_argument(
        "--shape", action="append", default=[], type=lambda text: Shape(*map(int, text.split(",")))
    )
    parser.add_argument("--worst", type=int, default=15, help="how many cases to list")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(STOCK_SUITES):
        parser.error(f"no such suite: {', '.join(unknown)}")
    rows, started = [], time.perf_counter()
    with start(HERE) as ours, start(options.other.resolve()) as other:
        for worker, checkout in (ours, HERE), (other, options.other.resolve()):
            if not Path(worker.stdout.readline()).is_relative_to(checkout / "src"):
                sys.exit(f"{checkout} is no checkout of cellwright")
        print("This checkout's time over the other's; above 1 is slower.")
        for name in options.suites or STOCK_SUITES:
            cases = SUITES["cpu"][name].cases(options.cell, options.shape, "cpu")
            if found := [(*measure(case, ours, other), f"{name} {case.cell} {case.shape}") for case in cases]:
                mean = statistics.geometric_mean(row[0] for row in found)
                print(f"{name:10} geometric mean {mean:.3f}, worst {max(found)[0]:.3f}", flush=True)
                rows += found
    for ratio, here, there, label in sorted(rows, reverse=True)[: options.worst]:
        print(f"{ratio:6.3f} {here * 1e3:9.3f} ms, was {there * 1e3:9.3f}  {label}")
    slower = sum(row[0] > NOTABLE for row in rows)
    print(f"{slower} of {len(rows)} cases are over {NOTABLE}; {time.perf_counter() - started:.0f} s")


if __name__ == "__main__":
    serve() if sys.argv[1:] == ["--serve"] else main()
