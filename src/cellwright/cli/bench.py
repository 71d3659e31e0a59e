"""`cellwright bench`."""

import json
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Exit, Option

from cellwright import plots
from cellwright.bench import machine, results_file
from cellwright.bench.suites import LOOP_NAMES, OTHER_CELLS, STOCK_CELLS, SUITES, Shape, random_shapes
from cellwright.cli.terminal import show, warn
from cellwright.errors import InputError

_CELLS = *STOCK_CELLS, *OTHER_CELLS, *LOOP_NAMES
_SUITES_HELP = f"{', '.join(SUITES['cpu'])}. On CUDA: {', '.join(SUITES['cuda'])}. [default: train]"


def bench(
    suites: Annotated[list[str] | None, Argument(metavar="SUITE", help=_SUITES_HELP)] = None,
    all_suites: Annotated[bool, Option("--all", help="Run every suite.")] = False,
    cell: Annotated[
        list[str] | None,
        Option(metavar="NAME", help=f"In place of a suite's cells: {', '.join(_CELLS)}. Repeatable."),
    ] = None,
    shape: Annotated[
        list[str] | None, Option(metavar="T,B,INPUT,HIDDEN", help="In place of a suite's shapes. Repeatable.")
    ] = None,
    random: Annotated[int, Option(min=0, metavar="N", help="Use N random shapes, beside any --shape.")] = 0,
    seed: Annotated[int, Option(metavar="N", help="Of the random shapes.")] = 0,
    threads: Annotated[
        int | None, Option(min=1, max=1024, help="For every library. [default: torch's]")
    ] = None,
    seconds: Annotated[
        float, Option(min=0, max=3600, help="Spent timing each case; slow calls take more.")
    ] = 0.3,
    device: Annotated[Literal["cpu", "cuda"], Option(help="Where to run.")] = "cpu",
    isa: Annotated[
        Literal["native", "avx2"], Option(help="Hold every library to these instructions.")
    ] = "native",
    memory: Annotated[bool, Option(help="Measure peak memory too.")] = True,
    as_json: Annotated[bool, Option("--json", help="Print JSON; the table goes to standard error.")] = False,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Draw the speed-ups: .png, .svg or .pdf.")
    ] = None,
    save: Annotated[
        Path | None, Option(metavar="FILE", help="Keep the results in this JSON file, beside other suites'.")
    ] = None,
) -> None:
    """Time our kernels beside PyTorch, JAX, onnxruntime and OpenVINO, and check that all agree."""
    _require_among("suite", suites or [], SUITES[device])
    _require_among("--cell", cell or [], _CELLS)
    shapes = [*map(_parse_shape, shape or []), *random_shapes(random, seed)]
    default = "loops" if set(cell or []) & set(LOOP_NAMES) else "train"
    names = list(SUITES[device]) if all_suites else suites or [default]
    if cell and not any(SUITES[device][name].cases(cell, shapes, device) for name in names):
        raise InputError(
            f"--cell {', '.join(cell)}: no such case in {', '.join(names)}; choose another suite"
        )
    if plot:
        plots.check_path(plot)
    if save:
        results_file.read(save)  # a wrong name should fail before the slow work
    machine.configure(device, threads, isa == "avx2")

    from cellwright.bench import running, table

    report = running.run(
        names,
        cells=cell or [],
        shapes=shapes,
        device=device,
        seconds=seconds,
        with_memory=memory,
        progress=warn,
    )
    for line in table.render(report).splitlines():
        (warn if as_json else show)(line)
    if as_json:
        show(json.dumps(report.as_json(), indent=2))
    if save:
        options = [
            *(f"--cell {name}" for name in cell or []),
            *(f"--shape {text}" for text in shape or []),
            *([f"--random {random} --seed {seed}"] if random else []),
            *([f"--threads {threads}"] if threads else []),
            *([f"--device {device}"] if device != "cpu" else []),
            *([f"--isa {isa}"] if isa != "native" else []),
        ]
        results_file.update(save, report.as_entries(options))
    if plot:
        from cellwright.bench.plot import save as save_plot

        save_plot(report, plot)
    if any(result.failures for result in report.results):
        raise Exit(1)


def _require_among(what: str, names: Iterable[str], choices: Collection[str]) -> None:
    for name in names:
        if name not in choices:
            raise InputError(f"{what} {name}: give one of {', '.join(choices)}")


def _parse_shape(text: str) -> Shape:
    if not re.fullmatch(r"([1-9][0-9]{0,6},){3}[1-9][0-9]{0,6}", text):
        raise InputError(
            f"--shape {text}: give four positive numbers T,B,INPUT,HIDDEN, such as 100,32,128,128"
        )
    return Shape(*map(int, text.split(",")))
