"""What classifiers and regressors share: all but the kind of target."""

from dataclasses import replace
from typing import Any

from cellwright.data.labelled import Request, Source, open_source
from cellwright.errors import InputError
from cellwright.tasks.model import Earlier, Files, Prepared
from cellwright.tasks.pooled import preparation
from cellwright.tasks.pooled.model import PooledModel
from cellwright.tasks.pooled.schema import Schema


class SupervisedModel(PooledModel):
    @classmethod
    def prepare(
        cls, files: Files, settings: Any, given: set[str], earlier: Earlier | None = None
    ) -> Prepared:
        source = open_source(Request(files.train, files.encoding, _with_columns(settings, earlier)))
        if earlier and (kind := earlier.schema["kind"]) != source.kind:
            raise InputError(f"{files.train}: holds {source.kind}; give {kind}, as the earlier run had")

        def open_valid(schema: Schema) -> Source:
            assert files.valid
            return open_source(schema.request(files.valid, files.encoding, settings))

        return preparation.prepare(source, open_valid, files, settings, given, earlier)


def _with_columns(settings: Any, earlier: Earlier | None) -> Any:
    """A resumed run reads the columns that it began with, whatever would be inferred today."""
    if not (earlier and earlier.resuming and (table := Schema.from_json(earlier.schema).table)):
        return settings
    targets = table.named("target")
    named: dict[str, Any] = {"label": targets} if hasattr(settings, "label") else {"target": targets[0]}
    return replace(settings, text=table.named("text") or None, **named)
