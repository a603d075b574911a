"""The arguments and flags that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperGroup, TyperOption

from shotrelay.errors import UsageError

if TYPE_CHECKING:
    from shotrelay.cli.asked import Asked
    from shotrelay.config import Config
    from shotrelay.config import Source as Settings

Yes = Annotated[
    bool,
    typer.Option(
        "--yes",
        help="Approve a plan that is larger than confirm_above. In a sync, also accept "
        "changes at the source that look like loss or damage.",
    ),
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Only show what would happen.")]
Campaigns = Annotated[list[str] | None, typer.Option(help="Only these campaigns, like 7,19-21.")]
Shots = Annotated[list[str] | None, typer.Option(help="Only these shots, like 41000-41050,41077.")]
Diagnostics = Annotated[
    list[str] | None, typer.Option(help="Only these diagnostics, like 'Bolometer,FIR*'.")
]
Keys = Annotated[list[str] | None, typer.Option(help="Only the keys that match, like '*/FIR1/*'.")]
Shot = Annotated[list[int] | None, typer.Option(min=0, max=2**62 - 1, help="One shot's number.")]
Key = Annotated[list[str] | None, typer.Option(help="One file's path below the source's url.")]
Json = Annotated[bool, typer.Option("--json", help="Print only JSON on stdout.")]
AnySource = Annotated[str | None, typer.Argument(help="The source's name. Default: all sources.")]
Source = Annotated[str, typer.Argument(help="The source's name in the configuration.")]


def config_path(cli: typer.Context) -> Path:
    # Imported late, because pydantic is slow to load and `--help` doesn't need it.
    from shotrelay import config

    return config.find(cli.obj)


def load_config(cli: typer.Context) -> "Config":
    from shotrelay import config

    return config.load(cli.obj)


def start_catalog(cli: typer.Context) -> "Config":
    """Loads the configuration. The embedded catalog then starts while the command is imported."""
    from shotrelay.embedded.postgres import starting_meanwhile

    config = load_config(cli)
    cli.with_resource(starting_meanwhile(config))
    return config


def asked(*flags: Any, source: "Settings | None" = None) -> "Asked":
    """`flags` are those of a selection, in the order of their types above."""
    from shotrelay.cli.asked import Asked

    return Asked.of(*flags, source=source)  # type: ignore[misc]


def finish(ok: bool) -> None:
    raise typer.Exit(0 if ok else 1)


def joined(repeated: list[str] | None) -> str | None:
    """For an option that takes a list with commas."""
    return ",".join(repeated) if repeated else None


class Commands(TyperGroup):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        _keep_summaries_whole(self)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _refuse_repeats(self, ctx, list(args))
        return super().parse_args(ctx, args)


def _keep_summaries_whole(group: TyperGroup) -> None:
    """Otherwise the list of commands would cut each summary at the end of the line."""
    for command in group.commands.values():
        command.short_help = command.help
        if isinstance(command, TyperGroup):
            _keep_summaries_whole(command)


def _refuse_repeats(command: Any, above: Any, args: list[str]) -> None:
    """Only the last value of a repeated option would be used, without a warning."""
    ctx = command.context_class(command, parent=above, resilient_parsing=True)
    _, rest, given = command.make_parser(ctx).parse_args(args)
    for option in given:
        single = isinstance(option, TyperOption) and not (option.multiple or option.is_flag)
        if single and given.count(option) > 1:
            raise UsageError(f"{option.opts[0]} takes one value: give it only once")
    if isinstance(command, TyperGroup) and rest and (inner := command.get_command(ctx, rest[0])):
        _refuse_repeats(inner, ctx, rest[1:])
