"""`cellwright train`."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from cellwright.cli.options import Encoding
from cellwright.cli.terminal import show

app = typer.Typer(help="Train a model on your files.", no_args_is_help=True)


@app.command()
def lm(
    context: typer.Context,
    file: Annotated[Path, Argument(metavar="TRAIN", help="A text file, plain or .gz.")],
    out: Annotated[Path, Option(metavar="RUN", help="The folder to write the run to.")],
    valid: Annotated[
        Path | None, Option(metavar="FILE", help="Validation text. Without it, the end of TRAIN is held out.")
    ] = None,
    preset: Annotated[
        str | None, Option(metavar="NAME", help="zaremba-small, zaremba-medium or zaremba-large.")
    ] = None,
    unit: Annotated[Literal["word", "char"] | None, Option(help="What a token is.  [default: word]")] = None,
    cell: Annotated[Literal["lstm", "gru", "rnn"] | None, Option(help="[default: lstm]")] = None,
    layers: Annotated[int | None, Option(help="Recurrent layers.")] = None,
    hidden_size: Annotated[int | None, Option(help="Units a layer.")] = None,
    embedding_size: Annotated[int | None, Option(help="Width of a token's embedding.")] = None,
    dropout: Annotated[float | None, Option(help="Dropout on the non-recurrent connections.")] = None,
    batch_size: Annotated[int | None, Option(help="Streams of text read side by side.")] = None,
    unroll: Annotated[int | None, Option(help="Time steps that a gradient flows through.")] = None,
    learning_rate: Annotated[float | None, Option("--learning-rate", "--lr", help="The first rate.")] = None,
    clip: Annotated[float | None, Option(help="The largest gradient norm.")] = None,
    min_count: Annotated[int | None, Option(help="Rarer tokens become <unk>.")] = None,
    max_vocabulary: Annotated[int | None, Option(help="Keep this many of the most frequent tokens.")] = None,
    epochs: Annotated[int | None, Option(help="The most passes over the text.")] = None,
    patience: Annotated[int | None, Option(help="Stop after this many epochs without a gain.")] = None,
    max_steps: Annotated[int | None, Option(help="Stop when the run has made this many updates.")] = None,
    seed: Annotated[int | None, Option(help="[default: 0]")] = None,
    device: Annotated[Literal["cpu", "cuda"] | None, Option(help="[default: a GPU if there is one]")] = None,
    resume: Annotated[bool, Option("--resume", help="Continue RUN from its last checkpoint.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Discard the run that RUN holds.")] = False,
    encoding: Encoding = "utf-8",
) -> None:
    """Train a language model on words or characters. Options override the preset."""
    from cellwright.tasks.lm import train
    from cellwright.training.run import BEST, Run

    train(**{name: value for name, value in context.params.items() if value is not None})
    if (run := Run(out)).has(BEST):
        _, best = run.read_checkpoint(BEST)
        show(f"{out}: validation perplexity {best['valid_perplexity']:.2f} in epoch {best['epoch']}")
