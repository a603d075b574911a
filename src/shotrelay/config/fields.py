"""The kinds of value that the configuration's tables share."""

import functools
import re
import shlex
from datetime import timedelta
from typing import Annotated, Any, Literal, get_args, get_origin
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
)

from shotrelay.config.units import as_typed, parse_duration, parse_rate, parse_size


def _name(name: str) -> str:
    # Names become DAG ids, run ids and directories.
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,39}", name):
        raise ValueError(
            "a name has up to 40 letters, digits, - and _, and can't start with - or _"
        )
    return name


def _schedule(typed: str) -> str:
    from croniter import CroniterBadDateError, croniter

    cron = " ".join(as_typed(typed).split())
    if cron.lower() == "manual":
        return "manual"
    five_fields = cron.startswith("@") or len(cron.split()) == 5
    if not (five_fields and croniter.is_valid(cron)):
        raise ValueError(
            f'{typed!r} is not a cron schedule: write it like "0 2 * * *", or "manual"'
        )
    try:
        croniter(cron).get_next()
    except CroniterBadDateError:
        raise ValueError(
            f'{typed!r} names an impossible date: correct it, or write "manual"'
        ) from None
    return cron


def _timezone(name: str) -> str:
    try:
        ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        example = _zones().get(name.lower().replace(" ", "_").rpartition("/")[2], "Asia/Tokyo")
        raise ValueError(f'{name!r} is not a time zone: write it like "{example}"') from None
    return name


@functools.cache
def _zones() -> dict[str, str]:
    return {zone.lower().rpartition("/")[2]: zone for zone in sorted(available_timezones())}


def _endpoint(url: str) -> str:
    match = re.fullmatch(
        r"(?i:https?)://(?:[\w.-]+|\[[0-9A-Fa-f:.]+\])(?::([0-9]{1,5}))?(/\S*)?", url
    )
    if not match or int(match[1] or 1) > 65535:
        raise ValueError('write an address with no password, like "https://s3.example.org:9000"')
    scheme, rest = url.rstrip("/").split(":", 1)
    return f"{scheme.lower()}:{rest}"


def _ssh(target: str) -> str:
    if re.search(r"[,;]", target):
        raise ValueError('write several nodes as a list, like ["dtn@a", "dtn@b"]')
    split_ssh(target)
    return target


def split_ssh(target: str) -> tuple[str | None, str, int | None]:
    """User, host and port of `[user@]host[:port]`."""
    match = re.fullmatch(
        r"(?:ssh://)?(?:(\w[^\s:]*)@)?(?:\[([0-9A-Fa-f:.]+)\]|(\w[\w.-]*))(?::([0-9]{1,5}))?/?",
        target,
    )
    if not match or int(match[4] or 22) > 65535:
        raise ValueError('write it like "user@host", "user@host:22" or "user@[2001:db8::7]"')
    return match[1], match[2] or match[3], int(match[4]) if match[4] else None


def _host(host: str) -> str:
    host = host.strip("[]")
    if not re.fullmatch(r"\w[\w.-]*|[0-9A-Fa-f.]*(:[0-9A-Fa-f.]*){2,}", host):
        raise ValueError(f"{host!r} is not a host name or IP address: a port goes in the key port")
    return host


def _group(value: object) -> str:
    group = str(value).strip()
    if type(value) not in (int, str) or not re.fullmatch(r"[^-:/\x00-\x1f][^:/\x00-\x1f]*", group):
        raise ValueError(f'{value!r} is not a group: write its name or number, like "fusion"')
    return group


def _variables(table: dict[str, str]) -> dict[str, str]:
    for name, value in table.items():
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise ValueError(f'{name!r} is not a variable: write it like {{ HTTPS_PROXY = "..." }}')
        if "\0" in value:
            raise ValueError(f"{name} has a NUL character: remove it")
    return table


def _argv(value: object) -> object:
    return shlex.split(value) if isinstance(value, str) else value


def _choices(annotation: Any) -> list[Any]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for inner in get_args(annotation) for choice in _choices(inner)]


def words(value: object) -> object:
    """A list may be typed as one string."""
    return value.replace(",", " ").split() if isinstance(value, str) else value


Name = Annotated[str, AfterValidator(_name)]
Host = Annotated[str, AfterValidator(_host)]
Size = Annotated[int, BeforeValidator(parse_size)]
Rate = Annotated[int, BeforeValidator(parse_rate)]
Zone = Annotated[str, AfterValidator(_timezone)]
Duration = Annotated[timedelta, BeforeValidator(parse_duration)]
Schedule = Annotated[str, AfterValidator(_schedule)]
Login = Annotated[str, AfterValidator(_ssh)]
Group = Annotated[str, BeforeValidator(_group)]
Names = Annotated[list[Name], BeforeValidator(words)]
Text = Annotated[str, Field(min_length=1)]
Endpoint = Annotated[str, AfterValidator(_endpoint)]
Variables = Annotated[dict[str, str], AfterValidator(_variables)]
Argv = Annotated[list[Text], BeforeValidator(_argv), Field(min_length=1)]


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True)

    @field_validator("*", mode="before")
    @classmethod
    def _in_any_case(cls, value: object, info: ValidationInfo) -> object:
        """A choice may be typed in any letter case."""
        choices = _choices(cls.model_fields[info.field_name or ""].annotation)

        def chosen(typed: object) -> object:
            plain = typed.strip().lower() if isinstance(typed, str) else None
            return plain if plain in choices else typed

        return list(map(chosen, value)) if isinstance(value, list) else chosen(value)
