"""All that the training file decided."""

from pathlib import Path
from typing import Any, NamedTuple, Self

from cellwright.data.labelled import Kind, Request
from cellwright.tasks.classify.labels import Classes
from cellwright.tasks.classify.sequences import SequenceCoding
from cellwright.tasks.classify.texts import TextCoding
from cellwright.tasks.settings.classify import Settings

_CODINGS = {"texts": TextCoding, "sequences": SequenceCoding}


class Schema(NamedTuple):
    classes: Classes
    columns: tuple[str | None, str | None]
    coding: TextCoding | SequenceCoding

    @classmethod
    def from_json(cls, stored: Any, settings: Settings) -> Self:
        classes = Classes(stored["classes"], stored["label_levels"], settings.exact_labels)
        return cls(classes, tuple(stored["columns"]), _CODINGS[stored["kind"]](**stored["coding"]))

    def as_json(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "classes": self.classes.names,
            "label_levels": self.classes.levels,
            "columns": self.columns,
            "coding": self.coding.as_json(),
        }

    @property
    def kind(self) -> Kind:
        return "texts" if isinstance(self.coding, TextCoding) else "sequences"

    def request(self, path: Path, encoding: str, settings: Settings) -> Request:
        """For reading another file as the training file was read."""
        return Request(
            path,
            encoding,
            *self.columns,
            channels_first=settings.channels_first,
            kind=self.kind,
            is_class=self.classes.__contains__,
            length=getattr(self.coding, "length", None),
        )
