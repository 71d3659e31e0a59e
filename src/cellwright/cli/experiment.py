"""`cellwright experiment`."""

import typer

from cellwright.cli import dropout

app = typer.Typer(help="Compare cells on the classic experiments.", no_args_is_help=True)
app.command()(dropout.dropout)
