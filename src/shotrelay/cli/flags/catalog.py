"""The flags of `shotrelay catalog`."""

from pathlib import Path
from typing import Annotated

import typer

from shotrelay.cli.flags.common import Json, finish, load_config

app = typer.Typer()
catalog_app = typer.Typer(no_args_is_help=True, help="Back up, restore, upgrade or rebuild it.")
app.add_typer(catalog_app, name="catalog", short_help="Look after the catalog.")


@catalog_app.command()
def backup(
    cli: typer.Context,
    to: Annotated[
        str | None, typer.Option(help="A new file, or a directory. Left out: backup.directory.")
    ] = None,
    json: Json = False,
) -> None:
    """Write a backup of the catalog. Work goes on meanwhile."""
    from shotrelay.cli.commands.catalog import backup

    backup(load_config(cli), to, json)


@catalog_app.command()
def restore(
    cli: typer.Context,
    file: Annotated[Path, typer.Argument(help="A backup.")],
    replace: Annotated[
        bool, typer.Option("--replace", help="Back up and replace a catalog that isn't empty.")
    ] = False,
    json: Json = False,
) -> None:
    """Make the catalog what it was at a backup."""
    from shotrelay.cli.commands.catalog import restore

    restore(load_config(cli), file, replace, json)


@catalog_app.command()
def upgrade(cli: typer.Context, json: Json = False) -> None:
    """Back up a catalog that an older shotrelay made, and bring it up to date."""
    from shotrelay.cli.commands.catalog import upgrade

    upgrade(load_config(cli), json)


@catalog_app.command()
def rebuild(
    cli: typer.Context,
    site: Annotated[
        list[str] | None, typer.Option(help="Only this site's holdings. Repeat it for more.")
    ] = None,
    full: Annotated[bool, typer.Option("--full", help="Hash every file that it adds.")] = False,
    json: Json = False,
) -> None:
    """Add what the stores hold, and their rules, to an empty or outdated catalog."""
    from shotrelay.cli.commands.rebuild import rebuild

    finish(rebuild(load_config(cli), site or [], full, json))
