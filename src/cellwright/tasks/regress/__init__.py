"""Regression: a number from a text, a numeric sequence or a series."""

from cellwright.tasks.settings.regress import Settings
from cellwright.tasks.supervised import SupervisedModel

__all__ = ["Regressor", "Settings", "train"]


class Regressor(SupervisedModel):
    """Gives a text or a numeric sequence a number, in the units of the training file's target."""

    task, settings_type = "regress", Settings


train = Regressor.train
