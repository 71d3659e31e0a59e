"""`cellwright train`."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from cellwright.cli.options import Config, Device, Valid, given, with_settings
from cellwright.cli.terminal import show
from cellwright.tasks import MODELS, model_class, settings_class

app = typer.Typer(help="Train a model on your files.", no_args_is_help=True)


def _add_command(task: str) -> None:
    settings = settings_class(task)
    preset_option = Option(
        metavar="NAME", help=f"{', '.join(settings.presets)}.", hidden=not settings.presets
    )

    @app.command(task, help=settings.__doc__)
    @with_settings(settings)
    def train(
        file: Annotated[Path, Argument(metavar="TRAIN", help="The training data, plain or .gz.")],
        out: Annotated[Path, Option(metavar="RUN", help="The folder to write the run to.")],
        valid: Valid = None,
        preset: Annotated[str | None, preset_option] = None,
        start_from: Annotated[
            Path | None, Option("--from", metavar="RUN", help="Start from that run's weights, on new data.")
        ] = None,
        config: Config = None,
        encoding: Annotated[
            str | None, Option(metavar="NAME", help="The encoding of TRAIN and --valid.  [default: utf-8]")
        ] = None,
        resume: Annotated[bool, Option("--resume", help="Continue RUN from its last checkpoint.")] = False,
        overwrite: Annotated[bool, Option("--overwrite", help="Discard the run that RUN holds.")] = False,
        max_steps: Annotated[int | None, Option(help="Stop when the run has made this many updates.")] = None,
        device: Device = None,
        **options: Any,
    ) -> None:
        model_class(task).train(
            file,
            out,
            valid=valid,
            preset=preset,
            start_from=start_from,
            encoding=encoding,
            max_steps=max_steps,
            resume=resume,
            overwrite=overwrite,
            device=device,
            **given(options),
        )
        if os.environ.get("RANK", "0") == "0":
            _show_best(out)


def _show_best(out: Path) -> None:
    from cellwright.training.curve import headline
    from cellwright.training.run import Run

    if best := Run(out).best_row():
        score = headline(best)
        show(f"{out}: validation {score} {best[f'valid_{score}']:.5g} in epoch {best['epoch']}")


for _task in MODELS:
    _add_command(_task)
