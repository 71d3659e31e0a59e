"""`cellwright experiment`."""

import typer

app = typer.Typer(help="Compare cells on the classic experiments.", no_args_is_help=True)
