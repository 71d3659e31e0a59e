"""What classifiers and regressors share: all but the kind of target."""

from typing import Any

from cellwright.data.labelled import Request, Source, open_source
from cellwright.tasks.model import Earlier, Files, Prepared
from cellwright.tasks.pooled import preparation
from cellwright.tasks.pooled.model import PooledModel
from cellwright.tasks.pooled.schema import Schema


class SupervisedModel(PooledModel):
    @classmethod
    def prepare(
        cls, files: Files, settings: Any, given: set[str], earlier: Earlier | None = None
    ) -> Prepared:
        numeric = cls.task == "regress"
        label = settings.target if numeric else (settings.label or [None])[0]
        text = (settings.text or [None])[0]
        source = open_source(
            Request(files.train, files.encoding, text, label, settings.channels_first, numeric)
        )

        def open_valid(schema: Schema) -> Source:
            assert files.valid
            return open_source(schema.request(files.valid, files.encoding, settings))

        return preparation.prepare(source, open_valid, files, settings, given, earlier)
