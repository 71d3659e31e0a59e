"""What all pictures share. Matplotlib is loaded only when one is drawn."""

import io
import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from cellwright.errors import InputError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LONGEST_LABEL = 40


def figure(width: float, height: float) -> "Figure":
    """Sizes are in inches."""
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")


def label(text: object) -> str:
    """A user's text, shortened, and safe from being read as mathematics or as a hidden legend entry."""
    printable = "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))
    printable = printable if len(printable) <= _LONGEST_LABEL else printable[: _LONGEST_LABEL - 1] + "…"
    return " " * printable.startswith("_") + printable.replace("$", r"\$")


def check_path(file: str | os.PathLike[str]) -> None:
    """Call this before the slow work that leads to a picture."""
    if Path(file).suffix.lower() not in (".png", ".svg", ".pdf") or not Path(file).parent.is_dir():
        raise InputError(f"--plot {file}: give a .png, .svg or .pdf file in a folder that exists")


def render(picture: "Figure", kind: str = "png") -> bytes:
    content = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # one for each character that the font lacks
        picture.savefig(content, format=kind, dpi=130)
    return content.getvalue()


def save(picture: "Figure", file: str | os.PathLike[str]) -> None:
    check_path(file)
    Path(file).write_bytes(render(picture, Path(file).suffix[1:].lower()))
