"""`cellwright experiment dropout`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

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
