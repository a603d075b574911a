"""Checks everything that the configuration names, without creating a store or leaving a copy."""

import contextlib
import functools
import subprocess
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path

from shotrelay import programs, stores, text
from shotrelay.admin import samples
from shotrelay.admin.check_result import CheckResult, check
from shotrelay.admin.sample_route import SampleRoute
from shotrelay.agent.node import Inspect, Prepare, Run
from shotrelay.cancel import Cancel
from shotrelay.catalog.plan import rules
from shotrelay.catalog.sites import pauses, registry
from shotrelay.config import Config, Link, Site
from shotrelay.embedded.catalog import open_catalog
from shotrelay.engines.native import idle_engines_stopped
from shotrelay.errors import ShotrelayError, fix_for_limit
from shotrelay.sites import Node, Sites, ssh_config
from shotrelay.sites.credentials import NoConnections, SshLogin
from shotrelay.sources import Sources
from shotrelay.sources.interface import Listed
from shotrelay.steps.sites import check_mounts, check_site
from shotrelay.steps.sites.probe import try_link


@dataclass(frozen=True)
class Port:
    site: str
    port: int | None
    dialler: str
    use: str
    node: str
    """The node's name. Empty at a site with one node."""


def examine(config: Config) -> Iterator[CheckResult]:
    yield check("agent", lambda: _version(programs.agent(), "--version"))
    yield check("s5cmd", lambda: _version(programs.s5cmd(), "version"))
    with contextlib.closing(Sites(config, NoConnections())) as sites, idle_engines_stopped(sites):
        yield from _Doctor(config, sites, Sources(config, sites, NoConnections())).examine()


def _version(program: Path, flag: str) -> str:
    try:
        return subprocess.run(
            [program, flag], capture_output=True, text=True, check=True
        ).stdout.strip()
    except (OSError, subprocess.CalledProcessError) as error:
        fix = fix_for_limit(error) or "install shotrelay again"
        raise ShotrelayError(f"{error}: {fix}") from None


@dataclass(frozen=True)
class _Doctor:
    config: Config
    sites: Sites
    sources: Sources
    store_ids: dict[str, str | None] = field(default_factory=dict)
    backfilled: dict[str, set[str]] = field(default_factory=dict)
    """For each source, the sites that the catalog's rules want it at."""
    files: dict[str, list[Listed]] = field(default_factory=dict)
    """Samples of each source that can be listed."""
    paused: set[str] = field(default_factory=set)
    broken: set[str] = field(default_factory=set)
    """The sites whose store can't be used, and the links that carry nothing."""

    def examine(self) -> Iterator[CheckResult]:
        yield check("catalog", self._catalog)
        usable: dict[str, list[Node]] = {name: [] for name in self.config.sites}
        for name, site in self.config.sites.items():
            for settings in site.each_node:
                yield from self._node(name, settings, usable[name])
            if len(usable[name]) > 1:
                yield check(f"nodes of {name}", functools.partial(self._sharing, usable[name]))

        def lacking(subject: str, *names: str) -> list[CheckResult]:
            blocked = sorted(name for name in names if not usable[name])
            return [CheckResult(subject, "skipped", f"it needs the site {n}") for n in blocked[:1]]

        for name, source in self.config.sources.items():
            subject, look = f"source {name}", functools.partial(self._source, name)
            listed_at = [] if source.in_s3 else [source.origin]
            yield from lacking(subject, *listed_at) or [check(subject, look)]
        for origin in sorted({s.origin for s in self.config.sources.values() if s.in_s3}):
            yield from lacking(f"s5cmd at {origin}", origin)
            for node in usable[origin]:
                yield check(f"s5cmd at {node.title}", functools.partial(self._s5cmd, node))
        for link in self.config.links:
            yield from lacking(f"link {link.name}", link.sender, link.receiver)
            for sender, receiver in product(usable[link.sender], usable[link.receiver]):
                look = functools.partial(self._link, link, sender, receiver)
                yield self._needed(link.name, check(f"link {sender.title}>{receiver.title}", look))
        for name, files in self.files.items():
            wanted = {*self.config.sources[name].replicate_to, *self.backfilled.get(name, ())}
            wanted.intersection_update(self.config.stores)
            route = SampleRoute(
                self.config, self.sites, self.sources, name, wanted, self.paused, self.broken
            )
            yield from route.results(files, usable) if files else ()

    def _needed(self, name: str, result: CheckResult) -> CheckResult:
        if result.status != "ok":
            self.broken.add(name)
        return result

    def _catalog(self) -> str:
        config = self.config
        with open_catalog(config) as catalog, catalog.transaction() as db:
            self.store_ids.update({site: registry.store_id(db, site) for site in config.sites})
            self.paused.update(pauses.paused(db))
            for source in config.sources:
                in_force = (rule for rule in rules.in_force(db, source) if not rule.configured)
                self.backfilled[source] = {site for rule in in_force for site in rule.sites}
            version = ".".join(map(str, db.dialect.server_version_info or ()))
        where = "" if config.catalog else f", embedded in {config.state_dir}"
        return f"PostgreSQL {version}{where}"

    def _node(self, name: str, settings: Site, usable: list[Node]) -> Iterator[CheckResult]:
        def of_node(part: str, look: Callable[[Node], str]) -> CheckResult:
            return check(f"{part} {settings.title(name)}", lambda: look(opened()))

        opened = functools.partial(self.sites.open_node, name, settings.node_name)
        for part, look in (("site", self._site), ("spool at", self._spool)):
            yield (result := of_node(part, look))
            if result.status != "ok":
                return
        usable.append(opened())
        if settings.store:
            yield self._needed(name, of_node("store at", self._store))

    def _site(self, node: Node) -> str:
        way = f"SSH as {node.ssh.user}" if node.ssh else "this machine"
        return f"{way}, agent {node.agent.version}"

    def _spool(self, node: Node) -> str:
        found = Prepare(node.site.spool).call(node.agent, Cancel())
        room = found.spool_free + found.spool_used
        if (node.site.spool_size or 0) > room:
            raise ShotrelayError(
                f"{node.site.spool} has room for {text.size(room)}: "
                f"lower sites.{node.name}.spool_size, or free space"
            )
        return f"{node.site.spool}, {text.size(found.spool_free)} free"

    def _sharing(self, nodes: list[Node]) -> str:
        first, *others = nodes
        sources = self.config.directories_at(first.name)
        seen = {node: check_mounts.filled(node, sources, Cancel()) for node in nodes}
        for fault in (
            dict(check_mounts.unmounted(seen)) | check_mounts.apart(first, others, Cancel())
        ).values():
            raise fault
        store = first.site.store and not first.site.store_in_s3
        shared = [*sources, *[f"{first.site.store} and its locks"] * bool(store)]
        return f"{len(nodes)} share {', '.join(shared) or 'no directory'}"

    def _store(self, node: Node) -> str:
        name, site, path = node.name, node.site, node.site.store
        store = stores.describe(node, self.store_ids.get(name), NoConnections())
        if not site.store_in_s3:
            place = Inspect([store.path]).call(node.agent, Cancel()).paths[0]
            if not place.writable or (place.exists and not place.is_dir):
                raise ShotrelayError(
                    f"{path} is not a directory that this account can write to: "
                    f"mount or create it, or change sites.{name}.store"
                )
        found = Prepare(site.spool, store, True, list(self.config.sources)).call(
            node.agent, Cancel()
        )
        for source in found.store_apart:
            raise check_site.apart(name, path, source)
        room = (
            "can be written" if found.store_free is None else f"{text.size(found.store_free)} free"
        )
        new = "" if found.store_id else ", created on first use"
        return f"{path}, {site.store_format}, {room}{new}"

    def _source(self, name: str) -> str:
        source = self.config.sources[name]
        self.files[name] = samples.take(self.sources.open(name), source, Cancel())
        return samples.describe(source, self.files[name])

    def _s5cmd(self, node: Node) -> str:
        argv = [node.s5cmd(), "version"]
        result = Run(node.site.spool, argv).call(node.agent, Cancel())
        if result.status:
            raise ShotrelayError(f"{argv[0]} doesn't run: check sites.{node.name}.s5cmd_path")
        return result.output.strip()

    def _link(self, link: Link, sender: Node, receiver: Node) -> str:
        pair = (sender.site.node_name, receiver.site.node_name)
        measured = try_link(self.config, self.sites, link, pair, Cancel())
        rtt = "" if measured.rtt_ms is None else f", round trip {measured.rtt_ms:.1f} ms"
        return f"{link.engine} carried a test volume{rtt}"


def ports(config: Config) -> list[Port]:
    """The ports that the firewalls must open."""
    found = []
    for name, site in config.sites.items():
        if not site.is_local:
            found += _ssh_ports(name, site, "shotrelay's workers", "SSH, for commands")
    for link in config.links:
        dialler, listener = link.sender, link.receiver
        if config.receiver_dials(link):
            dialler, listener = listener, dialler
        if config.sites[dialler].is_local and config.sites[listener].is_local:
            continue
        if link.engine in ("rsync", "rclone", "gridftp"):
            use = f"SSH, for {link.engine} on {link.name}"
            found += _ssh_ports(listener, config.sites[listener], dialler, use)
        if link.engine == "gridftp":
            # GridFTP's data connections start at the sender, whichever end runs the client.
            dialler, listener = link.sender, link.receiver
        if link.engine not in ("rsync", "rclone"):
            for node in config.sites[listener].each_node:
                hint = "" if node.port else f"; set sites.{listener}.port to need only one"
                use = f"the data of {link.name}{hint}"
                found.append(Port(listener, node.port, dialler, use, node.node_name))
    return found


def _ssh_ports(name: str, site: Site, dialler: str, use: str) -> list[Port]:
    return [
        Port(name, _ssh_port(name, node), dialler, use, node.node_name) for node in site.each_node
    ]


def _ssh_port(name: str, site: Site) -> int:
    login = SshLogin.to(site.ssh or "localhost")
    with contextlib.suppress(ShotrelayError):
        return ssh_config.look_up(name, site, login).port
    return login.port or 22
