"""Delivers plans without Airflow: the same `admit` and steps, with one thread for each replica."""

import functools
import threading
import time
from collections.abc import Collection, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

from shotrelay.catalog.delivery import admission, replicas
from shotrelay.catalog.models import Step
from shotrelay.catalog.plan import outcomes, plans
from shotrelay.catalog.plan.outcomes import Outcome
from shotrelay.config import Config
from shotrelay.errors import CancelledError, ShotrelayError, UsageError
from shotrelay.sites.credentials import NoConnections
from shotrelay.steps.context import Context
from shotrelay.steps.deliver.by_name import STEPS
from shotrelay.steps.deliver.finish_plan import advance_plan, recover_nodes
from shotrelay.steps.deliver.release import release
from shotrelay.steps.plan.copy_rules import keep_rules_current

_POLL_SECONDS = 0.5
_MOST_THREADS = 128
_ABANDONED_SECONDS = 15
_REVIEW_SECONDS = 5
# A small volume spends most of its time on round trips, so more of them run at once.
_DEPTH = 5


def deliver(ctx: Context, plan_ids: Collection[int]) -> list[Outcome]:
    """Delivers the plans. Returns, for each plan, what this run has delivered."""
    with ctx.catalog.transaction() as db:
        mine = plans.volumes_of(db, plan_ids)
    running: dict[int, Future[None]] = {}
    changed = threading.Event()
    ctx = replace(ctx, admit=changed.set)
    reviewed = time.monotonic()
    advance = functools.partial(advance_plan, ctx)
    with ThreadPoolExecutor(_MOST_THREADS) as pool:
        # In its own thread, so that the links don't stay idle while it waits for a dead node.
        recover = functools.partial(recover_nodes, ctx)
        recovering = pool.submit(ctx.retrying, recover)
        # Also beside the deliveries, since it takes round trips. `advance_plan` catches up on it.
        pool.submit(keep_rules_current, ctx)
        try:
            while True:
                if not running or time.monotonic() - reviewed > _REVIEW_SECONDS:
                    reviewed = time.monotonic()
                    done = [ctx.retrying(functools.partial(advance, p)) for p in plan_ids]
                    if all(done) and not running:
                        recovering.result()
                        break
                    if recovering.done():
                        recovering.result()
                        recovering = pool.submit(ctx.retrying, recover)
                changed.clear()
                for replica in ctx.retrying(lambda: _startable(ctx, mine, bool(running))):
                    if replica not in running:
                        running[replica] = pool.submit(_deliver_one, ctx, replica, changed)
                        running[replica].add_done_callback(lambda _: changed.set())
                if not any(future.done() for future in running.values()):
                    changed.wait(_POLL_SECONDS)
                for replica in [replica for replica, future in running.items() if future.done()]:
                    running.pop(replica).result()
        except BaseException:
            # Admitted replicas stay admitted, and the next run continues where this one stopped.
            ctx.cancel.set()
            raise
    with ctx.catalog.snapshot() as db:
        return [outcomes.outcome(db, plans.get(db, plan_id), ctx.holder) for plan_id in plan_ids]


def _startable(ctx: Context, mine: admission.Scope, busy: bool) -> list[int]:
    with ctx.catalog.transaction() as db:
        found = admission.admit(db, mine, depth=_DEPTH) + admission.unattended(db, mine, 0)
        if not (found or busy or admission.anyone_at_work(db, _ABANDONED_SECONDS)):
            # The spools may be full of volumes from a run that died, so deliver those.
            config = ctx.config
            possible = (
                name for name in config.sources if not why_only_airflow(config, name, config.sites)
            )
            others = admission.of_sources(list(possible))
            found = admission.admit(db, admission.NOTHING, others) + admission.unattended(
                db, others, 0
            )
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
        pass  # The step has recorded it on the replica, and release reports it as a problem.
    ctx.retrying(lambda: release(ctx, replica_id))


def why_only_airflow(config: Config, source: str, destinations: Iterable[str]) -> UsageError | None:
    """An error if delivering the source to these sites needs an Airflow connection."""
    sites = [
        config.sites[site]
        for site in config.route(source, [config.source(source).origin, *destinations])
    ]
    try:
        for conn_id in filter(
            None, (config.sources[source].aws_conn_id, *(s.store_conn_id for s in sites))
        ):
            NoConnections().aws(conn_id)
        for conn_id in filter(None, (site.ssh_conn_id for site in sites)):
            NoConnections().ssh(conn_id)
    except UsageError as error:
        return error
    return None


def check_runnable(config: Config, source: str, destinations: Iterable[str]) -> None:
    if error := why_only_airflow(config, source, destinations):
        raise error
