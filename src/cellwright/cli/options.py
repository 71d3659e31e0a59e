"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

RunFolder = Annotated[Path, Argument(metavar="RUN", help="A folder made by `cellwright train`.")]
Encoding = Annotated[str, Option(metavar="NAME", help="The encoding of the text files.")]
