"""Works out, in temporary tables, which of a site's copies can go.

A copy can go if enough *witnesses* remain: copies of the same bytes, which are then read again.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import distinct_on
from sqlalchemy.orm import aliased

from shotrelay.catalog.database import any_key, byte_array
from shotrelay.catalog.delivery import holdings
from shotrelay.catalog.delivery.holdings import GOOD, HELD, PROVEN, SOUND, VERIFIED
from shotrelay.catalog.models import (
    Exception_,
    Kind,
    Member,
    Replica,
    Revision,
    Volume,
)
from shotrelay.catalog.plan import rules
from shotrelay.catalog.plan.rules import Rule
from shotrelay.catalog.prefixes import below
from shotrelay.catalog.remove import tables
from shotrelay.catalog.remove.tables import GOING, IS_GOING, IS_REFUSED
from shotrelay.domain.selection import Selection

SOURCE = ""
"""The site of a witness that is the source's own file."""


class Tally(NamedTuple):
    files: int
    size: int
    refused: int


class Choice:
    """It needs a connection of its own. It changes nothing in the catalog."""

    def __init__(self, db: sa.Connection, source: str, site: str) -> None:
        self.db, self.source, self.site = db, source, site
        self.takes_whole_keys = True
        tables.create(db)

    def _rows(self, needs: sa.ColumnElement[bool]) -> sa.Select[*tuple[Any, ...]]:
        """All that the site has or was sent, as rows for `going`."""
        is_file, living = Revision.kind != Kind.DIRECTORY, rules.selected(Selection())
        query = holdings.members(self.site, Replica.id, Revision.id, Revision.key, Revision.size)
        query = query.add_columns(is_file, HELD.is_(True), needs.is_(True))
        query = query.add_columns(~Revision.current | Revision.moved_to.is_not(None), living)
        query = query.join(Volume, Volume.id == Member.volume_id).where(
            Volume.source == self.source
        )
        return query.where(VERIFIED, Exception_.evicted.is_not(True))

    def choose_keys(self, selection: Selection, witnesses: Collection[str]) -> None:
        """Chooses every revision of the selected keys. The witnesses are at other sites."""
        # The store may have a file that a lost catalog had begun to remove.
        rows = self._rows(
            sa.case(
                (Revision.kind == Kind.DIRECTORY, rules.selected(Selection()) & GOOD),
                else_=HELD | Revision.current,
            )
        )
        some = Volume.campaign.in_(selection.campaigns) if selection.campaigns else sa.true()
        tables.fill(self.db, tables.going, rows.where(some, rules.matches(selection)))
        if selection.shots or selection.diagnostics:
            # An older revision may be from before its key had a shot.
            keys = (Revision.source == self.source, Revision.key.in_(sa.select(GOING.key)))
            others = rows.where(*keys, ~rules.matches(selection))
            tables.fill(self.db, tables.going, *_by_age(others), more=True)
        ours, mine, sent = aliased(Revision), aliased(Member), aliased(Replica)
        sound = _copies(witnesses).where(GOING.needs)
        twins = sound.where(GOING.has_twins, ours.id == GOING.revision_id, Revision.id != ours.id)
        twins = twins.where(sent.id == GOING.replica_id, mine.volume_id == sent.volume_id)
        twins = twins.where(mine.revision_id == ours.id, mine.blake3 == Member.blake3)
        twins = twins.where(Revision.source == ours.source, Revision.id == Member.revision_id)
        tables.fill(
            self.db,
            tables.witnesses,
            sound.where(Member.revision_id == GOING.revision_id),
            *_by_age(twins.where(Revision.key == ours.key)),
            twins.where(Revision.key == ours.moved_to, Revision.current),
        )

    def count_the_source(self) -> None:
        """Makes the source's file a witness of each revision that has no other."""
        alone = ~sa.exists().where(tables.witnesses.c.revision_id == GOING.revision_id)
        rows = sa.select(GOING.revision_id, sa.literal(SOURCE), GOING.replica_id, GOING.revision_id)
        tables.fill(
            self.db, tables.witnesses, rows.where(GOING.needs, GOING.living, alone), more=True
        )

    def choose_superseded(self, before: datetime, *, repaired_too: bool) -> None:
        """Chooses what was replaced or dropped before that time. Its successor is the witness."""
        self.takes_whole_keys = False
        old, brought = aliased(Revision), aliased(Replica)
        shown = sa.case((Exception_.hidden, False), else_=HELD)
        versions = holdings.members(self.site, Replica.id).where(VERIFIED, shown)
        versions = versions.where(Revision.source == old.source, Revision.key == old.key)
        # A repair replaces a damaged copy by the same revision.
        later = sa.tuple_(Revision.sequence, Replica.finished_at) > sa.tuple_(
            old.sequence,
            brought.finished_at,
        )
        successors = versions.where(later, Replica.finished_at < before).correlate(old, brought)
        rows = self._rows(sa.false()).where(shown, Replica.finished_at < before)
        suspects = sa.union(
            rows.where(~Revision.current),
            rows.where(~GOOD if repaired_too else Exception_.kept, Revision.current),
        ).subquery()
        replica, revision = suspects.c[:2]
        its = (Exception_.replica_id == replica, Exception_.revision_id == revision)
        dropped = sa.exists().where(*its, Exception_.kept, Exception_.at < before)
        # Another site's repair may need it.
        spare = old.gone_at.is_not(None) & old.id.not_in(holdings.damaged())
        due = sa.or_(
            *(one.exists() for one in _by_age(successors)), dropped & (spare | ~old.current)
        )
        chosen = (
            sa.select(suspects).join(old, old.id == revision).join(brought, brought.id == replica)
        )
        tables.fill(self.db, tables.going, chosen.where(due))

        staying = holdings.members(
            self.site, GOING.revision_id, Replica.site, Replica.id, Revision.id
        )
        staying = staying.add_columns(
            (SOUND & PROVEN).label("sound"), Revision.sequence, Replica.finished_at
        )
        staying = staying.join(tables.going, GOING.key == Revision.key).where(
            Revision.source == self.source
        )
        other = tables.going.alias().c
        is_going = sa.exists().where(
            other.replica_id == Replica.id, other.revision_id == Revision.id
        )
        both = sa.union_all(*_by_age(staying.where(VERIFIED, shown, ~is_going))).subquery().c
        newest = sa.select(*both[:5]).ext(distinct_on(both[0]))
        found = (
            newest.order_by(both[0], both[5].desc(), both[4].desc(), both[6].desc()).subquery().c
        )
        self.db.execute(
            sa.update(tables.going)
            .where(GOING.revision_id.in_(sa.select(found[0])))
            .values(needs=True)
        )
        tables.fill(self.db, tables.witnesses, sa.select(*found[:4]).where(found[4]))

    def wanted_by(self, rule: Rule) -> list[str]:
        """The campaigns in which the rule wants one of the chosen files at the site."""
        query = sa.select(Revision.campaign).join(tables.going, GOING.revision_id == Revision.id)
        return list(self.db.scalars(query.where(rules.wanted([rule], self.site)).distinct()))

    def refuse_short(self, reasons: Sequence[str], *, confirmed: bool) -> None:
        """Refuses what has too few witnesses. `reasons` has a text for each such number.

        What was refused before keeps its reason, since its witnesses were not read.
        """
        if not reasons:
            return
        witness = tables.witnesses.c
        sites = sa.select(
            witness.revision_id, sa.func.count(witness.site.distinct()).label("number")
        )
        if confirmed:
            sites = sites.where(sa.tuple_(*witness).in_(sa.select(tables.confirmed_witnesses)))
        counted = sites.group_by(witness.revision_id).subquery()
        number = sa.func.coalesce(counted.c.number, 0)
        reason = sa.case(dict(enumerate(reasons)), value=number)
        if self.takes_whole_keys:
            reason = sa.case(
                (GOING.has_twins, "an older revision or name: " + reason), else_=reason
            )
        rows = sa.select(GOING.replica_id, GOING.revision_id, GOING.key, reason)
        rows = rows.outerjoin_from(
            tables.going, counted, counted.c.revision_id == GOING.revision_id
        )
        short = rows.where(GOING.needs, number < len(reasons), ~IS_REFUSED)
        tables.fill(self.db, tables.refusals, short, more=True)

    def _refuse(self, reason: Any, *which: sa.ColumnElement[bool]) -> int:
        rows = sa.select(GOING.replica_id, GOING.revision_id, GOING.key, reason).distinct()
        return tables.fill(self.db, tables.refusals, rows.where(*which, ~IS_REFUSED), more=True)

    def refuse_selected(self, selection: Selection, reason: str) -> None:
        self._refuse(sa.literal(reason), Revision.id == GOING.revision_id, rules.matches(selection))

    def refuse_other_revisions(self) -> int:
        """A key goes with all its revisions, or an older one would seem to be the newest."""
        its = sa.select(tables.refusals.c.key, sa.func.min(tables.refusals.c.reason)).group_by(
            tables.refusals.c.key
        )
        key, reason = its.subquery().c
        return self._refuse(reason, GOING.key == key) if self.takes_whole_keys else 0

    def refused_keys(self) -> Iterator[bytes]:
        query = sa.select(tables.refusals.c.key).execution_options(yield_per=tables.AT_ONCE)
        return iter(self.db.scalars(query))

    def refuse_shots(self, folders: Collection[bytes]) -> int:
        each = sa.func.unnest(byte_array(folders)).table_valued("folder").render_derived()
        inside = sa.select(Revision.key).join_from(
            each, Revision, below(Revision.key, each.c.folder)
        )
        inside = inside.where(Revision.source == self.source, Revision.current)
        reason = sa.literal("another file of its shot has to stay, and a whole shot goes at once")
        return self._refuse(reason, GOING.key.in_(inside))

    def refuse_trees(self, keys: Collection[bytes]) -> int:
        reason = sa.literal("another file of its tree has to stay, and a tree goes at once")
        return self._refuse(reason, GOING.key == any_key(keys))

    def refuse_parts_of_images(self) -> int:
        """An image stays if it has a file that stays, or has the bytes of one."""
        touched = sa.select(GOING.replica_id).where(~IS_REFUSED).correlate(None)
        staying = holdings.held(self.site, Replica.id).where(~IS_GOING).correlate(None)
        coming = holdings.members(self.site, Replica.id).where(holdings.ON_ITS_WAY).correlate(None)
        name = sa.func.unnest(Member.lies_in, type_=sa.Text).collate("C")
        lent = sa.union(
            *(
                q.with_only_columns(name).where(Member.lies_in.is_not(None))
                for q in (staying, coming)
            )
        )
        its = (Replica.id == GOING.replica_id, Volume.id == Replica.volume_id)
        kept = "its image " + Volume.name + " is kept, because "
        return self._refuse(
            kept + "it also has files that stay",
            *(*its, Replica.id.in_(staying.where(Replica.id.in_(touched)))),
        ) + self._refuse(kept + "files that stay borrow bytes from it", *its, Volume.name.in_(lent))

    def tally(self) -> Tally:
        going = sa.select(GOING.revision_id, GOING.key, GOING.size).distinct()
        files = going.where(GOING.held, GOING.is_file, ~IS_REFUSED).subquery().c
        number = sa.func.count(files.key.distinct()) if self.takes_whole_keys else sa.func.count()
        count, size = self.db.execute(sa.select(number, sa.func.sum(files.size))).one()
        refused = sa.select(sa.func.count(GOING.key.distinct())).where(GOING.held, IS_REFUSED)
        return Tally(count, int(size or 0), self.db.execute(refused).scalar_one())

    def has_any(self) -> bool:
        return bool(self.db.scalar(sa.select(sa.select(tables.going).where(~IS_REFUSED).exists())))

    def refusals(self, most: int) -> Mapping[bytes, str]:
        refused = tables.refusals.c
        its = (GOING.replica_id == refused.replica_id, GOING.revision_id == refused.revision_id)
        query = sa.select(refused.key, sa.func.min(refused.reason)).where(*its, GOING.held)
        return dict(
            self.db.execute(query.group_by(refused.key).order_by(refused.key).limit(most)).all()
        )


def _copies(sites: Collection[str]) -> sa.Select[*tuple[Any, ...]]:
    query = sa.select(GOING.revision_id, Replica.site, Replica.id, Member.revision_id)
    query = query.select_from(Member).join(Replica, Replica.volume_id == Member.volume_id)
    query = query.outerjoin(Exception_, holdings.EXCEPTION)
    return query.where(Replica.site.in_(list(sites)), VERIFIED, SOUND, PROVEN)


def _by_age(query: sa.Select[*tuple[Any, ...]]) -> list[sa.Select[*tuple[Any, ...]]]:
    """Current and older revisions have separate indexes."""
    return [query.where(Revision.current), query.where(~Revision.current)]
