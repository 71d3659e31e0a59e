"""A trained classifier."""

from typing import Any

import pandas as pd

from cellwright.data.table import Source
from cellwright.tasks.pooled.model import PooledModel
from cellwright.tasks.pooled.schema import from_format_1
from cellwright.tasks.settings.classify import Settings
from cellwright.tasks.stepwise import SeriesModel
from cellwright.tasks.supervised import SupervisedModel


class Classifier(SupervisedModel):
    """Gives a text, a series or each step one of its `classes`, or with `multi_label` any number."""

    task, settings_type = "classify", Settings

    @classmethod
    def migrated(cls, version: int, settings: dict[str, Any], schema: Any) -> tuple[dict[str, Any], Any]:
        return settings, from_format_1(settings, schema)

    @classmethod
    def _subclass(cls, reads_series: bool) -> type["Classifier"]:
        return SeriesClassifier if reads_series else PooledClassifier

    @property
    def classes(self) -> list[str]:
        return self.network.target.metadata()["classes"]


class SeriesClassifier(SeriesModel, Classifier):
    def probabilities(self, table: Source, *, history: Source | None = None) -> pd.DataFrame:
        """A column for each class, and the rows of `predict`."""
        outputs, index = self._indexed_outputs(table, history)
        return pd.DataFrame(self.network.target.predictions(outputs)["probabilities"], index, self.classes)


class PooledClassifier(PooledModel, Classifier):
    def probabilities(self, examples: Any) -> Any:
        """{label: probability} for what `predict` takes, or a list of those for several."""
        outputs, single = self._outputs(examples)
        rows, classes = self.network.target.predictions(outputs)["probabilities"].tolist(), self.classes
        tables = [dict(zip(classes, row, strict=True)) for row in rows]
        return tables[0] if single else tables
