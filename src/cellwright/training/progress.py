"""How far training has come, and the learning-rate schedule that follows from it."""

from dataclasses import dataclass, field

from cellwright.training.recipe import Recipe

# A smaller relative fall in the validation loss counts as a plateau.
_LEAST_GAIN = 1e-3


@dataclass
class Progress:
    """Stored as JSON in the last checkpoint."""

    learning_rate: float
    step: int = 0
    # Sums over the current epoch.
    loss: float = 0.0
    items: int = 0
    seconds: float = 0.0
    # Only whole epochs steer the schedule, so a pause at --max-steps does not change what follows.
    best_epoch_loss: float | None = None
    stale_epochs: int = 0
    judged_at_step: int = 0
    history: list[dict[str, float]] = field(default_factory=list)

    def best(self) -> dict[str, float]:
        return min(self.history, key=lambda row: row["valid_loss"])

    def has_stalled(self, recipe: Recipe) -> bool:
        return recipe.patience is not None and self.stale_epochs >= recipe.patience

    def end_epoch(self, epochs_done: int, valid_loss: float, recipe: Recipe) -> None:
        if self.best_epoch_loss is None or valid_loss < self.best_epoch_loss * (1 - _LEAST_GAIN):
            self.best_epoch_loss, self.stale_epochs, self.judged_at_step = valid_loss, 0, self.step
        elif self.step - self.judged_at_step >= recipe.plateau_steps:
            self.stale_epochs, self.judged_at_step = self.stale_epochs + 1, self.step
            if recipe.decay_after is None:
                self.learning_rate /= recipe.decay
        if recipe.decay_after is not None and epochs_done >= recipe.decay_after:
            self.learning_rate /= recipe.decay
        self.loss, self.items, self.seconds = 0.0, 0, 0.0
