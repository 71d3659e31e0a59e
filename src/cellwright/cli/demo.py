"""`cellwright demo`."""

import tempfile
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from cellwright.cli.terminal import show, warn

_OPTIONS: dict[str, Any] = {
    "unit": "char",
    "layers": 1,
    "hidden_size": 256,
    "batch_size": 16,
    "dropout": 0.1,
    "learning_rate": 5e-3,
}


def demo(
    seconds: Annotated[int, Option(min=1, help="About how long to train.")] = 35,
    out: Annotated[Path | None, Option(metavar="RUN", help="Keep the run in this folder.")] = None,
) -> None:
    """Train a character model on Python's own help text; show a sample and the speed."""
    from pydoc_data.topics import topics

    import torch

    from cellwright.tasks.lm import Settings, step_seconds, train

    text = "\n".join(topics.values())
    settings = Settings.choose(None, _OPTIONS)
    warn("timing the same LSTM language model on cellwright and on torch.nn")
    times = step_seconds(settings, vocabulary_size=len(set(text)))

    warn(f"training it on Python's help topics for about {seconds} s")
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "python-help.txt")
        file.write_text(text, encoding="utf-8")
        steps = 1 + int(seconds / times["cellwright"])
        model = train(file, out or Path(scratch, "run"), max_steps=steps, **_OPTIONS)

    show(f"\nA sample:\n\n{model.generate('The function ', length=500, temperature=0.6, seed=0)}\n")
    show(f"A whole training step (CPU threads: {torch.get_num_threads()}):\n")
    characters = settings.batch_size * settings.unroll
    for name, time in ("cellwright", times["cellwright"]), ("torch.nn", times["torch"]):
        show(f"  {name:<12}{time * 1000:6.1f} ms  {characters / time:9,.0f} characters/s")
    show(f"\ncellwright runs at {times['torch'] / times['cellwright']:.2f} times the speed of torch.nn.")
