"""`cellwright experiment adding`."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from cellwright.cli.options import AsJson, Config, given, with_settings
from cellwright.cli.terminal import show, show_table, warn
from cellwright.experiments.trial_settings import AddingSettings
from cellwright.tasks.settings.cells import CELL_HELP

Cells = Annotated[list[str] | None, Option("--cell", metavar="NAME", help=f"Repeatable. {CELL_HELP}")]
Paper = Annotated[
    bool, Option("--paper", help="The full setting of Li et al. (2018), which takes many hours.")
]
Device = Annotated[Literal["cpu", "cuda"] | None, Option(help="[default: a GPU if there is one]")]


@with_settings(AddingSettings)
def adding(
    cells: Cells = None,
    lengths: Annotated[
        list[int] | None,
        Option("--length", "-T", metavar="N", help="Steps a sequence; repeatable.  [default: 20, 100]"),
    ] = None,
    learning_rates: Annotated[
        list[float] | None,
        Option(
            "--learning-rate",
            "--lr",
            metavar="RATE",
            help="Adam's rate; repeatable.  [default: 5e-3, 5e-4, 5e-5]",
        ),
    ] = None,
    out: Annotated[Path, Option(metavar="FOLDER", help="For results, plot and trials.")] = Path(
        "runs/adding"
    ),
    paper: Paper = False,
    as_json: AsJson = False,
    config: Config = None,
    device: Device = None,
    **options: Any,
) -> None:
    """How far back can each cell remember? Two of T numbers are marked, and the answer is their sum.

    Each cell tries one rate after another until it solves a length. Without --cell, compares rnn, relu,
    irnn, lstm and indrnn. The same command resumes; other cells, lengths or rates add to the results.
    """
    from cellwright.experiments.adding import CELLS, run

    chosen: dict[str, Any] = {"cells": cells or CELLS, "lengths": lengths, "learning_rates": learning_rates}
    show_results(run(out, paper=paper, device=device, **chosen, **given(options)), as_json, out)


def show_results(results: dict[str, Any], as_json: bool, out: Path) -> None:
    if as_json:
        show(json.dumps(results, indent=1))
    else:
        show_table(
            [{key.replace("_", " "): value for key, value in row.items()} for row in results["summary"]]
        )
    warn(f"wrote results.json and {results['experiment']}.png in {out}")
