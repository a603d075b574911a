"""Gives known revisions the shots that a new layout, or a new version, finds in their keys.

A key keeps its campaign, since that is part of the paths in a store of volumes.
"""

from collections import defaultdict

import sqlalchemy as sa

from shotrelay import text
from shotrelay.catalog.database import copy_rows, lock
from shotrelay.catalog.delivery import holdings
from shotrelay.catalog.models import Exception_, Replica, Revision, Shot, ShotCopy, Source, Volume
from shotrelay.catalog.plan import rules
from shotrelay.catalog.totals import coverage
from shotrelay.domain.layouts import LAYOUTS, Layout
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


def check_change(source: str, old: str, new: str) -> None:
    """Refuses a new layout for a scanned source, unless a store can do without its old shots."""
    if not (new in LAYOUTS and LAYOUTS[new].has_shots_anywhere):
        raise UsageError(
            f"sources.{source}.layout: the catalog has this source's files with the layout {old}; "
            "change it back, or give the source a new name. A directory of files can then be "
            "adopted"
        )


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
    by_shots = [rule for rule in rules.of_source(db, source) if rule.selection.names_shots]
    files = sa.select(Revision.key, Revision.shot).where(Revision.source == source)
    for key, shot in db.execute(files.execution_options(yield_per=_AT_ONCE)) if by_shots else ():
        if layout.place(key).shot != shot:
            raise UsageError(
                f"sources.{source}.layout: rule {by_shots[0].id} selects shots by their old "
                f"numbers, and {text.printable(key)} gets another. Run `shotrelay rules drop "
                f"{by_shots[0].id}`, and request it again after the next sync"
            )


def dropped_keys(db: sa.Connection, source: str) -> dict[str, dict[str, list[bytes]]]:
    """For each site and each of its volumes, the keys that the store doesn't show any more."""
    gone = (Exception_.replica_id == Replica.id) & ~Exception_.damaged
    query = (
        sa.select(Replica.site, Volume.name, Revision.key)
        .join_from(Replica, Volume)
        .outerjoin(Exception_, gone)
        .outerjoin(Revision, Revision.id == Exception_.revision_id)
        .where(Volume.source == source, holdings.VERIFIED)
    )
    found = defaultdict[str, dict[str, list[bytes]]](dict)
    for site, volume, key in db.execute(query):
        found[site].setdefault(volume, []).extend(filter(None, [key]))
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
