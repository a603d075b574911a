"""Delivers plans without Airflow: the same `admit` and the same steps, a thread a replica."""

import functools
import threading
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor

from shotrelay.catalog import admission, replicas
from shotrelay.catalog.models import Step
from shotrelay.config import Config
from shotrelay.errors import CancelledError, ShotrelayError, UsageError
from shotrelay.logins import NoConnections
from shotrelay.steps.context import Context
from shotrelay.steps.deliver import STEPS, is_finished
from shotrelay.steps.release import release

_POLL_SECONDS = 0.5
_MOST_THREADS = 128
_ABANDONED_SECONDS = 30


def deliver(ctx: Context, sources: Collection[str], plan_ids: Collection[int]) -> None:
    running: dict[int, Future[None]] = {}
    changed = threading.Event()
    with ThreadPoolExecutor(_MOST_THREADS) as pool:
        try:
            while running or not ctx.retrying(lambda: all(is_finished(ctx, p) for p in plan_ids)):
                changed.clear()
                for replica in ctx.retrying(lambda: _startable(ctx, sources, bool(running))):
                    if replica not in running:
                        running[replica] = pool.submit(_deliver_one, ctx, replica, changed)
                        running[replica].add_done_callback(lambda _: changed.set())
                if not any(future.done() for future in running.values()):
                    changed.wait(_POLL_SECONDS)
                for replica in [replica for replica, future in running.items() if future.done()]:
                    running.pop(replica).result()
        except BaseException:
            # What was admitted stays so, and the next run takes it up where it stopped.
            ctx.cancel.set()
            raise


def _startable(ctx: Context, sources: Collection[str], busy: bool) -> list[int]:
    with ctx.catalog.transaction() as db:
        found = admission.admit(db, sources) + admission.unattended(db, sources, 0)
        if not (found or busy):
            # Another source's dead run may be what fills the spools.
            others = [name for name in ctx.config.sources if not refusal(ctx.config, name)]
            found = admission.admit(db, (), finishing=others)
            found += admission.unattended(db, others, _ABANDONED_SECONDS)
    return [replica.id for replica in found]


def _deliver_one(ctx: Context, replica_id: int, changed: threading.Event) -> None:
    def steps_left() -> list[Step]:
        with ctx.catalog.transaction() as db:
            return replicas.get(db, replica_id).steps_left

    try:
        for step in ctx.retrying(steps_left):
            ctx.retrying(functools.partial(STEPS[step], ctx, replica_id))
            changed.set()
    except CancelledError:
        raise
    except ShotrelayError:
        pass  # It is the replica's reason now, and release makes a problem of it.
    ctx.retrying(lambda: release(ctx, replica_id))


def refusal(config: Config, source: str) -> UsageError | None:
    """Why the command line can't deliver the source, if so."""
    try:
        if conn_id := config.sources[source].aws_conn_id:
            NoConnections().aws(conn_id)
        for site in config.route(source):
            if conn_id := config.sites[site].ssh_conn_id:
                NoConnections().ssh(conn_id)
    except UsageError as error:
        return error
    return None
