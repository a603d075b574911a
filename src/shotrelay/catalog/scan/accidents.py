"""Finds the changes in a listing that look like loss or damage, and keeps them from the catalog."""

import enum
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import aliased

from shotrelay import text
from shotrelay.catalog import models
from shotrelay.catalog.database import any_key
from shotrelay.catalog.delivery import holdings
from shotrelay.catalog.models import Kind, Member, Replica, Revision, Step
from shotrelay.catalog.plan import rules
from shotrelay.catalog.prefixes import Key, below, starts_with_any
from shotrelay.catalog.problems import problems
from shotrelay.catalog.problems.problems import Problem
from shotrelay.catalog.scan import answers, name_clashes
from shotrelay.catalog.scan.listing import (
    ALIKE,
    CHANGED_KEY,
    CHANGES,
    LISTING,
    TWINS,
    Scope,
    time_of,
)
from shotrelay.codes import Code
from shotrelay.config import Source
from shotrelay.domain.selection import Selection

S3_TIME_STEP = timedelta(seconds=1)
HOW_TO_ACCEPT = "accept that (`shotrelay sync --yes`)"
_MANY_SHARE = 0.1
_FEWEST_OF_MANY = 5
# Reprocessing makes about half of the files a little smaller. Truncation shrinks all of them.
_TRUNCATED_SHARE = 0.8
# A shot counts as rewritten if it writes half as many bytes as it drops, or if it rewrites a file
# and still has 1% as many.
_WRITTEN_SHARE, _LEFT_SHARE = 0.5, 0.01
_AT_ONCE = 20_000


class Accident(enum.StrEnum):
    GONE = enum.auto()
    SHRANK = enum.auto()
    EMPTIED = enum.auto()
    ROTTED = enum.auto()
    REPLACED = enum.auto()
    UNREAD = enum.auto()


_OF_MANY = {
    Accident.GONE: "seem gone",
    Accident.SHRANK: "shrank",
    Accident.EMPTIED: "became empty",
    Accident.ROTTED: "changed their bytes under the same size and mtime",
    Accident.REPLACED: "were replaced by a link or a folder",
    Accident.UNREAD: "have a new ctime and can't be read",
}
_OF_ONE = {
    Accident.GONE: "it is gone from the source, or excluded",
    Accident.SHRANK: "it shrank at the source",
    Accident.EMPTIED: "it became empty at the source",
    Accident.ROTTED: "its bytes changed at the source, but its size and mtime did not",
    Accident.REPLACED: "its type (file, folder or link) changed at the source",
    Accident.UNREAD: "its ctime changed at the source, and it can't be read to check for damage",
}
_OLD = Revision.id == CHANGES.c.old_id
_GONE = CHANGES.c.key.is_(None)


@dataclass(frozen=True)
class Tally:
    seen: dict[Accident, tuple[int, bytes]]
    """For each kind of accident, the number of files and one example key."""
    of: int
    held: bool

    @property
    def files(self) -> int:
        return sum(n for accident, (n, _) in self.seen.items() if accident != Accident.UNREAD)

    @property
    def many(self) -> bool:
        return _are_many(self.files, self.of)

    def describe(self, url: str) -> str:
        parts: list[str] = []
        for accident in filter(self.seen.__contains__, Accident):
            files, key = self.seen[accident]
            whole = "" if parts else f" of {text.count(self.of, 'file')}"
            parts.append(f"{files:,}{whole} {_OF_MANY[accident]} (such as {text.printable(key)})")
        return f"In {url}, {', '.join(parts)}"


def _was_read() -> sa.ColumnElement[bool]:
    """Whether a store may have a copy under the key of a `revision` row."""
    return _hash(sa.true()).is_not(None)


def _is_stored() -> sa.ColumnElement[bool]:
    """Whether a store has, awaits or has lost a copy under the key of a `revision` row."""
    other = aliased(Revision)
    copies = holdings.copies(Member.revision_id, hidden_too=True, unproven_too=True)
    earlier = copies.where(Member.revision_id == other.id, ~other.current)
    earlier = earlier.where(other.source == Revision.source, other.key == Revision.key)
    both = (copies.where(Member.revision_id == Revision.id), earlier)
    stored = (query.correlate(Revision).exists() for query in both)
    return sa.or_(*stored, Revision.id.in_(holdings.damaged()))


def known_hash(*alike: str) -> sa.ColumnElement[Any]:
    """The known hash of a `revision` row, if it was checked against the source's own bytes."""
    return _hash(holdings.PROVEN, *alike)


def _hash(which: sa.ColumnElement[bool], *alike: str) -> sa.ColumnElement[Any]:
    """The hash of a `revision` row, or else of its key's latest older row with equal `alike`."""
    earlier = aliased(Revision)
    hashes = sa.select(Member.blake3).where(Member.blake3.is_not(None), which).limit(1)
    its_own = hashes.where(Member.revision_id == Revision.id)
    before = hashes.where(Member.revision_id == earlier.id, ~earlier.current).where(
        *(getattr(earlier, name) == getattr(Revision, name) for name in ("source", "key", *alike))
    )
    both = (its_own, before.order_by(earlier.sequence.desc()))
    return sa.func.coalesce(*(query.correlate(Revision).scalar_subquery() for query in both))


def was_written(file: sa.Table) -> sa.ColumnElement[bool]:
    """Whether the last change was a write: that leaves the ctime equal to the mtime."""
    return file.c.token == sa.func.concat_ws(":", file.c.size, file.c.mtime_ns, file.c.mtime_ns)


def find(db: sa.Connection, scope: Scope, source: Source, wanted: Sequence[Selection]) -> None:
    """Mark the accidents in CHANGES. Only a file that was once read has copies to protect."""
    _find_damaged(db, source, scope.source)
    _find_gone(db, scope, source)
    _set(db, _OLD, CHANGES.c.held, ~_was_read(), held=False)
    if not source.in_s3:
        _find_displaced(db, scope, source)
    shrank = CHANGES.c.accident == Accident.SHRANK
    if db.scalar(sa.select(sa.exists().where(shrank))):
        # A watcher sees too little of the source to judge these, so the nightly scan does.
        if scope.folders is None or not tally(db, scope, wanted).many:
            shrank &= CHANGES.c.campaign.in_(_damaged_campaigns(db, scope, wanted))
        _set(db, shrank, _OLD, _was_read(), held=True)
    held = CHANGES.c.held
    _set(db, held, CHANGED_KEY.in_(answers.held_keys(scope.source)), standing=True)
    _set(db, held, CHANGED_KEY.in_(answers.acknowledged_keys(scope.source)), kept=True)
    _spread(db, source, "kept", among=held)


def _set(db: sa.Connection, *which: Any, **values: Any) -> None:
    db.execute(sa.update(CHANGES).where(*which).values(values))


def _mark(db: sa.Connection, accident: Accident, *which: Any, held: bool) -> None:
    _set(db, *which, accident=accident, held=held)


def _find_damaged(db: sa.Connection, source: Source, name: str) -> None:
    new = CHANGES.c
    revised = (_OLD, ~_GONE, ~new.same, Revision.kind == Kind.FILE)
    smaller, same_time = new.size < Revision.size, new.mtime_ns == Revision.mtime_ns
    query = sa.select(new.campaign, sa.func.count().filter(smaller), sa.func.count())
    counts = db.execute(query.where(*revised, smaller | ~same_time).group_by(new.campaign)).all()
    everywhere = sum(row[1] for row in counts) > _TRUNCATED_SHARE * sum(row[2] for row in counts)
    truncated = [
        campaign
        for campaign, shrunk, rewritten in counts
        if everywhere or (shrunk >= _FEWEST_OF_MANY and shrunk > _TRUNCATED_SHARE * rewritten)
    ]
    enough = new.campaign.in_(truncated) | (new.size * 2 <= Revision.size)
    _mark(db, Accident.SHRANK, *revised, smaller, enough, held=False)
    # An acknowledged file stays held, even after the other shrunken files were accepted.
    acknowledged = new.key.in_(answers.held_keys(name, problems.Status.ACKNOWLEDGED))
    _mark(db, Accident.SHRANK, *revised, smaller, acknowledged, held=True)
    if source.in_s3:
        # An object that was read within its own second may have been written again in that second.
        in_time = sa.exists().where(
            *(Member.revision_id == Revision.id, Replica.volume_id == Member.volume_id),
            Replica.spooled_at < time_of(Revision.mtime_ns) + S3_TIME_STEP,
        )
        was_read = known_hash("mtime_ns").is_not(None)
        unwritten = sa.and_(same_time, new.mtime_ns != 0, ~in_time, was_read)
        _mark(db, Accident.ROTTED, *revised, unwritten, new.size == Revision.size, held=True)
    else:
        unwritten = sa.and_(same_time, ~was_written(CHANGES))
        found = ALIKE.c
        rehashed = (found.key == new.key, found.token == new.token, found.expected.is_not(None))
        wrong = (*revised, new.size > 0, *rehashed, found.content.is_distinct_from(found.expected))
        _mark(db, Accident.ROTTED, *wrong, held=True)
        _mark(db, Accident.UNREAD, *wrong, found.content.is_(None), held=True)
    _mark(db, Accident.SHRANK, *revised, unwritten, smaller, held=True)
    _mark(db, Accident.EMPTIED, *revised, smaller, new.size == 0, held=True)
    _mark(db, Accident.REPLACED, *revised, new.kind != Kind.FILE, held=True)


def _find_gone(db: sa.Connection, scope: Scope, source: Source) -> None:
    """Mark lost files.

    One that has moved is not lost. Nor is one that a rewritten shot dropped, unless it was already
    held.
    """
    new = CHANGES.c
    moved = sa.exists().where(TWINS.c.id == new.old_id, TWINS.c.moved_to.is_not(None))
    gone = (_GONE, _OLD, Revision.kind != Kind.DIRECTORY, Revision.moved_to.is_(None), ~moved)
    _mark(db, Accident.GONE, *gone, new.shot_name.is_(None), held=False)
    its_own = (
        *gone,
        new.shot_name.is_not(None),
        ~is_marker(new.old_key, new.shot_name, source.marker),
    )
    if source.keys.has_folders and db.scalar(sa.select(sa.exists().where(*its_own))):
        _mark(db, Accident.GONE, *its_own, new.shot_name.in_(_stripped(source)), held=True)
        # A rebuilt catalog learns only now of the files that a shot had dropped before.
        _set(db, *its_own, new.held, ~_is_stored(), held=False)
        was_held = new.old_key.in_(answers.held_keys(scope.source))
        _mark(db, Accident.GONE, *its_own, was_held, held=True)


def is_marker(key: Key, folder: Key, marker: str | None) -> sa.ColumnElement[bool]:
    return key == folder.op("||")(text.encode(marker)) if marker else sa.false()


def _stripped(source: Source) -> sa.Select[Any]:
    """The shots that lost files without being rewritten. A purge may leave a note or a log."""
    new, was = CHANGES.c, Revision
    touched = sa.and_(was.size == new.size, was.mtime_ns == new.mtime_ns)
    touched &= was.token == new.token if source.in_s3 else sa.true()
    written = ~_GONE & touched.is_not(True)
    shots = (
        sa.select(new.shot_name, sa.func.sum(was.size).filter(_GONE).label("dropped"))
        .add_columns(sa.func.sum(new.size).filter(written).label("written"))
        .add_columns(sa.func.bool_or(written & new.old_id.is_not(None)).label("rewritten"))
        .outerjoin_from(CHANGES, was, _OLD)
        .where(sa.func.coalesce(new.kind, was.kind) != Kind.DIRECTORY)
        .where(~is_marker(CHANGED_KEY, new.shot_name, source.marker))
        .group_by(new.shot_name)
        .subquery()
    ).c
    file = LISTING.c
    left = sa.select(file.shot_name, sa.func.sum(file.size).label("size")).group_by(file.shot_name)
    rest = left.subquery().c
    replaced = shots.written >= _WRITTEN_SHARE * shots.dropped
    revised = shots.rewritten & (rest.size >= _LEFT_SHARE * shots.dropped)
    stripped = (rest.shot_name == shots.shot_name, (replaced | revised).is_not(True))
    return sa.select(shots.shot_name).where(*stripped)


def _find_displaced(db: sa.Connection, scope: Scope, source: Source) -> None:
    known = sa.select(Revision.id).where(Revision.source == scope.source, Revision.current)
    if db.scalar(known.order_by(Revision.key).limit(1)) is None:
        return
    new, other = CHANGES.c, CHANGES.alias().c
    displaces = name_clashes.takes_a_folders_name(scope, _was_read())
    _mark(db, Accident.REPLACED, displaces, held=True)
    name_clashes.add_files_in_the_way(db, scope, source.keys.has_folders)
    if db.scalar(sa.select(sa.exists().where(_GONE))):
        db.execute(sa.text("CREATE INDEX ON changes (coalesce(key, old_key))"))
        inner = sa.func.coalesce(other.key, other.old_key)
        within = below(inner, name_clashes.as_folder(new.old_key))
        is_folder = sa.exists().where(within, other.key.is_not(None))
        copied = (_GONE, _OLD, Revision.kind == Kind.FILE, _was_read())
        _mark(db, Accident.REPLACED, *copied, is_folder, held=True)
        _spread_by_name(db, "held")


def _spread(db: sa.Connection, source: Source, flag: str, among: sa.ColumnElement[bool]) -> None:
    """Copy the flag to the rows that can only change together with a flagged row."""
    other = CHANGES.alias().c
    if source.keys.has_whole_shots:
        shots = sa.select(other.shot_name).where(other[flag])
        _set(db, among, ~CHANGES.c[flag], CHANGES.c.shot_name.in_(shots), **{flag: True})
    _spread_by_name(db, flag, outwards=among)


def _spread_by_name(db: sa.Connection, flag: str, outwards: Any = None) -> None:
    """Copy the flag between a file and a folder of the same name, of which one is gone."""
    this, other = CHANGES.c, CHANGES.alias().c
    replaced = this.accident == Accident.REPLACED
    if not db.scalar(sa.select(sa.exists().where(replaced) & sa.exists().where(_GONE))):
        return
    mine, its = CHANGED_KEY, sa.func.coalesce(other.key, other.old_key)
    if outwards is not None:
        inside = sa.exists().where(other[flag], below(its, name_clashes.as_folder(mine)))
        _set(db, outwards, replaced, inside, **{flag: True})
    around = (other[flag], other.accident == Accident.REPLACED)
    _set(db, *around, below(mine, name_clashes.as_folder(its)), **{flag: True})


def accept(db: sa.Connection, source: Source, campaigns: Collection[str], shown: bool) -> None:
    """Accept the accidents in the campaigns and, if `shown`, those that were held before.

    Acknowledged (`kept`) ones are never accepted.
    """
    row = CHANGES.c
    answered = row.campaign.in_(list(campaigns)) | row.accident.is_(None)
    _set(db, row.held, ~row.kept, answered | (row.standing if shown else sa.false()), held=False)
    _spread(db, source, "held", among=row.standing)
    _set(db, row.standing, ~row.held, standing=False)


def _selected(wanted: Sequence[Selection]) -> sa.ColumnElement[bool]:
    return sa.or_(sa.false(), *map(rules.selected, wanted))


def _earlier(scope: Scope) -> list[sa.ColumnElement[bool]]:
    """The files that the scope had before this scan."""
    there = (Revision.gone_at.is_(None), Revision.sequence != scope.next_sequence)
    return [*scope.known(), Revision.kind != Kind.DIRECTORY, *there]


def _are_many(files: int, of: int) -> bool:
    return files >= _FEWEST_OF_MANY and files > _MANY_SHARE * of


def _damaged_campaigns(db: sa.Connection, scope: Scope, wanted: Sequence[Selection]) -> list[str]:
    """The campaigns with many accidents, among all their files or among the wanted ones."""
    both = (sa.func.count(), sa.func.count().filter(_selected(wanted)))
    counts = sa.select(Revision.campaign, *both).group_by(Revision.campaign)
    accidents = counts.where(_OLD, CHANGES.c.accident != Accident.UNREAD)
    harmed = {name: n for name, *n in db.execute(accidents.having(both[0] >= _FEWEST_OF_MANY))}
    totals = db.execute(counts.where(*_earlier(scope), Revision.campaign.in_(harmed)))
    return [name for name, *of in totals if any(map(_are_many, harmed[name], of))]


def tally(
    db: sa.Connection, scope: Scope, wanted: Sequence[Selection], answered: Collection[str] = ()
) -> Tally:
    """Count the accidents of wanted or held files, without `kept` ones and `answered` campaigns."""
    row, selected = CHANGES.c, _selected(wanted)
    example = sa.func.decode(sa.func.min(sa.func.encode(CHANGED_KEY, "hex").collate("C")), "hex")
    rows = db.execute(
        sa.select(row.accident, sa.func.count(), example, sa.func.bool_or(row.held))
        .outerjoin_from(CHANGES, Revision, _OLD)
        .where(row.accident.is_not(None), selected | row.held)
        .where(~row.kept, row.campaign.not_in(list(answered)))
        .group_by(row.accident)
    ).all()
    earlier = sa.select(sa.func.count()).where(selected, *_earlier(scope))
    seen = {Accident(accident): (files, key) for accident, files, key, _ in rows}
    return Tally(seen, db.scalar(earlier) or 0 if seen else 0, any(row[3] for row in rows))


def first_keys(db: sa.Connection) -> list[bytes]:
    """Some of the keys that a question is about."""
    query = sa.select(CHANGED_KEY).where(CHANGES.c.accident.is_not(None), ~CHANGES.c.kept)
    return list(db.scalars(query.order_by(CHANGED_KEY).limit(problems.MOST_KEYS_SHOWN)))


def withhold(db: sa.Connection, scope: Scope, source: Source, unlisted: Sequence[bytes]) -> None:
    """Remove the held changes from CHANGES, and record a problem for each."""
    table, held = models.Problem, (CHANGES.c.held, CHANGES.c.accident.is_not(None))
    its_own = problems.matching([scope.source], code=Code.HELD)
    # A watcher may have found one since this listing began.
    looked_at = [table.found_at <= scope.began_at, ~starts_with_any(table.key, unlisted)]
    if scope.campaigns is not None:
        looked_at.append(table.campaign.in_(list(scope.campaigns)))
    if scope.folders is not None:
        looked_at.append(table.key.in_(sa.select(LISTING.c.key)))
    problems.clear(db, its_own, *looked_at)
    problems.clear(db, its_own, table.key.in_(sa.select(CHANGED_KEY).where(*held)))
    row = CHANGES.c
    tied = row.kept & CHANGED_KEY.not_in(answers.acknowledged_keys(scope.source))
    query = sa.select(CHANGED_KEY, row.campaign, row.accident, tied).where(*held).distinct()
    in_trees: list[bytes] = []
    for rows in db.execute(query.execution_options(yield_per=_AT_ONCE)).partitions():
        problems.record(db, [_problem(scope.source, *one) for one in rows])
        in_trees += source.keys.trees(key for key, *_ in rows)
    if source.keys.has_whole_shots:
        shots = sa.select(CHANGES.c.shot_name).where(CHANGES.c.held)
        db.execute(sa.delete(CHANGES).where(CHANGES.c.shot_name.in_(shots)))
    db.execute(sa.delete(CHANGES).where(CHANGES.c.held | (CHANGES.c.key == any_key(in_trees))))


def _problem(source: str, key: bytes, campaign: str, accident: Accident, tied: bool) -> Problem:
    reason = f"{_OF_ONE[accident]}, so the copies stay as they are. Restore it at the source. "
    if tied:
        reason += "It can't be accepted while another problem in its folder is acknowledged"
    else:
        reason += f"If the change is intended, {HOW_TO_ACCEPT}"
    return Problem(source, Step.SCAN, Code.HELD, reason, key=key, campaign=campaign)


def problems_about(db: sa.Connection, source: str, keys: Collection[bytes]) -> list[Problem]:
    """The open problems which say that the source may no longer have these files as they were."""
    table = models.Problem
    whole = table.code.in_([Code.SOURCE_LOSS, Code.SOURCE_EMPTY])
    named = table.key == any_key(keys)
    its_own = table.code.in_([Code.HELD, Code.LINK_OUTSIDE]) & named
    is_open = problems.matching([source], status=problems.Status.OPEN)
    return problems.read(db, is_open, whole | its_own, most=problems.MOST_REPORTED)
