"""How far training has come, and the learning-rate schedule that follows from it."""

from dataclasses import dataclass, field

from cellwright.training.recipe import Recipe

Row = dict[str, float]

_LEAST_RELATIVE_GAIN = 1e-3
_WARM_UP_SHARE = 0.03


def best_of(rows: list[Row], criterion: str) -> Row:
    """The first of equals."""
    return min(rows, key=lambda row: (row[f"valid_{criterion}"], row["valid_loss"]))


@dataclass
class Progress:
    """Stored as JSON in the last checkpoint."""

    learning_rate: float
    step: int = 0
    total_seconds: float = 0.0  # spent on updates
    cpu_seconds: float = 0.0  # likewise, summed over threads: it does not grow when the machine is shared
    # Sums over the current epoch.
    loss: float = 0.0
    items: int = 0
    seconds: float = 0.0
    # Only whole epochs steer the schedule, so a pause at --max-steps does not change what follows.
    best_epoch_loss: float | None = None  # the task's criterion
    stale_epochs: int = 0
    judged_at_step: int = 0
    history: list[Row] = field(default_factory=list)

    def best(self, criterion: str) -> Row:
        return best_of(self.history, criterion)

    def has_stalled(self, recipe: Recipe) -> bool:
        return recipe.patience is not None and self.stale_epochs >= recipe.patience

    def begin_step(self, recipe: Recipe, planned_steps: int) -> None:
        self.step += 1
        if recipe.schedule == "linear":
            rising = self.step / (_WARM_UP_SHARE * planned_steps)
            self.learning_rate = recipe.learning_rate * min(rising, 1 - (self.step - 1) / planned_steps)

    def end_step(self, loss: float, items: int, seconds: float, cpu_seconds: float) -> None:
        self.loss += loss
        self.items += items
        self.seconds += seconds
        self.total_seconds += seconds
        self.cpu_seconds += cpu_seconds

    def end_epoch(self, epochs_done: int, score: float, recipe: Recipe) -> None:
        best = self.best_epoch_loss
        if best is None or score < best - self._least_gain(best, recipe):
            self.best_epoch_loss, self.stale_epochs, self.judged_at_step = score, 0, self.step
        elif self.step - self.judged_at_step >= recipe.plateau_steps:
            self.stale_epochs, self.judged_at_step = self.stale_epochs + 1, self.step
            if recipe.least_gain is not None:  # each epoch must gain that much by itself
                self.best_epoch_loss = min(best, score)
            if recipe.decay_after is None:
                self.learning_rate /= recipe.decay
        if recipe.decay_after is not None and epochs_done >= recipe.decay_after:
            self.learning_rate /= recipe.decay
        self.loss, self.items, self.seconds = 0.0, 0, 0.0

    @staticmethod
    def _least_gain(best: float, recipe: Recipe) -> float:
        return best * _LEAST_RELATIVE_GAIN if recipe.least_gain is None else recipe.least_gain
