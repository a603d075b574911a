"""Which shots a live plan delivers."""

from datetime import timedelta

import sqlalchemy as sa

from shotrelay.catalog.delivery import shots
from shotrelay.catalog.models import Plan, Problem, Replica, Revision, Shot, Site, Volume, Work
from shotrelay.catalog.models.monitoring import PlanRun
from shotrelay.catalog.prefixes import below, below_any
from shotrelay.catalog.problems import problems
from shotrelay.catalog.scan import listing
from shotrelay.codes import Code
from shotrelay.domain.shot_completion import LIVE_FOR

FIRST_RETRY = timedelta(minutes=2)
"""The wait after a plan failed to deliver a shot. The total wait doubles with each further try."""
_LATEST_REVISIONS = 50_000


def _unclaimed(source: str) -> list[sa.ColumnElement[bool]]:
    at_work = sa.exists().where(
        Volume.plan_id == Plan.id, Replica.volume_id == Volume.id, Replica.finished_at.is_(None)
    )
    wait = sa.func.greatest(FIRST_RETRY, Plan.created_at - Shot.found_at)
    has_time = sa.or_(at_work.correlate(Plan), Plan.created_at + wait > sa.func.now())
    return [
        sa.and_(Shot.source == source, Shot.live, Shot.waiting.is_(None)),
        Shot.found_at > sa.func.now() - LIVE_FOR,
        ~sa.exists().where(Plan.id == Shot.plan_id, has_time),
    ]


def unclaimed(db: sa.Connection, source: str) -> set[tuple[int, int | None]]:
    """The id and sequence number of each complete shot that needs a live plan."""
    query = sa.select(Shot.id, Shot.sequence).where(*_unclaimed(source))
    return {(shot, sequence) for shot, sequence in db.execute(query)}


def plan_of(db: sa.Connection, source: str, holder: str) -> int | None:
    """The holder's unfinished live plan. A task's second try continues with it."""
    query = sa.select(Plan.id).join(PlanRun, PlanRun.plan_id == Plan.id)
    mine = (Plan.source == source, Plan.work == Work.LIVE, ~Plan.finished, PlanRun.holder == holder)
    return db.scalar(query.where(*mine).limit(1))


def ready_spools(db: sa.Connection) -> dict[str, int]:
    """The spool size of each site that passed a check in the last two days."""
    lately = Site.ready_at > sa.func.now() - timedelta(days=2)
    return dict(db.execute(sa.select(Site.name, Site.spool_bytes).where(lately)).all())


def claim(db: sa.Connection, source: str, plan_id: int) -> None:
    """Gives the unclaimed shots to the plan, and clears the problems of earlier tries."""
    earlier = sa.select(Shot.plan_id).where(*_unclaimed(source))
    problems.clear(db, Problem.plan_id.in_(earlier))
    db.execute(sa.update(Shot).where(*_unclaimed(source)).values(plan_id=plan_id))


def conclude(db: sa.Connection, plan_id: int) -> None:
    delivered = (Shot.plan_id == plan_id, Shot.waiting.is_(None))
    db.execute(sa.update(Shot).where(*delivered).values(live=False))


def files_of(db: sa.Connection, source: str, plan_id: int, exact: bool) -> sa.ColumnElement[bool]:
    """Selects the revisions that a live plan delivers: its shots' files, and what they link to."""
    its_own = sa.select(Revision.id).join_from(Shot, Revision, shots.holds_revision(exact))
    # A shot's symlinks may point to files outside any shot. Only the newest ids are searched.
    newest = db.scalar(sa.select(sa.func.max(Revision.id))) or 0
    oldest = sa.extract("epoch", sa.func.now() - timedelta(hours=1)) * 1e6
    loose = sa.select(Revision.id).where(
        *(Revision.id > newest - _LATEST_REVISIONS, Revision.source == source, Revision.current),
        *(Revision.shot.is_(None), Revision.sequence > oldest),
    )
    found_live = sa.select(Shot.sequence).where(Shot.plan_id == plan_id)
    loose = loose.where(Revision.sequence <= sa.any_(found_live.scalar_subquery()))
    if exact:
        # A shot may have no number.
        loose = loose.where(
            ~sa.exists().where(Shot.live, Shot.source == source, below(Revision.key, Shot.name))
        )
    # The names that `Imas.target` gives, for any run of the pulse.
    target = sa.func.convert_to(sa.func.concat("%/_/ids_", Shot.number, "____.%"), "UTF8")
    targets = sa.select(Revision.id).where(
        *(Shot.plan_id == plan_id, Revision.source == source, Revision.current),
        *(Revision.shot == Shot.number, Revision.key.op("LIKE", is_comparison=True)(target)),
    )
    ids = sa.union(its_own.where(Shot.plan_id == plan_id), loose, targets)
    return Revision.id.in_(sa.select(ids.subquery().c[0]))


def unfinished(db: sa.Connection, source: str) -> list[bytes]:
    """The names of the incomplete shots that changed recently."""
    pending = (Shot.waiting.is_not(None), Shot.changed_at > sa.func.now() - LIVE_FOR)
    query = sa.select(Shot.name).where(Shot.source == source, *pending)
    return list(db.scalars(query.order_by(Shot.changed_at.desc()).limit(1000)))


def latest_keys(db: sa.Connection, source: str, count: int) -> list[bytes]:
    """The files of the shots that were completed last, in a layout without shot folders."""
    done = sa.select(Shot.number).where(Shot.source == source, Shot.completed_at.is_not(None))
    numbers = db.scalars(done.order_by(Shot.completed_at.desc()).limit(count)).all()
    its = (Revision.source == source, Revision.current, Revision.shot.in_(numbers))
    return list(db.scalars(sa.select(Revision.key).where(*its)))


def knows(db: sa.Connection, source: str, folder: bytes) -> bool:
    """Whether a scan has found anything in the folder."""
    here = (Revision.source == source, Revision.current, below_any(Revision.key, [folder]))
    return bool(db.scalar(sa.select(sa.exists().where(*here))))


def clear_link_problems(db: sa.Connection, source: str) -> None:
    """Clears the `link_outside` problems of the keys that this connection has just listed."""
    listed = Problem.key.in_(sa.select(listing.LISTING.c.key))
    problems.clear(db, problems.matching([source], code=Code.LINK_OUTSIDE), listed)


def clear_empty_problem(db: sa.Connection, source: str, *, blocking_too: bool) -> None:
    """Clears the problem which says that the source is empty."""
    which = sa.true() if blocking_too else ~problems.BLOCKING
    problems.clear(db, problems.matching([source], code=Code.SOURCE_EMPTY), which)
