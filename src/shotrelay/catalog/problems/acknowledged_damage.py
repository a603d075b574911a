"""Damage that a person has acknowledged, and that must not drown the next."""

import sqlalchemy as sa

from shotrelay.catalog.audit import findings
from shotrelay.catalog.models import Problem
from shotrelay.catalog.models.audit import DAMAGE, Finding
from shotrelay.catalog.problems import problems


def count(db: sa.Connection, site: str, audit_id: int) -> int:
    """Of the audit's missing and corrupt files that aren't repaired."""
    known = sa.select(Problem.source, Problem.key).where(
        findings.of_site(site), problems.ACKNOWLEDGED
    )
    query = sa.select(sa.func.count()).where(
        Finding.audit_id == audit_id,
        Finding.flaw.in_(DAMAGE),
        ~Finding.mended,
        sa.tuple_(Finding.source, Finding.name).in_(known),
    )
    return db.execute(query).scalar_one()
