"""The experiments' options. Nothing here imports torch, which keeps --help quick."""

from collections.abc import Collection, Iterable

from cellwright.errors import InputError, flag
from cellwright.training.options import declared


def refuse_unknown(options: Iterable[str], settings: type, command: str, fixed: Collection[str] = ()) -> None:
    """`fixed` are the fields of `settings` that the experiment decides itself."""
    for name in options:
        if name not in declared(settings) or name in fixed:
            raise InputError(f"{flag(name)}: is no option of `experiment {command}`; see its --help")
