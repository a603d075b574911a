"""The flags of `shotrelay audit`."""

import typer

app = typer.Typer()
