"""The `cellwright` program. Commands import torch only when they run, which keeps --help quick."""

import atexit
import ctypes
import gc
import platform
import sys

import typer

from cellwright.cli import bench, demo, experiment, export, inspect, models, train
from cellwright.cli.terminal import warn
from cellwright.errors import InputError, RunError

app = typer.Typer(
    help="Train and use recurrent networks on fused kernels.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.add_typer(train.app, name="train")
app.add_typer(experiment.app, name="experiment")
app.add_typer(inspect.app, name="inspect")
app.command()(demo.demo)
app.command()(models.evaluate)
app.command()(models.predict)
app.command()(models.generate)
app.command()(export.export)
app.command()(bench.bench)


def _keep_freed_memory() -> None:
    """glibc hands large blocks back to the system, and faulting them in again can be a fifth of a step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # from malloc.h
        for parameter in trim_threshold, mmap_threshold:
            ctypes.CDLL(None).mallopt(parameter, 1 << 28)


def main(arguments: list[str] | None = None) -> None:
    if arguments is None and sys.argv[1:2] != ["bench"]:  # a benchmark shows what a user's program gets
        _keep_freed_memory()
        atexit.register(gc.freeze)  # a last search of torch's modules for garbage can take a second
    try:
        app(arguments, prog_name="cellwright")
    except (InputError, RunError) as error:
        warn(f"error: {error}")
        sys.exit(1)
    except OSError as error:
        warn(f"error: {error.filename or 'output'}: {error.strerror}; check the path and the free space")
        sys.exit(1)
    except (MemoryError, RuntimeError) as error:
        # torch's CPU allocator has no exception class of its own.
        if isinstance(error, RuntimeError) and "allocate" not in str(error):
            raise
        warn("error: out of memory; lower --hidden-size, --batch-size, --unroll or --max-vocabulary")
        sys.exit(1)
