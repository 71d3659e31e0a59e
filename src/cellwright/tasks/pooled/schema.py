"""All that the training file decided."""

from typing import Any, NamedTuple, Self

from cellwright.data import schema as tables
from cellwright.data.labelled import Request
from cellwright.tasks.pooled.sequences import SequenceCoding
from cellwright.tasks.pooled.texts import TextCoding, hash_tables
from cellwright.tasks.targets import OneLabel, Target, target_from_json

_CODINGS = {"texts": TextCoding, "sequences": SequenceCoding}


class Schema(NamedTuple):
    target: Target
    table: tables.Schema | None  # if the training file was one
    coding: TextCoding | SequenceCoding
    groups_copies: bool = True  # in the held-out part; a run of format 1 resumes with the part that it had

    @classmethod
    def from_json(cls, stored: Any) -> Self:
        coding = _CODINGS[stored["kind"]](**stored["coding"])
        table = None if stored["table"] is None else tables.Schema.from_json(stored["table"])
        return cls(target_from_json(stored["target"]), table, coding, stored["groups_copies"])

    def as_json(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "target": self.target.as_json(),
            "table": self.table and self.table.as_json(),
            "groups_copies": self.groups_copies,
            "coding": self.coding.as_json(),
        }

    @property
    def kind(self) -> str:
        return "texts" if isinstance(self.coding, TextCoding) else "sequences"

    def request(self, path: Any, encoding: str, settings: Any) -> Request:
        """For reading another file as the training file was read."""
        classes, length = self.target.metadata().get("classes", ()), getattr(self.coding, "length", None)
        return Request(
            path, encoding, settings, self.kind, self.table, classes, self.target.recognises, length
        )


def from_format_1(settings: dict[str, Any], stored: Any) -> dict[str, Any]:
    coding, classes = stored["coding"], stored["classes"]
    if stored["kind"] == "texts":
        coding = coding | hash_tables(coding["counts"], len(classes))
    labels = {"classes": classes, "levels": stored["label_levels"], "exact": settings["exact_labels"]}
    return {
        "kind": stored["kind"],
        "target": {"kind": OneLabel.kind, **labels},
        "table": _table_of_format_1(*stored["columns"]),
        "groups_copies": False,
        "coding": coding,
    }


def _table_of_format_1(text: str | None, label: str | None) -> dict[str, Any] | None:
    """It stored only these names, which are numbers if there was no header."""
    if label is None:
        return None
    columns = [tables.Column(label, "category", "target")]
    columns += [tables.Column(text, "text", "text")] if text else []
    is_numbered = all(column.name.isdecimal() for column in columns)
    if is_numbered:
        by_name = {column.name: column for column in columns}
        names = map(str, range(1, max(map(int, by_name)) + 1))
        columns = [by_name.get(name, tables.Column(name, "text", "unused")) for name in names]
    return tables.Schema(columns, "texts" if text else "rows", not is_numbered).as_json()
