"""Which gaps in coverage, and which damaged files, have only acknowledged problems."""

from collections.abc import Iterable

import sqlalchemy as sa
from sqlalchemy.orm import aliased

from shotrelay.catalog.audit import findings
from shotrelay.catalog.delivery import holdings
from shotrelay.catalog.models import Member, Problem, Replica, Revision, Shot, State, Step, Volume
from shotrelay.catalog.models.audit import DAMAGE, Finding
from shotrelay.catalog.plan import rules
from shotrelay.catalog.prefixes import below, is_folder
from shotrelay.catalog.problems import problems, unproven
from shotrelay.catalog.totals.coverage import Totals
from shotrelay.codes import Code

# A file that fails in one of these steps reaches no site.
_BEFORE_THE_LINKS = (Step.SCAN, Step.PLAN, Step.STAGE, Step.PACK)


def explained(db: sa.Connection, totals: Iterable[Totals]) -> set[Totals]:
    """The incomplete rows in which an acknowledged problem accounts for every missing file."""
    gaps = [row for row in totals if not row.complete]
    concerned = {source for source in {row.source for row in gaps} if _any(db, source)}
    return {row for row in gaps if row.source in concerned and _is_explained(db, row)}


def _acknowledged(source: str) -> tuple[sa.ColumnElement[bool], ...]:
    return Problem.source == source, problems.ACKNOWLEDGED


def _any(db: sa.Connection, source: str, *which: sa.ColumnElement[bool]) -> bool:
    return bool(db.scalar(sa.select(Problem.id).where(*_acknowledged(source), *which).limit(1)))


def _is_explained(db: sa.Connection, row: Totals) -> bool:
    whole_site = (Problem.site == row.site, problems.GENERAL, Problem.volume.is_(None))
    if _any(db, row.source, *whole_site, Problem.step.in_((Step.PLAN, Step.PUBLISH))):
        return True
    keys = _keys(row)
    bad = _bad_files(row, keys)
    causes = [sa.select(bad.c.id), _their_shots(row, keys, bad), _given_up(row)]
    if _any(db, row.source, Problem.site == row.site, Problem.code == Code.UNPROVEN):
        causes.append(unproven.at(row.source, row.site))
    explained = sa.union_all(*causes)
    missing = sa.select(sa.func.count()).where(
        Revision.id.in_(explained),
        Revision.campaign == row.campaign,
        rules.wanted(rules.in_force(db, row.source), row.site),
        ~holdings.verified_at(row.site),
    )
    gap = row.wanted_files + row.wanted_directories - row.verified_files - row.verified_directories
    return db.execute(missing).scalar_one() >= gap


def _keys(row: Totals) -> sa.CTE:
    """The keys of the files and shot folders that acknowledged problems keep from the site."""
    concerns = Problem.step.in_(_BEFORE_THE_LINKS) | (Problem.site == row.site)
    return sa.select(Problem.key).where(*_acknowledged(row.source), concerns).cte()


def _bad_files(row: Totals, keys: sa.CTE) -> sa.CTE:
    bad = aliased(Revision)
    return (
        sa.select(bad.id, bad.key, bad.shot)
        .where(bad.source == row.source, bad.current, bad.campaign == row.campaign)
        .where(bad.key.in_(sa.select(keys)))
        .cte()
    )


def _their_shots(row: Totals, keys: sa.CTE, bad: sa.CTE) -> sa.Select[int]:
    """The other files of those shots. A shot's folder appears as a unit, so they wait too."""
    folders = sa.select(Shot.name).where(Shot.source == row.source, is_folder(Shot.name))
    held_back = sa.union(
        folders.where(Shot.name.in_(sa.select(keys))),
        folders.where(Shot.number == bad.c.shot, below(bad.c.key, Shot.name)),
    ).subquery()
    other = aliased(Revision)
    inside = sa.select(other.id).join(held_back, below(other.key, held_back.c.name))
    return inside.where(other.source == row.source, other.current)


def _given_up(row: Totals) -> sa.Select[int]:
    """The files of the volumes that failed because of an acknowledged site or link problem."""
    plans = sa.select(Problem.plan_id).where(
        *_acknowledged(row.source), Problem.key.is_(None), Problem.volume.is_not(None)
    )
    return (
        sa.select(Member.revision_id)
        .join(Volume, Volume.id == Member.volume_id)
        .join(Replica)
        .where(Volume.plan_id.in_(plans), Volume.campaign == row.campaign)
        .where(Replica.site == row.site, Replica.state == State.FAILED)
    )


def damaged_files(db: sa.Connection, site: str, audit_id: int) -> int:
    """How many of the audit's unrepaired missing and corrupt files are acknowledged."""
    known = sa.select(Problem.source, Problem.key).where(
        findings.of_site(site), problems.ACKNOWLEDGED
    )
    query = sa.select(sa.func.count()).where(
        Finding.audit_id == audit_id,
        Finding.flaw.in_(DAMAGE),
        ~Finding.repaired,
        sa.tuple_(Finding.source, Finding.name).in_(known),
    )
    return db.execute(query).scalar_one()
