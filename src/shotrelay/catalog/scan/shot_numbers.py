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


def check_change(db: sa.Connection, source: str, old: str, new: str) -> None:
    """Refuses a new layout for a scanned source, unless `fill_in` may be able to change to it."""
    if not (new in LAYOUTS and LAYOUTS[new].has_shots_anywhere):
        raise _refusal(source, old)
    in_folders = sa.exists().where(Shot.source == source, is_folder(Shot.name))
    its = (Revision.source == source, Revision.current)
    if db.scalar(sa.select(in_folders | sa.exists().where(*its, Revision.campaign != NO_CAMPAIGN))):
        raise _refusal(source, f"{old}, which found campaigns or shot folders in it")


def _refusal(source: str, old: str) -> UsageError:
    return UsageError(
        f"sources.{source}.layout: the catalog has this source's files with the layout {old}; "
        "change it back, or give the source a new name. A directory of files can then be adopted"
    )


def _check_numbers(db: sa.Connection, source: str, old: str, layout: Layout) -> None:
    """`get` finds added numbers only in the volumes that had none."""
    its = (Revision.source == source, Revision.current)
    if db.scalar(sa.select(sa.exists().where(*its, Revision.shot.is_not(None)))):
        files = sa.select(Revision.key, Revision.shot).where(*its)
        for key, shot in db.execute(files.execution_options(yield_per=_AT_ONCE)):
            if layout.place(key).shot != shot:
                raise _refusal(source, f"{old}, which reads {text.printable(key)} differently")


def fill_in(db: sa.Connection, source: str, layout_id: str, layout: Layout) -> int:
    """Changes to the layout for good. Returns how many revisions got a shot or a diagnostic."""
    due = (Source.name == source, Source.renumber | (Source.layout != layout_id))
    if (old := db.scalar(sa.select(Source.layout).where(*due))) is None:
        return 0
    lock(db, f"changes {source}")
    if old != layout_id:
        _check_numbers(db, source, old, layout)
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
