"""The one training loop."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict

from cellwright.training.display import ProgressBar, note
from cellwright.training.errors import RunError
from cellwright.training.learner import Learner
from cellwright.training.progress import Progress
from cellwright.training.recipe import Recipe
from cellwright.training.run import BEST, LAST, Run
from cellwright.training.task import Task

CHECKPOINT_SECONDS = 60.0


class Loop:
    """Trains a task in a run folder, from that folder's last checkpoint if it has one."""

    def __init__(
        self, task: Task, recipe: Recipe, run: Run, quiet: bool = False, device: str | None = None
    ) -> None:
        self.task, self.recipe, self.run, self.quiet = task, recipe, run, quiet
        self.learner = Learner(task, recipe, device)
        self.progress = Progress(recipe.learning_rate)
        if run.has(LAST):
            with run.reading(LAST):
                snapshot, notes = run.read_checkpoint(LAST)
                self.progress = Progress(**notes)
                self.learner.restore(snapshot, self.progress.step)
            note(f"resuming after step {self.progress.step}", quiet)
        self._saved_at = time.monotonic()

    def train(self, max_steps: int | None = None) -> None:
        """Go on until the last epoch, a lasting plateau, or `max_steps` steps since the run began."""
        last_step = self.recipe.epochs * self.task.steps_per_epoch
        last_step = min(last_step, max_steps or last_step)
        if self.progress.step >= last_step:
            note("nothing is left to train; raise --epochs or --max-steps to go on", self.quiet)
        try:
            with _deferred_interrupt() as stop, ProgressBar(self.progress.step, last_step, self.quiet) as bar:
                while self.progress.step < last_step and not self.progress.has_stalled(self.recipe):
                    self._train_epoch(last_step, bar, stop)
                    if stop.is_set():
                        note(f"stopped and saved at step {self.progress.step}; --resume goes on", self.quiet)
                        raise KeyboardInterrupt
        except FloatingPointError as error:
            kept = "the last good checkpoint is kept" if self.run.has(LAST) else "nothing was saved yet"
            raise RunError(
                f"{self.run.folder}: training diverged at step {self.progress.step} ({error}); {kept}; "
                "start a run with a lower --learning-rate"
            ) from None
        if self.progress.has_stalled(self.recipe):
            note("stopped early: the validation loss no longer falls (see --patience)", self.quiet)

    def _train_epoch(self, last_step: int, bar: ProgressBar, stop: threading.Event) -> None:
        progress = self.progress
        epoch, first = divmod(progress.step, self.task.steps_per_epoch)
        last_step = min(last_step, (epoch + 1) * self.task.steps_per_epoch)
        if first == 0:
            self.learner.state = ()
        for batch in self.task.batches(epoch, first):
            started = time.perf_counter()
            progress.step += 1
            outcome = self.learner.step(batch, progress.learning_rate)
            progress.loss += outcome.loss
            progress.items += outcome.items
            progress.seconds += time.perf_counter() - started
            bar.update(progress.step, self._status(epoch))
            if progress.step == last_step:
                self._validate(epoch)
                break
            if stop.is_set():
                break
            if time.monotonic() - self._saved_at >= CHECKPOINT_SECONDS:
                self._save()
        self._save()

    def _status(self, epoch: int) -> str:
        progress = self.progress
        return (
            f"epoch {epoch + 1}/{self.recipe.epochs}  loss {progress.loss / progress.items:.3f}  "
            f"{progress.items / progress.seconds:,.0f} {self.task.item_name}/s"
        )

    def _validate(self, epoch: int) -> None:
        progress = self.progress
        scores = self.learner.validate()
        row = {
            "epoch": epoch + 1,
            "step": progress.step,
            "learning_rate": progress.learning_rate,
            "train_loss": progress.loss / progress.items,
            f"{self.task.item_name}_per_second": progress.items / progress.seconds,
        } | {f"valid_{name}": score for name, score in scores.items()}
        progress.history.append(row)
        if progress.best() is row:
            self.run.write_checkpoint(BEST, {"weights": self.learner.result.state_dict()}, row)
        self.run.write_metrics(progress.history)
        listed = ", ".join(f"{name.replace('_', ' ')} {score:.5g}" for name, score in scores.items())
        note(f"{self._status(epoch)}  lr {progress.learning_rate:.3g}  valid: {listed}", self.quiet)
        if progress.step % self.task.steps_per_epoch == 0:
            progress.end_epoch(epoch + 1, scores["loss"], self.recipe)

    def _save(self) -> None:
        # Written after the other files: a run killed before this point repeats the steps that made them.
        self.run.write_checkpoint(LAST, self.learner.snapshot(), asdict(self.progress))
        self._saved_at = time.monotonic()


@contextmanager
def _deferred_interrupt() -> Iterator[threading.Event]:
    """Turn a first Ctrl-C or SIGTERM into an event, so that the step can finish. A second acts at once."""
    stop = threading.Event()

    def handle(*_: object) -> None:
        if stop.is_set():
            raise KeyboardInterrupt
        stop.set()

    on_main_thread = threading.current_thread() is threading.main_thread()
    signals = (signal.SIGINT, signal.SIGTERM) if on_main_thread else ()
    previous = {number: signal.signal(number, handle) for number in signals}
    try:
        yield stop
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
