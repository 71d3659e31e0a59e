"""A setting is declared once: its field is the keyword, the command's option and the key in a TOML file."""

import math
import types
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

from cellwright.errors import InputError, flag, require


class Allowed(NamedTuple):
    holds: Callable[[Any], bool]
    expected: str


ANY = Allowed(lambda _: True, "")
POSITIVE = Allowed(lambda value: 0 < value <= 1e9, "a number above 0, at most 1e9")
NOT_NEGATIVE = Allowed(lambda value: 0 <= value < math.inf, "0 or more")
SHARE = Allowed(lambda value: 0 <= value < 1, "a share from 0 to below 1")
SEED = Allowed(lambda value: 0 <= value < 2**63, "a whole number from 0 to below 2^63")


def between(least: int, most: int) -> Allowed:
    return Allowed(lambda value: least <= value <= most, f"a number from {least:,} to {most:,}")


@dataclass(frozen=True)
class About:
    """Annotates a field. A subclass that only changes the default need not repeat it."""

    help: str
    allowed: Allowed = ANY
    metavar: str | None = None


class Declared(NamedTuple):
    kind: Any  # int, float, bool, str, a Literal or list[str]
    optional: bool
    default: Any
    about: About


def declared(settings: type) -> dict[str, Declared]:
    found = {}
    for field in fields(settings):
        annotations = (vars(base).get("__annotations__", {}).get(field.name) for base in settings.__mro__)
        kind, about = next(get_args(each) for each in annotations if get_origin(each) is Annotated)
        optional = get_origin(kind) in (Union, types.UnionType)
        found[field.name] = Declared(get_args(kind)[0] if optional else kind, optional, field.default, about)
    return found


def check(name: str, value: Any, allowed: Allowed) -> None:
    require(allowed.holds(value), name, value, allowed.expected)


def refuse_unknown(options: Iterable[str], settings: type, command: str, fixed: Collection[str] = ()) -> None:
    """`fixed` are the fields of `settings` that the command decides itself."""
    known = declared(settings)
    for name in options:
        if name not in known or name in fixed:
            raise InputError(f"{flag(name)}: is no option of `{command}`; see its --help")


def as_lists(options: Mapping[str, Any], settings: type) -> dict[str, Any]:
    """A repeatable option also takes one value alone, a tuple, and numbers for its texts."""

    def listed(value: Any) -> list[str]:
        return [str(each) for each in (value if isinstance(value, list | tuple) else [value])]

    lists = {name for name, field in declared(settings).items() if get_origin(field.kind) is list}
    return {
        name: listed(value)
        if name in lists and isinstance(value, str | int | float | list | tuple)
        else value
        for name, value in options.items()
    }


def check_fields(settings: Any) -> None:
    for name, (kind, optional, _, about) in declared(type(settings)).items():
        if (value := getattr(settings, name)) is not None or not optional:
            check(name, value, _of_kind(kind))
            check(name, value, about.allowed)


def _of_kind(kind: Any) -> Allowed:
    if get_origin(kind) is Literal:
        return Allowed(get_args(kind).__contains__, " or ".join(get_args(kind)))
    accepted, expected = {
        int: (int, "a whole number"),
        float: (int | float, "a number"),
        bool: (bool, "true or false"),
        str: (str, "a name"),
        list: (list, "a list"),
    }[get_origin(kind) or kind]
    return Allowed(lambda value: isinstance(value, accepted), expected)
