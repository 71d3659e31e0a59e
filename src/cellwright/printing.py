"""Printing that keeps users' text from steering the terminal."""

import re
from typing import TextIO

# Control characters other than the tab and the line end, and the bidirectional overrides.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202d\u202e]")


def escaped(text: str) -> str:
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def print_escaped(text: str, stream: TextIO) -> None:
    encoding = stream.encoding or "utf-8"
    print(escaped(text).encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
