"""The arguments and flags that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperGroup, TyperOption

from shotrelay.errors import UsageError

if TYPE_CHECKING:
    from shotrelay.config import Config

Yes = Annotated[
    bool,
    typer.Option("--yes", help="Approve a plan above confirm_above, and a sync's held changes."),
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Only say what would happen.")]
Campaigns = Annotated[list[str] | None, typer.Option(help="Like 7,19-21. Left out: all.")]
Json = Annotated[bool, typer.Option("--json", help="Print only JSON on stdout.")]
AnySource = Annotated[str | None, typer.Argument(help="Left out: every source.")]
Source = Annotated[str, typer.Argument(help="The source's name in the configuration.")]


def config_path(cli: typer.Context) -> Path:
    # Imported late, because pydantic is slow to load and `--help` doesn't need it.
    from shotrelay import config

    return config.find(cli.obj)


def load_config(cli: typer.Context) -> "Config":
    from shotrelay import config

    return config.load(cli.obj)


def finish(ok: bool) -> None:
    raise typer.Exit(0 if ok else 1)


def joined(repeated: list[str] | None) -> str | None:
    """For an option that takes a list with commas."""
    return ",".join(repeated) if repeated else None


class Unrepeated(TyperGroup):
    """Refuses to repeat an option that takes one value, since all but the last would be ignored."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _refuse_repeats(self, ctx, list(args))
        return super().parse_args(ctx, args)


def _refuse_repeats(command: Any, above: Any, args: list[str]) -> None:
    ctx = command.context_class(command, parent=above, resilient_parsing=True)
    _, rest, given = command.make_parser(ctx).parse_args(args)
    for option in given:
        single = isinstance(option, TyperOption) and not (option.multiple or option.is_flag)
        if single and given.count(option) > 1:
            raise UsageError(f"{option.opts[0]} takes one value: give it only once")
    if isinstance(command, TyperGroup) and rest and (inner := command.get_command(ctx, rest[0])):
        _refuse_repeats(inner, ctx, rest[1:])
