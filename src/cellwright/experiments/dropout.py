"""Where dropout belongs in a recurrent language model: Zaremba, Sutskever and Vinyals (2014)."""

import re
from collections.abc import Iterable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from cellwright.data.corpus import Corpus
from cellwright.data.text import digest
from cellwright.errors import Diverged, InputError
from cellwright.experiments.entrants import identity, name_of, resolved
from cellwright.experiments.figures import draw_dropout
from cellwright.experiments.folder import Folder
from cellwright.experiments.settings.dropout import DEFAULTS, FIXED, PAPER_PRESET, RATE, SCHEMES
from cellwright.tasks.lm import LanguageModel, Settings
from cellwright.tasks.lm.network import perplexity
from cellwright.tasks.model import Files, PathLike, Prepared, refuse_unused
from cellwright.tasks.naive_dropout import with_naive_dropout
from cellwright.tasks.recurrent import named_layers
from cellwright.tasks.settings.cells import Cell
from cellwright.training.display import note
from cellwright.training.options import check, refuse_unknown
from cellwright.training.run import LAST, Run

_PUBLISHED = (
    "any plain text will do, and the Penn Treebank's ptb.{train,valid,test}.txt are in "
    "http://www.fit.vutbr.cz/~imikolov/rnnlm/simple-examples.tgz"
)


def run(
    file: PathLike,
    out: PathLike = "runs/dropout",
    *,
    valid: PathLike | None = None,
    test: PathLike | None = None,
    cells: Cell | Iterable[Cell] = "lstm",
    paper: bool = False,
    encoding: str = "utf-8",
    device: str | None = None,
    quiet: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Train each cell under each scheme, and return what `out`/results.json holds. A second call resumes.

    `options` are those of `cellwright.tasks.lm.train`; `dropout` is the rate of both schemes that have one.
    """
    refuse_unknown(options, Settings, "experiment dropout", FIXED)
    preset, options = (PAPER_PRESET, options) if paper else (None, DEFAULTS | options)
    settings = Settings.choose(preset, options)
    check("dropout", settings.dropout, RATE)
    named = {name_of(cell): cell for cell in resolved(cells)}
    for cell in named.values():
        named_layers(cell, settings.hidden_size, settings.hidden_size)  # a faulty one fails before any work
    paths = {role: Path(path) for role, path in (("train", file), ("valid", valid), ("test", test)) if path}
    given = {*options, *settings.of_preset(preset)}
    refuse_unused(options, _check_data(paths, encoding, settings, given))

    folder = Folder(out, "dropout")
    shared = {name: value for name, value in asdict(settings).items() if name not in FIXED}
    began = folder.begin(
        {"paper": paper, "encoding": encoding, **shared}
        | {role: digest(paths[role]) if role in paths else None for role in ("train", "valid")},
        options,
    )
    train = partial(
        LanguageModel.train,
        file,
        valid=valid,
        preset=preset,
        encoding=encoding,
        device=device,
        quiet=quiet,
        resume=True,
    )
    rows = []
    for name, cell in named.items():
        for scheme in SCHEMES:
            note(f"{name}, {SCHEMES[scheme]}", quiet)
            # With the digest of a user's code, so that an edited cell is trained anew.
            own = Run(folder.path / re.sub(r"[^\w.]+", "-", f"{identity(cell)} {scheme}"))
            try:
                model = train(own.folder, **options | scheme_options(scheme, cell, settings.dropout))
            except Diverged:
                model = None
            tested = model.perplexity(test, encoding=encoding) if model and test else None
            row = {"cell": name, "scheme": scheme, "diverged": model is None, "test_perplexity": tested}
            rows.append(row | _course(own))
    results = {
        "experiment": "dropout",
        "settings": {name: began[name] for name in shared if name in began},
        "runs": rows,
    }
    folder.finish(results, {"dropout": draw_dropout(rows)})
    return results


def scheme_options(scheme: str, cell: str, rate: float) -> dict[str, Any]:
    """All that differs between the schemes."""
    return {
        "dropout": 0.0 if scheme == "none" else rate,
        "cell": with_naive_dropout(cell, rate) if scheme == "naive" else cell,
    }


def _check_data(paths: dict[str, Path], encoding: str, settings: Settings, given: set[str]) -> Prepared:
    """Before the folder is tied to these files, and long before the test file's turn."""
    try:
        if "test" in paths:
            Corpus.read(paths["test"], settings.unit, encoding)
        return LanguageModel.prepare(Files(paths["train"], paths.get("valid"), encoding), settings, given)
    except InputError as error:
        raise InputError(f"{error}; {_PUBLISHED}") from None


def _course(run: Run) -> dict[str, Any]:
    """Perplexities by epoch, and in the epoch that is best on validation."""
    history = run.read_checkpoint(LAST)[1]["history"] if run.has(LAST) else []
    epochs = [
        {
            "epoch": row["epoch"],
            "train_perplexity": perplexity(row["train_loss"]),
            "valid_perplexity": row["valid_perplexity"],
        }
        for row in history
    ]
    return {"best": min(epochs, key=lambda row: row["valid_perplexity"], default=None), "epochs": epochs}


def table(results: dict[str, Any]) -> list[dict[str, Any]]:
    rows = []
    for each in results["runs"]:
        best, last = each["best"] or {}, (each["epochs"] or [{}])[-1]
        rows.append(
            {
                "cell": each["cell"],
                "dropout": SCHEMES[each["scheme"]] + " (diverged)" * each["diverged"],
                "last train": last.get("train_perplexity"),
                "last valid": last.get("valid_perplexity"),
                "best epoch": best.get("epoch"),
                "best valid": best.get("valid_perplexity"),
                "test": each["test_perplexity"],
            }
        )
    return rows
