"""The flags of `shotrelay audit`."""

from typing import Annotated

import typer

from shotrelay.cli.flags.common import Json, config_path, finish, load_config
from shotrelay.errors import UsageError

app = typer.Typer()


@app.command()
def audit(
    cli: typer.Context,
    site: Annotated[str | None, typer.Argument(help="The site whose store is audited.")] = None,
    full: Annotated[
        bool,
        typer.Option("--full", help="Read all files, not only those that are due for a check."),
    ] = False,
    repair: Annotated[
        bool, typer.Option("--repair", help="Replace damaged files from the nearest good copy.")
    ] = False,
    yes: Annotated[
        bool, typer.Option("--yes", help="Continue even if over 10% of the store is missing.")
    ] = False,
    accept: Annotated[
        bool,
        typer.Option(
            "--accept-new-store",
            help="Confirm that the store was replaced, and that its missing files are lost.",
        ),
    ] = False,
    store: Annotated[
        str | None,
        typer.Option(
            help="Check this directory or s3:// url against its receipts, instead of a site. "
            "It needs no catalog or configuration."
        ),
    ] = None,
    b3sum: Annotated[
        bool, typer.Option("--b3sum", help="Only print the store's hashes, for `b3sum --check`.")
    ] = False,
    json: Json = False,
) -> None:
    """Find missing, corrupt and unknown files in a store, and repair them."""
    if bool(site) == bool(store):
        raise UsageError("give either a site or --store")
    if b3sum and json:
        raise UsageError("give either --b3sum or --json")
    if site and not b3sum:
        from shotrelay.cli.commands.audit import audit

        settings = load_config(cli)
        finish(
            audit(settings, site, full=full, repair=repair, yes=yes, accept=accept, as_json=json)
        )
    if repair or accept:
        raise UsageError("--store and --b3sum change nothing: to repair, give only the site")
    from shotrelay.cli.commands.audit_standalone import check

    finish(check(config_path(cli), site, store, b3sum, json))
