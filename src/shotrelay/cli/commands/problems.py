"""The flags of `shotrelay problems`."""

import typer

app = typer.Typer()
