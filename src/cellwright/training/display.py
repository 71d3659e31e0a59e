"""Progress on standard error: a live bar on a terminal, an occasional line elsewhere."""

import math
import sys
import time
from contextlib import suppress
from datetime import timedelta
from typing import Self

import rich.console
import rich.progress

from cellwright.printing import print_escaped


def note(message: str, quiet: bool) -> None:
    if not quiet:
        with _despite_closed_terminal():
            print_escaped(message, sys.stderr)


def _despite_closed_terminal() -> suppress:
    """Progress that cannot be shown must not end the training, nor keep it from saving."""
    return suppress(OSError)


class ProgressBar:
    def __init__(self, first_step: int, last_step: int, quiet: bool) -> None:
        console = rich.console.Console(stderr=True, soft_wrap=True)
        self._quiet, self._live = quiet, console.is_interactive and not quiet
        self._bar = rich.progress.Progress(
            rich.progress.BarColumn(),
            rich.progress.TextColumn("{task.description}", markup=False),
            console=console,
            auto_refresh=False,  # a drawing thread would take a core from the kernels
            transient=True,
            redirect_stdout=False,
            disable=not self._live,
        )
        self._row = self._bar.add_task("starting", total=last_step, completed=first_step)
        self._last_step = last_step
        self._shown_at = time.monotonic()
        self._origin: tuple[int, float] | None = None
        self._unreported, self._reported_at = "", -math.inf

    def __enter__(self) -> Self:
        if self._live:
            with _despite_closed_terminal():
                self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            with _despite_closed_terminal():
                self._bar.stop()
        note(self._unreported, self._quiet or not self._unreported)

    def report(self, line: str) -> None:
        """Print at most one lasting line a second, and the last of all on leaving."""
        self._unreported = line
        if time.monotonic() - self._reported_at >= 1:
            note(line, self._quiet)
            self._unreported, self._reported_at = "", time.monotonic()

    def update(self, step: int, status: str) -> None:
        now = time.monotonic()
        if self._origin is None:  # the first step compiles kernels, so it says nothing about the pace
            self._origin = step, now
        elif now - self._shown_at >= (0.5 if self._live else 30):
            self._shown_at = now
            pace = (now - self._origin[1]) / (step - self._origin[0])
            status = f"{status}  {timedelta(seconds=round(pace * (self._last_step - step)))} left"
            if self._live:
                with _despite_closed_terminal():
                    self._bar.update(self._row, completed=step, description=status, refresh=True)
            else:
                note(f"step {step}/{self._last_step}  {status}", self._quiet)
