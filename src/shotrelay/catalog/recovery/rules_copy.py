"""The copy of the rules that each store keeps.

A new copy is merged with the old one. So a new, empty catalog can't erase the rules that a rebuild
needs.
"""

import hashlib
import json
from collections.abc import Collection, Iterable
from datetime import UTC, datetime, timedelta
from typing import Any, Literal, Self

import sqlalchemy as sa
from pydantic import AwareDatetime, BaseModel
from sqlalchemy.dialects.postgresql import insert

from shotrelay.catalog import models
from shotrelay.catalog.database import lock
from shotrelay.catalog.models import Exception_, Replica, Site, Volume
from shotrelay.catalog.models.audit import Finding
from shotrelay.catalog.models.rules_copy import DroppedRule, RulesCopy
from shotrelay.catalog.plan import backfills, plans, rules
from shotrelay.catalog.plan.rules import Rule
from shotrelay.catalog.totals import coverage
from shotrelay.domain.selection import Selection
from shotrelay.errors import ShotrelayError

FORMAT = 2
"""A copy has the format 1 unless one of its rules has `details`."""
_RETRY_AFTER = timedelta(minutes=10)
_RENEW_AFTER = timedelta(days=7)
_STATES = ("waiting", "filling", "filled", "dropped", "configured")
RuleIdentity = tuple[str, tuple[str, ...], Selection]


class Entry(BaseModel):
    source: str
    sites: tuple[str, ...]
    campaigns: tuple[str, ...] | None
    shots: tuple[int, int] | None
    diagnostics: tuple[str, ...] | None
    details: str | None = None
    priority: int
    state: Literal["waiting", "filling", "filled", "dropped", "configured"]
    changed_at: AwareDatetime
    """When it was last asked for, or dropped."""

    @property
    def identity(self) -> RuleIdentity:
        selection = Selection.stored(self.campaigns, self.shots, self.diagnostics, self.details)
        return self.source, self.sites, selection

    @property
    def rank(self) -> tuple[datetime, int]:
        """Of two entries for the same rule, the one with the higher rank wins."""
        return self.changed_at, _STATES.index(self.state)


class Copy(BaseModel):
    backfills: list[Entry] = []
    configured: list[Entry] = []
    """Each source's last configured rule. A rebuild uses the configuration instead."""
    stores: dict[str, str] = {}
    """Each site's store id, so that a rebuild can tell a store that is unmounted from a new one."""
    suspects: list[str] = []
    """The volumes in which this store has had damage."""

    def over(self, older: "Copy") -> "Copy":
        ours = {entry.source for entry in self.configured}
        return Copy(
            backfills=_latest([*older.backfills, *self.backfills]),
            configured=[*(e for e in older.configured if e.source not in ours), *self.configured],
            stores=older.stores | self.stores,
            suspects=sorted({*older.suspects, *self.suspects}),
        )

    def digest(self) -> str:
        return _digest(self.model_dump(mode="json"))

    def text(self) -> str:
        number = FORMAT if any(entry.details for entry in self.backfills) else 1
        whole = {"format": number, "sha256": self.digest(), "content": self.model_dump(mode="json")}
        return json.dumps(whole, indent=1) + "\n"

    @classmethod
    def parse(cls, text: str, site: str) -> Self | None:
        """Parse a store's copy. Returns None if it is damaged."""
        try:
            whole = json.loads(text)
            if whole["format"] > FORMAT:
                raise ShotrelayError(
                    f"{site}: a newer shotrelay wrote the store's copy of the rules: "
                    f"install that version"
                )
            intact = _digest(whole["content"]) == whole["sha256"]
            return cls.model_validate(whole["content"]) if intact else None
        except (ValueError, KeyError, TypeError):
            return None


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _latest(entries: Iterable[Entry]) -> list[Entry]:
    return list({entry.identity: entry for entry in sorted(entries, key=lambda e: e.rank)}.values())


def _entry(row: Any, state: Any, changed_at: datetime) -> Entry:
    return Entry(
        source=row.source,
        sites=row.sites,
        campaigns=row.campaigns,
        shots=None if row.first_shot is None else (row.first_shot, row.last_shot),
        diagnostics=row.diagnostics,
        details=row.details,
        priority=row.priority,
        state=state,
        changed_at=changed_at.astimezone(UTC),
    )


def _shared(db: sa.Connection) -> Copy:
    standing, configured = [], []
    for row in db.execute(sa.select(models.Rule).order_by(models.Rule.id)):
        if row.configured:
            configured.append(_entry(row, "configured", row.created_at))
        else:
            state = "filled" if row.filled else "filling" if row.approved else "waiting"
            standing.append(_entry(row, state, row.created_at))
    dropped = db.execute(sa.select(DroppedRule).order_by(DroppedRule.id))
    stores = db.execute(sa.select(Site.name, Site.store_id))
    return Copy(
        backfills=_latest([*standing, *(_entry(r, "dropped", r.dropped_at) for r in dropped)]),
        configured=configured,
        stores={site: store for site, store in stores if store},
    )


def _suspects(db: sa.Connection) -> dict[str, list[str]]:
    damaged = sa.select(Exception_.replica_id).where(Exception_.damaged)
    query = (
        sa.select(Replica.site, sa.func.array_agg(Volume.name))
        .join_from(Replica, Volume)
        .where(Replica.id.in_(sa.union(damaged, sa.select(Finding.replica_id))))
        .group_by(Replica.site)
    )
    return {site: sorted(names) for site, names in db.execute(query)}


def due(db: sa.Connection, sites: Collection[str]) -> dict[str, Copy]:
    """The sites whose copies should be written now, each with the content to write."""
    age = sa.func.now() - RulesCopy.tried_at
    back = sa.func.coalesce(Site.ready_at > RulesCopy.tried_at, False)
    lapsed = sa.case((RulesCopy.written, age > _RENEW_AFTER), else_=(age > _RETRY_AFTER) | back)
    query = (
        sa.select(Site.name, RulesCopy.digest, lapsed)
        .outerjoin_from(Site, RulesCopy)
        .where(Site.name.in_(list(sites)), Site.store_id.is_not(None), ~Site.paused)
    )
    shared, suspects, found = _shared(db), _suspects(db), {}
    for site, digest, again in db.execute(query).all():
        copy = shared.model_copy(update={"suspects": suspects.get(site, [])})
        if again or digest != copy.digest():
            found[site] = copy
    return found


def lock_copy(db: sa.Connection, site: str) -> Copy:
    """Become the only writer of the site's copy, and return the content to write."""
    lock(db, f"rules copy {site}")
    return _shared(db).model_copy(update={"suspects": _suspects(db).get(site, [])})


def lock_if_due(db: sa.Connection, site: str) -> Copy | None:
    """Become the only writer of the site's copy. None if that is no longer due."""
    lock(db, f"rules copy {site}")
    return due(db, [site]).get(site)


def record_try(db: sa.Connection, site: str, copy: Copy, *, written: bool) -> None:
    values = {"digest": copy.digest(), "written": written, "tried_at": sa.func.clock_timestamp()}
    new = insert(RulesCopy).values(site=site, **values)
    db.execute(new.on_conflict_do_update("rules_copy_pk", set_=values))


def agreed(copies: Iterable[Copy | None]) -> set[RuleIdentity]:
    """The backfills that every one of these stores has as approved."""
    approved = [
        {e.identity for e in (copy.backfills if copy else ()) if e.state in ("filling", "filled")}
        for copy in copies
    ]
    return set.intersection(*approved) if approved else set()


def take_in(
    db: sa.Connection, copy: Copy, sources: Collection[str], trusted: Collection[RuleIdentity]
) -> list[Entry]:
    """Apply and return these sources' entries that are newer than the catalog's.

    One site must not be able to order data for itself, so a rule that isn't `trusted` waits for
    approval.
    """
    plans.lock_planning(db, *sources)
    lock(db, "register")
    known = {entry.identity: entry for entry in _shared(db).backfills}
    news = [
        entry
        for entry in copy.backfills
        if entry.source in sources
        and (entry.identity not in known or entry.rank > known[entry.identity].rank)
    ]
    return [_apply(db, entry, entry.identity in trusted) for entry in news]


def _apply(db: sa.Connection, entry: Entry, trusted: bool) -> Entry:
    requested = Rule(*entry.identity, entry.priority)
    if entry.state == "dropped":
        if rule := backfills.find(db, requested):
            backfills.drop(db, rule)
        else:
            rules.record_dropped(db, requested, entry.changed_at)
        return entry
    rule = backfills.add(db, requested)
    approved = trusted or rule.approved
    state = {"approved": approved, "proposed": not approved}
    state["filled"] = approved and entry.state == "filled"
    rules.update(db, rule.id, **state, created_at=entry.changed_at)
    coverage.outdate(db, rule.source, rule.selection)
    return entry if approved else entry.model_copy(update={"state": "waiting"})
