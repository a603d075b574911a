"""Records that the chosen copies go."""

from collections.abc import Collection
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from shotrelay.catalog import models
from shotrelay.catalog.database import any_of
from shotrelay.catalog.delivery import holdings, replicas
from shotrelay.catalog.models import (
    EscapedPath,
    Exception_,
    Kind,
    Member,
    Plan,
    Replica,
    Revision,
    Shot,
    ShotCopy,
    Volume,
)
from shotrelay.catalog.models.audit import Finding
from shotrelay.catalog.models.upkeep import Removal
from shotrelay.catalog.plan import plans, rules
from shotrelay.catalog.prefixes import below, is_folder
from shotrelay.catalog.problems import problems
from shotrelay.catalog.remove import removals, tables
from shotrelay.catalog.remove.choice import Choice
from shotrelay.catalog.remove.tables import GOING, IS_GOING, IS_REFUSED
from shotrelay.catalog.totals import coverage
from shotrelay.domain.selection import Selection


def stop_deliveries(choice: Choice, selection: Selection) -> None:
    """Cancels the volumes that would bring selected files to the site."""
    coming = holdings.members(choice.site, Replica.id).join(Volume, Volume.id == Member.volume_id)
    coming = coming.where(holdings.ON_ITS_WAY, Volume.source == choice.source)
    if ids := choice.db.scalars(coming.where(rules.matches(selection)).distinct()).all():
        plans.mark_outdated(choice.db, Plan.source == choice.source)
        replicas.cancel(choice.db, "its files were evicted there", ids)


def record(choice: Choice) -> None:
    """From now on the copies that were not refused no longer count, and wait to be deleted."""
    db, site = choice.db, choice.site
    db.execute(sa.delete(tables.going).where(IS_REFUSED))
    each = sa.select(GOING.replica_id, sa.func.array_agg(GOING.revision_id))
    each = each.add_columns(sa.literal(not choice.takes_whole_keys)).group_by(GOING.replica_id)
    db.execute(sa.insert(Removal).from_select(["replica_id", "revision_ids", "pruned"], each))
    touched = db.scalars(sa.select(GOING.replica_id).distinct()).all()
    staying = holdings.held(site, Replica.id).where(Replica.id == any_of(touched), ~IS_GOING)
    partly = db.scalars(staying.distinct()).all()
    if choice.takes_whole_keys:
        _forget_keys(choice)
    _record_parts(choice, partly)
    whole = Replica.id == any_of(set(touched) - set(partly))
    removals.record_whole(db, choice.source, removals.REMOVED, whole)
    campaigns = sa.select(Volume.campaign).join(Replica).where(Replica.id == any_of(partly))
    coverage.outdate_campaigns(db, choice.source, db.scalars(campaigns.distinct()).all())


def _record_parts(choice: Choice, ids: Collection[int]) -> None:
    theirs = GOING.replica_id == any_of(ids)
    values = map(sa.literal, removals.EVICTED.values())
    rows = sa.select(GOING.replica_id, GOING.revision_id, *values).where(theirs)
    new = insert(Exception_).from_select(["replica_id", "revision_id", *removals.EVICTED], rows)
    choice.db.execute(new.on_conflict_do_update("exception_pk", set_=removals.EVICTED))
    its = (Finding.replica_id == GOING.replica_id, Finding.revision_id == GOING.revision_id)
    choice.db.execute(sa.delete(Finding).where(theirs, *its))
    left = holdings.copies(
        Replica.id, sa.func.count(), sa.func.sum(Revision.size), unproven_too=True
    )
    left = left.join(Revision, Revision.id == Member.revision_id).group_by(Replica.id)
    left = left.where(Replica.id == any_of(ids), Revision.kind != Kind.DIRECTORY)
    id, files, size = left.subquery().c
    counts = sa.update(Replica).where(Replica.id == any_of(ids))
    choice.db.execute(counts.values(_keeping(0, 0)))
    choice.db.execute(counts.where(Replica.id == id).values(_keeping(files, size)))


def _keeping(files: Any, size: Any) -> dict[Any, Any]:
    return {
        Replica.verified_files: files,
        Replica.verified_bytes: size,
        Replica.removed_files: Replica.removed_files + Replica.verified_files - files,
        Replica.removed_bytes: Replica.removed_bytes + Replica.verified_bytes - size,
    }


def _forget_keys(choice: Choice) -> None:
    keys, here = sa.select(GOING.key), {"source": choice.source, "site": choice.site}
    choice.db.execute(sa.delete(EscapedPath).filter_by(**here).where(EscapedPath.key.in_(keys)))
    at_site = problems.matching([choice.source], site=choice.site)
    problems.clear(choice.db, at_site, models.Problem.key.in_(keys))
    held = (
        sa.select(Shot.id)
        .join(ShotCopy)
        .where(Shot.source == choice.source, ShotCopy.site == choice.site)
    )
    numbers = sa.select(Revision.shot).where(Revision.id.in_(sa.select(GOING.revision_id)))
    if choice.db.scalar(sa.select(held.where(is_folder(Shot.name)).exists())):
        choice.db.execute(sa.text("CREATE INDEX ON going (key)"))
    first = sa.select(GOING.key).where(below(GOING.key, Shot.name)).limit(1).correlate(Shot)
    gone = sa.case(
        (is_folder(Shot.name), first.scalar_subquery().is_not(None)),
        else_=Shot.number.in_(numbers),
    )
    theirs = ShotCopy.shot_id.in_(held.where(gone).correlate(None))
    choice.db.execute(sa.delete(ShotCopy).where(ShotCopy.site == choice.site, theirs))
