"""Regression: a number from a text, a numeric sequence or a series."""

from cellwright.tasks.pooled.model import PooledModel
from cellwright.tasks.settings.regress import Settings
from cellwright.tasks.stepwise import SeriesModel
from cellwright.tasks.supervised import SupervisedModel

__all__ = ["Regressor", "Settings", "train"]


class Regressor(SupervisedModel):
    """Gives a text, a series or each step a number, in the units of the training file's target."""

    task, settings_type = "regress", Settings

    @classmethod
    def _subclass(cls, reads_series: bool) -> type["Regressor"]:
        return SeriesRegressor if reads_series else PooledRegressor


class SeriesRegressor(SeriesModel, Regressor):
    pass


class PooledRegressor(PooledModel, Regressor):
    pass


train = Regressor.train
