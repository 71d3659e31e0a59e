"""A trained classifier."""

from typing import Any

from cellwright.tasks.pooled.schema import from_format_1
from cellwright.tasks.settings.classify import Settings
from cellwright.tasks.supervised import SupervisedModel


class Classifier(SupervisedModel):
    """Gives a text or a numeric sequence one of its `classes`, or with `multi_label` any number of them."""

    task, settings_type = "classify", Settings

    @classmethod
    def migrated(cls, version: int, settings: dict[str, Any], schema: Any) -> tuple[dict[str, Any], Any]:
        return settings, from_format_1(settings, schema)

    @property
    def classes(self) -> list[str]:
        return self.network.target.metadata()["classes"]

    def probabilities(self, examples: Any) -> Any:
        """{label: probability} for what `predict` takes, or a list of those for several."""
        outputs, single = self._outputs(examples)
        rows, classes = self.network.target.predictions(outputs)["probabilities"].tolist(), self.classes
        tables = [dict(zip(classes, row, strict=True)) for row in rows]
        return tables[0] if single else tables
