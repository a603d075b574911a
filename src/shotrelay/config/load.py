"""Reads the configuration file. Any fault becomes one line that names the key."""

import os
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

from pydantic import SecretStr, ValidationError
from pydantic_core import ErrorDetails

from shotrelay.config import checks
from shotrelay.config.fields import Table
from shotrelay.config.model import S3_SCHEME, Config, Link, Site
from shotrelay.errors import UsageError
from shotrelay.text import suggestion

FILE_NAME = "shotrelay.toml"


def find(given: str | Path | None = None) -> Path:
    chosen = given or os.environ.get("SHOTRELAY_CONFIG") or FILE_NAME
    return Path(chosen).expanduser().absolute()


def load(given: str | Path | None = None) -> Config:
    path = find(given)
    try:
        config = Config.model_validate(_read(path))
        checks.references(config)
        _resolve(config, path.parent)
        checks.workable(config)
    except ValidationError as error:
        # A misspelt key also shows as a missing one, and the misspelling is the better hint.
        first = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
        raise UsageError(f"{path}: {_explain(first)}") from None
    except checks.Fault as fault:
        raise UsageError(f"{path}: {fault}") from None
    return config


def _read(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        raise UsageError(
            f"{path} doesn't exist: write one with `shotrelay init`, or name it with --config"
        ) from None
    except OSError as error:
        raise UsageError(f"{path} can't be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} isn't UTF-8: save it again as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise UsageError(
            f'{path} isn\'t valid TOML: {error}. Text goes in straight quotes: rate = "8Gbps"'
        ) from None


def _explain(fault: ErrorDetails) -> str:
    location = [part for part in fault["loc"] if part != "[key]"]
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location)[1:]
    match fault["type"]:
        case "extra_forbidden":
            table = _table_at(location[:-1])
            known = [field.alias or name for name, field in table.model_fields.items()]
            return f"{key}: unknown key; {suggestion(str(location[-1]), known)}"
        case "missing":
            return f"{key}: this key is required; add it"
        case "list_type" if location == ["links"]:
            return "links: start each link with [[links]], in double brackets"
        case "model_type" if location[0] in ("sources", "sites"):
            return f"{key}: give the table a name, like [{location[0]}.name]"
        case _:
            return f"{key}: {fault['msg'].removeprefix('Value error, ')}"


def _table_at(location: Sequence[str | int]) -> Any:
    kind: Any = Config
    for part in location:
        if isinstance(kind, type) and issubclass(kind, Table):
            kind = kind.model_fields[str(part)].annotation
        else:
            kind = get_args(kind)[-1]
    return kind


def _resolve(config: Config, base: Path) -> None:
    """Make paths absolute, and fill in what follows from other keys."""

    def here(path: str | Path) -> str:
        return os.path.normpath(base / os.path.expanduser(path))

    def at(site: Site, key: str, path: str) -> str:
        if "://" in path:
            raise checks.Fault(key, f"{path!r} is no directory")
        if "\0" in path:
            raise checks.Fault(key, "a path can't hold a NUL: remove it")
        if site.is_local:
            return here(path)
        if not path.startswith(("/", "~/")):
            raise checks.Fault(key, "a path on another machine starts with / or ~/")
        return os.path.normpath(path)

    config.state_dir = Path(here(config.state_dir))
    if url := os.environ.get("SHOTRELAY_CATALOG"):
        config.catalog = SecretStr(url)
    for name, site in config.sites.items():
        if site.store and site.store.lower().startswith(S3_SCHEME):
            site.store = _s3_url(site.store)
        elif site.store and "://" in site.store.removeprefix("file://"):
            raise checks.Fault(
                f"sites.{name}.store",
                'write "s3://bucket/prefix" or a directory; a server goes in store_endpoint_url',
            )
        elif site.store:
            site.store = at(site, f"sites.{name}.store", site.store.removeprefix("file://"))
        for key in ("spool", "tools_dir", "agent_path", "s5cmd_path"):
            if path := getattr(site, key):
                setattr(site, key, at(site, f"sites.{name}.{key}", path))
        for key in ("identity_file", "known_hosts", "ssh_config"):
            if path := getattr(site, key):
                setattr(site, key, here(path))
    for name, source in config.sources.items():
        if source.url.lower().startswith(S3_SCHEME):
            source.url = _s3_url(source.url)
        else:
            directory = source.url.removeprefix("file://")
            if "://" in directory:
                raise checks.Fault(
                    f"sources.{name}.url",
                    'write "s3://bucket/prefix" or a directory; a server goes in endpoint_url',
                )
            source.url = at(config.sites[source.origin], f"sources.{name}.url", directory)
        source.replicate_to = list(dict.fromkeys(source.replicate_to))
    for link in config.links:
        link.rate = link.rate or sum(path.rate for path in link.paths)
        if link.identity_file and config.sites[_dialler(config, link)].is_local:
            link.identity_file = here(link.identity_file)


def _s3_url(typed: str) -> str:
    return S3_SCHEME + typed[len(S3_SCHEME) :].rstrip("/")


def _dialler(config: Config, link: Link) -> str:
    return link.receiver if config.receiver_dials(link) else link.sender
