"""Copies that were adopted by their size alone: present, but not verified."""

from collections.abc import Iterator, Sequence

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from shotrelay import text
from shotrelay.catalog.delivery import holdings
from shotrelay.catalog.models import Exception_, Member, Replica, Revision, Step, Volume
from shotrelay.catalog.plan import rules
from shotrelay.catalog.plan.rules import Rule
from shotrelay.catalog.problems.problems import Problem
from shotrelay.codes import Code
from shotrelay.domain.selection import Selection

REASON = "it was adopted by its size alone, so it is present but not verified"


def at(source: str, site: str) -> sa.Select[int]:
    """Select the revisions that are unproven at the site."""
    query = holdings.copies(Member.revision_id, unproven_too=True).where(holdings.UNPROVEN)
    return query.where(Volume.source == source, Replica.site == site).correlate(None)


def problems(
    db: sa.Connection, source: str, standing: Sequence[Rule], plan_id: int
) -> Iterator[Problem]:
    """One problem for each site with unproven copies, which may number millions."""
    for site in sorted({site for rule in standing for site in rule.sites}):
        wanted = (Revision.id.in_(at(source, site)), rules.wanted(standing, site))
        query = sa.select(sa.func.count()).where(*wanted, ~holdings.verified_at(site))
        if number := db.execute(query).scalar_one():
            reason = (
                f"{site} has {text.count(number, 'file')} that only matched by "
                f"size, which doesn't count as verified. Run `shotrelay adopt {source} --site "
                f"{site}` to look for checksums again, "
                f"and add --fetch-unproven to have the next sync copy the rest"
            )
            yield Problem(source, Step.PLAN, Code.UNPROVEN, reason, site, plan_id=plan_id)


def give_up(db: sa.Connection, source: str, site: str, selection: Selection) -> int:
    """Count the selected unproven copies as missing from now on. Returns how many there are."""
    reason = sa.literal("it only matched by size, so the next sync copies it again")
    rows = at(source, site).add_columns(Replica.id, reason)
    rows = rows.join(Revision, Revision.id == Member.revision_id).where(rules.selected(selection))
    new = insert(Exception_).from_select(["revision_id", "replica_id", "reason"], rows)
    return db.execute(new.execution_options(preserve_rowcount=True)).rowcount
