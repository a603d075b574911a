"""Works out, in temporary tables, which of a site's copies can go, and records that they do.

A copy can go if enough *witnesses* remain: copies of the same bytes, which are then read again.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import distinct_on, insert
from sqlalchemy.orm import aliased

from shotrelay.catalog import models
from shotrelay.catalog.database import any_of, byte_array, number_array
from shotrelay.catalog.delivery import holdings, replicas
from shotrelay.catalog.delivery.holdings import GOOD, HELD, PROVEN, SOUND, VERIFIED
from shotrelay.catalog.delivery.volumes import FILE_COLUMNS, File, Stored
from shotrelay.catalog.models import (
    EscapedPath,
    Exception_,
    Kind,
    Member,
    Plan,
    Replica,
    Revision,
    Shot,
    ShotCopy,
    Volume,
)
from shotrelay.catalog.models.audit import Finding
from shotrelay.catalog.models.upkeep import Removal
from shotrelay.catalog.plan import plans, rules
from shotrelay.catalog.plan.rules import Rule
from shotrelay.catalog.prefixes import below, is_folder
from shotrelay.catalog.problems import problems
from shotrelay.catalog.remove import removals
from shotrelay.catalog.totals import coverage
from shotrelay.domain.selection import Selection

SOURCE = ""
"""The site of a witness that is the source's own file."""
_AT_ONCE = 20_000
_temporary = sa.MetaData()


def _table(name: str, **columns: Any) -> sa.Table:
    made = (sa.Column(column, kind) for column, kind in columns.items())
    return sa.Table(name, _temporary, *made, prefixes=["TEMPORARY"])


_NUMBER, _BYTES, _FLAG, _NAME = sa.BigInteger, sa.LargeBinary, sa.Boolean, sa.Text(collation="C")
_going = _table(
    "going",
    replica_id=_NUMBER,
    revision_id=_NUMBER,
    key=_BYTES,
    size=_NUMBER,
    is_file=_FLAG,
    held=_FLAG,
    needs=_FLAG,
    has_twins=_FLAG,
    living=_FLAG,
)
_WITNESS = {"revision_id": _NUMBER, "site": _NAME, "replica_id": _NUMBER, "witness_id": _NUMBER}
_witness = _table("witness", **_WITNESS)
_confirmed = _table("confirmed", **_WITNESS)
_unread = _table("unread", **_WITNESS)
sa.Index("unread_order", _unread.c.replica_id, _unread.c.witness_id)
_refused = _table("refused", replica_id=_NUMBER, revision_id=_NUMBER, key=_BYTES, reason=sa.Text)

GOING = _going.c
_IS_REFUSED = sa.exists().where(
    _refused.c.replica_id == GOING.replica_id, _refused.c.revision_id == GOING.revision_id
)
_IS_GOING = sa.exists().where(
    GOING.replica_id == Replica.id, GOING.revision_id == Member.revision_id, ~_IS_REFUSED
)


class Tally(NamedTuple):
    files: int
    size: int
    refused: int


class Witness(NamedTuple):
    file: File
    stored: Stored
    campaign: str


class Batch(NamedTuple):
    witnesses: list[Witness]
    """No revision is there twice."""
    replicas: list[int]


class Choice:
    """It needs a connection of its own. Only `record` changes the catalog."""

    def __init__(self, db: sa.Connection, source: str, site: str) -> None:
        self.db, self.source, self.site = db, source, site
        self.takes_whole_keys = True
        db.execute(sa.text("SET work_mem = '64MB'"))
        _temporary.create_all(db, checkfirst=False)

    def _fill(
        self, table: sa.Table, *queries: sa.Select[*tuple[Any, ...]], more: bool = False
    ) -> int:
        if not more:
            self.db.execute(sa.text(f"TRUNCATE {table.name}"))
        inserts = (sa.insert(table).from_select(table.c.keys(), rows) for rows in queries)
        counted = (one.execution_options(preserve_rowcount=True) for one in inserts)
        if added := sum(self.db.execute(one).rowcount for one in counted):
            self.db.execute(sa.text(f"ANALYZE {table.name}"))
        return added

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
                (Revision.kind == Kind.DIRECTORY, Revision.current & GOOD),
                else_=HELD | Revision.current,
            )
        )
        some = Volume.campaign.in_(selection.campaigns) if selection.campaigns else sa.true()
        self._fill(_going, rows.where(some, rules.matches(selection)))
        if selection.shots or selection.diagnostics:
            # An older revision may be from before its key had a shot.
            keys = (Revision.source == self.source, Revision.key.in_(sa.select(GOING.key)))
            others = rows.where(*keys, ~rules.matches(selection))
            self._fill(_going, *_by_age(others), more=True)
        ours, mine, sent = aliased(Revision), aliased(Member), aliased(Replica)
        sound = _copies(witnesses).where(GOING.needs)
        twins = sound.where(GOING.has_twins, ours.id == GOING.revision_id, Revision.id != ours.id)
        twins = twins.where(sent.id == GOING.replica_id, mine.volume_id == sent.volume_id)
        twins = twins.where(mine.revision_id == ours.id, mine.blake3 == Member.blake3)
        twins = twins.where(Revision.source == ours.source, Revision.id == Member.revision_id)
        self._fill(
            _witness,
            sound.where(Member.revision_id == GOING.revision_id),
            *_by_age(twins.where(Revision.key == ours.key)),
            twins.where(Revision.key == ours.moved_to, Revision.current),
        )

    def count_the_source(self) -> None:
        """Makes the source's file a witness of each revision that has no other."""
        alone = ~sa.exists().where(_witness.c.revision_id == GOING.revision_id)
        rows = sa.select(GOING.revision_id, sa.literal(SOURCE), GOING.replica_id, GOING.revision_id)
        self._fill(_witness, rows.where(GOING.needs, GOING.living, alone), more=True)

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
        self._fill(_going, chosen.where(due))

        staying = holdings.members(
            self.site, GOING.revision_id, Replica.site, Replica.id, Revision.id
        )
        staying = staying.add_columns(
            (SOUND & PROVEN).label("sound"), Revision.sequence, Replica.finished_at
        )
        staying = staying.join(_going, GOING.key == Revision.key).where(
            Revision.source == self.source
        )
        other = _going.alias().c
        is_going = sa.exists().where(
            other.replica_id == Replica.id, other.revision_id == Revision.id
        )
        both = sa.union_all(*_by_age(staying.where(VERIFIED, shown, ~is_going))).subquery().c
        newest = sa.select(*both[:5]).ext(distinct_on(both[0]))
        found = (
            newest.order_by(both[0], both[5].desc(), both[4].desc(), both[6].desc()).subquery().c
        )
        self.db.execute(
            sa.update(_going).where(GOING.revision_id.in_(sa.select(found[0]))).values(needs=True)
        )
        self._fill(_witness, sa.select(*found[:4]).where(found[4]))

    def wanted_by(self, rule: Rule) -> list[str]:
        """The campaigns in which the rule wants one of the chosen files at the site."""
        query = sa.select(Revision.campaign).join(_going, GOING.revision_id == Revision.id)
        return list(self.db.scalars(query.where(rules.wanted([rule], self.site)).distinct()))

    def refuse_short(self, reasons: Sequence[str], *, confirmed: bool) -> None:
        """Refuses what has too few witnesses. `reasons` has a text for each such number.

        What was refused before keeps its reason, since its witnesses were not read.
        """
        if not reasons:
            return
        witness = _witness.c
        sites = sa.select(
            witness.revision_id, sa.func.count(witness.site.distinct()).label("number")
        )
        if confirmed:
            sites = sites.where(sa.tuple_(*witness).in_(sa.select(_confirmed)))
        counted = sites.group_by(witness.revision_id).subquery()
        number = sa.func.coalesce(counted.c.number, 0)
        reason = sa.case(dict(enumerate(reasons)), value=number)
        if self.takes_whole_keys:
            reason = sa.case(
                (GOING.has_twins, "an older revision or name: " + reason), else_=reason
            )
        rows = sa.select(GOING.replica_id, GOING.revision_id, GOING.key, reason)
        rows = rows.outerjoin_from(_going, counted, counted.c.revision_id == GOING.revision_id)
        short = rows.where(GOING.needs, number < len(reasons), ~_IS_REFUSED)
        self._fill(_refused, short, more=True)

    def _refuse(self, reason: Any, *which: sa.ColumnElement[bool]) -> int:
        rows = sa.select(GOING.replica_id, GOING.revision_id, GOING.key, reason).distinct()
        return self._fill(_refused, rows.where(*which, ~_IS_REFUSED), more=True)

    def refuse_other_revisions(self) -> int:
        """A key goes with all its revisions, or an older one would seem to be the newest."""
        its = sa.select(_refused.c.key, sa.func.min(_refused.c.reason)).group_by(_refused.c.key)
        key, reason = its.subquery().c
        return self._refuse(reason, GOING.key == key) if self.takes_whole_keys else 0

    def refused_keys(self) -> Iterator[bytes]:
        query = sa.select(_refused.c.key).execution_options(yield_per=_AT_ONCE)
        return iter(self.db.scalars(query))

    def refuse_shots(self, folders: Collection[bytes]) -> int:
        each = sa.func.unnest(byte_array(folders)).table_valued("folder").render_derived()
        inside = sa.select(Revision.key).join_from(
            each, Revision, below(Revision.key, each.c.folder)
        )
        inside = inside.where(Revision.source == self.source, Revision.current)
        reason = sa.literal("another file of its shot has to stay, and a whole shot goes at once")
        return self._refuse(reason, GOING.key.in_(inside))

    def refuse_parts_of_images(self) -> int:
        """An image stays if it has a file that stays, or has the bytes of one."""
        touched = sa.select(GOING.replica_id).where(~_IS_REFUSED).correlate(None)
        staying = holdings.held(self.site, Replica.id).where(~_IS_GOING).correlate(None)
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

    def begin_reading(self, site: str, least: int) -> int:
        """Queues the site's witnesses that are still needed. Returns their bytes."""
        witness, done = _witness.c, _confirmed.c
        each = sa.select(done.revision_id).group_by(done.revision_id)
        enough = each.having(sa.func.count(done.site.distinct()) >= least).subquery().c
        rows = sa.select(_witness).where(witness.site == site)
        rows = rows.where(witness.revision_id.in_(sa.select(GOING.revision_id).where(~_IS_REFUSED)))
        rows = rows.where(~sa.exists().where(enough.revision_id == witness.revision_id))
        one_each = rows.ext(distinct_on(witness.revision_id)).order_by(
            witness.revision_id, witness.witness_id.desc(), witness.replica_id.desc()
        )
        self._fill(_unread, one_each)
        size = sa.select(sa.func.sum(Revision.size)).where(
            Revision.id.in_(sa.select(_unread.c.witness_id))
        )
        total = int(self.db.scalar(size) or 0)
        self.db.commit()
        return total

    def to_read(self) -> Iterator[Batch]:
        pair, last = (_unread.c.replica_id, _unread.c.witness_id), (0, 0)
        while True:
            page = sa.select(*pair).where(sa.tuple_(*pair) > last).distinct().order_by(*pair)
            replica, revision = page.limit(_AT_ONCE).subquery().c
            is_old = ~Revision.current | Exception_.kept.is_(True)
            query = (
                sa.select(replica, Member.blake3, Volume.name, EscapedPath.path, is_old)
                .add_columns(Volume.campaign, *FILE_COLUMNS)
                .join(Replica, Replica.id == replica)
                .join(Volume, Volume.id == Replica.volume_id)
                .join(Revision, Revision.id == revision)
                .join(Member, (Member.volume_id == Volume.id) & (Member.revision_id == revision))
                .outerjoin(Exception_, holdings.EXCEPTION)
                .outerjoin(EscapedPath, holdings.ESCAPED)
            )
            rows = self.db.execute(query.select_from(replica.table)).all()
            self.db.commit()
            if not rows:
                return
            last = max((row[0], row[6]) for row in rows)
            rows = list({row[6]: row for row in rows}.values())
            found = [Witness(File(*row[6:]), Stored(*row[1:5]), row[5]) for row in rows]
            yield Batch(found, [row[0] for row in rows])

    def confirm(self, read: Batch, bad: Collection[int]) -> None:
        ids = (0 if one.file.id in bad else one.file.id for one in read.witnesses)
        arrays = sa.func.unnest(number_array(read.replicas), number_array(ids))
        good = arrays.table_valued("replica_id", "witness_id").render_derived().c
        its = (_unread.c.replica_id == good.replica_id, _unread.c.witness_id == good.witness_id)
        rows = sa.select(_unread).where(*its)
        self.db.execute(sa.insert(_confirmed).from_select(_confirmed.c.keys(), rows))
        self.db.commit()

    def tally(self) -> Tally:
        going = sa.select(GOING.revision_id, GOING.key, GOING.size).distinct()
        files = going.where(GOING.held, GOING.is_file, ~_IS_REFUSED).subquery().c
        number = sa.func.count(files.key.distinct()) if self.takes_whole_keys else sa.func.count()
        count, size = self.db.execute(sa.select(number, sa.func.sum(files.size))).one()
        refused = sa.select(sa.func.count(GOING.key.distinct())).where(GOING.held, _IS_REFUSED)
        return Tally(count, int(size or 0), self.db.execute(refused).scalar_one())

    def has_any(self) -> bool:
        return bool(self.db.scalar(sa.select(sa.select(_going).where(~_IS_REFUSED).exists())))

    def refusals(self, most: int) -> Mapping[bytes, str]:
        refused = _refused.c
        its = (GOING.replica_id == refused.replica_id, GOING.revision_id == refused.revision_id)
        query = sa.select(refused.key, sa.func.min(refused.reason)).where(*its, GOING.held)
        return dict(
            self.db.execute(query.group_by(refused.key).order_by(refused.key).limit(most)).all()
        )

    def stop_deliveries(self, selection: Selection) -> None:
        """Cancels the volumes that would bring selected files to the site."""
        coming = holdings.members(self.site, Replica.id).join(Volume, Volume.id == Member.volume_id)
        coming = coming.where(holdings.ON_ITS_WAY, Volume.source == self.source)
        if ids := self.db.scalars(coming.where(rules.matches(selection)).distinct()).all():
            plans.mark_outdated(self.db, Plan.source == self.source)
            replicas.cancel(self.db, "its files were evicted there", ids)

    def record(self) -> None:
        """From now on the copies that were not refused no longer count, and wait to be deleted."""
        db, site = self.db, self.site
        db.execute(sa.delete(_going).where(_IS_REFUSED))
        each = sa.select(GOING.replica_id, sa.func.array_agg(GOING.revision_id))
        each = each.add_columns(sa.literal(not self.takes_whole_keys)).group_by(GOING.replica_id)
        db.execute(sa.insert(Removal).from_select(["replica_id", "revision_ids", "pruned"], each))
        touched = db.scalars(sa.select(GOING.replica_id).distinct()).all()
        staying = holdings.held(site, Replica.id).where(Replica.id == any_of(touched), ~_IS_GOING)
        partly = db.scalars(staying.distinct()).all()
        if self.takes_whole_keys:
            self._forget_keys()
        self._record_parts(partly)
        whole = Replica.id == any_of(set(touched) - set(partly))
        removals.record_whole(db, self.source, removals.REMOVED, whole)
        campaigns = sa.select(Volume.campaign).join(Replica).where(Replica.id == any_of(partly))
        coverage.outdate_campaigns(db, self.source, db.scalars(campaigns.distinct()).all())

    def _record_parts(self, ids: Collection[int]) -> None:
        theirs = GOING.replica_id == any_of(ids)
        values = map(sa.literal, removals.EVICTED.values())
        rows = sa.select(GOING.replica_id, GOING.revision_id, *values).where(theirs)
        new = insert(Exception_).from_select(["replica_id", "revision_id", *removals.EVICTED], rows)
        self.db.execute(new.on_conflict_do_update("exception_pk", set_=removals.EVICTED))
        its = (Finding.replica_id == GOING.replica_id, Finding.revision_id == GOING.revision_id)
        self.db.execute(sa.delete(Finding).where(theirs, *its))
        left = holdings.copies(
            Replica.id, sa.func.count(), sa.func.sum(Revision.size), unproven_too=True
        )
        left = left.join(Revision, Revision.id == Member.revision_id).group_by(Replica.id)
        left = left.where(Replica.id == any_of(ids), Revision.kind != Kind.DIRECTORY)
        id, files, size = left.subquery().c
        counts = sa.update(Replica).where(Replica.id == any_of(ids))
        self.db.execute(counts.values(verified_files=0, verified_bytes=0))
        self.db.execute(
            counts.where(Replica.id == id).values(verified_files=files, verified_bytes=size)
        )

    def _forget_keys(self) -> None:
        keys, here = sa.select(GOING.key), {"source": self.source, "site": self.site}
        self.db.execute(sa.delete(EscapedPath).filter_by(**here).where(EscapedPath.key.in_(keys)))
        at_site = problems.matching([self.source], site=self.site)
        problems.clear(self.db, at_site, models.Problem.key.in_(keys))
        held = (
            sa.select(Shot.id)
            .join(ShotCopy)
            .where(Shot.source == self.source, ShotCopy.site == self.site)
        )
        numbers = sa.select(Revision.shot).where(Revision.id.in_(sa.select(GOING.revision_id)))
        if self.db.scalar(sa.select(held.where(is_folder(Shot.name)).exists())):
            self.db.execute(sa.text("CREATE INDEX ON going (key)"))
        first = sa.select(GOING.key).where(below(GOING.key, Shot.name)).limit(1).correlate(Shot)
        gone = sa.case(
            (is_folder(Shot.name), first.scalar_subquery().is_not(None)),
            else_=Shot.number.in_(numbers),
        )
        theirs = ShotCopy.shot_id.in_(held.where(gone).correlate(None))
        self.db.execute(sa.delete(ShotCopy).where(ShotCopy.site == self.site, theirs))


def _copies(sites: Collection[str]) -> sa.Select[*tuple[Any, ...]]:
    query = sa.select(GOING.revision_id, Replica.site, Replica.id, Member.revision_id)
    query = query.select_from(Member).join(Replica, Replica.volume_id == Member.volume_id)
    query = query.outerjoin(Exception_, holdings.EXCEPTION)
    return query.where(Replica.site.in_(list(sites)), VERIFIED, SOUND, PROVEN)


def _by_age(query: sa.Select[*tuple[Any, ...]]) -> list[sa.Select[*tuple[Any, ...]]]:
    """Current and older revisions have separate indexes."""
    return [query.where(Revision.current), query.where(~Revision.current)]
