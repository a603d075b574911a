"""Finds the changes in a listing that look like loss or damage, and keeps them from the catalog."""

import enum
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import aliased

from shotrelay import text
from shotrelay.catalog import holdings, models, problems, rules
from shotrelay.catalog.database import any_of
from shotrelay.catalog.listing import CHANGES, DOUBTS, LISTING, Scope, time_of
from shotrelay.catalog.models import Kind, Member, Replica, Revision, Step
from shotrelay.catalog.prefixes import below, starts_with_any
from shotrelay.catalog.problems import Problem
from shotrelay.catalog.volumes import FILE_COLUMNS, File
from shotrelay.codes import Code
from shotrelay.config import Source

S3_TIME_STEP = timedelta(seconds=1)
HOW_TO_ACCEPT = "run `shotrelay sync --yes`, or the sync DAG with accept_gone"
_MANY_SHARE = 0.1
_FEWEST_OF_MANY = 5
# Reprocessing makes about half of the files somewhat smaller. Truncation makes all of them smaller.
_TRUNCATED_SHARE = 0.8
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
    Accident.UNREAD: "were touched and can't be read",
}
_OF_ONE = {
    Accident.GONE: "it is gone from the source, or excluded",
    Accident.SHRANK: "it shrank at the source",
    Accident.EMPTIED: "it became empty at the source",
    Accident.ROTTED: "its bytes changed at the source, but its size and mtime did not",
    Accident.REPLACED: "a file, folder or link has taken the place of another kind at the source",
    Accident.UNREAD: "it was touched at the source, and can't be read to see if it is damaged",
}
_KEY = sa.func.coalesce(CHANGES.c.key, CHANGES.c.old_key)
_OLD = Revision.id == CHANGES.c.old_id
_GONE = CHANGES.c.key.is_(None)


@dataclass(frozen=True)
class Tally:
    seen: dict[Accident, tuple[int, bytes]]
    """How many files, and one of their keys."""
    of: int
    held: bool

    @property
    def files(self) -> int:
        return sum(n for accident, (n, _) in self.seen.items() if accident != Accident.UNREAD)

    @property
    def many(self) -> bool:
        return self.files >= _FEWEST_OF_MANY and self.files > _MANY_SHARE * self.of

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


def _known_hash(*alike: str) -> sa.ColumnElement[Any]:
    """One that goes back to the source's own bytes."""
    return _hash(holdings.PROVEN, *alike)


def _hash(which: sa.ColumnElement[bool], *alike: str) -> sa.ColumnElement[Any]:
    """Of a `revision` row, or else of its key's latest earlier one with these columns the same."""
    earlier = aliased(Revision)
    hashes = sa.select(Member.blake3).where(Member.blake3.is_not(None), which).limit(1)
    its_own = hashes.where(Member.revision_id == Revision.id)
    before = hashes.where(Member.revision_id == earlier.id, ~earlier.current).where(
        *(getattr(earlier, name) == getattr(Revision, name) for name in ("source", "key", *alike))
    )
    both = (its_own, before.order_by(earlier.sequence.desc()))
    return sa.func.coalesce(*(query.correlate(Revision).scalar_subquery() for query in both))


def _was_written(file: sa.Table) -> sa.ColumnElement[bool]:
    """A write leaves the ctime equal to the mtime, even where the clock is too coarse to move."""
    return file.c.token == sa.func.concat_ws(":", file.c.size, file.c.mtime_ns, file.c.mtime_ns)


def doubt(db: sa.Connection, scope: Scope) -> None:
    """Fill DOUBTS with a directory's files of which only the ctime has moved."""
    new = LISTING.c
    touched = (
        sa.select(Revision.id, new.token, _known_hash("size", "mtime_ns"))
        .join_from(LISTING, Revision, Revision.key == new.key)
        .where(*scope.known(), Revision.token != new.token, ~_was_written(LISTING))
        .where(Revision.size == new.size, Revision.mtime_ns == new.mtime_ns, new.size > 0)
        .where(Revision.kind == Kind.FILE, new.kind == Kind.FILE)
    )
    db.execute(sa.insert(DOUBTS).from_select(["old_id", "token", "blake3"], touched))
    db.execute(sa.delete(DOUBTS).where(DOUBTS.c.blake3.is_(None)))


def doubted(db: sa.Connection, after: int) -> dict[File, str]:
    """The next by id, as they were listed, with the hashes that they should have."""
    query = (
        sa.select(DOUBTS.c.token, DOUBTS.c.blake3, *FILE_COLUMNS)
        .join_from(DOUBTS, Revision, Revision.id == DOUBTS.c.old_id)
        .where(DOUBTS.c.old_id > after)
    )
    rows = db.execute(query.order_by(DOUBTS.c.old_id).limit(_AT_ONCE))
    return {File(*file)._replace(token=token): known.hex() for token, known, *file in rows}


def settle_doubts(db: sa.Connection, intact: Collection[int], unread: Collection[int]) -> None:
    db.execute(sa.delete(DOUBTS).where(DOUBTS.c.old_id == any_of(intact)))
    db.execute(sa.update(DOUBTS).where(DOUBTS.c.old_id == any_of(unread)).values(blake3=None))


def find(db: sa.Connection, scope: Scope, source: Source) -> None:
    """Mark the accidents in CHANGES. Only what was once read has copies to hold back for."""
    _find_damaged(db, source)
    _find_gone(db, scope, source)
    if not source.in_s3:
        _find_displaced(db, scope)
    never_read = (_OLD, CHANGES.c.held, ~_was_read())
    db.execute(sa.update(CHANGES).where(*never_read).values(held=False))
    if scope.folders is not None and tally(db, scope).many:
        # A watcher sees too little of the source to ask about it. The nightly scan judges these.
        _mark(db, Accident.SHRANK, CHANGES.c.accident == Accident.SHRANK, held=True)
    standing = (CHANGES.c.held, _KEY.in_(_held_keys(scope.source)))
    db.execute(sa.update(CHANGES).where(*standing).values(standing=True))


def _mark(db: sa.Connection, accident: Accident, *which: Any, held: bool) -> None:
    db.execute(sa.update(CHANGES).where(*which).values(accident=accident, held=held))


def _held_keys(source: str) -> sa.Select[Any]:
    return sa.select(models.Problem.key).where(problems.matching([source], code=Code.HELD))


def _find_damaged(db: sa.Connection, source: Source) -> None:
    new = CHANGES.c
    revised = (_OLD, ~_GONE, ~new.same, Revision.kind == Kind.FILE)
    smaller, same_time = new.size < Revision.size, new.mtime_ns == Revision.mtime_ns
    counts = sa.select(sa.func.count().filter(smaller), sa.func.count())
    shrunk, rewritten = db.execute(counts.where(*revised, smaller | ~same_time)).one()
    enough = smaller if shrunk > _TRUNCATED_SHARE * rewritten else new.size * 2 <= Revision.size
    _mark(db, Accident.SHRANK, *revised, smaller, enough, held=False)
    if source.in_s3:
        # An object that was read within its own second may have been written again in that second.
        in_time = sa.exists().where(
            *(Member.revision_id == Revision.id, Replica.volume_id == Member.volume_id),
            Replica.spooled_at < time_of(Revision.mtime_ns) + S3_TIME_STEP,
        )
        was_read = _known_hash("mtime_ns").is_not(None)
        unwritten = sa.and_(same_time, new.mtime_ns != 0, ~in_time, was_read)
        _mark(db, Accident.ROTTED, *revised, unwritten, new.size == Revision.size, held=True)
    else:
        unwritten = sa.and_(same_time, ~_was_written(CHANGES))
        doubtful = (DOUBTS.c.old_id == new.old_id, DOUBTS.c.token == new.token)
        _mark(db, Accident.ROTTED, *doubtful, held=True)
        _mark(db, Accident.UNREAD, *doubtful, DOUBTS.c.blake3.is_(None), held=True)
    _mark(db, Accident.SHRANK, *revised, unwritten, smaller, held=True)
    _mark(db, Accident.EMPTIED, *revised, smaller, new.size == 0, held=True)
    _mark(db, Accident.REPLACED, *revised, new.kind != Kind.FILE, held=True)


def _find_gone(db: sa.Connection, scope: Scope, source: Source) -> None:
    """What a rewritten shot has dropped is no loss, unless it was held before the rewrite."""
    gone, new = (_GONE, _OLD, Revision.kind != Kind.DIRECTORY), CHANGES.c
    _mark(db, Accident.GONE, *gone, new.shot_name.is_(None), held=False)
    if not source.keys.has_folders:
        return
    other, was = CHANGES.alias().c, aliased(Revision)
    touched = sa.exists().where(
        *(was.id == other.old_id, was.size == other.size, was.mtime_ns == other.mtime_ns),
        was.token == other.token if source.in_s3 else sa.true(),
    )
    written = sa.exists().where(
        other.shot_name == new.shot_name, other.kind != Kind.DIRECTORY, ~touched
    )
    its_own = [*gone, new.shot_name.is_not(None)]
    if source.marker:
        its_own.append(new.old_key != new.shot_name.op("||")(text.encode(source.marker)))
    _mark(db, Accident.GONE, *its_own, ~written, held=True)
    _mark(db, Accident.GONE, *its_own, new.old_key.in_(_held_keys(scope.source)), held=True)


def _find_displaced(db: sa.Connection, scope: Scope) -> None:
    """In a directory, what has the name of a folder or a file would push that out of a store."""
    new, other = CHANGES.c, CHANGES.alias().c
    any_gone = db.scalar(sa.select(sa.exists().where(_GONE)))
    kinds = [Kind.SYMLINK, Kind.FILE] if any_gone else [Kind.SYMLINK]
    was_folder = sa.exists().where(
        *(Revision.source == scope.source, Revision.current, Revision.kind != Kind.DIRECTORY),
        *(below(Revision.key, _as_folder(new.key)), _was_read()),
    )
    _mark(db, Accident.REPLACED, new.old_id.is_(None), new.kind.in_(kinds), was_folder, held=True)
    if not any_gone:
        return
    db.execute(sa.text("CREATE INDEX ON changes (key); CREATE INDEX ON changes (old_key)"))
    is_folder = sa.exists().where(below(other.key, _as_folder(new.old_key)))
    copied = (_GONE, _OLD, Revision.kind == Kind.FILE, _was_read())
    _mark(db, Accident.REPLACED, *copied, is_folder, held=True)
    for inner, outer in ((new.key, other.old_key), (new.old_key, other.key)):
        within = (other.accident == Accident.REPLACED, below(inner, _as_folder(outer)))
        db.execute(sa.update(CHANGES).where(*within).values(held=True))


def _as_folder(key: sa.ColumnElement[bytes]) -> sa.ColumnElement[bytes]:
    return key.op("||")(b"/")


def accept(db: sa.Connection) -> None:
    db.execute(sa.update(CHANGES).where(CHANGES.c.held).values(held=False, standing=False))


def tally(db: sa.Connection, scope: Scope) -> Tally:
    """Of the files that some rule wants, and all that are held."""
    wishes = rules.in_force(db, scope.source)
    wanted = sa.or_(sa.false(), *(rules.selected(rule.selection) for rule in wishes))
    example = sa.func.decode(sa.func.min(sa.func.encode(_KEY, "hex").collate("C")), "hex")
    rows = db.execute(
        sa.select(CHANGES.c.accident, sa.func.count(), example, sa.func.bool_or(CHANGES.c.held))
        .outerjoin_from(CHANGES, Revision, _OLD)
        .where(CHANGES.c.accident.is_not(None), wanted | CHANGES.c.held)
        .group_by(CHANGES.c.accident)
    ).all()
    earlier = sa.select(sa.func.count()).where(
        *(wanted, *scope.known(), Revision.kind != Kind.DIRECTORY),
        Revision.sequence != scope.next_sequence,
    )
    seen = {Accident(accident): (files, key) for accident, files, key, _ in rows}
    return Tally(seen, db.scalar(earlier) or 0 if seen else 0, any(row[3] for row in rows))


def campaigns(db: sa.Connection, source: str) -> set[str]:
    """Those in which something is held."""
    query = sa.select(models.Problem.campaign).where(problems.matching([source], code=Code.HELD))
    return {name for name in db.scalars(query.distinct()) if name is not None}


def withhold(db: sa.Connection, scope: Scope, source: Source, unlisted: Sequence[bytes]) -> None:
    """Take what is held out of CHANGES, and make it the scope's problems."""
    table, held = models.Problem, (CHANGES.c.held, CHANGES.c.accident.is_not(None))
    its_own = problems.matching([scope.source], code=Code.HELD)
    # A watcher may have found one since this listing began.
    looked_at = [table.found_at <= scope.began_at, ~starts_with_any(table.key, unlisted)]
    if scope.campaigns is not None:
        looked_at.append(table.campaign.in_(list(scope.campaigns)))
    if scope.folders is not None:
        looked_at.append(table.key.in_(sa.select(LISTING.c.key)))
    problems.clear(db, its_own, *looked_at)
    problems.clear(db, its_own, table.key.in_(sa.select(_KEY).where(*held)))
    query = sa.select(_KEY, CHANGES.c.campaign, CHANGES.c.accident).where(*held).distinct()
    for rows in db.execute(query.execution_options(yield_per=_AT_ONCE)).partitions():
        problems.record(db, [_problem(scope.source, *row) for row in rows])
    if source.keys.has_folders:
        shots = sa.select(CHANGES.c.shot_name).where(CHANGES.c.held)
        db.execute(sa.delete(CHANGES).where(CHANGES.c.shot_name.in_(shots)))
    db.execute(sa.delete(CHANGES).where(CHANGES.c.held))


def _problem(source: str, key: bytes, campaign: str, accident: Accident) -> Problem:
    reason = (
        f"{_OF_ONE[accident]}, so the copies stay as they are. Restore it at the source. "
        f"If the change is intended, {HOW_TO_ACCEPT}"
    )
    return Problem(source, Step.SCAN, Code.HELD, reason, key=key, campaign=campaign)


def in_doubt(db: sa.Connection, source: str, keys: Collection[bytes]) -> list[Problem]:
    """The open problems which say that the source may no longer have these files as they were."""
    table = models.Problem
    whole = table.code.in_([Code.SOURCE_LOSS, Code.SOURCE_EMPTY])
    named = table.key == sa.any_(sa.literal(list(keys), sa.ARRAY(sa.LargeBinary)))
    its_own = table.code.in_([Code.HELD, Code.LINK_OUTSIDE]) & named
    is_open = problems.matching([source], status=problems.Status.OPEN)
    return problems.read(db, is_open, whole | its_own, most=problems.MOST_REPORTED)
