"""The flags of `shotrelay problems`."""

from typing import TYPE_CHECKING, Annotated

import typer

from shotrelay.cli.flags.common import Json, Yes, finish, load_config

if TYPE_CHECKING:
    from shotrelay.cli.commands.problems import Choice

app = typer.Typer()
problems_app = typer.Typer()
app.add_typer(problems_app, name="problems")

Handles = Annotated[
    list[str] | None,
    typer.Argument(help="The problems' handles, as `shotrelay problems` lists them."),
]
Source = Annotated[str | None, typer.Option(help="Only problems of this source.")]
Site = Annotated[str | None, typer.Option(help="Only problems at this site.")]
Step = Annotated[str | None, typer.Option(help="Only problems of this step, like pack or audit.")]
Containing = Annotated[
    str | None, typer.Option(help="Only problems with this text in their key or reason.")
]
Every = Annotated[
    bool, typer.Option("--all", help="Choose all problems, instead of giving handles.")
]
Limit = Annotated[int, typer.Option(min=1, max=100_000, help="How many to list on a page.")]
Page = Annotated[int, typer.Option(min=1, max=10**9, help="Which page to list.")]


def _choice(cli: typer.Context, *narrowing: str | None, handles: list[str] | None) -> "Choice":
    from shotrelay.cli.commands.problems import Choice

    return Choice(load_config(cli), [handle.lower() for handle in handles or ()], *narrowing)


@problems_app.callback(invoke_without_command=True)
def problems(
    cli: typer.Context,
    source: Source = None,
    site: Site = None,
    step: Step = None,
    containing: Containing = None,
    status: Annotated[
        str | None, typer.Option(help="Only open, acknowledged or noted problems.")
    ] = None,
    limit: Limit = 100,
    page: Page = 1,
    json: Json = False,
) -> None:
    """List the problems, retry them, or acknowledge them."""
    from shotrelay.cli.commands.problems import show
    from shotrelay.errors import UsageError

    if cli.invoked_subcommand is None:
        choice = _choice(cli, source, site, step, containing, status, handles=None)
        finish(show(choice, limit, page, json))
    if source or site or step or containing or status or json:
        # If they were ignored, the subcommand would act on more problems than were meant.
        raise UsageError(f"write the options after `{cli.invoked_subcommand}`")


@problems_app.command()
def retry(
    cli: typer.Context,
    handles: Handles = None,
    source: Source = None,
    site: Site = None,
    step: Step = None,
    containing: Containing = None,
    yes: Yes = False,
    json: Json = False,
) -> None:
    """Try the failed work again now. Without handles or options, retry all problems."""
    from shotrelay.cli.commands.problems import retry

    finish(retry(_choice(cli, source, site, step, containing, handles=handles), yes, json))


@problems_app.command()
def acknowledge(
    cli: typer.Context,
    reason: Annotated[str, typer.Option(help="Why the problem can wait.")],
    until: Annotated[
        str, typer.Option(help="The last day, like 2031-03-31, or a duration, like 14d.")
    ],
    handles: Handles = None,
    every: Every = False,
    source: Source = None,
    site: Site = None,
    step: Step = None,
    containing: Containing = None,
    json: Json = False,
) -> None:
    """Keep known problems from failing runs until a date. They are still listed."""
    from shotrelay.cli.commands.problems import acknowledge

    choice = _choice(cli, source, site, step, containing, handles=handles)
    acknowledge(choice, every, reason, until, json)


@problems_app.command()
def withdraw(
    cli: typer.Context,
    handles: Handles = None,
    every: Every = False,
    source: Source = None,
    json: Json = False,
) -> None:
    """End acknowledgements now, so that their problems fail runs again."""
    from shotrelay.cli.commands.problems import withdraw

    withdraw(_choice(cli, source, handles=handles), every, json)


@problems_app.command()
def acknowledgements(
    cli: typer.Context,
    source: Source = None,
    limit: Limit = 100,
    page: Page = 1,
    json: Json = False,
) -> None:
    """List the active acknowledgements, including those whose problem is gone."""
    from shotrelay.cli.commands.problems import show_acknowledgements

    show_acknowledgements(_choice(cli, source, handles=None), limit, page, json)
