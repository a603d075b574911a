"""The parts of `<source>_live`: the event that starts it, its plan and its deadline."""

import asyncio
import functools
from collections.abc import AsyncIterator
from typing import Any

from airflow.sdk import Asset, AssetWatcher
from airflow.sdk import Context as TaskContext
from airflow.triggers.base import TriggerEvent

from shotrelay.cancel import Cancel
from shotrelay.catalog import Catalog
from shotrelay.catalog.reports import shot_delays
from shotrelay.errors import ShotrelayError
from shotrelay.operators import runs
from shotrelay.operators.hooks import AirflowConnections
from shotrelay.operators.planning import OfPlanOperator, PlanOperator
from shotrelay.operators.triggers import PlanTrigger, SourceTrigger, in_thread, payloads
from shotrelay.provider.configuration import find, load
from shotrelay.steps.context import Context, log, open_context
from shotrelay.steps.plan.plan import plan_live
from shotrelay.steps.scan.watch import Announce, watch

_POLL_SECONDS = 1
_RESTART_SECONDS = 10


def complete_shots(source: str, config: str | None = None) -> Asset:
    """An asset with an event whenever there are complete shots that no run is delivering."""
    watcher = AssetWatcher(name=f"{source}_shots", trigger=ShotTrigger(source, config))
    return Asset(f"{source}_shots_complete", watchers=[watcher])


class ShotTrigger(SourceTrigger):
    """Watches the source from the triggerer, and scans what changes."""

    async def run(self) -> AsyncIterator[TriggerEvent]:
        events: asyncio.Queue[dict[str, Any]] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def announce(event: dict[str, Any]) -> None:
            loop.call_soon_threadsafe(events.put_nowait, event)

        watching = asyncio.create_task(self._keep_watching(announce))
        try:
            while True:
                yield TriggerEvent(await events.get())
        finally:
            watching.cancel()

    async def _keep_watching(self, announce: Announce) -> None:
        while True:
            try:
                await in_thread(functools.partial(self._watch, announce))
            except Exception as error:
                self.log.warning("Can't watch %s, and will try again: %s", self.source, error)
                await asyncio.sleep(_RESTART_SECONDS)

    def _watch(self, announce: Announce, cancel: Cancel) -> None:
        """Watches the source until the configuration file changes."""
        path, config = find(self.config), load(self.config)
        read = path.read_bytes()
        with open_context(
            config, "watcher", connections=AirflowConnections(), cancel=cancel
        ) as ctx:
            watch(ctx, self.source, announce, until=lambda: path.read_bytes() != read)


class LivePlanOperator(PlanOperator):
    """Plans the complete shots, ahead of all other work. Returns the plan's id."""

    def step(self, ctx: Context, task: TaskContext) -> int:
        faults = [payload.get("fault") for payload in payloads(task)]
        if faults and all(faults):
            raise ShotrelayError(str(faults[-1]))
        plan_id = plan_live(ctx, self.source)
        runs.start_admitted(ctx)
        return plan_id


class DeadlineOperator(OfPlanOperator):
    """Waits, deferred, and fails the moment that one of the plan's shots is late at a site."""

    def step(self, ctx: Context, task: TaskContext) -> dict[str, float]:
        with ctx.catalog.snapshot() as db:
            found = shot_delays.of_plan(db, int(self.plan))
        if missed := [delay for delay in found if delay.missed]:
            raise ShotrelayError("; ".join(map(str, missed[:10])))
        if any(delay.awaited for delay in found):
            self.defer(trigger=DeadlineTrigger(int(self.plan), self.config), method_name="resume")
        slowest: dict[str, float] = {}
        for delay in found:
            log.info("%s", delay)
            slowest[delay.site] = max(delay.seconds, slowest.get(delay.site, 0))
        return slowest

    def resume(self, context: TaskContext, event: Any = None) -> Any:
        return self.execute(context)


class DeadlineTrigger(PlanTrigger):
    """Fires when each of the plan's shots is verified, or one is late."""

    def _watch(self, catalog: Catalog, cancel: Cancel) -> None:
        while True:
            with catalog.snapshot() as db:
                found = shot_delays.of_plan(db, self.plan)
            if any(delay.missed for delay in found) or not any(d.awaited for d in found):
                return
            cancel.sleep(_POLL_SECONDS)
