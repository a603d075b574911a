"""`admit` decides which replicas may start.

A volume reserves spool space along its whole route before it is made. So a volume that has started
can always finish: full spools make work wait, but never deadlock it. Data that lands in a store
reserves it too, since the spool takes over if the store fails. At a site with several nodes,
the reservation is on one node, and the limits grow with the number of nodes.

A volume also reserves room in its stores, and its part of an egress budget. If either has run out,
its plan is made again, and then leaves out what doesn't fit.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import sqlalchemy as sa

from shotrelay.catalog.database import lock, records
from shotrelay.catalog.delivery import drafts
from shotrelay.catalog.models import Plan, Replica, Site, State, Volume, Work
from shotrelay.catalog.sites import nodes, space
from shotrelay.catalog.totals import egress
from shotrelay.config import Config

MAKING = 3
"""Volumes that one node stages and packs at once."""
SENDING = 3
"""Transfers handed to one link's engine at once, so that the next is ready when one ends."""
PUBLISHING = 5
"""A site with this many volumes waiting for publish gets no more until it catches up."""
LEAD = 7
"""Volumes that may be started but not yet sent over a link."""
EARLY = 6
"""Live transfers that may start before upstream can send. Each holds a worker."""
_LARGEST_EARLY = 4 * 2**30
_SMALL = 2**30


Scope = sa.ColumnElement[bool]
"""The volumes that a caller is prepared to run."""
NOTHING: Scope = sa.false()


def of_sources(sources: Collection[str]) -> Scope:
    return Volume.source.in_(list(sources))


@dataclass
class QueuedReplica:
    """A replica as admission sees it: its place in the queue and its spool space in bytes."""

    id: int
    source: str
    volume: str
    site: str
    volume_id: int
    upstream: str | None
    state: State
    priority: int
    reserved: int
    needs: int
    can_send: bool
    """It has the volume, or passes it on as it comes."""
    finished: bool
    mine: bool
    work: Work
    node: str
    reused: int
    plan_id: int
    takes: int
    """The room that it needs in the site's store."""
    egress: int


def keep_for_live(db: sa.Connection, config: Config) -> None:
    """Records how much of each spool is kept for live work."""
    for site in db.execute(sa.select(Site)).all():
        if (kept := config.kept_for_live(site.name, site.spool_bytes)) != site.live_bytes:
            db.execute(sa.update(Site).where(Site.name == site.name).values(live_bytes=kept))


def lock_admission(db: sa.Connection) -> None:
    """Blocks `admit` in other transactions until this one ends."""
    lock(db, "admit")


def admit(
    db: sa.Connection, starting: Scope, finishing: Scope | None = None, depth: int = 1
) -> list[QueuedReplica]:
    """Admits the replicas that may start now, by priority and then by age.

    The caller must run them.

    New volumes come from `starting`. Started ones continue if they are in `finishing`, which is
    `starting` by default. For small volumes, `depth` multiplies the limits on sending and
    publishing.
    """
    lock_admission(db)
    spools = _spools(db)
    started = _load(db, starting if finishing is None else finishing, Replica.reserved_bytes > 0)
    capacity = _Capacity(started, spools, depth)
    admitted = list(capacity.forward())
    widest = max((len(site.sizes) for site in spools.values()), default=1)
    for route in _waiting_volumes(db, starting, MAKING * widest):
        if capacity.start(route, functools.partial(_can_afford, db, route)):
            admitted.append(first := route[0])
            if first.egress:
                egress.add(db, first.source, first.work, first.egress)
            for replica in route:
                reserve = sa.update(Replica).values(
                    reserved_bytes=replica.reserved, node=replica.node
                )
                db.execute(reserve.where(Replica.id == replica.id))
    while more := list(capacity.forward()):
        admitted += more
    if admitted:
        now = sa.func.clock_timestamp()
        db.execute(
            sa.update(Replica)
            .where(Replica.id.in_([replica.id for replica in admitted]))
            .values(state=State.ADMITTED, in_spool=True, admitted_at=now, lease_until=now)
        )
    return admitted


def _can_afford(db: sa.Connection, route: list[QueuedReplica]) -> bool:
    first = route[0]
    rooms = ((one, space.room(db, one.site)) for one in route if one.takes)
    full = [room for one, room in rooms if room and one.takes > room.free]
    left = egress.left(db, first.source, first.work) if first.egress else None
    is_over = left is not None and first.egress > left
    if is_over or any(room.is_exact for room in full):
        # A plan that is being made takes the room into account itself.
        idle = sa.select(Plan.id).where(Plan.source == first.source, ~Plan.finished, ~Plan.outdated)
        heirs = idle.where(Plan.id >= first.plan_id, Plan.work == first.work)
        heirs = heirs.with_for_update(skip_locked=True, key_share=True)
        db.execute(sa.update(Plan).where(Plan.id.in_(heirs)).values(outdated=True))
    return not (full or is_over)


def move(db: sa.Connection, *which: sa.ColumnElement[bool]) -> None:
    """Moves these reservations to other nodes of their sites, where those have room now."""
    lock_admission(db)
    started = _load(db, sa.and_(*which), Replica.reserved_bytes > 0)
    capacity = _Capacity(started, _spools(db), 1)
    for replica in (replica for replica in started if replica.mine):
        if (node := capacity.choose_node(replica)) is not None:
            replica.node = node
            db.execute(sa.update(Replica).where(Replica.id == replica.id).values(node=node))


@dataclass(frozen=True)
class _Spools:
    sizes: dict[str, int]
    """The spool size of each node that may take work. A site's only node has the name ""."""
    kept_for_live: int


def _spools(db: sa.Connection) -> dict[str, _Spools]:
    several, drafted = nodes.spools(db), drafts.in_spools(db)
    return {
        site.name: _Spools(
            several.get(site.name) or {"": site.spool_bytes - drafted.get(site.name, 0)},
            site.live_bytes,
        )
        for site in db.execute(sa.select(Site)).all()
    }


class _Capacity:
    """The replicas that hold spool space, and the limits on starting more.

    Work of a lower priority does not count against a limit.
    """

    def __init__(
        self, started: list[QueuedReplica], spools: dict[str, _Spools], depth: int
    ) -> None:
        self._depth = depth
        self._started = started
        self._spools = spools
        self._full: set[str] = set()
        self._left_to_others: list[QueuedReplica] = []

    def forward(self) -> Iterator[QueuedReplica]:
        """Admits the replicas whose volume can be sent from upstream and whose link has room."""
        for replica in self._started:
            if (
                replica.state == State.PLANNED
                and replica.mine
                and (self._has_input(replica) or self._may_start_early(replica))
                and self._is_below_limit(
                    replica, SENDING * self._times(replica) * self._pairs(replica)
                )
            ):
                replica.state = State.ADMITTED
                yield replica

    def _times(self, replica: QueuedReplica) -> int:
        return self._depth if replica.needs <= _SMALL else 1

    def _width(self, site: str) -> int:
        return len(self._spools[site].sizes)

    def _pairs(self, replica: QueuedReplica) -> int:
        """How many transfers it takes to use every node at both ends of the replica's link."""
        return max(self._width(replica.site), self._width(replica.upstream or replica.site))

    def _upstream(self, replica: QueuedReplica) -> QueuedReplica | None:
        same = (other for other in self._started if other.volume_id == replica.volume_id)
        return next((other for other in same if other.site == replica.upstream), None)

    def _has_input(self, replica: QueuedReplica) -> bool:
        upstream = self._upstream(replica)
        return upstream.can_send if upstream else replica.upstream is None

    def _may_start_early(self, replica: QueuedReplica) -> bool:
        """Whether a live transfer may start before upstream can send, to log in meanwhile."""
        if not replica.work.is_urgent or replica.needs - replica.reused > _LARGEST_EARLY:
            return False
        upstream = self._upstream(replica)
        if not (upstream and upstream.state == State.ADMITTED):
            return False
        # What has gone ahead passes a relay too fast for the next site to log in meanwhile.
        if not (replica.reused or self._has_input(upstream)):
            return False
        admitted = (other for other in self._started if other.state == State.ADMITTED)
        return sum(not self._has_input(other) for other in admitted) < EARLY

    def start(self, route: list[QueuedReplica], can_afford: Callable[[], bool]) -> bool:
        """Reserve a volume's route and admit its first replica, if there is room."""
        first = route[0]
        if not first.mine:
            # Another run will start it, and less urgent work must leave it room.
            self._left_to_others += route
            return False
        onward = [replica for replica in route if replica.upstream == first.site]
        if not self._is_below_limit(first, MAKING * self._width(first.site)):
            return False
        if onward and all(
            self._alike(other, State.PLANNED, State.ADMITTED)
            >= LEAD * self._times(other) * self._pairs(other)
            for other in onward
        ):
            return False
        # Space that an earlier volume waits for isn't given to a later, smaller one.
        chosen = {replica.site: self.choose_node(replica) for replica in route}
        self._full |= {site for site, node in chosen.items() if node is None}
        if any(replica.site in self._full for replica in route) or not can_afford():
            return False
        for replica in route:
            replica.reserved, replica.node = replica.needs, chosen[replica.site] or ""
        first.state = State.ADMITTED
        self._started += route
        return True

    def choose_node(self, replica: QueuedReplica) -> str | None:
        """The least busy node with room. Equally busy nodes are used in rotation at both ends."""
        sizes = self._spools[replica.site].sizes
        names = [node for node, size in sizes.items() if size >= replica.needs] or list(sizes)
        first = replica.volume_id % len(names)

        def load(node: str) -> tuple[int, int]:
            rivals = [
                other
                for other in self._at(replica.site, node)
                if other.priority >= replica.priority
            ]
            making = sum(
                other.upstream is None and other.state == State.ADMITTED for other in rivals
            )
            return 0 if replica.upstream else making, len(rivals)

        fitting = (node for node in names[first:] + names[:first] if self._fits(replica, node))
        return min(fitting, key=load, default=None)

    def _at(self, site: str, node: str) -> list[QueuedReplica]:
        return [
            other
            for other in self._started
            if other.site == site and (not node or other.node == node)
        ]

    def _fits(self, replica: QueuedReplica, node: str) -> bool:
        here, spools = self._at(replica.site, node), self._spools[replica.site]
        used = sum(other.reserved for other in here)
        live = sum(other.reserved for other in here if other.work.is_urgent)
        size, kept = spools.sizes[node], spools.kept_for_live
        urgent = (
            other
            for other in self._left_to_others
            if other.site == replica.site and other.priority > replica.priority
        )
        headroom = max((other.needs for other in urgent), default=0)
        if not replica.work.is_urgent:
            headroom = max(headroom, kept - live)
        # An empty spool takes any volume, or one that has shrunk would block the plan for ever.
        return not used or used + headroom + replica.needs <= size

    def _is_below_limit(self, replica: QueuedReplica, most: int) -> bool:
        publishing = sum(other.state == State.SPOOLED for other in self._rivals(replica))
        backlog = PUBLISHING * self._times(replica) * self._width(replica.site)
        return self._alike(replica, State.ADMITTED) < most and publishing < backlog

    def _alike(self, replica: QueuedReplica, *states: State) -> int:
        return sum(
            other.upstream == replica.upstream and other.state in states
            for other in self._rivals(replica)
        )

    def _rivals(self, replica: QueuedReplica) -> Iterator[QueuedReplica]:
        for other in self._started:
            if (
                other.site == replica.site
                and other.priority >= replica.priority
                and not other.finished
            ):
                yield other


def _load(db: sa.Connection, mine: Scope, *which: sa.ColumnElement[bool]) -> list[QueuedReplica]:
    twice = sa.and_(Volume.downloaded, Replica.upstream.is_(None))
    # The layout, and a hash for each chunk.
    notes = 2**16 + Volume.image_size // 3000
    query = (
        sa.select(
            *(Replica.id, Volume.source, Volume.name, Replica.site, Volume.id, Replica.upstream),
            *(Replica.state, Plan.priority, Replica.reserved_bytes),
            sa.case(
                (Volume.oversized, notes), (twice, 2 * Volume.image_size), else_=Volume.image_size
            ),
            Replica.spooled_at.is_not(None) | Replica.passes_on,
            *(Replica.finished_at.is_not(None), mine),
            *(Plan.work, Replica.node, Volume.reused_bytes, Plan.id),
            sa.case((Replica.publishes & (Plan.work != Work.RESTORE), space.TAKES), else_=0),
            sa.case((twice & ~Volume.from_store, Volume.size), else_=0),
        )
        .join_from(Replica, Volume)
        .join(Plan)
        .where(*which)
        .order_by(Plan.priority.desc(), Volume.id, Replica.upstream.nulls_first())
    )
    return records(db, QueuedReplica, query)


def _waiting_volumes(db: sa.Connection, mine: Scope, few: int) -> list[list[QueuedReplica]]:
    """The next few volumes of each plan and route, so that a full route blocks no other."""
    waiting = (
        Replica.upstream.is_(None),
        Replica.finished_at.is_(None),
        Replica.state == State.PLANNED,
    )
    position = sa.func.row_number().over(
        partition_by=(Volume.plan_id, Volume.sites), order_by=Volume.id
    )
    queue = (
        sa.select(Replica.id, position.label("position")).join(Volume).where(*waiting).subquery()
    )
    volumes = db.scalars(
        sa.select(Replica.volume_id)
        .where(*waiting, Replica.id.in_(sa.select(queue.c.id).where(queue.c.position <= few)))
        # Skip the volumes that a planner has locked to delete them.
        .with_for_update(skip_locked=True)
    ).all()
    routes: dict[int, list[QueuedReplica]] = defaultdict(list)
    for replica in _load(db, mine, Volume.id.in_(volumes), Replica.finished_at.is_(None)):
        routes[replica.volume_id].append(replica)
    return list(routes.values())


def unattended(db: sa.Connection, scope: Scope, seconds: float) -> list[QueuedReplica]:
    """The started replicas that are unfinished, and had no lease holder for that many seconds."""
    idle = sa.extract("epoch", sa.func.clock_timestamp() - Replica.lease_until) >= seconds
    return _load(db, scope, scope, Replica.reserved_bytes > 0, Replica.finished_at.is_(None), idle)


def anyone_at_work(db: sa.Connection, seconds: float) -> bool:
    """Whether an unfinished replica's lease was held within that time."""
    idle = sa.extract("epoch", sa.func.clock_timestamp() - Replica.lease_until)
    busy = (Replica.reserved_bytes > 0, Replica.finished_at.is_(None), idle < seconds)
    return bool(db.scalar(sa.select(sa.exists().where(*busy))))
