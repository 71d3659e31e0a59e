"""`cellwright experiment variants`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from cellwright.cli.options import (
    AsJson,
    Config,
    Device,
    Encoding,
    Paper,
    Results,
    cells_option,
    given,
    with_settings,
)
from cellwright.cli.terminal import show, show_results, show_table
from cellwright.experiments.settings.variants import CHORALES, DECIDED, VARIANTS, ChoraleSettings, search_type
from cellwright.tasks import MODELS, settings_class

app = typer.Typer(
    help="Greff's study: a random search for each cell, then a test of each against the first.\n\n"
    "Run the same command again to resume, or several times at once to share the work.",
    no_args_is_help=True,
)


def _add_command(task: str, settings: type, summary: str, data: str) -> None:
    def part(text: str) -> Any:
        return Option(metavar="FILE", help=text, hidden=task == CHORALES)

    valid_option = part("Validation data. Without it, part of FILE is held out.")
    test_option = part("Test data. Without it, cells are compared on validation.")
    cell_option = cells_option("the nine LSTM variants; the first is the baseline")

    @app.command(task, help=summary)
    @with_settings(settings, without=DECIDED)
    @with_settings(search_type(task))
    def variants(
        file: Annotated[Path, Argument(metavar="FILE", help=data)],
        valid: Annotated[Path | None, valid_option] = None,
        test: Annotated[Path | None, test_option] = None,
        out: Results = Path("runs/variants"),
        cell: Annotated[list[str] | None, cell_option] = None,
        paper: Paper = False,
        storage: Annotated[
            str | None, Option(metavar="URL", help="A database for Optuna.  [default: a journal in FOLDER]")
        ] = None,
        config: Config = None,
        encoding: Encoding = "utf-8",
        device: Device = None,
        as_json: AsJson = False,
        **options: Any,
    ) -> None:
        from cellwright.experiments.variants import run

        results = run(
            file,
            out,
            task=task,
            valid=valid,
            test=test,
            cells=cell or VARIANTS,
            paper=paper,
            storage=storage,
            encoding=encoding,
            device=device,
            **given(options),
        )
        if not as_json:
            _show(results)
        show_results(results, [], as_json, out)


def _show(results: dict[str, Any]) -> None:
    from cellwright.experiments.variants import report

    score = report.score_name(results)
    show(f"The {score} of the trials that are best on validation:")
    show_table(report.comparison_table(results))
    if shares := report.importance_table(results):
        show("\nThe share of the variance that each hyperparameter explains:")
        show_table(shares)
    if best := results["best"]:
        trial = f"{best['cell']}, {report.describe_point(best)}"
        show(f"\nBest on validation: {trial}: {score} {best['score']:.5g}")
    else:
        show("\nEvery trial diverged; start a study with a lower --min-rate and --max-rate.")


_add_command(CHORALES, ChoraleSettings, "On next-frame prediction of JSB Chorales.", "The chorales as JSON.")
for _task in MODELS:
    _add_command(
        _task, settings_class(_task), f"On your own files, as for `train {_task}`.", "The training data."
    )
