"""Where a file is, and why it isn't elsewhere."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from itertools import compress
from typing import Any

import sqlalchemy as sa

from shotrelay.catalog import models
from shotrelay.catalog.database import any_key, any_of
from shotrelay.catalog.delivery import hashes, holdings
from shotrelay.catalog.models import (
    EscapedPath,
    Evidence,
    Exception_,
    Kind,
    Member,
    Replica,
    Revision,
    State,
    Volume,
)
from shotrelay.catalog.plan import rules
from shotrelay.catalog.problems import problems, unproven
from shotrelay.catalog.sites import ownership
from shotrelay.domain.selection import Selection


@dataclass(frozen=True)
class Copy:
    site: str
    path: bytes
    """The path below `<store>/<source>/`."""
    volume: str
    verified_at: datetime
    evidence: Evidence | None
    """How it was matched, if it was adopted."""
    proof: Evidence
    """What ties its hash to the source. BLAKE3 means that the origin hashed what it read."""
    image: tuple[str, str]
    """In a store of volumes, the campaign and the name of the volume that has its bytes."""

    @property
    def why_trusted(self) -> str:
        if self.proof == Evidence.BLAKE3:
            return "the same hash as when the source was read"
        name = "ETag" if self.proof == Evidence.ETAG else self.proof.upper()
        return f"it matches the source's own {name}"


@dataclass
class FileLocation:
    key: bytes
    size: int
    campaign: str
    shot: int | None
    gone: bool
    wanted_at: list[str]
    blake3: str | None = None
    copies: dict[str, Copy] = field(default_factory=dict)
    unproven: set[str] = field(default_factory=set)
    """The sites whose copy was adopted by its size alone."""
    kept: dict[str, Copy] = field(default_factory=dict)
    """The good copies that a store has set aside, as when a shot was rewritten without them."""
    absent: dict[str, str] = field(default_factory=dict)
    """For each other site, why it isn't verified there."""


def find(
    db: sa.Connection, source: str, sites: list[str], selection: Selection
) -> list[FileLocation]:
    """A directory is found only by its exact key."""
    named = Revision.key == any_key(selection.exact_keys)
    return among(
        db, source, sites, rules.matches(selection), (Revision.kind != Kind.DIRECTORY) | named
    )


def among(
    db: sa.Connection, source: str, sites: list[str], *which: sa.ColumnElement[bool]
) -> list[FileLocation]:
    chosen = (Revision.source == source, Revision.current, *which)
    standing = rules.in_force(db, source)
    rows = db.execute(
        sa.select(Revision.id, Revision.key, Revision.size, Revision.campaign, Revision.shot)
        .add_columns(Revision.gone_at.is_not(None), *(rules.wanted(standing, s) for s in sites))
        .where(*chosen)
        .order_by(Revision.key)
    )
    files = {}
    for revision, its_key, size, campaign, its_shot, gone, *wants in rows:
        wanted_at = list(compress(sites, wants))
        files[revision] = FileLocation(its_key, size, campaign, its_shot, gone, wanted_at)
    known = hashes.known(db, files)
    for revision, first in known.items():
        files[revision].blake3 = first.blake3.hex()
    keys = any_key(file.key for file in files.values())
    paths = db.execute(
        sa.select(EscapedPath).where(EscapedPath.source == source, EscapedPath.key == keys)
    )
    escaped = {(row.key, row.site): row.path for row in paths}
    theirs = _copies().where(Member.revision_id == any_of(files), Replica.site.in_(sites))
    copies = [*db.execute(theirs), *db.execute(_kept(files, sites))]
    lenders = _lenders(db, [row for row in copies if row.lies_in])
    for row in copies:
        file, hashed = files[row.revision_id], known.get(row.revision_id)
        proof = (hashed and hashed.proof) or Evidence.BLAKE3
        lent = (lenders.get((row.site, name, row.blake3)) for name in row.lies_in or ())
        image = max(filter(None, lent), default=(file.campaign, row.name))[-2:]
        _note(file, row, escaped.get((file.key, row.site), file.key), proof, image)
    excepted = sa.select(Exception_.revision_id, Replica.site, Exception_.reason).join(Replica)
    excepted = excepted.where(Exception_.revision_id == any_of(files))
    for revision, site, reason in db.execute(excepted.order_by(Replica.id.desc())):
        files[revision].absent.setdefault(site, reason)
    _explain(db, source, sites, keys, files.values())
    return list(files.values())


def _copies() -> sa.Select[*tuple[Any, ...]]:
    return (
        holdings.copies(
            *(Member.revision_id, Member.evidence, Member.lies_in, Member.blake3, Volume.name),
            *(Replica.site, Replica.state, Replica.reason, Replica.finished_at),
            sa.false().label("kept"),
            unproven_too=True,
        )
        .where(Replica.publishes, Replica.state != State.RESTORED)
        .order_by(Replica.id)
    )


def _kept(revisions: Iterable[int], sites: list[str]) -> sa.Select[*tuple[Any, ...]]:
    query = sa.select(*_copies().selected_columns[:-1], Exception_.kept).select_from(Member)
    query = query.join(Volume, Volume.id == Member.volume_id).join(Replica)
    query = query.join(Exception_, holdings.EXCEPTION).where(Exception_.kept, holdings.VERIFIED)
    return query.where(Member.revision_id == any_of(revisions), Replica.site.in_(sites))


def _lenders(
    db: sa.Connection, borrowed: list[sa.Row[*tuple[Any, ...]]]
) -> dict[tuple[str, str, bytes], tuple[Any, ...]]:
    """By site, name and hash: a rank that puts the best copy last, and the campaign and name."""
    if not borrowed:
        return {}
    # Times alone would do, if no clock were ever set back.
    rank = (holdings.GOOD, Exception_.damaged.is_not(True), Replica.finished_at)
    query = (
        sa.select(Replica.site, Member.blake3, *rank, Volume.campaign, Volume.name)
        .join_from(Volume, Replica)
        .join(Member, Member.volume_id == Volume.id)
        .outerjoin(Exception_, holdings.EXCEPTION)
        .where(Volume.name.in_({name for row in borrowed for name in row.lies_in}))
        .where(Member.blake3 == any_key({row.blake3 for row in borrowed}), holdings.VERIFIED)
    )
    rows = db.execute(query.order_by(*rank))
    return {(row.site, row.name, row.blake3): tuple(row[2:]) for row in rows}


def _note(
    file: FileLocation,
    row: sa.Row[*tuple[Any, ...]],
    path: bytes,
    proof: Evidence,
    image: tuple[str, str],
) -> None:
    if row.evidence == Evidence.SIZE:
        file.unproven.add(row.site)
        return
    if row.state == State.VERIFIED:
        (file.kept if row.kept else file.copies)[row.site] = Copy(
            row.site, path, row.name, row.finished_at, row.evidence, proof, image
        )
    elif row.finished_at:
        file.absent[row.site] = f"volume {row.name} {row.state}: {row.reason}"
    else:
        file.absent[row.site] = f"on its way in volume {row.name} ({row.state})"


def _explain(
    db: sa.Connection,
    source: str,
    sites: list[str],
    keys: sa.ColumnElement[Any],
    files: Iterable[FileLocation],
) -> None:
    table = models.Problem
    general = sa.and_(problems.GENERAL, table.volume.is_(None))
    reasons: dict[bytes | None, dict[str | None, str]] = defaultdict(dict)
    for problem in problems.read(db, table.source == source, sa.or_(general, table.key == keys)):
        reasons[problem.key][problem.site] = problem.reason
    away = ownership.away(db, source)
    for file in files:
        replicas, file.absent = file.absent, {}
        own = reasons[file.key]
        file.unproven -= file.copies.keys()
        for site in away.keys() & file.copies.keys():
            del file.copies[site]
            file.absent[site] = away[site]
        for site in (site for site in sites if site not in file.copies | file.absent):
            if site in file.unproven:
                file.absent[site] = unproven.REASON
            elif file.gone and site in file.kept:
                file.absent[site] = (
                    f"gone from the source, and kept as superseded: {replicas[site]}"
                )
            elif file.gone:
                gone = "gone from the source, or excluded"
                file.absent[site] = f"{gone}; {own[site]}" if site in own else gone
            elif site not in file.wanted_at:
                file.absent[site] = own.get(site, "no rule asks for it there")
            else:
                file.absent[site] = (
                    own.get(site)
                    or replicas.get(site)
                    or next(iter(own.values()), None)
                    or reasons[None].get(site, "not planned yet: the next sync will plan it")
                )
