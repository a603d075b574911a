"""The flags of the commands that show and fetch: `ls`, `locate`, `get`, `history`, `report`."""

from pathlib import Path
from typing import Annotated

import typer

from shotrelay.cli.flags.common import (
    Campaigns,
    Diagnostics,
    Json,
    Key,
    Keys,
    Shot,
    Shots,
    Source,
    asked,
    config_path,
    finish,
    load_config,
    start_catalog,
)

app = typer.Typer()


@app.command()
def ls(
    cli: typer.Context,
    source: Source,
    campaigns: Campaigns = None,
    shots: Shots = None,
    diagnostics: Diagnostics = None,
    keys: Keys = None,
    shot: Shot = None,
    key: Key = None,
    scan: Annotated[bool, typer.Option("--scan", help="List the source first.")] = False,
    json: Json = False,
) -> None:
    """List a source's campaigns, and how much of each the stores have."""
    settings = start_catalog(cli)
    from shotrelay.cli.commands.ls import ls, scan_first

    chosen = asked(campaigns, shots, diagnostics, keys, shot, key, source=settings.source(source))
    if scan:
        scan_first(settings, source, chosen.selection)
    finish(ls(settings, source, chosen.selection, scan, json))


@app.command()
def locate(
    cli: typer.Context,
    source: Source,
    campaigns: Campaigns = None,
    shots: Shots = None,
    diagnostics: Diagnostics = None,
    keys: Keys = None,
    shot: Shot = None,
    key: Key = None,
    history: Annotated[
        bool, typer.Option("--history", help="Add each revision, and when it was last read.")
    ] = False,
    json: Json = False,
) -> None:
    """Show which sites have a verified copy of some files, and why others don't."""
    settings = start_catalog(cli)
    from shotrelay.cli.commands.locate import locate

    chosen = asked(campaigns, shots, diagnostics, keys, shot, key, source=settings.source(source))
    finish(locate(settings, source, chosen.required(), history, json))


@app.command()
def get(
    cli: typer.Context,
    source: Source,
    into: Annotated[Path, typer.Option(help="The directory on this machine to copy into.")],
    campaigns: Campaigns = None,
    shots: Shots = None,
    diagnostics: Diagnostics = None,
    keys: Keys = None,
    shot: Shot = None,
    key: Key = None,
    as_of: Annotated[
        str | None, typer.Option(help="Give the files as they were then, like 2031-03-31.")
    ] = None,
    site: Annotated[
        str | None, typer.Option(help="Read from this site's store. Default: the nearest.")
    ] = None,
    store: Annotated[
        str | None,
        typer.Option(help="Read from this directory or s3:// url. It needs no configuration."),
    ] = None,
    json: Json = False,
) -> None:
    """Copy files from a store to this machine, and check them."""
    from shotrelay.cli.commands.get import get

    its = None if store else load_config(cli).source(source)
    chosen = asked(campaigns, shots, diagnostics, keys, shot, key, source=its).required()
    finish(get(config_path(cli), source, chosen, as_of, site, store, into, json))


@app.command()
def history(
    cli: typer.Context,
    since: Annotated[str | None, typer.Option(help="Only from then on, like 2031-03-31.")] = None,
    json: Json = False,
) -> None:
    """Show who paused, approved, dropped, acknowledged, removed or restored what."""
    settings = start_catalog(cli)
    from shotrelay.cli.commands.account import history

    history(settings, since, json)


@app.command()
def report(
    cli: typer.Context,
    month: Annotated[str | None, typer.Option(help="Like 2031-03. Default: this month.")] = None,
    to: Annotated[
        Path | None, typer.Option(help="The file to write. Default: stdout, if it is redirected.")
    ] = None,
    json: Json = False,
) -> None:
    """Write a month's report, as one HTML page."""
    settings = start_catalog(cli)
    from shotrelay.cli.commands.account import report

    report(settings, month, to, json)
