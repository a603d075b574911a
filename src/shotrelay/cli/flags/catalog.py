"""The flags of `shotrelay catalog`."""

from pathlib import Path
from typing import Annotated

import typer

from shotrelay.cli.flags.common import Json, finish, load_config

app = typer.Typer()
catalog_app = typer.Typer(
    no_args_is_help=True, help="Back up, restore, upgrade, rebuild or query the catalog."
)
app.add_typer(catalog_app, name="catalog")


@catalog_app.command()
def backup(
    cli: typer.Context,
    to: Annotated[
        str | None, typer.Option(help="A new file, or a directory. Default: backup.directory.")
    ] = None,
    json: Json = False,
) -> None:
    """Write a backup of the catalog. Other work can continue."""
    from shotrelay.cli.commands.catalog import backup

    backup(load_config(cli), to, json)


@catalog_app.command()
def restore(
    cli: typer.Context,
    file: Annotated[Path, typer.Argument(help="The backup file.")],
    replace: Annotated[
        bool, typer.Option("--replace", help="Back up and replace a catalog that isn't empty.")
    ] = False,
    json: Json = False,
) -> None:
    """Restore the catalog from a backup."""
    from shotrelay.cli.commands.catalog import restore

    restore(load_config(cli), file, replace, json)


@catalog_app.command()
def upgrade(cli: typer.Context, json: Json = False) -> None:
    """Back up a catalog that an older shotrelay made, and upgrade it."""
    from shotrelay.cli.commands.catalog import upgrade

    upgrade(load_config(cli), json)


@catalog_app.command()
def rebuild(
    cli: typer.Context,
    site: Annotated[
        list[str] | None,
        typer.Option(help="Read only this site's store. You can repeat this option."),
    ] = None,
    full: Annotated[bool, typer.Option("--full", help="Hash every file that it adds.")] = False,
    json: Json = False,
) -> None:
    """Fill an empty or outdated catalog with the files and rules found in the stores."""
    from shotrelay.cli.commands.rebuild import rebuild

    finish(rebuild(load_config(cli), site or [], full, json))


@catalog_app.command()
def sql(
    cli: typer.Context,
    query: Annotated[
        str | None, typer.Argument(help="One SELECT, or - to read it. Default: list the views.")
    ] = None,
    json: Json = False,
) -> None:
    """Query the catalog's views. Nothing can be changed."""
    from shotrelay.cli.commands.account import sql

    sql(load_config(cli), query, json)
