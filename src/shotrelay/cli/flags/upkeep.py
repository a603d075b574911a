"""The flags of `evict`, `move`, `prune`, `restore` and `site`."""

from typing import Annotated

import typer

from shotrelay.cli.flags.common import (
    Campaigns,
    Diagnostics,
    DryRun,
    Json,
    Key,
    Keys,
    Shot,
    Shots,
    Source,
    asked,
    finish,
    load_config,
)

Yes = Annotated[bool, typer.Option("--yes", help="Don't ask first.")]
MinCopies = Annotated[
    int, typer.Option(min=0, max=100, help="How many other stores must keep a good copy.")
]

app = typer.Typer()
site_app = typer.Typer(no_args_is_help=True, help="Rename a site, or retire it.")
app.add_typer(site_app, name="site")


@app.command()
def evict(
    cli: typer.Context,
    source: Source,
    site: Annotated[str, typer.Option(help="The site whose copies go.")],
    campaigns: Campaigns = None,
    shots: Shots = None,
    diagnostics: Diagnostics = None,
    keys: Keys = None,
    shot: Shot = None,
    key: Key = None,
    min_copies: MinCopies = 2,
    dry_run: DryRun = False,
    yes: Yes = False,
    json: Json = False,
) -> None:
    """Delete a site's copies, after reading those that remain, and narrow the backfills."""
    from shotrelay.cli.commands.remove import Manner, evict

    settings = load_config(cli)
    chosen = asked(campaigns, shots, diagnostics, keys, shot, key, source=settings.source(source))
    finish(evict(settings, source, site, chosen.selection, min_copies, Manner(dry_run, yes, json)))


@app.command()
def move(
    cli: typer.Context,
    source: Source,
    sender: Annotated[str, typer.Option("--from", help="The site that has the copies.")],
    receiver: Annotated[str, typer.Option("--to", help="The site that gets them.")],
    campaigns: Campaigns = None,
    shots: Shots = None,
    diagnostics: Diagnostics = None,
    keys: Keys = None,
    shot: Shot = None,
    key: Key = None,
    dry_run: DryRun = False,
    yes: Yes = False,
    json: Json = False,
) -> None:
    """Bring a site's copies to another site, and then delete them at the first."""
    from shotrelay.catalog.plan.plans import Request
    from shotrelay.cli.commands.remove import Manner, move

    settings = load_config(cli)
    chosen = asked(campaigns, shots, diagnostics, keys, shot, key, source=settings.source(source))
    request = Request(chosen.selection, sender, receiver)
    finish(move(settings, source, request, Manner(dry_run, yes, json)))


@app.command()
def prune(
    cli: typer.Context,
    site: str,
    older_than: Annotated[str, typer.Option(help="How long ago it was replaced, like 1y or 90d.")],
    dry_run: DryRun = False,
    yes: Yes = False,
    json: Json = False,
) -> None:
    """Delete the files at a site that were superseded long enough ago."""
    from shotrelay.cli.commands.remove import Manner, prune
    from shotrelay.config.units import parse_age, parsed

    age = parsed("older-than", parse_age, older_than)
    assert age is not None
    finish(prune(load_config(cli), site, age, Manner(dry_run, yes, json)))


@app.command()
def restore(
    cli: typer.Context,
    source: Source,
    site: Annotated[str, typer.Option("--from", help="The site whose store has the files.")],
    campaigns: Campaigns = None,
    shots: Shots = None,
    diagnostics: Diagnostics = None,
    keys: Keys = None,
    shot: Shot = None,
    key: Key = None,
    dry_run: DryRun = False,
    yes: Yes = False,
    json: Json = False,
) -> None:
    """Put the files that a directory source lacks back from a store. Nothing is replaced."""
    from shotrelay.cli.commands.remove import Manner
    from shotrelay.cli.commands.restore import restore

    settings = load_config(cli)
    chosen = asked(campaigns, shots, diagnostics, keys, shot, key, source=settings.source(source))
    finish(restore(settings, source, site, chosen.selection, Manner(dry_run, yes, json)))


@site_app.command()
def rename(cli: typer.Context, old: str, new: str, json: Json = False) -> None:
    """Give a site the name that you have changed it to in the configuration."""
    from shotrelay.cli.commands.remove import rename

    rename(load_config(cli), old, new, json)


@site_app.command()
def retire(
    cli: typer.Context,
    site: str,
    min_copies: MinCopies = 1,
    dry_run: DryRun = False,
    yes: Yes = False,
    json: Json = False,
) -> None:
    """Stop counting a site's copies, and take it out of the backfills. Nothing is deleted."""
    from shotrelay.cli.commands.remove import Manner, retire

    finish(retire(load_config(cli), site, min_copies, Manner(dry_run, yes, json)))
