"""`cellwright experiment`. The study of variants has commands of its own, in `variants.py`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

from cellwright.cli import variants
from cellwright.cli.options import (
    AsJson,
    Config,
    Device,
    Encoding,
    Paper,
    Results,
    Valid,
    cells_option,
    given,
    with_settings,
)
from cellwright.cli.terminal import show_results
from cellwright.experiments.settings.dropout import FIXED, Settings
from cellwright.experiments.settings.trials import AddingSettings, MnistSettings

app = Typer(help="Compare cells on the classic experiments.", no_args_is_help=True)
app.add_typer(variants.app, name="variants")


@app.command()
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


@app.command()
@with_settings(MnistSettings)
def mnist(
    data: Annotated[Path, Argument(metavar="DATA", help="The folder of the four IDX files, plain or .gz.")],
    cells: Annotated[list[str] | None, cells_option("irnn, lstm, a deep indrnn")] = None,
    out: Annotated[
        Path | None,
        Option(metavar="FOLDER", help="For results, plot and trials.  [default: runs/[permuted-]mnist]"),
    ] = None,
    paper: Paper = False,
    as_json: AsJson = False,
    config: Config = None,
    device: Device = None,
    **options: Any,
) -> None:
    """Classify MNIST's digits from one pixel at a time, in order or permuted.

    The same command resumes; other cells, with options of their own, add to the results.
    """
    from cellwright.experiments.mnist import CELLS, default_folder, run

    out = out or default_folder(bool(options["permuted"]))
    results = run(data, out, cells=cells or CELLS, paper=paper, device=device, **given(options))
    show_results(results, results["summary"], as_json, out)


@app.command()
@with_settings(Settings, without=FIXED)
def dropout(
    file: Annotated[Path, Argument(metavar="TRAIN", help="The training text, plain or .gz.")],
    valid: Valid = None,
    test: Annotated[Path | None, Option(metavar="FILE", help="Test text.")] = None,
    out: Results = Path("runs/dropout"),
    cell: Annotated[list[str] | None, cells_option("lstm")] = None,
    paper: Paper = False,
    config: Config = None,
    encoding: Encoding = "utf-8",
    device: Device = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Compare three places for dropout in a language model.

    Nowhere; on the connections that are not recurrent, as Zaremba et al. (2014) advise; and on the recurrent
    state as well, with a fresh mask at each step. The table holds perplexities. Run it again to resume.
    """
    from cellwright.experiments.dropout import run, table

    results = run(
        file,
        out,
        valid=valid,
        test=test,
        cells=cell or ["lstm"],
        paper=paper,
        encoding=encoding,
        device=device,
        **given(options),
    )
    show_results(results, table(results), as_json, out)
