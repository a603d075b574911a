"""Reads the configuration file. Any error becomes one line that names the key."""

import os
import re
import tomllib
from pathlib import Path
from typing import Any

from pydantic import SecretStr, ValidationError

from shotrelay.config import checks, error_messages
from shotrelay.config.model import S3_SCHEME, Config, Link, Site
from shotrelay.errors import UsageError
from shotrelay.text import printable

FILE_NAME = "shotrelay.toml"


def find(given: str | Path | None = None) -> Path:
    chosen = given or os.environ.get("SHOTRELAY_CONFIG") or FILE_NAME
    return Path(os.path.expanduser(chosen)).absolute()


def load(given: str | Path | None = None) -> Config:
    path = find(given)
    try:
        config = Config.model_validate(_read(path))
        checks.references(config)
        _resolve(config, path.parent)
        checks.workable(config)
    except ValidationError as error:
        raise UsageError(printable(f"{path}: {error_messages.for_values(error)}")) from None
    except checks.InvalidKey as invalid:
        raise UsageError(printable(f"{path}: {invalid}")) from None
    return config


def _read(path: Path) -> dict[str, Any]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        raise UsageError(
            f"{path} doesn't exist: write one with `shotrelay init`, or name it with --config"
        ) from None
    except OSError as error:
        raise UsageError(
            f"{path} can't be read: {error.strerror}: check the path and its permissions"
        ) from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} isn't UTF-8: save it again as UTF-8") from None
    try:
        tables = tomllib.loads(text)
    except ValueError as error:
        raise UsageError(
            f"{path} isn't valid TOML: {error_messages.for_syntax(error, text)}"
        ) from None
    if not tables:
        raise UsageError(f"{path} is empty: restore it, or remove it and run `shotrelay init`")
    return tables


def _resolve(config: Config, base: Path) -> None:
    """Make paths absolute, and fill in what follows from other keys."""

    def here(key: str, path: str | Path) -> str:
        expanded = os.path.expanduser(_plain(key, str(path)))
        if expanded.startswith("~"):
            raise checks.InvalidKey(
                key, f"{expanded.partition('/')[0]} is not a user's home: write ~/"
            )
        return os.path.normpath(base / expanded)

    def at(site: Site, key: str, path: str) -> str:
        if site.is_local:
            return here(key, path)
        normal = os.path.normpath(_plain(key, path))
        if not f"{normal}/".startswith(("/", "~/")):
            raise checks.InvalidKey(key, "a path on another machine starts with / or ~/")
        return normal

    config.state_dir = Path(here("state_dir", config.state_dir))
    if config.backup.directory:
        config.backup.directory = here("backup.directory", config.backup.directory)
    if config.backup.pg_dump and "/" in config.backup.pg_dump:
        config.backup.pg_dump = here("backup.pg_dump", config.backup.pg_dump)
    if url := os.environ.get("SHOTRELAY_CATALOG"):
        config.catalog = SecretStr(url)
    tables = [(name, site) for name, site in config.sites.items() if site.has_several]
    tables += [(name, node) for name, site in config.sites.items() for node in site.each_node]
    for name, site in tables:
        if site.store and site.store.lower().startswith(S3_SCHEME):
            site.store = _s3_url(site.store)
        elif site.store and "://" in site.store.removeprefix("file://"):
            raise checks.InvalidKey(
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
                setattr(site, key, here(f"sites.{name}.{key}", path))
        if site.ssh_command and "/" in site.ssh_command[0]:
            site.ssh_command[0] = here(f"sites.{name}.ssh_command", site.ssh_command[0])
    for name, source in config.sources.items():
        if source.url.lower().startswith(S3_SCHEME):
            source.url = _s3_url(source.url)
            if source.url.endswith("*"):
                raise checks.InvalidKey(
                    f"sources.{name}.url", "this must be a folder, not a glob: remove the *"
                )
        else:
            directory = source.url.removeprefix("file://")
            if "://" in directory:
                raise checks.InvalidKey(
                    f"sources.{name}.url",
                    'write "s3://bucket/prefix" or a directory; a server goes in endpoint_url',
                )
            source.url = at(config.sites[source.origin], f"sources.{name}.url", directory)
        source.replicate_to = list(dict.fromkeys(source.replicate_to))
    for index, link in enumerate(config.links):
        link.rate = link.rate or sum(path.rate for path in link.paths)
        if link.identity_file and config.sites[_connecting_site(config, link)].is_local:
            link.identity_file = here(f"links[{index}].identity_file", link.identity_file)


def _plain(key: str, path: str) -> str:
    """Refuses what would silently become a directory with an odd name."""
    if "://" in path:
        raise checks.InvalidKey(key, "this must be a directory, not a URL: write a path")
    if re.search(r"[\x00-\x1f]", path):
        raise checks.InvalidKey(key, "it has a control character: remove it, or write / for \\")
    if variable := re.search(r"^\$\w+|\$\{\w+\}|/\$(USER|HOME)\b", path):
        name = variable[0].lstrip("/")
        raise checks.InvalidKey(
            key, f"{name} isn't expanded: write the path out, or start it with ~/"
        )
    if re.match(r"[\w.@-]+:[/~\\]", path):
        raise checks.InvalidKey(
            key, "write a Linux path only: a host goes in the site's ssh, and a bucket after s3://"
        )
    return path


def _s3_url(typed: str) -> str:
    return S3_SCHEME + typed[len(S3_SCHEME) :].rstrip("/")


def _connecting_site(config: Config, link: Link) -> str:
    return link.receiver if config.receiver_dials(link) else link.sender
