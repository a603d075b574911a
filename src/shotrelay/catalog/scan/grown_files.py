"""A file that keeps growing, such as a log, gets a revision for the bytes that it had just now."""

from collections.abc import Iterable

import sqlalchemy as sa

from shotrelay.catalog.database import lock, records
from shotrelay.catalog.delivery.volumes import FILE_COLUMNS, File
from shotrelay.catalog.models import Kind, Problem, Revision
from shotrelay.catalog.plan.plans import Plan
from shotrelay.catalog.sites import ownership
from shotrelay.catalog.totals import coverage
from shotrelay.codes import Code


def changed(db: sa.Connection, plan: Plan) -> list[File]:
    """The files that changed under the plan. One that `record` made has had its chance."""
    keys = sa.select(Problem.key).where(
        Problem.plan_id.in_(plan.same_work()), Problem.code == Code.CHANGED
    )
    query = sa.select(*FILE_COLUMNS).where(
        *(Revision.source == plan.source, Revision.current, Revision.key.in_(keys)),
        *(Revision.kind == Kind.FILE, Revision.blake3.is_(None), Revision.gone_at.is_(None)),
    )
    return records(db, File, query)


def record(db: sa.Connection, source: str, grown: Iterable[tuple[File, bytes]]) -> bool:
    """Each file has the id of the revision that it replaces. Returns whether any was recorded."""
    lock(db, f"changes {source}")
    sequence, campaigns = ownership.advance(db, source), set()
    for file, blake3 in grown:
        old = sa.update(Revision).where(Revision.id == file.id, Revision.current)
        campaign = db.scalar(old.values(current=False).returning(Revision.campaign))
        if campaign is not None:
            values = file._asdict() | {"sequence": sequence, "blake3": blake3}
            values |= {"like_id": values.pop("id"), "source": source, "campaign": campaign}
            db.execute(sa.insert(Revision).values(values))
            campaigns.add(campaign)
    coverage.outdate_campaigns(db, source, campaigns)
    return bool(campaigns)
