"""The flags of `shotrelay catalog`."""

import typer

app = typer.Typer()
