"""`cellwright experiment mnist`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from cellwright.cli.options import AsJson, Config, Device, Paper, cells_option, given, with_settings
from cellwright.cli.terminal import show_results
from cellwright.experiments.settings.trials import MnistSettings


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
