"""Runs a step while it holds the replica's lease, and records the step's errors."""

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
from shotrelay.catalog.delivery.replicas import Replica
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
class RunningStep:
    """One step at work on one replica. Its context is cancelled when the lease is lost."""

    ctx: Context
    step: Step
    lease: Lease
    replica: Replica

    @property
    def node(self) -> Node:
        return self.ctx.sites.open_node(self.replica.site, self.replica.node)

    def report(self, done: int, total: int, remark: str = "") -> None:
        label = f"{self.step} {self.replica.volume} at {self.replica.site}"
        self.ctx.progress(Progress(label, done, total, remark))

    @property
    def slot(self) -> values.Slot:
        return slot(self.node, self.replica.volume, self.lease.number)

    def timed(
        self,
        work: Operation[Result, values.Progress],
        *,
        limited: bool = False,
        on_progress: Callable[[], object] = lambda: None,
    ) -> Result:
        """Runs an operation on the site's agent, shows its progress and records its speed.

        `limited` says that the source's `read_rate` applies to the operation.
        """

        def report(at: values.Progress) -> None:
            on_progress()
            self.report(at.done, at.total)

        node, start = self.node, time.monotonic()
        result = work.call(node.agent, self.ctx.cancel, report)
        seconds, source = time.monotonic() - start, self.replica.source
        set_bps = self.ctx.config.source(source).read_rate if limited else None
        # Reuse would make the step seem faster than it is for new data.
        if not self.replica.reused:
            with self.ctx.catalog.transaction() as db:
                timings.record(db, self.step, node.name, self.replica.size, seconds, set_bps)
        return result


ReplicaStep = Callable[[Context, int], bool]
"""Takes a replica's id. Returns False where the step doesn't apply or is already done."""


def replica_step(step: Step) -> Callable[[Callable[[RunningStep], None]], ReplicaStep]:
    """Makes a function into a step that takes a replica's id, and runs only where it applies."""

    def wrap(work: Callable[[RunningStep], None]) -> ReplicaStep:
        @functools.wraps(work)
        def run(ctx: Context, replica_id: int) -> bool:
            with leased(ctx, replica_id) as (held, lease, replica):
                _check_order(step, replica)
                if step not in replica.steps_left or _was_cancelled(ctx, replica):
                    return False
                with _faults_recorded(running := RunningStep(held, step, lease, replica)):
                    try:
                        work(running)
                    except ShotrelayError as error:
                        if not _was_cancelled(ctx, replica, error):
                            raise
                        return False
                return True

        return run

    return wrap


def _check_order(step: Step, replica: Replica) -> None:
    """Raises if the step was started too early, or for a replica that has failed."""
    name = f"{replica.volume} at {replica.site}"
    if replica.state == State.FAILED:
        raise ShotrelayError(
            f"{name} has failed ({replica.reason}): the next sync plans its files again"
        )
    if replica.state == State.PLANNED:
        raise ShotrelayError(
            f"{name} is waiting for spool space or a link: the sync starts it when there is room"
        )
    if step == Step.PUBLISH and replica.publishes and replica.state == State.ADMITTED:
        raise ShotrelayError(f"{name} has not arrived yet: run the steps before publish")


def _was_cancelled(ctx: Context, replica: Replica, fault: ShotrelayError | None = None) -> bool:
    """Whether the replica was cancelled, as when its node is down or its volume came out empty.

    That fails no run. If its files are still wanted, they are planned again.
    """
    if isinstance(fault, CancelledError) or not (
        replica.multi_node_sites or isinstance(fault, FencedError)
    ):
        return False
    if not fault:
        # The configuration may have changed, and the next scan may be weeks away.
        with ctx.catalog.transaction() as db:
            register_nodes(db, ctx.config)
    suspects = replica.multi_node_sites if fault and not isinstance(fault, FencedError) else []
    check_nodes.recheck(ctx, suspects)
    with ctx.catalog.transaction() as db:
        now = replicas.get(db, replica.id)
    if now.state == State.CANCELLED:
        log.warning("Stopped work on %s at %s: %s", replica.volume, replica.site, now.reason)
    return now.state == State.CANCELLED


@contextmanager
def _faults_recorded(running: RunningStep) -> Iterator[None]:
    try:
        yield
    except (CancelledError, FencedError):
        raise
    except ShotrelayError as error:
        with suppress(TemporaryError), running.ctx.catalog.transaction() as db:
            if isinstance(error, DamagedError):
                failing = replace(running.replica, failed_step=running.step)
                replicas.fail(db, running.lease, failing, error.fault, damaged=True)
            else:
                replicas.record_fault(db, running.lease, running.step, error.fault)
        raise


@contextmanager
def leased(ctx: Context, replica_id: int) -> Iterator[tuple[Context, Lease, Replica]]:
    """Waits for the replica's lease, and renews it until the block ends."""
    lease, replica = _take(ctx, replica_id)
    try:
        with meanwhile(ctx.cancel, _renewals(ctx, lease)) as cancel:
            yield replace(ctx, cancel=cancel), lease, replica
    finally:
        with suppress(TemporaryError), ctx.catalog.transaction() as db:
            leases.give_back(db, lease)


def _take(ctx: Context, replica_id: int) -> tuple[Lease, Replica]:
    waited = False
    while True:
        with ctx.catalog.transaction() as db:
            lease = leases.take(db, replica_id, ctx.holder)
            replica = replicas.get(db, replica_id)
        if lease:
            return lease, replica
        if not waited:
            log.info("Waiting for the lease on %s at %s", replica.volume, replica.site)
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
            # The work may go on. If another run takes the lease, the catalog refuses our result.
            log.warning("Could not renew the replica's lease, and will try again: %s", error)
