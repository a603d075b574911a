"""Checks for keys that are each valid, but don't work together."""

import os
import re
from collections.abc import Iterable, Iterator
from datetime import timedelta
from itertools import combinations
from pathlib import PurePosixPath

from shotrelay.config.model import S3_SCHEME, Config, Link, Site, Source
from shotrelay.domain.selection import Selection
from shotrelay.text import suggestion

PLACEHOLDER = re.compile(r"\{([a-z_]+)\}")
PLACEHOLDERS = (
    *("source", "target", "size", "from_host", "to_host", "port"),
    *("rate_bps", "rate_mbps", "rate_kib"),
)
_SMALLEST_SPOOL = 2**20
_FEWEST_RUNS = timedelta(days=2)
_FOLDERS = "a layout with a folder for each shot: imas, zarr, or a pattern that ends in /"


class InvalidKey(Exception):
    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"{key}: {problem}")


def references(config: Config) -> None:
    named = [(f"sources.{name}.origin", source.origin) for name, source in config.sources.items()]
    for name, source in config.sources.items():
        named += [(f"sources.{name}.replicate_to", site) for site in source.replicate_to]
    for index, link in enumerate(config.links):
        named += [(f"links[{index}].from", link.sender), (f"links[{index}].to", link.receiver)]
    for index, embargo in enumerate(config.embargoes):
        named += [(f"embargoes[{index}].sites", site) for site in embargo.sites]
        if (name := embargo.source) not in config.sources:
            hint = suggestion(name, config.sources)
            raise InvalidKey(f"embargoes[{index}].source", f"there is no source {name}; {hint}")
    for key, site in named:
        if site not in config.sites:
            raise InvalidKey(key, f"there is no site {site}; {suggestion(site, config.sites)}")


def workable(config: Config) -> None:
    if config.catalog and not re.match(
        r"postgres(ql)?(\+\w+)?://", config.catalog.get_secret_value()
    ):
        raise InvalidKey(
            "catalog", 'write a PostgreSQL URL, like "postgresql://user@host/database"'
        )
    if config.keep_runs < _FEWEST_RUNS:
        raise InvalidKey("keep_runs", 'it must be "2 days" or more')
    for name, site in config.sites.items():
        for node in site.each_node:
            _site(f"sites.{name}", node)
        _nodes(f"sites.{name}", site)
    for index, link in enumerate(config.links):
        _link(f"links[{index}]", link, config)
    for name, source in config.sources.items():
        _source(f"sources.{name}", source, config)
    _embargoes(config)
    _apart(config)


def _embargoes(config: Config) -> None:
    for index, embargo in enumerate(config.embargoes):
        key = f"embargoes[{index}]"
        _campaigns(key, embargo.campaigns, config.sources[embargo.source])
        for other in config.embargoes[:index]:
            overlap = Selection(embargo.campaigns).meets(Selection(other.campaigns))
            groups = {embargo.group, other.group} - {None}
            if other.source == embargo.source and overlap and len(groups) > 1:
                raise InvalidKey(
                    f"{key}.group",
                    f"another embargo gives these files the group {other.group}; keep one group",
                )


def _campaigns(key: str, campaigns: frozenset[str] | None, source: Source) -> None:
    if campaigns and not source.keys.has_campaigns:
        raise InvalidKey(
            f"{key}.campaigns", f"the layout {source.layout} has no campaigns; set layout"
        )
    if source.layout == "lhd" and not all(map(str.isdigit, campaigns or ())):
        raise InvalidKey(f"{key}.campaigns", 'LHD\'s campaigns are cycle numbers, like "7, 19-21"')


def _site(key: str, site: Site) -> None:
    if site.ssh and site.ssh_conn_id:
        raise InvalidKey(f"{key}.ssh_conn_id", "ssh is set too; keep one of them")
    if site.is_local:
        _absent(key, site, ("identity_file", "known_hosts", "ssh_config"), "it needs the key ssh")
    if not site.ssh:
        _absent(key, site, ("ssh_command",), "it needs the key ssh")
    if site.store_conn_id and site.store_profile:
        raise InvalidKey(f"{key}.store_profile", "store_conn_id is set too; keep one of them")
    if site.spool_size and site.spool_size < _SMALLEST_SPOOL:
        raise InvalidKey(
            f"{key}.spool_size", "it is too small for any volume: make it 1MiB or more"
        )
    if site.spool_size and site.spool_size - (site.live_spool or 0) < _SMALLEST_SPOOL:
        raise InvalidKey(f"{key}.live_spool", "it leaves no room for other work: make it smaller")
    _store(key, site)


def _nodes(key: str, site: Site) -> None:
    for one, other in combinations(site.each_node, 2):
        if one.node_name == other.node_name:
            login = "ssh" if site.ssh else "ssh_conn_id"
            raise InvalidKey(f"{key}.{login}", f"{one.node_name} is listed twice; remove one")
        if one.address and one.address == other.address and one.port == other.port:
            raise InvalidKey(
                f"{key}.address",
                f"two nodes can't share the address {one.address}: list an address for each "
                "node or, behind NAT, a port for each",
            )
        if one.bind and one.bind == other.bind and not _is_wildcard(one.bind):
            raise InvalidKey(f"{key}.bind", 'list an address for each node, or write "0.0.0.0"')


def _is_wildcard(host: str) -> bool:
    return not host.strip("0.:")


def _store(key: str, site: Site) -> None:
    access = ("store_group", "store_mode")
    if site.store is None:
        _absent(key, site, access, "it needs the key store")
    if site.store is None or not site.store_in_s3:
        s3_keys = ("store_endpoint_url", "store_region", "store_conn_id", "store_profile")
        _absent(key, site, s3_keys, "it needs an s3:// store")
        return
    _absent(key, site, access, "in S3 the bucket's policy says who may read")
    _bucket(f"{key}.store", site.store)
    _, *prefix = site.store.removeprefix(S3_SCHEME).split("/")
    if any(part in ("", ".", "..") or re.search(r"[*?\x00-\x1f]", part) for part in prefix):
        raise InvalidKey(
            f"{key}.store", "s5cmd can't use this prefix: leave out //, ./, ../, * and ?"
        )


def _bucket(key: str, url: str) -> None:
    if not re.match(r"[\w.-]+(/|$)", url.removeprefix(S3_SCHEME)):
        raise InvalidKey(key, 'it names no bucket: write it like "s3://bucket/prefix"')


def _link(key: str, link: Link, config: Config) -> None:
    if link.sender == link.receiver:
        raise InvalidKey(f"{key}.to", "a site needs no link to itself; remove this link")
    if config.link(link.sender, link.receiver) is not link:
        raise InvalidKey(
            key, f"{link.name} is listed twice; for several routes, give one link paths"
        )
    if not link.rate:
        raise InvalidKey(f"{key}.rate", 'this key is required; add it, like rate = "8Gbps"')
    if link.timetable and not link.timezone:
        raise InvalidKey(f"{key}.timezone", 'a timetable needs this key: add it, like "Asia/Tokyo"')
    if config.has_several_pairs(link):
        why = "they name the addresses of one node at each end, and a site here has several"
        _absent(key, link, ("paths",), why)
    if link.engine == "native":
        _absent(
            key, link, ("command", "run_at", "identity_file"), "the native engine doesn't use it"
        )
        return
    _absent(key, link, ("encrypt", "listen", "paths"), "only the native engine has it")
    if link.engine != "command":
        _absent(key, link, ("command",), 'it needs engine = "command"')
        return
    used = {name for word in link.command for name in PLACEHOLDER.findall(word)}
    for name in sorted(used - set(PLACEHOLDERS)):
        raise InvalidKey(
            f"{key}.command", f"{{{name}}} is unknown; {suggestion(name, PLACEHOLDERS)}"
        )
    if not {"source", "target"} <= used:
        raise InvalidKey(f"{key}.command", 'write an argv list like ["cp", "{source}", "{target}"]')


def _source(key: str, source: Source, config: Config) -> None:
    if not source.in_s3:
        s3_keys = (
            "region",
            "endpoint_url",
            "anonymous",
            "aws_conn_id",
            "aws_profile",
            "check_etag",
            "egress_price",
            "egress_budget",
        )
        _absent(key, source, s3_keys, "it needs an s3:// url")
    else:
        _bucket(f"{key}.url", source.url)
        _absent(key, source, ("symlinks",), "S3 has no symlinks")
    logins = [name for name in ("anonymous", "aws_conn_id", "aws_profile") if getattr(source, name)]
    if len(logins) > 1:
        raise InvalidKey(f"{key}.{logins[1]}", f"{logins[0]} is set too; keep one of them")
    _layout(key, source)
    _live(key, source, config)
    _campaigns(key, source.campaigns, source)
    reachable = config.reachable(source.origin)
    for site in source.replicate_to:
        if not config.sites[site].store:
            raise InvalidKey(f"{key}.replicate_to", f"{site} has no store; set sites.{site}.store")
        if site not in reachable:
            raise InvalidKey(
                f"{key}.replicate_to",
                f"no route leads to {site}; add [[links]] from {source.origin} to {site}",
            )


def _layout(key: str, source: Source) -> None:
    if source.layout != "pattern":
        _absent(key, source, ("pattern",), 'it needs layout = "pattern"')
    elif not source.pattern:
        example = r"'(?P<campaign>[^/]+)/E(?P<shot>\d+)/'"
        raise InvalidKey(
            f"{key}.pattern", f"this layout needs it; add it, like pattern = {example}"
        )
    if source.marker and not source.keys.has_folders:
        raise InvalidKey(f"{key}.marker", f"it needs {_FOLDERS}; or use settle")


def _live(key: str, source: Source, config: Config) -> None:
    if not source.live:
        if not source.tracks_shots:
            _absent(key, source, ("deadline",), f"it needs live, settle or {_FOLDERS}")
        return
    if not source.keys.can_be_watched:
        raise InvalidKey(f"{key}.live", f"it needs the layout lhd or mdsplus, or {_FOLDERS}")
    if not source.replicate_to:
        raise InvalidKey(
            f"{key}.replicate_to", "a live source needs this key: list the sites to copy to"
        )
    if (twin := f"{key.removeprefix('sources.')}_live") in config.sources:
        raise InvalidKey(f"sources.{twin}", f"its DAGs would clash with those of {key}; rename it")


def _absent(key: str, table: Site | Link | Source, names: Iterable[str], why: str) -> None:
    for name in names:
        if name in table.model_fields_set and getattr(table, name) is not None:
            raise InvalidKey(f"{key}.{name}", f"{why}; remove it")


def _apart(config: Config) -> None:
    """What shotrelay writes must not land in a source, or in another site's directories."""
    for (machine, key, path), (other_machine, other_key, other) in combinations(_places(config), 2):
        if machine != other_machine:
            continue
        if key.endswith(".url") and other_key.endswith(".url"):
            continue
        for inner_key, inner, outer_key, outer in (
            (other_key, other, key, path),
            (key, path, other_key, other),
        ):
            harmless = inner != outer and (
                outer_key == "state_dir"
                # A spool may share its store's disk, and a store may be the next source.
                or (outer_key.endswith(".store") and not inner_key.endswith(".store"))
            )
            if inner.is_relative_to(outer) and not harmless:
                raise InvalidKey(inner_key, f"{inner} is inside {outer_key}; move it elsewhere")


def _places(config: Config) -> Iterator[tuple[str | None, str, PurePosixPath]]:
    def place(site: Site, key: str, path: str) -> tuple[str | None, str, PurePosixPath]:
        real = os.path.realpath(path) if site.is_local else path
        return site.ssh or site.ssh_conn_id, key, PurePosixPath(real)

    def in_s3(endpoint: str | None, key: str, url: str) -> tuple[str, str, PurePosixPath]:
        return f"{S3_SCHEME}{endpoint}", key, PurePosixPath(url.removeprefix(S3_SCHEME))

    for name, source in config.sources.items():
        if source.in_s3:
            server = source.endpoint_url or source.aws_conn_id
            yield in_s3(server, f"sources.{name}.url", source.url)
        else:
            for node in config.sites[source.origin].each_node:
                yield place(node, f"sources.{name}.url", source.url)
    for name, site in config.sites.items():
        yield from (place(node, f"sites.{name}.spool", node.spool) for node in site.each_node)
        if site.store and site.store_in_s3:
            server = site.store_endpoint_url or site.store_conn_id
            yield in_s3(server, f"sites.{name}.store", site.store)
        elif site.store:
            yield from (place(node, f"sites.{name}.store", site.store) for node in site.each_node)
    yield None, "state_dir", PurePosixPath(os.path.realpath(config.state_dir))
