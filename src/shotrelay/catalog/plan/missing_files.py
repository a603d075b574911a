"""Finds the missing files: those that are wanted, but neither present nor on their way."""

from collections.abc import Iterator, Sequence
from itertools import chain, compress
from typing import NamedTuple

import sqlalchemy as sa
from sqlalchemy.orm import aliased

from shotrelay.catalog.delivery import copies_alike, drafts, holdings, shots
from shotrelay.catalog.models import (
    Exception_,
    Kind,
    Member,
    Replica,
    Revision,
    Shot,
    Volume,
    Work,
)
from shotrelay.catalog.models.audit import Finding
from shotrelay.catalog.plan import carried_files, live, restores, rules
from shotrelay.catalog.plan.plans import Plan
from shotrelay.catalog.plan.rules import Rule
from shotrelay.catalog.prefixes import below
from shotrelay.domain import embargo
from shotrelay.domain.volume_cuts import Missing

Scope = sa.ColumnElement[bool]
"""Selects some of a source's revisions."""


class Need(NamedTuple):
    """Which sites lack a file, and which sites hold a copy that they can get it from."""

    lacking: tuple[str, ...]
    holders: tuple[str, ...]
    repair: bool = False
    """It is for a repair, a move or a restore, which may use links backwards."""
    gone: bool = False
    """The source no longer has the file, so it must come from a store."""
    readers: tuple[bool, bool] = (True, True)
    """Whether its group may read the file, and whether everybody may.

    An image and a receipt are as closed as their most closed file, so files with different readers
    go into different volumes.
    """
    bare: tuple[str, ...] = ()
    """The lacking sites that have nothing to reuse, if others have. They get their own volumes."""
    age: int = 0
    """Above 0, it travels even if it was replaced. A key's revisions get different numbers."""


def missing(
    db: sa.Connection,
    source: str,
    campaign: str,
    plan_rules: Sequence[Rule],
    stores: Sequence[str],
    plan: Plan | None,
    only: Scope | None = None,
) -> Iterator[tuple[Need, Missing]]:
    """Yields the campaign's missing files, ordered by need and shot. `only` narrows the search."""
    barred = embargo.barred(embargo.on(rules.embargoes(db, source), campaign), stores)
    if plan and plan.work == Work.MOVE and plan.requested.receiver in barred:
        return
    if plan and plan.request:
        yield from _old_or_restored(db, campaign, plan)
        if plan.work == Work.RESTORE:
            return
    repairs = plan is not None and plan.work.repairs
    moving = plan.requested if plan and plan.work == Work.MOVE else None
    besides = {site: _repairs(site, campaign) for site in stores if repairs}
    if moving:
        besides = {moving.receiver: carried_files.shown(moving)}
    wanting = {*besides, *rules.sites_of(plan_rules, campaign)} - barred
    sites = [site for site in stores if site in wanting]
    to_repair = {site: besides.get(site, sa.false()) for site in sites}
    state = sa.or_(holdings.VERIFIED, _on_its_way(plan))
    if only is not None and not moving:
        state &= Member.revision_id.in_(sa.select(Revision.id).where(only).correlate(None))
    shown = ~sa.exists().where(
        Exception_.replica_id == Replica.id, Exception_.revision_id == Member.revision_id
    )
    # A copy that was adopted by its size alone must not be copied to other sites.
    model = sa.and_(holdings.VERIFIED, holdings.PROVEN, shown)
    held = holdings.by_revision(source, campaign, state, model, present=True)
    lacks = {
        site: (rules.wanted(plan_rules, site) | to_repair[site])
        & ~holdings.among(held.c.sites, site)
        for site in sites
    }
    holds = {site: holdings.among(held.c.chosen, site) for site in stores}
    if repairs:
        nowhere_else = Revision.gone_at.is_not(None) & held.c.chosen.is_(None)
        for site in stores:
            holds[site] |= copies_alike.moved_at(site)
            holds[site] |= nowhere_else & Revision.id.in_(
                holdings.last_resort(site, Member.revision_id)
            )
    has = {site: copies_alike.size_at(site) for site in sites}
    if drafts.any_at_a_site(db, source):
        has = {site: sa.func.coalesce(drafts.size_at(site), has[site]) for site in sites}
    most = sa.func.greatest(0, *(sa.case((lacks[site], has[site])) for site in sites))
    twin = aliased(Revision)
    same_size = sa.exists().where(twin.id == Revision.like_id, twin.size == Revision.size)
    bare = (sa.case((most > 0, lacks[site] & has[site].is_(None))) for site in sites)
    bits = (
        sa.or_(sa.false(), *(lacks[site] & to_repair[site] for site in sites)),
        Revision.gone_at.is_not(None),
        *(Revision.mode.bitwise_and(bits) == bits for bits in (0o040, 0o044)),
        *lacks.values(),
        *holds.values(),
        *(bare if len(sites) > 1 else ()),
    )
    pattern = sa.func.concat(*(sa.case((bit, "1"), else_="0") for bit in bits)).label("pattern")
    query = (
        sa.select(pattern, Revision.id, Revision.key, Revision.size, Revision.shot)
        .add_columns(Revision.kind != Kind.DIRECTORY, sa.func.least(most, Revision.size))
        .add_columns(sa.case((Revision.blake3.is_(None), False), else_=same_size))
        .outerjoin_from(Revision, held, held.c.revision_id == Revision.id)
        .where(Revision.source == source, Revision.campaign == campaign, Revision.current)
        .where(sa.or_(sa.false(), *lacks.values()), sa.true() if only is None else only)
        .order_by(pattern, Revision.shot, Revision.key)
    )
    last, need = "", Need((), ())
    with db.execute(query.execution_options(yield_per=20_000)) as rows:
        for its, *file in chain.from_iterable(rows.partitions()):
            if its != last:
                last = its
                repair, gone, group, everybody, *on = (bit == "1" for bit in last)
                lacking, holders = compress(sites, on), compress(stores, on[len(sites) :])
                apart = tuple(compress(sites, on[len(sites) + len(stores) :]))
                need = Need(tuple(lacking), tuple(holders), repair, gone, (group, everybody), apart)
            yield need, Missing(*file)


def _old_or_restored(
    db: sa.Connection, campaign: str, plan: Plan
) -> Iterator[tuple[Need, Missing]]:
    """What a move or a restore takes from its store even if the source has replaced it."""
    _, sender, receiver = plan.requested
    ids = carried_files.superseded(plan) if plan.work == Work.MOVE else restores.waiting(plan)
    coming = holdings.copies(Member.revision_id).where(_on_its_way(plan)).correlate(None)
    age = sa.func.row_number().over(partition_by=Revision.key, order_by=Revision.sequence)
    readers = [Revision.mode.bitwise_and(bits) == bits for bits in (0o040, 0o044)]
    query = (
        sa.select(age, *readers, Revision.id, Revision.key, Revision.size, Revision.shot)
        .add_columns(Revision.kind != Kind.DIRECTORY)
        .where(Revision.id.in_(ids.where(Revision.campaign == campaign).correlate(None)))
        .where(~coming.where(Member.revision_id == Revision.id).correlate(Revision).exists())
        .order_by(age, *readers, Revision.shot, Revision.key)
    )
    with db.execute(query.execution_options(yield_per=20_000)) as rows:
        for number, group, everybody, *file in chain.from_iterable(rows.partitions()):
            need = Need((receiver,), (sender,), True, True, (group, everybody), age=number)
            yield need, Missing(*file)


def _on_its_way(plan: Plan | None) -> sa.ColumnElement[bool]:
    """Selects the plan's own unfinished replicas. Other work may be less urgent, or be dropped."""
    return holdings.ON_ITS_WAY & plan.volumes() if plan else sa.false()


def _repairs(site: str, campaign: str) -> sa.ColumnElement[bool]:
    """Whether a `revision` row belongs at the site because of damage, whatever the rules say."""
    here = Replica.site == site
    companions = _companions(here, Volume.campaign == campaign)
    return Revision.id.in_(holdings.damaged(here)) | Revision.id.in_(companions)


def _companions(*where: sa.ColumnElement[bool]) -> sa.Select[int]:
    """What else a repair needs: the damaged key's newer revision, and the rest of its shot."""
    old = aliased(Revision)
    found = (Finding.replica_id == Replica.id, Finding.revision_id == old.id, ~Finding.repaired)
    bad = (
        sa.select(old.source, old.key)
        .join_from(Exception_, old, old.id == Exception_.revision_id)
        .join(Replica, Replica.id == Exception_.replica_id)
        .join(Volume, Volume.id == Replica.volume_id)
        .where(Exception_.damaged, sa.exists().where(*found), *where)
        .subquery()
    )
    newer = sa.select(Revision.id).where(
        *(Revision.source == bad.c.source, Revision.key == bad.c.key),
        *(Revision.current, Revision.gone_at.is_(None)),
    )
    # Shots' folders don't nest, so only the last name before a key can be its folder.
    before = sa.select(Shot.id, Shot.name).where(
        Shot.source == bad.c.source, Shot.name <= bad.c.key
    )
    nearest = before.order_by(Shot.name.desc()).limit(1).correlate(bad).lateral()
    folders = sa.select(nearest.c.id).join_from(bad, nearest, below(bad.c.key, nearest.c.name))
    whole = sa.select(Revision.id).join(Shot, shots.holds_revision(exact=True))
    whole = whole.where(Shot.id.in_(folders.correlate(None)))
    ids = sa.union(newer.correlate(None), whole.correlate(None))
    # PostgreSQL expects each folder to hold a ninth of all revisions, and would then scan them all,
    # or search this list once for every file. It expects an array to be short.
    return sa.select(sa.func.unnest(sa.func.array(ids.scalar_subquery())))


def scope_of(db: sa.Connection, plan: Plan | None, has_folders: bool) -> Scope | None:
    """The files of a live plan, a repair, a move or a restore. None for all other work."""
    if not (plan and plan.work.is_partial):
        return None
    if plan.work.is_by_shot:
        return live.files_of(db, plan.source, plan.id, has_folders)
    return rules.matches(plan.requested.selection) if plan.request else damaged()


def damaged() -> sa.ColumnElement[bool]:
    """Whether a `revision` row is needed to repair a copy at any site."""
    site, found = aliased(Replica), aliased(Exception_)
    repaired = holdings.copies(Member.revision_id).where(
        Member.revision_id == found.revision_id, Replica.site == site.site, holdings.VERIFIED
    )
    bad = sa.select(found.revision_id).join(site, site.id == found.replica_id)
    bad = bad.where(found.damaged, ~repaired.correlate(found, site).exists())
    return Revision.id.in_(sa.union(bad, _companions()))


def sizes(db: sa.Connection, source: str, only: Scope) -> dict[str, int]:
    """The bytes that `only` selects in each campaign."""
    query = sa.select(Revision.campaign, sa.func.sum(Revision.size)).group_by(Revision.campaign)
    chosen = query.where(Revision.source == source, Revision.current, only)
    return {campaign: int(size) for campaign, size in db.execute(chosen)}
