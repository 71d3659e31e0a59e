"""Faults that are the user's to cure. Each message is one line that names the place and the cure."""


class InputError(ValueError):
    """A file or an option is wrong."""


class CellError(InputError):
    """A user's cell cannot be built or called."""


class RunError(Exception):
    """A run cannot be opened or continued."""


class Diverged(RunError):
    """A loss or a gradient was not finite."""


class ExportError(RuntimeError):
    """A model has no ONNX form, or that form gave other results. No file was written."""


def flag(option: str) -> str:
    return f"--{option.replace('_', '-')}"


def require(holds: bool, option: str, value: object, expected: str) -> None:
    if not holds:
        raise InputError(f"{flag(option)} {value}: give {expected}")
