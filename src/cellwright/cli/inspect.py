"""`cellwright inspect`."""

import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from cellwright import plots
from cellwright.cli.options import AsJson, Encoding, OwnCell, RunFolder, cells_option
from cellwright.cli.terminal import show, show_results
from cellwright.errors import InputError, require
from cellwright.tasks.settings.cells import BUILT_IN, CELL_HELP, resolve, short_name

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from cellwright.inspection.subjects import Subject

app = typer.Typer(help="See inside a recurrent net.", no_args_is_help=True)

_CELLS, _GAINS = ["rnn", "lstm", "irnn", "indrnn"], [1.0, 5.0]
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
Length = Annotated[int, Option(min=1, max=100_000, help="Fresh layers: steps of random input.")]
Layers = Annotated[int, Option(min=1, max=100, help="Fresh layers: how many.")]
Units = Annotated[int, Option(min=1, max=4096, help="Fresh layers: units in each.")]
Seed = Annotated[int, Option(min=0, max=2**31, help="Of whatever is drawn.")]
Out = Annotated[
    Path, Option(metavar="FOLDER", help="Where the JSON and the plot go, replacing earlier ones.")
]


@app.command()
def gradients(
    run: Trained = None,
    cell: Annotated[list[str] | None, cells_option(", ".join(_CELLS))] = None,
    gain: Annotated[
        list[float] | None,
        Option(help="Fresh layers: multiplies the recurrent weights. Repeatable.  [default: 1, 5]"),
    ] = None,
    length: Length = 200,
    layers: Layers = 4,
    hidden_size: Units = 128,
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

    subjects: dict[str, Subject] = {}
    if run:
        require(len(cell or []) <= 1, "cell", cell, "only the one that the run was trained with")
        require(not gain, "gain", gain, "none, as it applies to fresh layers")
        own = cell[0] if cell else None
        subjects[run.name] = inspection.trained(
            run, text=text, file=file, cell=own, encoding=encoding, seed=seed
        )
    else:
        _refuse_input(text, file)
        for name in map(resolve, cell or _CELLS):
            for each in gain or (_GAINS if name in BUILT_IN else [1.0]):
                require(abs(each) <= 1e6, "gain", each, "a number of at most 1e6")
                subject = inspection.fresh(name, length, layers, hidden_size, each, seed)
                subjects[short_name(name) + f" x{each:g}" * (each != 1)] = subject
    flows = {name: inspection.gradients(s.module, s.x, s.lengths, seed) for name, s in subjects.items()}
    rows = [{"network": name} | row for name, flow in flows.items() for row in flow.rows()]
    _report(
        out / "gradients", rows, {name: flow.as_json() for name, flow in flows.items()}, draw(flows), as_json
    )


@app.command()
def neurons(
    run: Trained = None,
    cell: Annotated[str | None, Option(metavar="NAME", help=f"{CELL_HELP}  [default: lstm]")] = None,
    length: Length = 100,
    layers: Layers = 1,
    hidden_size: Units = 32,
    text: Text = None,
    file: File = None,
    encoding: Encoding = "utf-8",
    seed: Seed = 0,
    out: Out = _OUT,
    as_json: AsJson = False,
) -> None:
    """States and gates over an input, IndRNN's memory times, and the neuron that does the adding."""
    from cellwright import inspection

    if run:
        subject = inspection.trained(run, text=text, file=file, cell=cell, encoding=encoding, seed=seed)
    else:
        _refuse_input(text, file)
        subject = inspection.fresh(cell or "lstm", length, layers, hidden_size, seed=seed)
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
    from cellwright.tasks import load

    found = inspection.neighbours(load(run, cell), words, count)
    _report(out / "neighbours", found.rows(), found.as_json(), found.figure(), as_json)


def _refuse_input(text: str | None, file: Path | None) -> None:
    if text is not None or file is not None:
        raise InputError("--text and --file need a trained RUN to read them; fresh layers read noise")


def _report(stem: Path, rows: list[dict[str, Any]], results: Any, figure: "Figure", as_json: bool) -> None:
    stem.parent.mkdir(parents=True, exist_ok=True)
    stem.with_suffix(".json").write_text(json.dumps(results) + "\n")
    plots.save(figure, stem.with_suffix(".png"))
    show_results(results, rows, as_json, stem.parent)
