"""The configuration's tables and keys. docs/reference/configuration.md describes each."""

import re
from collections.abc import Callable, Iterable
from datetime import datetime, time, timedelta
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal, Self
from zoneinfo import ZoneInfo

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ModelWrapValidatorHandler,
    PrivateAttr,
    SecretStr,
    model_validator,
)

from shotrelay.config import nodes
from shotrelay.config.audit import Audit
from shotrelay.config.backup import Backup
from shotrelay.config.embargo import Embargo
from shotrelay.config.fields import (
    Argv,
    Duration,
    Endpoint,
    Group,
    Host,
    Login,
    Name,
    Names,
    Rate,
    Schedule,
    Size,
    Table,
    Text,
    Variables,
    Zone,
)
from shotrelay.config.notify import Notify
from shotrelay.config.timetable import EVERY_DAY, parse_days, parse_time
from shotrelay.config.units import (
    Price,
    parse_campaigns,
    parse_mode,
    parse_price,
)
from shotrelay.domain import embargo, exclude, routes
from shotrelay.domain.layouts import LAYOUTS, Layout, Pattern
from shotrelay.errors import UsageError
from shotrelay.text import suggestion

S3_SCHEME = "s3://"
LIVE_POOL = "shotrelay_live"
"""The Airflow pool of live work."""
USUAL_SETTLE = timedelta(seconds=60)
_BEING_RESTORED = b".shotrelay-restoring/"
_LIVE_SHARE = 0.25
_MOST_LIVE_SHARE = 0.9


def _layout(name: str) -> str:
    if name.lower() not in (*LAYOUTS, "pattern"):
        raise ValueError(f"{name!r} is not a layout: choose one of {', '.join(LAYOUTS)}, pattern")
    return name.lower()


def _pattern(regex: str) -> str:
    Pattern(regex)
    return regex


def _marker(name: str) -> str:
    if {"", ".", ".."} & set(name.split("/")) or re.search(r"[*?\0]", name):
        raise ValueError(
            'write the name of a file in the shot\'s folder, like "DONE", with no glob'
        )
    return name


def _not_empty(value: object) -> object:
    """An empty state_dir or catalog would silently start a new, empty catalog."""
    if isinstance(value, str) and not value.strip():
        raise ValueError("it is empty; fill it in, or remove the key")
    return value


def _listed(value: object) -> object:
    if isinstance(value, str) and re.search(r"[,;]\s*[*/]|[,;]\s", value):
        raise ValueError('write several globs as a list, like ["*.tmp", "*.bak"]')
    return [value] if isinstance(value, str) else value


class Source(Table):
    url: Text
    origin: Name
    layout: Annotated[str, AfterValidator(_layout)] = "plain"
    pattern: Annotated[Text, AfterValidator(_pattern)] | None = None
    exclude: Annotated[list[Text], BeforeValidator(_listed)] = []
    symlinks: Literal["keep", "follow"] | None = None
    live: bool = False
    settle: Duration | None = None
    marker: Annotated[Text, AfterValidator(_marker)] | None = None
    deadline: Duration | None = None
    replicate_to: Names = []
    campaigns: Annotated[frozenset[str], BeforeValidator(parse_campaigns)] | None = None
    schedule: Schedule = "0 2 * * *"
    timezone: Zone = "UTC"
    volume_size: Size = 64 * 2**30
    confirm_above: Size | None = None
    read_rate: Rate | None = None
    egress_price: Annotated[Price, BeforeValidator(parse_price)] | None = None
    egress_budget: Size | None = None
    region: Text | None = None
    endpoint_url: Endpoint | None = None
    anonymous: bool = False
    aws_conn_id: Text | None = None
    aws_profile: Text | None = None
    check_etag: bool = True
    store_group: Group | None = None
    store_mode: Annotated[int, BeforeValidator(parse_mode)] | None = None

    @model_validator(mode="after")
    def _fill_in(self) -> Self:
        if self.pattern and "layout" not in self.model_fields_set:
            self.layout = "pattern"
        # The layout "pattern" without a pattern is refused later.
        whole_shots = (self.pattern or self.layout in LAYOUTS) and self.keys.has_whole_shots
        if (self.live or whole_shots) and self.settle is None and not self.marker:
            self.settle = USUAL_SETTLE
        return self

    @property
    def in_s3(self) -> bool:
        return self.url.startswith(S3_SCHEME)

    @property
    def follows(self) -> bool:
        return self.symlinks == "follow"

    @cached_property
    def keys(self) -> Layout:
        return Pattern(self.pattern) if self.pattern else LAYOUTS[self.layout]

    @property
    def layout_id(self) -> str:
        return f"pattern {self.pattern}" if self.pattern else self.layout

    @property
    def tracks_shots(self) -> bool:
        return self.keys.has_folders or self.settle is not None

    @property
    def sends_ahead(self) -> bool:
        """Objects that go ahead are downloaded twice, so none do if that costs anything."""
        return self.live and not (self.egress_price or self.egress_budget)

    def shot_name(self, key: bytes, number: int | None) -> bytes | None:
        """Its shot's folder or, where the layout has none, its number."""
        if self.keys.has_folders:
            return self.keys.folder(key) or self.keys.owner(key)
        return None if number is None else b"%d" % number

    @cached_property
    def _excluded(self) -> Callable[[bytes], bool]:
        return exclude.matcher(self.exclude)

    def excludes(self, key: bytes) -> bool:
        """A marker is never excluded, because no shot would be complete without it."""
        is_marker = self.marker and key.endswith(f"/{self.marker}".encode())
        return (self._excluded(key) and not is_marker) or _BEING_RESTORED in key

    def md5_in(self, etag: str) -> str | None:
        """The MD5 that an ETag may be. The ETag of an upload in parts is not an MD5."""
        return etag.lower() if self.check_etag and re.fullmatch("[0-9a-fA-F]{32}", etag) else None


class Site(Table):
    """With several nodes, each has a Site of its own in `nodes`, and this one is the first's."""

    spool: Text
    spool_size: Size | None = None
    live_spool: Size | None = None
    direct: bool = True
    store: Text | None = None
    store_format: Literal["files", "volumes"] = "files"
    store_group: Group | None = None
    store_mode: Annotated[int, BeforeValidator(parse_mode)] | None = None
    store_endpoint_url: Endpoint | None = None
    store_region: Text | None = None
    store_conn_id: Text | None = None
    store_profile: Text | None = None
    ssh: Login | None = None
    ssh_conn_id: Text | None = None
    ssh_command: Argv | None = None
    ssh_config: Text | None = None
    identity_file: Text | None = None
    known_hosts: Text | None = None
    address: Host | None = None
    bind: Host | None = None
    port: Annotated[int, Field(ge=1, le=65535)] | None = None
    tools_dir: Text | None = None
    agent_path: Text | None = None
    s5cmd_path: Text | None = None
    environment: Variables = Field(default={}, repr=False)
    _all: list["Site"] = PrivateAttr(default_factory=list)
    _name: str = PrivateAttr(default="")

    @model_validator(mode="wrap")
    @classmethod
    def _split(cls, table: object, validate: ModelWrapValidatorHandler["Site"]) -> "Site":
        first, *others = nodes.split(table, validate)
        if not others:
            return first
        whole = first.model_copy()
        whole._all = [first, *others]
        for node in whole._all:
            node._name = node.ssh or node.ssh_conn_id or ""
        return whole

    @property
    def each_node(self) -> list["Site"]:
        return self._all or [self]

    @property
    def nodes(self) -> dict[str, "Site"]:
        """By name."""
        return {node.node_name: node for node in self.each_node}

    @property
    def node_name(self) -> str:
        """Its `ssh` or `ssh_conn_id` for one of several nodes, and otherwise empty."""
        return self._name

    @property
    def has_several(self) -> bool:
        return bool(self._all)

    def title(self, site: str) -> str:
        """How messages name this node of the site."""
        return f"{site} ({self._name})" if self._name else site

    @property
    def tools_dirs(self) -> list[str]:
        """Where programs may be uploaded. A home can be read-only, full or mounted noexec."""
        usual = ["~/.cache/shotrelay", f"{self.spool}/.tools"]
        return [self.tools_dir] if self.tools_dir else usual

    @property
    def is_local(self) -> bool:
        return self.ssh is None and self.ssh_conn_id is None

    @property
    def store_in_s3(self) -> bool:
        return self.store is not None and self.store.startswith(S3_SCHEME)

    @property
    def lands_in_store(self) -> bool:
        """Whether data can be written straight into its store, without the spool."""
        return self.direct and self.store is not None and not self.store_in_s3


class LinkPath(Table):
    sender: Host = Field(alias="from")
    receiver: Host = Field(alias="to")
    rate: Rate


class Period(Table):
    """A period that runs past midnight belongs to the day on which it starts."""

    days: Annotated[frozenset[int], BeforeValidator(parse_days)] = EVERY_DAY
    start: Annotated[time, BeforeValidator(parse_time)] = Field(default=time(), alias="from")
    end: Annotated[time, BeforeValidator(parse_time)] = Field(default=time(), alias="to")
    rate: Rate

    def covers(self, local: datetime) -> bool:
        today, now = local.weekday(), local.time()
        if self.start < self.end:
            return today in self.days and self.start <= now < self.end
        if now >= self.start:
            return today in self.days
        return now < self.end and (today - 1) % 7 in self.days


class Link(Table):
    sender: Name = Field(alias="from")
    receiver: Name = Field(alias="to")
    rate: Rate = 0
    engine: Literal["native", "command", "rsync", "rclone", "gridftp"] = "native"
    encrypt: bool = True
    listen: Literal["from", "to"] | None = None
    paths: list[LinkPath] = []
    command: list[str] = []
    run_at: Literal["from", "to"] | None = None
    identity_file: Text | None = None
    timetable: list[Period] = []
    timezone: Zone | None = None

    @property
    def name(self) -> str:
        return f"{self.sender}>{self.receiver}"

    @property
    def rates(self) -> set[int]:
        return {self.rate, *(period.rate for period in self.timetable)}

    def backwards(self, receiver_dials: bool) -> "Link":
        """The reverse link, for a repair. The same site connects, so no firewall has to change."""
        turned: dict[str, object] = {"sender": self.receiver, "receiver": self.sender}
        turned["paths"] = [
            path.model_copy(update={"sender": path.receiver, "receiver": path.sender})
            for path in self.paths
        ]
        if self.engine == "native":
            turned["listen"] = "to" if receiver_dials else "from"
        elif self.engine != "command":
            turned["run_at"] = "from" if receiver_dials else "to"
        return self.model_copy(update=turned)

    def rate_at(self, moment: datetime) -> int:
        local = moment.astimezone(ZoneInfo(self.timezone or "UTC"))
        return next((period.rate for period in self.timetable if period.covers(local)), self.rate)

    def seconds_for(self, bits: float, start: datetime, achieved: Callable[[int], float]) -> float:
        """By the timetable, where `achieved` gives what a set rate really carries."""
        minutes = range(7 * 24 * 60 if self.timetable else 1)
        week = [60 * achieved(self.rate_at(start + timedelta(minutes=m))) for m in minutes]
        weeks, bits = divmod(bits, sum(week))
        elapsed = weeks * len(week)
        for carried in week:
            elapsed += min(1, bits / carried)
            bits = max(0, bits - carried)
        return 60 * elapsed


class Config(Table):
    state_dir: Annotated[Path, BeforeValidator(_not_empty)] = Path("state")
    catalog: Annotated[SecretStr, BeforeValidator(_not_empty)] | None = None
    keep_runs: Duration = timedelta(days=90)
    sources: dict[Name, Source] = {}
    sites: dict[Name, Site] = {}
    links: list[Link] = []
    embargoes: list[Embargo] = []
    audit: Audit = Audit()
    backup: Backup = Backup()
    notify: Notify = Notify()

    def source(self, name: str) -> Source:
        if name not in self.sources:
            raise UsageError(f"there is no source {name}; {suggestion(name, self.sources)}")
        return self.sources[name]

    def chosen_sources(self, name: str | None) -> list[str]:
        """The named source, or all sources if none is named."""
        if name is None:
            return list(self.sources)
        self.source(name)
        return [name]

    def embargoes_at(self, source: str, moment: datetime) -> list[embargo.Embargo]:
        zone = self.source(source).timezone
        its = (one.in_zone(zone) for one in self.embargoes if one.source == source)
        return [one for one in its if not one.until or one.until > moment]

    def site(self, name: str) -> Site:
        if name not in self.sites:
            raise UsageError(f"there is no site {name}; {suggestion(name, self.sites)}")
        return self.sites[name]

    def site_with_store(self, name: str) -> Site:
        if not (site := self.site(name)).store:
            raise UsageError(f"{name} has no store: name a site that has one")
        return site

    def link(self, sender: str, receiver: str) -> Link | None:
        pair = (sender, receiver)
        return next((link for link in self.links if (link.sender, link.receiver) == pair), None)

    def link_either_way(self, sender: str, receiver: str) -> Link | None:
        if (link := self.link(sender, receiver)) or not (other := self.link(receiver, sender)):
            return link
        return other.backwards(self.receiver_dials(other))

    def are_native(self, hops: Iterable[tuple[str, str]]) -> bool:
        """Whether all these links have the native engine. Any other needs a finished image."""
        links = (self.link_either_way(*hop) for hop in hops)
        return all(link is None or link.engine == "native" for link in links)

    def kept_for_live(self, site: str, spool_bytes: int) -> int:
        """The part of the site's spool that other work must leave free."""
        live = (name for name, source in self.sources.items() if source.live)
        if not any(site in self.route(name, self.sources[name].replicate_to) for name in live):
            return 0
        asked = self.sites[site].live_spool or int(_LIVE_SHARE * spool_bytes)
        return min(asked, int(_MOST_LIVE_SHARE * spool_bytes))

    def reachable(self, start: str) -> routes.Route:
        return routes.reachable(((link.sender, link.receiver) for link in self.links), start)

    def route(self, source: str, destinations: Iterable[str]) -> routes.Route:
        """The usual way from the source's origin, with every site up."""
        return routes.leading_to(self.reachable(self.source(source).origin), destinations)

    def has_several_pairs(self, link: Link) -> bool:
        return self.sites[link.sender].has_several or self.sites[link.receiver].has_several

    def directories_at(self, site: str) -> list[str]:
        """The sources that the site's nodes read from a file system."""
        return [s.url for s in self.sources.values() if s.origin == site and not s.in_s3]

    @property
    def stores(self) -> list[str]:
        """The sites that have a store."""
        return [name for name, site in self.sites.items() if site.store]

    @property
    def has_detours(self) -> bool:
        return len({link.receiver for link in self.links}) < len(self.links)

    def receiver_dials(self, link: Link) -> bool:
        """Whether the receiver opens the connections (and runs the command, if there is one)."""
        if link.engine == "native" and link.listen:
            return link.listen == "from"
        if link.run_at:
            return link.run_at == "to"
        # A distant sender knows no way to this machine unless it has been given an address.
        sender, receiver = self.sites[link.sender], self.sites[link.receiver]
        unreachable = link.engine != "native" or not (receiver.address or link.paths)
        return receiver.is_local and not sender.is_local and unreachable
