"""The arguments and flags that several commands share."""

from typing import Annotated

import typer

Yes = Annotated[
    bool, typer.Option("--yes", help="Approve a plan above confirm_above, and large losses.")
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Only say what would happen.")]
Campaigns = Annotated[str | None, typer.Option(help="Like 7,19-21. Left out: all.")]
Json = Annotated[bool, typer.Option("--json", help="Print only JSON on stdout.")]
AnySource = Annotated[str | None, typer.Argument(help="Left out: every source.")]
Source = Annotated[str, typer.Argument(help="The source's name in the configuration.")]


def finish(ok: bool) -> None:
    raise typer.Exit(0 if ok else 1)
