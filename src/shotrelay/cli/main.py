"""The commands and their flags. Each imports its own module when it runs, to start quickly."""

import gc
import os
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from shotrelay.cli import last_resort
from shotrelay.cli.flags import audit, catalog, problems, see, upkeep
from shotrelay.cli.flags.common import (
    AnySource,
    Campaigns,
    Commands,
    Diagnostics,
    DryRun,
    Json,
    Key,
    Keys,
    Shot,
    Shots,
    Source,
    Yes,
    asked,
    config_path,
    finish,
    joined,
    load_config,
    start_catalog,
)
from shotrelay.errors import ShotrelayError, UsageError

app = typer.Typer(
    cls=Commands,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    # Help in Rich's boxes would take twice as long to print.
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)

rules_app = typer.Typer()
app.add_typer(rules_app, name="rules")


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"shotrelay {version('shotrelay')}")
        raise typer.Exit


@app.callback()
def common(
    cli: typer.Context,
    path: Annotated[
        Path | None,
        typer.Option(
            "--config",
            help="The configuration file. Default: $SHOTRELAY_CONFIG, or ./shotrelay.toml.",
        ),
    ] = None,
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Keep verified copies of fusion experiment archives at distant sites.

    The exit status is 0 if all work is finished and verified, 1 if it is not, and 2 if the
    command or the configuration is wrong.
    """
    from shotrelay.cli import output

    output.show_log()
    cli.obj = path


@app.command()
def init(cli: typer.Context) -> None:
    """Write an example configuration, which copies LHD's public bucket to this machine."""
    from shotrelay.cli.commands.init import init

    init(config_path(cli))


@app.command()
def doctor(cli: typer.Context, json: Json = False) -> None:
    """Check every tool, site, source and link, and list the ports to open."""
    from shotrelay.cli.commands.doctor import doctor

    finish(doctor(load_config(cli), json))


@app.command()
def up(
    cli: typer.Context,
    port: Annotated[
        int | None,
        typer.Option(
            min=1, max=65535, help="The port of the web UI. Default: 8080, if it is free."
        ),
    ] = None,
) -> None:
    """Run Airflow on this machine until you press Ctrl-C."""
    from shotrelay.cli.commands.up import up

    up(config_path(cli), port)


@app.command()
def demo(
    exit: Annotated[bool, typer.Option("--exit", help="Stop when the copies are checked.")] = False,
) -> None:
    """Replicate a synthetic archive through Airflow, all on this machine."""
    from shotrelay.cli.commands.up import demo

    demo(stay=sys.stdin.isatty() and sys.stdout.isatty() and not exit)


@app.command()
def sync(
    cli: typer.Context, source: AnySource = None, yes: Yes = False, json: Json = False
) -> None:
    """Scan the sources and copy what is missing now, without Airflow."""
    settings = start_catalog(cli)
    from shotrelay.cli import session

    sources = settings.chosen_sources(source)
    routes = (settings.route(name, settings.sources[name].replicate_to) for name in sources)
    with session.foreground(settings, {site for route in routes for site in route}) as ctx:
        from shotrelay.cli.commands.sync import sync

        ok = sync(ctx, sources, yes=yes, as_json=json)
    finish(ok)


@app.command()
def backfill(
    cli: typer.Context,
    source: Source,
    to: Annotated[list[str], typer.Option(help="The site to copy to. For several, write rec,nii.")],
    campaigns: Campaigns = None,
    shots: Shots = None,
    diagnostics: Diagnostics = None,
    keys: Keys = None,
    shot: Shot = None,
    key: Key = None,
    priority: Annotated[int, typer.Option(help="From 0 to 99. A higher priority goes first.")] = 50,
    dry_run: DryRun = False,
    detach: Annotated[bool, typer.Option("--detach", help="Leave the work to Airflow.")] = False,
    yes: Yes = False,
    json: Json = False,
) -> None:
    """Copy part of a source to some sites, and add a rule that keeps it there."""
    from shotrelay.admin.backfill import make_rule
    from shotrelay.cli.commands import backfill

    settings = load_config(cli)
    chosen = asked(campaigns, shots, diagnostics, keys, shot, key, source=settings.source(source))
    rule = make_rule(settings, source, to, chosen.selection, priority)
    if dry_run:
        finish(backfill.dry_run(settings, rule, as_json=json))
    finish(
        (backfill.detach if detach else backfill.backfill)(settings, rule, yes=yes, as_json=json)
    )


@app.command()
def adopt(
    cli: typer.Context,
    source: Source,
    site: Annotated[str, typer.Option(help="The site whose store has the copies.")],
    campaigns: Campaigns = None,
    dry_run: DryRun = False,
    fetch_unproven: Annotated[
        bool,
        typer.Option(
            "--fetch-unproven", help="Let the next sync fetch the files that match only by size."
        ),
    ] = False,
    json: Json = False,
) -> None:
    """Check the copies that a store already has, so that they are not fetched again."""
    from shotrelay.cli.commands.adopt import adopt

    settings = load_config(cli)
    finish(adopt(settings, source, site, joined(campaigns), dry_run, fetch_unproven, json))


@rules_app.callback(invoke_without_command=True)
def rules(cli: typer.Context, json: Json = False) -> None:
    """List the rules that say what is copied where, or drop one."""
    from shotrelay.cli.commands.rules import show

    if cli.invoked_subcommand is None:
        show(load_config(cli), json)


@rules_app.command()
def drop(
    cli: typer.Context, rule: Annotated[int, typer.Argument(min=0, max=2**62)], json: Json = False
) -> None:
    """Drop a backfill's rule and cancel its work. Files that have arrived stay."""
    from shotrelay.cli.commands.rules import drop

    drop(load_config(cli), rule, json)


@app.command()
def pause(cli: typer.Context, site: str, json: Json = False) -> None:
    """Stop all work at a site, including transfers that pass through it."""
    from shotrelay.cli.commands.rules import set_paused

    set_paused(load_config(cli), site, True, json)


@app.command()
def resume(cli: typer.Context, site: str, json: Json = False) -> None:
    """Let a paused site work again."""
    from shotrelay.cli.commands.rules import set_paused

    set_paused(load_config(cli), site, False, json)


@app.command()
def status(cli: typer.Context, source: AnySource = None, json: Json = False) -> None:
    """Show what is verified at each site, and the problems, as of the last scan."""
    settings = start_catalog(cli)
    from shotrelay.cli.commands.status import status

    finish(status(settings, source, json))


@app.command()
def probe(
    cli: typer.Context,
    sender: Annotated[str, typer.Argument(metavar="FROM")],
    receiver: Annotated[str, typer.Argument(metavar="TO")],
    size: Annotated[str, typer.Option(help="The size of each test volume.")] = "2GB",
    count: Annotated[int, typer.Option(min=1, max=200, help="How many volumes to send.")] = 1,
    rate: Annotated[
        str | None, typer.Option(help="The rate to send at. Default: the link's rate.")
    ] = None,
    disk: Annotated[
        bool, typer.Option("--disk", help="Read and write the spools, instead of memory.")
    ] = False,
    json: Json = False,
) -> None:
    """Send test volumes over a link, and measure its speed."""
    from shotrelay.cli.commands.probe import probe

    probe(load_config(cli), sender, receiver, size, count, rate, disk, json)


for more in (see, upkeep, audit, catalog, problems):
    app.add_typer(more.app)


def main() -> None:
    for stop in (signal.SIGTERM, signal.SIGHUP):
        # A signal that nohup ignores stays ignored.
        if signal.getsignal(stop) != signal.SIG_IGN:
            signal.signal(stop, signal.default_int_handler)
    # Imports create many objects and almost no garbage, so frequent collections only cost time.
    gc.set_threshold(200_000)
    # pydantic would read the metadata of every installed package to look for them.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")
    try:
        with last_resort.no_tracebacks():
            run(sys.argv[1:])
    finally:
        gc.freeze()  # Python then skips its last collections when it exits.


def run(argv: list[str]) -> None:
    """Always ends with SystemExit."""
    try:
        app(argv, prog_name="shotrelay")
    except ShotrelayError as error:
        from shotrelay.cli import output

        output.say(f"shotrelay: {error}", style="red")
        sys.exit(2 if isinstance(error, UsageError) else 1)
