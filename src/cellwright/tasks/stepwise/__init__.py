"""Classification and regression on tables in which a row is a step: an answer a step or a series."""

from cellwright.tasks.stepwise.model import SeriesModel
from cellwright.tasks.stepwise.preparation import prepare

__all__ = ["SeriesModel", "prepare"]
