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
    "weight_dropout": 0.0,
    "learning_rate": 5e-3,
}


def demo(
    seconds: Annotated[int, Option(min=1, help="About how long to train.")] = 30,
    out: Annotated[Path | None, Option(metavar="RUN", help="Keep the run in this folder.")] = None,
) -> None:
    """Race a custom loop and an LSTM against PyTorch, and train a character model on Python's help text."""
    from pydoc_data.topics import topics

    import torch

    from cellwright.tasks.lm import Settings, step_seconds, train

    warn("timing a selective scan (Mamba's loop) through cw.scan and as a PyTorch loop")
    loop_times = _race("selective-scan")

    text = "\n".join(topics.values())
    settings = Settings.choose(None, _OPTIONS)
    warn("timing the same LSTM language model on cellwright and on torch.nn")
    times = step_seconds(settings, vocabulary_size=len(set(text)))

    warn(f"training it on Python's help topics for about {seconds} s")
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "python-help.txt")
        file.write_text(text, encoding="utf-8")
        steps = 1 + int(seconds / times["cellwright"])
        epochs = 1 + steps * settings.batch_size * settings.unroll // len(text)
        model = train(file, out or Path(scratch, "run"), epochs=epochs, max_steps=steps, **_OPTIONS)

    show(f"\nA sample:\n\n{model.generate('The function ', length=500, temperature=0.6, seed=0)}\n")
    show(f"Training steps (CPU threads: {torch.get_num_threads()}):")
    _show_race("That model, a stock LSTM", times["cellwright"], "torch.nn", times["torch"])
    _show_race("A custom loop, the selective scan", loop_times[0], "PyTorch loop", loop_times[1])
    show("\nFor other kinds of loop, run: cellwright bench loops")


def _race(name: str) -> tuple[float, float]:
    """Seconds for one loop of the benchmark, forward and backward: ours, and the PyTorch loop's."""
    from cellwright.bench import loop_problem, suites, timing

    (case,) = suites.SUITES["cpu"]["loops"].cases([name], (), "cpu")
    problem = loop_problem.LoopProblem(case)
    calls = {"ours": loop_problem.ours(problem).call, "loop": loop_problem.loop(problem).call}
    for call in calls.values():
        call()
    times = timing.interleave(calls, ["loop"], seconds=1)
    return times["ours"].median, times["loop"].median


def _show_race(title: str, ours: float, rival: str, theirs: float) -> None:
    show(f"\n{title}: {theirs / ours:.1f} times the speed\n")
    for name, seconds in ("cellwright", ours), (rival, theirs):
        show(f"  {name:<14}{seconds * 1000:7.1f} ms")
