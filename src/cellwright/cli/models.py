"""Commands that use a trained model."""

import gzip
import inspect
import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from cellwright import plots
from cellwright.cli.options import AsJson, Encoding, OwnCell, RunFolder, given
from cellwright.cli.terminal import show, show_lines, show_table, warn
from cellwright.data.text import digest, is_pipe
from cellwright.errors import InputError, flag
from cellwright.tasks import load

DataFile = Annotated[
    Path, Argument(metavar="FILE", help="In a format that the task trains on, plain or .gz.")
]
History = Annotated[
    Path | None, Option(metavar="FILE", help="Series: the earlier rows, which FILE continues.")
]


def evaluate(
    run: RunFolder,
    file: DataFile,
    as_json: AsJson = False,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Draw confusions or forecasts: .png, .svg or .pdf.")
    ] = None,
    history: History = None,
    batch_size: Annotated[
        int | None, Option(help="Language models: score the file in this many pieces side by side.")
    ] = None,
    cell: OwnCell = None,
    encoding: Encoding = "utf-8",
) -> None:
    """Score a trained model on a file."""
    if plot:
        plots.check_path(plot)
    model = load(run, cell)
    scores = model.evaluate(
        file,
        encoding=encoding,
        **_accepted(model.evaluate, plot=plot, history=history, batch_size=batch_size),
    )
    if model.task != "forecast" and _is_training_file(file, run):  # a forecaster tells by the times
        warn(f"{file}: the model was trained on this file, so these scores flatter it")
    if as_json:
        show(json.dumps(scores))
        return
    tables = {name: table for name, table in scores.items() if isinstance(table, dict)}
    for name, score in scores.items():
        if name not in tables:
            show(
                f"{name.replace('_', ' '):<19} {float(f'{score:.5g}') if isinstance(score, float) else score}"
            )
    for name, table in tables.items():
        show("")
        show_table([{name: row} | columns for row, columns in table.items()])


def predict(
    run: RunFolder,
    file: DataFile,
    out: Annotated[Path | None, Option(metavar="FILE", help="Write to this new file, plain or .gz.")] = None,
    keep: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="Copy this column to the output. Repeatable.")
    ] = None,
    history: History = None,
    plain: Annotated[
        bool | None,
        Option(
            "--plain/--columns",
            help="Taggers: FILE is running text, or in a format that they train on. "
            "Classifiers: its lines have no label, or begin with one.",
        ),
    ] = None,
    cell: OwnCell = None,
    encoding: Encoding = "utf-8",
) -> None:
    """Tag, classify, estimate or continue a file, or score each of its lines."""
    if out:
        _check_new(out)
    model = load(run, cell)
    lines = model.predict_file(
        file, encoding=encoding, **_accepted(model.predict_file, plain=plain, keep=keep, history=history)
    )
    if out is None:
        show_lines(lines)
    else:
        _write_new(out, lines)


def generate(
    run: RunFolder,
    prompt: Annotated[str, Option(help="The text to continue.")] = "",
    length: Annotated[int, Option(help="Tokens to add.")] = 200,
    temperature: Annotated[float, Option(help="Lower is safer; 0 always takes the likeliest token.")] = 1.0,
    top_k: Annotated[int | None, Option(help="Draw only from this many of the likeliest tokens.")] = None,
    seed: Annotated[int | None, Option(help="Makes the sample repeatable.")] = None,
    cell: OwnCell = None,
) -> None:
    """Sample text from a language model."""
    model = load(run, cell)
    if model.task != "lm":
        raise InputError(f"{run}: is a run of `train {model.task}`, not a language model; use `predict`")
    if unknown := model.unknown_tokens(prompt):
        warn(f"not in the vocabulary, so read as <unk>: {', '.join(map(repr, unknown))}")
    show(model.generate(prompt, length=length, temperature=temperature, top_k=top_k, seed=seed))


def _is_training_file(file: Path, run: Path) -> bool:
    from cellwright.training.run import Run

    trained = Run(run).read_record().get("data", {}).get("train", {})
    return not is_pipe(file) and digest(file) == trained.get("sha256")


def _check_new(out: Path) -> None:
    if os.path.lexists(out):
        raise InputError(f"--out {out}: exists already; remove it, or give another name")


def _write_new(out: Path, lines: Iterable[str]) -> None:
    """It gets its name last, since half a file would pass for a whole one, even after a kill."""
    partial = out.with_name(f"{out.name}.{os.getpid()}.partial")
    open_file: Any = gzip.open if out.suffix.lower() == ".gz" else open
    try:
        with open_file(partial, "wt", encoding="utf-8", newline="\n") as file:
            file.writelines(f"{line}\n" for line in lines)
        _check_new(out)
        partial.replace(out)
    except OSError as error:
        raise InputError(f"--out {out}: {error.strerror}; check the folder and the free space") from None
    finally:
        partial.unlink(missing_ok=True)


def _accepted(method: Callable, **options: Any) -> dict[str, Any]:
    """The options that were given, provided that this task has them."""
    for name in given(options).keys() - inspect.signature(method).parameters.keys():
        raise InputError(f"{flag(name)}: does not apply to this kind of model; leave it out")
    return given(options)
