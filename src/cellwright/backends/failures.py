"""The one error for a kernel that cannot be built or loaded, whatever the cause."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager

_failed: dict[Hashable, str] = {}


class BuildError(RuntimeError):
    """The runtime answers it with the plain loop."""


@contextmanager
def building(*passing: type[Exception], key: Hashable = None) -> Iterator[None]:
    """Any error within, but for those that are `passing`, becomes a `BuildError`.

    With a `key`, the failure is remembered: to fail can take as long as to compile.
    """
    if key in _failed:
        raise BuildError(_failed[key])
    try:
        yield
    except passing:
        raise
    except Exception as error:
        cause = str(error) if isinstance(error, BuildError) else f"{type(error).__name__}: {error}"
        reason = " ".join(cause.split())[:300]
        if key is not None:
            _failed[key] = reason
        raise BuildError(reason) from error
