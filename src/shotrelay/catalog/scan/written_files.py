"""Notes the files that are still being written: live shots' drafts, and logs that never rest."""

from datetime import timedelta

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import distinct_on, insert

from shotrelay.catalog.models import Draft, Kind, Restless, Revision, Shot
from shotrelay.catalog.scan.listing import ALIKE, CHANGES, Scope
from shotrelay.config import Source

# A file that is being copied in must not pass for a log.
_SETTLES_TO_WAIT = 60


def note(db: sa.Connection, scope: Scope, source: Source, waiting: sa.Select[bytes]) -> None:
    """Updates the drafts from CHANGES. `waiting` selects the names of the incomplete shots."""
    new, mine = CHANGES.c, Draft.source == scope.source
    waiting = waiting.where(~Shot.oversized)
    if source.campaigns is not None:
        waiting = waiting.where(Shot.campaign.in_(list(source.campaigns)))
    written = (new.kind == Kind.FILE, new.size > 0, ~new.same, ~new.held)
    its = (mine, Draft.key == new.key)
    listed = sa.true() if scope.folders is None else scope.watched(Draft.key)
    left = ~sa.exists().where(Draft.key == new.key, *written)
    db.execute(sa.delete(Draft).where(mine, Draft.shot.in_(waiting), listed, left))
    # Also for a shot that is complete now, whose last pieces go while its delivery starts.
    db.execute(
        sa.update(Draft)
        .where(*its, *written, Draft.token != new.token)
        .values(size=new.size, token=new.token, changed_at=sa.func.now(), taken=False)
    )
    # The sites have most of a file that has a twin, or that was not begun again from its start.
    kept = sa.exists().where(Revision.id == new.old_id, Revision.size <= new.size)
    twinned = sa.exists().where(ALIKE.c.key == new.key, ALIKE.c.like_id.is_not(None))
    rows = (
        sa.select(sa.literal(scope.source), new.key, new.shot_name, new.size, new.token)
        .where(*written, new.shot_name.in_(waiting), ~kept, ~twinned, ~sa.exists().where(*its))
        .ext(distinct_on(new.key))
    )
    first = insert(Draft).from_select(["source", "key", "shot", "size", "token"], rows)
    db.execute(first.on_conflict_do_nothing())


def logs(
    db: sa.Connection, scope: Scope, settle: timedelta, unsettled: sa.ColumnElement[bool]
) -> sa.Select[bytes]:
    """Selects those of the `unsettled` changes that have been so for too long to wait for."""
    mine, keys = Restless.source == scope.source, sa.select(CHANGES.c.key).where(unsettled)
    at_rest = ~sa.exists().where(CHANGES.c.key == Restless.key, unsettled)
    db.execute(sa.delete(Restless).where(mine, at_rest))
    new = insert(Restless).from_select(
        ["key", "source"], keys.add_columns(sa.literal(scope.source))
    )
    db.execute(new.on_conflict_do_nothing())
    long_ago = Restless.since < sa.func.now() - _SETTLES_TO_WAIT * settle
    return sa.select(Restless.key).where(mine, long_ago)
