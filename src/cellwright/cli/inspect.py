"""`cellwright inspect`."""

import itertools
import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from cellwright import plots
from cellwright.cli.options import AsJson, Encoding, OwnCell, RunFolder, cells_option, given
from cellwright.cli.terminal import show, show_results
from cellwright.errors import InputError, require
from cellwright.experiments.entrants import name_of, resolved
from cellwright.tasks import load
from cellwright.tasks.settings.cells import CELL_HELP

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from cellwright.inspection.subjects import Subject

app = typer.Typer(help="See inside a recurrent net.", no_args_is_help=True)

_CELLS, _GAINS = ["rnn", "lstm", "irnn", "indrnn"], [1.0, 5.0]
_SIZES = {
    "length": ("steps of random input", 100_000),
    "layers": ("how many", 100),
    "hidden_size": ("units in each", 4096),
}
_DEEP = {"length": 200, "layers": 4, "hidden_size": 128}
_SMALL = {"length": 100, "layers": 1, "hidden_size": 32}
_OUT = Path("runs/inspect")

Trained = Annotated[
    Path | None,
    Argument(
        metavar="RUN",
        help="A run of `train`, or a trial of `experiment adding` or `mnist`. Without it, fresh layers.",
    ),
]
Text = Annotated[str | None, Option(help="The input, for a model of texts.")]
File = Annotated[
    Path | None, Option("--file", metavar="FILE", help="The input, as `predict` takes it; or MNIST's folder.")
]
Seed = Annotated[int, Option(min=0, max=2**31, help="Of whatever is drawn.")]
Out = Annotated[
    Path, Option(metavar="FOLDER", help="Where the JSON and the plot go, replacing earlier ones.")
]


def _size(name: str, defaults: dict[str, int]) -> Any:
    text, most = _SIZES[name]
    return Option(min=1, max=most, help=f"Fresh layers: {text}.  [default: {defaults[name]}]")


@app.command()
def gradients(
    run: Trained = None,
    cell: Annotated[list[str] | None, cells_option(", ".join(_CELLS))] = None,
    gain: Annotated[
        list[float] | None,
        Option(help="Fresh layers: multiplies the recurrent weights. Repeatable.  [default: 1, 5]"),
    ] = None,
    length: Annotated[int | None, _size("length", _DEEP)] = None,
    layers: Annotated[int | None, _size("layers", _DEEP)] = None,
    hidden_size: Annotated[int | None, _size("hidden_size", _DEEP)] = None,
    text: Text = None,
    file: File = None,
    encoding: Encoding = "utf-8",
    seed: Seed = 0,
    out: Out = _OUT,
    as_json: AsJson = False,
) -> None:
    """The gradient's size against distance in time and against depth."""
    from cellwright import inspection
    from cellwright.inspection.flow import draw

    sizes = given({"length": length, "layers": layers, "hidden_size": hidden_size})
    _check_options(run, sizes | given({"gain": gain or None}), text, file)
    if run:
        require(len(cell or []) <= 1, "cell", cell, "only the one that the run was trained with")
        own = cell[0] if cell else None
        subject = inspection.trained(run, text=text, file=file, cell=own, encoding=encoding, seed=seed)
        subjects = {run.name: subject}
    else:
        subjects = _fresh_subjects(cell or _CELLS, gain, **_DEEP | sizes, seed=seed)
    flows = {name: inspection.gradients(s.module, s.x, s.lengths, seed) for name, s in subjects.items()}
    rows = [{"network": name} | row for name, flow in flows.items() for row in flow.rows()]
    _report(
        out / "gradients", rows, {name: flow.as_json() for name, flow in flows.items()}, draw(flows), as_json
    )


@app.command()
def neurons(
    run: Trained = None,
    cell: Annotated[str | None, Option(metavar="NAME", help=f"{CELL_HELP}  [default: lstm]")] = None,
    length: Annotated[int | None, _size("length", _SMALL)] = None,
    layers: Annotated[int | None, _size("layers", _SMALL)] = None,
    hidden_size: Annotated[int | None, _size("hidden_size", _SMALL)] = None,
    text: Text = None,
    file: File = None,
    encoding: Encoding = "utf-8",
    seed: Seed = 0,
    out: Out = _OUT,
    as_json: AsJson = False,
) -> None:
    """States and gates over an input, IndRNN's memory times, and the neuron that does the adding."""
    from cellwright import inspection

    sizes = given({"length": length, "layers": layers, "hidden_size": hidden_size})
    _check_options(run, sizes, text, file)
    if run:
        subject = inspection.trained(run, text=text, file=file, cell=cell, encoding=encoding, seed=seed)
    else:
        subject = inspection.fresh(cell or "lstm", **_SMALL | sizes, seed=seed)
    activity = inspection.neurons(subject.module, subject.first_sequence(), subject.steps)
    if subject.problem:
        activity = replace(activity, readout=inspection.best_neuron(subject.module, *subject.problem))
    _report(out / "neurons", activity.rows(), activity.as_json(), activity.figure(), as_json)
    if (readout := activity.readout) and not as_json:
        show(f"\nThe last layer's best single neuron: {readout.describe()}")


@app.command()
def neighbours(
    run: RunFolder,
    words: Annotated[list[str], Argument(metavar="WORD", help="Seen in training or not.")],
    count: Annotated[int, Option(help="Neighbours of each word.")] = 5,
    cell: OwnCell = None,
    out: Out = _OUT,
    as_json: AsJson = False,
) -> None:
    """A language model's nearest words, before and after the highway."""
    from cellwright import inspection

    found = inspection.neighbours(load(run, cell), words, count)
    _report(out / "neighbours", found.rows(), found.as_json(), found.figure(), as_json)


def _check_options(run: Path | None, of_fresh: dict[str, Any], text: str | None, file: Path | None) -> None:
    if run is None and (text is not None or file is not None):
        raise InputError("--text and --file need a trained RUN to read them; fresh layers read noise")
    for name, value in of_fresh.items():
        require(run is None, name, value, "none, as it applies to fresh layers")


def _fresh_subjects(cells: list[str], gains: list[float] | None, **options: int) -> "dict[str, Subject]":
    from cellwright import inspection

    subjects = {}
    for cell, gain in itertools.product(resolved(cells), gains or _GAINS):
        require(abs(gain) <= 1e6, "gain", gain, "a number of at most 1e6")
        name = name_of(cell) + f" x{gain:g}" * (gain != 1)
        try:
            subjects[name] = inspection.fresh(cell, gain=gain, **options)
        except InputError:
            if gains or gain == 1:  # a default gain is left out where there is nothing to multiply
                raise
    return subjects


def _report(stem: Path, rows: list[dict[str, Any]], results: Any, figure: "Figure", as_json: bool) -> None:
    stem.parent.mkdir(parents=True, exist_ok=True)
    stem.with_suffix(".json").write_text(json.dumps(results) + "\n")
    plots.save(figure, stem.with_suffix(".png"))
    show_results(results, rows, as_json, stem.parent)
