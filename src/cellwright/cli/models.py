"""Commands that use a trained model."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from cellwright.cli.options import Encoding, RunFolder
from cellwright.cli.terminal import show, warn


def evaluate(
    run: RunFolder,
    file: Annotated[Path, Argument(metavar="FILE", help="A text file, plain or .gz.")],
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    batch_size: Annotated[int, Option(help="Score the file in this many pieces side by side: faster.")] = 1,
    encoding: Encoding = "utf-8",
) -> None:
    """Score a trained model on every token of a file."""
    from cellwright.tasks import load

    scores = load(run).evaluate(file, encoding=encoding, batch_size=batch_size)
    if as_json:
        show(json.dumps(scores))
    else:
        for name, score in scores.items():
            show(f"{name.replace('_', ' '):<20}{round(score, 3)}")


def generate(
    run: RunFolder,
    prompt: Annotated[str, Option(help="The text to continue.")] = "",
    length: Annotated[int, Option(help="Tokens to add.")] = 200,
    temperature: Annotated[float, Option(help="Lower is safer; 0 always takes the likeliest token.")] = 1.0,
    top_k: Annotated[int | None, Option(help="Draw only from this many of the likeliest tokens.")] = None,
    seed: Annotated[int | None, Option(help="Makes the sample repeatable.")] = None,
) -> None:
    """Sample text from a language model."""
    from cellwright.tasks import load

    model = load(run)
    if unknown := model.unknown_tokens(prompt):
        warn(f"not in the vocabulary, so read as <unk>: {', '.join(map(repr, unknown))}")
    show(model.generate(prompt, length=length, temperature=temperature, top_k=top_k, seed=seed))
