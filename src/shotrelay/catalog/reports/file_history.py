"""All revisions of a file, and what each store has of them."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple

import sqlalchemy as sa

from shotrelay.catalog.database import any_key, any_of
from shotrelay.catalog.delivery import hashes, holdings
from shotrelay.catalog.models import Exception_, Member, Replica, Revision, State
from shotrelay.catalog.models.audit import Reading

_BEST_LAST = ("removed", "damaged", "hidden", "unproven", "superseded", "verified")


class CopyState(NamedTuple):
    state: str
    arrived_at: datetime
    read_at: datetime | None
    """When it was last read and found good."""


@dataclass
class Version:
    size: int
    modified_at: datetime
    found_at: datetime
    current: bool
    blake3: str | None
    copies: dict[str, CopyState] = field(default_factory=dict)


def of_keys(
    db: sa.Connection, source: str, keys: Collection[bytes], sites: Collection[str]
) -> dict[bytes, list[Version]]:
    """The oldest revision of each key comes first."""
    query = sa.select(Revision).where(Revision.source == source, Revision.key == any_key(keys))
    # Current and older revisions have separate indexes.
    both = sa.union_all(query.where(Revision.current), query.where(~Revision.current))
    rows = sorted(db.execute(both), key=lambda row: row.sequence)
    known, found = hashes.known(db, [row.id for row in rows]), defaultdict(list)
    versions: dict[int, Version] = {}
    for row in rows:
        times = (_time(row.mtime_ns / 1e9), _time(row.sequence / 1e6))
        digest = known[row.id].blake3.hex() if row.id in known else None
        found[row.key].append(
            versions.setdefault(row.id, Version(row.size, *times, row.current, digest))
        )
    for revision, site, state, arrived_at, read_at in db.execute(_copies(versions, sites)):
        if state:
            is_good = state in ("verified", "superseded")
            new = CopyState(state, arrived_at, (read_at or arrived_at) if is_good else None)
            copies = versions[revision].copies
            copies[site] = max(new, copies.get(site, new), key=lambda c: _BEST_LAST.index(c.state))
    for every in found.values():
        _mark_replaced(every)
    return found


def at_moment(versions: list[Version], moment: datetime, *, by_mtime: bool) -> Version | None:
    """The revision that the source had then, by the rule of the agent's `read/as_of.rs`."""
    chosen, seen_at = None, datetime.min.replace(tzinfo=UTC)
    for one in versions:
        if one.found_at <= moment or (by_mtime and seen_at < one.modified_at <= moment):
            chosen = one
        seen_at = one.found_at
    return chosen


def _time(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def _copies(revisions: Collection[int], sites: Collection[str]) -> sa.Executable:
    state = sa.case(
        ((Replica.state == State.EVICTED) | Exception_.evicted, "removed"),
        (Exception_.damaged, "damaged"),
        (Exception_.hidden, "hidden"),
        (Exception_.kept, "superseded"),
        (holdings.GOOD, sa.case((holdings.PROVEN, "verified"), else_="unproven")),
    )
    return (
        sa.select(Member.revision_id, Replica.site, state, Replica.finished_at, Reading.read_at)
        .join_from(Member, Replica, Replica.volume_id == Member.volume_id)
        .outerjoin(Exception_, holdings.EXCEPTION)
        .outerjoin(Reading, Reading.replica_id == Replica.id)
        .where(Member.revision_id == any_of(revisions), Replica.site.in_(list(sites)))
        .where(Replica.state.in_([State.VERIFIED, State.EVICTED]))
        .order_by(Replica.id)
    )


def _mark_replaced(versions: list[Version]) -> None:
    has_newer = set[str]()
    for version in reversed(versions):
        for site, copy in version.copies.items():
            if copy.state == "verified" and site in has_newer:
                version.copies[site] = copy._replace(state="superseded")
            if copy.state in ("verified", "unproven", "damaged"):
                has_newer.add(site)
