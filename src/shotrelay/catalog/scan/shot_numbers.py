"""Gives known revisions the shots that a new layout, or a new version, finds in their keys.

A key keeps its campaign, since that is part of the paths in a store of volumes.
"""

from collections import defaultdict

import sqlalchemy as sa

from shotrelay.catalog.database import copy_rows, lock
from shotrelay.catalog.delivery import holdings
from shotrelay.catalog.models import Exception_, Replica, Revision, Shot, ShotCopy, Source, Volume
from shotrelay.catalog.plan import rules
from shotrelay.catalog.totals import coverage
from shotrelay.domain.layouts import LAYOUTS, Layout
from shotrelay.domain.selection import Selection
from shotrelay.errors import UsageError

_AT_ONCE = 50_000
_TYPES = {"id": "int8", "shot": "int8", "diagnostic": "text"}
_numbers = sa.Table(
    "numbers",
    sa.MetaData(),
    *(sa.Column(name, Revision.__table__.c[name].type) for name in _TYPES),
    prefixes=["TEMPORARY"],
    postgresql_on_commit="DROP",
)


def register(db: sa.Connection, source: str, layout_id: str) -> None:
    """Takes the configured layout, or refuses it, or leaves the change to `fill_in`."""
    known = db.execute(sa.select(Source).where(Source.name == source)).one_or_none()
    if known is None:
        db.execute(sa.insert(Source).values(name=source, layout=layout_id))
        return
    can_change = layout_id in LAYOUTS and LAYOUTS[layout_id].has_shots_anywhere
    # After a rebuild it has files, and so a sequence, before its first scan.
    if known.layout == layout_id or (can_change and known.sequence):
        return
    if known.scanned_at:
        raise UsageError(
            f"sources.{source}.layout: the catalog has this source's files with the layout "
            f"{known.layout}; change it back, or give the source a new name. A directory of files "
            "can then be adopted"
        )
    db.execute(sa.update(Source).where(Source.name == source).values(layout=layout_id))


def old_layout(db: sa.Connection, source: str, layout_id: str) -> str | None:
    """The layout that the catalog has, if it is another."""
    other = (Source.name == source, Source.layout != layout_id)
    return db.scalar(sa.select(Source.layout).where(*other))


def check_ready(db: sa.Connection, source: str, old: str, layout: Layout) -> None:
    """Refuses the change while work or rules depend on the old shots."""
    waits = sa.exists().where(Exception_.replica_id == Replica.id, Exception_.hidden)
    busy = sa.select(Replica.site).join(Volume).where(Volume.source == source)
    if site := db.scalar(busy.where(Replica.finished_at.is_(None) | waits).limit(1)):
        raise UsageError(
            f"sources.{source}.layout: some files are still on their way to {site}. Change the "
            f"layout back to {old}, run `shotrelay sync {source}`, and then change it again"
        )
    for rule in rules.of_source(db, source):
        if part := _part_that_changes(db, source, rule.selection, layout):
            raise UsageError(
                f"sources.{source}.layout: the new layout finds other {part}, so this would select "
                f"other files: {rule}. Run `shotrelay rules drop {rule.id}`, sync, and request the "
                "same files again by their new shots, diagnostics or keys"
            )


def _part_that_changes(
    db: sa.Connection, source: str, selection: Selection, layout: Layout
) -> str | None:
    if "campaigns" in (named := selection.named_parts):
        return "campaigns"
    files = sa.select(Revision.key, Revision.shot, Revision.diagnostic)
    files = files.where(Revision.source == source).execution_options(yield_per=_AT_ONCE)
    for key, shot, diagnostic in db.execute(files) if named - {"keys"} else ():
        place = layout.place(key)
        if "shots" in named and place.shot != shot:
            return "shots"
        if "diagnostics" in named and place.diagnostic != diagnostic:
            return "diagnostics"
    return None


def sites_with_copies(db: sa.Connection, source: str) -> set[str]:
    return set(holdings.sites_with(db, Volume.source == source))


def dropped_keys(db: sa.Connection, source: str, site: str) -> dict[str, list[bytes]]:
    """For each of the site's volumes, the keys that the store doesn't show any more."""
    gone = (Exception_.replica_id == Replica.id) & ~Exception_.damaged
    query = (
        sa.select(Volume.name, Revision.key)
        .join_from(Replica, Volume)
        .outerjoin(Exception_, gone)
        .outerjoin(Revision, Revision.id == Exception_.revision_id)
        .where(Volume.source == source, Replica.site == site, holdings.VERIFIED)
    )
    found = defaultdict[str, list[bytes]](list)
    for volume, key in db.execute(query):
        found[volume].extend(filter(None, [key]))
    return found


def fill_in(db: sa.Connection, source: str, layout_id: str, layout: Layout) -> int:
    """Changes to the layout for good. Returns how many revisions got another shot or diagnostic."""
    due = (Source.name == source, Source.renumber | (Source.layout != layout_id))
    if not db.scalar(sa.select(sa.exists().where(*due))):
        return 0
    lock(db, f"changes {source}")
    if old_layout(db, source, layout_id):
        old_shots = sa.select(Shot.id).where(Shot.source == source)
        db.execute(sa.delete(ShotCopy).where(ShotCopy.shot_id.in_(old_shots)))
        db.execute(sa.delete(Shot).where(Shot.source == source))
    db.execute(sa.update(Source).where(*due).values(layout=layout_id, renumber=False))
    if not layout.named_shots:
        return 0
    _numbers.create(db, checkfirst=False)
    files = sa.select(Revision.id, Revision.key, Revision.shot, Revision.diagnostic)
    files = files.where(Revision.source == source).execution_options(yield_per=_AT_ONCE)
    for rows in db.execute(files).partitions():
        read = ((id, layout.place(key)[1:], tuple(known)) for id, key, *known in rows)
        copy_rows(db, _numbers, _TYPES, [(id, *new) for id, new, known in read if new != known])
    db.execute(sa.text("ANALYZE numbers"))
    changed = (
        sa.update(Revision)
        .where(Revision.id == _numbers.c.id)
        .values(shot=_numbers.c.shot, diagnostic=_numbers.c.diagnostic)
        .returning(Revision.campaign)
        .cte()
    )
    counts = db.execute(sa.select(changed.c.campaign, sa.func.count()).group_by(changed.c.campaign))
    by_campaign = dict(counts.all())
    coverage.outdate_campaigns(db, source, by_campaign)
    return sum(by_campaign.values())
