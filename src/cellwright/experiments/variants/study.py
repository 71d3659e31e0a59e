"""One worker's way from a user's files to the results."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import optuna

from cellwright.errors import RunError
from cellwright.experiments.entrants import identity, name_of, resolved
from cellwright.experiments.folder import RESULTS, Folder
from cellwright.experiments.settings.variants import CHORALES, VARIANTS, Search, paper_options, search_type
from cellwright.experiments.variants import comparison, report
from cellwright.experiments.variants.ledger import Ledger, Result, Slot, connect, open_journal
from cellwright.experiments.variants.problem import Problem
from cellwright.experiments.variants.space import Space
from cellwright.tasks.model import Files, PathLike
from cellwright.tasks.settings.cells import Cell
from cellwright.training.display import note
from cellwright.training.options import declared
from cellwright.training.process_group import refuse_torchrun

JOURNAL = "journal.log"


def run(
    file: PathLike,
    out: PathLike = "runs/variants",
    *,
    task: str = CHORALES,
    valid: PathLike | None = None,
    test: PathLike | None = None,
    cells: Cell | Iterable[Cell] = VARIANTS,
    paper: bool = False,
    storage: str | None = None,
    encoding: str = "utf-8",
    device: str | None = None,
    quiet: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Search for each cell, compare each with the first, and return what `out`/results.json holds.

    `task` is "jsb", or one that `cellwright train` knows. `options` are fields of `Search` and of the task's
    settings. Calls with the same `out` or `storage`, at once or later, share the trials between them.
    """
    refuse_torchrun("experiment variants")
    options = (paper_options(task) if paper else {}) | options
    options = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in options.items()}
    search = search_type(task)(**{name: options.pop(name) for name in declared(Search) if name in options})
    files = Files(Path(file), None if valid is None else Path(valid), encoding)
    problem = Problem(task, files, None if test is None else Path(test), options, device)
    named = {identity(cell): cell for cell in resolved(cells)}  # an edited cell gets new trials
    space = Space(search, problem.settings.seed)
    with _quiet_optuna():
        prepared = problem.check(list(named.values()), space.point(0))
        note(prepared.summary, quiet)
        ranges = {name: value for name, value in asdict(search).items() if name not in ("trials", "top")}
        folder = Folder(out, "variants")
        asked = {"task": task, "paper": paper, **ranges, **problem.description(prepared)}
        settings = folder.begin(asked, options)
        # Named by its settings, so that trials under other settings never mix with these.
        name = f"variants-{hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:12]}"
        with folder.lock:
            if storage is None and folder.run.has(RESULTS) and not folder.run.has(JOURNAL):
                raise RunError(
                    f"{folder.path / JOURNAL}: is missing, and new trials would replace {RESULTS}; "
                    "restore a copy, give the study's --storage, or change --out"
                )
            shared = open_journal(folder.path / JOURNAL) if storage is None else connect(storage)
        note(f"study {name}: {search.trials} trials for each of {len(named)} cells", quiet)

        def attempt(slot: Slot) -> Result:
            cell, point = named[slot.cell], space.point(slot.trial)
            result = problem.attempt(cell, point, space.seed_of(slot.trial))
            note(
                f"trial {slot.trial + 1}/{search.trials}  {name_of(cell)}  {_describe(point, result)}", quiet
            )
            return {"cell": name_of(cell), "trial": slot.trial} | point | result

        slots = [Slot(cell, index) for index in range(search.trials) for cell in named]
        trials = Ledger(shared, name, space).work(
            slots, attempt, lambda: note("waiting for the trials that other workers hold", quiet)
        )
        results = {
            "experiment": "variants",
            "study": name,
            "settings": settings | asdict(search),
            "scored_on": "test" if problem.test else "validation",
            **_analyse(trials, search, space),
        }
    pictures = report.pictures(results)
    folder.finish(results, pictures)
    if "importance" not in pictures:  # an earlier one would be of other cells, or of more trials
        (folder.path / "importance.png").unlink(missing_ok=True)
    return results


def _analyse(trials: list[Result], search: Search, space: Space) -> dict[str, Any]:
    cells = dict.fromkeys(trial["cell"] for trial in trials)
    by_cell = {cell: [trial for trial in trials if trial["cell"] == cell] for cell in cells}
    summaries = comparison.compare(by_cell, search.top)
    for summary in summaries:
        own = by_cell[summary["cell"]]
        summary["importance"] = space.importance(own, [trial.get("objective") for trial in own])
    return {"best": next(iter(comparison.ranked(trials)), None), "cells": summaries, "trials": trials}


def _describe(point: dict[str, Any], result: Result) -> str:
    outcome = "diverged" if result["diverged"] else f"validation {result['metric']} {result['valid']:.5g}"
    return f"{report.describe_point(point)}: {outcome}"


@contextmanager
def _quiet_optuna() -> Iterator[None]:
    before = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(max(before, optuna.logging.WARNING))
    try:
        yield
    finally:
        optuna.logging.set_verbosity(before)
