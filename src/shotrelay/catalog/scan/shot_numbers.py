"""Gives revisions the shot numbers that their layout didn't find when they were scanned.

A volume's manifest can't change, so a number may only be added, and a campaign must stay.
"""

import sqlalchemy as sa

from shotrelay import text
from shotrelay.catalog.database import copy_rows, lock
from shotrelay.catalog.models import Revision, Shot, Source
from shotrelay.catalog.prefixes import is_folder
from shotrelay.catalog.totals import coverage
from shotrelay.domain.layouts import LAYOUTS, NO_CAMPAIGN, Layout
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


def change_layout(db: sa.Connection, source: str, old: str, new: str) -> None:
    """Refuses a layout that would read the scanned keys differently, except for added shots."""
    layout, its = LAYOUTS.get(new), Revision.source == source
    refusal = f"sources.{source}.layout: the catalog has this source's files with the layout {old}"
    advice = "change it back, or give the source a new name and adopt its copies"
    in_folders = sa.exists().where(Shot.source == source, is_folder(Shot.name))
    in_campaigns = sa.exists().where(its, Revision.current, Revision.campaign != NO_CAMPAIGN)
    if not (layout and layout.has_shots_anywhere):
        raise UsageError(f"{refusal}; {advice}")
    if db.scalar(sa.select(in_folders | in_campaigns)):
        raise UsageError(f"{refusal}, which found campaigns or shot folders in it; {advice}")
    if db.scalar(sa.select(sa.exists().where(its, Revision.current, Revision.shot.is_not(None)))):
        # `get` finds added numbers only in the volumes that had none.
        files = sa.select(Revision.key, Revision.shot).where(its, Revision.current)
        for key, shot in db.execute(files.execution_options(yield_per=_AT_ONCE)):
            if layout.place(key).shot != shot:
                raise UsageError(
                    f"{refusal}, which reads {text.printable(key)} differently; {advice}"
                )
    db.execute(sa.update(Source).where(Source.name == source).values(layout=new, renumber=True))


def fill_in(db: sa.Connection, source: str, layout: Layout) -> int:
    """Returns how many revisions got a shot or a diagnostic."""
    due = (Source.name == source, Source.renumber)
    if not db.scalar(sa.select(sa.exists().where(*due))):
        return 0
    lock(db, f"changes {source}")
    db.execute(sa.update(Source).where(*due).values(renumber=False))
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
