"""What classifiers and regressors share: all but the kind of target."""

from abc import abstractmethod
from dataclasses import replace
from typing import Any, Self, cast

from cellwright.data.labelled import Request, Source, open_source
from cellwright.errors import InputError
from cellwright.tasks import stepwise
from cellwright.tasks.model import Earlier, Files, Model, Prepared
from cellwright.tasks.pooled import preparation
from cellwright.tasks.pooled.schema import Schema


class SupervisedModel(Model):
    """The training file decides which subclass a model has: one for examples, or one for series."""

    architecture = (*Model.architecture, "stride", "label_levels", "exact_labels", "per", "window")
    network: Any

    @classmethod
    @abstractmethod
    def _subclass(cls, reads_series: bool) -> type[Any]: ...

    @classmethod
    def _untrained(cls, settings: Any, schema: Any) -> Self:
        subclass = cls._subclass(schema["kind"] == "series")
        return cast(Self, super(SupervisedModel, subclass)._untrained(settings, schema))

    @classmethod
    def prepare(
        cls, files: Files, settings: Any, given: set[str], earlier: Earlier | None = None
    ) -> Prepared:
        if earlier and earlier.schema["kind"] == "series":
            return stepwise.prepare(None, None, files, settings, given, earlier)
        source = open_source(_request(files, settings, earlier))
        if earlier and (kind := earlier.schema["kind"]) != source.kind:
            raise InputError(f"{files.train}: holds {source.kind}; give {kind}, as the earlier run had")
        if source.kind == "series":
            return stepwise.prepare(source.table, source.schema, files, settings, given, None)

        def open_valid(schema: Schema) -> Source:
            assert files.valid
            return open_source(schema.request(files.valid, files.encoding, settings))

        return preparation.prepare(source, open_valid, files, settings, given, earlier)


def _request(files: Files, settings: Any, earlier: Earlier | None) -> Request:
    """A resumed run reads its file as it began to, whatever would be inferred today."""
    if earlier and earlier.resuming:
        schema = Schema.from_json(earlier.schema)
        if schema.kind == "sequences":
            return schema.request(files.train, files.encoding, settings)
        if schema.table:  # with the options, which may have overruled the signs of a header
            targets = schema.table.named("target")
            named: dict[str, Any] = (
                {"label": targets} if hasattr(settings, "label") else {"target": targets[0]}
            )
            settings = replace(settings, text=schema.table.named("text"), **named)
    return Request(files.train, files.encoding, settings)
