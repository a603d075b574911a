"""Finds a file that takes a folder's name at the source, or a folder that takes a file's.

The new one would push the old one out of a store, however long ago the old one left the source.
"""

from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import aliased

from shotrelay.catalog.models import Kind, Revision, Shot
from shotrelay.catalog.prefixes import below
from shotrelay.catalog.scan.listing import CHANGES, Scope


def as_folder(key: sa.SQLColumnExpression[bytes]) -> sa.ColumnElement[bytes]:
    return key.op("||")(b"/")


def takes_a_folders_name(scope: Scope, copied: sa.ColumnElement[bool]) -> sa.ColumnElement[bool]:
    """Whether a row of CHANGES replaces a folder that has `copied` files."""
    new, its = CHANGES.c, aliased(Revision)
    went_at = sa.select(its.gone_at).where(its.id == new.old_id).correlate(CHANGES)
    dropped = sa.exists().where(
        Shot.source == scope.source, Shot.name == new.shot_name, Shot.found_at >= Revision.gone_at
    )
    inside = sa.select(Revision.id).where(
        *(Revision.source == scope.source, Revision.current, Revision.kind != Kind.DIRECTORY),
        *(below(Revision.key, as_folder(new.key)), ~dropped.correlate_except(Shot), copied),
        new.old_id.is_(None) | _outlived(Revision, went_at.scalar_subquery()),
    )
    return sa.and_(new.kind != Kind.DIRECTORY, _first(inside.correlate(CHANGES)).is_not(None))


def add_files_in_the_way(db: sa.Connection, scope: Scope, exact: bool) -> None:
    """Add to CHANGES, as gone, each file whose name a new folder has taken."""
    new = CHANGES.c
    # Files lost inside a shot's own folder are already in CHANGES.
    start = sa.case((below(new.key, new.shot_name), new.shot_name), else_=new.key)
    # bytea has no regular expressions, and this encoding keeps the slashes.
    path = sa.func.encode(start if exact else new.key, "escape")
    above = sa.select(_parent(path).label("path")).where(new.key.is_not(None)).distinct()
    folders = above.cte(recursive=True)
    folders = folders.union(sa.select(_parent(folders.c.path)))
    inner, here = aliased(Revision), Revision.source == scope.source
    arrived = sa.select(inner.id).where(
        *(inner.source == scope.source, inner.current, below(inner.key, as_folder(Revision.key))),
        _outlived(inner, Revision.gone_at),
    )
    file = sa.select(Revision.id, Revision.key, Revision.campaign).where(
        *(here, Revision.current, Revision.key == sa.func.decode(folders.c.path, "escape")),
        *(Revision.kind == Kind.FILE, Revision.sequence <= scope.sequence),
        _first(arrived.correlate(Revision)).is_(None),
    )
    found = file.correlate(folders).limit(1).lateral()
    rows = sa.select(found, sa.false()).join_from(folders, found, sa.true())
    rows = rows.where(~sa.exists().where(new.old_id == found.c.id))
    db.execute(sa.insert(CHANGES).from_select(["old_id", "old_key", "campaign", "same"], rows))


def _parent(path: sa.ColumnElement[Any]) -> sa.ColumnElement[str]:
    return sa.func.regexp_replace(path, "/?[^/]*$", "")


def _outlived(
    inner: type[Revision], went_at: sa.SQLColumnExpression[Any]
) -> sa.ColumnElement[bool]:
    """Whether the name was a folder's after it was a file's."""
    return inner.gone_at.is_(None) | (inner.gone_at > went_at)


def _first(query: sa.Select[Any]) -> sa.ScalarSelect[Any]:
    """The first row as a scalar, which costs only one probe of the index."""
    return query.limit(1).scalar_subquery()
