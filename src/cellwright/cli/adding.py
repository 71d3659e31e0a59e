"""`cellwright experiment adding`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from cellwright.cli.options import AsJson, Config, Device, Paper, Results, cells_option, given, with_settings
from cellwright.cli.terminal import show_results
from cellwright.experiments.settings.trials import AddingSettings


@with_settings(AddingSettings)
def adding(
    cells: Annotated[list[str] | None, cells_option("rnn, relu, irnn, lstm, indrnn")] = None,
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
    out: Results = Path("runs/adding"),
    paper: Paper = False,
    as_json: AsJson = False,
    config: Config = None,
    device: Device = None,
    **options: Any,
) -> None:
    """How far back can each cell remember? Two of T numbers are marked, and the answer is their sum.

    Each cell tries one rate after another until it solves a length. The same command resumes; other
    cells, lengths or rates add to the results.
    """
    from cellwright.experiments.adding import CELLS, run

    chosen: dict[str, Any] = {"cells": cells or CELLS, "lengths": lengths, "learning_rates": learning_rates}
    results = run(out, paper=paper, device=device, **chosen, **given(options))
    show_results(results, results["summary"], as_json, out)
