"""`cellwright experiment`."""

import typer

from cellwright.cli import adding, dropout, mnist, variants

app = typer.Typer(help="Compare cells on the classic experiments.", no_args_is_help=True)
app.command()(adding.adding)
app.command()(mnist.mnist)
app.add_typer(variants.app, name="variants")
app.command()(dropout.dropout)
