"""Coverage split by diagnostic, by shot, by rule and by how long files have waited.

One pass over a campaign's files gives all of these for all sites, and the campaign's own totals.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, compress, groupby
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from shotrelay.catalog.database import copy_rows, number_array
from shotrelay.catalog.delivery import holdings
from shotrelay.catalog.models import Base, Kind, Revision, Site, Volume
from shotrelay.catalog.models.monitoring import (
    Backlog,
    CopyTotal,
    DiagnosticTotal,
    RuleCoverage,
    ShotTotal,
)
from shotrelay.catalog.plan import rules
from shotrelay.catalog.plan.rules import Rule

AT_SOURCE = ""
"""The site of the row whose wanted counts are everything that the source has."""
NO_DIAGNOSTIC = ""
NO_SHOT = -1
_SHOTS_AT_ONCE = 2000
_TEXTS = ("source", "campaign", "diagnostic", "site")

COUNTS = tuple(
    f"{what}_{unit}" for what in ("wanted", "verified", "kept") for unit in ("files", "bytes")
)

_Group = sa.Row[*tuple[Any, ...]]
"""Files that count the same way, and share a diagnostic, a shot or a scan."""
Counts = defaultdict[str, int]
_Sums = dict[tuple[Any, ...], Counts]
_SPLITS: dict[type[Base], tuple[tuple[str, ...], tuple[str, ...]]] = {
    DiagnosticTotal: (("diagnostic", "site"), COUNTS),
    ShotTotal: (("shot", "site"), COUNTS),
    RuleCoverage: (("rule_id", "site"), COUNTS[:4]),
    Backlog: (("rule_id", "sequence", "site"), ("files",)),
    CopyTotal: (("site",), ("files", "bytes", "gone_files", "gone_bytes")),
}
"""Each table's key within a campaign, and what it sums."""


def _zeros() -> Counts:
    """A campaign needs one for each shot, and a Counter takes much longer to make."""
    return defaultdict(int)


class _Tally:
    def __init__(self) -> None:
        self.sites: dict[str, Counts] = defaultdict(_zeros)
        self.splits: dict[type[Base], _Sums] = {table: defaultdict(_zeros) for table in _SPLITS}
        self.ends: dict[str, list[int]] = defaultdict(list)
        """Shots of each diagnostic, among them its first and its last."""

    def count(self, group: _Group, site: str, what: str, wanted_by: Sequence[Rule] = ()) -> None:
        diagnostic, shot, sequence, number, size, _, _, is_directory = group[:8]
        sums = [] if diagnostic is None else [self.sites[site]]
        if is_directory:
            pass
        elif diagnostic is not None:
            sums.append(self.splits[DiagnosticTotal][diagnostic, site])
        elif shot is not None:
            sums.append(self.splits[ShotTotal][shot, site])
        else:
            for rule in (rule for rule in wanted_by if site in rule.sites):
                sums.append(self.splits[RuleCoverage][rule.id, site])
                waiting = number if what == "wanted" else -number
                self.splits[Backlog][rule.id, sequence, site]["files"] += waiting
        for counts in sums:
            counts[f"{what}_directories" if is_directory else f"{what}_files"] += number
            counts[f"{what}_bytes"] += int(size)

    def count_copies(self, group: _Group, sites: Iterable[str], sign: int = 1) -> None:
        if group.sequence is not None and not group.is_directory:
            counts = self.splits[CopyTotal][(",".join(sorted(sites)),)]
            counts["files"] += sign * group.number
            counts["bytes"] += sign * int(group.size)


def recount(
    db: sa.Connection, source: str, campaign: str, standing: Sequence[Rule]
) -> dict[str, Counts]:
    """Count the campaign again. Returns its totals at each site that wants some of it."""
    here = [rule for rule in standing if rule.selection.touches(campaign)]
    held = holdings.by_revision(source, campaign, holdings.VERIFIED)
    sites = holdings.sites_with(db, Volume.source == source, Volume.campaign == campaign)
    files = (
        _files([holdings.among(held.c.sites, site) for site in sites], here)
        .outerjoin_from(Revision, held, held.c.revision_id == Revision.id)
        .where(Revision.source == source, Revision.campaign == campaign)
    )
    db.execute(sa.text("SET LOCAL work_mem = '32MB'"))
    for table in _SPLITS:
        db.execute(sa.delete(table).filter_by(source=source, campaign=campaign))
    tally = _Tally()
    for groups in _shot_by_shot(db, files):
        if len(tally.splits[ShotTotal]) >= _SHOTS_AT_ONCE:
            _move_to_table(db, tally, ShotTotal, source, campaign)
        _count(tally, groups, sites, here)
    for at, number, size in db.execute(_lost_files(source, campaign)):
        tally.splits[CopyTotal][(",".join(sorted(at)),)].update(gone_files=number, gone_bytes=size)
    for table in _SPLITS:
        _move_to_table(db, tally, table, source, campaign)
    return {
        site: counts
        for site, counts in tally.sites.items()
        if site != AT_SOURCE and (counts["wanted_files"] or counts["wanted_directories"])
    }


def _lost_files(source: str, campaign: str) -> sa.Select[*tuple[Any, ...]]:
    found = holdings.sites_of_revision().lateral()
    size = sa.cast(sa.func.sum(Revision.size), sa.BigInteger)
    query = sa.select(found.c.sites, sa.func.count(), size).join_from(Revision, found, sa.true())
    query = query.where(Revision.source == source, Revision.campaign == campaign, holdings.LOST)
    return query.where(found.c.sites.is_not(None)).group_by(found.c.sites)


def _shot_by_shot(
    db: sa.Connection, files: sa.Select[*tuple[Any, ...]]
) -> Iterator[Iterable[_Group]]:
    """A campaign may have more shots than fit into memory."""
    query = _groups(files).order_by("shot").execution_options(yield_per=_SHOTS_AT_ONCE)
    with db.execute(query) as rows:
        for _, groups in groupby(chain.from_iterable(rows.partitions()), lambda row: row.shot):
            yield groups


def _move_to_table(
    db: sa.Connection, tally: _Tally, table: type[Base], source: str, campaign: str
) -> None:
    key, sums = _SPLITS[table]
    rows, columns = _rows(tally, table, source, campaign), ["source", "campaign", *key, *sums]
    tally.splits[table].clear()
    if table is DiagnosticTotal:
        columns += ["first_shot", "last_shot"]
        for row in rows:
            shots = tally.ends[row["diagnostic"]]
            row.update(first_shot=min(shots, default=None), last_shot=max(shots, default=None))
    types = {name: "text" if name in _TEXTS else "int8" for name in columns}
    copy_rows(db, table.__table__, types, ([row[name] for name in types] for row in rows))


def add(
    db: sa.Connection, source: str, campaign: str, site: str, brought: sa.Select[int]
) -> Counts:
    """Count what is about to be verified. Returns what the campaign gains at the site."""
    here = [rule for rule in rules.in_force(db, source) if site in rule.sites]
    sites = db.scalars(sa.select(Site.name).where(Site.store_id.is_not(None))).all()
    others, found = (
        [other for other in sites if other != site],
        holdings.sites_of_revision().lateral(),
    )
    files = _files([holdings.among(found.c.sites, other) for other in others], here)
    files = files.join_from(Revision, found, sa.true())
    files = files.where(Revision.id.in_(brought), ~holdings.among(found.c.sites, site))
    tally = _Tally()
    for group in db.execute(_groups(files)).all():
        wanted_by, at = _wanted_by(group, here), _present_at(group, others, here)
        tally.count(group, site, "verified" if wanted_by else "kept", wanted_by)
        tally.count_copies(group, at, -1)
        tally.count_copies(group, [*at, site])
    for table, (key, sums) in _SPLITS.items():
        if rows := _rows(tally, table, source, campaign):
            names, arrays = ["source", "campaign", *key, *sums], []
            for name in names[2:]:
                values = [row[name] for row in rows]
                is_text = name in _TEXTS
                arrays += [
                    sa.literal(values, sa.ARRAY(sa.Text)) if is_text else number_array(values)
                ]
            given = sa.func.unnest(*arrays).table_valued(*names[2:]).render_derived()
            given_rows = sa.select(sa.literal(source), sa.literal(campaign), *given.c)
            new = insert(table).from_select(names, given_rows)
            more = {name: getattr(table, name) + new.excluded[name] for name in sums}
            db.execute(new.on_conflict_do_update(None, names[: 2 + len(key)], set_=more))
    settled = sa.delete(Backlog).where(Backlog.files <= 0)
    db.execute(settled.filter_by(source=source, campaign=campaign, site=site))
    return tally.sites[site]


def by_shot(db: sa.Connection, source: str, *which: sa.ColumnElement[bool]) -> _Sums:
    """Count a small set of files now, for each shot and site."""
    standing = rules.in_force(db, source)
    sites = db.scalars(sa.select(Site.name)).all()
    found = holdings.sites_of_revision().lateral()
    files = _files([holdings.among(found.c.sites, site) for site in sites], standing)
    files = files.join_from(Revision, found, sa.true()).where(Revision.source == source, *which)
    tally = _Tally()
    _count(tally, db.execute(_groups(files)), sites, standing)
    return tally.splits[ShotTotal]


def _count(
    tally: _Tally, groups: Iterable[_Group], sites: Sequence[str], here: Sequence[Rule]
) -> None:
    for group in groups:
        wanted_by = _wanted_by(group, here)
        wanting = {site for rule in wanted_by for site in rule.sites}
        for site in (AT_SOURCE, *wanting):
            tally.count(group, site, "wanted", wanted_by)
        tally.count_copies(group, present := _present_at(group, sites, here))
        for site in present:
            tally.count(group, site, "verified" if site in wanting else "kept", wanted_by)
        if group.diagnostic is not None and group.first_shot is not None:
            tally.ends[group.diagnostic] += (group.first_shot, group.last_shot)


def _rows(tally: _Tally, table: type[Base], source: str, campaign: str) -> list[dict[str, Any]]:
    key, sums = _SPLITS[table]
    return [
        {"source": source, "campaign": campaign}
        | dict(zip(key, part, strict=True))
        | {name: counts[name] for name in sums}
        for part, counts in tally.splits[table].items()
        if any(counts.values())
    ]


def _files(
    present: Sequence[sa.ColumnElement[bool]], here: Sequence[Rule]
) -> sa.Select[*tuple[Any, ...]]:
    """What the source has now, whether it is `present` at each site, and which rules want it."""
    return sa.select(
        sa.func.coalesce(Revision.diagnostic, NO_DIAGNOSTIC).label("diagnostic"),
        sa.func.coalesce(Revision.shot, NO_SHOT).label("shot"),
        *(Revision.sequence, Revision.size),
        (Revision.kind == Kind.DIRECTORY).label("is_directory"),
        *(at_site.label(f"site_{number}") for number, at_site in enumerate(present)),
        *(rules.selected(rule.selection).label(f"rule_{at}") for at, rule in enumerate(here)),
    ).where(Revision.current, Revision.gone_at.is_(None))


def _groups(files: sa.Select[*tuple[Any, ...]]) -> sa.Select[*tuple[Any, ...]]:
    # The planner sorts on disk if it expects many groups. So all facts are booleans, and OFFSET
    # hides the statistics, by which each campaign has all shots.
    diagnostic, shot, sequence, size, *facts = files.offset(0).subquery().c
    real_shot = sa.func.nullif(shot, NO_SHOT)
    return sa.select(
        *(diagnostic, shot, sequence),
        *(sa.func.count().label("number"), sa.func.sum(size).label("size")),
        *(sa.func.min(real_shot).label("first_shot"), sa.func.max(real_shot).label("last_shot")),
        *facts,
    ).group_by(sa.func.grouping_sets(diagnostic, shot, sequence), *facts)


def _wanted_by(group: _Group, here: Sequence[Rule]) -> list[Rule]:
    return list(compress(here, group[len(group) - len(here) :]))


def _present_at(group: _Group, sites: Sequence[str], here: Sequence[Rule]) -> list[str]:
    return list(compress(sites, group[len(group) - len(here) - len(sites) :]))
