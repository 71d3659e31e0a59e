"""The one training loop."""

import threading
import time
from collections.abc import Callable
from dataclasses import asdict

from cellwright.errors import Diverged
from cellwright.training import curve
from cellwright.training.display import ProgressBar, note
from cellwright.training.learner import Learner
from cellwright.training.process_group import ProcessGroup
from cellwright.training.progress import Progress, Row, best_of
from cellwright.training.recipe import Recipe
from cellwright.training.run import BEST, CURVE, LAST, Run
from cellwright.training.signals import deferred_interrupt
from cellwright.training.task import Refits, Task

CHECKPOINT_SECONDS = 60.0
_CURVE_SECONDS = 120.0
_REFIT_RATE, _REFIT_WARM_UP = 0.3, 0.1  # shares of the run's first rate, and of the refit's updates


class Loop:
    """Trains a task in a run folder, from that folder's last checkpoint if it has one."""

    def __init__(
        self, task: Task, recipe: Recipe, run: Run, quiet: bool = False, group: ProcessGroup | None = None
    ) -> None:
        self.task, self.recipe, self.run = task, recipe, run
        self.learner = Learner(task, recipe, group)
        self.group = self.learner.group
        self.quiet = quiet or not self.group.leads
        self.progress = Progress(recipe.learning_rate)
        if checkpoint := self.group.by_leader(run.checkpoint_to_resume):
            with run.reading(LAST):
                self.progress = Progress(**checkpoint[1])
                self.learner.restore(checkpoint[0], self.progress.step)
            note(f"resuming after step {self.progress.step}", self.quiet)
        self._has_checkpoint = checkpoint is not None
        self._planned_steps = recipe.epochs * task.steps_per_epoch
        self._saved_at = self._drawn_at = time.monotonic()

    def train(self, max_steps: int | None = None, until: Callable[[Row], bool] = lambda _: False) -> None:
        """Go on until the last epoch, a lasting plateau, or a validation that satisfies `until`.

        `max_steps` counts the updates since the run began.
        """
        progress = self.progress
        last_step = min(self._planned_steps, max_steps or self._planned_steps)

        def finished() -> bool:
            return (
                progress.step >= last_step
                or progress.has_stalled(self.recipe)
                or any(map(until, progress.history[-1:]))
            )

        if progress.step >= last_step:
            note("nothing is left to train; raise --epochs or --max-steps to go on", self.quiet)
        stopped = False
        try:
            with deferred_interrupt() as stop, ProgressBar(progress.step, last_step, self.quiet) as bar:
                while not (stopped or finished()):
                    self._train_epoch(last_step, bar, stop)
                    stopped = any(self.group.total(stop.is_set()))
        except FloatingPointError as error:
            kept = "the last good checkpoint is kept" if self.run.has(LAST) else "nothing was saved yet"
            raise Diverged(
                f"{self.run.folder}: training diverged at step {progress.step} ({error}); {kept}; "
                "start a run with a lower --learning-rate"
            ) from None
        if stopped:
            note(f"stopped and saved at step {progress.step}; --resume goes on", self.quiet)
            raise KeyboardInterrupt
        if progress.has_stalled(self.recipe):
            note("stopped early: validation no longer improves (see --patience)", self.quiet)

    def refit(self) -> None:
        """If the task can, let the best weights learn from the validation part too. They replace the best.

        Only the result is saved, so a run that is killed meanwhile does this again when it is resumed.
        """
        if not (isinstance(self.task, Refits) and self.group.by_leader(lambda: self.run.has(BEST))):
            return
        groups, row = self.group.by_leader(lambda: self.run.read_checkpoint(BEST))
        if "refit_steps" in row or (task := self.task.refit(groups["weights"], row["step"])) is None:
            return
        note("refitting with the validation part", self.quiet)
        learner, steps = Learner(task, self.recipe, self.group), task.steps_per_epoch
        try:
            for step, batch in enumerate(task.batches(0, 0, self.group.share)):
                share = min((step + 1) / (_REFIT_WARM_UP * steps), 1 - step / steps)
                learner.step(batch, _REFIT_RATE * self.recipe.learning_rate * share)
        except FloatingPointError as error:
            raise Diverged(
                f"{self.run.folder}: the refit diverged ({error}); the weights from before it are kept"
            ) from None
        weights = {"weights": learner.result.state_dict()}
        self.group.by_leader(lambda: self.run.write_checkpoint(BEST, weights, row | {"refit_steps": steps}))

    def draw_curve(self) -> None:
        if history := self.progress.history:
            self.run.write(CURVE, curve.draw(history, self.progress.best(self.task.criterion)))
        self._drawn_at = time.monotonic()

    def _train_epoch(self, last_step: int, bar: ProgressBar, stop: threading.Event) -> None:
        progress = self.progress
        epoch, first = divmod(progress.step, self.task.steps_per_epoch)
        last_step = min(last_step, (epoch + 1) * self.task.steps_per_epoch)
        if first == 0:
            self.learner.state = ()
        started = time.perf_counter(), time.process_time()
        for batch in self.task.batches(epoch, first, self.group.share):
            if progress.step + 1 == last_step and not self._has_checkpoint:
                self._save()  # so that no kill leaves a validation's files without a checkpoint to resume
                started = time.perf_counter(), time.process_time()
            progress.begin_step(self.recipe, self._planned_steps)
            loss, items = self.learner.step(batch, progress.learning_rate)
            progress.end_step(loss, items, time.perf_counter() - started[0], time.process_time() - started[1])
            bar.update(progress.step, self._status(epoch))
            # Clocks and signals differ between processes, so they agree on what to do next.
            stopping, save_is_due = self.group.total(
                stop.is_set(), time.monotonic() - self._saved_at >= CHECKPOINT_SECONDS
            )
            if progress.step == last_step:
                self._validate(epoch, bar)
                break
            if stopping:
                break
            if save_is_due:
                self._save()
            started = time.perf_counter(), time.process_time()
        self._save()

    def _status(self, epoch: int) -> str:
        progress = self.progress
        return (
            f"epoch {epoch + 1}/{self.recipe.epochs}  loss {progress.loss / progress.items:.3f}  "
            f"{progress.items / progress.seconds:,.0f} {self.task.item_name}/s"
        )

    def _validate(self, epoch: int, bar: ProgressBar) -> None:
        progress = self.progress
        scores = self.group.by_leader(self.learner.validate)
        row = {
            "epoch": epoch + 1,
            "step": progress.step,
            "seconds": progress.total_seconds,
            "cpu_seconds": progress.cpu_seconds,
            "learning_rate": progress.learning_rate,
            "train_loss": progress.loss / progress.items,
            f"{self.task.item_name}_per_second": progress.items / progress.seconds,
        } | {f"valid_{name}": score for name, score in scores.items()}
        progress.history.append(row)
        self.group.by_leader(self._record_validation)
        listed = ", ".join(f"{name.replace('_', ' ')} {score:.5g}" for name, score in scores.items())
        bar.report(f"{self._status(epoch)}  lr {progress.learning_rate:.3g}  valid: {listed}")
        if progress.step % self.task.steps_per_epoch == 0:
            progress.end_epoch(epoch + 1, scores[self.task.criterion], self.recipe)

    def _record_validation(self) -> None:
        history, kept = self.progress.history, self.run.best_row()  # which may be newer than the checkpoint
        if kept is None or best_of([kept, history[-1]], self.task.criterion) is not kept:
            self.run.write_checkpoint(BEST, {"weights": self.learner.result.state_dict()}, history[-1])
        self.run.write_metrics(history)
        if time.monotonic() - self._drawn_at >= _CURVE_SECONDS:
            self.draw_curve()

    def _save(self) -> None:
        # Written after the other files: a run killed before this point repeats the steps that made them.
        snapshot = self.learner.snapshot()
        self.group.by_leader(lambda: self.run.write_checkpoint(LAST, snapshot, asdict(self.progress)))
        self._saved_at, self._has_checkpoint = time.monotonic(), True
