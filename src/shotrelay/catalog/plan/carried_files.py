"""What a move carries from one store to another, and the rules that go with it."""

from dataclasses import replace

import sqlalchemy as sa
from sqlalchemy.orm import aliased

from shotrelay.catalog.database import lock
from shotrelay.catalog.delivery import holdings, shots
from shotrelay.catalog.delivery.holdings import GOOD, PROVEN, SOUND
from shotrelay.catalog.models import (
    Exception_,
    Kind,
    Member,
    Replica,
    Revision,
    Shot,
    ShotCopy,
    Volume,
)
from shotrelay.catalog.plan import backfills, rules
from shotrelay.catalog.plan.plans import Plan, Request
from shotrelay.catalog.plan.rules import Rule
from shotrelay.catalog.prefixes import is_folder
from shotrelay.catalog.totals import coverage
from shotrelay.domain.layouts import NO_CAMPAIGN
from shotrelay.domain.selection import Selection


def _has(site: str, file: type[Revision], *which: sa.ColumnExpressionArgument[bool]) -> sa.Exists:
    """Whether the store has a `file` that meets the conditions, in any form."""
    query = sa.select(file.id).select_from(file).join(Member, Member.revision_id == file.id)
    query = query.join(Replica, Replica.volume_id == Member.volume_id)
    query = query.outerjoin(Exception_, holdings.EXCEPTION)
    query = query.where(Replica.site == site, holdings.VERIFIED, holdings.HELD, *which)
    return query.correlate_except(file, Member, Replica, Exception_).exists()


def shown(request: Request) -> sa.ColumnElement[bool]:
    """Whether the receiver is to show a current `revision` row, since the sender has its key."""
    sender, other = request.sender, aliased(Revision)
    its_key = (other.source == Revision.source, other.key == Revision.key)
    own = other.id == Revision.id
    in_shots = sa.select(Revision.id).join_from(Shot, Revision, shots.holds_revision(exact=True))
    in_shots = in_shots.join(ShotCopy).where(ShotCopy.site == sender, is_folder(Shot.name))
    living = _has(sender, other, own) | _has(sender, other, *its_key, ~other.current)
    living |= Revision.id.in_(in_shots.correlate(None))
    # The bytes of a file that has moved go under its new name.
    new_name = (other.source == Revision.source, other.key == Revision.moved_to, other.current)
    twin = (other.like_id == Revision.id, rules.matches(request.selection, other), GOOD)
    lost = _has(sender, other, own, GOOD | Exception_.damaged) & ~_has(
        sender, other, *new_name, *twin
    )
    return sa.case((Revision.gone_at.is_(None), living), else_=lost)


def superseded(plan: Plan) -> sa.Select[int]:
    """The revisions that the sender only keeps, and whose bytes the receiver lacks."""
    (selection, sender, receiver), other = plan.requested, aliased(Revision)
    rows = holdings.held(sender, Revision.id, Revision.source, Revision.key, Revision.sequence)
    rows = rows.add_columns(Member.blake3).where(Revision.source == plan.source, SOUND, PROVEN)
    rows = rows.where(rules.matches(selection), Revision.kind != Kind.DIRECTORY)
    old = rows.where(~Revision.current | Exception_.kept).correlate(None).subquery().c
    same = (other.source == old.source, other.key == old.key, Member.blake3 == old.blake3, SOUND)
    later = (*same, other.sequence > old.sequence)
    # Current and older revisions have separate indexes.
    needless = sa.or_(
        _has(receiver, other, other.id == old.id, SOUND, PROVEN),
        _has(sender, other, other.id == old.id, other.current, GOOD),
        *(_has(sender, other, *later, age) for age in (other.current, ~other.current)),
    )
    return sa.select(Revision.id).where(Revision.id == old.id, ~needless)


def hand_over_rules(db: sa.Connection, source: str, request: Request) -> None:
    """Makes the receiver want what the sender's backfills want, and the campaigns that it has."""
    selection, sender, receiver = request
    lock(db, "register")
    theirs = (r for r in rules.of_source(db, source) if r.approved and sender in r.sites)
    parts = [rule.selection.within(selection) for rule in theirs if rule.selection.meets(selection)]
    stored = sa.select(Volume.campaign).join(Replica).distinct()
    stored = stored.where(Volume.source == source, Replica.site == sender, holdings.VERIFIED)
    lacking = sa.select(Revision.id).where(Revision.source == source, rules.selected(selection))
    lacking = lacking.where(~holdings.present_at(sender)).limit(1)
    complete = frozenset(
        campaign
        for campaign in db.scalars(stored).all()
        if selection.touches(campaign)
        and not any(
            part.covers(selection.within(Selection(frozenset([campaign])))) for part in parts
        )
        and db.scalar(lacking.where(Revision.campaign == campaign)) is None
    )
    if complete:
        has_none = coverage.campaigns(db, source, Selection()) == [NO_CAMPAIGN]
        parts.append(selection if has_none else replace(selection, campaigns=complete))
    for part in parts:
        wanting = (r for r in rules.of_source(db, source) if r.approved and receiver in r.sites)
        if not any(rule.selection.covers(part) for rule in wanting):
            rule = backfills.add(db, Rule(source, (receiver,), part))
            rules.update(db, rule.id, approved=True, filled=True)
            coverage.outdate(db, source, part)
