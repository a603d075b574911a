"""Checks all that the configuration names. It makes no store, and moves none of a source."""

import contextlib
import functools
import subprocess
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from shotrelay import programs, stores, text
from shotrelay.cancel import Cancel
from shotrelay.catalog import registry
from shotrelay.config import Config, Link
from shotrelay.config.fields import split_ssh
from shotrelay.engines.native import idle_engines_stopped
from shotrelay.errors import ShotrelayError, UsageError
from shotrelay.logins import NoConnections
from shotrelay.sites import Sites
from shotrelay.sources import Sources
from shotrelay.steps.context import open_catalog
from shotrelay.steps.probe import probe

_TEST_VOLUME = 2**18
_PATIENCE_SECONDS = 8


@dataclass(frozen=True)
class Finding:
    subject: str
    status: Literal["ok", "failed", "skipped"]
    detail: str


@dataclass(frozen=True)
class Port:
    site: str
    port: int | None
    dialler: str
    use: str


def examine(config: Config) -> Iterator[Finding]:
    yield _check("agent", lambda: _version(programs.agent(), "--version"))
    yield _check("s5cmd", lambda: _version(programs.s5cmd(), "version"))
    store_ids: dict[str, str | None] = {}
    yield _check("catalog", lambda: _catalog(config, store_ids))
    with contextlib.closing(Sites(config, NoConnections())) as sites, idle_engines_stopped(sites):
        yield from _Doctor(config, sites, store_ids).examine()


def _check(subject: str, look: Callable[[], str]) -> Finding:
    try:
        return Finding(subject, "ok", look())
    except UsageError as error:
        return Finding(subject, "skipped", str(error))
    except ShotrelayError as error:
        return Finding(subject, "failed", str(error))


def _version(program: Path, flag: str) -> str:
    try:
        return subprocess.run(
            [program, flag], capture_output=True, text=True, check=True
        ).stdout.strip()
    except (OSError, subprocess.CalledProcessError) as error:
        raise ShotrelayError(f"{error}: install shotrelay again") from None


def _catalog(config: Config, store_ids: dict[str, str | None]) -> str:
    with open_catalog(config) as catalog, catalog.transaction() as db:
        store_ids |= {site: registry.store_id(db, site) for site in config.sites}
        version = ".".join(map(str, db.dialect.server_version_info or ()))
    return f"PostgreSQL {version}" + ("" if config.catalog else f", embedded in {config.state_dir}")


@dataclass(frozen=True)
class _Doctor:
    config: Config
    sites: Sites
    store_ids: dict[str, str | None]

    def examine(self) -> Iterator[Finding]:
        unusable = set()
        for name, site in self.config.sites.items():
            for part, look in (("site", self._site), ("spool at", self._spool)):
                if name not in unusable:
                    yield (finding := _check(f"{part} {name}", functools.partial(look, name)))
                    if finding.status != "ok":
                        unusable.add(name)
            if site.store and name not in unusable:
                yield _check(f"store at {name}", functools.partial(self._store, name))

        def needing(names: set[str], subject: str, look: Callable[[], str]) -> Finding:
            if blocked := sorted(names & unusable):
                return Finding(subject, "skipped", f"it needs the site {blocked[0]}")
            return _check(subject, look)

        sources = Sources(self.config, self.sites, NoConnections())
        for name, source in self.config.sources.items():
            listed_at = set() if source.in_s3 else {source.origin}
            yield needing(
                listed_at, f"source {name}", functools.partial(self._source, sources, name)
            )
        for origin in sorted({s.origin for s in self.config.sources.values() if s.in_s3}):
            yield needing({origin}, f"s5cmd at {origin}", functools.partial(self._s5cmd, origin))
        for link in self.config.links:
            ends = {link.sender, link.receiver}
            yield needing(ends, f"link {link.name}", functools.partial(self._link, link))

    def _site(self, name: str) -> str:
        node = self.sites.open(name)
        way = f"SSH as {node.ssh.user}" if node.ssh else "this machine"
        return f"{way}, agent {node.agent.version}"

    def _spool(self, name: str) -> str:
        node = self.sites.open(name)
        found = node.agent.call("prepare", Cancel(), spool=node.site.spool, store=None)
        room = found["spool_free"] + found["spool_used"]
        if (node.site.spool_size or 0) > room:
            raise ShotrelayError(
                f"{node.site.spool} has room for {text.size(room)}: "
                f"lower sites.{name}.spool_size, or free space"
            )
        return f"{node.site.spool}, {text.size(found['spool_free'])} free"

    def _store(self, name: str) -> str:
        node = self.sites.open(name)
        site, path = node.site, node.site.store
        store = stores.describe(node, self.store_ids.get(name), NoConnections())
        if not site.store_in_s3:
            place = node.agent.call("inspect", Cancel(), paths=[path], programs=[])["paths"][0]
            if not place["writable"] or (place["exists"] and not place["is_dir"]):
                raise ShotrelayError(
                    f"{path} is no directory that this account may write: "
                    f"mount or make it, or change sites.{name}.store"
                )
        found = node.agent.call(
            "prepare", Cancel(), spool=site.spool, store=store, try_writing=True
        )
        room = "can be written" if site.store_in_s3 else f"{text.size(found['store_free'])} free"
        new = "" if found["store_id"] else ", made on first use"
        return f"{path}, {site.store_format}, {room}{new}"

    def _source(self, sources: Sources, name: str) -> str:
        return sources.open(name).check(Cancel())

    def _s5cmd(self, site: str) -> str:
        node = self.sites.open(site)
        argv = [node.s5cmd(), "version"]
        result = node.agent.call(
            "run", Cancel(), argv=argv, env={}, files={}, spool=node.site.spool, lock=None
        )
        if result["status"]:
            raise ShotrelayError(f"{argv[0]} doesn't run: check sites.{site}.s5cmd_path")
        return str(result["output"]).strip()

    def _link(self, link: Link) -> str:
        measured = probe(
            self.config, self.sites, link, _TEST_VOLUME, 1, Cancel(), patience=_PATIENCE_SECONDS
        )
        rtt = "" if measured.rtt_ms is None else f", round trip {measured.rtt_ms:.1f} ms"
        return f"{link.engine} carried a test volume{rtt}"


def ports(config: Config) -> list[Port]:
    found = []
    for name, site in config.sites.items():
        if not site.is_local:
            found.append(
                Port(name, _ssh_port(config, name), "shotrelay's workers", "SSH, for commands")
            )
    for link in config.links:
        dialler, listener = link.sender, link.receiver
        if config.receiver_dials(link):
            dialler, listener = listener, dialler
        if config.sites[dialler].is_local and config.sites[listener].is_local:
            continue
        if link.engine in ("rsync", "rclone", "gridftp"):
            use = f"SSH, for {link.engine} on {link.name}"
            found.append(Port(listener, _ssh_port(config, listener), dialler, use))
        if link.engine == "gridftp":
            # Its data connections start at the sender, whichever end runs it.
            dialler, listener = link.sender, link.receiver
        if link.engine not in ("rsync", "rclone"):
            port = config.sites[listener].port
            hint = "" if port else f"; set sites.{listener}.port to need only one"
            found.append(Port(listener, port, dialler, f"the data of {link.name}{hint}"))
    return found


def _ssh_port(config: Config, name: str) -> int:
    from shotrelay.sites.ssh_config import read_config

    site = config.sites[name]
    _, host, port = split_ssh(site.ssh or "localhost")
    with contextlib.suppress(OSError, ValueError):
        options = read_config(Path(site.ssh_config or "~/.ssh/config").expanduser()).lookup(host)
        port = port or int(options.get("port", 22))
    return port or 22
