"""What audits have found. Each finding is a problem until it is fixed."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from datetime import timedelta
from typing import NamedTuple

import sqlalchemy as sa

from shotrelay.catalog import models
from shotrelay.catalog.audit import audits
from shotrelay.catalog.audit.audits import Audit
from shotrelay.catalog.database import any_key, lock
from shotrelay.catalog.delivery import holdings
from shotrelay.catalog.models import Exception_, Member, Revision, Step
from shotrelay.catalog.models import audit as tables
from shotrelay.catalog.models.audit import DAMAGE, Finding, Flaw
from shotrelay.catalog.models.problems import Acknowledgement
from shotrelay.catalog.problems import acknowledgements, problems
from shotrelay.catalog.problems.problems import Problem
from shotrelay.codes import Code, Fault

MOST_UNKNOWN = 1000
"""At most this many unknown files become problems. Before adoption, a store has millions."""

MOST_DAMAGED = 10_000
"""At most this many damaged files become problems. A repair still covers all of them."""

MOST_OTHERS = 1000
"""The same limit for each other kind of finding. Receipts have no limit."""

_MORE = "the audit found more than is listed here (`shotrelay audit --json`)"
REPAIRS_LISTED_FOR = timedelta(days=90)

_PAGE = 10_000
_COUNTS = {"receipts" if flaw == Flaw.RECEIPT else flaw.value: flaw for flaw in Flaw}
"""The audit's column that counts each flaw."""


class Found(NamedTuple):
    source: str | None
    flaw: Flaw
    name: bytes
    """A key. For an unknown file, a receipt or a path that is too open: its path in the store."""
    reason: str
    repaired: bool = False
    code: Code | None = None

    @property
    def is_key(self) -> bool:
        """Whether `name` is a key, and not a path."""
        about_a_receipt = self.name.startswith(b".shotrelay/receipts/")
        unreadable = self.flaw == Flaw.UNREADABLE and not about_a_receipt
        return unreadable or self.flaw in (*DAMAGE, Flaw.SUPERSEDED)

    def problem(self, site: str) -> Problem:
        blocking = self.flaw != Flaw.UNKNOWN
        reason = f"{self.flaw} at {site}: {self.reason}" if self.flaw in DAMAGE else self.reason
        if self.flaw == Flaw.TOO_OPEN:
            fix = f"A repair closes it (`shotrelay audit {site} --repair`)"
            reason = f"too open at {site}: {reason}. {fix}"
        return Problem(
            self.source or "",
            Step.AUDIT,
            self.code or Code(self.flaw),
            reason,
            site,
            self.name,
            blocking=blocking,
        )


_FIELDS = [getattr(Finding, name) for name in Found._fields]


def read(db: sa.Connection, audit_id: int, *which: sa.ColumnElement[bool]) -> Iterator[Found]:
    query = sa.select(*_FIELDS).where(Finding.audit_id == audit_id, *which)
    query = query.order_by(Finding.source, Finding.name).execution_options(yield_per=_PAGE)
    with db.execute(query) as rows:
        yield from (Found(*row) for row in rows)


def of_site(site: str) -> sa.ColumnElement[bool]:
    """A filter for the problems that audits found at the site."""
    return problems.matching(site=site, step=Step.AUDIT)


def count(db: sa.Connection, audit: Audit) -> None:
    counts = (sa.func.count().filter(Finding.flaw == flaw) for flaw in _COUNTS.values())
    row = db.execute(sa.select(*counts).where(Finding.audit_id == audit.id)).one()
    audits.update(db, audit.id, **dict(zip(_COUNTS, row, strict=True)))


def stop(db: sa.Connection, audit: Audit, sources: list[str], why: str, fix: str) -> None:
    """Stop the audit until a person approves. Nothing that it found is recorded as damage."""
    count(db, audit)
    audits.update(db, audit.id, awaits=why)
    record_faults(db, audit.site, dict.fromkeys(sources, Fault(Code.STORE_LOSS, f"{why}: {fix}")))
    lost = sa.select(Finding.name).where(Finding.audit_id == audit.id, Finding.flaw.in_(DAMAGE))
    for source in sources:
        first = lost.where(Finding.source == source).order_by(Finding.name)
        question = problems.matching([source], site=audit.site, code=Code.STORE_LOSS)
        problems.explain(db, question, keys=db.scalars(first.limit(problems.MOST_KEYS_SHOWN)))


def record_faults(db: sa.Connection, site: str, faults: Mapping[str, Fault]) -> None:
    """Record why each source couldn't be audited. The next audit replaces these problems."""
    table = models.Problem
    problems.clear(db, of_site(site), table.key.is_(None), table.code != Code.MORE_DAMAGE)
    problems.record(db, (Problem(name, Step.AUDIT, *why, site) for name, why in faults.items()))


def clear_faults(
    db: sa.Connection, site: str, sources: Iterable[str], codes: Collection[Code]
) -> None:
    """Clear the problems of a failed audit whose cause is known to be gone."""
    theirs = problems.matching(sources, site=site, step=Step.AUDIT)
    problems.clear(db, theirs, models.Problem.key.is_(None), models.Problem.code.in_(codes))


def finish(db: sa.Connection, audit: Audit) -> None:
    """Finish the audit. Its findings replace those of the previous audit."""
    _lock_findings(db, audit.site)
    earlier = sa.select(tables.Audit.id).where(tables.Audit.site == audit.site)
    recent = earlier.where(tables.Audit.finished_at > sa.func.now() - REPAIRS_LISTED_FOR)
    kept = sa.and_(Finding.repaired, Finding.flaw.in_(DAMAGE), Finding.audit_id.in_(recent))
    db.execute(
        sa.delete(Finding).where(Finding.audit_id.in_(earlier), Finding.audit_id != audit.id, ~kept)
    )
    count(db, audit)
    audits.update(db, audit.id, finished_at=sa.func.clock_timestamp())
    # A store of volumes may already have a second, good copy.
    _mark_fixed(db, audit, _is_fixed(audit.site))
    _record_problems(db, audit)
    _end_acknowledgements(db, audit)


def _end_acknowledgements(db: sa.Connection, audit: Audit) -> None:
    its = Acknowledgement
    acknowledgements.end(db, its.step == Step.AUDIT, its.site == audit.site, its.key.is_not(None))


def _record_problems(db: sa.Connection, audit: Audit) -> None:
    """Turn findings into problems. A problem that was already known keeps its row and its date."""
    # A nested loop would scan the problems again for each finding, while their table grows.
    db.execute(sa.text("SET LOCAL enable_nestloop = off"))
    table = models.Problem
    standing = (Finding.audit_id == audit.id, ~Finding.repaired, Finding.source.is_not(None))
    code = sa.func.coalesce(sa.cast(Finding.code, sa.Text), sa.cast(Finding.flaw, sa.Text))
    unchanged = sa.cast(table.code, sa.Text) == code
    same = (table.source == Finding.source, table.key == Finding.name, unchanged)
    problems.clear(db, of_site(audit.site), ~sa.exists().where(*standing, *same))
    ordered = sa.select(Finding.id).where(*standing).order_by(Finding.name).correlate(None)
    others = (Flaw.TOO_OPEN, Flaw.UNREADABLE, Flaw.SUPERSEDED)
    bounded = [(ordered.where(Finding.flaw.in_(DAMAGE)), MOST_DAMAGED)]
    bounded += [(ordered.where(Finding.flaw == flaw), MOST_OTHERS) for flaw in others]
    listed = sa.or_(
        Finding.flaw == Flaw.RECEIPT,
        *(Finding.id.in_(kind.limit(most)) for kind, most in bounded),
        Finding.id.in_(ordered.where(Finding.flaw == Flaw.UNKNOWN).limit(MOST_UNKNOWN)),
    )
    new = (~sa.exists().where(of_site(audit.site), *same), listed)
    query = sa.select(*_FIELDS).where(*standing, *new).execution_options(yield_per=_PAGE)
    with db.execute(query) as rows:
        for page in rows.partitions():
            problems.record(db, (Found(*row).problem(audit.site) for row in page))
    db.execute(sa.text("SET LOCAL enable_nestloop = DEFAULT"))
    rest = (kind.with_only_columns(Finding.source).offset(most) for kind, most in bounded)
    sources = list(filter(None, db.scalars(sa.union(*rest))))
    problems.record(
        db, (Problem(source, Step.AUDIT, Code.MORE_DAMAGE, _MORE, audit.site) for source in sources)
    )


def note_repaired(db: sa.Connection, site: str, volume_id: int | None = None) -> None:
    """Clear the findings that are fixed by newly verified revisions: the volume's, or any."""
    _lock_findings(db, site)
    audit = audits.latest(db, site, finished=True)
    if not audit or audit.repaired >= audit.missing + audit.corrupt:
        return
    which = [_is_fixed(site)]
    if volume_id is not None:
        keys = sa.select(Revision.key).join(Member, Member.revision_id == Revision.id)
        which.append(Finding.name.in_(keys.where(Member.volume_id == volume_id)))
    _mark_fixed(db, audit, *which)
    _clear_overflow(db, audits.get(db, audit.id))


def note_closed(db: sa.Connection, site: str, paths: Collection[bytes]) -> None:
    """Clear the findings about these paths in the store, which are no longer too open."""
    if paths and (audit := audits.latest(db, site, finished=True)) and audit.too_open:
        _lock_findings(db, site)
        _mark_fixed(db, audit, Finding.flaw == Flaw.TOO_OPEN, Finding.name == any_key(paths))
        _clear_overflow(db, audit)


def note_all_closed(db: sa.Connection, audit: Audit, source: str) -> None:
    """Clear all of the source's "too open" findings, including those that a person fixed."""
    _lock_findings(db, audit.site)
    _mark_fixed(db, audit, Finding.flaw == Flaw.TOO_OPEN, Finding.source == source)
    _clear_overflow(db, audit)


def _clear_overflow(db: sa.Connection, audit: Audit) -> None:
    """Clear the "more than is listed" problem, once the findings behind it are fixed."""
    still_open = audit.too_open > MOST_OTHERS and sources_with(db, audit, Flaw.TOO_OPEN)
    lasting = max(audit.unreadable, audit.superseded) > MOST_OTHERS
    if not (audit.damaged > 0 or still_open or lasting):
        problems.clear(db, of_site(audit.site), models.Problem.code == Code.MORE_DAMAGE)


def note_shown(db: sa.Connection, source: str, site: str, folders: Collection[bytes]) -> None:
    """Clear the findings about these shots, which have appeared at the site with new records."""
    note_repaired(db, site)
    if (audit := audits.latest(db, site, finished=True)) and audit.receipts:
        paths = [path_of(source, folder) for folder in folders]
        _mark_fixed(db, audit, Finding.flaw == Flaw.RECEIPT, Finding.name == any_key(paths))


def path_of(source: str, folder: bytes) -> bytes:
    """The name of a finding about a shot's record."""
    return f"{source}/".encode() + folder


def bad_records(db: sa.Connection, audit: Audit) -> dict[str, list[bytes]]:
    """For each source, the folders of the shots whose records are missing or damaged."""
    folders: dict[str, list[bytes]] = {}
    which = (Finding.flaw == Flaw.RECEIPT, Finding.replica_id.is_(None), ~Finding.repaired)
    for found in read(db, audit.id, *which):
        folders.setdefault(found.source or "", []).append(found.name.partition(b"/")[2])
    return folders


def note_receipt_written(db: sa.Connection, audit: Audit, replica_id: int) -> None:
    _lock_findings(db, audit.site)
    _mark_fixed(db, audit, Finding.flaw == Flaw.RECEIPT, Finding.replica_id == replica_id)


def bad_receipts(db: sa.Connection, audit: Audit) -> list[int]:
    """The ids of the replicas whose receipts are missing or damaged."""
    query = sa.select(Finding.replica_id).where(Finding.audit_id == audit.id, ~Finding.repaired)
    found = db.scalars(query.where(Finding.flaw == Flaw.RECEIPT).distinct())
    return sorted(filter(None, found))


def sources_with(db: sa.Connection, audit: Audit, *flaws: Flaw) -> list[str]:
    query = sa.select(Finding.source).where(Finding.audit_id == audit.id, ~Finding.repaired)
    return sorted(filter(None, db.scalars(query.where(Finding.flaw.in_(flaws)).distinct())))


def _lock_findings(db: sa.Connection, site: str) -> None:
    """Lock the site's findings, so that an audit and a repair that end together see each other.

    Take it after the lock on a campaign, never before.
    """
    lock(db, f"findings {site}")


def _is_fixed(site: str) -> sa.ColumnElement[bool]:
    """Whether the site has the revision again, has the key's newest one, or needs neither."""
    damaged = sa.exists().where(
        Exception_.replica_id == Finding.replica_id,
        Exception_.revision_id == Finding.revision_id,
        Exception_.damaged,
    )
    present = sa.select(Revision.id).where(holdings.verified_at(site)).correlate(Finding)
    again = present.where(Revision.id == Finding.revision_id)
    newest = present.where(
        Revision.source == Finding.source, Revision.key == Finding.name, Revision.current
    )
    return Finding.flaw.in_(DAMAGE) & (~damaged | again.exists() | newest.exists())


def _mark_fixed(db: sa.Connection, audit: Audit, *which: sa.ColumnElement[bool]) -> None:
    table = tables.Audit
    ids = sa.select(Finding.id).where(Finding.audit_id == audit.id, ~Finding.repaired, *which)
    page = Finding.id.in_(ids.limit(_PAGE).correlate(None))
    change = sa.update(Finding).where(page).values(repaired=True).returning(*_FIELDS)
    while fixed := [Found(*row) for row in db.execute(change)]:
        handles = (found.problem(audit.site).handle for found in fixed)
        problems.clear(db, problems.matching(handles=handles))
        _end_acknowledgements(db, audit)
        repaired = sum(found.flaw in DAMAGE for found in fixed)
        audits.update(db, audit.id, repaired=table.repaired + repaired)
