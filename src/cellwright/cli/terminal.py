"""Printing that keeps users' text from steering the terminal."""

import re
import sys
from typing import TextIO

# Control characters other than the tab and the line end, and the bidirectional overrides.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202d\u202e]")


def show(text: str) -> None:
    """Print a result."""
    _print(text, sys.stdout)


def warn(text: str) -> None:
    """Print one line on standard error."""
    _print(text.replace("\n", "\\n"), sys.stderr)


def _print(text: str, stream: TextIO) -> None:
    text = _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
    encoding = stream.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
