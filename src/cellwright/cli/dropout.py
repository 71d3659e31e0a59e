"""`cellwright experiment dropout`."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from cellwright.cli.options import AsJson, Config, Encoding, given, with_settings
from cellwright.cli.terminal import show, show_table
from cellwright.experiments.dropout_settings import FIXED, PAPER_PRESET, Settings
from cellwright.tasks.settings.cells import CELL_HELP


@with_settings(Settings, without=FIXED)
def dropout(
    file: Annotated[Path, Argument(metavar="TRAIN", help="The training text, plain or .gz.")],
    valid: Annotated[
        Path | None, Option(metavar="FILE", help="Validation text. Without it, part of TRAIN is held out.")
    ] = None,
    test: Annotated[Path | None, Option(metavar="FILE", help="Test text.")] = None,
    out: Annotated[Path, Option(metavar="FOLDER", help="For runs, results.json and the plot.")] = Path(
        "runs/dropout"
    ),
    cell: Annotated[
        list[str] | None, Option(metavar="NAME", help=f"{CELL_HELP} Repeatable.  [default: lstm]")
    ] = None,
    paper: Annotated[bool, Option("--paper", help=f"Start from the preset {PAPER_PRESET}.")] = False,
    config: Config = None,
    encoding: Encoding = "utf-8",
    device: Annotated[Literal["cpu", "cuda"] | None, Option(help="[default: a GPU if there is one]")] = None,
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
    if as_json:
        show(json.dumps(results, indent=1))
    else:
        show_table(table(results))
