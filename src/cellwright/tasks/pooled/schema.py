"""All that the training file decided."""

from pathlib import Path
from typing import Any, NamedTuple, Self

from cellwright.data.labelled import Kind, Request
from cellwright.tasks.pooled.sequences import SequenceCoding
from cellwright.tasks.pooled.texts import TextCoding, hash_tables
from cellwright.tasks.targets import Number, OneLabel, Target, target_from_json

_CODINGS = {"texts": TextCoding, "sequences": SequenceCoding}


class Schema(NamedTuple):
    target: Target
    table: Any  # how the training file was read
    coding: TextCoding | SequenceCoding
    groups_copies: bool = True  # in the held-out part; a run of format 1 resumes with the part that it had

    @classmethod
    def from_json(cls, stored: Any) -> Self:
        coding = _CODINGS[stored["kind"]](**stored["coding"])
        return cls(target_from_json(stored["target"]), stored["table"], coding, stored["groups_copies"])

    def as_json(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "target": self.target.as_json(),
            "table": self.table,
            "groups_copies": self.groups_copies,
            "coding": self.coding.as_json(),
        }

    @property
    def kind(self) -> Kind:
        return "texts" if isinstance(self.coding, TextCoding) else "sequences"

    def request(self, path: Path, encoding: str, settings: Any) -> Request:
        """For reading another file as the training file was read."""
        return Request(
            path,
            encoding,
            self.table[0],
            self.table[1],
            channels_first=settings.channels_first,
            numeric=isinstance(self.target, Number),
            kind=self.kind,
            is_class=self.target.recognises,
            length=getattr(self.coding, "length", None),
        )


def from_format_1(settings: dict[str, Any], stored: Any) -> dict[str, Any]:
    coding, classes = stored["coding"], stored["classes"]
    if stored["kind"] == "texts":
        coding = coding | hash_tables(coding["counts"], len(classes))
    labels = {"classes": classes, "levels": stored["label_levels"], "exact": settings["exact_labels"]}
    return {
        "kind": stored["kind"],
        "target": {"kind": OneLabel.kind, **labels},
        "table": stored["columns"],
        "groups_copies": False,
        "coding": coding,
    }
