"""`cellwright export`."""

from pathlib import Path
from typing import Annotated

from rich import filesize
from typer import Argument, Option

from cellwright.cli.options import OwnCell, RunFolder
from cellwright.cli.terminal import warn
from cellwright.errors import ExportError, InputError, RunError
from cellwright.export import export_onnx
from cellwright.tasks import load


def export(
    run: RunFolder,
    file: Annotated[Path, Argument(metavar="MODEL.onnx", help="The file to write.")],
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the file if it exists.")] = False,
    required_inputs: Annotated[
        bool, Option("--required-inputs", help="For runtimes without ONNX's optional type.")
    ] = False,
    cell: OwnCell = None,
) -> None:
    """Write a trained model as one ONNX file, which runs without PyTorch."""
    if file.exists() and not overwrite:
        raise InputError(f"{file}: exists already; add --overwrite, or give another name")
    model = load(run, cell)
    try:
        export_onnx(model, file, optional=not required_inputs)
    except ModuleNotFoundError as error:
        raise RunError(str(error)) from None
    except ExportError as error:
        raise RunError(f"{run}: was not exported: {error}") from None
    warn(f"wrote {file} ({filesize.decimal(file.stat().st_size)}), and checked it in onnxruntime")
