"""A replica is one volume at one site. It goes from admitted to verified, failed or cancelled."""

import functools
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert
from sqlalchemy.orm import aliased

from shotrelay.catalog import models
from shotrelay.catalog.audit import findings
from shotrelay.catalog.database import any_of, number_array, records
from shotrelay.catalog.delivery import admission, holdings, leases
from shotrelay.catalog.delivery.leases import Lease
from shotrelay.catalog.models import (
    EscapedPath,
    Exception_,
    Kind,
    Member,
    Plan,
    Revision,
    Site,
    State,
    Step,
    Volume,
    Work,
)
from shotrelay.catalog.problems import problems
from shotrelay.catalog.problems.problems import Problem
from shotrelay.catalog.totals import coverage
from shotrelay.codes import Code, Fault
from shotrelay.config import Config
from shotrelay.errors import ShotrelayError
from shotrelay.text import printable

_TABLE = models.Replica
_HIDDEN = "it has arrived, and waits for the rest of its shot"
_KEPT = "it was moved here as a superseded file"
_NOW = sa.func.clock_timestamp()
_UNFINISHED = _TABLE.finished_at.is_(None)


@dataclass(frozen=True)
class Replica:
    """A replica's row, with what the steps need to know about its volume and plan."""

    id: int
    site: str
    upstream: str | None
    publishes: bool
    state: State
    code: Code | None
    reason: str | None
    failed_step: Step | None
    volume_id: int
    volume: str
    source: str
    campaign: str
    files: int
    size: int
    image_size: int
    from_store: bool
    downloaded: bool
    oversized: bool
    layout_hash: str | None
    manifest_hash: str | None
    plan_id: int
    priority: int
    work: Work
    node: str
    upstream_node: str
    reused: int
    superseded: bool

    @property
    def staged(self) -> bool:
        return self.downloaded and not self.from_store

    @property
    def multi_node_sites(self) -> list[str]:
        """The sites that its next step uses, if they have several nodes."""
        ends = [(self.site, self.node)]
        if self.upstream and self.state == State.ADMITTED:
            ends.append((self.upstream, self.upstream_node))
        return [site for site, node in ends if node]

    @property
    def steps_left(self) -> list[Step]:
        """The steps that still apply to this replica, in order. Nothing else decides this."""
        steps = []
        if self.state == State.ADMITTED and self.upstream:
            steps = [Step.TRANSFER]
        elif self.state == State.ADMITTED:
            steps = [Step.STAGE, Step.PACK] if self.staged else [Step.PACK]
        if self.publishes and self.state in (State.ADMITTED, State.SPOOLED):
            steps.append(Step.PUBLISH)
        return steps

    @property
    def fault(self) -> Fault | None:
        """Why its last try failed, if it did."""
        return Fault(self.code, self.reason) if self.code and self.reason else None

    def problem(
        self, step: Step, fault: Fault, key: bytes | None = None, retryable: bool = False
    ) -> Problem:
        return Problem(
            self.source,
            step,
            *fault,
            self.site,
            key,
            self.volume,
            self.plan_id,
            retryable=retryable,
        )


def get(db: sa.Connection, replica_id: int) -> Replica:
    if not (found := records(db, Replica, _by_id(), id=replica_id)):
        raise ShotrelayError(f"the catalog has no replica {replica_id}: run the source's sync")
    return found[0]


@functools.cache
def _by_id() -> sa.Executable:
    """Steps ask so often that building it each time would slow a sync of small files."""
    sender = aliased(_TABLE)
    there = sa.and_(sender.volume_id == _TABLE.volume_id, sender.site == _TABLE.upstream)
    return (
        sa.select(
            *(_TABLE.id, _TABLE.site, _TABLE.upstream, _TABLE.publishes, _TABLE.state),
            *(_TABLE.code, _TABLE.reason, _TABLE.failed_step),
            *(Volume.id, Volume.name, Volume.source),
            *(Volume.campaign, Volume.files, Volume.size, Volume.image_size, Volume.from_store),
            *(Volume.downloaded, Volume.oversized, Volume.layout_hash, Volume.manifest_hash),
            *(Plan.id, Plan.priority, Plan.work),
            *(
                _TABLE.node,
                sa.func.coalesce(sender.node, ""),
                Volume.reused_bytes,
                Volume.superseded,
            ),
        )
        .join_from(_TABLE, Volume)
        .join(Plan)
        .outerjoin(sender, there)
        .where(_TABLE.id == sa.bindparam("id"))
    )


def hops(db: sa.Connection, volume_id: int) -> list[tuple[str, str]]:
    """The links that the volume has yet to cross, as senders and receivers."""
    query = sa.select(_TABLE.upstream, _TABLE.site).where(
        _TABLE.volume_id == volume_id, _TABLE.upstream.is_not(None), _UNFINISHED
    )
    return [(str(sender), receiver) for sender, receiver in db.execute(query)]


def destinations(db: sa.Connection, volume_id: int) -> dict[str, str]:
    """The sites that have yet to publish the volume, each with its node."""
    query = sa.select(_TABLE.site, _TABLE.node).where(_TABLE.volume_id == volume_id)
    return dict(db.execute(query.where(holdings.ON_ITS_WAY)).all())


class Upstream(NamedTuple):
    """The replica that another takes its volume from."""

    id: int
    is_first: bool
    spooled: bool
    passes_on: bool
    idle_seconds: float
    """For how long no step has worked on it."""


def upstream(db: sa.Connection, replica: Replica) -> Upstream:
    idle = sa.func.coalesce(sa.extract("epoch", _NOW - _TABLE.lease_until), 0)
    query = sa.select(
        *(_TABLE.id, _TABLE.upstream.is_(None), _TABLE.spooled_at.is_not(None)),
        *(_TABLE.passes_on, sa.cast(idle, sa.Float)),
    ).where(_TABLE.volume_id == replica.volume_id, _TABLE.site == replica.upstream)
    return records(db, Upstream, query)[0]


def record_layout(
    db: sa.Connection, lease: Lease, replica: Replica, hash: str | None, reused: int
) -> None:
    """Records under which layout the volume travels. No site passes on an earlier one."""
    leases.renew(db, lease)
    db.execute(sa.update(Volume).filter_by(id=replica.volume_id).values(reused_bytes=reused))
    other = (Volume.id == replica.volume_id, Volume.layout_hash.is_distinct_from(hash))
    if db.execute(sa.update(Volume).where(*other).values(layout_hash=hash)).rowcount:
        theirs = (_TABLE.volume_id == replica.volume_id, _TABLE.passes_on)
        db.execute(sa.update(_TABLE).where(*theirs).values(passes_on=False))


def _problems_of(replica: Replica) -> sa.ColumnElement[bool]:
    return (models.Problem.source == replica.source) & (models.Problem.volume == replica.volume)


def changed_files(replica: Replica) -> sa.ColumnElement[bool]:
    """Selects the problems of the files that changed or vanished while the volume was made."""
    return _problems_of(replica) & models.Problem.code.in_([Code.CHANGED, Code.GONE])


def left_out(replica: Replica, step: Step) -> sa.ColumnElement[bool]:
    """Selects the problems that this step had with the volume's files."""
    return _problems_of(replica) & (models.Problem.step == step)


def record_spooled(db: sa.Connection, lease: Lease, replica: Replica, sent_bytes: int = 0) -> None:
    leases.update(
        db,
        lease,
        state=State.SPOOLED,
        spooled_at=_NOW,
        finished_at=None if replica.publishes else _NOW,
        sent_bytes=sent_bytes,
        code=None,
        reason=None,
        failed_step=None,
    )


def record_verified(
    db: sa.Connection,
    lease: Lease,
    replica: Replica,
    failed: Mapping[int, Fault],
    escaped: Mapping[bytes, bytes],
    hidden: Collection[int] = (),
    kept: Collection[int] = (),
) -> None:
    """Records that the site has hashed and durably stored all but the `failed` revisions.

    The `hidden` ones do not count as verified until their shots are revealed. The `kept` ones
    came as superseded.
    """
    # Lock the replica before the campaign, as dropping a rule does, to avoid a deadlock.
    leases.renew(db, lease)
    needed = Revision.current & Revision.gone_at.is_(None)
    absent, found = [], []
    for revision, key, is_needed in db.execute(
        sa.select(Revision.id, Revision.key, needed).where(Revision.id == any_of(failed))
    ):
        fault = failed[revision]
        absent.append({"revision_id": revision, "reason": printable(fault.reason)})
        # It is no problem if a revision arrives after its successor.
        if is_needed or fault.code != Code.LATE:
            retryable = fault.code not in (Code.LATE, Code.OBSTRUCTED)
            found.append(replica.problem(Step.PUBLISH, fault, key, retryable))
    if absent:
        db.execute(insert(Exception_).values(replica_id=replica.id), absent)
    problems.record(db, found)
    for ids, flag, reason in ((hidden, "hidden", _HIDDEN), (kept, "kept", _KEPT)):
        if ids:
            each = sa.func.unnest(number_array(ids)).column_valued()
            rows = sa.select(sa.literal(replica.id), each, sa.literal(reason), sa.true())
            new = insert(Exception_).from_select(
                ["replica_id", "revision_id", "reason", flag], rows
            )
            db.execute(new.on_conflict_do_nothing())
    placed = holdings.copies(Revision.key).join(Revision, Revision.id == Member.revision_id)
    record_escaped(db, replica.source, replica.site, escaped, placed.where(_TABLE.id == replica.id))
    files, size = replica.files, replica.size
    if failed or hidden or kept:
        files, size = db.execute(
            holdings.copies(sa.func.count(), sa.func.coalesce(sa.func.sum(Revision.size), 0))
            .join(Revision, Revision.id == Member.revision_id)
            .where(_TABLE.id == replica.id, Revision.kind != Kind.DIRECTORY)
        ).one()
    coverage.add(db, replica.source, replica.campaign, replica.site, replica.id)
    leases.update(
        db,
        lease,
        state=State.VERIFIED,
        finished_at=_NOW,
        verified_files=files,
        verified_bytes=size,
        code=None,
        reason=None,
        failed_step=None,
    )
    findings.note_repaired(db, replica.site, replica.volume_id)


def keys_of(revisions: Iterable[int]) -> sa.Select[bytes]:
    return sa.select(Revision.key).where(Revision.id == any_of(revisions))


def record_escaped(
    db: sa.Connection,
    source: str,
    site: str,
    paths: Mapping[bytes, bytes],
    placed: sa.Select[bytes],
) -> None:
    """Records the `paths` that differ from their keys. The other `placed` keys are their paths."""
    here = (EscapedPath.source == source, EscapedPath.site == site)
    if db.scalar(sa.select(sa.exists().where(*here))):
        db.execute(sa.delete(EscapedPath).where(*here, EscapedPath.key.in_(placed)))
    if paths:
        new = insert(EscapedPath).values(source=source, site=site)
        db.execute(
            new.on_conflict_do_update("escaped_path_pk", set_={"path": new.excluded.path}),
            [{"key": key, "path": path} for key, path in paths.items()],
        )


def record_fault(db: sa.Connection, lease: Lease, step: Step, fault: Fault) -> None:
    """Records why a try failed. A later try that succeeds clears it."""
    leases.update(db, lease, code=fault.code, reason=printable(fault.reason), failed_step=step)


def fail(
    db: sa.Connection, lease: Lease, replica: Replica, fault: Fault, *, damaged: bool = False
) -> None:
    """Marks the replica as failed, with all replicas that depend on it. The next plan tries again.

    `damaged` says that only this volume's data was bad, and that the site itself works.
    """
    admission.lock_admission(db)
    reason = printable(fault.reason)
    leases.update(db, lease, state=State.FAILED, code=fault.code, reason=reason, finished_at=_NOW)
    step = replica.failed_step or replica.steps_left[0]
    problems.record(db, [replica.problem(step, fault, retryable=damaged)])
    if damaged:
        leases.update(db, lease, spooled_at=None, failed_step=None)
    elif replica.failed_step:
        db.execute(sa.update(Site).where(Site.name == replica.site).values(ready_at=None))
        # The waiting replicas would fail in the same way, after being packed for nothing.
        _end(db, State.FAILED, reason, *_next_in_line(replica, step), code=fault.code)
    _end_what_is_cut_off(db, State.FAILED)


def _next_in_line(replica: Replica, step: Step) -> list[sa.ColumnElement[bool]]:
    volumes = sa.select(Volume.id).where(Volume.plan_id == replica.plan_id)
    same = [_TABLE.site == replica.site, _TABLE.volume_id.in_(volumes)]
    same.append(_TABLE.state == State.PLANNED)
    if step == Step.PUBLISH:
        return [*same, ~awaited_downstream()]
    return [*same, _TABLE.upstream.is_not_distinct_from(replica.upstream)]


def cancel_empty(db: sa.Connection, lease: Lease, replica: Replica) -> None:
    admission.lock_admission(db)
    leases.renew(db, lease)
    cancel_volumes(db, "no file was left to pack", Volume.id == replica.volume_id)


def cancel_volumes(db: sa.Connection, reason: str, which: sa.ColumnElement[bool]) -> None:
    admission.lock_admission(db)
    _end(db, State.CANCELLED, reason, _TABLE.volume_id.in_(sa.select(Volume.id).where(which)))


def cancel_other_sources(db: sa.Connection, configured: Collection[str]) -> None:
    unknown = Volume.source.not_in(list(configured))
    cancel_volumes(db, "its source is no longer configured", unknown)


def cancel_other_routes(db: sa.Connection, config: Config) -> None:
    """Cancels the work at sites and on links that the configuration no longer has."""
    hops = sa.select(_TABLE.upstream, _TABLE.site).where(_UNFINISHED).distinct()
    for sender, site in db.execute(hops).all():
        has_link = sender is None or config.link_either_way(sender, site)
        if not (site in config.sites and has_link):
            theirs = sa.select(_TABLE.id).where(_UNFINISHED, _TABLE.site == site)
            theirs = theirs.where(_TABLE.upstream.is_not_distinct_from(sender))
            if site in config.sites:
                theirs = theirs.where(_TABLE.spooled_at.is_(None))
            cancel(db, "its route is no longer configured", db.scalars(theirs).all())


def cancel_site(db: sa.Connection, site: str, reason: str) -> None:
    admission.lock_admission(db)
    from_there = sa.and_(_TABLE.upstream == site, _TABLE.spooled_at.is_(None))
    _end(db, State.CANCELLED, reason, sa.or_(_TABLE.site == site, from_there))
    _end_what_is_cut_off(db, State.CANCELLED)


def cancel(db: sa.Connection, reason: str, replica_ids: Collection[int]) -> None:
    admission.lock_admission(db)
    _end(db, State.CANCELLED, reason, _TABLE.id == any_of(replica_ids))
    _end_what_is_cut_off(db, State.CANCELLED)


def awaited_downstream() -> sa.Exists:
    """Whether the next site on the route still needs the data of a `replica` row."""
    child = aliased(_TABLE)
    return sa.exists().where(
        child.volume_id == _TABLE.volume_id,
        child.upstream == _TABLE.site,
        child.finished_at.is_(None),
        child.spooled_at.is_(None),
    )


def _end_what_is_cut_off(db: sa.Connection, state: State) -> None:
    parent = aliased(_TABLE)
    orphaned = sa.exists().where(
        parent.volume_id == _TABLE.volume_id,
        parent.site == _TABLE.upstream,
        parent.finished_at.is_not(None),
        parent.spooled_at.is_(None),
    )
    lost = "the volume didn't reach the previous site on its route"
    while _end(db, state, lost, orphaned, _TABLE.state.in_([State.PLANNED, State.ADMITTED])):
        pass
    unwanted = "no later site on its route needs the volume any more"
    while _end(db, State.CANCELLED, unwanted, ~_TABLE.publishes, ~awaited_downstream()):
        pass


def _end(
    db: sa.Connection,
    state: State,
    reason: str,
    *which: sa.ColumnElement[bool],
    code: Code = Code.STOPPED,
) -> int:
    """Ends these replicas, and returns their number. Raising the lease stops any step at work."""
    return db.execute(
        sa.update(_TABLE)
        .where(_UNFINISHED, *which)
        .values(state=state, code=code, reason=reason, finished_at=_NOW)
        .values(lease=_TABLE.lease + 1)
        .values(reserved_bytes=sa.case((_TABLE.in_spool, _TABLE.reserved_bytes), else_=0))
    ).rowcount
