"""Arguments and options that several commands share."""

import inspect
import tomllib
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Context, Option

from cellwright.errors import InputError, flag
from cellwright.tasks.settings.cells import CELL_HELP
from cellwright.training.options import declared

RunFolder = Annotated[Path, Argument(metavar="RUN", help="A folder made by `cellwright train`.")]
Encoding = Annotated[str, Option(metavar="NAME", help="The encoding of the text files.")]
OwnCell = Annotated[
    str | None,
    Option("--cell", metavar="FILE.py:CLASS", help="Your own cell, if the run was trained with one."),
]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Device = Annotated[Literal["cpu", "cuda"] | None, Option(help="[default: a GPU if there is one]")]
Valid = Annotated[
    Path | None,
    Option(metavar="FILE", help="Validation data. Without it, part of the training data is held out."),
]
Results = Annotated[
    Path, Option("--out", metavar="FOLDER", help="For results.json, the plots, and resuming.")
]
Paper = Annotated[bool, Option("--paper", help="The paper's full setting, which takes many hours.")]

_SHORT_FORMS = {"learning_rate": ["--lr"]}


def cells_option(default: str) -> Any:
    return Option("--cell", metavar="NAME", help=f"{CELL_HELP} Repeatable.  [default: {default}]")


def _read_config(context: Context, file: Path | None) -> None:
    if file is None:
        return
    try:
        table = tomllib.loads(file.read_text("utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeError) as error:
        raise InputError(
            f'{file}: {error}; give UTF-8 lines such as hidden-size = 128 or cell = "gru"'
        ) from None
    options = {
        spelling.removeprefix("--"): option
        for option in context.command.params
        for spelling in option.opts
        if spelling.startswith("--") and option.name != "config"
    }
    context.default_map = {}
    for key, value in table.items():
        option = options.get(key.lower().replace("_", "-"))
        if option is None or option.name is None or isinstance(value, dict):
            raise InputError(f"{file}: {key} is no option of `{context.command_path}`; see its --help")
        # As text, a value is checked just as it would be on the command line.
        texts = [str(each) for each in (value if isinstance(value, list) else [value])]
        if len(texts) != 1 and not option.multiple:
            raise InputError(f"{file}: {key} is a list; give one value")
        context.default_map[option.name] = texts if option.multiple else texts[0]


Config = Annotated[
    Path | None,
    Option(
        metavar="FILE",
        help="Options from a TOML file; the command line wins.",
        callback=_read_config,
        is_eager=True,
    ),
]


def with_settings(settings: type, without: Collection[str] = ()) -> Callable[[Callable], Callable]:
    """Give a command that takes `**options` an option for each field. One that is not given is None."""

    def decorate(command: Any) -> Callable:
        own = [p for p in inspect.signature(command).parameters.values() if p.kind is not p.VAR_KEYWORD]
        fields = declared(settings)
        scaled = () if "auto" in without else getattr(settings, "scaled", ())
        # The task's own options first, and the training loop's last.
        names = [name for base in settings.__mro__ for name in vars(base).get("__annotations__", ())]
        for name in dict.fromkeys(name for name in names if name in fields and name not in without):
            kind, _, default, about = fields[name]
            spelling = flag(name) + (f"/--no-{flag(name)[2:]}" if kind is bool else "")
            default = "by the data" if name in scaled else default
            shown = str(default).lower() if kind is bool else default
            default_note = "" if default is None else f"  [default: {shown}]"
            option = Option(
                spelling, *_SHORT_FORMS.get(name, ()), help=about.help + default_note, metavar=about.metavar
            )
            annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
            own.append(
                inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
            )
        command.__signature__ = inspect.Signature(own)
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in own}
        return command

    return decorate


def given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
