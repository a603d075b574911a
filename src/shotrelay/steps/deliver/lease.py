"""The lease under which a step works on a replica, and what becomes of the step's faults."""

import functools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

from shotrelay.agent import values
from shotrelay.agent.operation import Operation, Result
from shotrelay.cancel import Chore, meanwhile
from shotrelay.catalog.delivery import leases, replicas
from shotrelay.catalog.delivery.leases import Lease
from shotrelay.catalog.delivery.replicas import Delivery
from shotrelay.catalog.models import State, Step
from shotrelay.catalog.sites.nodes import register as register_nodes
from shotrelay.catalog.totals import timings
from shotrelay.errors import (
    CancelledError,
    DamagedError,
    FencedError,
    ShotrelayError,
    TemporaryError,
)
from shotrelay.sites import Node
from shotrelay.sites.node import slot
from shotrelay.steps.context import Context, Progress, log
from shotrelay.steps.sites import check_nodes

_RENEW_SECONDS = leases.TERM.total_seconds() / 5


@dataclass(frozen=True)
class Job:
    """One step's work on one replica. Its context is cancelled when the lease is lost."""

    ctx: Context
    step: Step
    lease: Lease
    delivery: Delivery

    @property
    def node(self) -> Node:
        return self.ctx.sites.open_node(self.delivery.site, self.delivery.node)

    def report(self, done: int, total: int, remark: str = "") -> None:
        label = f"{self.step} {self.delivery.volume} at {self.delivery.site}"
        self.ctx.progress(Progress(label, done, total, remark))

    @property
    def slot(self) -> values.Slot:
        return slot(self.node, self.delivery.volume, self.lease.number)

    def timed(self, work: Operation[Result, values.Progress], *, limited: bool = False) -> Result:
        """Have the site's agent do the step's work, and note its speed.

        It is `limited` if it keeps to the source's read rate.
        """
        node, start = self.node, time.monotonic()
        result = work.call(node.agent, self.ctx.cancel, lambda at: self.report(at.done, at.total))
        seconds, source = time.monotonic() - start, self.delivery.source
        set_bps = self.ctx.config.source(source).read_rate if limited else None
        with self.ctx.catalog.transaction() as db:
            timings.record(db, self.step, node.name, self.delivery.size, seconds, set_bps)
        return result


ReplicaStep = Callable[[Context, int], bool]
"""Takes a replica's id. Returns False where the step doesn't apply or is already done."""


def replica_step(step: Step) -> Callable[[Callable[[Job], None]], ReplicaStep]:
    def wrap(work: Callable[[Job], None]) -> ReplicaStep:
        @functools.wraps(work)
        def run(ctx: Context, replica_id: int) -> bool:
            with holding(ctx, replica_id) as (held, lease, delivery):
                if not _is_due(step, delivery) or _is_taken_away(ctx, delivery):
                    return False
                with _faults_recorded(job := Job(held, step, lease, delivery)):
                    try:
                        work(job)
                    except ShotrelayError as error:
                        if not _is_taken_away(ctx, delivery, error):
                            raise
                        return False
                return True

        return run

    return wrap


def _is_due(step: Step, delivery: Delivery) -> bool:
    name = f"{delivery.volume} at {delivery.site}"
    if delivery.state == State.FAILED:
        raise ShotrelayError(
            f"{name} was given up ({delivery.reason}): the next sync plans its files again"
        )
    if delivery.state == State.PLANNED:
        raise ShotrelayError(f"{name} isn't admitted yet: the sync starts it when there is room")
    if step == Step.PUBLISH and delivery.publishes and delivery.state == State.ADMITTED:
        raise ShotrelayError(f"{name} isn't in the spool yet: run the steps before publish")
    return step in delivery.steps_left


def _is_taken_away(ctx: Context, delivery: Delivery, fault: ShotrelayError | None = None) -> bool:
    """Whether one of several nodes was lost, and the replica with it. That fails no run."""
    if not delivery.spread_sites or isinstance(fault, CancelledError):
        return False
    if not fault:
        # A step's start has the newest configuration, and no scan may come for weeks.
        with ctx.catalog.transaction() as db:
            register_nodes(db, ctx.config)
    suspects = delivery.spread_sites if fault and not isinstance(fault, FencedError) else []
    check_nodes.reconsider(ctx, suspects)
    with ctx.catalog.transaction() as db:
        now = replicas.get(db, delivery.id)
    if now.state == State.CANCELLED:
        log.warning("Leaving %s at %s: %s", delivery.volume, delivery.site, now.reason)
    return now.state == State.CANCELLED


@contextmanager
def _faults_recorded(job: Job) -> Iterator[None]:
    try:
        yield
    except (CancelledError, FencedError):
        raise
    except ShotrelayError as error:
        with suppress(TemporaryError), job.ctx.catalog.transaction() as db:
            if isinstance(error, DamagedError):
                failing = replace(job.delivery, failed_step=job.step)
                replicas.fail(db, job.lease, failing, error.fault, damaged=True)
            else:
                replicas.record_fault(db, job.lease, job.step, error.fault)
        raise


@contextmanager
def holding(ctx: Context, replica_id: int) -> Iterator[tuple[Context, Lease, Delivery]]:
    lease, delivery = _take(ctx, replica_id)
    try:
        with meanwhile(ctx.cancel, _renewals(ctx, lease)) as cancel:
            yield replace(ctx, cancel=cancel), lease, delivery
    finally:
        with suppress(TemporaryError), ctx.catalog.transaction() as db:
            leases.give_back(db, lease)


def _take(ctx: Context, replica_id: int) -> tuple[Lease, Delivery]:
    waited = False
    while True:
        with ctx.catalog.transaction() as db:
            lease = leases.take(db, replica_id, ctx.holder)
            delivery = replicas.get(db, replica_id)
        if lease:
            return lease, delivery
        if not waited:
            log.info("Waiting for the lease on %s at %s", delivery.volume, delivery.site)
        waited = True
        ctx.cancel.sleep(0.5)


def _renewals(ctx: Context, lease: Lease) -> Chore:
    while True:
        yield _RENEW_SECONDS
        try:
            with ctx.catalog.transaction() as db:
                leases.renew(db, lease)
        except FencedError:
            raise
        except ShotrelayError as error:
            # The work may go on: if the lease is taken over meanwhile, its result is refused.
            log.warning("Couldn't renew a lease: %s", error)
