"""What a model answers: one class of several, any number of labels, or a number."""

from typing import Any

from cellwright.tasks.settings.supervised import Settings
from cellwright.tasks.targets.base import Target, Values
from cellwright.tasks.targets.number import Number
from cellwright.tasks.targets.one_label import OneLabel
from cellwright.tasks.targets.several_labels import SeveralLabels

__all__ = ["Number", "OneLabel", "SeveralLabels", "Target", "Values", "choose_target", "target_from_json"]

_KINDS: dict[str, Any] = {kind.kind: kind for kind in (OneLabel, SeveralLabels, Number)}


def choose_target(values: Values, settings: Settings, place: str, earlier: Target | None = None) -> Target:
    """The target for a training file's `values`, not yet fitted. `place` names them in messages.

    It extends that of an `earlier` run: its first outputs mean what that one's did.
    """
    return _KINDS[settings.target_kind].choose(values, settings, place, earlier)


def target_from_json(stored: Any) -> Target:
    fields = dict(stored)
    return _KINDS[fields.pop("kind")](**fields)
