"""Forecasts of one column of a table."""

from cellwright.tasks.forecast.model import Forecaster
from cellwright.tasks.settings.forecast import Settings

train = Forecaster.train

__all__ = ["Forecaster", "Settings", "train"]
