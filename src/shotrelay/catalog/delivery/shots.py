"""A shot's files stay hidden as they arrive, and count as verified once the shot is revealed."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from shotrelay.catalog.audit import findings
from shotrelay.catalog.database import any_key, any_of, byte_array, records, try_lock
from shotrelay.catalog.delivery import holdings, volumes
from shotrelay.catalog.delivery.volumes import File
from shotrelay.catalog.models import (
    Exception_,
    Kind,
    Member,
    Plan,
    Problem,
    Replica,
    Revision,
    Rule,
    Shot,
    ShotCopy,
    Step,
    Volume,
)
from shotrelay.catalog.prefixes import below
from shotrelay.catalog.problems import problems
from shotrelay.catalog.totals import coverage
from shotrelay.domain.layouts import Layout

DROPPED = "its shot was rewritten without it"
_ONE_GO = timedelta(minutes=5)

Scope = sa.ColumnElement[bool]
"""Selects some of a source's shots."""


class Version(NamedTuple):
    """A shot as it was when a scan found it complete."""

    id: int
    name: bytes
    campaign: str
    number: int | None
    sequence: int
    completed_at: datetime


def named(names: Collection[bytes]) -> Scope:
    return Shot.name == any_key(names)


def holds_revision(exact: bool) -> sa.ColumnElement[bool]:
    """Joins a `shot` row to its files: by its folder if `exact`, or else by its number."""
    here = (Revision.source == Shot.source, Revision.current)
    if not exact:
        return sa.and_(*here, Revision.shot == Shot.number, Revision.gone_at.is_(None))
    kept = sa.or_(Revision.gone_at.is_(None), Revision.gone_at > Shot.found_at)
    return sa.and_(*here, below(Revision.key, Shot.name), kept)


def waiting(db: sa.Connection, source: str) -> set[bytes]:
    query = sa.select(Shot.name).where(Shot.source == source, Shot.waiting.is_not(None))
    return set(db.scalars(query))


def mark_incomplete(db: sa.Connection, plan_id: int, names: Collection[bytes], reason: str) -> None:
    """Marks the shots as incomplete, unless a scan has seen them again since they were planned."""
    db.execute(
        sa.update(Shot)
        .where(Plan.id == plan_id, Shot.source == Plan.source, named(names))
        .where(Shot.waiting.is_(None), Shot.found_at <= Plan.planned_at)
        .values(waiting=reason, digest=None, changed_at=sa.func.now())
    )


def waive_deadlines(db: sa.Connection, site: str) -> None:
    """Removes the deadlines of shots that a paused site lacks, unless they were late elsewhere."""
    copy = sa.exists().where(ShotCopy.shot_id == Shot.id, ShotCopy.sequence == Shot.sequence)
    has_it, was_late = (
        copy.where(ShotCopy.site == site),
        copy.where(ShotCopy.verified_at > Shot.due_at),
    )
    rule = sa.exists().where(Rule.source == Shot.source, sa.any_(Rule.sites) == site)
    db.execute(
        sa.update(Shot)
        .where(Shot.due_at.is_not(None), rule, ~has_it, ~was_late)
        .values(due_at=None)
    )


def hidden_keys(db: sa.Connection, source: str, site: str) -> sa.ScalarResult[bytes]:
    query = (
        sa.select(Revision.key)
        .join_from(Exception_, Revision, Revision.id == Exception_.revision_id)
        .where(_at(site), Exception_.hidden, Revision.source == source)
    )
    return db.scalars(query.execution_options(yield_per=20_000))


def waited(db: sa.Connection, site: str, revisions: Iterable[int], plan_id: int) -> list[int]:
    """Those that are hidden at the site, unless this plan has only just published them."""
    just_now = (Volume.plan_id == plan_id) & (Replica.finished_at > sa.func.now() - _ONE_GO)
    query = sa.select(Exception_.revision_id).join(Replica).join(Volume)
    hidden = (Exception_.revision_id == any_of(revisions), Exception_.hidden, Replica.site == site)
    return list(db.scalars(query.where(*hidden, ~just_now)))


def _at(site: str) -> sa.ColumnElement[bool]:
    return sa.exists().where(Replica.id == Exception_.replica_id, Replica.site == site)


def try_reveal_lock(db: sa.Connection, plan_id: int, site: str) -> bool:
    """It lasts as long as the connection."""
    mine = try_lock(db, f"reveal {plan_id} {site}", past_commits=True)
    db.commit()
    return mine


def due(
    db: sa.Connection,
    source: str,
    site: str,
    exact: bool,
    which: Scope,
    assembling: Collection[bytes],
) -> list[int]:
    """The shots that are complete at the site, but not yet revealed in their current version."""
    files = sa.exists().where(holds_revision(exact)).correlate(Shot)
    shown = sa.exists().where(
        ShotCopy.shot_id == Shot.id, ShotCopy.site == site, ShotCopy.sequence == Shot.sequence
    )
    # As a subquery in the select list, the search stops at a shot's first missing file.
    lacking = sa.select(Revision.id).where(holds_revision(exact), ~holdings.arrived_at(site))
    whole = lacking.correlate(Shot).limit(1).scalar_subquery().is_(None)
    query = sa.select(Shot.id).where(Shot.source == source, Shot.sequence.is_not(None), which)
    query = query.where(sa.case((sa.or_(~shown, named(assembling)), whole & files), else_=False))
    return list(db.scalars(query.order_by(Shot.id)))


def versions(db: sa.Connection, ids: Collection[int]) -> list[Version]:
    query = sa.select(*(getattr(Shot, name) for name in Version._fields))
    return records(db, Version, query.where(Shot.id == any_of(ids)).order_by(Shot.id))


def _files_of_shot(*columns: sa.SQLColumnExpression[Any]) -> sa.Select[*tuple[Any, ...]]:
    return sa.select(*columns).select_from(Revision).where(holds_revision(True)).correlate(Shot)


def file_counts(db: sa.Connection, ids: Collection[int]) -> dict[int, int]:
    query = sa.select(Shot.id, _files_of_shot(sa.func.count()).scalar_subquery())
    return dict(db.execute(query.where(Shot.id == any_of(ids)).order_by(Shot.id)).all())


def files(db: sa.Connection, ids: Collection[int]) -> dict[int, list[File]]:
    """Each shot's files, in the order of their keys."""
    # The order inside makes PostgreSQL look up each folder in the index of keys.
    its = _files_of_shot(*volumes.FILE_COLUMNS).order_by(Revision.key).lateral()
    query = sa.select(Shot.id, its).join_from(Shot, its, sa.true()).where(Shot.id == any_of(ids))
    found: dict[int, list[File]] = {shot: [] for shot in ids}
    for shot, *file in db.execute(query.order_by(Shot.id, its.c.key)):
        found[shot].append(File._make(file))
    return found


def awaits_targets(
    db: sa.Connection, source: str, site: str, layout: Layout, its_files: Sequence[File]
) -> bool:
    """Whether the site lacks a file outside the shot's folder that belongs to the shot."""
    links = (file.key for file in its_files if file.kind == Kind.SYMLINK)
    if not (targets := list(filter(None, map(layout.target, links)))):
        return False
    lacking = sa.select(Revision.id).where(
        *(Revision.source == source, Revision.current, Revision.key.in_(targets)),
        *(Revision.shot.is_not(None), Revision.gone_at.is_(None), ~holdings.verified_at(site)),
    )
    return db.scalar(lacking.limit(1)) is not None


def record_copies(db: sa.Connection, site: str, shown: Sequence[Version]) -> None:
    """Records when the site got these versions. Revealing one again keeps its first time."""
    if not shown:
        return
    new = insert(ShotCopy).values(site=site, verified_at=sa.func.clock_timestamp())
    changes = {name: new.excluded[name] for name in ("sequence", "completed_at", "verified_at")}
    newer = ShotCopy.sequence < new.excluded.sequence
    db.execute(
        new.on_conflict_do_update("shot_copy_pk", set_=changes, where=newer),
        [{"shot_id": v.id, "sequence": v.sequence, "completed_at": v.completed_at} for v in shown],
    )


def record_revealed(
    db: sa.Connection, source: str, site: str, shown: Mapping[Version, Sequence[File]]
) -> None:
    """Records that each of these shots' folders at the site now holds exactly these files."""
    every = {file.id: file for some in shown.values() for file in some}
    for campaign in sorted({version.campaign for version in shown}):
        ids = (f.id for v, some in shown.items() if v.campaign == campaign for f in some)
        arrived = (Exception_.revision_id == any_of(ids), Exception_.hidden, _at(site))
        coverage.add_revisions(
            db, source, campaign, site, sa.select(Exception_.revision_id).where(*arrived)
        )
        gone = sa.delete(Exception_).where(*arrived)
        _credit(
            db, db.execute(gone.returning(Exception_.replica_id, Exception_.revision_id)), every
        )
    _record_left_behind(db, source, site, list(shown), every)
    record_copies(db, site, list(shown))
    if shown:
        findings.note_shown(db, source, site, [version.name for version in shown])


def clear_problems(db: sa.Connection, source: str, site: str, names: Collection[bytes]) -> None:
    """Clears the problems of earlier tries to reveal these shots."""
    of_publish = problems.matching([source], site=site, step=Step.PUBLISH)
    problems.clear(db, of_publish, Problem.key.in_(list(names)))


def _credit(db: sa.Connection, shown: sa.Result[int, int], every: Mapping[int, File]) -> None:
    counts: Counter[int] = Counter()
    sizes: Counter[int] = Counter()
    for replica, revision in shown.all():
        counts[replica] += every[revision].kind != Kind.DIRECTORY
        sizes[replica] += every[revision].size
    for replica in sorted(counts):
        db.execute(
            sa.update(Replica)
            .where(Replica.id == replica)
            .values(verified_files=Replica.verified_files + counts[replica])
            .values(verified_bytes=Replica.verified_bytes + sizes[replica])
        )


def _record_left_behind(
    db: sa.Connection, source: str, site: str, shown: Sequence[Version], kept: Mapping[int, File]
) -> None:
    """Records that all other files of these folders have moved to `superseded/`."""
    folders = sa.func.unnest(
        byte_array(version.name for version in shown),
        sa.literal([version.sequence for version in shown], sa.ARRAY(sa.BigInteger)),
    ).table_valued("name", "sequence")
    folders = folders.render_derived()
    wanted = sa.and_(Revision.current, Revision.gone_at.is_(None))
    earlier = (
        sa.select(Revision.id, Revision.key, Revision.campaign, wanted.label("wanted"))
        .join_from(folders, Revision, below(Revision.key, folders.c.name))
        .where(Revision.source == source, Revision.sequence <= folders.c.sequence)
    )
    # Current and older revisions have separate indexes.
    both = sa.union_all(earlier.where(Revision.current), earlier.where(~Revision.current))
    others = [row for row in db.execute(both) if row.id not in kept]
    if not others:
        return
    db.execute(
        sa.update(Exception_)
        .where(Exception_.revision_id == any_of(row.id for row in others), _at(site))
        .where(~Exception_.evicted)
        .values(hidden=False, damaged=False, reason=DROPPED)
    )
    keys = {file.key for file in kept.values()}
    dropped = [row for row in others if row.key not in keys]
    copies = holdings.copies(Replica.id, Member.revision_id, sa.literal(DROPPED), sa.true()).where(
        Member.revision_id == any_of(row.id for row in dropped),
        *(Replica.site == site, holdings.VERIFIED),
    )
    new = insert(Exception_).from_select(["replica_id", "revision_id", "reason", "kept"], copies)
    db.execute(new.on_conflict_do_nothing())
    coverage.outdate_campaigns(db, source, {row.campaign for row in dropped if row.wanted})


def record_lacking(
    db: sa.Connection, source: str, campaign: str, site: str, lacking: Mapping[int, str]
) -> None:
    """Records that the store has lost these files of a shot, so that they are sent again."""
    volumes.record_damage(db, source, campaign, site, lacking)
    lost = (Exception_.revision_id == any_of(lacking), Exception_.hidden, _at(site))
    reason = "it was lost while it waited for the rest of its shot"
    db.execute(sa.update(Exception_).where(*lost).values(hidden=False, reason=reason))


def of_replica(db: sa.Connection, replica_id: int) -> list[tuple[int, bytes, int | None]]:
    """The id, key and shot number of each file in the replica's volume."""
    query = (
        sa.select(Revision.id, Revision.key, Revision.shot)
        .join_from(Replica, Volume)
        .join(Member, Member.volume_id == Volume.id)
        .join(Revision, Revision.id == Member.revision_id)
    )
    return [(id, key, shot) for id, key, shot in db.execute(query.where(Replica.id == replica_id))]
